"""An earlier run's report must not pass for this run's, however this run ends."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import is_our_report

NOT_FINISHED = "the run did not start, or did not finish."


def retire_reports(paths: Iterable[Path], reason: str) -> None:
    """Files that are no reports of ours are left alone."""
    for path in filter(is_our_report, paths):
        from pytest_tokcheck.reports.report import Report

        with suppress(UsageError):
            Report({}, incomplete=reason).write(path)
