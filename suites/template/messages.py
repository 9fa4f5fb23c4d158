"""Whether every message reaches the prompt: once, unchanged and in order."""

from collections.abc import Iterator
from itertools import pairwise

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.leaves import Leaf
from pytest_tokcheck.conversations.shapes import Shape
from pytest_tokcheck.core.display import contrast, excerpt, quote
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.needs import Cost, Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.case import Case
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings
from .values import changed, dropped, holds_no_python_value, is_lost, repeated


def _name(role: str) -> tuple[str, str]:
    return ("reply", "a reply") if role == "assistant" else (role, f"a {role} message")


def _texts(trial: Trial) -> list[Leaf]:
    """Those that are not simply there. template.tool-calls has the results."""
    unplaced = (leaf for leaf in trial.leaves if leaf.kind == "text" and leaf.mark not in trial.spans)
    return [leaf for leaf in unplaced if trial.role_of(leaf) != "tool"]


@check("template.messages", Need.CONVERSATIONS, cost=Cost.HEAVY)
def messages(model: Model, run: Run) -> Iterator[Finding]:
    """Each message appears in the prompt once and in order, or the template refuses the chat.

    A template that knows only some roles drops the others in silence. System text may move into a user turn. Two
    messages with the same text must render as two different ones do. Text beside a tool call, and the system message
    of a chat that has tools or ends in a reply, are dropped by some vendors on purpose, so those only warn.

    Example: the first Phi-3 templates dropped the system message.

    Fix: write the role in the template, or call `raise_exception` for it.
    """
    return findings(model, run, _each_is_written_once, _keeps_the_order, _equal_texts_render_alike)


def _each_is_written_once(trial: Trial) -> Iterator[Breach]:
    for leaf in _texts(trial):
        message, chat = trial.chat.messages[leaf.message], trial.chat
        ends_otherwise = chat.messages[-1]["role"] != "user" or chat.tools
        by_design = message.get("tool_calls") or (message["role"] == "system" and ends_otherwise)
        if is_lost(trial, leaf):
            yield dropped(trial, leaf, *_name(message["role"]), "warn" if by_design else "fail")
        yield from repeated(trial, leaf, *_name(message["role"]))


def _keeps_the_order(trial: Trial) -> Iterator[Breach]:
    messages = trial.chat.messages
    placed = [
        (leaf, span.start)
        for leaf in trial.leaves
        if leaf.message >= 0
        and (span := trial.spans.get(leaf.mark))
        and messages[leaf.message]["role"] not in ("system", "developer")
    ]
    if all(first[1] < second[1] for first, second in pairwise(placed)):
        return
    for n, (first, start) in enumerate(placed):
        second = next(
            (leaf for leaf, other in placed[n + 1 : n + 12] if other < start and _must_follow(trial, first, leaf)), None
        )
        if second:
            beside = first.kind == "text" and messages[first.message].get("tool_calls")
            name, what = (
                ("text", "the text that introduces a call behind its result") if beside else ("message", "a message")
            )
            most: Level = "warn" if beside or first.kind == "reasoning" else "fail"
            harm, expected = (
                "the model reads the chat in the wrong order.",
                f"{quote(first.text[:30])} before {quote(second.text[:30])}",
            )
            yield Breach(
                f"{name}-moved",
                f"The template moves {what}",
                harm,
                "keep the order of the chat",
                "garbles",
                most,
                "",
                start,
                expected,
            )
            return


def _must_follow(trial: Trial, first: Leaf, second: Leaf) -> bool:
    """A reply's text and its calls may come in either order, as may arguments, and results that are matched by id."""
    if first.message != second.message:
        return not (trial.role_of(first) == trial.role_of(second) == "tool" and trial.has("results-reversed"))
    return first.kind == "reasoning" or (
        first.kind == second.kind and (first.kind == "text" or first.item != second.item)
    )


