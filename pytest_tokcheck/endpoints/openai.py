"""The OpenAI-compatible routes. A vendor's own fields go only to that vendor: others reject or ignore them."""

import json
import re
from typing import Any

from pytest_tokcheck.endpoints.protocol import Advice, Completion, Endpoint, Request, ServerError, cut_stream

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
        "write the model's own chat template as the Modelfile's TEMPLATE",
        "give the Modelfile a TEMPLATE that writes .Tools and .ToolCalls, or a RENDERER and a PARSER",
        "give the Modelfile a TEMPLATE that writes .Thinking, or a PARSER",
        "raise PARAMETER num_ctx in the Modelfile, or OLLAMA_CONTEXT_LENGTH",
    ),
}


def grammar_for(text: str) -> str:
    """llama.cpp's GBNF for exactly this text."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


class OpenAI(Endpoint):
    raw_advice = "use the chat route, or send the prompt as a list of ids"

    def start(self) -> None:
        self.transport.url = self.transport.url.removesuffix("/v1")
        listed = self.transport.optional("/v1/models")
        models = (listed.get("data") or []) if isinstance(listed, dict) else []
        self.model_name = self.choose_model([model["id"] for model in models])
        if self.model_name is None and self.transport.has_routes:
            self.model_name = self._source.repo or str(self._source.path)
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
        return "/v1/completions" if request.messages is None else "/v1/chat/completions"

    def complete(self, request: Request) -> Completion:
        events = self.transport.send(self.route_for(request), self._body(request), stream=request.stream).values
        completion, reason = Completion(), None
        for event in events:
            choice = (event["choices"] or [{}])[0]
            holder = choice.get("delta") or choice.get("message") or {}
            completion.chunks.append(holder.get("content") or choice.get("text") or "")
            completion.deltas += [holder] * bool(holder)
            reason = choice.get("finish_reason") or reason
            completion.prompt_ids = (
                event.get("prompt_token_ids") or choice.get("prompt_token_ids") or completion.prompt_ids
            )
            completion.prompt_count = (event.get("usage") or {}).get("prompt_tokens") or completion.prompt_count
            if choice.get("token_ids"):
                completion.ids = [*(completion.ids or ()), *choice["token_ids"]]
        if request.stream and reason is None:
            raise cut_stream()
        completion.at_limit = None if reason is None else reason == "length"
        completion.claims_calls = reason == "tool_calls"
        return completion

    def inspect(self, request: Request) -> Completion:
        if self.generates:
            return self.complete(request)
        rendered = self.transport.send(f"{self.route_for(request)}/render", self._body(request)).values[0]
        return Completion(prompt_ids=(rendered[0] if isinstance(rendered, list) else rendered)["token_ids"])

    def _body(self, request: Request) -> dict[str, Any]:
        body: dict[str, Any] = {"prompt": request.prompt} if request.messages is None else request.chat_body
        body |= {"max_tokens": request.limit, "temperature": 0, "stream": request.stream}
        body |= {"model": self.model_name} if self.model_name else {}
        body |= {"stop": [request.stop]} if request.stop else {}
        return body | self._vendor_fields(request)

    def _vendor_fields(self, request: Request) -> dict[str, Any]:
        force = request.force
        if self.vendor == "vllm":
            return {"return_token_ids": True, **({"structured_outputs": {"choice": [force]}} if force else {})}
        if self.vendor == "sglang":
            ids = "return_token_ids" if request.messages is None else "return_prompt_token_ids"
            shown = {} if request.stream and request.messages is not None else {ids: True}  # It refuses that.
            return {**shown, **({"regex": re.escape(force).replace("\\ ", " ")} if force else {})}
        return {"grammar": grammar_for(force)} if force and self.vendor == "llamacpp" else {}
