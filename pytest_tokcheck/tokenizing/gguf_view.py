"""The tokenizer of a GGUF file."""

import json
from collections.abc import Sequence
from copy import copy

from pytest_tokcheck.backends.gguf_file import GgufFile
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.backends.private import tokenizer_of_gguf
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.tokenizing.token_table import table_spec, with_added_tokens
from pytest_tokcheck.tokenizing.views import View

LLAMA_CPP = "llama.cpp"
CONVERTED = "transformers' reading of the GGUF"


class GgufView(View):
    """The file's tokens. Its ids are near to llama.cpp's, and cost no process."""

    def __init__(self, file: GgufFile) -> None:
        from tokenizers import Tokenizer

        self.file, self.unsupported = file, None
        fields = {key: file.value(key) for key in ("tokens", "scores", "token_type", "merges") if file.value(key)}
        fields |= {"tokenizer_type": file.value("model"), "pre_tokenizer_type": file.value("pre")}
        try:
            with quiet():
                spec = tokenizer_of_gguf(file.architecture, fields)
        except Exception:
            self.unsupported = f"transformers cannot read its tokenizer, of the kind {file.value('model')}"
            spec = table_spec(file.tokens, byte_level=file.value("model") == "gpt2")
        spec = with_added_tokens(spec, file.tokens, file.added)
        super().__init__(file.name, Tokenizer.from_str(json.dumps(spec)))

    @lazy
    def wrapping(self) -> tuple[list[int], list[int]]:
        prefix, suffix = self.file.wrapping
        bos = self.file.id_of("bos")
        by_default = [bos] if bos is not None and self.file.value("model") == "llama" else []
        return by_default if prefix is None else prefix, suffix or []

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        ids = self.encode_all([text])[0]
        return self.wrapping[0] + ids + self.wrapping[1] if special else ids

    @lazy
    def encoder(self) -> View:
        """The view whose ids are shown and recorded."""
        try:
            return _LlamaCppView(self)
        except Skip as skip:
            if self.unsupported:
                raise Skip(f"{skip}, and {self.unsupported}") from None
            return self.converted

    @lazy
    def converted(self) -> View:
        """Under a name that says whose ids these are."""
        twin = copy(self)
        twin.name = CONVERTED
        return twin


class _LlamaCppView(GgufView):
    def __init__(self, tokens: GgufView) -> None:
        self.file, self._program = tokens.file, tokens.file.llama_cpp
        self._known: dict[str, list[int]] = {}
        View.__init__(self, LLAMA_CPP, tokens.backend)

    def expect(self, texts: Sequence[str]) -> None:
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, self._program.encode_all(new), strict=True))

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        self.expect(texts)
        return [list(self._known[text]) for text in texts]
