"""What can become of one value on its way into the prompt."""

import html
import json
import re
from collections.abc import Iterator

from pytest_tokcheck.conversations.leaves import Leaf
from pytest_tokcheck.core.display import contrast, quote
from pytest_tokcheck.core.results import LEVELS, Level
from pytest_tokcheck.template.survey import Breach, Trial

# What Python or an HTML filter writes where text or JSON belongs.
_STRAY = re.compile(
    r"\{'|\['|None|<(?:built-in|generator|function \w+ at|Namespace|bound)|Undefined|dict_\w+\("
    r"|&(?:lt|gt|quot|amp|#3[49]);"
)
_KEYS = {
    "escapes non-ASCII characters in": "non-ascii-escaped",
    "changes the case of": "case",
    "tidies the newlines in": "newlines",
    "changes the whitespace in": "whitespace",
}
_GOES_ON = re.compile(r'\s*(?:,?\s*"\w+"\s*:|\})')
_WHOLE_PART = re.compile(r"""['"]text\\*['"]: \\*['"]""")
_JSON_START = re.compile(
    r'(?:\[\s*)?\{\s*(?:"[\w-]+"\s*:\s*(?:"[^"\n]*"\s*,\s*|\{\s*|\[\s*\{\s*|\d+\s*,\s*))*(?:"\w+"\s*:\s*)?"\Z'
)


def is_lost(trial: Trial, leaf: Leaf) -> bool:
    return leaf.mark not in trial.places


def dropped(trial: Trial, leaf: Leaf, name: str, what: str, most: Level = "fail", needs: str = "") -> Breach:
    """`name` is for the key, and `what` for a sentence."""
    return Breach(
        f"{name}-dropped",
        f"The template drops {what}",
        "it is left out without an error, so the model never sees it.",
        "write that text into the prompt, or refuse the chat with raise_exception",
        "drops",
        most,
        needs,
        trial.window(leaf.message).start if leaf.message >= 0 else 0,
        quote(leaf.text[:60]),
    )


def repeated(trial: Trial, leaf: Leaf, name: str, what: str, most: Level = "fail") -> Iterator[Breach]:
    if len(places := trial.places.get(leaf.mark, [])) > 1:
        harm = f"it is written {len(places)} times."
        yield Breach(
            f"{name}-repeated",
            f"The template repeats {what}",
            harm,
            "write it once",
            "garbles",
            most,
            "",
            places[1],
            f"{quote(leaf.text[:60])} once",
        )


def changed(trial: Trial, leaf: Leaf, name: str, what: str, most: Level = "fail") -> Iterator[Breach]:
    if leaf.mark in trial.spans or len(places := trial.places.get(leaf.mark, [])) != 1:
        return
    if _WHOLE_PART.search(trial.text, max(0, places[0] - 24), places[0]):
        return  # It is escaped since its list of parts is written as a value, which other laws report.
    written = trial.text[places[0] : places[0] + 6 * len(leaf.text) + 40]
    how, worst = _how(leaf.text, written)
    expected, actual = contrast(leaf.text, written[: len(leaf.text) + 20])
    yield Breach(
        f"{name}-{_KEYS.get(how, how)}",
        f"The template {how} {what}",
        "the model does not read what was sent.",
        "remove ensure_ascii from tojson" if "non-ASCII" in how else "write it with no filter but trim, or one tojson",
        "garbles",
        max(most, worst, key=LEVELS.index),
        at=places[0],
        expected=expected,
        actual=actual,
        detail=how,
    )


def _how(sent: str, written: str) -> tuple[str, Level]:
    def squeezed(text: str) -> str:
        return "".join(text.split())

    once = json.dumps(sent, ensure_ascii=False)[1:-1]
    ways: tuple[tuple[bool, str, Level], ...] = (
        (html.unescape(written).startswith((sent, once)) and not written.startswith(once), "HTML-escapes", "fail"),
        (written.startswith(json.dumps(sent)[1:-1]) and not sent.isascii(), "escapes non-ASCII characters in", "warn"),
        (written.startswith(json.dumps(once, ensure_ascii=False)[1:-1]), "double-encodes", "fail"),
        (written.lower().startswith(sent.lower()), "changes the case of", "fail"),
        # Some templates tidy line ends on purpose, as the training data was tidied.
        (re.sub("[\r\n]+", "\n", written).startswith(re.sub("[\r\n]+", "\n", sent)), "tidies the newlines in", "warn"),
        (squeezed(written).startswith(squeezed(sent)), "changes the whitespace in", "fail"),
        (written.startswith((once, repr(sent)[1:-1])), "escapes", "fail"),
        (sent[-5:] not in written or len(sent) > 1000, "cuts", "fail"),
    )
    return next(((how, level) for fits, how, level in ways if fits), ("changes", "fail"))


def holds_no_python_value(trial: Trial) -> Iterator[Breach]:
    """No None, repr of a list or a dict, or HTML entity shows, unless the template spells it out."""
    if not trial.is_faithful or not _STRAY.search(frame := trial.frame):
        return
    for own in trial.format.own_texts(_STRAY):
        frame = frame.replace(own, "\0" * len(own))
    in_calls = any(message.get("tool_calls") for message in trial.chat.messages)
    for found in _STRAY.finditer(frame):
        is_literal = found[0] in ("{'", "['", "None")
        if (
            in_calls
            and is_literal
            and (trial.format.has_python_calls or (found[0] == "None" and trial.has("null-argument")))
        ):
            continue
        kind, what = (
            ("html", "escaped HTML")
            if found[0][0] == "&"
            else ("none", "None")
            if found[0] == "None"
            else ("python-value", "a Python value")
        )
        is_schema = kind != "none" and trial.has("tools") and not in_calls
        yield Breach(
            kind,
            f"The prompt holds {what}",
            "a value is written as it is, where its text or its JSON was meant.",
            {
                "html": "remove the escape or safe filter",
                "none": "test the value before you write it, as in (message.content or '')",
            }.get(kind, "write the text itself, or use tojson"),
            "garbles",
            # Models learn to read their tools in any form, and vendors ship these.
            "warn" if is_schema or (kind == "html" and in_calls) or (kind == "none" and trial.has("tools")) else "fail",
            at=found.start(),
        )
        return


def invalid_json(trial: Trial, leaf: Leaf, places: list[int], name: str, what: str, most: Level) -> Iterator[Breach]:
    """Where a name stands in what starts as JSON, that parses."""
    text = trial.text
    for place in places:
        start = text[place - 1] == '"' and _JSON_START.search(text, max(0, place - 160), place)
        try:
            end = json.JSONDecoder(strict=leaf.message >= 0).raw_decode(text, start.start())[1] if start else 0
            if start and _GOES_ON.match(text, end) and not text[: start.start()].rstrip().endswith((":", "{")):
                raise json.JSONDecodeError("it is closed too early, or twice", text, end)
        except json.JSONDecodeError as error:
            if text[error.pos : error.pos + 1] != "'":  # A Python value, which has its own law.
                harm, fix = (
                    f"it starts as JSON and does not parse ({error.msg}).",
                    "write each value with tojson, and separate them",
                )
                yield Breach(
                    f"{name}-invalid-json",
                    f"The JSON of {what} is invalid",
                    harm,
                    fix,
                    "garbles",
                    most,
                    at=error.pos,
                    expected="valid JSON",
                )
            return
