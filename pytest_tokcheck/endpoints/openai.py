"""The OpenAI-compatible routes. A vendor's own fields go only to that vendor: others reject or ignore them."""

import json
import re
from dataclasses import replace
from typing import Any

from pytest_tokcheck.conversations.requests import PATHS, Api
from pytest_tokcheck.endpoints.apis import body_of, completion_of
from pytest_tokcheck.endpoints.protocol import (
    Advice,
    Completion,
    Endpoint,
    Request,
    ServerError,
    several_models,
)

_WHICH = "`tokcheck formats` names the one that fits"
ADVICE = {
    "vllm": Advice(
        "start it without --chat-template, or give that flag the model's own template",
        f"start it with --enable-auto-tool-choice and the --tool-call-parser for this model: {_WHICH}",
        f"start it with the --reasoning-parser for this model: {_WHICH}",
        "raise --max-model-len, and send no truncate_prompt_tokens",
    ),
    "sglang": Advice(
        "start it without --chat-template, or give that flag the model's own template",
        f"start it with the --tool-call-parser for this model: {_WHICH}",
        f"start it with the --reasoning-parser for this model: {_WHICH}",
        "start it without --allow-auto-truncate, or raise --context-length",
    ),
    "llamacpp": Advice(
        "start it with --jinja and without --chat-template, so that it uses the model's own chat template",
        "start it with --jinja, and without --no-jinja and --chat-template",
        "start it with --reasoning-format deepseek",
        "raise --ctx-size",
    ),
    "ollama": Advice(
        "write the model's chat format as the Modelfile's TEMPLATE, in Go's syntax: Ollama takes no Jinja there",
        "give the Modelfile a TEMPLATE that writes .Tools, and each of .ToolCalls inside {{ if .ToolCalls }}",
        "give the Modelfile a TEMPLATE that writes .Thinking between the model's tags, inside {{ range .Messages }}",
        "raise PARAMETER num_ctx in the Modelfile, or OLLAMA_CONTEXT_LENGTH",
    ),
}


def grammar_for(text: str) -> str:
    """llama.cpp's GBNF for exactly this text."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


class OpenAI(Endpoint):
    apis: tuple[Api, ...] = ("chat", "messages", "responses")
    own_api: Api = "chat"
    raw_advice = "use the chat route, or send the prompt as a list of ids"

    def start(self) -> None:
        self.transport.url = self.transport.url.removesuffix("/v1")
        listed = self.transport.optional("/v1/models")
        models = (listed.get("data") or []) if isinstance(listed, dict) else []
        self.model_name = self.choose_model([model["id"] for model in models])
        if self.model_name is None and self._source.served and len(models) > 1:
            raise several_models([model["id"] for model in models])
        if self.model_name is None and self.transport.has_routes and not self._source.served:
            self.model_name = self._source.repo or str(self._source.path)
        if not self.transport.has_routes:
            self.apis = self.apis[:1]
        self.vendor = str(models[0].get("owned_by")) if models else ""
        self.can_force = self.vendor in ("vllm", "sglang", "llamacpp")
        # Ollama names a model's namespace as its owner.
        if not self.can_force and (self.vendor == "library" or self._has_ollamas_version()):
            self.vendor, self.has_raw = "ollama", False  # Its /v1/completions applies the template.
        # A grammar spells a stop string in more tokens than SGLang looks back over.
        self.stops_when_forced = self.vendor != "sglang"
        self.takes_arguments = self.vendor != "ollama"
        self.advice = ADVICE.get(self.vendor, self.advice)
        if self.vendor == "vllm":
            self.may_only_render = True
            self.raw_advice = 'send "add_special_tokens": false with a rendered prompt, or use the chat route'

    def _has_ollamas_version(self) -> bool:
        try:
            return set(self.transport.optional("/api/version") or ()) == {"version"}
        except (ServerError, TypeError):  # A gateway may refuse, or serve a page for, a route that it does not know.
            return False

    def route_for(self, request: Request) -> str:
        return "/v1/completions" if request.messages is None else PATHS[request.api or self.own_api]

    def complete(self, request: Request) -> Completion:
        events = self.transport.send(self.route_for(request), self._body(request), stream=request.stream).values
        return completion_of(request.api or self.own_api, events, stream=request.stream)

    def inspect(self, request: Request) -> Completion:
        if not self.generates:
            rendered = self.transport.send(f"{self.route_for(request)}/render", self._body(request)).values[0]
            return Completion(prompt_ids=(rendered[0] if isinstance(rendered, list) else rendered)["token_ids"])
        # OpenAI's own responses API wants at least 16.
        is_strict = (request.api or self.own_api) == "responses" and self.vendor not in ADVICE
        completion = self.complete(replace(request, limit=16) if is_strict else request)
        if request.api == "chat":
            completion.prompt_text = completion.prompt_text or self._rendered(request)
        return completion

    def _rendered(self, request: Request) -> str | None:
        if self.vendor == "llamacpp":
            text = (self.transport.optional("/apply-template", self._body(request)) or {}).get("prompt")
        elif self.vendor == "ollama":
            answer = self.transport.optional(PATHS["chat"], self._body(request) | {"_debug_render_only": True})
            text = ((answer or {}).get("_debug_info") or {}).get("rendered_template")
        else:
            return None
        return text if isinstance(text, str) else None

    def _body(self, request: Request) -> dict[str, Any]:
        api = request.api or self.own_api
        body = body_of(api, request) | ({"model": self.model_name} if self.model_name else {})
        if api == "chat":
            return body | self._vendor_fields(request)
        shows_prompt = api == "responses" and self.vendor == "vllm" and not request.stream
        return body | ({"enable_response_messages": True} if shows_prompt else {})

    def _vendor_fields(self, request: Request) -> dict[str, Any]:
        force = request.force
        if self.vendor == "vllm":
            shown = {"return_token_ids": True} | ({"return_prompt_text": True} if request.api else {})
            return {**shown, **({"structured_outputs": {"choice": [force]}} if force else {})}
        if self.vendor == "sglang":
            ids = "return_token_ids" if request.messages is None else "return_prompt_token_ids"
            shown = {} if request.stream and request.messages is not None else {ids: True}  # It refuses that.
            return {**shown, **({"regex": re.escape(force).replace("\\ ", " ")} if force else {})}
        return {"grammar": grammar_for(force)} if force and self.vendor == "llamacpp" else {}


class _OneApi(OpenAI):
    has_raw = False

    def start(self) -> None:
        super().start()
        self.can_force = self.may_only_render = False


class Anthropic(_OneApi):
    apis, own_api = ("messages",), "messages"


class Responses(_OneApi):
    apis, own_api = ("responses",), "responses"
    takes_stops = False
