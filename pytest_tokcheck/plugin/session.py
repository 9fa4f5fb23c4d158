"""The hooks of a run that has a model: collect the checks, gather their results, and report."""

import json
from collections.abc import Generator
from typing import Any

import pytest

from pytest_tokcheck.errors import UsageError
from pytest_tokcheck.options import Options, Source
from pytest_tokcheck.plugin.fixtures import MODEL_FIXTURE
from pytest_tokcheck.plugin.items import ROOT, CheckItem, Models, split_id
from pytest_tokcheck.reports import Report
from pytest_tokcheck.reports.files import write_report
from pytest_tokcheck.reports.text import sections
from pytest_tokcheck.results import Result
from pytest_tokcheck.shared_runner import SharedRunner


class TokcheckSession:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.config = config
        self.options = options
        self.runner = SharedRunner(options)
        self.runner.validate()
        self._results: dict[str, dict[str, Result]] = {source.name: {} for source in options.models}
        self._report: Report | None = None
        self._unwritten: list[str] = []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            path = self.config.rootpath / ROOT
            report.result.append(Models.from_parent(collector, name=ROOT, nodeid=ROOT, path=path, runner=self.runner))
        return report

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if MODEL_FIXTURE in metafunc.fixturenames:
            names = [source.name for source in self.options.models]
            metafunc.parametrize(MODEL_FIXTURE, self.options.models, ids=names, indirect=True, scope="session")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        for item in items:
            if source := _source_of(item):
                item.add_marker("tokcheck")
                if self.config.pluginmanager.hasplugin("xdist"):
                    item.add_marker(pytest.mark.xdist_group(source.name))
        yield
        # Only one model is loaded at a time, so each one's items run together.
        order: dict[Source | None, int] = {source: n for n, source in enumerate(self.options.models)}
        items.sort(key=lambda item: order.get(_source_of(item), -1))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if hasattr(self.config, "workerinput") or self.config.option.collectonly:
            return
        own_tests = any(_source_of(item) and not isinstance(item, CheckItem) for item in session.items)
        selected: dict[Source, list[str]] = {}
        for item in session.items:
            if isinstance(item, CheckItem):
                selected.setdefault(item.source, []).append(item.name)
        self.runner.share(selected, front_loads=own_tests)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CheckItem) and item.result and report.when == "call":
            # ASCII JSON, because a lone surrogate crashes xdist.
            vars(report).update(tokcheck=json.dumps([item.source.name, item.result.to_dict()]))
            if report.skipped:
                report.longrepr = (f"{ROOT}::{item.source.name}", None, item.result.reason)  # type: ignore[assignment]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if sent := _result_in(report):
            self._results[sent[0]][sent[1].id] = sent[1]
        elif report.failed and (ours := split_id(report.nodeid)):
            name, check_id = ours
            self._results[name][check_id] = Result(check_id, "error", str(report.longrepr).strip().splitlines()[-1])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from pytest_tokcheck.plugin.fleet import ByModel

        return ByModel(config, log) if config.getoption("dist") == "load" else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, sched: Any) -> None:
        if ours := split_id(crashitem):
            for name, check_id in filter(None, map(split_id, sched.collection)):
                if name == ours[0]:
                    self._results[name].setdefault(check_id, Result(check_id, "skip", "its worker died"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        sent = _result_in(report)
        # The report stays "passed". A category named "warnings" would crash pytest.
        if sent and sent[1].outcome == "warn":
            return "warned", "w", ("WARNED", {"yellow": True})
        if sent and sent[1].outcome == "accepted":
            return "accepted", "a", ("ACCEPTED", {"yellow": True})
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.runner.close()
        if hasattr(self.config, "workerinput") or self.config.option.collectonly:
            return
        ids = self.runner.check_ids()
        models = {
            source.label: [self._results[source.name][i] for i in ids if i in self._results[source.name]]
            for source in self.options.models
        }
        report = Report.of_run(models, self.options)
        self._report = report if any(models.values()) else None
        for path in self.options.report:
            try:
                write_report(report, path)
            except UsageError as error:
                self._unwritten.append(f"ERROR: tokcheck: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for title, text in sections(self._report) if self._report else ():
            terminalreporter.write_sep("=", title)
            terminalreporter.write_line(text)
        for line in self._unwritten:
            terminalreporter.write_line(line, red=True)


def _source_of(item: pytest.Item) -> Source | None:
    if isinstance(item, CheckItem):
        return item.source
    source: Source | None = getattr(getattr(item, "callspec", None), "params", {}).get(MODEL_FIXTURE)
    return source


def _result_in(report: pytest.TestReport) -> tuple[str, Result] | None:
    if not hasattr(report, "tokcheck"):
        return None
    name, data = json.loads(report.tokcheck)
    return name, Result.from_dict(data)
