"""A KerasHub preset: its tokenizer, and what its preprocessor appends."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.peers.peer import Peer


class Keras(Peer):
    def __init__(self, preset: str) -> None:
        need("keras_hub", "keras")
        if not find_spec("tensorflow"):  # Keras's default
            os.environ.setdefault("KERAS_BACKEND", "torch" if find_spec("torch") else "jax")
        import keras_hub

        self.name = "KerasHub"
        self._tokenizer = tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(preset)
        self.tokens = {int(tokenizer.token_to_id(token)): token for token in tokenizer.get_vocabulary()}
        with suppress(ValueError):  # An encoder has no such preprocessor.
            packed = keras_hub.models.CausalLMPreprocessor.from_preset(preset, sequence_length=16)(["Hello"])[0]
            last = int(packed["token_ids"][0][int(packed["padding_mask"][0].sum()) - 1])
            self.training_end = None if last == self.encode_all(["Hello"])[0][-1] else last

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [[int(n) for n in ids] for ids in self._tokenizer(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.detokenize([list(ids)])[0])
