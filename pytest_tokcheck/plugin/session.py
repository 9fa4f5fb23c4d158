"""The hooks of a run that has a model: gather the results, and report."""

import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import pytest

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.display import printable
from pytest_tokcheck.core.errors import Skip, Unusable, UsageError
from pytest_tokcheck.core.results import Finding, Result
from pytest_tokcheck.endpoints.discovery import with_what_the_server_tells
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.files.model_files import Files, with_all_parts
from pytest_tokcheck.plugin.fixtures import TOKENIZER_STATE
from pytest_tokcheck.plugin.items import CheckItem
from pytest_tokcheck.plugin.machines import AuditOnMachines
from pytest_tokcheck.plugin.node_ids import ROOT, split_id
from pytest_tokcheck.plugin.selection import Selection, source_of
from pytest_tokcheck.plugin.tokenizer_state import TokenizerState
from pytest_tokcheck.reports.report import Report
from pytest_tokcheck.reports.results import Origin
from pytest_tokcheck.reports.tally import Tally, origin_of
from pytest_tokcheck.reports.text import describe, sections

_STOPPED = {
    pytest.ExitCode.INTERRUPTED: "the run was interrupted",
    pytest.ExitCode.INTERNAL_ERROR: "pytest crashed",
    pytest.ExitCode.USAGE_ERROR: "pytest stopped with a usage error",
}


