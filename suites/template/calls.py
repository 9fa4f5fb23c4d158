"""Tool calls and their results."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations.leaves import Leaf, functions_of
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings
from .blocks import blocks_close
from .messages import spellings_render_alike
from .renders import renders_or_refuses
from .values import changed, dropped, holds_no_python_value, invalid_json, is_lost, repeated

GENERAL_LAWS = (renders_or_refuses, holds_no_python_value, blocks_close, spellings_render_alike)
_EMPTY_LABEL = re.compile(r"""(id|name)["']?(=|: ?)(""|'')""")
_OF_A_CALL = ("call", "key", "argument")


@check("template.tool-calls", Need.CONVERSATIONS)
def tool_calls(model: Model, run: Run) -> Iterator[Finding]:
    """Where a template takes tools, calls and their results reach the prompt once and unchanged, in every round.

    Arguments of every type are encoded once, JSON parses, and each block that opens also closes. Some vendors write no
    calls, or only the first of parallel ones, so that warns. A note says whether arguments must be an object or JSON
    text.

    Example: `arguments | tojson | tojson` puts a quoted string where the model was trained to see an object.

    Fix: write every call and result, and apply `tojson` once.
    """
    yield from findings(model, run, *GENERAL_LAWS, about="calls")
    yield from findings(model, run, _results_arrive, _calls_arrive, _results_name_their_tool, _no_label_is_empty)
    if (template := model.chat.template).dialect.string_arguments:
        yield Finding(
            "note",
            "A tool call's arguments must be JSON text.",
            key="wants-text-arguments",
            cause=f"{template} crashes on an object, or writes it as a Python value.",
            fix="pass json.dumps(arguments)",
            shape="arguments as an object",
            effect="garbles",
        )


def _results_arrive(trial: Trial) -> Iterator[Breach]:
    for leaf in trial.leaves:
        if leaf.kind == "text" and leaf.mark not in trial.spans and trial.role_of(leaf) == "tool":
            is_old = any(message["role"] == "user" for message in trial.chat.messages[leaf.message :])
            if is_lost(trial, leaf):
                yield dropped(trial, leaf, "result", "a tool result", "warn" if is_old else "fail", "calls")
            yield from repeated(trial, leaf, "result", "a tool result")
            yield from changed(trial, leaf, "result", "a tool result")


def _calls_arrive(trial: Trial) -> Iterator[Breach]:
    own = (leaf for leaf in trial.leaves if leaf.kind in _OF_A_CALL)
    for (message, item), group in groupby(own, lambda leaf: (leaf.message, leaf.item)):
        leaves, (start, end) = list(group), trial.window(message)
        # Names stand in the tools too, so they count only near their message.
        near = {leaf.mark: [n for n in trial.places.get(leaf.mark, ()) if start <= n < end] for leaf in leaves}
        values = [leaf for leaf in leaves if leaf.kind == "argument"]
        lost = [leaf for leaf in leaves if (is_lost(trial, leaf) if leaf in values else not near[leaf.mark])]
        described = (leaf for leaf in trial.leaves if leaf.kind in ("description", "schema"))
        beside_tools = any(start <= n < end for leaf in described for n in trial.places.get(leaf.mark, ()))
        if lost:
            yield from [_loss(trial, leaves, lost, item)] * (not (beside_tools and trial.has("user-empty")))
            continue
        first = min((near[leaf.mark][0] for leaf in leaves[1:] if near[leaf.mark]), default=end)
        own_places = [n for n in near[leaves[0].mark] if n < first][-1:]
        if trial.format.has_python_calls and own_places and not beside_tools:
            yield from _is_python(trial, own_places[0], end)
        for leaf in leaves:
            if leaf in values:
                yield from repeated(trial, leaf, "call", "a tool call")
                yield from changed(trial, leaf, "argument", "an argument")
                yield from _ends_there(trial, leaf)
            elif not beside_tools:
                yield from _is_encoded_once(trial, leaf, near[leaf.mark][0])
                yield from invalid_json(
                    trial,
                    leaf,
                    near[leaf.mark][:1] if leaf.kind == "key" else own_places,
                    "call",
                    "a tool call",
                    "fail",
                )


def _ends_there(trial: Trial, leaf: Leaf) -> Iterator[Breach]:
    span = trial.spans.get(leaf.mark)
    if span and leaf.text[-1].isalpha() and leaf.text != leaf.mark and trial.text[span.end : span.end + 1].isalnum():
        harm, fix = (
            "the model reads a different value from the one that it wrote.",
            "remove the stray text behind the value",
        )
        summary = "The template appends text to an argument"
        yield Breach("argument-extended", summary, harm, fix, "garbles", at=span.end, expected=quote(leaf.text))


def _is_python(trial: Trial, start: int, end: int) -> Iterator[Breach]:
    """In a format whose calls are Python's, which is how servers parse them."""
    text = trial.text[start:end]
    if not re.match(r"\w+\(", text):
        return
    for bracket in re.finditer(r"\)", text[:2000]):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            ast.parse(text[: bracket.end()], mode="eval")
            return
    harm, fix = "it is written as a Python call, and does not parse.", "quote with tojson, and separate with commas"
    summary = "A tool call is not valid Python"
    yield Breach("call-invalid-python", summary, harm, fix, "garbles", "warn", at=start, detail="python")


