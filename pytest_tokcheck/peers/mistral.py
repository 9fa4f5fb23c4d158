"""mistral-common, the library that Mistral's models are trained with."""

from collections.abc import Sequence
from pathlib import Path

from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.renderers.mistral import MistralRenderer
from pytest_tokcheck.tokenizing.views import BYTE_OF

_CHAR_OF = {byte: char for char, byte in BYTE_OF.items()}


class MistralCommon(Peer):
    """Only for tekken files and `*.model.vN`: it takes a file named just tokenizer.model for version 1."""

    reads_role_tokens = False
    has_chats = True

    def __init__(self, path: Path, *, own: bool) -> None:
        self.name, self.own = f"mistral-common ({path.name})", own
        self._renderer = MistralRenderer(path, {})
        self._text = text = self._renderer.native.instruct_tokenizer.tokenizer
        self.tokens = dict(enumerate(text.vocab()))
        if path.suffix == ".json":  # in the spelling of byte-level BPE
            ordinary = range(text.num_special_tokens, text.n_words)
            self.tokens |= {n: "".join(map(_CHAR_OF.__getitem__, text.id_to_byte_piece(n))) for n in ordinary}

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._text.encode(text, bos=False, eos=False) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._text.decode(list(ids)))

    def renderer(self, like: Renderer) -> Renderer:
        return self._renderer
