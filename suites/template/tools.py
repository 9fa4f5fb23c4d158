"""Tool definitions."""

import re
from collections.abc import Iterator
from copy import deepcopy

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations.leaves import Leaf
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings
from .blocks import blocks_close
from .messages import spellings_render_alike
from .renders import renders_or_refuses
from .values import changed, dropped, holds_no_python_value, invalid_json, is_lost

_INSTRUCTIONS = re.compile(
    r"(?i)\b(call|use|invoke)\b[^.\n]{0,40}\b(tools?|functions?)\b"
    r"|access to (a set of |the following )?(tools|functions)|<(tool|function)_call"
)
_DOUBLED_BRACES = re.compile(r"""\{\{\s*["'][\w-]+["']\s*:""")
_WORDS = {
    "description": "a tool's description",
    "parameter": "a tool's parameter",
    "schema": "a value of a tool's schema",
}


@check("template.tools", Need.CONVERSATIONS)
def tools(model: Model, run: Run) -> Iterator[Finding]:
    """Where a template takes tools, each one's name, description and schema reach the prompt.

    Schemas of every shape are tried, from `enum` to `$ref`, and parameters that are named as a keyword is. A chat
    without tools gets no instructions for calling them, and an example of JSON has no doubled braces. For a template
    that ignores tools, this is a note.

    Example: the template writes `tools[0]`, so the model knows of one tool only.

    Fix: loop over the tools, and write each with `tojson`.
    """
    general = (renders_or_refuses, holds_no_python_value, blocks_close, spellings_render_alike)
    yield from findings(model, run, *general, about="tools")
    yield from findings(model, run, _definitions_arrive, _types_and_requirements_show, _no_instructions_without_tools)
    yield from findings(model, run, _examples_have_single_braces)


def _definitions_arrive(trial: Trial) -> Iterator[Breach]:
    own = [leaf for leaf in trial.leaves if leaf.message < 0]
    if trial.has("call"):  # A call writes the same names, so only the loss of all else shows.
        if (rest := [leaf for leaf in own if leaf.kind in ("description", "schema")]) and all(
            is_lost(trial, leaf) for leaf in rest
        ):
            yield from [dropped(trial, rest[0], "tool", "a tool", needs="tools")] * _writes_descriptions(trial)
        return
    gone = {leaf.item for leaf in own if leaf.kind == "tool" and is_lost(trial, leaf)}
    lost = [leaf for leaf in own if is_lost(trial, leaf) and (leaf.kind == "tool" or leaf.item not in gone)]
    for leaf in lost[:1]:  # A lost parameter takes its description with it.
        what = _WORDS.get(leaf.kind, "a tool")
        yield dropped(trial, leaf, leaf.kind, what, "warn" if leaf.kind == "schema" else "fail", "tools")
    for leaf in own:
        if leaf.kind == "tool":
            yield from invalid_json(trial, leaf, trial.places.get(leaf.mark, []), "tool", "a tool", "warn")
        elif leaf.kind != "parameter":
            yield from changed(trial, leaf, "definition", "a tool's definition", "warn")
    yield from _repeated_tools(trial, own)


def _writes_descriptions(trial: Trial) -> bool:
    plain = trial.survey.trial(trial.recipe.of("U", [shape for shape in trial.shapes if shape.name == "tools"]))
    return any(leaf.kind == "description" and not is_lost(plain, leaf) for leaf in plain.leaves)


def _repeated_tools(trial: Trial, own: list[Leaf]) -> Iterator[Breach]:
    """Some formats write a description twice in two ways. The count must not grow with the chat."""
    described = next((leaf for leaf in own if leaf.kind == "description"), None)
    has_equal_questions = trial.has("user-empty") or trial.has("image-alone")  # template.messages has that law.
    if described and not has_equal_questions and len(places := trial.places.get(described.mark, [])) > 1:
        plain = trial.survey.trial(trial.recipe._replace(turns="U"))
        once = [len(plain.places.get(leaf.mark, [])) for leaf in plain.leaves if leaf.kind == "description"][:1]
        are_alike = len({trial.text[max(0, at - 30) : at + 60] for at in places}) < len(places)
        if are_alike or (once and len(places) > once[0]):
            harm, fix = f"a tool's description stands in the prompt {len(places)} times.", "write them once"
            yield Breach(
                "tools-repeated", "The template repeats the tools", harm, fix, "garbles", "warn", at=places[-1]
            )


def _types_and_requirements_show(trial: Trial) -> Iterator[Breach]:
    """These hold no sentinel, so the prompt must change with them."""
    if (
        trial.recipe.turns != "U"
        or [shape.name for shape in trial.dimensions.values()] != ["tools"]
        or len(trial.spans) < 3
    ):
        return
    for name, what in (("type", "a parameter's type"), ("required", "which parameters are required")):
        tools = deepcopy(trial.chat.tools) or []
        schema = tools[0]["function"]["parameters"]
        schema.update(required=[]) if name == "required" else next(iter(schema["properties"].values())).update(
            type="integer"
        )
        if trial.varied(tools=tools).text == trial.text:
            harm = "the prompt is the same whatever that is, so the model has to guess."
            yield Breach(
                f"{name}-dropped",
                f"The template drops {what}",
                harm,
                "write the whole schema",
                "drops",
                "warn",
                "tools",
                0,
            )


def _no_instructions_without_tools(trial: Trial) -> Iterator[Breach]:
    template = trial.format.template
    if not trial.is_single or trial.dimensions or trial.has("call") or trial.error or template.dialect.tools:
        return
    # A default system prompt may speak of tools, and a system message replaces that.
    applies = "tools" in trial.format.features and trial.branches[0] == "default" and trial.has("system")
    if applies and (found := _INSTRUCTIONS.search(trial.frame)):
        summary = "The prompt has instructions for calling tools, though the chat has no tools"
        harm, fix = (
            "the model is told of tools that do not exist.",
            "write them inside {% if tools %}: tools is defined, as none, in every chat",
        )
        yield Breach("instructions-without-tools", summary, harm, fix, "", "warn", at=found.start(), detail="always")


def _examples_have_single_braces(trial: Trial) -> Iterator[Breach]:
    if trial.is_single and not trial.has("call") and (found := _DOUBLED_BRACES.search(trial.text)):
        summary = "The prompt shows JSON with doubled braces"
        harm = "only a Python format string needs them doubled. The model copies the example, and its JSON is invalid."
        fix = "write single braces, unless the model was trained with this text"
        yield Breach("doubled-braces", summary, harm, fix, "", "warn", at=found.start(), detail="always")
