"""Whether a prompt begins the same chat with its reply, and what a new turn does to the old ones."""

import re
from collections.abc import Iterator
from functools import partial

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.leaves import THINK_TAG
from pytest_tokcheck.core.display import common_length, contrast
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.case import Case
from pytest_tokcheck.template.format import Format
from pytest_tokcheck.template.markup import TAG, shared_start
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings
from .turns import lacks_header, tail_of, with_turns

_REPLY = examples.assistant("Zq999x Here is Why.")


@check("template.prefix", Need.CONVERSATIONS)
def prefix(model: Model, run: Run) -> Iterator[Finding]:
    """A generation prompt is the beginning of the same chat with its reply, as text and as ids.

    Otherwise the model is trained on one text and prompted with another, and trainers that find the reply by the
    prompt's length mask the wrong tokens. A reasoning block in the prompt is allowed, and so is a token that merges at
    the seam.

    Example: the generation prompt ends in two line breaks, and a finished reply's role header in one.

    Fix: write the same header in both places.
    """
    form = with_turns(model)
    yield from findings(model, run, _begins_the_reply)
    prompt, whole = form.plain_prompt, form.template.attempt(Chat.of(examples.ANSWERED)) or ""
    if _has_ids(model) and whole.startswith(prompt) and prompt.endswith(" "):
        view = model.tokenizer.view
        ids, all_ids = view.encode(prompt), view.encode(whole)
        if common_length(ids, all_ids) < len(ids):
            yield Finding(
                "note",
                "The prompt ends in a space, which in training is a part of the reply's first token.",
                key="merge-at-seam",
                expected=view.show_near(all_ids, len(ids), 4),
                actual=view.show_near(ids, len(ids), 4),
                labels=("", "with the reply", "prompt"),
                cause="Tokens merge across the boundary between prompt and reply.",
                fix="strip that space from the prompt, and do not find a reply by the prompt's length in ids",
            )


def _before_reply(trial: Trial) -> str | None:
    """What the same chat has before a reply that is added to it."""
    answered = trial.varied(messages=[*trial.chat.messages, _REPLY], add_generation_prompt=False)
    return next((gap.text for gap in answered.gaps if gap.number == len(trial.chat.messages) - 1), None)


def _is_reasoning(form: Format, text: str) -> bool:
    """Whether this holds only tags and words that the template writes around reasoning."""
    pieces = re.findall(rf"{TAG.pattern}|\w+", text)
    return bool(THINK_TAG.search(text)) or (bool(pieces) and all(piece in form.around_reasoning for piece in pieces))


def _begins_the_reply(trial: Trial) -> Iterator[Breach]:
    form, tail = trial.format, tail_of(trial)
    if not (trial.is_single and trial.chat.add_generation_prompt and tail and tail.role in ("user", "tool")):
        return
    if (
        not trial.dimensions.keys() <= {"tools", "argument", "calls"}
        or lacks_header(form, tail)
        or (gap := _before_reply(trial)) is None
    ):
        return
    shared = shared_start(tail.text, gap)
    extra, rest = tail.text[len(shared) :], gap[len(shared) :]
    expected, actual = contrast(gap, tail.text)
    breach = partial(
        Breach,
        most="warn",
        at=tail.start + len(shared),
        expected=expected,
        actual=actual,
        fix="write the same header in both places",
    )
    if (
        extra
        and not THINK_TAG.search(shared)
        and not _is_reasoning(form, extra)
        and not (extra.isspace() and THINK_TAG.match(rest))
    ):
        harm = "it writes the turn one way in the generation prompt, and differently once the reply is there."
        yield breach("differs", "The prompt is not the beginning of the same chat with its reply", harm)
    elif not extra and "\n" in rest and rest.isspace() and not THINK_TAG.search(gap):
        harm = "it leaves that to the model, so replies begin with a line break."
        yield breach("short", "The prompt stops short of the line break that ends the generation prompt", harm)


