"""What is wrong with a chosen and a rejected example as a pair."""

from collections.abc import Iterator

from pytest_tokcheck.core.display import common_length, excerpt
from pytest_tokcheck.training.encoding import Encoded
from pytest_tokcheck.training.forms import Ids, Messages, Trouble
from pytest_tokcheck.training.norms import Norms


def judge_pair(norms: Norms, chosen: Encoded, rejected: Encoded) -> Iterator[Trouble]:
    first, second = (
        side.example.source if isinstance(side.example, Ids) else side.example for side in (chosen, rejected)
    )
    if chosen.ids[: norms.limit] == rejected.ids[: norms.limit]:
        is_same = first == second if first else len(chosen.ids) != norms.limit and chosen.ids == rejected.ids
        yield "same-sides" if is_same else "same-ids", excerpt(chosen.text, len(chosen.text))
    if not (isinstance(first, Messages) and isinstance(second, Messages)):
        yield from _of_texts(norms, chosen.text, rejected.text)
        return
    ours, theirs = first.chat.messages, second.chat.messages
    at = next((n for n, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    if at is not None and not ours[at]["role"] == theirs[at]["role"] == "assistant":
        said = [f"{each[at]['role']}: {excerpt(str(each[at].get('content')), width=60)}" for each in (ours, theirs)]
        yield "other-prompt", f"chosen has {said[0]}, rejected has {said[1]}"
    for side in (first, second):
        messages = side.chat.messages
        if (
            side.prompt
            and messages[side.prompt]["role"] != "assistant"
            and messages[side.prompt] in messages[: side.prompt]
        ):
            yield "prompt-twice", str(side.chat)
        elif messages[-1]["role"] != "assistant":
            yield "side-without-reply", str(side.chat)


def _of_texts(norms: Norms, chosen: str, rejected: str) -> Iterator[Trouble]:
    header = norms.header.strip()
    if header and header in chosen and header in rejected and chosen.split(header)[0] != rejected.split(header)[0]:
        at = common_length(chosen, rejected)
        yield "other-prompt", f"chosen has {excerpt(chosen, at, 60)}, rejected has {excerpt(rejected, at, 60)}"
