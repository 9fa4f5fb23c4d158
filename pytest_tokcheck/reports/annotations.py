"""GitHub's workflow commands, which put each finding on the file at fault."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_tokcheck.reports import Report
from pytest_tokcheck.results import Finding


def annotations(report: Report) -> Iterator[str]:
    seen = set()
    for model, result, finding in [*report.findings("fail"), *report.findings("warn")]:
        if (model, result.id, finding.summary) in seen:
            continue
        seen.add((model, result.id, finding.summary))
        properties = {**_place(model, finding), "title": f"{result.id}: {model}"}
        listed = ",".join(f"{key}={_escape(value, ':,')}" for key, value in properties.items())
        message = "\n".join(
            [finding.summary, *(f"{a}: {b}" for a, b in finding.evidence()), finding.cause, f"Fix: {finding.fix}"]
        )
        yield f"::{'error' if result.failed else 'warning'} {listed}::{_escape(message)}"


def _escape(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda match: f"%{ord(match[0]):02X}", text)


def _place(model: str, finding: Finding) -> dict[str, str]:
    """A Hub model has no file in the repository, unless the file is a snapshot or the user's code."""
    path = next((p for p in (Path(model) / finding.file, Path(finding.file)) if finding.file and p.is_file()), None)
    if path is None or not path.resolve().is_relative_to(Path.cwd().resolve()):
        return {}
    sought = (
        f'"{finding.edits[0].path[0]}"' if finding.edits else f"## {finding.input}" if path.suffix == ".snap" else None
    )
    stated = re.fullmatch(r"line (\d+)", finding.labels[1]) if path.suffix == ".jinja" else None
    with path.open(encoding="utf-8", errors="replace") as lines:
        line = next((number for number, text in enumerate(lines, start=1) if sought in text), 1) if sought else 1
    return {
        "file": path.resolve().relative_to(Path.cwd().resolve()).as_posix(),
        "line": stated[1] if stated else str(line),
    }
