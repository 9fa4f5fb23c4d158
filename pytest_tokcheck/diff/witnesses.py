"""For each part of a tokenizer that changed, the shortest text that shows the change."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

from pytest_tokcheck.comparison import differences, shortest
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.tokenizing.views import View, steps

_PARTS = ("a", "B", "1", "2", " ", "\n", "\r", "\t", ".", "'", "s", "/", "é", "中")


def with_part(old: View, new: View, stage: str) -> View:
    """The old tokenizer with one part of the new, so that each change is seen alone."""
    from tokenizers import Tokenizer

    old.require_sane_ids()
    spec = json.loads(old.backend.to_str())
    spec[stage] = new.spec(stage)
    return View(new.name, Tokenizer.from_str(json.dumps(spec)))


def witness(old: View, new: View, batches: Iterable[Sequence[str]]) -> str | None:
    """The shortest text of the first batch that has one on which the two differ, cut down as far as it goes."""

    def differing(batch: Sequence[str]) -> list[str]:
        return [each.input for each in differences(batch, [old.tokens_of], new.tokens_of)]

    found = next(filter(None, map(differing, batches)), None)
    return min(shortest(sorted(found, key=len)[:5], differing), key=len) if found else None


def candidates(old: View, new: View) -> Iterator[Sequence[str]]:
    """From the cheap and short to the exhaustive."""
    yield ["".join(parts) for length in (1, 2, 3) for parts in itertools.product(_PARTS, repeat=length)]
    patterns = [
        step.get("pattern")
        for view in (old, new)
        for stage in ("normalizer", "pre_tokenizer")
        for step in steps(view.spec(stage))
    ]
    named = [str(text) for pattern in patterns if pattern for text in pattern.values()]
    yield [*texts.ALL, *texts.CONTRACTIONS, *named, *(f"a{text}b" for text in named)]
    yield [piece for piece in map(old.piece, range(old.size)) if _is_text(piece)]
    points = [chr(point) for point in range(0x110000) if not 0xD800 <= point <= 0xDFFF]
    yield [" ".join(points[start : start + 256]) for start in range(0, len(points), 256)]


def _is_text(piece: str) -> bool:
    return bool(piece) and not any("\ud800" <= char <= "\udfff" for char in piece)


def merge_candidates(old: View, new: View, merge: str) -> Iterator[Sequence[str]]:
    """A merge shows in the token that it makes, or in a longer one, or where it competes with a neighbour."""
    made = merge.replace(" ", "", 1)
    holders = [(view, n) for view in (old, new) for token, n in view.vocabulary.items() if made in token]
    pieces = sorted({view.piece(n) for view, n in holders}, key=lambda piece: (len(piece), piece))[:300]
    whole = [piece for piece in pieces if _is_text(piece)]
    yield [text for piece in whole for text in (piece, piece.lstrip(" "), f"a{piece}") if text]
    letters = "abcdefghijklmnopqrstuvwxyz .\n"
    yield [
        text for piece in whole[:3] for a in letters for b in ("", *letters) for text in (piece + a + b, b + a + piece)
    ]
    # A token that holds only a part of a character shows in the characters that contain its bytes.
    partial = pieces[0].encode(errors="surrogateescape").strip() if pieces and not _is_text(pieces[0]) else None
    if partial:
        chars = (chr(point) for point in range(0x80, 0x20000) if not 0xD800 <= point <= 0xDFFF)
        yield [lead + char for char in chars if partial in char.encode() for lead in ("", " ")]
