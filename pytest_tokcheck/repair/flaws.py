"""What keeps a request from working on a renderer: the measure by which a repair mends it or does harm."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.values import SENTINEL, Value, functions_of, values_of
from pytest_tokcheck.core.errors import RenderError
from pytest_tokcheck.prompts.renderer import Renderer

_PRINTED_PART = re.compile(r"""["']type["']: ?["']text["']""")
_WHAT = {"system": "instructions", "developer": "instructions", "user": "a user's message", "tool": "a tool's result"}


@dataclass(frozen=True)
class Outcome:
    text: str | None  # None for an error
    flaws: frozenset[tuple[str, str]]  # each says what happens, and to which value
    error: str = ""

    @property
    def kinds(self) -> set[str]:
        return {kind for kind, _ in self.flaws}

    def __str__(self) -> str:
        return f"fails ({self.error[:90]})" if self.text is None else min(self.kinds, default="works")


def outcome_of(renderer: Renderer, chat: Chat) -> Outcome:
    """`chat` is as the renderer gets it, with a sentinel in each value."""
    try:
        text = renderer.render_as_is(chat)
    except RenderError as error:
        return Outcome(None, frozenset([("fails", "")]), error.message)
    garbled = ((f"garbles {what}", "") for what in _garbled(renderer, chat, text))
    return Outcome(text, frozenset((*_misplaced(chat, text), *_unwritten_call(renderer, chat, text), *garbled)))


def _needed(chat: Chat, value: Value) -> str | None:
    """Many formats have no place for reasoning, for text beside a call, or for the tools."""
    if value.kind == "text":
        message = chat.messages[value.message]
        return None if message.get("tool_calls") else _WHAT.get(message["role"], "a reply")
    return "a tool call" if value.kind == "argument" else None


def _misplaced(chat: Chat, text: str) -> Iterator[tuple[str, str]]:
    marks, last = [mark.lower() for mark in SENTINEL.findall(text)], -1
    for value in values_of(chat):
        if not (what := _needed(chat, value)):
            continue
        if value.mark not in marks:
            yield f"drops {what}", value.mark
        elif value.kind == "text" and marks.count(value.mark) > 1:
            yield f"repeats {what}", value.mark
        elif value.kind == "text" and what != _WHAT["system"]:  # Instructions may stand anywhere.
            if marks.index(value.mark) < last:
                yield f"moves {what}", value.mark
            last = marks.index(value.mark)


def _unwritten_call(renderer: Renderer, chat: Chat, text: str) -> Iterator[tuple[str, str]]:
    """A call without a text among its arguments shows only by the prompt's change when it is taken out."""
    for at, message in enumerate(chat.messages):
        calls = message.get("tool_calls") or []
        if calls[1:] and not any(each.kind == "argument" and each.message == at for each in values_of(chat)):
            fewer = [*chat.messages[:at], {**message, "tool_calls": calls[:-1]}, *chat.messages[at + 1 :]]
            if renderer.attempt_as_is(replace(chat, messages=fewer)) == text:
                yield "drops a tool call", str(at)


def _garbled(renderer: Renderer, chat: Chat, text: str) -> Iterator[str]:
    has_parts = any(isinstance(message.get("content"), list) for message in chat.messages)
    if has_parts and _PRINTED_PART.search(text) and not _PRINTED_PART.search(renderer.source.text):
        yield "content in parts"
    for function in (each for message in chat.messages for each in functions_of(message.get("tool_calls"))):
        arguments = function.get("arguments")
        is_encoded_again = isinstance(arguments, str) and '"' in arguments and _escaped(arguments) in text
        if is_encoded_again or (isinstance(arguments, dict) and arguments and str(arguments) in text):
            yield "a call's arguments"
    if "none" in text.lower() and (filled := _without_nulls(chat)) != chat:
        of_filled = renderer.attempt_as_is(filled) or text
        if text.lower().count("none") > of_filled.lower().count("none"):
            yield "a null"


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without_nulls(chat: Chat) -> Chat:
    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            nulls = {key: "" for key in ("content", "description") if value.get(key, "") is None}
            return {key: filled(each) for key, each in value.items()} | nulls
        return type(value)(map(filled, value)) if isinstance(value, list | tuple) else value

    return replace(chat, messages=filled(chat.messages), tools=filled(chat.tools))
