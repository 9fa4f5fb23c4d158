"""The values that a request holds, each known by its sentinel, so that a law can find it in the prompt."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any, Literal, NamedTuple

from pytest_tokcheck.conversations.chat import Chat, Message

SENTINEL = re.compile(r"[Zz][Qq]\d+[Xx]|7319\d{3}")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK_TAG = re.compile(r"</?(?:\w+:)?think>|\[/?THINK\]")
_WORD = re.compile(r'(?:^|(?<=[\s">]))[^\W_](?![\w ]*":)')

# Names are those of a call, a key, a tool and a parameter. They may stand in a prompt several times.
Kind = Literal["text", "reasoning", "call", "key", "argument", "tool", "description", "parameter", "schema"]
NAMES = frozenset(("call", "key", "tool", "parameter"))


class Value(NamedTuple):
    kind: Kind
    mark: str  # its sentinel, in lower case
    text: str  # from the sentinel on
    message: int  # -1 for a tool's
    item: int = 0  # the number of its call, or of its tool
    value: Any = ...  # of a key


def values_of(chat: Chat, think_tag: re.Pattern[str] = THINK_TAG) -> list[Value]:
    """In the order of the request, with the tools last."""
    found: list[Value] = []
    for number, message in enumerate(chat.messages):
        content = message.get("content")
        if len(message) > 2 or "content" not in message:
            _add(found, "reasoning", reasoning_of(message), number)
        for text in texts_in(content):
            *thoughts, said = think_tag.split(text) if message["role"] == "assistant" else (text,)
            for thought in thoughts:
                _add(found, "reasoning", thought, number)
            _add(found, "text", said, number)
        for item, function in enumerate(functions_of(message.get("tool_calls"))):
            _add(found, "call", function.get("name"), number, item)
            _add_arguments(found, parsed_arguments(function.get("arguments")), number, item)
    for item, function in enumerate(functions_of(chat.tools)):
        _add(found, "tool", function.get("name"), -1, item)
        _add(found, "description", function.get("description"), -1, item)
        _add_schema(found, function.get("parameters"), item)
    return found


def functions_of(entries: Any) -> list[Mapping[str, Any]]:
    """Of tools or calls, with their wrapper or without."""
    if not isinstance(entries, list | tuple):
        return []
    return [
        inner
        for entry in entries
        if isinstance(entry, dict) and isinstance(inner := entry.get("function", entry), dict)
    ]


def parsed_arguments(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments)
    return arguments


def reasoning_of(message: Mapping[str, Any]) -> str:
    return next(filter(None, map(message.get, REASONING_FIELDS)), "")


def texts_in(content: Any) -> list[str]:
    if isinstance(content, list):
        return [part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)]
    return [content] if isinstance(content, str) else []


def _add(found: list[Value], kind: Kind, value: Any, message: int, item: int = 0, held: Any = ...) -> None:
    text = value if type(value) is str else str(value) if type(value) in (int, float) else ""
    for mark, from_it_on in _marks_in(text):
        found.append(Value(kind, mark, from_it_on, message, item, held))


@lru_cache(maxsize=4096)
def _marks_in(text: str) -> list[tuple[str, str]]:
    marks = list(SENTINEL.finditer(text))
    # Between two sentinels stands a phrase that the template is free to act on.
    return [(mark[0].lower(), mark[0] if marks[1:] else text[mark.start() :].rstrip()) for mark in marks]


def _add_arguments(found: list[Value], value: Any, message: int, item: int) -> None:
    if isinstance(value, dict):
        for key, held in value.items():
            _add(found, "key", key, message, item, held)
            _add_arguments(found, held, message, item)
    elif isinstance(value, list):
        for held in value:
            _add_arguments(found, held, message, item)
    else:
        _add(found, "argument", value, message, item)


def _add_schema(found: list[Value], value: Any, item: int) -> None:
    if isinstance(value, dict):
        for key, held in value.items():
            _add(found, "parameter", key if "zq" in key else None, -1, item)
            if key != "required" or not isinstance(held, list):
                _add_schema(found, held, item)
    elif isinstance(value, list):
        for held in value:
            _add_schema(found, held, item)
    else:
        _add(found, "schema", value, -1, item)


def without_sentinels(text: str) -> str:
    """The same text in plain words."""
    text = re.sub(r"Zq\d+x |zq\d+x (?=\w)|zq9\d\dx_", "", text)
    return re.sub(r"zq(\d+)x(?:_([a-z]+))?", lambda found: (found[2] or "value") + found[1], text)


def in_plain_words(chat: Chat) -> Chat:
    messages, tools = json.loads(without_sentinels(json.dumps([chat.messages, chat.tools], default=str)))
    return replace(chat, messages=messages, tools=tools)


def with_sentinels(chat: Chat) -> Chat:
    """A chat of the user's, with a sentinel before the first word of each text, argument and description."""
    numbers = count(1)

    def marked(value: Any) -> Any:
        if isinstance(value, list | dict):
            return list(map(marked, value)) if isinstance(value, list) else {k: marked(v) for k, v in value.items()}
        word = _WORD.search(value) if isinstance(value, str) else None
        return f"{value[: word.start()]}Zq{next(numbers)}x {value[word.start() :]}" if word else value

    def in_function(entry: Any, key: str) -> Any:
        if (
            not isinstance(entry, dict)
            or not isinstance(function := entry.get("function"), dict)
            or key not in function
        ):
            return entry
        return {**entry, "function": {**function, key: marked(parsed_arguments(function[key]))}}

    def fields(message: Message) -> Iterator[tuple[str, Any]]:
        for key, value in message.items():
            if key == "content" and isinstance(value, list):
                yield (
                    key,
                    [{**p, "text": marked(p["text"])} if isinstance(p, dict) and "text" in p else p for p in value],
                )
            elif key == "content" and isinstance(value, str):
                yield key, "".join(map(marked, re.split(f"({THINK_TAG.pattern})", value)))
            elif key == "tool_calls" and isinstance(value, list):
                yield key, [in_function(call, "arguments") for call in value]
            else:
                yield key, marked(value) if key in REASONING_FIELDS else value

    tools = chat.tools and [in_function(tool, "description") for tool in chat.tools]
    return replace(chat, messages=[dict(fields(message)) for message in chat.messages], tools=tools)
