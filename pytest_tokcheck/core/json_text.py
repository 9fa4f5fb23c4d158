"""Find or set one value in JSON text, and leave every other byte as it is."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

_DECODER = json.JSONDecoder()
_SEPARATOR = re.compile(r"[\s,:]*")


def _skip(text: str, at: int) -> int:
    match = _SEPARATOR.match(text, at)
    assert match
    return match.end()


def _members(text: str, start: int) -> Iterator[tuple[str | int, int, int, int]]:
    """The key or index of each member of the container at `start`, where it starts, and the span of its value."""
    at, index = _skip(text, start + 1), 0
    while text[at] not in "}]":
        key, value_start = index, at
        if text[start] == "{":
            key, after = _DECODER.raw_decode(text, at)
            value_start = _skip(text, after)
        end = _DECODER.raw_decode(text, value_start)[1]
        yield key, at, value_start, end
        at, index = _skip(text, end), index + 1


def line_of(text: str, path: Sequence[str | int]) -> int | None:
    """The line on which a key stands; None if the text lacks it."""
    at = start = _skip(text, 0)
    for key in path:
        found = (
            next((member for member in _members(text, start) if member[0] == key), None)
            if text[start] in "{["
            else None
        )
        if found is None:
            return None
        _, at, start, _ = found
    return text.count("\n", 0, at) + 1


def set_value(text: str, path: Sequence[str | int], value: Any) -> str:
    """Every container on the path must exist. The last key is added if it is missing."""
    start = _skip(text, 0)
    for key in path[:-1]:
        start = [member for member in _members(text, start) if member[0] == key][-1][2]
    members = list(_members(text, start))
    if found := [member for member in members if member[0] == path[-1]]:
        _, at, value_start, end = found[-1]  # Of two equal keys, the last counts.
        return text[:value_start] + _written(value, text, at, text[value_start:end]) + text[end:]
    name = json.dumps(path[-1], ensure_ascii=False)
    if not members:
        return f"{text[: start + 1]}{name}: {_written(value, text, start, '')}{text[start + 1 :]}"
    _, at, value_start, end = members[-1]
    lead = text[len(text[:at].rstrip()) : at] or " " * (text[value_start - 1] == " ")
    colon = text[_DECODER.raw_decode(text, at)[1] : value_start]
    return f"{text[:end]},{lead}{name}{colon}{_written(value, text, at, '')}{text[end:]}"


def _written(value: Any, text: str, at: int, old: str) -> str:
    """A value that stood on several lines is written on several, with the file's indentation and line ends."""
    unit = re.match(r"\s*[{\[](\r?\n)([ \t]+)", text)
    if "\n" not in old or not unit:
        return json.dumps(value, ensure_ascii=False)
    indent = text[text.rfind("\n", 0, at) + 1 : at]
    return json.dumps(value, ensure_ascii=False, indent=unit[2]).replace("\n", unit[1] + indent * indent.isspace())
