"""The results of one run, with the ways to show and store them. Those load the checks, so they are imported late."""

import html
import os
from pathlib import Path

from pytest_tokcheck.reports.results import RunResults


class Report(RunResults):
    """What `check` returns. It prints as the terminal's text, and shows as HTML in a notebook."""

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write a .json, .md or .html file."""
        from pytest_tokcheck.reports.files import write_report

        write_report(self, Path(path))

    def raise_if_failed(self) -> None:
        """Raise AssertionError, with the failures as its message."""
        from pytest_tokcheck.reports.text import failures

        if self.failed:
            raise AssertionError(f"tokcheck failed.\n\n{failures(self)}")

    def __str__(self) -> str:
        from pytest_tokcheck.reports.text import failures, summary

        return "\n\n".join(filter(None, (failures(self), summary(self))))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from pytest_tokcheck.reports.html import to_html

        # In a frame, the page's styles leave the notebook's alone.
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 40em; border: 0" title="tokcheck report"'
        return f'<iframe {frame} srcdoc="{html.escape(to_html(self))}"></iframe>'
