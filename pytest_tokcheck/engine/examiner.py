"""Run one check on one model, and turn whatever happens into a result."""

import ctypes
import gc
import re
import time
import traceback
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.checkpoint.files import Files
from pytest_tokcheck.checkpoint.fingerprint import fingerprint
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.config.user_code import UserCode
from pytest_tokcheck.core.display import printable
from pytest_tokcheck.core.errors import Inapplicable, Skip, Unusable, backtracking_in, first_line
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.results import LEVELS, Finding, Result, slug, worst
from pytest_tokcheck.core.secrets import without_secrets
from pytest_tokcheck.engine.advice import fitted
from pytest_tokcheck.engine.needs import OUTSIDE_THE_FILES, Need, require
from pytest_tokcheck.engine.registry import Check, all_checks, loading_check
from pytest_tokcheck.engine.run import Run

UNREADABLE = "the model cannot be read: see "


class Answer(NamedTuple):
    result: Result
    matched: list[tuple[Path, str]]  # the snapshots that the check found unchanged


class Examiner:
    """Holds one model at a time."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._model: Model | None = None

    @cached_property
    def user_code(self) -> UserCode | None:
        return UserCode(self.options.code) if self.options.code else None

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
        run = self._run(front)
        result = self._attempt(check, model, run)
        inherited = self._of_the_base(check, model, front) if result.outcome in ("fail", "warn") else set()
        findings = tuple(
            replace(f, line=f.line or model.files.line_at_fault(f), inherited=(f.key, f.summary, f.actual) in inherited)
            for f in result.findings
        )
        return Answer(replace(result, findings=findings, seconds=round(time.perf_counter() - started, 3)), run.matched)

    def _run(self, front: Front) -> Run:
        return Run(self.options, front, lambda: self.user_code)

    def _attempt(self, check: Check, model: Model, run: Run) -> Result:
        """No exception leaves here: its traceback would keep the model in memory."""
        findings: list[Finding] = []
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Other libraries' warnings, which the user may have made errors.
                if not check.loads:
                    model.require_intact()
                require(check.needs, check.cost, model)
                for finding in check.function(model, run):
                    findings.append(fitted(finding, check, model))
        except (Skip, Unusable) as skip:
            if check.on_skip and isinstance(skip, Skip) and not findings:
                findings += filter(None, [check.on_skip(model, skip)])
            if not findings:
                reason = str(skip) if isinstance(skip, Skip) else UNREADABLE + loading_check().id
                return Result(check.id, "skip", _safe(reason), applies=not isinstance(skip, Inapplicable))
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # of Rust code
                raise
            if not (damage := backtracking_in(error)):
                frame = traceback.extract_tb(error.__traceback__)[-1]
                reason = f"{first_line(error)} (at {Path(frame.filename).name}:{frame.lineno})"
                return Result(check.id, "error", _safe(reason), run.cases, findings=_distinct(check, findings))
            findings.append(_backtracking(damage, error))
        if not run.cases and not findings:
            return Result(check.id, "skip", "the model has nothing that this check applies to", applies=False)
        return Result(check.id, worst(findings), None, run.cases, findings=_distinct(check, findings))

    def _of_the_base(self, check: Check, model: Model, front: Front) -> set[tuple[str, str, str]]:
        if check.loads or check.needs & {*OUTSIDE_THE_FILES, Need.USER_CODE}:
            return set()
        try:
            base = model.base
        except (Skip, Unusable):
            return set()
        return {(f.key, f.summary, f.actual) for f in self._attempt(check, base, self._run(front)).findings}


def _safe(text: str) -> str:
    return printable(without_secrets(text))


def _backtracking(damage: Unusable, error: BaseException) -> Finding:
    return Finding(
        "fail",
        f"{damage}.",
        key="pattern-backtracks",
        same_as=tuple(f"{check_id}/pattern-backtracks" for check_id in all_checks()),
        actual=first_line(error),
        labels=("", "", "error"),
        cause="The regex engine gives up after too many retries, and the tokenizers library panics.",
        fix=damage.fix,
        file=damage.file,
    )


def _distinct(check: Check, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for each key: of the worst level, the first. So a check may report a fault wherever it meets it."""
    kept: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: LEVELS.index(finding.level)):
        kept.setdefault(f"{check.id}/{slug(finding.key)}", finding)
    return tuple(
        replace(
            finding,
            key=key,
            summary=_safe(finding.summary).replace("\n", "\\n"),
            cause=_safe(re.sub("^the ", "The ", finding.cause)),
            fix=_safe(finding.fix),
            input=_safe(finding.input),
            expected=_safe(finding.expected),
            actual=_safe(finding.actual),
        )
        for key, finding in kept.items()
    )
