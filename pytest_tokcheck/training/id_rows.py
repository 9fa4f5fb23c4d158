"""What is wrong with a row of ids and labels."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.training.forms import Ids
from pytest_tokcheck.training.norms import Norms, Trouble

IGNORED = -100  # the label that the loss skips


def judge_ids(norms: Norms, row: Ids, ids: list[int], text: str) -> Iterator[Trouble]:
    """`ids` are the row's without padding, and `text` is their decoding."""
    labels = row.labels or row.ids
    if norms.seq2seq:
        if row.labels and norms.ends.isdisjoint(row.labels):
            yield "no-end", norms.show_end([n for n in row.labels if n != IGNORED])
    elif len(labels) != len(row.ids):
        yield "labels", f"{len(labels)} labels for {len(row.ids)} ids"
    elif labels != row.ids and any(label != n for label, n in zip(labels, row.ids, strict=True) if label != IGNORED):
        yield "labels", f"ids {row.ids[-6:]}, labels {labels[-6:]}"
    else:
        yield from norms.of_start(ids, [])
        yield from norms.of_length(len(ids))
        if trouble := norms.spelled_end(text, ids):
            yield trouble
        elif labels.count(IGNORED) == len(labels):
            yield "no-label", norms.show_end(ids)
        elif trouble := _unfinished(norms, row, ids, text) or _masked(norms, row.ids, labels, text):
            yield trouble


def _packed(text: str) -> str:
    """Decoded ids lack the whitespace that markers strip, and SentencePiece adds some, so they are compared without."""
    return "".join(text.split())


def _unfinished(norms: Norms, row: Ids, ids: list[int], text: str) -> Trouble | None:
    # A trainer cuts at a round length, or at the model's.
    cut = len(ids) == norms.limit or (not len(ids) % 128 and len(ids) == len(row.ids))
    packed, header = _packed(text), _packed(norms.header)
    if not norms.is_chat:
        reply = packed if norms.ends.isdisjoint(ids) else None
    elif header in packed:
        reply = norms.open_reply(packed, header, _packed(norms.next_turn), last=True)
    else:
        return "cut" if cut else "format", excerpt(text)
    if reply is None:
        return None
    return "cut" if cut else "no-end", norms.show_end(ids) if packed.endswith(reply) else excerpt(reply, len(reply))


def _masked(norms: Norms, ids: list[int], labels: list[int], text: str) -> Trouble | None:
    at = _masked_after_a_label(norms, ids, labels) or _masked_last_reply(norms, ids, labels, text)
    if at is None:
        return None
    return "masked", f"... {norms.view.show(ids[at - 1 : at + 1])} with labels {labels[at - 1 : at + 1]}"


def _masked_after_a_label(norms: Norms, ids: list[int], labels: list[int]) -> int | None:
    """Where a terminator has no label, though the token before it has."""
    for end in norms.ends:
        at = 0
        with suppress(ValueError):
            while at := ids.index(end, at + 1):
                if labels[at] == IGNORED != labels[at - 1] and not _is_padding(norms, ids, at):
                    return at
    return None


def _masked_last_reply(norms: Norms, ids: list[int], labels: list[int], text: str) -> int | None:
    """Where the last turn is closed, if that turn is a reply and its terminator has no label."""
    if not (norms.is_chat and norms.closes_last_reply):
        return None
    ends = (at for at in range(len(ids) - 1, 0, -1) if ids[at] in norms.ends and not _is_padding(norms, ids, at))
    at = next(ends, None)
    if at is None or labels[at] != IGNORED:
        return None
    return at if text.rfind(norms.view.piece(ids[at])) > text.rfind(norms.header.strip()) else None


def _is_padding(norms: Norms, ids: list[int], at: int) -> bool:
    """Padding with the terminator's id comes after the real one, or after the line break that follows it."""
    before = (n for n in reversed(ids[max(0, at - 4) : at]) if norms.view.decode([n]).strip())
    return next(before, None) in norms.ends
