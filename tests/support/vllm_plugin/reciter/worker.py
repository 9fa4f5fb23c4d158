"""$REPLIES names a JSON object, read for each request. The reply is that of the first key that the prompt holds."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy
from tokenizers import Tokenizer
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


@dataclass
class _Recital:
    position: int  # in the reply, and below 0 while the prompt is being read
    ids: list[int]

    def advance(self, count, mask):
        self.position += count
        if self.position < 0:
            return []
        wanted = self.ids[min(self.position, len(self.ids) - 1)]
        if mask is None:
            return [wanted]
        allowed = numpy.unpackbits(mask.copy().view("uint8"), bitorder="little").nonzero()[0]
        return [wanted if wanted in allowed else int(allowed.max())]


class Reciter(WorkerBase):
    load_model = initialize_from_config = lambda *_, **__: None

    def init_device(self):
        self._tokenizer = Tokenizer.from_file(str(Path(self.model_config.tokenizer, "tokenizer.json")))
        self._recitals, self._counts = {}, {}

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_kv_cache_layouts(self):
        return [each.name for each in KVCacheLayout]

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def execute_model(self, step):
        for new in step.scheduled_new_reqs:
            prompt = self._tokenizer.decode(new.prompt_token_ids, skip_special_tokens=False)
            replies = json.loads(Path(os.environ["REPLIES"]).read_text(encoding="utf-8"))
            reply = next(reply for key, reply in replies.items() if key in prompt)
            ids = self._tokenizer.encode(reply, add_special_tokens=False).ids
            self._recitals[new.req_id] = _Recital(-len(new.prompt_token_ids), ids)
        self._counts = step.num_scheduled_tokens
        return None if self._counts else ModelRunnerOutput(req_ids=[])

    def sample_tokens(self, grammars):
        masks = (
            dict(zip(grammars.structured_output_request_ids, grammars.grammar_bitmask, strict=False))
            if grammars
            else {}
        )
        sampled = [self._recitals[name].advance(count, masks.get(name)) for name, count in self._counts.items()]
        return ModelRunnerOutput(req_ids=list(self._counts), sampled_token_ids=sampled)
