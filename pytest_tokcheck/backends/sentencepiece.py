"""The sentencepiece library, which reads `tokenizer.model`."""

import re
from pathlib import Path


def is_tiktoken(path: Path) -> bool:
    """Llama 3 ships a list of base64 tokens and ranks under SentencePiece's file name."""
    with path.open("rb") as file:
        return re.match(rb"[\w+/=]+ \d+\r?\n", file.read(64)) is not None


def read_pieces(path: Path) -> list[str]:
    from sentencepiece import SentencePieceProcessor

    if is_tiktoken(path):
        return []
    processor = SentencePieceProcessor(model_proto=path.read_bytes())
    return list(processor.id_to_piece(list(range(processor.get_piece_size()))))


def control_pieces(path: Path) -> dict[int, str]:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_proto=path.read_bytes())
    ids = (n for n in range(processor.get_piece_size()) if processor.is_control(n) or processor.is_unknown(n))
    return {n: processor.id_to_piece(n) for n in ids}
