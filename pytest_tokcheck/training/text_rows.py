"""What is wrong with a row of text."""

from collections.abc import Iterator

from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.training.forms import Text
from pytest_tokcheck.training.norms import END_MARKER, Norms, Trouble


def judge_text(norms: Norms, row: Text, ids: list[int]) -> Iterator[Trouble]:
    """`ids` are without the special tokens that encoding adds."""
    text = row.text
    formatted = norms.is_chat and norms.header in text
    yield from norms.of_length(len(ids) + len(norms.adds_bos))
    if norms.seq2seq:
        return
    if row.has_empty_reply:
        yield "empty-reply", excerpt(text, len(text))
    if norms.is_chat and not formatted:
        yield "plain-pair" if row.is_pair else "format", excerpt(text)
    else:
        yield from norms.of_start(ids, norms.adds_bos)
    reply = norms.open_reply(text, norms.header, norms.next_turn, last=not row.is_pair) if formatted else None
    if spelled := norms.spelled_end(text, ids):
        yield spelled
    elif reply is not None:
        yield "no-end", excerpt(reply, len(reply))
    elif (row.is_pair or not norms.is_chat) and not text.rstrip().endswith(tuple(norms.end_texts)):
        kind = "trainer-ends" if row.is_pair else "no-eos"
        yield "as-text" if END_MARKER.search(text) else kind, excerpt(text, len(text))
