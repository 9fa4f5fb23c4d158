"""The one reader of messages and requests: those of the settings, of request files and of dataset rows."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import read_user_file


class BadRequest(ValueError):
    pass


def read_messages(entries: Any, *, content_is_optional: bool = False) -> list[Message]:
    if not isinstance(entries, list) or not entries:
        raise BadRequest('there is no list of messages, such as [{"role": "user", "content": "Hi"}]')
    for number, entry in enumerate(entries, start=1):
        if not isinstance(entry, dict) or not isinstance(role := entry.get("role"), str) or not role:
            raise BadRequest(f'message {number} has no "role"')
        if "content" not in entry and "tool_calls" not in entry and not content_is_optional:
            raise BadRequest(f'message {number} has no "content"')
        # A tool may well return a number.
        if role != "tool" and not isinstance(entry.get("content"), str | list | dict | None):
            raise BadRequest(f'message {number} has no text as its "content"')
    return entries


def read_request(body: Mapping[str, Any]) -> Chat:
    """An OpenAI request body. Unless it says otherwise, a last reply closes the chat."""
    messages = read_messages(body.get("messages"))
    tools, arguments = body.get("tools"), body.get("chat_template_kwargs") or {}
    if not isinstance(tools, list | None) or not isinstance(arguments, dict):
        raise BadRequest('"tools" must be a list, and "chat_template_kwargs" an object')
    return Chat(
        messages, bool(body.get("add_generation_prompt", messages[-1]["role"] != "assistant")), tools, arguments
    )


def without_nulls(entry: Any) -> Any:
    """transformers 5 drops a message's null fields before it renders."""
    if isinstance(entry, dict) and None in entry.values():
        return {key: value for key, value in entry.items() if value is not None}
    return entry


def read_request_file(path: Path) -> Chat:
    """A list of messages, one message to a line, or an OpenAI request body."""
    values = _json_values(read_user_file(path), path)
    data = values[0] if len(values) == 1 and not (isinstance(values[0], dict) and "role" in values[0]) else values
    try:
        return read_request(data if isinstance(data, dict) else {"messages": data})
    except BadRequest as error:
        raise UsageError(f"{path}: {error}.") from None


def _json_values(text: str, path: Path) -> list[Any]:
    values, at = [], 0
    try:
        while start := re.compile(r"\S").search(text, at):
            value, at = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    return values
