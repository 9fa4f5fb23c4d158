"""DJL Serving. Three dialects share one request: rolling batch, async vLLM, and the legacy dynamic batch."""

from dataclasses import replace
from typing import Any

from pytest_tokcheck.endpoints.openai import OpenAI
from pytest_tokcheck.endpoints.protocol import Completion, Request
from pytest_tokcheck.endpoints.tgi import read_tokens


class Djl(OpenAI):
    apis = ()
    keeps_stops = True
    raw_advice = "send the rendered prompt without its BOS, or send messages"
    _route = "/invocations"

    def start(self) -> None:
        if self.transport.has_routes and (
            "/predictions/" in self.transport.url or self.transport.url.endswith(self._route)
        ):
            self._route = ""

    def route_for(self, request: Request) -> str:
        return self._route

    def complete(self, request: Request) -> Completion:
        return super().complete(request) if request.messages is not None else self._raw(request, {})

    def inspect(self, request: Request) -> Completion:
        if request.messages is not None:
            return self.complete(request)
        streamed = self._raw(replace(request, stream=True), {})
        # Only async vLLM gives this count, and its prefill lacks the first token, which would hide a second BOS.
        return (
            streamed
            if streamed.prompt_count or not self.takes_stops
            else self._raw(request, {"decoder_input_details": True})
        )

    def _raw(self, request: Request, extra: dict[str, Any]) -> Completion:
        parameters = {"max_new_tokens": request.limit, "do_sample": False, "return_full_text": False, **extra}
        if self.takes_stops:
            parameters |= {"details": True}
            # Each dialect reads one of these names.
            parameters |= {"stop_sequences": [request.stop], "stop": [request.stop]} if request.stop else {}
        body = {"inputs": request.prompt, "parameters": parameters, "stream": request.stream}
        values = self.transport.send(self._route, body, stream=request.stream).values
        events = [value[0] if isinstance(value, list) else value for value in values]
        if "outputs" in events[0] or (isinstance(values[0], list) and "details" not in events[0]):
            self.takes_stops = self.has_chat = False  # legacy
        if "outputs" in events[0]:
            return Completion([event["outputs"][0] for event in events])
        completion = read_tokens(events)
        # Async vLLM, which alone gives this count, sends only the first id of a chunk that holds several tokens.
        return replace(completion, ids=None) if completion.prompt_count else completion
