"""Tool definitions."""

import re
from collections.abc import Iterator
from copy import deepcopy

from pytest_tokcheck.conversations.grammar import ChatSpec
from pytest_tokcheck.conversations.shapes import SHAPES
from pytest_tokcheck.conversations.values import Value
from pytest_tokcheck.core.display import common_length
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, broken_laws, check, law

from .values import changed, changing, dropped, dropping, invalid_json, spoiling_json

_INSTRUCTIONS = re.compile(
    r"(?i)\b(call|use|invoke)\b[^.\n]{0,40}\b(tools?|functions?)\b"
    r"|access to (a set of |the following )?(tools|functions)|<(tool|function)_call"
)
_DOUBLED_BRACES = re.compile(r"""\{\{\s*["'][\w-]+["']\s*:""")

TOOLS = Kinds("template.tools")
DROPPED = {
    "tool": dropping(TOOLS, "tool", "a tool", needs="tools"),
    "description": dropping(TOOLS, "description", "a tool's description", needs="tools"),
    "parameter": dropping(TOOLS, "parameter", "a tool's parameter", needs="tools", family="schema"),
    "schema": dropping(TOOLS, "schema", "a value of a tool's schema", "warn", needs="tools", family="schema"),
}
CHANGED = changing(TOOLS, "definition", "a tool's definition", "warn")
INVALID_JSON = spoiling_json(TOOLS, "tool", "a tool", "warn")
REPEATED = TOOLS.warn(
    "tools-repeated",
    "{renderer} repeats the tools.",
    "a tool's description stands in the prompt {times} times.",
    "write them once",
    effect="garbles",
)
_UNSEEN, _WHOLE = "the prompt is the same whatever that is, so the model has to guess.", "write the whole schema"
TYPE_DROPPED = TOOLS.warn(
    "type-dropped",
    "{renderer} drops a parameter's type.",
    _UNSEEN,
    _WHOLE,
    effect="drops",
    needs="tools",
    family="schema",
)
REQUIRED_DROPPED = TOOLS.warn(
    "required-dropped",
    "{renderer} drops which parameters are required.",
    _UNSEEN,
    _WHOLE,
    effect="drops",
    needs="tools",
    family="schema",
)
NO_TOOLS = TOOLS.warn(
    "instructions-without-tools",
    "The prompt has instructions for calling tools, though the chat has no tools.",
    "the model is told of tools that do not exist.",
    "write them inside {{% if tools %}}: tools is defined, as none, in every chat",
)
BRACES = TOOLS.warn(
    "doubled-braces",
    "The prompt shows JSON with doubled braces.",
    "only a Python format string needs them doubled. A model that copies the example writes invalid JSON.",
    "write single braces, unless the model was trained with this text",
)


@check("template.tools", Need.CONVERSATIONS)
def tools(model: Model, run: Run) -> Iterator[Fault]:
    """Where a template takes tools, each one's name, description and schema reach the prompt.

    Schemas of every shape are tried, from `enum` to `$ref`, and parameters that are named as a keyword is. A chat
    without tools gets no instructions for calling them, and an example of JSON has no doubled braces. For a template
    that ignores tools, this is a note.

    Example: the template writes `tools[0]`, so the model knows of one tool only.

    Fix: loop over the tools, and write each with `tojson`.
    """
    return broken_laws(model, run)


@law("template.tools")
def definitions_arrive(case: Case) -> Iterator[Fault]:
    own = [value for value in case.values if value.message < 0]
    if case.has("call"):  # A call writes the same names, so only the loss of all else shows.
        rest = [value for value in own if value.kind in ("description", "schema")]
        if rest and all(map(case.is_lost, rest)) and _writes_descriptions(case):
            yield dropped(DROPPED["tool"], case, rest[0])
        return
    gone = {value.item for value in own if value.kind == "tool" and case.is_lost(value)}
    lost = [value for value in own if case.is_lost(value) and (value.kind == "tool" or value.item not in gone)]
    for value in lost[:1]:  # A lost parameter takes its description with it.
        yield dropped(DROPPED[value.kind], case, value)
    for value in own:
        if value.kind == "tool":
            yield from invalid_json(INVALID_JSON, case, value, case.places.get(value.mark, []))
        elif value.kind != "parameter":
            yield from changed(CHANGED, case, value)
    yield from _repeated_tools(case, own)


def _writes_descriptions(case: Case) -> bool:
    plain = case.cases.of(ChatSpec.of("U", case.shapes & {SHAPES["tools"]}))
    return any(value.kind == "description" and not plain.is_lost(value) for value in plain.values)


def _repeated_tools(case: Case, own: list[Value]) -> Iterator[Fault]:
    """Some formats write a description twice in two ways. The count must not grow with the chat."""
    described = next((value for value in own if value.kind == "description"), None)
    has_equal_questions = case.has("user-empty") or case.has("image-alone")  # template.messages has that law.
    if described and not has_equal_questions and len(places := case.places.get(described.mark, [])) > 1:
        plain = case.cases.of(case.spec._replace(turns="U"))
        once = [len(plain.places.get(value.mark, [])) for value in plain.values if value.kind == "description"][:1]
        are_alike = len({case.text[max(0, at - 30) : at + 60] for at in places}) < len(places)
        if are_alike or (once and len(places) > once[0]):
            yield REPEATED(times=len(places), at=places[-1])


@law("template.tools")
def types_and_requirements_show(case: Case) -> Iterator[Fault]:
    """These hold no sentinel, so the prompt must change with them."""
    if case.spec.turns != "U" or list(case.dimensions.values()) != [SHAPES["tools"]] or len(case.spans) < 3:
        return
    retyped, optional = deepcopy(case.chat.tools) or [], deepcopy(case.chat.tools) or []
    next(iter(retyped[0]["function"]["parameters"]["properties"].values()))["type"] = "integer"
    optional[0]["function"]["parameters"]["required"] = []
    for kind, changed_tools in ((TYPE_DROPPED, retyped), (REQUIRED_DROPPED, optional)):
        if case.varied(tools=changed_tools).text == case.text:
            yield kind(at=max(span.end for span in case.spans.values() if span.part == "tools"))


@law("template.tools")
def no_instructions_without_tools(case: Case) -> Iterator[Fault]:
    if not case.is_single or case.dimensions or case.has("call") or case.error or case.format.renderer.dialect.tools:
        return
    # A default system prompt may speak of tools, and a system message replaces that.
    applies = "tools" in case.format.features and case.branches[0] == "default" and case.has("system")
    if applies and (found := _INSTRUCTIONS.search(case.frame)) and not _introduces_tools(case):
        yield NO_TOOLS(at=found.start(), place="any")


def _introduces_tools(case: Case) -> bool:
    """Whether tools bring a passage of their own. What stands there without them is then a preamble by design."""
    offered = case.cases.of(ChatSpec.of(case.spec.turns, [SHAPES["tools"]]))
    names = (value.mark for value in offered.values if value.kind == "tool" and not offered.is_lost(value))
    lead = offered.text[common_length(case.text, offered.text) : next((offered.places[n][0] for n in names), 0)]
    return len(re.findall(r"[^\W\d]+", re.sub(r'"[^"]*"?', "", lead))) > 2


@law("template.tools")
def examples_have_single_braces(case: Case) -> Iterator[Fault]:
    if case.is_single and not case.has("call") and (found := _DOUBLED_BRACES.search(case.text)):
        yield BRACES(at=found.start(), place="any")
