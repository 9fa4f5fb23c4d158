"""Read a call's arguments: an object as JSON or Python writes it, or a bare value by the tool's schema."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_SPACE = re.compile(r"\s*")
_BARE = re.compile(r"[^\s,:=(){}\[\]]+")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'", re.DOTALL)
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
_JSON = json.JSONDecoder(strict=False)
_TYPES = {bool: "boolean", int: "integer", float: "number", type(None): "null", list: "array", dict: "object"}


class Unreadable(ValueError):
    """The text is not in the form that was expected there."""


class ObjectReader:
    def __init__(self, raw_quote: str) -> None:
        """`raw_quote` stands around strings in which the template escapes nothing."""
        quote = re.escape(raw_quote)
        self._nests = len(raw_quote) > 1  # An ordinary quote inside a list is that of JSON or of Python.
        # Such a string may hold its own quote, but hardly before what follows a value.
        after = r"(?=\s*(?:[,:\]}]|\)))" if self._nests else r"(?=\s*(?:,\s*[\w-]+\s*=|\)\s*(?:[,\]<]|$)))"
        self._raw = re.compile(f"{quote}(.*?){quote}{after}", re.DOTALL) if raw_quote else None

    def read(self, text: str, at: int, depth: int = 0) -> tuple[Any, int]:
        """The value that starts there, and where it ends."""
        at = _skip(text, at)
        if self._raw and (depth == 1 or self._nests) and (raw := self._raw.match(text, at)):
            return raw[1], raw.end()
        if text[at : at + 1] in _CLOSERS:
            return self._container(text, at, depth + 1)
        try:
            if text.startswith('"', at):
                return _JSON.raw_decode(text, at)
            if quoted := _QUOTED.match(text, at):
                return ast.literal_eval(quoted[0].replace("\n", "\\n")), quoted.end()
        except (ValueError, SyntaxError):
            raise Unreadable from None
        if not (bare := _BARE.match(text, at)):
            raise Unreadable
        return _literal(bare[0]), bare.end()

    def _container(self, text: str, at: int, depth: int) -> tuple[Any, int]:
        closer, at = _CLOSERS[text[at]], _skip(text, at + 1)
        items: list[Any] = []
        while not text.startswith(closer, at):
            key = _BARE.match(text, at) if closer != "]" and text[at : at + 1] not in "\"'<" else None
            item, at = (key[0], key.end()) if key else self.read(text, at, depth)
            if closer != "]":
                if text[(at := _skip(text, at)) : at + 1] not in (":", "=") or not isinstance(item, str):
                    raise Unreadable
                value, at = self.read(text, at + 1, depth)
                item = item, value
            items.append(item)
            at = _skip(text, at)
            if not text.startswith((",", closer), at):
                raise Unreadable
            at = _skip(text, at + text.startswith(",", at))
        return (items if closer == "]" else dict(items)), at + 1


def typed(text: str, schema: Any) -> Any:
    """A value that is written without quotes. Only the schema tells 7 from "7"."""
    allowed, value = _types_of(schema), _literal(text.strip())
    kind = _TYPES.get(type(value))
    fits = kind in allowed or (kind == "integer" and "number" in allowed)
    return value if kind and (fits or "string" not in allowed) else text


def _literal(text: str) -> Any:
    """The text itself, if it is no value of JSON or of Python."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for read in (json.loads, ast.literal_eval):
        try:
            value = read(text)
            json.dumps(value, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return text if isinstance(value, tuple) else value
    return text


def _types_of(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    named = schema.get("type") or []
    listed = [*(schema.get("enum") or ()), *([schema["const"]] if "const" in schema else [])]
    inner = (_types_of(each) for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key) or ())
    own = {named} if isinstance(named, str) else set(named)
    return own.union(
        {_TYPES.get(type(value), "string") for value in listed}, *inner, ["null"] * bool(schema.get("nullable"))
    )


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
