"""Laws for any part of a request. Each fault goes to the check of what its smallest request holds."""

import re
from collections.abc import Callable, Iterator

from pytest_tokcheck.conversations.shapes import Shape
from pytest_tokcheck.core.display import contrast, quote
from pytest_tokcheck.core.errors import Refused
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Case, Fault, Kind, Kinds, law
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.counterexamples import Law
from pytest_tokcheck.prompts.tags import tag_name

_OF_PARTS = ("template.tools", "template.tool-calls", "template.null-content")
# What Python or an HTML filter writes where text or JSON belongs.
_STRAY = re.compile(
    r"\{'|\['|None|<(?:built-in|generator|function \w+ at|Namespace|bound)|Undefined|dict_\w+\("
    r"|&(?:lt|gt|quot|amp|#3[49]);"
)


def _general_law(of_plain_chats: str) -> Callable[[Law], Law]:
    def register(function: Law) -> Law:
        for check_id, topic in zip((of_plain_chats, *_OF_PARTS), ("chat", "tools", "calls", "null"), strict=True):
            law(check_id, about=topic)(function)  # type: ignore[arg-type]
        return function

    return register


RAISING = Kinds("template.renders", *_OF_PARTS)
CRASHES = RAISING.fail(
    "crashes",
    "{renderer} crashes.",
    "{error}.",
    "make that line take such a request",
    effect="crashes",
)
REFUSES = RAISING.note(
    "refuses",
    "{renderer} raises on purpose.",
    "it raises {error}.",
    "write such a chat, if the model can take it",
    effect="refuses",
)


@_general_law("template.renders")
def renders_or_refuses(case: Case) -> Iterator[Fault]:
    if (error := case.error) is None or "own" in case.dimensions:
        return
    if isinstance(error, Refused):
        yield REFUSES(error=quote(error.message[:160]), actual=error.message[:160], place=f"line {error.line}")
        return
    said, level = error.message.rstrip("."), _level_of_a_crash(case)
    if case.has("null-content") and "'content'" in said:
        said += ", because transformers 5 removes a field that is null"
    yield CRASHES(error=said, level=level, actual=error.message, place=f"line {error.line}")


def _level_of_a_crash(case: Case) -> Level:
    """A call that is dropped beside an empty string has that finding, or none if the template knows no calls."""
    spelling = case.dimensions.get("beside")
    if not (spelling and spelling.is_spelling) or (twin := case.without(spelling)).error:
        return "fail"
    arguments = [value for value in twin.values if value.kind == "argument"]
    return "note" if arguments and all(map(twin.is_lost, arguments)) else "fail"


WRITING = Kinds("template.content", *_OF_PARTS)
_AS_IT_IS = "a value is written as it is, where its text or its JSON was meant."
HTML = WRITING.fail(
    "html", "The prompt holds escaped HTML.", _AS_IT_IS, "remove the escape or safe filter", effect="garbles"
)
NONE = WRITING.fail(
    "none",
    "The prompt holds None.",
    _AS_IT_IS,
    "test the value before you write it, as in (value or '')",
    effect="garbles",
)
PYTHON_VALUE = WRITING.fail(
    "python-value",
    "The prompt holds a Python value.",
    _AS_IT_IS,
    "unless the model was trained with this text, write the text itself, or use tojson",
    effect="garbles",
)
DIFFERS = WRITING.warn(
    "differs",
    "The prompt changes.",
    "the same request, spelled without it, gives a different prompt.",
    "treat both spellings alike",
    effect="garbles",
)


def own_texts(form: ChatFormat, sign: re.Pattern[str]) -> Iterator[str]:
    """The places where the renderer's own text has a sign that would elsewhere be a fault."""
    for text in form.prose:
        yield from (text[max(0, found.start() - 8) : found.end() + 8].strip() for found in sign.finditer(text))


