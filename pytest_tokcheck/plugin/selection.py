"""Which checks pytest collects and keeps."""

from collections.abc import Generator

import pytest

from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.display import listing, suggestion
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.engine.requests import REQUIRED
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.plugin.fixtures import MODEL_FIXTURE
from pytest_tokcheck.plugin.items import CheckItem, Models
from pytest_tokcheck.plugin.node_ids import ROOT


def source_of(item: pytest.Item) -> Source | None:
    if isinstance(item, CheckItem):
        return item.source
    source: Source | None = getattr(getattr(item, "callspec", None), "params", {}).get(MODEL_FIXTURE)
    return source


class Selection:
    def __init__(self, config: pytest.Config, runner: Runner, named: list[list[str]]) -> None:
        """`named` are the node ids on the command line. Without any, all checks are collected."""
        self._config = config
        self._runner = runner
        self._checks = _named_checks(runner, named or [[source.name] for source in runner.options.model])
        self._chosen: list[CheckItem] = []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            place = {"name": ROOT, "nodeid": ROOT, "path": self._config.rootpath / ROOT}
            report.result.append(Models.from_parent(collector, runner=self._runner, checks=self._checks, **place))
        return report

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if MODEL_FIXTURE in metafunc.fixturenames:
            models = self._runner.options.model
            metafunc.parametrize(MODEL_FIXTURE, models, ids=[m.name for m in models], indirect=True, scope="session")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        for item in items:
            if source := source_of(item):
                item.add_marker("tokcheck")
                if self._config.pluginmanager.hasplugin("xdist"):
                    item.add_marker(pytest.mark.xdist_group(source.name))
        self._chosen = [item for item in items if isinstance(item, CheckItem)]
        requirements = [item for item in self._chosen if item.name.endswith(REQUIRED)]
        yield
        running = {item.source for item in items if isinstance(item, CheckItem)}
        items += [item for item in requirements if item.source in running and item not in items]
        # Only one model is loaded at a time, so each one's items run together.
        order: dict[Source | None, int] = {source: n for n, source in enumerate(self._runner.options.model)}
        items.sort(key=lambda item: order.get(source_of(item), -1))

    @pytest.hookimpl(tryfirst=True)
    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        """A required suite is asked about whenever any check of its model runs, so it is not counted as left out."""
        left_out = set(items)
        self._chosen = [item for item in self._chosen if item not in left_out]
        running = {item.source for item in self._chosen}
        kept = {item for item in left_out if item.name.endswith(REQUIRED) and source_of(item) in running}
        if kept:
            items[:] = [item for item in items if item not in kept]


def _named_checks(runner: Runner, named: list[list[str]]) -> dict[Source, list[str]]:
    known, sources = runner.check_ids(), {source.name: source for source in runner.options.model}
    wanted: dict[Source, set[str]] = {}
    for name, *ids in named:
        if name not in sources:
            raise UsageError(f'no model of this run has the name "{name}". The names: {listing(sources)}.')
        if unknown := next((check_id for check_id in ids if check_id not in known), None):
            raise UsageError(f'there is no check "{unknown}".{suggestion(unknown, known)}')
        wanted.setdefault(sources[name], set()).update(ids or known)
    return {source: [i for i in known if i in ids or i.endswith(REQUIRED)] for source, ids in wanted.items()}
