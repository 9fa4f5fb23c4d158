"""Another folder in transformers' format: a draft model, an ONNX or MLX export, a mirror."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.files.folder import Folder
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.tokenizing.loading import open_raw
from pytest_tokcheck.tokenizing.views import RAW, View

_SHAPE = (("hidden_size", "n_embd", "d_model"), ("num_hidden_layers", "n_layer", "num_layers"))


class NativePeer(Peer):
    """A tokenizer of the `tokenizers` library, which says nothing of chats or of stopping."""

    def __init__(self, name: str, view: View) -> None:
        self.name, self._view = name, view
        self.tokens = {token_id: token for token, token_id in view.vocabulary.items()}
        self.hidden = frozenset(token.id for token in view.added.values() if token.special)
        self.prefix, self.suffix = view.wrapping

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return self._view.encode_all(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self._view.decode(ids)


class OtherFolder(NativePeer):
    has_chats = True

    def __init__(self, path: Path, like: Model) -> None:
        name = f"{path.name}/"
        self._model = model = Model(
            Source(path.name, path.name, path), replace(like.options, template=None, base="none")
        )
        try:
            model.require_intact()
        except Unusable as damage:
            raise Unusable(name, f"cannot be loaded: {damage}", damage.fix) from None
        # Runtimes for exports read the file itself.
        super().__init__(name, model.tokenizer.views[-1])
        self.merges = model.tokenizer.merges or None
        self.stop_ids = list(model.stops.ids)
        shapes = ([each.config.number(*keys) for each in (model, like)] for keys in _SHAPE)
        self.is_draft = any(theirs and ours and theirs.value != ours.value for theirs, ours in shapes)

    def renderer(self, like: Renderer) -> Renderer | None:
        return self._model.chat.renderer if self._model.chat.exists else None


def open_tokenizer_file(path: Path) -> NativePeer:
    view = open_raw(Folder(path.parent, [RAW]))
    assert view
    return NativePeer(f"{path.parent.name}/{path.name}", view)
