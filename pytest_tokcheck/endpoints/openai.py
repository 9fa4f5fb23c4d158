"""The OpenAI-compatible routes. A vendor's own fields go only to that vendor: others reject or ignore them."""

import json
import re
from typing import Any

from pytest_tokcheck.endpoints.protocol import Completion, Endpoint, Request, cut_stream


def grammar_for(text: str) -> str:
    """llama.cpp's GBNF for exactly this text."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


class OpenAI(Endpoint):
    vendor = ""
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
        self.has_raw = self.vendor != "library"  # Ollama, whose /v1/completions applies the template
        if self.vendor == "vllm":
            self.raw_advice = 'send "add_special_tokens": false with a rendered prompt, or use the chat route'

    def route_for(self, request: Request) -> str:
        return "/v1/completions" if request.messages is None else "/v1/chat/completions"

    def complete(self, request: Request) -> Completion:
        chat = request.messages is not None
        body: dict[str, Any] = {"messages": request.messages} if chat else {"prompt": request.prompt}
        body |= {"max_tokens": request.limit, "temperature": 0, "stream": request.stream}
        body |= {"model": self.model_name} if self.model_name else {}
        body |= {"stop": [request.stop]} if request.stop else {}
        events = self.transport.send(
            self.route_for(request), body | self._vendor_fields(request), stream=request.stream
        ).values

        completion, reason = Completion(), None
        for event in events:
            choice = (event["choices"] or [{}])[0]
            holder = choice.get("delta") or choice.get("message") or {}
            completion.chunks.append(holder.get("content") or choice.get("text") or "")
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
        return completion

    def _vendor_fields(self, request: Request) -> dict[str, Any]:
        force = request.force
        if self.vendor == "vllm":
            return {"return_token_ids": True, **({"structured_outputs": {"choice": [force]}} if force else {})}
        if self.vendor == "sglang":
            ids = "return_token_ids" if request.messages is None else "return_prompt_token_ids"
            return {ids: True, **({"regex": re.escape(force).replace("\\ ", " ")} if force else {})}
        return {"grammar": grammar_for(force)} if force and self.vendor == "llamacpp" else {}
