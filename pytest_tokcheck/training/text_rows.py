"""What is wrong with a row of text."""

from collections.abc import Iterator

from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.training.forms import Text, Trouble
from pytest_tokcheck.training.layout import Layout
from pytest_tokcheck.training.norms import END_OF_TURN_TEXT, Norms


def judge_text(norms: Norms, layout: Layout | None, row: Text, ids: list[int]) -> Iterator[Trouble]:
    """`ids` are without the special tokens that encoding adds."""
    text, is_pair = row.text, row.prompt is not None
    formatted = norms.is_chat and norms.header in text
    added = norms.added_before(text)
    yield from norms.of_length(len(ids) + len(added))
    if norms.seq2seq:
        return
    if is_pair and not text[len(row.prompt or "") :].strip():
        yield "empty-reply", excerpt(text, len(text))
    if not norms.is_chat:
        yield from norms.of_answer_label(text)
    if norms.is_chat and not formatted:
        yield "plain-pair" if is_pair else "prose" if norms.is_prose(text) else "format", excerpt(text)
    else:
        yield from norms.of_start(ids, added)
        yield from norms.of_inner_bos(added + ids)
    if layout and formatted:
        yield from layout.judge(layout.spell(ids))
    yield from _of_its_end(norms, text, ids, is_pair, formatted)


def _of_its_end(norms: Norms, text: str, ids: list[int], is_pair: bool, formatted: bool) -> Iterator[Trouble]:
    reply = norms.open_reply(text, norms.header, norms.next_turn, last=not is_pair) if formatted else None
    eos, end = norms.eos_text, excerpt(text, len(text))
    if spelled := norms.spelled_end(text, ids):
        yield spelled
    elif reply is not None:
        yield "no-end", excerpt(reply, len(reply))
    elif (is_pair or not norms.is_chat) and not text.rstrip().endswith(tuple(norms.end_texts)):
        is_other = formatted and norms.closes_last_reply and norms.eos not in norms.end_of_turn_ids
        kind = "no-eos" if not is_pair else "trainer-other-end" if is_other else "trainer-ends"
        yield "as-text" if END_OF_TURN_TEXT.search(text) else kind, end
    elif eos and text.rstrip().endswith(eos):
        if text.rstrip().removesuffix(eos).rstrip().endswith(eos):
            yield "end-twice", end
        elif not text.endswith(eos):
            yield "trainer-second-end", end
