"""GitHub's workflow commands, which put each finding on the file at fault."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_tokcheck.core.display import listing
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.reports.results import RunResults

_MOST = 10  # GitHub shows no more annotations of one level for a step.


def annotations(report: RunResults) -> Iterator[str]:
    by_level: dict[str, list[tuple[str, str]]] = {"error": [], "warning": []}
    for level, title, line in _all_annotations(report):
        by_level[level].append((title, line))
    for level, entries in by_level.items():
        shown = entries if len(entries) <= _MOST else entries[: _MOST - 1]
        yield from (line for _, line in shown)
        if rest := [title for title, _ in entries[len(shown) :]]:
            message = f"GitHub shows only {_MOST} of these. The job summary has the others: {listing(rest, 40)}"
            yield f"::{level} title=tokcheck%3A {len(rest)} more::{_escape(message)}"


def _all_annotations(report: RunResults) -> Iterator[tuple[str, str, str]]:
    """The level, the title and the command of each."""
    if report.incomplete:
        yield "error", "", f"::error title=tokcheck::The run is incomplete: {_escape(report.incomplete)}"
    seen = set()
    for model, result, finding in [*report.open_findings("fail"), *report.open_findings("warn")]:
        if (model, result.id, finding.summary) in seen:
            continue
        seen.add((model, result.id, finding.summary))
        properties = {**_place(model, finding), "title": f"{result.id}: {model}"}
        listed = ",".join(f"{key}={_escape(value, ':,')}" for key, value in properties.items())
        message = "\n".join(
            [finding.summary, *(f"{a}: {b}" for a, b in finding.evidence()), finding.cause, f"Fix: {finding.fix}"]
        )
        level = "error" if finding.level == "fail" or result.reason else "warning"
        yield level, properties["title"], f"::{level} {listed}::{_escape(message)}"


def _escape(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda match: f"%{ord(match[0]):02X}", text)


def _place(model: str, finding: Finding) -> dict[str, str]:
    """A Hub model has no file in the repository, unless the file is a snapshot or the user's code."""
    path = next((p for p in (Path(model) / finding.file, Path(finding.file)) if finding.file and p.is_file()), None)
    if path is None or not path.resolve().is_relative_to(Path.cwd().resolve()):
        return {}
    return {"file": path.resolve().relative_to(Path.cwd().resolve()).as_posix(), "line": str(finding.line or 1)}
