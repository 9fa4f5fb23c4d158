"""llama.cpp's server: its native route for raw text, its OpenAI route for chats, and its own tokenizer for ids."""

from typing import Any

from pytest_tokcheck.endpoints.openai import ADVICE, OpenAI, grammar_for
from pytest_tokcheck.endpoints.protocol import Completion, Request, cut_stream


class LlamaCpp(OpenAI):
    def start(self) -> None:
        super().start()
        self.vendor, self.can_force, self.advice = "llamacpp", True, ADVICE["llamacpp"]

    def complete(self, request: Request) -> Completion:
        if request.messages is not None:
            return super().complete(request)
        body: dict[str, Any] = {"prompt": request.prompt, "n_predict": request.limit, "temperature": 0}
        body |= {"stream": request.stream, "return_tokens": True, "model": self.model_name}
        body |= {"stop": [request.stop]} if request.stop else {}
        body |= {"grammar": grammar_for(request.force)} if request.force else {}
        events = self.transport.send("/completion", body, stream=request.stream).values
        last = events[-1]
        if not last.get("stop"):
            raise cut_stream()
        return Completion(
            [event["content"] for event in events],
            # A stream has only the last id of a character that spans several.
            ids=None if request.stream else last.get("tokens"),
            at_limit=last.get("stop_type") == "limit",
            prompt_count=last.get("tokens_evaluated"),
        )

    def inspect(self, request: Request) -> Completion:
        if request.api:
            return super().inspect(request)
        completion, text = self.complete(request), request.prompt
        if request.messages is not None:
            text = (self.transport.optional("/apply-template", request.chat_body) or {}).get("prompt", "")
        # The rendered text lacks a BOS that the server adds, so it is encoded as the server does.
        ids = (self.transport.optional("/tokenize", {"content": text, "add_special": True}) or {}).get("tokens")
        completion.prompt_ids = ids if ids and len(ids) == completion.prompt_count else None
        return completion
