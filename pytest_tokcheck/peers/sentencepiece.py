"""The sentencepiece library."""

from collections.abc import Sequence
from pathlib import Path

from pytest_tokcheck.peers.peer import Peer


class SentencePiece(Peer):
    reads_role_tokens = False

    def __init__(self, path: Path, *, own: bool) -> None:
        from sentencepiece import SentencePieceProcessor

        self.name, self.own = f"sentencepiece ({path.name})", own
        self._processor = SentencePieceProcessor(model_proto=path.read_bytes())
        self.tokens = dict(enumerate(self._processor.id_to_piece(list(range(self._processor.get_piece_size())))))

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self._processor.encode(list(texts)))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode(list(ids)))
