"""A GGUF file's metadata, with ids from llama.cpp where it is installed."""

from collections.abc import Sequence
from pathlib import Path

from pytest_tokcheck.backends.gguf_file import GgufFile
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.files.modelfile import modelfile_in
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.template.jinja import Template, TemplateFile


class Gguf(Peer):
    has_chats = True

    def __init__(self, file: GgufFile, folder: Path) -> None:
        self._file = file
        self.name, self.refusal = file.name, file.refusal
        self.tokens = dict(enumerate(file.tokens))
        self.merges = file.value("merges") or None
        self.hidden = frozenset(n for n, is_hidden in file.added.items() if is_hidden)
        self.prefix, self.suffix = file.wrapping
        self.stop_ids = file.stop_ids
        self.modelfile = modelfile_in(folder)
        try:
            file.llama_cpp  # noqa: B018
        except Skip as skip:
            self.encodes = str(skip)
        if file.value("model") == "gpt2":
            named = file.value("pre")
            self.split_advice = f"correct its tokenizer.ggml.pre, which is {quote(named) if named else 'missing'}"

    def renderer(self, like: Renderer) -> Renderer | None:
        sources = self._file.templates
        return Template(TemplateFile(self.name, sources), like.tokens, like.arguments) if sources else None

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return self._file.llama_cpp.encode_all(texts)
