"""What is wrong with a sequence of ids and labels."""

from collections.abc import Iterator

from pytest_tokcheck.core.display import common_length, excerpt
from pytest_tokcheck.prompts.tags import squeezed
from pytest_tokcheck.training.encoding import Encoded
from pytest_tokcheck.training.forms import IGNORED, Ids, Messages, Trouble
from pytest_tokcheck.training.labels import judge_mask, masked_end, repeats_the_end, with_mask
from pytest_tokcheck.training.layout import Layout, Spelled
from pytest_tokcheck.training.norms import END_OF_TURN_TEXT, Norms


def judge_ids(norms: Norms, layout: Layout | None, row: Ids, encoded: Encoded, *, is_whole: bool) -> Iterator[Trouble]:
    """`is_whole` is false where a trainer cuts one long stream into rows, at any place."""
    labels = row.labels or row.ids
    if norms.seq2seq:
        if row.labels and norms.ends.isdisjoint(row.labels):
            yield "no-end", norms.show_end([n for n in row.labels if n != IGNORED])
    elif len(labels) != len(row.ids):
        yield "labels", f"{len(labels)} labels for {len(row.ids)} ids"
    elif labels != row.ids and any(label != n for label, n in zip(labels, row.ids, strict=True) if label != IGNORED):
        at = next(n for n, label in enumerate(labels) if label not in (IGNORED, row.ids[n]))
        yield "labels", f"from position {at}: ids {row.ids[at : at + 6]}, labels {labels[at : at + 6]}"
    else:
        yield from _of_sampled(norms, row)
        yield from _of_attention(norms, row)
        yield from _of_padding(norms, row, encoded)
        yield from norms.of_inner_bos(encoded.ids)
        if is_whole:
            yield from norms.of_start(encoded.ids, [])
            yield from norms.of_length(len(encoded.ids))
        yield from _of_turns(norms, layout, row, encoded, is_whole)


def _of_turns(norms: Norms, layout: Layout | None, row: Ids, encoded: Encoded, is_whole: bool) -> Iterator[Trouble]:
    ids, labels = encoded.ids, encoded.labels or encoded.ids
    if trouble := norms.spelled_end(encoded.text, ids):
        yield trouble
        return
    spelled = layout.spell(ids) if layout else None
    misplaced = list(layout.judge(spelled)) if layout and spelled else []
    yield from misplaced
    if labels.count(IGNORED) == len(labels):
        yield from [("no-label", norms.show_end(ids))] * is_whole
    elif is_whole and (trouble := _unfinished(norms, row, ids, labels, encoded.text)):
        yield trouble
    elif layout and spelled:
        if is_whole:
            yield from _of_the_last_turn(layout, spelled, row, encoded.text)
        if encoded.labels and not any(kind.startswith("header") for kind, _ in misplaced):
            found = judge_mask(layout, spelled, labels)
            yield from (
                found if is_whole else (t for t in found if t[0] == "masked" and _follows_a_label(norms, encoded))
            )
    elif (at := masked_end(norms, ids, labels)) is not None:
        yield "masked", with_mask(norms.view, ids, labels, at)
    elif is_whole:
        yield from norms.of_answer_label(encoded.text)


def _of_the_last_turn(layout: Layout, spelled: Spelled, row: Ids, text: str) -> Iterator[Trouble]:
    """Of a row whose replies all end as the template ends them."""
    norms, ids = layout.norms, spelled.ids
    if norms.leaves_last_reply_open(text):
        yield "cut" if is_cut(norms, row, ids) else "open-end", norms.show_end(ids)
    elif len(ids) == norms.limit:
        stop = max((reply.stop for reply in layout.replies(spelled) if reply.is_closed), default=len(ids))
        said = row.source.chat.messages[-1].get("content") if isinstance(row.source, Messages) else None
        is_missing = isinstance(said, str) and squeezed(said)[-8:] not in squeezed(text)
        if is_missing or layout.words_of(spelled, stop):
            yield "turns-cut", norms.show_end(ids)