@_general_law("template.content")
def holds_no_python_value(case: Case) -> Iterator[Fault]:
    """No None, repr of a list or a dict, or HTML entity shows, unless the template spells it out."""
    if not case.is_faithful or not _STRAY.search(frame := case.frame):
        return
    for own in own_texts(case.format, _STRAY):
        frame = frame.replace(own, "\0" * len(own))
    has_calls = any(message.get("tool_calls") for message in case.chat.messages)
    for found in _STRAY.finditer(frame):
        kind = HTML if found[0][0] == "&" else NONE if found[0] == "None" else PYTHON_VALUE
        is_python_call = case.format.has_python_calls and found[0] in ("{'", "['", "None")
        if has_calls and (is_python_call or (kind is NONE and case.has("null-argument"))):
            continue
        # Models learn to read their tools in any form, and vendors ship these.
        is_of_tools = case.has("tools") and (kind is NONE or not has_calls)
        yield kind(level="warn" if is_of_tools or (kind is HTML and has_calls) else "fail", at=found.start())
        return


def differs_without(case: Case, shape: Shape) -> tuple[str, str] | None:
    """The prompts without a shape and with it, if their frames differ in more than whitespace."""
    if not case.is_single or not case.is_faithful or not (twin := case.without(shape)).is_faithful:
        return None
    ours, theirs = ("".join(each.frame.replace("\0", "").split()) for each in (case, twin))
    has_lost_a_value = case.spans.keys() != twin.spans.keys()  # Other laws report that.
    return contrast(twin.text, case.text) if ours != theirs and not has_lost_a_value else None


@_general_law("template.content")
def spellings_render_alike(case: Case) -> Iterator[Fault]:
    for shape in (shape for shape in case.spec.chosen if shape.is_spelling):
        if (pair := differs_without(case, shape)) and not any(holds_no_python_value(case)):
            yield DIFFERS(expected=pair[0], actual=pair[1])


BLOCKS = Kinds("template.roles", *_OF_PARTS)
_UNLIKE_TRAINING, _CLOSE = (
    "the model reads a block that is not as in its training.",
    "close each block that is opened, once",
)
UNCLOSED = BLOCKS.warn("{block}-open", "{renderer} opens {opener} and never closes it.", _UNLIKE_TRAINING, _CLOSE)
UNOPENED = BLOCKS.warn("{block}-closed", "{renderer} writes {closer} without its {opener}.", _UNLIKE_TRAINING, _CLOSE)


@_general_law("template.roles")
def blocks_close(case: Case) -> Iterator[Fault]:
    """Instructions name tags without closing them, so counting starts at the first question."""
    blocks, extents = case.format.inner_blocks, case.extents
    first = next((span.end for span in extents.values() if case.role_of(span) == "user"), None)
    if not blocks or first is None or not case.has_plain_frame or len(case.chat.messages) - 1 not in extents:
        return
    openers = {block.closer: opener for opener, block in blocks.items()}
    opened: dict[str, list[int]] = {opener: [] for opener in blocks}
    for match in case.tags:
        tag, at = tag_name(match[0]), match.start()
        if tag in blocks:
            opened[tag].append(at)
        elif tag in openers and opened[openers[tag]]:
            opened[openers[tag]].pop()
        elif tag in openers and at >= first:
            yield _unbalanced(UNOPENED, openers[tag], case, at)
            return
    # A prompt may open a block for the model, and a turn may stay open from a call until its last reply.
    last, last_message = max(span.end for span in extents.values()), case.chat.messages[-1]
    is_finished = last_message["role"] == "assistant" and not last_message.get("tool_calls")
    for tag, places in opened.items():
        left = [at for at in places if first <= at < last]
        if len(left) > (0 if is_finished or tag not in case.format.before_reply else 1):
            yield _unbalanced(UNCLOSED, tag, case, left[0])
    yield from _tools_block_closes(case)


def _tools_block_closes(case: Case) -> Iterator[Fault]:
    names = (value.mark for value in case.values if value.kind == "tool" and not case.is_lost(value))
    at = next((case.places[mark][0] for mark in names), 0)
    for match in [match for match in case.tags if at - 80 <= match.start() < at][-1:]:
        block = case.format.inner_blocks.get(tag_name(match[0]))
        if block and block.closer not in case.text[at:]:
            yield _unbalanced(UNCLOSED, tag_name(match[0]), case, match.start())


def _unbalanced(kind: Kind, opener: str, case: Case, at: int) -> Fault:
    block = case.format.blocks[opener]
    by_spelling = (kind.key.format(block=opener),)
    return kind(block=block.name, opener=opener, closer=block.closer, at=at, place=opener, accepted_as=by_spelling)
