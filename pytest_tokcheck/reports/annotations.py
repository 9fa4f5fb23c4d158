"""GitHub's workflow commands, which put each finding on the file at fault."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.reports.report import Report


def annotations(report: Report) -> Iterator[str]:
    if report.incomplete:
        yield f"::error title=tokcheck::The run is incomplete: {_escape(report.incomplete)}"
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
        yield f"::{'error' if finding.level == 'fail' or result.reason else 'warning'} {listed}::{_escape(message)}"


def _escape(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda match: f"%{ord(match[0]):02X}", text)


def _place(model: str, finding: Finding) -> dict[str, str]:
    """A Hub model has no file in the repository, unless the file is a snapshot or the user's code."""
    path = next((p for p in (Path(model) / finding.file, Path(finding.file)) if finding.file and p.is_file()), None)
    if path is None or not path.resolve().is_relative_to(Path.cwd().resolve()):
        return {}
    return {"file": path.resolve().relative_to(Path.cwd().resolve()).as_posix(), "line": str(finding.line or 1)}