@check("template.history", Need.CONVERSATIONS)
def history(model: Model, run: Run) -> Iterator[Finding]:
    """Says whether a tool result or a new turn changes the text of earlier ones, and from which token.

    Many templates move the system message, or drop old reasoning, on purpose. This is a note: the model is fine.

    Example: Mistral puts the system message into the last user turn, so a prefix cache misses on every turn.

    Fix: render the whole chat for each turn; never append to an earlier prompt.
    """
    with_turns(model)
    encode = model.tokenizer.view.encode if _has_ids(model) else None

    def only_appends(trial: Trial) -> Iterator[Breach]:
        for kind, summary, earlier in _rewritten(trial):
            at = common_length(earlier, trial.text)
            where = (
                f"token {common_length(encode(earlier), encode(trial.text)) + 1}" if encode else f"character {at + 1}"
            )
            expected, actual = contrast(earlier, trial.text)
            harm = f"the prompt does not begin with the earlier one, so a prefix cache misses from {where} on."
            fix = "render the whole chat for each turn, and expect a prefix cache to miss"
            yield Breach(kind, summary, harm, fix, "", "note", at=at, expected=expected, actual=actual, detail=kind)

    return findings(model, run, only_appends)


def _rewritten(trial: Trial) -> Iterator[tuple[str, str, str]]:
    messages = trial.chat.messages
    last = max((n for n, message in enumerate(messages[:-1]) if message["role"] == "assistant"), default=None)
    if last is None or not trial.is_single or trial.error or not trial.dimensions.keys() <= {"tools", "reasoning"}:
        return
    if (
        any(shape.most != "fail" and shape.name != "reasoning" for shape in trial.shapes)
        or messages[-1]["role"] == "assistant"
    ):
        return
    earlier: Case = trial.varied(messages=messages[: last + 1], add_generation_prompt=False)
    # Not the tag that closes the reply: some formats have another for the last.
    text = earlier.text[: max((span.end for span in earlier.extents.values()), default=0)]
    if last in earlier.extents and not trial.text.startswith(text):
        what = "tool result" if messages[-1]["role"] == "tool" else "new turn"
        lost = any(
            leaf.kind == "reasoning" and leaf.mark not in trial.places
            for leaf in earlier.leaves
            if leaf.mark in earlier.spans
        )
        verb = "removes the reasoning of" if lost else "rewrites"
        yield f"{what.split()[-1]}-{verb.split()[0]}", f"A {what} {verb} earlier turns", text


@check("template.prefill", Need.CONVERSATIONS)
def prefill(model: Model, run: Run) -> Iterator[Finding]:
    """`continue_final_message` gives the prompt and the beginning of the reply, and nothing else.

    transformers renders the unfinished reply as a message, and cuts the text where it ends.

    Example: a template writes a phrase before the last reply only, so a prefilled reply starts unlike any other.

    Fix: write the last reply as every other is written.
    """
    with_turns(model)
    return findings(model, run, _continues_the_prompt)


def _continues_the_prompt(trial: Trial) -> Iterator[Breach]:
    form, gap = trial.format, next((gap for gap in trial.gaps[-2:-1] if gap.role == "user"), None)
    if not (trial.is_single and gap and trial.recipe.turns.endswith("UA") and trial.dimensions.keys() <= {"tools"}):
        return
    if trial.has_parts_as_python:
        return  # template.content reports a Python value.
    continued = trial.varied(continues=True)
    # The format's own tags may stand between: an empty reasoning block, or the name of a channel.
    extra = TAG.sub("", gap.text[len(shared_start(gap.text, form.before_reply)) :])
    if len(re.findall(r"\w+", extra)) > 1 or not continued.text.endswith(trial.chat.messages[-1]["content"]):
        harm = "it writes the last reply unlike earlier ones, and continue_final_message keeps that."
        fix = "write the last reply as the others; or append the text to the prompt yourself"
        expected, actual = contrast(form.before_reply, gap.text)
        yield Breach(
            "differs",
            "A prefilled reply does not continue the prompt",
            harm,
            fix,
            "",
            "warn",
            at=gap.start,
            expected=expected,
            actual=actual,
            detail="prefill",
            shown_by=continued.chat,
        )


def _has_ids(model: Model) -> bool:
    try:
        return not model.tokenizer.is_table
    except Skip:
        return False
