"""Triton with TensorRT-LLM's models. The URL may name the model: http://host:8000/v2/models/tensorrt_llm_bls."""

from itertools import pairwise
from typing import Any

from pytest_tokcheck.endpoints.protocol import Completion, Endpoint, Rejected, Request


class Triton(Endpoint):
    has_chat = False
    keeps_stops = True
    raw_advice = (
        'set add_special_tokens to "False" in the preprocessing model\'s config.pbtxt, '
        "or send the prompt without its BOS"
    )
    _decoupled = _has_llm_api = False

    def start(self) -> None:
        self.transport.url, _, named = self.transport.url.partition("/v2/models/")
        self.model_name = self.model_name or named.partition("/")[0] or None
        for name in (self.model_name,) if self.model_name else ("ensemble", "tensorrt_llm_bls", "tensorrt_llm"):
            if described := self.transport.optional(f"/v2/models/{name}"):
                self.model_name, self._has_llm_api = name, "sampling_param_max_tokens" in str(described)
                break
        if self._has_llm_api:
            self.raw_advice = "send the prompt without its BOS"

    def _body(self, request: Request) -> dict[str, Any]:
        stops = [request.stop] if request.stop else None
        if self._has_llm_api:
            sampling = {"max_tokens": request.limit, "top_k": 1, "exclude_input_from_output": True, "stop": stops}
            fields = {"streaming": request.stream, **{f"sampling_param_{key}": each for key, each in sampling.items()}}
        else:
            fields = {"max_tokens": request.limit, "top_k": 1, "exclude_input_in_output": True, "stop_words": stops}
            fields["stream"] = request.stream
        return {"text_input": request.prompt, **{key: each for key, each in fields.items() if each is not None}}

    def complete(self, request: Request) -> Completion:
        body = self._body(request)
        route = f"/v2/models/{self.model_name or 'ensemble'}/generate"
        try:
            events = self.transport.send(route + "_stream" * (request.stream or self._decoupled), body).values
        except Rejected as refusal:
            if request.stream or self._decoupled or "decoupled" not in refusal.detail:
                raise
            self._decoupled = True  # Such a model answers only on the streaming route, in one event.
            return self.complete(request)
        chunks = [event["text_output"] for event in events]
        # With accumulate_tokens each event has all the text so far, whose unfinished tail can change.
        growing = all(later.startswith(earlier.rstrip("\ufffd")) for earlier, later in pairwise(chunks))
        return Completion(chunks[-1:] if growing and len(chunks[-1]) > len(chunks[0]) > 0 else chunks)

    def inspect(self, request: Request) -> Completion:
        inputs = [
            {"name": "QUERY", "datatype": "BYTES", "shape": [1, 1], "data": [request.prompt]},
            {"name": "REQUEST_OUTPUT_LEN", "datatype": "INT32", "shape": [1, 1], "data": [request.limit]},
        ]
        outputs = (self.transport.optional("/v2/models/preprocessing/infer", {"inputs": inputs}) or {}).get(
            "outputs", ()
        )
        return Completion(prompt_ids=next((output["data"] for output in outputs if output["name"] == "INPUT_ID"), None))
