"""A chat that the user saved."""

import json
import re
from pathlib import Path
from typing import Any

from pytest_tokcheck.errors import UsageError
from pytest_tokcheck.inputs.chats import Chat
from pytest_tokcheck.storage import read_user_file


def read_chat(path: Path) -> Chat:
    """A list of messages, one message to a line, or an OpenAI request body. A last reply closes the chat."""
    values = _values(read_user_file(path), path)
    data = values[0] if len(values) == 1 and not (isinstance(values[0], dict) and "role" in values[0]) else values
    body = data if isinstance(data, dict) else {"messages": data}
    messages, tools, arguments = body.get("messages"), body.get("tools"), body.get("chat_template_kwargs") or {}
    if not isinstance(messages, list) or not messages:
        raise UsageError(f'{path} holds no list of messages, such as [{{"role": "user", "content": "Hi"}}].')
    for number, message in enumerate(messages, start=1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise UsageError(f'{path}: message {number} has no "role".')
        if "content" not in message and "tool_calls" not in message:
            raise UsageError(f'{path}: message {number} has no "content".')
    if not isinstance(tools, list | None) or not isinstance(arguments, dict):
        raise UsageError(f'{path}: "tools" must be a list, and "chat_template_kwargs" an object.')
    # transformers 5 drops null fields before it renders.
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    return Chat(
        messages, bool(body.get("add_generation_prompt", messages[-1]["role"] != "assistant")), tools, arguments
    )


def _values(text: str, path: Path) -> list[Any]:
    values, at = [], 0
    try:
        while start := re.compile(r"\S").search(text, at):
            value, at = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    return values
