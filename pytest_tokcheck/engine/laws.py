"""The list of laws. A law is a decorated function in suites/ that judges the rendering of one generated chat."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from pytest_tokcheck.engine.law_faults import faults_of
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.faults import Fault
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.cases import Case, Cases
from pytest_tokcheck.prompts.chat_format import Fact
from pytest_tokcheck.prompts.counterexamples import Counterexample, Law, counterexamples

Topic = Literal["chat", "tools", "calls", "null"]


@dataclass(frozen=True)
class Entry:
    law: Law
    check_id: str
    about: Topic | None
    needs: tuple[Fact, ...]
    for_tasks: bool


LAWS: list[Entry] = []


def law(check_id: str, *needs: Fact, about: Topic | None = None, for_tasks: bool = False) -> Callable[[Law], Law]:
    """Have a check run a law, on each renderer.

    `needs` are the facts of the chat format that it reads. `about` shares its faults out among several checks, by what
    the smallest request holds. `for_tasks`: it also holds for a template that is made for one task.
    """

    assert set(needs) <= set(get_args(Fact)), f"the facts are {get_args(Fact)}"

    def register(function: Law) -> Law:
        LAWS.append(Entry(function, check_id, about, needs, for_tasks))
        return function

    return register


def broken_laws(model: Model, run: Run, first: Cases | None = None) -> Iterator[Fault]:
    """Those of the running check. It skips at the end if one of them needs a fact that is unknown."""
    entries = [entry for entry in LAWS if entry.check_id == run.check_id]
    first, run.has_applied_laws = first or model.chat.cases, True
    own = faults_of(_counterexamples(entries, first, run))
    yield from own
    known = {fault.kind for fault in own}
    for renderer in model.chat.renderers[1:]:
        is_in_use = not renderer.runtimes or not model.runtimes.isdisjoint(renderer.runtimes)
        if is_in_use and (cases := model.chat.cases_of(renderer)).format.plain_prompt:
            faults = faults_of(_counterexamples(entries, cases, run), key_suffix=f"in {renderer.name}")
            # What the user's own code does is theirs to mend, whatever the template does.
            yield from (fault for fault in faults if fault.kind not in known or not renderer.runtimes)
    if not first.format.task:
        for entry in entries:
            first.format.require(*entry.needs)


def remaining_laws(model: Model, run: Run) -> Iterable[Fault]:
    """So a law can be added to a check that had none."""
    is_due = not run.has_applied_laws and any(entry.check_id == run.check_id for entry in LAWS)
    return broken_laws(model, run) if is_due else ()


def _counterexamples(entries: list[Entry], cases: Cases, run: Run) -> Iterator[list[Counterexample]]:
    for entry in entries:
        if (entry.for_tasks or not cases.format.task) and cases.format.unknown.keys().isdisjoint(entry.needs):
            run.batch(cases.all)
            yield [each for each in counterexamples(entry.law, cases) if entry.about in (None, _topic(each.case))]


def _topic(case: Case) -> Topic:
    if case.has("null-content") or case.has("absent-content"):
        return "null"
    if case.has("call") or case.has("no-calls"):
        return "calls"
    return "tools" if case.has("tools") or case.has("empty-tools") else "chat"