def _follows_a_label(norms: Norms, encoded: Encoded) -> bool:
    return masked_end(norms, encoded.ids, encoded.labels or encoded.ids) is not None


def is_cut(norms: Norms, row: Ids, ids: list[int]) -> bool:
    """A trainer cuts at a round length, or at the model's."""
    return len(ids) == norms.limit or (not len(ids) % 128 and len(ids) == len(row.ids))


def _unfinished(norms: Norms, row: Ids, ids: list[int], labels: list[int], text: str) -> Trouble | None:
    cut, packed, header = is_cut(norms, row, ids), squeezed(text), squeezed(norms.header)
    if not norms.is_chat:
        reply = packed if norms.ends.isdisjoint(ids) else None
    elif header in packed:
        reply = norms.open_reply(packed, header, squeezed(norms.next_turn), last=True)
    elif cut:
        return "cut", excerpt(text)
    else:
        return "prose" if IGNORED not in labels[1:-1] and norms.is_prose(text) else "format", excerpt(text)
    if reply is None:
        return None
    if END_OF_TURN_TEXT.search(text) and norms.separators.isdisjoint(ids[-1:]) and packed.endswith(reply):
        return "as-text", norms.show_end(ids)
    if row.attention_mask and not row.attention_mask[-1] and norms.pad in norms.ends and packed.endswith(reply):
        return "end-is-padding", norms.show_end(ids)
    return "cut" if cut else "no-end", norms.show_end(ids) if packed.endswith(reply) else excerpt(reply, len(reply))


def _of_attention(norms: Norms, row: Ids) -> Iterator[Trouble]:
    """Padding may stand between a prompt and its completion. Real tokens may not be hidden."""
    mask = row.attention_mask or []
    seen = [at for at, bit in enumerate(mask) if bit] if 0 in mask else []
    for at in range(seen[0], seen[-1]) if seen and len(seen) <= seen[-1] - seen[0] else ():
        if not mask[at] and (row.ids[at] != norms.pad or (mask[at - 1] and mask[at + 1] and norms.pad in norms.ends)):
            yield "attention-hole", norms.view.show_near(row.ids, at, 8)
            return


def _of_padding(norms: Norms, row: Ids, encoded: Encoded) -> Iterator[Trouble]:
    if not (row.labels and encoded.labels):
        return
    ids, labels = encoded.ids, encoded.labels
    if len(row.labels) - row.labels.count(IGNORED) > len(labels) - labels.count(IGNORED):
        at = next(n for n, bit in enumerate(row.attention_mask or ()) if not bit and row.labels[n] != IGNORED)
        yield "padding-labelled", with_mask(norms.view, row.ids, row.labels, at)
    elif labels[-3:] == [norms.pad] * 3 or labels[:3] == [norms.pad] * 3:
        yield "padding-labelled", with_mask(norms.view, ids, labels, len(ids) - 1 if labels[-1] == norms.pad else 0)
    else:
        for end in (end for end in norms.ends if labels.count(end) > 1):
            twice = (n for n, label in enumerate(labels) if label == end and end in ids[max(0, n - 2) : n])
            if at := next((n for n in twice if repeats_the_end(norms, ids, n)), 0):
                yield "end-twice", with_mask(norms.view, ids, labels, at)


def _of_sampled(norms: Norms, row: Ids) -> Iterator[Trouble]:
    sampled = list(row.sampled or ())
    while sampled and sampled[-1] == norms.pad:
        sampled.pop()
    starts = [at for at, n in enumerate(row.ids) if n == sampled[0]] if sampled else []
    length, at = max(((common_length(sampled, row.ids[at : at + len(sampled)]), at) for at in starts), default=(0, 0))
    if length < len(sampled) and not (length and at + length == len(row.ids)):
        drawn, trained = sampled[max(0, length - 1) : length + 3], row.ids[at + length - 1 : at + length + 3]
        yield (
            "resampled",
            f"(sampled) {norms.view.show(drawn)}" + f" | (trained) {norms.view.show(trained)}" * bool(length),
        )
