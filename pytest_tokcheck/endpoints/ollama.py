"""Ollama's own routes."""

from typing import Any

from pytest_tokcheck.endpoints.openai import ADVICE, OpenAI
from pytest_tokcheck.endpoints.protocol import (
    Completion,
    Endpoint,
    Request,
    cut_stream,
    several_models,
)


class Ollama(Endpoint):
    advice = ADVICE["ollama"]
    apis = OpenAI.apis
    takes_parts = False

    def start(self) -> None:
        served = [model["name"] for model in self.transport.send("/api/tags").values[0]["models"]]
        self.model_name = self.choose_model([name.removesuffix(":latest") for name in served])
        if self.model_name is None:
            raise several_models(served)

    def for_apis(self) -> Endpoint:
        compatible = OpenAI(self.transport, self.model_name, self._source)
        compatible.vendor = "ollama"
        return compatible

    def complete(self, request: Request) -> Completion:
        options: dict[str, Any] = {"num_predict": request.limit, "temperature": 0}
        options |= {"stop": [request.stop]} if request.stop else {}
        body = {"model": self.model_name, "stream": request.stream, "options": options}
        if request.messages is None:
            events = self.transport.send("/api/generate", {**body, "prompt": request.prompt, "raw": True}).values
        else:
            messages = [{**each, "thinking": each.get("reasoning_content", "")} for each in request.messages]
            chat = {"messages": messages, "tools": request.chat_body.get("tools")}
            events = self.transport.send("/api/chat", {**body, **chat}).values
        if not events[-1].get("done"):
            raise cut_stream()
        return Completion(
            [event["message"]["content"] if "message" in event else event["response"] for event in events],
            at_limit=events[-1].get("done_reason") == "length",
            prompt_count=events[-1].get("prompt_eval_count"),
            deltas=[event["message"] for event in events if "message" in event],
        )