def _equal_texts_render_alike(trial: Trial) -> Iterator[Breach]:
    """A template that compares messages, and not their places, takes one for the other."""
    if not trial.is_single or not trial.is_faithful or trial.dimensions.keys() - {"tools"}:
        return
    for role in ("user", "assistant", "tool"):
        own = [message for message in trial.chat.messages if message["role"] == role and message.get("content")]
        if len(own) > 1:
            first, last = own[0]["content"], own[-1]["content"]
            again = trial.varied(messages=[{**m, "content": first} if m is own[-1] else m for m in trial.chat.messages])
            if not again.error and again.text != (right := trial.text.replace(last, first)):
                is_dropped = again.text.count(first) < right.count(first)
                summary = f"The template {'drops' if is_dropped else 'misrenders'} a message that equals another"
                harm, fix = "it tells messages apart by their value.", "compare their places, with loop.index"
                expected, actual = contrast(right, again.text)
                yield Breach(
                    "equal-texts",
                    summary,
                    harm,
                    fix,
                    "garbles",
                    "fail" if is_dropped else "warn",
                    expected=expected,
                    actual=actual,
                    detail="equal",
                    shown_by=again.chat,
                )


@check("template.content", Need.PLAIN_CHAT, Need.SURVEY)
def content(model: Model, run: Run) -> Iterator[Finding]:
    """A message's text reaches the prompt as it was written, and changes nothing else in it.

    Markup, code, other scripts and long texts are tried in each role. Trimming the ends is allowed. No Python value
    may show, and a string must render as a list of one part does.

    Example: a stray `| e` filter turns "<b>" into "&lt;b&gt;", or `| truncate` cuts long messages.

    Fix: remove the filter from the template.
    """
    yield from findings(model, run, _is_unchanged)
    if not model.chat.format.task:
        yield from findings(model, run, holds_no_python_value, spellings_render_alike, about="chat")
        yield from findings(model, run, _changes_only_its_span)
        yield from _takes_a_string(model)


def _is_unchanged(trial: Trial) -> Iterator[Breach]:
    for leaf in _texts(trial):
        # A template for one task may put its input into the form of its training data.
        yield from changed(trial, leaf, "text", "a message's text", "note" if trial.format.task else "fail")


def _differs(trial: Trial, shape: Shape) -> tuple[str, str] | None:
    """The frames with and without a shape, if they differ in more than whitespace. Other laws report a lost leaf."""
    if not trial.is_single or not trial.is_faithful or not (twin := trial.without(shape)).is_faithful:
        return None
    ours, theirs = ("".join(each.frame.replace("\0", "").split()) for each in (trial, twin))
    return contrast(twin.text, trial.text) if ours != theirs and trial.spans.keys() == twin.spans.keys() else None


def spellings_render_alike(trial: Trial) -> Iterator[Breach]:
    for shape in (shape for shape in trial.recipe.chosen if shape.is_spelling):
        if (pair := _differs(trial, shape)) and not any(holds_no_python_value(trial)):
            harm, fix = "the same request, spelled without it, gives a different prompt.", "treat both spellings alike"
            yield Breach(
                "differs", "The prompt changes", harm, fix, "garbles", "warn", expected=pair[0], actual=pair[1]
            )


def _changes_only_its_span(trial: Trial) -> Iterator[Breach]:
    if (shape := trial.dimensions.get("text")) and not trial.has("padded") and (pair := _differs(trial, shape)):
        harm, fix = "what it writes around a message depends on the message's text.", "do not test the content there"
        yield Breach(
            "frame", "The template's own text changes", harm, fix, "", "warn", expected=pair[0], actual=pair[1]
        )


def _takes_a_string(model: Model) -> Iterator[Finding]:
    template, chat = model.chat.template, Chat(examples.ONE_TURN)
    if not template.dialect.list_content:
        return
    plain = Case(template, template.dialect.without_parts.adapt(chat), adapt=False)
    if examples.QUESTION not in plain.text:
        yield Finding(
            "note" if plain.error else "warn",
            f"The template {'raises on' if plain.error else 'drops'} content that is a string, "
            f"and not a list of parts.",
            key="string-raises" if plain.error else "string-dropped",
            input=str(chat),
            request=template.request(plain.chat, adapt=False),
            actual=str(plain.error or excerpt(plain.text, len(plain.text), 160)),
            labels=("chat", "", "error" if plain.error else "prompt"),
            cause=f"{template} takes only a list of parts. Processors and vLLM make one, and a tokenizer does not.",
            fix='send [{"type": "text", "text": ...}]'
            if plain.error
            else f"in {template}, write the content if it is a string",
            file=template.file,
            shape="content as a string",
            effect="crashes" if plain.error else "drops",
        )
