"""Run one check on one model, and turn whatever happens into a result."""

import ctypes
import gc
import time
import traceback
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.errors import Inapplicable, Skip, Unasked, Unusable, backtracking_in, first_line, is_a_failure
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.results import LEVELS, Finding, Result, worst
from pytest_tokcheck.engine.laws import remaining_laws
from pytest_tokcheck.engine.needs import OUTSIDE_THE_FILES, Need, require
from pytest_tokcheck.engine.registry import Check, all_checks, loading_check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.engine.wording import finding_of, safe
from pytest_tokcheck.faults import Fault, Kinds
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.model.fingerprint import fingerprint
from pytest_tokcheck.model.model import Model

UNREADABLE = "the model cannot be read: see "
_BACKTRACKS = Kinds("*").fail(
    "pattern-backtracks", "{damage}.", "The regex engine gives up after too many retries, and the library panics."
)


class Answer(NamedTuple):
    result: Result
    matched: list[tuple[Path, str]]  # the snapshots that the check found unchanged


class Examiner:
    """Holds one model at a time."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._model: Model | None = None

    def model(self, source: Source, repo: HubRepo | None = None) -> Model:
        if self._model is None or self._model.source != source:
            model = Model(source, self.options, Files(source, self.options, repo))
            if self._model and model.once(fingerprint) and model.once(fingerprint) == self._model.once(fingerprint):
                model.take_over(self._model)
            else:
                self.release()
            self._model = model
        return self._model

    def release(self) -> None:
        if self._model is not None:
            self._model.close()
            self._model = None
            gc.collect()
            # glibc keeps freed pages for the thread that used them, so without this a fleet's memory creeps up.
            with suppress(AttributeError, OSError, TypeError):
                ctypes.CDLL(None).malloc_trim(0)

    def examine(self, source: Source, check: Check, front: Front) -> Answer:
        model, started = self.model(source), time.perf_counter()
        run = self._run(check, front)
        result = self._attempt(check, model, run)
        inherited = self._of_the_base(check, model, front) if result.outcome in ("fail", "warn") else set()
        findings = tuple(replace(f, inherited=(f.key, f.summary, f.actual) in inherited) for f in result.findings)
        return Answer(replace(result, findings=findings, seconds=round(time.perf_counter() - started, 3)), run.matched)

    def _run(self, check: Check, front: Front) -> Run:
        return Run(check.id, self.options, front)

    def _attempt(self, check: Check, model: Model, run: Run) -> Result:
        """No exception leaves here: its traceback would keep the model in memory."""
        faults: list[Fault] = []
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Other libraries' warnings, which the user may have made errors.
                skip = _collect(check, model, run, faults)
                findings = _distinct(check, faults, model)
        except BaseException as error:
            if not is_a_failure(error):
                raise
            if damage := backtracking_in(error):
                faults.append(_backtracking(damage, error))
                return Result(check.id, "fail", None, run.cases, findings=_distinct(check, faults, model))
            frame = traceback.extract_tb(error.__traceback__)[-1]
            reason = safe(f"{first_line(error)} (at {Path(frame.filename).name}:{frame.lineno})")
            findings = ()
            with suppress(Exception):  # The error may be in their wording.
                findings = _distinct(check, faults, model)
            return Result(check.id, "error", reason, run.cases, findings=findings)
        if skip and worst(findings) == "pass":
            return replace(skip, findings=findings)
        if not run.cases and not findings:
            return Result(check.id, "skip", "the model has nothing that this check applies to", applies=False)
        return Result(check.id, worst(findings), None, run.cases, findings=findings)

    def _of_the_base(self, check: Check, model: Model, front: Front) -> set[tuple[str, str, str]]:
        if check.loads or check.needs & {*OUTSIDE_THE_FILES, Need.USER_CODE}:
            return set()
        try:
            base = model.base
        except (Skip, Unusable):
            return set()
        return {(f.key, f.summary, f.actual) for f in self._attempt(check, base, self._run(check, front)).findings}


def _collect(check: Check, model: Model, run: Run, faults: list[Fault]) -> Result | None:
    """Add what the check finds to `faults`. If it cannot go on, give its skip."""
    try:
        if not check.loads:
            model.require_intact()
        require(check.needs, check.cost, model)
        faults += check.function(model, run)  # What came before a skip or an error stays.
        faults += remaining_laws(model, run)
    except Unusable:
        return Result(check.id, "skip", UNREADABLE + loading_check().id)
    except Skip as skip:
        if check.on_skip and not faults:
            faults += filter(None, [check.on_skip(model, skip)])
        option = skip.option if isinstance(skip, Unasked) else None
        return Result(check.id, "skip", safe(str(skip)), applies=not isinstance(skip, Inapplicable), option=option)
    return None


def _backtracking(damage: Unusable, error: BaseException) -> Fault:
    return _BACKTRACKS(
        damage=damage,
        same_as=tuple(f"{check_id}/{_BACKTRACKS.key}" for check_id in all_checks()),
        actual=first_line(error),
        labels=("", "", "error"),
        fix=damage.fix,
        file=damage.file,
    )


def _distinct(check: Check, faults: Iterable[Fault], model: Model) -> tuple[Finding, ...]:
    """One finding for each key, the worst first. So a check may report a fault wherever it meets it."""
    kept: dict[str, Fault] = {}
    for fault in sorted(faults, key=lambda fault: LEVELS.index(fault.level)):
        kept.setdefault(fault.key, fault)
    findings = (finding_of(fault, check, model) for fault in kept.values())
    return tuple(sorted(findings, key=lambda finding: LEVELS.index(finding.level)))