def _loss(trial: Trial, leaves: list[Leaf], lost: list[Leaf], item: int) -> Breach:
    values = [leaf for leaf in leaves if leaf.kind == "argument"]
    none_arrives = all(leaf in lost for leaf in values)
    writes_calls = "tool_calls" in trial.format.template.syntax.words
    # Its name may stand there for its result, or for another call.
    is_alone = len(trial.chat.messages) == leaves[0].message + 1 and not item
    call_id = str(trial.chat.messages[leaves[0].message]["tool_calls"][item].get("id"))
    if lost == leaves[:1] and call_id in trial.text[slice(*trial.window(leaves[0].message))]:
        harm = "it writes the call's id in its place, so the model learns the name only from an id that holds it."
        fix = "write the name, or refuse an id that does not hold it"
        return Breach("name-only-in-id", "A tool call has no name", harm, fix, "drops", "warn", detail="id")
    if none_arrives and (lost[0].kind == "call" or not is_alone or not writes_calls):
        is_old = any(message["role"] == "user" for message in trial.chat.messages[leaves[0].message :])
        most: Level = "warn" if is_old or not (item > 1 or trial.has("second-round")) else "fail"
        return dropped(trial, (values or lost)[0], "call", "a tool call", most, "calls")._replace(detail="call")
    if lost[0].kind == "call":
        return dropped(trial, lost[0], "call-name", "the name of a tool call", needs="calls")
    return dropped(
        trial, lost[0], "call-argument", "a tool call's arguments" if none_arrives else "an argument", needs="calls"
    )._replace(detail="argument")


def _is_encoded_once(trial: Trial, leaf: Leaf, place: int) -> Iterator[Breach]:
    if leaf.kind != "key":
        return
    after = trial.text[place + len(leaf.text) : place + len(leaf.text) + 64]
    if after.startswith('\\"'):
        harm = "the model reads a quoted string where it was trained to write an object."
        yield Breach(
            "arguments-encoded-twice",
            "A call's arguments are encoded twice",
            harm,
            "apply tojson once, and not to a string",
            "garbles",
            at=place,
            detail="twice",
        )
    elif leaf.value is None or isinstance(leaf.value, bool) or leaf.value == 0:
        right = json.dumps(leaf.value)
        # An attribute may stand before the value, as in string="false".
        words = re.findall(r'(?i)(?<!\w)(?<!=")(?:true|false|null|none|0)(?!\w)', re.split(r"(?i)zq\d", after)[0])
        word = words[0] if words else ""
        if word.lower().replace("none", "null") != right and (word or leaf.value is not None):
            yield dropped(trial, leaf, "call-argument", "an argument", needs="calls")._replace(
                expected=right, detail="argument"
            )
        elif word and word != right and not trial.format.has_python_calls:
            summary = f"An argument is written as Python's {word}, and not as {right}"
            harm = "a parser that reads JSON gets a string, and the history differs from what the model wrote."
            yield Breach(
                "python-literal",
                summary,
                harm,
                "write each value that is not a string with tojson",
                "",
                "note",
                at=place,
                detail="literal",
            )


def _results_name_their_tool(trial: Trial) -> Iterator[Breach]:
    """A name that stands right before a result is that of its own call."""
    messages = trial.chat.messages
    names = {
        call.get("id"): f["name"]
        for m in messages
        for call in m.get("tool_calls") or ()
        for f in functions_of([call])
        if "own" not in trial.dimensions
    }
    if len(set(names.values())) < 2 or trial.has("no-arguments") or not trial.is_faithful:
        return
    for gap in trial.gaps:
        right = names.get(messages[gap.number + 1].get("tool_call_id", "")) if gap.next_role == "tool" else None
        written = [name for name in set(names.values()) if name in gap.text]
        # Some formats write the name behind the result, so only the first of a round is sure.
        is_sure = gap.role == "assistant" or not any(
            name in after.text
            for after in trial.gaps
            if after.role == "tool" != after.next_role
            for name in names.values()
        )
        if right and written and right not in written and is_sure:
            harm = f"it is labelled {written[0]}, so the model takes it for that tool's."
            yield Breach(
                "result-mislabelled",
                "A tool result gets the name of another tool",
                harm,
                "find the call by its tool_call_id",
                "garbles",
                "warn",
                at=gap.start + gap.text.index(written[0]),
                expected=quote(right),
                detail="name",
            )


def _no_label_is_empty(trial: Trial) -> Iterator[Breach]:
    """Ids need not be written. A label for one that stays empty reads a field that no request has."""
    if trial.has("call") and trial.dimensions.keys() <= {"tools"} and trial.has_plain_frame:
        own = "".join(trial.format.own_texts(_EMPTY_LABEL))
        if found := next((each for each in _EMPTY_LABEL.finditer(trial.frame) if each[0] not in own), None):
            harm = f"it writes {found[0]}, so the model cannot match results with calls."
            fix = "read a call's id and function.name, and a result's tool_call_id and name"
            summary = "The id or the name of a call or a result is empty"
            yield Breach("empty-label", summary, harm, fix, "drops", "warn", at=found.start(), detail="label")
