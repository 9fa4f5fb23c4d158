"""What can become of one value on its way into the prompt."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.conversations.values import Value
from pytest_tokcheck.core.display import contrast, quote
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Case, Fault, Kind, Kinds
from pytest_tokcheck.prompts.tags import squeezed

_GOES_ON = re.compile(r'\s*(?:,?\s*"\w+"\s*:|\})')
_WHOLE_PART = re.compile(r"""['"]text\\*['"]: \\*['"]""")
_JSON_START = re.compile(
    r'(?:\[\s*)?\{\s*(?:"[\w-]+"\s*:\s*(?:"[^"\n]*"\s*,\s*|\{\s*|\[\s*\{\s*|\d+\s*,\s*))*(?:"\w+"\s*:\s*)?"\Z'
)
# By the end of the key: the verb, and the worst level. Some templates tidy line ends as their training data was tidied.
_CHANGES: dict[str, tuple[str, Level]] = {
    "html-escapes": ("HTML-escapes", "fail"),
    "non-ascii-escaped": ("escapes non-ASCII characters in", "warn"),
    "double-encodes": ("double-encodes", "fail"),
    "case": ("changes the case of", "fail"),
    "newlines": ("tidies the newlines in", "warn"),
    "whitespace": ("changes the whitespace in", "fail"),
    "escapes": ("escapes", "fail"),
    "cuts": ("cuts", "fail"),
    "changes": ("changes", "fail"),
}


def dropping(kinds: Kinds, name: str, what: str, level: Level = "fail", **more: str) -> Kind:
    cause = "it is left out without an error, so the model never sees it."
    fix = "write that text into the prompt"
    return kinds.declare(level, f"{name}-dropped", f"{{renderer}} drops {what}.", cause, fix, effect="drops", **more)


def dropped(kind: Kind, case: Case, value: Value, **more: Any) -> Fault:
    """It points at where the text belongs: before the next message, or behind the tools that are written."""
    place = case.window(value.message)[1]
    if value.message < 0:
        place = max((span.end for span in case.spans.values() if span.part == "tools"), default=place)
    return kind(at=place, expected=quote(value.text[:60]), **more)


def repeating(kinds: Kinds, name: str, what: str, level: Level = "fail") -> Kind:
    summary, cause = f"{{renderer}} repeats {what}.", "it is written {times} times."
    return kinds.declare(level, f"{name}-repeated", summary, cause, "write it once", effect="garbles")


def repeated(kind: Kind, case: Case, value: Value, **fields: Any) -> Iterator[Fault]:
    if len(places := case.places.get(value.mark, [])) > 1:
        yield kind(times=len(places), at=places[1], expected=f"{quote(value.text[:60])} once", **fields)


def changing(kinds: Kinds, name: str, what: str, level: Level = "fail") -> Kind:
    summary, cause = f"{{renderer}} {{verb}} {what}.", "the model does not read what was sent."
    return kinds.declare(level, f"{name}-{{how}}", summary, cause, effect="garbles")


def changed(kind: Kind, case: Case, value: Value, level: Level = "fail") -> Iterator[Fault]:
    if value.mark in case.spans or len(places := case.places.get(value.mark, [])) != 1:
        return
    if _WHOLE_PART.search(case.text, max(0, places[0] - 24), places[0]):
        return  # It is escaped since its list of parts is written as a value, which other laws report.
    written = case.text[places[0] : places[0] + 6 * len(value.text) + 40]
    how = _how(value.text, written)
    verb, worst = _CHANGES[how]
    expected, actual = contrast(value.text, written[: len(value.text) + 20])
    fix = "write it with no filter but trim, or one tojson"
    if how == "non-ascii-escaped":
        fix = "remove ensure_ascii from tojson"
    level = worst if level == "fail" else level
    yield kind(how=how, verb=verb, level=level, fix=fix, at=places[0], expected=expected, actual=actual, place=how)


def _how(sent: str, written: str) -> str:
    once = json.dumps(sent, ensure_ascii=False)[1:-1]
    signs = {
        "html-escapes": html.unescape(written).startswith((sent, once)) and not written.startswith(once),
        "non-ascii-escaped": written.startswith(json.dumps(sent)[1:-1]) and not sent.isascii(),
        "double-encodes": written.startswith(json.dumps(once, ensure_ascii=False)[1:-1]),
        "case": written.lower().startswith(sent.lower()),
        "newlines": re.sub("[\r\n]+", "\n", written).startswith(re.sub("[\r\n]+", "\n", sent)),
        "whitespace": squeezed(written).startswith(squeezed(sent)),
        "escapes": written.startswith((once, repr(sent)[1:-1])),
        "cuts": sent[-5:] not in written or len(sent) > 1000,
    }
    return next((how for how, shows in signs.items() if shows), "changes")


def spoiling_json(kinds: Kinds, name: str, what: str, level: Level) -> Kind:
    cause, fix = "it starts as JSON and does not parse ({error}).", "write each value with tojson, and separate them"
    return kinds.declare(level, f"{name}-invalid-json", f"The JSON of {what} is invalid.", cause, fix, effect="garbles")


def invalid_json(kind: Kind, case: Case, value: Value, places: list[int]) -> Iterator[Fault]:
    """Where a name stands in what starts as JSON, that parses."""
    text = case.text
    for place in places:
        start = text[place - 1] == '"' and _JSON_START.search(text, max(0, place - 160), place)
        try:
            end = json.JSONDecoder(strict=value.message >= 0).raw_decode(text, start.start())[1] if start else 0
            if start and _GOES_ON.match(text, end) and not text[: start.start()].rstrip().endswith((":", "{")):
                raise json.JSONDecodeError("it is closed too early, or twice", text, end)
        except json.JSONDecodeError as error:
            if text[error.pos : error.pos + 1] != "'":  # A Python value, which has its own law.
                yield kind(error=error.msg, at=error.pos, expected="valid JSON")
            return
