"""Tool calls and their results."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from pytest_tokcheck.conversations.values import SENTINEL, Value, without_sentinels
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, broken_laws, check, law

from .general import own_texts
from .values import changed, changing, dropped, dropping, invalid_json, repeated, repeating, spoiling_json

_EMPTY_LABEL = re.compile(r"""(id|name)["']?(=|: ?)(""|'')""")
_OF_A_CALL = ("call", "key", "argument")

CALLS = Kinds("template.tool-calls")
WANTS_TEXT = CALLS.note(
    "wants-text-arguments",
    "A tool call's arguments must be JSON text.",
    "{renderer} crashes on an object, or writes it as a Python value.",
    "pass json.dumps(arguments)",
    effect="garbles",
)


@check("template.tool-calls", Need.CONVERSATIONS)
def tool_calls(model: Model, run: Run) -> Iterator[Fault]:
    """Where a template takes tools, calls and their results reach the prompt once and unchanged, in every round.

    Arguments of every type are encoded once, JSON parses, and each block that opens also closes. Some vendors write no
    calls, or only the first of parallel ones, so that warns. A note says whether arguments must be an object or JSON
    text.

    Example: `arguments | tojson | tojson` puts a quoted string where the model was trained to see an object.

    Fix: write every call and result, and apply `tojson` once.
    """
    if model.chat.renderer.dialect.string_arguments:
        yield WANTS_TEXT(renderer=model.chat.renderer, shape="arguments as an object")
    yield from broken_laws(model, run)


RESULT_DROPPED = dropping(CALLS, "result", "a tool result", needs="calls")
RESULT_REPEATED = repeating(CALLS, "result", "a tool result")
RESULT_CHANGED = changing(CALLS, "result", "a tool result")


def _is_old(case: Case, value: Value) -> bool:
    return any(message["role"] == "user" for message in case.chat.messages[value.message :])


@law("template.tool-calls", "results")
def results_arrive(case: Case) -> Iterator[Fault]:
    for value in case.values:
        if value.kind == "text" and value.mark not in case.spans and case.role_of(value) == "tool":
            if case.is_lost(value):
                yield dropped(RESULT_DROPPED, case, value, level="warn" if _is_old(case, value) else "fail")
            yield from repeated(RESULT_REPEATED, case, value)
            yield from changed(RESULT_CHANGED, case, value)


CALL_DROPPED = dropping(CALLS, "call", "a tool call", needs="calls")
NAME_DROPPED = dropping(CALLS, "call-name", "the name of a tool call", needs="calls")
ARGUMENT_DROPPED = dropping(CALLS, "call-argument", "{what}", needs="calls")
CALL_REPEATED = repeating(CALLS, "call", "a tool call")
ARGUMENT_CHANGED = changing(CALLS, "argument", "an argument")
INVALID_JSON = spoiling_json(CALLS, "call", "a tool call", "fail")
EXTENDED = CALLS.fail(
    "argument-extended",
    "{renderer} appends text to an argument.",
    "the model reads a different value from the one that it wrote.",
    "remove the stray text behind the value",
    effect="garbles",
)
INVALID_PYTHON = CALLS.warn(
    "call-invalid-python",
    "A tool call is not valid Python.",
    "it is written as a Python call, and does not parse.",
    "quote with tojson, and separate with commas",
    effect="garbles",
)
NAME_IN_ID = CALLS.warn(
    "name-only-in-id",
    "A tool call has no name.",
    "it writes the call's id in its place, so the model learns the name only from an id that holds it.",
    "write the name, or refuse an id that does not hold it",
    effect="drops",
)
ENCODED_TWICE = CALLS.fail(
    "arguments-encoded-twice",
    "A call's arguments are encoded twice.",
    "the model reads a quoted string where it was trained to write an object.",
    "apply tojson once, and not to a string",
    effect="garbles",
)
ROUNDED = CALLS.warn(
    "number-rounded",
    "{renderer} rounds a number in a tool call's arguments.",
    "it writes {rounded} for {number}, so the model reads another value than it wrote.",
    "have the tool take such numbers as strings, and report it to the makers of the engine",
    effect="garbles",
)
PYTHON_LITERAL = CALLS.note(
    "python-literal",
    "An argument is written as Python's {word}, and not as {right}.",
    "a parser that reads JSON gets a string, and the history differs from what the model wrote.",
    "write each value that is not a string with tojson",
)


