"""What a URL alone tells: the kind of its server, and the template that it serves."""

from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Served
from pytest_tokcheck.config.values import ANY_KIND
from pytest_tokcheck.endpoints.protocol import Breakdown, ServerError, Transport

# Each kind has a route of its own, whose answer has this field.
_SIGNS = (
    ("llamacpp", "/props", "total_slots"),
    ("ollama", "/api/tags", "models"),
    ("tgi", "/info", "max_total_tokens"),
    ("openai", "/v1/models", "data"),
    ("triton", "/v2", "extensions"),
)
_IS_DOWN = (Breakdown.CANNOT_BE_REACHED, Breakdown.STALLS, Breakdown.IS_BUSY_OR_DOWN, Breakdown.IS_BEHIND_A_PROXY)


def with_what_the_server_tells(options: Options) -> Options:
    """A server that does not answer is left for endpoint.answers to report."""
    wants_template = any(source.served for source in options.model)
    if not options.endpoint or options.endpoint[0].startswith("sagemaker-"):
        return options
    kind, url = options.endpoint
    if kind != ANY_KIND and not wants_template:
        return options
    from pytest_tokcheck.endpoints.http import Http

    with closing(Http(url, options.endpoint_headers, options.endpoint_timeout)) as transport:
        transport.url, found, served = transport.url.removesuffix("/v1"), "openai", Served()
        with suppress(ServerError):
            found = next((name for name, path, sign in _SIGNS if sign in _answer(transport, path)), found)
            served = _served(transport, found) if wants_template else served
    # The adapters of the other kinds take no /v1.
    kind = kind if kind != ANY_KIND else "openai" if url.partition("?")[0].rstrip("/").endswith("/v1") else found
    sources = tuple(replace(source, served=served) if source.served else source for source in options.model)
    return replace(options, endpoint=(kind, url), model=sources)


def _answer(transport: Transport, path: str) -> dict[str, Any]:
    try:
        answer = transport.optional(path)
    except ServerError as error:  # A gateway may refuse, or serve a page for, a route that it does not know.
        if error.breakdown in _IS_DOWN:
            raise
        return {}
    return answer if isinstance(answer, dict) else {}


def _served(transport: Transport, kind: str) -> Served:
    """vLLM gives its template if it is started with --enable-tokenizer-info-endpoint. Ollama's is no Jinja."""
    facts = _answer(transport, "/props" if kind == "llamacpp" else "/tokenizer_info") if kind != "ollama" else {}
    tokens = tuple((name, facts[name]) for name in ("bos_token", "eos_token") if isinstance(facts.get(name), str))
    return Served(facts["chat_template"], tokens) if isinstance(facts.get("chat_template"), str) else Served()
