"""The interface of TensorRT-LLM's ensemble, with a fixed reply in place of the engine."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import triton_python_backend_utils as backend
from tokenizers import Tokenizer

REPLY = "alpha beta🦜 gamma END tail"


def values(request, name):
    tensor = backend.get_input_tensor_by_name(request, name)
    return [] if tensor is None else tensor.as_numpy().ravel().tolist()


class TritonPythonModel:
    def initialize(self, args):
        settings = {key: value["string_value"] for key, value in json.loads(args["model_config"])["parameters"].items()}
        folder = Path(settings["tokenizer_dir"])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.healthy = settings["healthy"] == "true"
        eos = json.loads((folder / "tokenizer_config.json").read_bytes())["eos_token"]
        self.end_id = self.tokenizer.token_to_id(eos if isinstance(eos, str) else eos["content"])

    def execute(self, requests):
        for request in requests:
            sender, pieces = request.get_response_sender(), self.pieces(request) or [""]
            for number, piece in enumerate(pieces, start=1):
                tensor = backend.Tensor("text_output", np.array([piece.encode()], object))
                flags = backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL if number == len(pieces) else 0
                sender.send(backend.InferenceResponse([tensor]), flags=flags)

    def pieces(self, request):
        (end_id,) = values(request, "end_id") or [self.end_id]
        ids = [*self.encode(REPLY), end_id]
        ids = ids[: ids.index(end_id)][: max(0, *values(request, "max_tokens"))]
        stops = [word.decode() for word in values(request, "stop_words") if word]
        streams = any(values(request, "stream"))
        if self.healthy:
            pieces = self.cut_as_text(ids, stops)
        else:
            ids = self.cut_as_ids(ids, stops)
            pieces = [self.tokenizer.decode([token]) for token in ids] if streams else [self.tokenizer.decode(ids)]
        if streams:
            return pieces
        prompt = [] if any(values(request, "exclude_input_in_output")) else values(request, "text_input")
        echo = [self.tokenizer.decode(self.tokenizer.encode(text.decode()).ids) for text in prompt]
        return ["".join(echo + pieces)]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def cut_as_ids(self, ids, stops):
        """The engine knows a stop word only as the ids that it has alone, and nothing trims them."""
        words = [self.encode(stop) for stop in stops]
        ends = (end for end in range(1, len(ids) + 1) if any(ids[:end][-len(word) :] == word for word in words))
        return ids[: next(ends, len(ids))]

    def cut_as_text(self, ids, stops):
        """Pieces of whole characters, up to the first stop word that a token completes."""
        text, ends = "", [0]
        for count in range(1, len(ids) + 1):
            text = self.tokenizer.decode(ids[:count]).rstrip("\ufffd")
            ends.append(len(text))
            if hits := [text.index(stop) for stop in stops if stop in text]:
                text = text[: min(hits)]
                break
        return [piece for start, end in pairwise(ends) if (piece := text[start:end])]
