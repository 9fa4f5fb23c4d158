"""Whether every message reaches the prompt: once, unchanged and in order."""

from collections.abc import Iterator
from itertools import pairwise

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.values import Value
from pytest_tokcheck.core.display import contrast, excerpt, quote
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Case, Cost, Fault, Kinds, Model, Need, Run, broken_laws, check, law
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.rendering import Rendering

from .general import differs_without
from .values import changed, changing, dropped, dropping, repeated, repeating

_OR_REFUSE = "write that text into the prompt, or refuse the chat with raise_exception"
_BEFORE_THE_CALL = "write the text before the call, if the model was trained with such replies"

MESSAGES = Kinds("template.messages")
DROPPED = dropping(MESSAGES, "{role}", "{message}")
INSTRUCTIONS_DROPPED = {
    role: dropping(MESSAGES, role, "{message}", family="instructions") for role in ("system", "developer")
}
REPEATED = repeating(MESSAGES, "{role}", "{message}")
_DISORDER, _KEEP = "the model reads the chat in the wrong order.", "keep the order of the chat"
MOVED = MESSAGES.fail("message-moved", "{renderer} moves a message.", _DISORDER, _KEEP, effect="garbles")
TEXT_MOVED = MESSAGES.warn(
    "text-moved",
    "{renderer} moves the text that introduces a call behind its result.",
    _DISORDER,
    _KEEP,
    effect="garbles",
)
EQUAL_TEXTS = MESSAGES.fail(
    "equal-texts",
    "{renderer} {verb} a message that equals another.",
    "it tells messages apart by their value.",
    "compare their places, with loop.index",
    effect="garbles",
)


def _unplaced_texts(case: Case) -> list[Value]:
    """template.tool-calls has the results."""
    unplaced = (value for value in case.values if value.kind == "text" and value.mark not in case.spans)
    return [value for value in unplaced if case.role_of(value) != "tool"]


@check("template.messages", Need.CONVERSATIONS, cost=Cost.HEAVY)
def messages(model: Model, run: Run) -> Iterator[Fault]:
    """Each message appears in the prompt once and in order, or the template refuses the chat.

    A template that knows only some roles drops the others in silence. System text may move into a user turn. Two
    messages with the same text must render as two different ones do. Text beside a tool call, and the system message
    of a chat that has tools or ends in a reply, are dropped by some vendors on purpose, so those only warn.

    Example: the first Phi-3 templates dropped the system message.

    Fix: write the role in the template, or call `raise_exception` for it.
    """
    return broken_laws(model, run)


@law("template.messages")
def each_is_written_once(case: Case) -> Iterator[Fault]:
    for value in _unplaced_texts(case):
        message, chat = case.chat.messages[value.message], case.chat
        role = "reply" if message["role"] == "assistant" else message["role"]
        named = "a reply" if role == "reply" else f"a {role} message"
        ends_otherwise = chat.messages[-1]["role"] != "user" or chat.tools
        by_design = message.get("tool_calls") or (role == "system" and ends_otherwise)
        if case.is_lost(value):
            yield dropped(
                INSTRUCTIONS_DROPPED.get(role, DROPPED),
                case,
                value,
                role=role,
                message=named,
                level="warn" if by_design else "fail",
                fix=_BEFORE_THE_CALL if message.get("tool_calls") else _OR_REFUSE,
            )
        yield from repeated(REPEATED, case, value, role=role, message=named)


@law("template.messages")
def keeps_the_order(case: Case) -> Iterator[Fault]:
    placed = [
        (value, case.spans[value.mark].start)
        for value in case.values
        if value.mark in case.spans and case.role_of(value) not in ("", "system", "developer")
    ]
    if all(first[1] < second[1] for first, second in pairwise(placed)):
        return
    for n, (first, start) in enumerate(placed):
        for second, other in placed[n + 1 : n + 12]:
            if other < start and _must_follow(case, first, second):
                introduces_a_call = first.kind == "text" and case.chat.messages[first.message].get("tool_calls")
                yield (TEXT_MOVED if introduces_a_call else MOVED)(
                    level="warn" if first.kind == "reasoning" else "fail",
                    at=start,
                    expected=f"{quote(first.text[:30])} before {quote(second.text[:30])}",
                )
                return