@law("template.tool-calls", "calls")
def calls_arrive(case: Case) -> Iterator[Fault]:
    own = (value for value in case.values if value.kind in _OF_A_CALL)
    for _, of_one_call in groupby(own, lambda value: (value.message, value.item)):
        yield from _call_arrives(case, list(of_one_call))


def _call_arrives(case: Case, values: list[Value]) -> Iterator[Fault]:
    start, end = case.window(values[0].message)
    # Names stand in the tools too, so they count only near their message.
    near = {value.mark: [at for at in case.places.get(value.mark, ()) if start <= at < end] for value in values}
    lost = [value for value in values if (case.is_lost(value) if value.kind == "argument" else not near[value.mark])]
    described = (value for value in case.values if value.kind in ("description", "schema"))
    is_beside_tools = any(start <= at < end for value in described for at in case.places.get(value.mark, ()))
    if lost:
        if not (is_beside_tools and case.has("user-empty")):
            yield _loss(case, values, lost)
        return
    first_argument = min((near[value.mark][0] for value in values[1:] if near[value.mark]), default=end)
    name_places = [at for at in near[values[0].mark] if at < first_argument][-1:]
    if case.format.has_python_calls and name_places and not is_beside_tools:
        yield from _is_python(case, name_places[0], end)
    for value in values:
        if value.kind == "argument":
            yield from repeated(CALL_REPEATED, case, value)
            yield from changed(ARGUMENT_CHANGED, case, value)
            yield from _ends_there(case, value)
        elif value.kind == "key" and not is_beside_tools:
            yield from _is_encoded_once(case, value, near[value.mark][0])
            yield from invalid_json(INVALID_JSON, case, value, near[value.mark][:1])
        elif not is_beside_tools:
            yield from invalid_json(INVALID_JSON, case, value, name_places)


def _ends_there(case: Case, value: Value) -> Iterator[Fault]:
    span = case.spans.get(value.mark)
    if span and value.text[-1].isalpha() and value.text != value.mark and case.text[span.end : span.end + 1].isalnum():
        yield EXTENDED(at=span.end, expected=quote(value.text))


def _is_python(case: Case, start: int, end: int) -> Iterator[Fault]:
    """In a format whose calls are Python's, which is how servers parse them."""
    text = case.text[start:end]
    if not re.match(r"\w+\(", text):
        return
    for bracket in re.finditer(r"\)", text[:2000]):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            ast.parse(text[: bracket.end()], mode="eval")
            return
    yield INVALID_PYTHON(at=start, place="any")


def _loss(case: Case, values: list[Value], lost: list[Value]) -> Fault:
    name, arguments = values[0], [value for value in values if value.kind == "argument"]
    start, end = case.window(name.message)
    call_id = str(case.chat.messages[name.message]["tool_calls"][name.item].get("id"))
    if lost == [name] and call_id in case.text[start:end]:
        return NAME_IN_ID(place="any")
    if re.fullmatch(r"\d+\.\d+", lost[0].text) and (rounded := f"{float(lost[0].text):g}") in case.text[start:end]:
        # An engine does it to every template, so a model's owner can do nothing about it.
        level: Level = "note" if case.format.renderer.runtimes else "warn"
        return ROUNDED(
            rounded=rounded, number=lost[0].text, level=level, at=case.text.index(rounded, start), place="any"
        )
    none_arrives = all(value in lost for value in arguments)
    # Its name may stand there for its result, or for another call.
    is_alone = len(case.chat.messages) == name.message + 1 and not name.item
    writes_calls = case.format.renderer.source.names("tool_calls")
    if none_arrives and (lost[0].kind == "call" or not is_alone or not writes_calls):
        is_by_design = _is_old(case, name) or not (name.item > 1 or case.has("second-round"))
        return dropped(
            CALL_DROPPED, case, (arguments or lost)[0], level="warn" if is_by_design else "fail", place="any"
        )
    if lost[0].kind == "call":
        return dropped(NAME_DROPPED, case, lost[0])
    what = "a tool call's arguments" if none_arrives else "an argument"
    return dropped(ARGUMENT_DROPPED, case, lost[0], what=what, place="any")


