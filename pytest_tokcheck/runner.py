"""Run checks on models and judge what they find. Both fronts use this, and it knows no pytest."""

import ctypes
import gc
import re
import time
import traceback
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_tokcheck.display import listing, printable
from pytest_tokcheck.errors import MissingSnapshot, NotFound, Skip, Unusable, UsageError, first_line
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.folder import open_folder
from pytest_tokcheck.options import SUITES, Options, Source
from pytest_tokcheck.registry import LOAD_CHECK, Check, all_checks
from pytest_tokcheck.results import Finding, Result, worst
from pytest_tokcheck.run import Front, Run
from pytest_tokcheck.settings import suggestion
from pytest_tokcheck.user_code import load_user_code

_REQUIRED = ".required"
_INHERITABLE = ("files", "tokens", "template", "stream", "stop")


class Runner:
    """Holds one model at a time."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._model: Model | None = None
        self._results: dict[str, Result] = {}

    def validate(self) -> None:
        """Raise UsageError for what is wrong before any check runs."""
        options = self.options
        for check_id in options.accept:
            if check_id not in all_checks():
                raise UsageError(f'accept: there is no check "{check_id}".{suggestion(check_id, all_checks())}')
        if options.code:
            load_user_code(options.code)
        # Among several models, a missing one is a failure of its own, and the others go on.
        needed = list(options.models) if len(options.models) == 1 else []
        for source in [*needed, *([options.base] if isinstance(options.base, Source) else [])]:
            try:
                open_folder(source, with_code=options.trust_remote_code)
            except NotFound as error:
                raise error.as_usage_error() from None

    def check_ids(self) -> list[str]:
        return [*all_checks(), *(suite + _REQUIRED for suite in dict.fromkeys(self.options.require))]

    def model(self, source: Source) -> Model:
        if self._model is None or self._model.source != source:
            self.release()
            self._model = Model(source, self.options)
        return self._model

    def release(self) -> None:
        if self._model is not None:
            self._model.close()
            self._model, self._results = None, {}
            gc.collect()
            # glibc keeps freed pages for the thread that used them, so without this a fleet's memory creeps up.
            with suppress(AttributeError, OSError, TypeError):
                ctypes.CDLL(None).malloc_trim(0)

    def run(self, source: Source, check_id: str, front: Front) -> Result:
        model = self.model(source)
        if check_id.endswith(_REQUIRED):
            return self._required(source, check_id, front)
        started = time.perf_counter()
        result = self._attempt(all_checks()[check_id], model, front)
        result = self._judge(self._mark_inherited(result, model, front))
        self._results[check_id] = replace(result, seconds=round(time.perf_counter() - started, 3))
        return self._results[check_id]

    def run_all(self, source: Source, front: Front, suites: Iterable[str] = SUITES) -> list[Result]:
        return [self.run(source, i, front) for i in self.check_ids() if i.partition(".")[0] in suites]

    def _attempt(self, check: Check, model: Model, front: Front) -> Result:
        """No exception leaves here: its traceback would keep the model in memory."""
        run = Run(self.options, front)
        findings: list[Finding] = []
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Other libraries' warnings, which the user may have made errors.
                if check.id != LOAD_CHECK:
                    model.require_intact()
                for finding in check.function(model, run):
                    findings.append(finding)
        except MissingSnapshot as skip:
            if not self.options.strict:
                return Result(check.id, "skip", printable(str(skip)))
            findings.append(
                Finding("fail", "There is no baseline.", cause="A strict run needs one.", fix=str(skip).split(": ")[-1])
            )
        except (Skip, Unusable) as skip:
            if not findings:
                reason = str(skip) if isinstance(skip, Skip) else f"the model cannot be read: see {LOAD_CHECK}"
                return Result(check.id, "skip", printable(reason))
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # of Rust code
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"{first_line(error)} (at {Path(frame.filename).name}:{frame.lineno})"
            return Result(check.id, "error", printable(reason), run.cases, findings=_printable(findings))
        if not run.cases and not findings:
            return Result(check.id, "skip", "the model has nothing that this check applies to")
        return Result(check.id, worst(findings), None, max(run.cases, 1), findings=_printable(findings))

    def _mark_inherited(self, result: Result, model: Model, front: Front) -> Result:
        check = all_checks()[result.id]
        if result.outcome not in ("fail", "warn") or check.suite not in _INHERITABLE or check.id == LOAD_CHECK:
            return result
        try:
            base = model.base
        except (Skip, Unusable):
            return result
        shared = {(finding.summary, finding.actual) for finding in self._attempt(check, base, front).findings}
        marked = (
            replace(finding, inherited=(finding.summary, finding.actual) in shared) for finding in result.findings
        )
        return replace(result, findings=tuple(marked))

    def _judge(self, result: Result) -> Result:
        if result.outcome in ("fail", "warn") and result.id in self.options.accept:
            return replace(result, outcome="accepted", reason=printable(self.options.accept[result.id]))
        if result.outcome == "warn" and self.options.strict:
            return replace(result, outcome="fail", reason="a warning fails a strict run")
        return result

    def _required(self, source: Source, check_id: str, front: Front) -> Result:
        suite = check_id.removesuffix(_REQUIRED)
        reasons = []
        for check in all_checks().values():
            if check.suite == suite and check.proves_suite:
                result = self._results.get(check.id) or self.run(source, check.id, front)
                if result.outcome != "skip":
                    return Result(check_id, "pass", cases=1)
                reasons.append(result.reason)
        finding = Finding(
            "fail",
            f"The {suite} suite is required, and ran nothing.",
            cause=f"Every check skipped: {listing(dict.fromkeys(reasons), 3) or 'the suite has none'}",
            fix=f"give the suite what it needs, or stop requiring {suite}",
        )
        return Result(check_id, "fail", findings=(finding,))


def _printable(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(
        replace(
            finding,
            summary=printable(finding.summary).replace("\n", "\\n"),
            cause=printable(re.sub("^the ", "The ", finding.cause)),
            fix=printable(finding.fix),
            input=printable(finding.input),
            expected=printable(finding.expected),
            actual=printable(finding.actual),
        )
        for finding in findings
    )
