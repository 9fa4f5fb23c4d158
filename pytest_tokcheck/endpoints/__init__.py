"""Running servers: one small adapter for each protocol, behind the interface of `protocol.py`."""

from dataclasses import replace
from importlib import import_module

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.endpoints.discovery import with_what_the_server_tells
from pytest_tokcheck.endpoints.protocol import Endpoint, Transport

_ADAPTERS = {
    "openai": "OpenAI",
    "anthropic": "Anthropic",
    "responses": "Responses",
    "llamacpp": "LlamaCpp",
    "ollama": "Ollama",
    "tgi": "Tgi",
    "djl": "Djl",
    "triton": "Triton",
}


def connect(options: Options, source: Source) -> Endpoint:
    """Sends nothing yet."""
    assert options.endpoint
    kind, target = with_what_the_server_tells(replace(options, model=())).endpoint or options.endpoint
    transport: Transport
    if kind.startswith("sagemaker-"):
        from pytest_tokcheck.endpoints.sagemaker import SageMaker

        transport = SageMaker(target, options.endpoint_timeout)
    else:
        from pytest_tokcheck.endpoints.http import Http

        transport = Http(target, options.endpoint_headers, options.endpoint_timeout)
    protocol = kind.removeprefix("sagemaker-")
    module = "openai" if protocol in ("anthropic", "responses") else protocol
    adapter: type[Endpoint] = getattr(import_module(f"{__name__}.{module}"), _ADAPTERS[protocol])
    return adapter(transport, options.endpoint_model, source)
