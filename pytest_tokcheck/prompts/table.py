"""What a template does with each shape of request, by the laws that were tried on it."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_tokcheck.conversations.shapes import SHAPES, Shape
from pytest_tokcheck.faults import Fault
from pytest_tokcheck.prompts.cases import Case, Cases
from pytest_tokcheck.prompts.routes import SERVERS

_WORST_FIRST = ("crashes", "refuses", "drops", "garbles")


class Row(NamedTuple):
    shape: str
    effect: str  # "works" if it has none
    advice: str = ""


def rows(cases: Cases) -> Iterator[Row]:
    """A feature that the template lacks has one row, for its plainest shape."""
    dialect = cases.format.renderer.dialect
    wants = (
        (dialect.list_content, "content as a string", "drops", "send a list of parts"),
        (dialect.system, "no system message", "refuses", "add one"),
        (dialect.tools, "no tools", "crashes", "offer a tool"),
        (dialect.string_arguments, "arguments as an object", "garbles", "pass json.dumps(arguments)"),
        (dialect.bare_tools, "tools in OpenAI's form", "crashes", 'pass only the "function" of each'),
    )
    yield from (Row(*row) for applies, *row in wants if applies)
    for shape in (*SHAPES.values(), *cases.own_shapes):
        if (plainest := _plainest(cases, shape)) and (row := _row(shape, plainest)):
            yield from [row] * (shape.name in SHAPES or row.effect != "works")


def _plainest(cases: Cases, shape: Shape) -> list[Case]:
    """With no other shape but the tools that its calls need."""
    plain = [t for t in cases.singles if shape in t.shapes and t.spec.chosen <= {shape, SHAPES["tools"]}]
    if shape.dimension:
        return [case for case in plain if case.spec.turns in shape.turns.split() and shape in case.spec.chosen]
    return sorted(plain, key=lambda case: len(case.shapes))[:1]


def _faults(case: Case) -> list[Fault]:
    return [fault for law in list(case.cases.searched) for fault in law(case) if fault.kind.effect]


def _caused(shape: Shape, case: Case) -> list[Fault]:
    """Less what the same chat shows without the shape, or what its other shapes show alone."""
    alone = (t for other in case.shapes - {shape} for t in _plainest(case.cases, other) if shape not in t.shapes)
    simpler = [case.without(shape)] if shape.dimension else alone
    others = {fault.key for each in simpler for fault in _faults(each)}
    return [fault for fault in _faults(case) if fault.key not in others]


def _row(shape: Shape, plainest: list[Case]) -> Row | None:
    found = [(fault, case) for case in plainest for fault in _caused(shape, case)]
    if not found and all(case.error for case in plainest):
        return None  # A simpler shape has the row.
    if not found and plainest[0].cases.lacks(shape.needs):
        is_lost = any(map(plainest[0].is_lost, plainest[0].values))
        return Row(shape.phrase, "drops", shape.instead) if is_lost else Row(shape.phrase, "works")
    if not found:
        return Row(shape.phrase, "works")
    fault, case = min(found, key=lambda pair: _WORST_FIRST.index(pair[0].kind.effect))
    served = [case.on_route(route) for route in case.format.renderer.routes if route in SERVERS]
    is_hidden = bool(served) and not any(each.error or _caused(shape, each) for each in served)
    summary = fault.kind.summary.format(renderer="it", **fault.fields).rstrip(".")
    advice = shape.instead or ("avoid it" if case.error else summary[0].lower() + summary[1:])
    return Row(shape.phrase, fault.kind.effect, advice + " (vLLM and SGLang convert it)" * is_hidden)