class TokcheckSession:
    def __init__(self, config: pytest.Config, options: Options, named: list[list[str]]) -> None:
        self.options = options = with_all_parts(with_what_the_server_tells(options))
        self.runner = Runner(options)
        self.runner.validate()
        config.pluginmanager.register(Selection(config, self.runner, named))
        if options.data and len(options.model) == 1:
            config.pluginmanager.register(AuditOnMachines(self.runner))
        self._reports = not hasattr(config, "workerinput") and not config.option.collectonly
        self._sources = {source.name: source for source in options.model}
        self._tally = Tally(options, {i for _, *ids in named for i in ids})
        self._others_ran = False
        self._report: Report | None = None
        self._unwritten: list[str] = []

    def local_folders(self) -> Iterator[Path | None]:
        for source in self.options.model:
            yield source.path
            with suppress(Skip, Unusable):
                yield Files(source, self.options).base_source.path if source.path else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """A request that nothing served is one more failed test, for the status, the terminal and JUnit."""
        outcome = yield
        for source, result in self._tally.unmet_requests(others_ran=self._others_ran) if self._reports else ():
            nodeid, text = f"{ROOT}::{source.name}::{result.id}", describe(source.label, result)
            place = (ROOT, None, f"{result.id} of {source.name}")
            failure = pytest.TestReport(nodeid, place, {}, "failed", text, "call")
            vars(failure).update(tokcheck=json.dumps([source.name, result.to_dict(), None]))
            for report in (failure, pytest.TestReport(nodeid, place, {}, "passed", None, "teardown")):
                session.config.hook.pytest_runtest_logreport(report=report)
        return outcome

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._reports:
            self._plan(item.nodeid for item in session.items)
            own_tests = any(source_of(item) and not isinstance(item, CheckItem) for item in session.items)
            self.runner.share(self._tally.planned, front_loads=own_tests)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._plan(ids)

    def _plan(self, nodeids: Iterable[str]) -> None:
        planned: dict[Source, list[str]] = {}
        for name, check_id in filter(None, map(split_id, nodeids)):
            planned.setdefault(self._sources[name], []).append(check_id)
        self._tally.planned = planned

    @pytest.fixture(autouse=True)
    def _tokcheck_undo_changes(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """It runs after the fixtures of wider scopes, so what they set up stays."""
        stash = request.config.stash
        if "tokcheck_tokenizer" in request.fixturenames and TOKENIZER_STATE in stash:
            stash[TOKENIZER_STATE].save()
        yield
        if "tokcheck_tokenizer" in request.fixturenames and TOKENIZER_STATE in stash:
            stash[TOKENIZER_STATE].restore()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> None:
        """What a fixture of a module or a class changes is undone when that ends."""
        if "tokcheck_tokenizer" in fixturedef.argnames and fixturedef.scope not in ("function", "session"):
            request.addfinalizer(TokenizerState(request.getfixturevalue("tokcheck_tokenizer")).restore)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        source, result = source_of(item), None
        if isinstance(item, CheckItem):
            result = item.result if report.when == "call" else None
            if result and report.skipped:
                report.longrepr = (f"{ROOT}::{item.source.name}", None, result.reason)  # type: ignore[assignment]
        elif source and (report.when == "call" or not report.passed):
            result = _of_own_test(item, source, report)
        if source and result:
            origin = origin_of(self.runner.repo(source)) if isinstance(item, CheckItem) else None
            # ASCII JSON, because a lone surrogate crashes xdist.
            vars(report).update(tokcheck=json.dumps([source.name, result.to_dict(), origin and astuple(origin)]))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._others_ran |= report.when == "call" and not report.skipped and not split_id(report.nodeid)
        if hasattr(report, "tokcheck"):
            name, result, origin = json.loads(report.tokcheck)
            self._tally.add(self._sources[name], Result.from_dict(result), origin and Origin(*origin))
        elif report.failed and (ours := split_id(report.nodeid)):
            reason = str(report.longrepr).strip().splitlines()[-1]
            self._tally.add(self._sources[ours[0]], Result(ours[1], "error", reason))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from pytest_tokcheck.plugin.fleet import ByModel

        return ByModel(config, log) if config.getoption("dist") == "load" else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        if ours := split_id(crashitem):
            source = self._sources[ours[0]]
            for check_id in self._tally.planned[source]:
                if not self._tally.has(source, check_id):
                    self._tally.add(source, Result(check_id, "skip", "its worker died"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        outcome = json.loads(report.tokcheck)[1]["outcome"] if hasattr(report, "tokcheck") else None
        # The report stays "passed". A category named "warnings" would crash pytest.
        if outcome == "warn":
            return "warned", "w", ("WARNED", {"yellow": True})
        if outcome == "accepted":
            return "accepted", "a", ("ACCEPTED", {"yellow": True})
        return None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: pytest.ExitCode) -> None:
        self.runner.close()
        if not self._reports:
            return
        report = self._tally.report(_STOPPED.get(exitstatus))
        self._report = report if any(report.models.values()) else None
        for path in self.options.report:
            try:
                report.write(path)
            except UsageError as error:
                self._unwritten.append(f"ERROR: tokcheck: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        verbose = terminalreporter.verbosity > 0
        for title, text in sections(self._report, verbose=verbose) if self._report else ():
            terminalreporter.write_sep("=", f"tokcheck: {title}")
            terminalreporter.write_line(text)
        for line in self._unwritten:
            terminalreporter.write_line(line, red=True)


def _of_own_test(item: pytest.Item, source: Source, report: pytest.TestReport) -> Result:
    """A test of the user's that takes one of our fixtures."""
    test_id = printable(item.nodeid.removesuffix(f"@{source.name}").replace(f"[{source.name}]", ""))
    seconds = round(report.duration, 3)
    if report.skipped:
        reason = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else "it may fail"
        return Result(test_id, "skip", printable(reason))
    if report.passed:
        return Result(test_id, "pass", seconds=seconds)
    crash = getattr(report.longrepr, "reprcrash", None)
    file, line, _ = item.location
    finding = Finding(
        "fail",
        "A test of your own failed." if report.when == "call" else f"The {report.when} of a test of your own failed.",
        key=f"{test_id}/failed",
        actual=printable((crash.message if crash else report.longreprtext)[:2000]),
        labels=("", "", "error"),
        cause=f"It takes a tokcheck fixture, and does not hold for {printable(source.label)}.",
        fix=f"see pytest's traceback for {printable(item.nodeid)}",
        file=file,
        line=None if line is None else line + 1,
    )
    return Result(test_id, "fail", seconds=seconds, findings=(finding,))