def _must_follow(case: Case, first: Value, second: Value) -> bool:
    """A reply's text and its calls may come in either order, as may arguments, and results that are matched by id."""
    if first.message != second.message:
        return not (case.role_of(first) == case.role_of(second) == "tool" and case.has("results-reversed"))
    if first.kind == "reasoning":
        return True
    return first.kind == second.kind and (first.kind == "text" or first.item != second.item)


@law("template.messages")
def equal_texts_render_alike(case: Case) -> Iterator[Fault]:
    """A template that compares messages, and not their places, takes one for the other."""
    if not case.is_single or not case.is_faithful or case.dimensions.keys() - {"tools"}:
        return
    for role in ("user", "assistant", "tool"):
        own = [message for message in case.chat.messages if message["role"] == role and message.get("content")]
        if len(own) < 2:
            continue
        first, last = own[0]["content"], own[-1]["content"]
        again = case.varied(messages=[{**m, "content": first} if m is own[-1] else m for m in case.chat.messages])
        if not again.error and again.text != (right := case.text.replace(last, first)):
            is_dropped = again.text.count(first) < right.count(first)
            verb = "drops" if is_dropped else "misrenders"
            level: Level = "fail" if is_dropped else "warn"
            expected, actual = contrast(right, again.text)
            yield EQUAL_TEXTS(verb=verb, level=level, expected=expected, actual=actual, place="any", chat=again.chat)


CONTENT = Kinds("template.content")
CHANGED = changing(CONTENT, "text", "a message's text")
FRAME = CONTENT.warn(
    "frame",
    "The template's own text changes.",
    "what it writes around a message depends on the message's text.",
    "do not test the content there",
)
_ONLY_PARTS = "{template} takes only a list of parts. Processors and vLLM make one, and a tokenizer does not."
STRING_DROPPED = CONTENT.warn(
    "string-dropped",
    "The template drops content that is a string, and not a list of parts.",
    _ONLY_PARTS,
    "in {template}, write the content if it is a string",
    effect="drops",
)
STRING_RAISES = CONTENT.note(
    "string-raises",
    "The template raises on content that is a string, and not a list of parts.",
    _ONLY_PARTS,
    'send [{{"type": "text", "text": ...}}]',
    effect="crashes",
)


@check("template.content", Need.PLAIN_CHAT, Need.CASES)
def content(model: Model, run: Run) -> Iterator[Fault]:
    """A message's text reaches the prompt as it was written, and changes nothing else in it.

    Markup, code, other scripts and long texts are tried in each role. Trimming the ends is allowed. No Python value
    may show, and a string must render as a list of one part does.

    Example: a stray `| e` filter turns "<b>" into "&lt;b&gt;", or `| truncate` cuts long messages.

    Fix: remove the filter from the template.
    """
    yield from broken_laws(model, run)
    if not model.chat.format.task and model.chat.renderer.dialect.list_content:
        yield from _takes_a_string(model.chat.format)


@law("template.content", for_tasks=True)
def is_unchanged(case: Case) -> Iterator[Fault]:
    for value in _unplaced_texts(case):
        # A template for one task may put its input into the form of its training data.
        yield from changed(CHANGED, case, value, "note" if case.format.task else "fail")


@law("template.content")
def changes_only_its_span(case: Case) -> Iterator[Fault]:
    if (shape := case.dimensions.get("text")) and not case.has("padded") and (pair := differs_without(case, shape)):
        yield FRAME(expected=pair[0], actual=pair[1])


def _takes_a_string(form: ChatFormat) -> Iterator[Fault]:
    renderer, chat = form.renderer, Chat(examples.ONE_TURN)
    plain = Rendering(form, renderer.dialect.without_parts.adapt(chat), adapt=False)
    if examples.QUESTION not in plain.text:
        yield (STRING_RAISES if plain.error else STRING_DROPPED)(
            template=renderer,
            chat=chat,
            request=renderer.request(plain.chat, adapt=False),
            actual=str(plain.error or excerpt(plain.text, len(plain.text), 160)),
            labels=("chat", "", "error" if plain.error else "prompt"),
            file=renderer.file,
            shape="content as a string",
        )
