"""The pytest nodes: `tokcheck::<model name>::<check id>`."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytest

from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.results import Result
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.plugin.machines import AUDITED
from pytest_tokcheck.plugin.node_ids import ROOT
from pytest_tokcheck.plugin.snapshots import assert_through_syrupy
from pytest_tokcheck.reports.text import describe


class Models(pytest.Collector):
    def __init__(self, *, runner: Runner, checks: Mapping[Source, list[str]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.runner = runner
        self.checks = checks

    def collect(self) -> Iterator["Checks"]:
        for source, ids in self.checks.items():
            yield Checks.from_parent(self, name=source.name, runner=self.runner, source=source, ids=ids)


class Checks(pytest.Collector):
    def __init__(self, *, runner: Runner, source: Source, ids: list[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.runner = runner
        self.source = source
        self.ids = ids

    def collect(self) -> Iterator["CheckItem"]:
        for check_id in self.ids:
            yield CheckItem.from_parent(self, name=check_id, runner=self.runner, source=self.source)


class CheckFailed(Exception):
    pass


class CheckItem(pytest.Item):
    """Not a test function, so the user's autouse fixtures do not run for it."""

    def __init__(self, *, runner: Runner, source: Source, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.runner = runner
        self.source = source
        self.result: Result | None = None
        self.add_marker("tokcheck")

    def runtest(self) -> None:
        self.result = result = self.runner.run(self.source, self.name, _PytestFront(self))
        if result.outcome == "skip":
            pytest.skip(result.reason or "")
        if result.failed:
            raise CheckFailed(describe(self.source.label, result))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if isinstance(excinfo.value, CheckFailed) else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / ROOT, 0, f"{self.name} of {self.source.name}"


class _PytestFront(Front):
    def __init__(self, item: CheckItem) -> None:
        self._item = item

    def progress(self, message: str) -> None:
        self.redraw(message, last=True)

    def tick(self, message: str) -> None:
        config = self._item.config
        terminal, capture = (config.pluginmanager.get_plugin(name) for name in ("terminalreporter", "capturemanager"))
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            if terminal and sys.stdout.isatty() and not hasattr(config, "workerinput"):
                # Behind pytest's own line, to whose end the cursor goes back.
                print(f"\x1b7\x1b[K\x1b[?7l {message}\x1b[?7h\x1b8", end="", flush=True)

    def redraw(self, bar: str, *, last: bool) -> bool:
        config = self._item.config
        terminal, capture = (config.pluginmanager.get_plugin(name) for name in ("terminalreporter", "capturemanager"))
        if terminal is None or hasattr(config, "workerinput") or config.get_verbosity() < 0:
            return False
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            moves = sys.stdout.isatty()
            terminal.ensure_newline()
            terminal.write("\r" * moves + f"  {self._item.source.name}: {bar}" + "\n" * (last or not moves), flush=True)
        return moves

    def audited_elsewhere(self) -> Mapping[str, str]:
        return self._item.config.stash.get(AUDITED, {})

    def record(self, path: Path, text: str) -> None:
        assert_through_syrupy(self._item, path, text)

    confirm = record
