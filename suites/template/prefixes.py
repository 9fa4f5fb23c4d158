"""Whether a prompt begins the same chat with its reply, and what a new turn does to the old ones."""

import re
from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, contrast
from pytest_tokcheck.core.errors import Refused, Skip
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, broken_laws, check, law
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.template.jinja import Template

from .turns import lacks_header, tail_of

_REPLY = examples.assistant("Zq999x It is.")
_SAME_HEADER = "write the same header in both places"
PREFIX = Kinds("template.prefix")
DIFFERS = PREFIX.warn(
    "differs",
    "The prompt is not the beginning of the same chat with its reply.",
    "it writes the turn one way in the generation prompt, and differently once the reply is there.",
    _SAME_HEADER,
)
SHORT = PREFIX.warn(
    "short",
    "The prompt stops short of the line break that ends the generation prompt.",
    "it leaves that to the model, so replies begin with a line break.",
    _SAME_HEADER,
)
SEAM = PREFIX.note(
    "merge-at-seam",
    "The prompt ends in a space, which in training is a part of the reply's first token.",
    "Tokens merge across the boundary between prompt and reply.",
    "strip that space from the prompt, and do not find a reply by the prompt's length in ids",
)


@check("template.prefix", Need.CONVERSATIONS)
def prefix(model: Model, run: Run) -> Iterator[Fault]:
    """A generation prompt is the beginning of the same chat with its reply, as text and as ids.

    Otherwise the model is trained on one text and prompted with another, and trainers that find the reply by the
    prompt's length mask the wrong tokens. A reasoning block in the prompt is allowed, and so is a token that merges at
    the seam.

    Example: the generation prompt ends in two line breaks, and a finished reply's role header in one.

    Fix: write the same header in both places.
    """
    yield from broken_laws(model, run)
    prompt, whole = model.chat.format.plain_prompt, model.chat.renderer.attempt(Chat.of(examples.ANSWERED)) or ""
    if _has_ids(model) and whole.startswith(prompt) and prompt.endswith(" "):
        view = model.tokenizer.view
        ids, all_ids = view.encode(prompt), view.encode(whole)
        if common_length(ids, all_ids) < len(ids):
            expected, actual = view.show_near(all_ids, len(ids), 4), view.show_near(ids, len(ids), 4)
            yield SEAM(expected=expected, actual=actual, labels=("", "with the reply", "prompt"))


def _before_reply(case: Case) -> str | None:
    """What the same chat has before a reply that is added to it."""
    answered = case.varied(messages=[*case.chat.messages, _REPLY], add_generation_prompt=False)
    return next((gap.text for gap in answered.gaps if gap.number == len(case.chat.messages) - 1), None)


def _is_reasoning(form: ChatFormat, text: str) -> bool:
    """Whether this holds only tags and words that the template writes around reasoning."""
    pieces = re.findall(rf"{form.tag.pattern}|\w+", text)
    return bool(form.think_tag.search(text)) or (bool(pieces) and all(each in form.around_reasoning for each in pieces))


@law("template.prefix", "headers")
def begins_the_reply(case: Case) -> Iterator[Fault]:
    form, tail = case.format, tail_of(case)
    if not (case.is_single and case.chat.add_generation_prompt and tail and tail.role in ("user", "tool")):
        return
    if case.dimensions.keys() - {"tools", "argument", "calls"} or lacks_header(form, tail):
        return
    if (gap := _before_reply(case)) is None:
        return
    shared = form.shared_start(tail.text, gap)
    extra, rest = tail.text[len(shared) :], gap[len(shared) :]
    expected, actual = contrast(gap, tail.text)
    is_at_reasoning = form.think_tag.search(shared) or (extra.isspace() and form.think_tag.match(rest))
    if extra and not is_at_reasoning and not _is_reasoning(form, extra):
        yield DIFFERS(at=tail.start + len(shared), expected=expected, actual=actual)
    elif not extra and "\n" in rest and rest.isspace() and not form.think_tag.search(gap):
        yield SHORT(at=tail.start + len(shared), expected=expected, actual=actual)


