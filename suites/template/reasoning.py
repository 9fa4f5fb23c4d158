"""A reply's reasoning, and the tags around it."""

from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.conversations.values import Value
from pytest_tokcheck.core.display import count
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, broken_laws, check, law

from .values import changed, changing, dropped, dropping, repeated, repeating

THINKING = Kinds("template.thinking")
DROPPED = dropping(THINKING, "reasoning", "the reasoning of the current turn", "warn", family="reasoning")
REPEATED = repeating(THINKING, "reasoning", "a reply's reasoning", "warn")
CHANGED = changing(THINKING, "reasoning", "a reply's reasoning", "warn")
_MISTAKEN, _ONCE = (
    "so the model takes the answer for reasoning, or the reverse.",
    "write each tag once, around the reasoning",
)
UNBALANCED = THINKING.warn(
    "unbalanced-{part}",
    "The reasoning tags of {where} are not one balanced block.",
    f"it has {{tags}}, {_MISTAKEN}",
    _ONCE,
)
OUTSIDE = THINKING.warn(
    UNBALANCED.key, "The reasoning stands outside its tags.", f"the block does not hold it, {_MISTAKEN}", _ONCE
)


@check("template.thinking", Need.CONVERSATIONS)
def thinking(model: Model, run: Run) -> Iterator[Fault]:
    """The reasoning of the current turn reaches the prompt, in one block that is closed before the answer.

    Reasoning is given in a field, and in tags inside the content. That of earlier turns may be dropped, and the
    generation prompt may open the block. Each value of an argument such as `enable_thinking` is tried.

    Example: the prompt opens `<think>` twice, or a reply with reasoning never closes it.

    Fix: write the reasoning once, between one opening and one closing tag.
    """
    if not any("reasoning" in form.features or form.think_tags for form in model.chat.own_formats):
        raise Inapplicable("the template has neither reasoning tags nor a field for reasoning")
    return broken_laws(model, run)


@law("template.thinking", "reasoning")
def reasoning_arrives(case: Case) -> Iterator[Fault]:
    for value in (value for value in case.values if value.kind == "reasoning" and value.mark not in case.spans):
        if case.is_lost(value) and not (_is_past(case, value) or case.chat.arguments or case.has("two-replies")):
            # Many templates cut all reasoning out of the content.
            if value.text in str(case.chat.messages[value.message].get("content")):
                yield dropped(DROPPED, case, value, level="note")
            else:
                yield dropped(DROPPED, case, value, needs="reasoning")
        yield from repeated(REPEATED, case, value)
        yield from changed(CHANGED, case, value)


def _is_past(case: Case, value: Value) -> bool:
    own, *later = case.chat.messages[value.message :]
    if case.chat.add_generation_prompt and not own.get("tool_calls"):
        return True
    return any(m["role"] == "user" or (m["role"] == "assistant" and not m.get("tool_calls")) for m in later)


@law("template.thinking", "reasoning")
def is_one_block(case: Case) -> Iterator[Fault]:
    if not case.format.think_tags or not case.has_plain_frame:
        return
    for gap in case.gaps:
        if gap.next_role == "assistant" != gap.role:
            spans = [span for span in case.spans.values() if span.message == gap.number + 1]
            thought = next((span.start for span in spans if span.part == "reasoning"), None)
            if starts := [span.start for span in spans if span.part != "reasoning"]:
                yield from _block(case, "reply", gap.start, min(starts), thought)
        elif not gap.next_role and case.chat.add_generation_prompt:
            yield from _block(case, "prompt", gap.start, len(case.text), None)


def _block(case: Case, part: str, start: int, end: int, thought: int | None) -> Iterator[Fault]:
    """Before a reply's text, or up to the end of a prompt."""
    assert case.format.think_tags
    opener, closer = case.format.think_tags
    tags = [tag for tag in case.tags if start <= tag.start() < end and tag[0] in (opener, closer)]
    written, allowed = [tag[0] for tag in tags], [[opener, closer]]
    if thought is None:  # Some formats mark a reply without reasoning by the closing tag alone.
        allowed += [[], [closer]]
    if part == "prompt":
        allowed.append([opener])
    if case.has("lone-closing-tag"):
        allowed.append([closer])
    evidence: dict[str, Any] = {
        "at": tags[-1].start() if tags else start,
        "expected": "one opening tag, then one closing tag",
    }
    if case.has("inline-reasoning") and False in case.chat.arguments.values():
        evidence["level"] = "note"  # The request turns reasoning off, and holds some.
    if written not in allowed:
        counts = f"{count(written.count(opener), 'opening tag')} and {count(written.count(closer), 'closing tag')}"
        yield UNBALANCED(
            part=part, where="a reply" if part == "reply" else "the generation prompt", tags=counts, **evidence
        )
    elif thought is not None and not (thought < tags[-1].start() and (len(tags) == 1 or tags[0].start() < thought)):
        yield OUTSIDE(part=part, **evidence)
