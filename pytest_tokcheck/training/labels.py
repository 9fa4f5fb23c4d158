"""The laws of a loss mask: it covers whole chats, or exactly the replies."""

from collections.abc import Iterator
from itertools import groupby

from pytest_tokcheck.prompts.tags import squeezed
from pytest_tokcheck.tokenizing.views import View
from pytest_tokcheck.training.forms import IGNORED, Trouble
from pytest_tokcheck.training.layout import Layout, Reply, Spelled
from pytest_tokcheck.training.norms import Norms

_HOLE = 3  # tokens. A longer stretch without labels is a tool's output, masked on purpose.


def with_mask(view: View, ids: list[int], labels: list[int], at: int, width: int = 4) -> str:
    """The tokens around one, each stretch after its label."""
    start, stop = max(0, at - width), at + width
    stretches = groupby(zip(ids[start:stop], labels[start:stop], strict=True), lambda pair: pair[1] == IGNORED)
    shown = (f"[{'-100' if masked else 'loss'}] {view.show([n for n, _ in pairs])}" for masked, pairs in stretches)
    return "... " * (start > 0) + " | ".join(shown) + " ..." * (stop < len(ids))


def masked_end(norms: Norms, ids: list[int], labels: list[int]) -> int | None:
    """In text without turns: where an end-of-turn token has no label, though the token before it has."""
    ends = (at for at in range(1, len(ids)) if ids[at] in norms.ends and labels[at] == IGNORED != labels[at - 1])
    return next((at for at in ends if not repeats_the_end(norms, ids, at)), None)


def repeats_the_end(norms: Norms, ids: list[int], at: int) -> bool:
    """Padding with the end token's id comes after the real one, or after the line break that follows it."""
    before = (n for n in reversed(ids[max(0, at - 4) : at]) if norms.view.decode([n]).strip())
    return next(before, None) in norms.ends


def judge_mask(layout: Layout, row: Spelled, labels: list[int]) -> Iterator[Trouble]:
    replies = layout.replies(row)
    if not replies:
        return
    found = _ends_keep_their_labels(replies, labels) or _replies_are_whole(layout, row, replies, labels)
    for kind, at in filter(None, (found, None if found else _only_replies(layout, row, replies, labels))):
        yield kind, with_mask(layout.norms.view, row.ids, labels, at)


def _has_label(labels: list[int], start: int, stop: int) -> bool:
    return labels[start:stop].count(IGNORED) < len(labels[start:stop])


def _ends_keep_their_labels(replies: list[Reply], labels: list[int]) -> tuple[str, int] | None:
    closed = [reply for reply in replies if reply.is_closed]
    learnt = [reply for reply in replies if _has_label(labels, reply.start, reply.stop)]
    for reply in learnt:
        if reply.is_closed and labels[reply.stop - 1] == IGNORED:
            last = max(at for at in range(reply.start, reply.stop) if labels[at] != IGNORED)
            return ("masked", reply.stop - 1) if reply.stop - last <= _HOLE else ("labels-stop", last + 1)
    if closed and not learnt:
        is_empty = closed[-1].stop - closed[-1].start == 1
        return ("masked", closed[-1].stop - 1) if is_empty else ("replies-masked", closed[-1].start)
    return ("reply-unlabelled", replies[-1].start) if replies[-1].is_closed and replies[-1] not in learnt else None


def _replies_are_whole(layout: Layout, row: Spelled, replies: list[Reply], labels: list[int]) -> tuple[str, int] | None:
    for reply in replies:
        own = labels[reply.start : reply.stop]
        if not 0 < own.count(IGNORED) < len(own):
            continue
        at = reply.start
        for masked, stretch in groupby(own, IGNORED.__eq__):
            stop = at + len(list(stretch))
            said = [n for n in range(at, stop) if not row.pieces[n].isspace()] if masked else []
            if said and at == reply.start and not _is_prefill(layout, row, said):
                return "first-token", stop
            if said and reply.start < at and stop < reply.stop and stop - at <= _HOLE:
                return "hole", at
            at = stop
    return None


def _is_prefill(layout: Layout, row: Spelled, said: list[int]) -> bool:
    """What the prompt holds, or a block of markup such as empty reasoning."""
    text = squeezed("".join(row.pieces[n] for n in said))
    return layout.prefill.startswith(text) or (
        len(said) > 1 and (row.ids[said[-1]] in layout.norms.view.added or text.endswith("think>"))
    )


def _only_replies(layout: Layout, row: Spelled, replies: list[Reply], labels: list[int]) -> tuple[str, int] | None:
    first = replies[0].header
    if labels[min(2, first) : first].count(IGNORED) * 4 <= first:
        return None  # Whole chats are trained on.
    start = 0
    for reply in replies:
        if start and not layout.opens_after_result:
            turn = layout.user_turn.search(row.text, row.place_of(start), row.place_of(reply.header))
            start = row.token_at(turn.start()) if turn else reply.header
        outside = (at for at in range(start, reply.header) if labels[at] != IGNORED and not row.pieces[at].isspace())
        if at := next((at for at in outside if row.ids[at] not in layout.norms.separators), None):
            return "outside", at
        start = reply.stop
    opened = [reply for before, reply in zip([None, *replies], replies, strict=False) if not before or before.is_closed]
    return next((("header-labelled", reply.header) for reply in opened if labels[reply.header] != IGNORED), None)
