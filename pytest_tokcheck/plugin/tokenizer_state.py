"""Undo what a test did to the shared tokenizer. Loading one for each test would take seconds."""

from copy import deepcopy
from typing import Any

from pytest_tokcheck.backends.private import reset_backend, spec_of

_PARTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_MODEL_SETTINGS = ("dropout", "unk_token", "fuse_unk", "byte_fallback", "ignore_merges", "continuing_subword_prefix")


class TokenizerState:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._outline: list[Any] = []
        self._saved = ""
        self.save()

    def save(self) -> None:
        self._attributes = deepcopy(vars(self._tokenizer), self._shared())
        if (outline := self._backend_outline()) != self._outline:
            self._outline, self._saved = outline, self._backend.to_str()  # type: ignore[union-attr]

    def restore(self) -> None:
        vars(self._tokenizer).clear()
        vars(self._tokenizer).update(self._attributes)
        if self._backend and self._backend_outline() != self._outline:
            reset_backend(self._backend, self._saved)
            self._backend.encode_special_tokens = self._outline[0]

    def _shared(self) -> dict[int, Any]:
        """Tells deepcopy to keep these as they are."""
        return {id(each): each for each in (self._tokenizer, self._backend)}

    def _backend_outline(self) -> list[Any]:
        """All that can be changed from Python, without the cost of writing the vocabulary out."""
        if (backend := self._backend) is None:
            return []
        return [
            backend.encode_special_tokens,
            backend.truncation,
            backend.padding,
            repr(sorted(backend.get_added_tokens_decoder().items())),
            [spec_of(getattr(backend, part)) for part in _PARTS],
            [type(backend.model), backend.get_vocab_size(with_added_tokens=False)],
            [getattr(backend.model, name, None) for name in _MODEL_SETTINGS],
        ]
