"""Tokenizes a prompt, behind the interface of TensorRT-LLM's preprocessing model."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as backend
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args):
        settings = {key: value["string_value"] for key, value in json.loads(args["model_config"])["parameters"].items()}
        folder = Path(settings["tokenizer_dir"])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.adds_special_tokens = settings["add_special_tokens"] == "true"
        eos = json.loads((folder / "tokenizer_config.json").read_bytes())["eos_token"]
        self.end_id = self.tokenizer.token_to_id(eos if isinstance(eos, str) else eos["content"])

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        prompt = backend.get_input_tensor_by_name(request, "QUERY").as_numpy().item().decode()
        ids = self.tokenizer.encode(prompt, add_special_tokens=self.adds_special_tokens).ids
        rows = {"INPUT_ID": ids, "REQUEST_INPUT_LEN": [len(ids)], "OUT_END_ID": [self.end_id]}
        tensors = [backend.Tensor(name, np.array([row], np.int32)) for name, row in rows.items()]
        return backend.InferenceResponse(tensors)
