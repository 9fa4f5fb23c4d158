"""Text Generation Inference: its native routes for raw text, and its OpenAI route for chats."""

from dataclasses import replace
from typing import Any

from pytest_tokcheck.endpoints.openai import OpenAI
from pytest_tokcheck.endpoints.protocol import Advice, Completion, Rejected, Request, cut_stream

_IMPOSSIBLE = 10_000_000  # new tokens. The refusal states the prompt's length.


def read_tokens(events: list[dict[str, Any]]) -> Completion:
    """TGI's replies and DJL's, streamed or not. Token events hold special tokens' text, which the whole text skips."""
    details = events[-1].get("details") or {}
    if "token" in events[-1]:
        if events[-1].get("generated_text") is None:
            raise cut_stream()
        tokens = [event["token"] for event in events]
        chunks = [token["text"] for token in tokens if not (token.get("special") or token.get("special_token"))]
    else:
        tokens, chunks = details.get("tokens") or [], [events[-1]["generated_text"]]
    if details.get("finish_reason") == "error":
        raise Rejected(200, "the reply's finish_reason is error")
    ids = [token["id"] for token in tokens]
    return Completion(
        chunks,
        ids=ids if ids and all(type(n) is int and n >= 0 for n in ids) else None,
        at_limit=details["finish_reason"] == "length" if details.get("finish_reason") else None,
        prompt_ids=[token["id"] for token in details.get("prefill") or ()] or None,
        prompt_count=details.get("input_length"),
    )


class Tgi(OpenAI):
    apis = ()
    keeps_stops = True
    advice = Advice("put the model's own chat template into tokenizer_config.json: TGI reads no chat_template.jinja")
    raw_advice = (
        "TGI always adds special tokens to inputs, so send the rendered prompt without its BOS, or send messages"
    )

    def start(self) -> None:
        self.model_name = self.model_name or "tgi"  # Any other name is taken for an adapter.

    def complete(self, request: Request) -> Completion:
        if request.messages is not None:
            return super().complete(request)
        # A temperature of 0 is rejected, and /invocations returns the prompt too unless told not to.
        parameters = {"max_new_tokens": request.limit, "do_sample": False, "details": True, "return_full_text": False}
        body = {"inputs": request.prompt, "parameters": {**parameters, "stop": [request.stop] if request.stop else []}}
        route = "/generate_stream" if request.stream else "/generate"
        response = self.transport.send(route, {**body, "stream": request.stream}, stream=request.stream)
        completion = read_tokens([value[0] if isinstance(value, list) else value for value in response.values])
        completion.prompt_count = completion.prompt_count or int(response.headers.get("x-prompt-tokens", 0)) or None
        return completion

    def inspect(self, request: Request) -> Completion:
        if request.messages is not None:
            completion = self.complete(request)
            tokens = (self.transport.optional("/chat_tokenize", {"model": "tgi", **request.chat_body}) or {}).get(
                "tokenize_response"
            )
        else:
            # Behind SageMaker the headers are out of reach, and only a stream has the count.
            completion = self.complete(replace(request, stream=not self.transport.has_routes))
            tokens = self.transport.optional("/tokenize", {"inputs": request.prompt})
            if not tokens and not completion.prompt_count:
                try:
                    self.complete(replace(request, limit=_IMPOSSIBLE, stop=" "))
                except Rejected as refusal:
                    completion.prompt_count = refusal.stated_count
        if tokens and completion.prompt_count in (None, len(tokens)):
            completion.prompt_ids = [token["id"] for token in tokens]
        return completion
