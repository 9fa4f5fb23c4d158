"""Another folder in transformers' format: a draft model, an ONNX or MLX export, a mirror."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_tokcheck.errors import Unusable
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.template import Template
from pytest_tokcheck.options import Options, Source
from pytest_tokcheck.peers.peer import Peer


class OtherFolder(Peer):
    has_chats = True

    def __init__(self, path: Path, options: Options) -> None:
        self.name = f"{path.name}/"
        self._model = model = Model(Source(path.name, path.name, path), replace(options, template=None, base="none"))
        try:
            model.require_intact()
        except Unusable as damage:
            raise Unusable(self.name, f"cannot be loaded: {damage}", damage.fix) from None
        # Runtimes for exports read the file itself.
        self._view = view = model.views[-1]
        self.tokens = {token_id: token for token, token_id in view.vocabulary.items()}
        self.merges = model.merges or None
        self.hidden = frozenset(token.id for token in view.added.values() if token.special)
        self.prefix, self.suffix = view.wrapping
        self.stop_ids = list(model.stop_ids.ids)

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return self._view.encode_all(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self._view.decode(ids)

    def template(self, like: Template) -> Template | None:
        return self._model.template if self._model.copies else None
