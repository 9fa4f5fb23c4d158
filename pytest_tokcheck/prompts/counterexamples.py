"""Try a law on the generated chats, and shrink each fault to the smallest request that shows it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pytest_tokcheck.conversations.grammar import ChatSpec
from pytest_tokcheck.conversations.shapes import Shape
from pytest_tokcheck.core.errors import Runaway
from pytest_tokcheck.core.results import LEVELS, Level
from pytest_tokcheck.faults import Fault
from pytest_tokcheck.prompts.cases import Case, Cases
from pytest_tokcheck.prompts.routes import Route

Law = Callable[[Case], Iterable[Fault]]
_MOST_SHRINKS = 200  # for one law


@dataclass
class Counterexample:
    fault: Fault
    case: Case  # the smallest that shows it
    shapes: frozenset[Shape]  # those that all chats which show it have
    level: Level
    routes: tuple[Route, ...]  # on which that request shows it
    line: int | None

    @property
    def only_on_servers(self) -> bool:
        return "transformers" not in self.routes

    @property
    def is_hidden_by_servers(self) -> bool:
        return self.routes == ("transformers",) != self.case.format.renderer.routes


def identity(fault: Fault) -> tuple[str, str]:
    return fault.key, fault.place


def counterexamples(law: Law, cases: Cases) -> list[Counterexample]:
    if law not in cases.searched:
        cases.searched[law] = _search(law, cases)
    found: list[Counterexample] = cases.searched[law]
    return found


def _search(law: Law, cases: Cases) -> list[Counterexample]:
    found: dict[tuple[tuple[str, str], ChatSpec], Counterexample] = {}
    # For each fault: the shapes that are known to be enough for it, and what they shrink to.
    enough: dict[tuple[str, str], dict[frozenset[Shape], Counterexample]] = {}
    shrinks = 0
    for case in (case for case in cases.all if not isinstance(case.error, Runaway)):
        for fault in law(case):
            known = enough.setdefault(identity(fault), {})
            if _is_known(case, known) or shrinks >= _MOST_SHRINKS:
                continue
            shrinks += 1
            path, least = _shrink(law, case, fault)
            if (place := (identity(fault), path[-1].spec)) not in found:
                found[place] = _counterexample(law, path[-1], least)
                rare = [shape for shape in path[-1].shapes if shape.most != "fail"]
                if len(rare) > 1 and case not in cases.fixed:
                    found[place].level = "note"  # Few clients send that, and a verdict must not depend on the seed.
            known |= dict.fromkeys((step.shapes for step in path), found[place])
            if case.is_single:
                found[place].shapes &= case.shapes
    return list(found.values())


def _is_known(case: Case, known: dict[frozenset[Shape], Counterexample]) -> bool:
    if "own" in case.dimensions:
        return any(each.level != "note" for each in known.values())
    return any(shapes <= case.shapes for shapes in known)


def _again(law: Law, case: Case, fault: Fault) -> Fault | None:
    return next((each for each in law(case) if each.kind is fault.kind and identity(each) == identity(fault)), None)


def _shrink(law: Law, case: Case, fault: Fault) -> tuple[list[Case], Fault]:
    path = [case]
    while step := next(((each, same) for each in path[-1].smaller() if (same := _again(law, each, fault))), None):
        path.append(step[0])
        fault = step[1]
    return path, fault


def _counterexample(law: Law, case: Case, fault: Fault) -> Counterexample:
    renderer = case.format.renderer
    routes = tuple(route for route in renderer.routes if _again(law, case.on_route(route), fault))
    found = Counterexample(fault, case, case.shapes, "fail", routes, _line(case, fault))
    limits = [fault.level, renderer.worst, case.cases.level_of(case.shapes)]
    if found.is_hidden_by_servers or ("media" in case.dimensions and (case.has("tools") or case.has("call"))):
        limits.append("warn")
    if case.cases.lacks(fault.needs) and "own" not in case.dimensions:
        limits.append("note")
    found.level = max(limits, key=LEVELS.index)
    return found


def _line(case: Case, fault: Fault) -> int | None:
    """Of a crash; else the line that writes the faulty text; else a branch that only this request takes."""
    renderer = case.format.renderer
    if case.error:
        return case.error.line
    if fault.at is not None and fault.kind.effect != "drops" and fault.at < len(case.text):
        return renderer.line_that_writes(case.given, fault.at)
    name, taken = case.branches
    others = [other.branches[1] for other in case.smaller() if not other.error and other.branches[0] == name]
    own = taken.difference(*others) if others else set()
    return max(filter(None, (renderer.line_of_branch(name, branch) for branch in own)), default=None)
