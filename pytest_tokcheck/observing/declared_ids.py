"""What each file of a folder says about ids and tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pytest_tokcheck.core.errors import Unusable, first_line
from pytest_tokcheck.files.config import TOKENIZER_CONFIG, token_text
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.tokenizing.views import RAW, steps


@dataclass(frozen=True)
class DeclaredIds:
    file: str
    where: str
    pairs: list[tuple[Any, Any]]  # id, token
    # A second copy of the vocabulary, which the loaders do not read beside a tokenizer.json.
    spare: bool = False


def declared_ids(model: Model) -> Iterator[DeclaredIds | Unusable]:
    """Unusable stands for a spare file that is damaged."""
    folder = model.files.tokenizer_folder
    yield DeclaredIds(
        RAW, f"added_tokens in {RAW}", [(t["id"], t["content"]) for t in folder.json(RAW).get("added_tokens") or ()]
    )
    table = folder.json(TOKENIZER_CONFIG).get("added_tokens_decoder")
    if isinstance(table, dict):
        pairs = [(int(key) if key.isdecimal() else key, token_text(entry)) for key, entry in table.items()]
        yield DeclaredIds(TOKENIZER_CONFIG, f"added_tokens_decoder in {TOKENIZER_CONFIG}", pairs)
    yield DeclaredIds(
        "added_tokens.json", "added_tokens.json", [(n, t) for t, n in folder.json("added_tokens.json").items()]
    )
    if not model.tokenizer.raw:
        return
    yield DeclaredIds(
        RAW, f"the post_processor of {RAW}", list(_post_processor_pairs(model.tokenizer.raw.spec("post_processor")))
    )
    for file in folder.matching("vocab.json", "vocab.txt", "*.model"):
        try:
            yield DeclaredIds(file, file, _vocabulary(model, file), spare=True)
        except Unusable as damage:
            yield damage


def _post_processor_pairs(spec: Any) -> Iterator[tuple[int, str]]:
    for step in steps(spec):
        for entry in step.get("special_tokens", {}).values():
            yield from zip(entry["ids"], entry["tokens"], strict=False)
        yield from ((step[role][1], step[role][0]) for role in ("cls", "sep") if role in step)


def _vocabulary(model: Model, file: str) -> list[tuple[Any, Any]]:
    folder = model.files.tokenizer_folder
    if file == "vocab.json":
        return [(token_id, token) for token, token_id in folder.json(file).items()]
    if file == "vocab.txt":
        return list(enumerate(folder.text(file).removesuffix("\n").split("\n")))
    from pytest_tokcheck.backends.sentencepiece import read_pieces

    try:
        pieces = read_pieces(folder.root / file)
    except Exception as error:
        raise Unusable(
            file, f"is not a SentencePiece model ({first_line(error)[:80]})", "restore it, or delete it"
        ) from None
    # Models from fairseq, such as XLM-R, shift every id of their SentencePiece file by design.
    middle = len(pieces) // 2
    shifted = pieces and model.tokenizer.view.id_of(pieces[middle]) in (middle + 1, middle + 2, middle + 3, middle + 4)
    return [] if shifted and "mask_token" in model.tokenizer.special_tokens else list(enumerate(pieces))
