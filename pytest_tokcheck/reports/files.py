"""Write a report in the format of its file's ending."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import write_atomically
from pytest_tokcheck.files.folder import CONFIGS, SMALL_FILES
from pytest_tokcheck.reports.comparison import Comparison
from pytest_tokcheck.reports.comparison_markdown import comparison_to_markdown
from pytest_tokcheck.reports.html import comparison_to_html, to_html
from pytest_tokcheck.reports.markdown import to_markdown
from pytest_tokcheck.reports.results import RunResults


def to_json(report: RunResults | Comparison) -> str:
    return json.dumps(report.to_dict(), indent=1) + "\n"


def write_report(report: RunResults | Comparison, path: Path) -> None:

    forms: dict[str, Callable[[Any], str]] = {".json": to_json, ".md": to_markdown, ".html": to_html}
    if isinstance(report, Comparison):
        forms |= {".md": comparison_to_markdown, ".html": comparison_to_html}
    if (render := forms.get(path.suffix.lower())) is None:
        raise UsageError(f"the report {path} must end in .json, .md or .html.")
    if any(map(path.match, SMALL_FILES if path.exists() else CONFIGS)):
        raise UsageError(f"the report would overwrite {path}, or pass for a model's file. Give it another name.")
    try:
        write_atomically(path, render(report))
    except OSError as error:
        raise UsageError(f"the report {path} cannot be written: {error.strerror}") from None
