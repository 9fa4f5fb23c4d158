"""Tags that open a block, and those that close it."""

from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations.leaves import THINK_TAG
from pytest_tokcheck.core.display import count
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.markup import TAG, tag_name
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings
from .values import changed, dropped, is_lost, repeated


def blocks_close(trial: Trial) -> Iterator[Breach]:
    """Instructions name tags without closing them, so counting starts at the first question."""
    form, extents = trial.format, trial.extents
    blocks = form.inner_blocks
    first = next((span.end for n, span in extents.items() if trial.chat.messages[n]["role"] == "user"), None)
    if not blocks or first is None or not trial.has_plain_frame or len(trial.chat.messages) - 1 not in extents:
        return
    last = max(span.end for span in extents.values())
    openers = {closer: opener for opener, closer in blocks.items()}
    spare, opened = dict.fromkeys(blocks, 0), {opener: list[int]() for opener in blocks}
    for match in TAG.finditer(trial.frame.replace("\0", "_")):
        tag, at = tag_name(match[0]), match.start()
        if tag in blocks and at < first:
            spare[tag] += 1
        elif tag in blocks:
            opened[tag].append(at)
        elif tag in openers and opened[openers[tag]]:
            opened[openers[tag]].pop()
        elif tag in openers and (at < first or spare[openers[tag]]):
            spare[openers[tag]] = max(0, spare[openers[tag]] - 1)
        elif tag in openers:
            yield _unbalanced(tag, f"writes {tag} without its {openers[tag]}", "closed", at)
            return
    # A prompt may open a block for the model, and a turn may stay open from a call until its last reply.
    is_finished = trial.chat.messages[-1]["role"] == "assistant" and not trial.chat.messages[-1].get("tool_calls")
    for tag, places in opened.items():
        if (left := [at for at in places if at < last])[0 if is_finished or tag not in form.before_reply else 1 :]:
            yield _unbalanced(tag, f"opens {tag} and never closes it", "open", left[0])
    yield from _tools_block(trial)


def _tools_block(trial: Trial) -> Iterator[Breach]:
    at = next(
        (trial.places[leaf.mark][0] for leaf in trial.leaves if leaf.kind == "tool" and leaf.mark in trial.places), 0
    )
    before = list(TAG.finditer(trial.text, max(0, at - 80), at))
    if (
        before
        and (closer := trial.format.inner_blocks.get(tag := tag_name(before[-1][0])))
        and closer not in trial.text[at:]
    ):
        yield _unbalanced(tag, f"opens {tag} and never closes it", "open", before[-1].start())


def _unbalanced(tag: str, what: str, how: str, at: int) -> Breach:
    harm = "the model reads a block that is not as in its training."
    return Breach(
        f"{tag}-{how}",
        f"The template {what}",
        harm,
        "close each block that is opened, once",
        "",
        "warn",
        at=at,
        detail=tag,
    )


@check("template.thinking", Need.CONVERSATIONS)
def thinking(model: Model, run: Run) -> Iterator[Finding]:
    """The reasoning of the current turn reaches the prompt, in one block that is closed before the answer.

    Reasoning is given in a field, and in tags inside the content. That of earlier turns may be dropped, and the
    generation prompt may open the block. Each value of an argument such as `enable_thinking` is tried.

    Example: the prompt opens `<think>` twice, or a reply with reasoning never closes it.

    Fix: write the reasoning once, between one opening and one closing tag.
    """
    if model.chat.format.features.isdisjoint(("reasoning", "reasoning tags")):
        raise Inapplicable("the template has neither reasoning tags nor a field for reasoning")
    return findings(model, run, _reasoning_arrives, _is_one_block)


def _reasoning_arrives(trial: Trial) -> Iterator[Breach]:
    messages = trial.chat.messages
    for leaf in (leaf for leaf in trial.leaves if leaf.kind == "reasoning" and leaf.mark not in trial.spans):
        later = messages[leaf.message + 1 :]
        is_over = any(m["role"] == "user" or (m["role"] == "assistant" and not m.get("tool_calls")) for m in later)
        is_over |= trial.chat.add_generation_prompt and not messages[leaf.message].get("tool_calls")
        if is_lost(trial, leaf) and not (is_over or trial.chat.arguments or trial.has("two-replies")):
            # Many templates cut all reasoning out of the content.
            is_inline = leaf.text in str(messages[leaf.message].get("content"))
            yield dropped(
                trial,
                leaf,
                "reasoning",
                "the reasoning of the current turn",
                "note" if is_inline else "warn",
                "" if is_inline else "reasoning",
            )
        yield from repeated(trial, leaf, "reasoning", "a reply's reasoning", "warn")
        yield from changed(trial, leaf, "reasoning", "a reply's reasoning", "warn")


def _is_one_block(trial: Trial) -> Iterator[Breach]:
    if not trial.format.think_tags or not trial.has_plain_frame:
        return
    gaps, thoughts = (
        {gap.number: gap for gap in trial.gaps},
        {leaf.message: leaf for leaf in trial.leaves if leaf.kind == "reasoning"},
    )
    for number, gap in gaps.items():
        if gap.next_role == "assistant" != gap.role:
            texts = [
                span.start
                for leaf in trial.leaves
                if leaf.message == number + 1 and leaf.kind != "reasoning" and (span := trial.spans.get(leaf.mark))
            ]
            thought = trial.spans.get(thoughts[number + 1].mark) if number + 1 in thoughts else None
            if texts:
                yield from _block(trial, "a reply", gap.start, min(texts), thought and thought.start)
        elif not gap.next_role and trial.chat.add_generation_prompt:
            yield from _block(trial, "the generation prompt", gap.start, len(trial.text), None)


def _block(trial: Trial, place: str, start: int, end: int, thought: int | None) -> Iterator[Breach]:
    """Before a reply's text, or up to the end of a prompt."""
    tags = list(THINK_TAG.finditer(trial.text, start, end))
    closes = ["/" in tag[0] for tag in tags]
    # Some formats mark a reply without reasoning by the closing tag alone.
    allowed = [[False, True], *([[], [True]] if thought is None else []), *([[False]] if place != "a reply" else [])]
    allowed += [[True]] if trial.has("lone-closing-tag") else []
    if closes not in allowed:
        written = f"{count(closes.count(False), 'opening tag')} and {count(closes.count(True), 'closing tag')}"
        summary, harm = f"The reasoning tags of {place} are not one balanced block", f"it has {written}"
    elif thought is not None and not (tags[-1].start() > thought and (len(tags) == 1 or tags[0].start() < thought)):
        summary, harm = "The reasoning stands outside its tags", "the block does not hold it"
    else:
        return
    harm += ", so the model takes the answer for reasoning, or the reverse."
    kind = f"unbalanced-{place.split()[-1]}"
    yield Breach(
        kind,
        summary,
        harm,
        "write each tag once, around the reasoning",
        "",
        "warn",
        at=tags[-1].start() if tags else start,
        expected="one opening tag, then one closing tag",
    )