def _is_encoded_once(case: Case, key: Value, place: int) -> Iterator[Fault]:
    after = case.text[place + len(key.text) : place + len(key.text) + 64]
    if after.startswith('\\"'):
        yield ENCODED_TWICE(at=place, place="any")
    elif key.value is None or isinstance(key.value, bool) or key.value == 0:
        right = json.dumps(key.value)
        # An attribute may stand before the value, as in string="false".
        words = re.findall(r'(?i)(?<!\w)(?<!=")(?:true|false|null|none|0)(?!\w)', re.split(r"(?i)zq\d", after)[0])
        word = words[0] if words else ""
        if word.lower().replace("none", "null") != right and (word or key.value is not None):
            yield ARGUMENT_DROPPED(what="an argument", at=place, expected=right, place="any")
        elif word and word != right and not case.format.has_python_calls:
            yield PYTHON_LITERAL(word=word, right=right, at=place, place="any")


MISLABELLED = CALLS.warn(
    "result-mislabelled",
    "A tool result gets the name of another tool.",
    "it is labelled {name}, so the model takes it for that tool's.",
    "find the call by its tool_call_id",
    effect="garbles",
)


@law("template.tool-calls", "results")
def results_name_their_tool(case: Case) -> Iterator[Fault]:
    """A name that stands right before a result is that of its own call."""
    if "own" in case.dimensions or case.has("no-arguments") or not case.is_faithful:
        return
    messages = case.chat.messages
    names = {call.get("id"): call["function"]["name"] for m in messages for call in m.get("tool_calls") or ()}
    if len(set(names.values())) < 2:
        return
    # Some formats write the name behind the result, so only the first of a round is sure.
    after_rounds = "".join(gap.text for gap in case.gaps if gap.role == "tool" != gap.next_role)
    names_come_last = any(name in after_rounds for name in names.values())
    for gap in case.gaps:
        right = names.get(messages[gap.number + 1].get("tool_call_id", "")) if gap.next_role == "tool" else None
        written = sorted(name for name in set(names.values()) if name in gap.text)
        if right and written and right not in written and (gap.role == "assistant" or not names_come_last):
            at = gap.start + gap.text.index(written[0])
            yield MISLABELLED(name=without_sentinels(written[0]), at=at, expected=quote(right), place="any")


UNATTRIBUTED = CALLS.warn(
    "result-unattributed",
    "A tool result is credited to {word}, and not to its tool.",
    "it reads the result's name, which OpenAI's clients do not send, and ignores its tool_call_id.",
    MISLABELLED.fix,
    effect="garbles",
)


@law("template.tool-calls", "results")
def results_are_known_by_their_id(case: Case) -> Iterator[Fault]:
    """Where a result with a name gets that name, one with only its call's id gets it too, or nothing."""
    shape = case.dimensions.get("spelling of calls")
    if not (shape and shape.name == "unnamed-result" and case.is_single and case.is_faithful):
        return
    named = {gap.number: gap for gap in case.without(shape).gaps}
    for gap in (gap for gap in case.gaps if gap.next_role == "tool" and gap.number in named):
        call_id = case.chat.messages[gap.number + 1].get("tool_call_id")
        ours, theirs = (Counter(re.findall(r"\w+", each.text)) for each in (gap, named[gap.number]))
        stand_ins = [word for word in ours - theirs if word not in (call_id, "None", "null")]
        if stand_ins and any(SENTINEL.search(word) for word in theirs - ours):
            yield UNATTRIBUTED(word=quote(stand_ins[0]), at=gap.start + gap.text.rindex(stand_ins[0]), place="any")


EMPTY_LABEL = CALLS.warn(
    "empty-label",
    "The id or the name of a call or a result is empty.",
    "it writes {label}, so the model cannot match results with calls.",
    "read a call's id and function.name, and a result's tool_call_id and name",
    effect="drops",
)


@law("template.tool-calls", "calls")
def no_label_is_empty(case: Case) -> Iterator[Fault]:
    """Ids need not be written. A label for one that stays empty reads a field that no request has."""
    if case.has("call") and case.dimensions.keys() <= {"tools"} and case.has_plain_frame:
        own = "".join(own_texts(case.format, _EMPTY_LABEL))
        if found := next((each for each in _EMPTY_LABEL.finditer(case.frame) if each[0] not in own), None):
            yield EMPTY_LABEL(label=found[0], at=found.start(), place="any")
