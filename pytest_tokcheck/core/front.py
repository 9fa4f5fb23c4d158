"""The services that the plugin, the command and the Python API each give in their own way."""

import time
from collections.abc import Mapping
from pathlib import Path

from pytest_tokcheck.core.storage import write_atomically


class Front:
    _due: float | None = None
    _bar_shown = False

    def progress(self, message: str) -> None:
        """Say what a slow step is doing."""

    def advance(self, label: str, fraction: float) -> None:
        """Show how far a long step has come: as a bar that moves on a terminal, and now and then in a log."""
        now = time.monotonic()
        if self._due is None:
            self._due = now + 1
        elif now >= self._due or (fraction >= 1 and self._bar_shown):
            bar = f"{label} [{'#' * round(fraction * 20):20}] {fraction:4.0%}"
            self._bar_shown = fraction < 1
            self._due = now + (0.2 if self.redraw(bar, last=fraction >= 1) else 10)

    def tick(self, message: str) -> None:
        """On a terminal, show a line that the next one replaces. An empty one clears it."""

    def redraw(self, bar: str, *, last: bool) -> bool:
        """Returns whether the bar took the place of the one before."""
        self.progress(bar)
        return False

    def audited_elsewhere(self) -> Mapping[str, str]:
        """What other machines have counted in the files of the data set."""
        return {}

    def record(self, path: Path, text: str) -> None:
        """Store a snapshot."""
        write_atomically(path, text)

    def confirm(self, path: Path, text: str) -> None:
        """Count a snapshot as matched."""