HISTORY = Kinds("template.history")
_MISSES = "the prompt does not begin with the earlier one, so a prefix cache misses from {where} on."
_WHOLE = "render the whole chat for each turn, and expect a prefix cache to miss"
REMOVES = HISTORY.note("{last}-removes", "A {message} removes the reasoning of earlier turns.", _MISSES, _WHOLE)
REWRITES = HISTORY.note("{last}-rewrites", "A {message} rewrites earlier turns.", _MISSES, _WHOLE)


@check("template.history", Need.CONVERSATIONS)
def history(model: Model, run: Run) -> Iterator[Fault]:
    """Says whether a tool result or a new turn changes the text of earlier ones, and from which token.

    Many templates move the system message, or drop old reasoning, on purpose. This is a note: the model is fine.

    Example: Mistral puts the system message into the last user turn, so a prefix cache misses on every turn.

    Fix: render the whole chat for each turn; never append to an earlier prompt.
    """
    for fault in broken_laws(model, run):
        if _has_ids(model):
            earlier, later = map(model.tokenizer.view.encode, fault.fields["texts"])
            where = f"token {common_length(earlier, later) + 1}"
            fault = replace(fault, fields={**fault.fields, "where": where})
        yield fault


@law("template.history", "headers")
def only_appends(case: Case) -> Iterator[Fault]:
    messages = case.chat.messages
    last = max((n for n, message in enumerate(messages[:-1]) if message["role"] == "assistant"), default=None)
    if last is None or not case.is_single or case.error or case.dimensions.keys() - {"tools", "reasoning"}:
        return
    is_rare = any(shape.most != "fail" and shape.name != "reasoning" for shape in case.shapes)
    if is_rare or messages[-1]["role"] == "assistant":
        return
    earlier = case.varied(messages=messages[: last + 1], add_generation_prompt=False)
    # Not the tag that closes the reply: some formats have another for the last.
    text = earlier.text[: max((span.end for span in earlier.extents.values()), default=0)]
    if last in earlier.extents and not case.text.startswith(text):
        thoughts = (mark for mark, span in earlier.spans.items() if span.part == "reasoning")
        is_result = messages[-1]["role"] == "tool"
        at, (expected, actual) = common_length(text, case.text), contrast(text, case.text)
        yield (REMOVES if any(mark not in case.places for mark in thoughts) else REWRITES)(
            last="result" if is_result else "turn",
            message="tool result" if is_result else "new turn",
            where=f"character {at + 1}",
            texts=(text, case.text),
            at=at,
            expected=expected,
            actual=actual,
            place="any",
        )


PREFILL = Kinds("template.prefill").warn(
    "differs",
    "A prefilled reply does not continue the prompt.",
    "it writes the last reply unlike earlier ones, and continue_final_message keeps that.",
    "write the last reply as the others; or append the text to the prompt yourself",
)


@check("template.prefill", Need.TEMPLATE, Need.CONVERSATIONS)
def prefill(model: Model, run: Run) -> Iterator[Fault]:
    """`continue_final_message` gives the prompt and the beginning of the reply, and nothing else.

    transformers renders the unfinished reply as a message, and cuts the text where it ends.

    Example: a template writes a phrase before the last reply only, so a prefilled reply starts unlike any other.

    Fix: write the last reply as every other is written.
    """
    return broken_laws(model, run)


@law("template.prefill", "headers")
def continues_the_prompt(case: Case) -> Iterator[Fault]:
    form, gap = case.format, next((gap for gap in case.gaps[-2:-1] if gap.role == "user"), None)
    if not (case.is_single and gap and case.spec.turns.endswith("UA") and case.dimensions.keys() <= {"tools"}):
        return
    continued = case.varied(continues=True)
    if continued.text == case.text and not isinstance(form.renderer, Template):
        return  # Code need not know of continue_final_message.
    if case.has_parts_as_python or isinstance(continued.error, Refused):
        return  # template.content reports a Python value.
    # The format's own tags may stand between: an empty reasoning block, or the name of a channel.
    extra = form.tag.sub("", gap.text[len(form.shared_start(gap.text, form.before_reply)) :])
    if len(re.findall(r"\w+", extra)) > 1 or not continued.text.endswith(case.chat.messages[-1]["content"]):
        expected, actual = contrast(form.before_reply, gap.text)
        yield PREFILL(expected=expected, actual=actual, place="any", chat=continued.chat)


def _has_ids(model: Model) -> bool:
    try:
        return not model.tokenizer.is_table
    except Skip:
        return False
