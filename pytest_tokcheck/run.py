"""What one running check is given besides its model."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pytest_tokcheck.options import Options
from pytest_tokcheck.storage import write_atomically

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_T = TypeVar("_T")


class Front:
    """The services that the plugin and the command each give in their own way."""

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

    def redraw(self, bar: str, *, last: bool) -> bool:
        """Returns whether the bar took the place of the one before."""
        self.progress(bar)
        return False

    def record(self, path: Path, text: str) -> None:
        """Store a snapshot."""
        write_atomically(path, text)

    def confirm(self, path: Path, text: str) -> None:
        """Count a snapshot as matched."""


@dataclass
class Run:
    options: Options
    front: Front
    cases: int = 0

    def each(self, inputs: Iterable[_T]) -> Iterator[_T]:
        """Iterate, and count each input as a case."""
        for item in inputs:
            self.cases += 1
            yield item

    def search_texts(self, goes_wrong: Callable[[str], object]) -> str | None:
        from pytest_tokcheck.inputs.search import TEXTS

        return self.search(TEXTS, goes_wrong)

    def search_chats(self, goes_wrong: Callable[[list[dict[str, str]]], object]) -> list[dict[str, str]] | None:
        from pytest_tokcheck.inputs.search import CHATS

        return self.search(CHATS, goes_wrong)

    def search(self, strategy: "SearchStrategy[_T]", goes_wrong: Callable[[_T], object]) -> _T | None:
        """The smallest random input that goes wrong, if there is one."""
        from pytest_tokcheck.inputs.search import smallest

        def counted(value: _T) -> bool:
            self.cases += 1
            return bool(goes_wrong(value))

        return smallest(strategy, counted, examples=self.options.by_profile(15, 100, 1000), seed=self.options.seed)
