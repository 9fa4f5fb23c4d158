"""The form of tool calls, as the texts that a template writes between names, keys and values."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_tokcheck.conversations.values import functions_of
from pytest_tokcheck.replies.message import Call
from pytest_tokcheck.replies.values import ObjectReader, Unreadable, typed
from pytest_tokcheck.replies.writer import Tools

ID = "\0"  # In a gap, where the template writes the call's id.
_NAME = re.compile(r"\s*([\w.-]+)")
_ATOM = re.compile(r"\d+|[^\W\d]+|\S")


def pattern_of(gaps: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the gaps, with any whitespace inside it, any id, and any number of a call."""

    def atom(text: str) -> str:
        return r"([\w.:-]+)" if text == ID else r"\d+" if text.isdigit() else re.escape(text)

    forms = (r"\s*".join(map(atom, _ATOM.findall(gap))) for gap in sorted(gaps, key=len, reverse=True))
    return re.compile("|".join(f"(?:{form})" for form in forms) or "(?!)")


@dataclass
class CallForm:
    """Arguments are one object, or else a list of keys and bare values, as in XML."""

    openers: set[str] = field(default_factory=set)  # before the first name
    # By what stands before and after them: name, object, key, value, and the end of the calls.
    gaps: dict[tuple[str, str], set[str]] = field(default_factory=dict)
    raw_quote: str = ""
    json_keys: tuple[str, str] | None = None  # of the name and of the arguments, where a call is one JSON object

    def add(self, before: str, after: str, gap: str) -> None:
        self.gaps.setdefault((before, after), set()).add(gap)

    def read(self, text: str, tools: Tools) -> tuple[list[Call], str]:
        """The calls with which the text begins, and the rest. Raises Unreadable."""
        text = _in_key_order(text, self.json_keys) if self.json_keys else text
        reading = _Reading(self, text, tools)
        try:
            return reading.calls()
        except (Unreadable, RecursionError):
            if not (at := reading.last_whole):
                raise Unreadable from None
        return self.read(text[:at], tools)[0], text[at:]


def _in_key_order(text: str, keys: tuple[str, str]) -> str:
    """With each call's name first, and then its arguments."""
    done, at = [], 0
    while (start := text.find("{", at)) >= 0:
        try:
            call, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        except (ValueError, RecursionError):
            break
        is_reordered = call.keys() >= set(keys) and tuple(call)[:2] != keys
        if call.keys() - {"id"} == {keys[0]}:
            is_reordered, call = True, call | {keys[1]: {}}
        done += [text[at:start], json.dumps(dict.fromkeys(keys) | call) if is_reordered else text[start:end]]
        at = end
    return "".join(done) + text[at:]


class _Reading:
    def __init__(self, form: CallForm, text: str, tools: Tools) -> None:
        self._form, self._text, self._at = form, text, 0
        self._ids: list[str] = []
        self.last_whole = 0  # where the last call ends that another follows
        self._parameters = {each.get("name"): each.get("parameters") or {} for each in functions_of(tools or ())}

    def calls(self) -> tuple[list[Call], str]:
        made: list[tuple[str, Any]] = []
        following = "name" if self._take(self._form.openers) else None
        while following == "name":
            name = self._word()
            following = self._next("name")
            arguments: Any = {}
            if following == "object":
                arguments, self._at = ObjectReader(self._form.raw_quote).read(self._text, self._at)
                following = self._next("object") or (None if self._text[self._at :].strip() else "end")
            while following == "key":
                key = self._key()
                value, following = self._value()
                arguments[key] = typed(value, self._schema(name, key))
            made.append((name, arguments))
        if following != "end" or not all(isinstance(arguments, dict) for _, arguments in made):
            raise Unreadable
        ids: list[Any] = self._ids if len(self._ids) == len(made) else [None] * len(made)
        return [Call(*call, each) for call, each in zip(made, ids, strict=True)], self._text[self._at :]

    def _schema(self, name: str, key: str) -> Any:
        parameters = self._parameters.get(name, {})
        schema = (parameters.get("properties") or {}).get(key)
        if isinstance(schema, dict) and str(schema.get("$ref")).count("/") == 2:
            _, section, target = schema["$ref"].split("/")
            return (parameters.get(section) or {}).get(target)
        return schema

    def _take(self, gaps: Iterable[str]) -> bool:
        start = len(self._text) - len(self._text[self._at :].lstrip())
        if found := pattern_of(gaps).match(self._text, start):
            self._at = found.end()
            self._ids += filter(None, found.groups())
        return bool(found)

    def _word(self) -> str:
        if not (found := _NAME.match(self._text, self._at)):
            raise Unreadable
        self._at = found.end()
        return found[1]

    def _choices(self, before: str) -> Iterator[tuple[str, set[str]]]:
        """The end comes last: the gap before another call mostly begins as that does."""
        kinds = [after for after in ("key", "object", "name", "end") if (before, after) in self._form.gaps]
        return ((after, self._form.gaps[before, after]) for after in kinds)

    def _next(self, before: str) -> str | None:
        at, ids = self._at, list(self._ids)
        for after, gaps in self._choices(before):
            if self._take(gaps) and (after != "name" or _NAME.match(self._text, self._at)):
                if after == "name":
                    start = len(self._text) - len(self._text[at:].lstrip())
                    end = pattern_of(self._form.gaps.get((before, "end"), ())).match(self._text, start)
                    self.last_whole = end.end() if end and end.end() < len(self._text) else self.last_whole
                return after
            self._at, self._ids = at, list(ids)
        return None

    def _key(self) -> str:
        gaps = self._form.gaps["key", "value"]
        if not (found := pattern_of(gaps).search(self._text, self._at + 1)):
            raise Unreadable
        key, self._at = self._text[self._at : found.start()].strip(), found.end()
        padding = min(gaps)[len(min(gaps).rstrip()) :]
        self._at += len(padding) * self._text.startswith(padding, self._at)
        return key

    def _value(self) -> tuple[str, str | None]:
        gaps = [gap for _, each in self._choices("value") for gap in each]
        if not (found := pattern_of(gaps).search(self._text, self._at)):
            raise Unreadable
        value, self._at = self._text[self._at : found.start()], found.start()
        return value.removesuffix(min(gaps)[: -len(min(gaps).lstrip()) or None]), self._next("value")
