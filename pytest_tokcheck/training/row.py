"""One row of a data set, as it is read."""

from typing import Any, NamedTuple

from pytest_tokcheck.training.forms import Trouble

MAX_ROW_LENGTH = 64 * 2**20  # characters in the file


class Row(NamedTuple):
    line: int | None
    value: Any
    problem: str | None = None  # why it cannot be read
    file: str = ""  # where there are several
    troubles: tuple[Trouble, ...] = ()  # that only its batch shows


class TooLong(Exception):
    """A row is beyond the limit. Finding its end could take as long as the file is large."""
