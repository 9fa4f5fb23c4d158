"""The one place that turns a model's text into something safe and legible to print."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

# Listed by hand: unicodedata changes with the Python version, and snapshots must not.
_INVISIBLE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\xa0\xad\u034f\u061c\u115f\u1160\u1680\u180b-\u180f\u2000-\u200f\u2028-\u202f"
    "\u205f-\u206f\u3000\u3164\ud800-\uf8ff\ufdd0-\ufdef\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\ufffe\uffff"
    "\U000e0000-\U0010ffff]"
)
_WORKFLOW_COMMAND = re.compile(r"(\n[ \t]*):(?=:)")
_RAW_BYTE = re.compile(r"\\udc([89a-f][0-9a-f])|(\\\\)")


def printable(text: str) -> str:
    """Escape what a terminal or a CI runner would hide or obey. Line breaks stay."""
    if "::" in text:
        text = _WORKFLOW_COMMAND.sub(r"\1\\u003a", text)
    return _INVISIBLE.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", "\\u007f"), text)


def quote(value: Any) -> str:
    """One line of JSON, which `json.loads` reads back."""
    return printable(json.dumps(value, ensure_ascii=False))


def piece(text: str) -> str:
    """Quote with spaces as dots. A byte that is no character comes as a surrogate escape, and shows in hex."""
    shown = quote(text).replace("·", "\\u00b7").replace(" ", "·")
    return _RAW_BYTE.sub(lambda match: match[2] or f"\\x{match[1]}", shown)


def excerpt(text: str, at: int = 0, width: int = 100) -> str:
    """Quote the part of a text around a position."""
    start = max(0, min(at - width // 2, len(text) - width))
    return ("... " if start else "") + quote(text[start : start + width]) + (" ..." if text[start + width :] else "")


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading items two sequences share."""
    start, most = 0, min(len(first), len(second))
    while start + 256 <= most and first[start : start + 256] == second[start : start + 256]:
        start += 256  # Item by item, a long system prompt would take most of a run.
    return next((index for index in range(start, most) if first[index] != second[index]), most)


def common_end_length(first: Sequence[object], second: Sequence[object]) -> int:
    return common_length(first[::-1], second[::-1])


def contrast(first: str, second: str) -> tuple[str, str]:
    """Quote two texts around their first difference."""
    at = common_length(first, second)
    start = max(0, at - 40) if max(len(first), len(second)) > 100 else 0
    lead = "... " if start else ""
    return lead + excerpt(first[start:]), lead + excerpt(second[start:])


def listing(items: Iterable[object], most: int = 6) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Group numbers into (first, last) runs."""
    found: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if found and found[-1][1] == number - 1:
            found[-1] = (found[-1][0], number)
        else:
            found.append((number, number))
    return found


def ranges(numbers: Iterable[int], form: str = "{}", most: int = 8) -> str:
    spans = (form.format(a) if a == b else f"{form.format(a)}-{form.format(b)}" for a, b in runs(numbers))
    return listing(spans, most)


def count(number: int, noun: str, verb: str = "", plural_verb: str = "") -> str:
    return (f"1 {noun} {verb}" if number == 1 else f"{number:,} {noun}s {plural_verb}").rstrip()


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""
