"""The one reader of messages and requests: those of the settings, of request files and of dataset rows."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pytest_tokcheck.conversations import anthropic, responses
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.values import functions_of
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import read_user_file

Api = Literal["chat", "messages", "responses"]
PATHS: dict[Api, str] = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
ROUTE_FIELD = "tokcheck_route"  # in the request of a finding that needs a route of its own


class BadRequest(ValueError):
    pass


def _read_messages(entries: Any, content_is_optional: bool) -> list[Message]:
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


def api_of(body: Mapping[str, Any]) -> Api:
    return "responses" if responses.is_request(body) else "messages" if anthropic.is_request(body) else "chat"


def in_chat_form(body: Mapping[str, Any], unread: list[str]) -> Mapping[str, Any]:
    if (api := api_of(body)) == "chat":
        return body
    try:
        return (responses if api == "responses" else anthropic).read(body, unread)  # type: ignore[no-any-return]
    except (LookupError, TypeError, AttributeError) as error:
        problem = f"a part of it has no {error}" if isinstance(error, KeyError) else "a part of it has a wrong type"
        raise BadRequest(f"it is a request for {PATHS[api]}, and {problem}") from None


def unread_in(body: Mapping[str, Any]) -> list[str]:
    """What a request holds that no chat template is given."""
    unread: list[str] = []
    in_chat_form(body, unread)
    return list(dict.fromkeys(unread))


def read_request(body: Mapping[str, Any], *, content_is_optional: bool = False) -> Chat:
    """A body of any of the three APIs, with vLLM's fields. Unless it says otherwise, a last reply closes the chat."""
    body = in_chat_form(body, [])
    messages = _read_messages(body.get("messages"), content_is_optional)
    tools, arguments = body.get("tools"), body.get("chat_template_kwargs") or {}
    if not isinstance(tools, list | None) or not isinstance(arguments, dict):
        raise BadRequest('"tools" must be a list, and "chat_template_kwargs" an object')
    arguments = {key: body[key] for key in ("reasoning_effort", "documents") if body.get(key) is not None} | arguments
    continues = bool(body.get("continue_final_message"))
    asks = body.get("add_generation_prompt", messages[-1]["role"] != "assistant")
    return Chat(messages, bool(asks) and not continues, tools, arguments, continues)


def well_formed(chat: Chat) -> Chat:
    """So that a template is not blamed for a request that no server takes. Dataset rows have checks of their own."""
    if "messages" in chat.arguments:
        raise BadRequest('"chat_template_kwargs" cannot hold "messages"')
    for number, message in enumerate(chat.messages, start=1):
        if fault := _fault_of(message):
            raise BadRequest(f"in message {number}, {fault}")
    return chat


def _fault_of(message: Message) -> str | None:
    calls, content = message.get("tool_calls") or [], message.get("content")
    if not isinstance(calls, list) or sum("name" in function for function in functions_of(calls)) < len(calls):
        return '"tool_calls" must be a list of calls, each with a "function" that has a "name"'
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    if any(part.get("type") == "text" and not isinstance(part.get("text"), str) for part in parts):
        return 'a text part has no "text"'
    return None


def without_nulls(entry: Any) -> Any:
    """transformers 5 drops a message's null fields before it renders."""
    if isinstance(entry, dict) and None in entry.values():
        return {key: value for key, value in entry.items() if value is not None}
    return entry


def read_request_file(path: Path) -> list[tuple[Chat, Mapping[str, Any]]]:
    """Each chat with its request body. The file holds messages, one request, or a log of requests, one to a line."""
    values = _json_values(read_user_file(path), path)
    values = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    bodies = [_body_in(value) for value in values]
    if not any(bodies):
        bodies = [{"messages": values}]
    chats = []
    for number, body in enumerate(bodies, start=1):
        try:
            chats.append((well_formed(read_request(body, content_is_optional=ROUTE_FIELD in body)), body))
        except BadRequest as error:
            raise UsageError(f"{path}{f', request {number}' * (len(bodies) > 1)}: {error}.") from None
    return chats


def _body_in(value: Any) -> Mapping[str, Any]:
    """A log, or OpenAI's batch format, has the request under a key."""
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict) or "role" in value:
        return {}
    inner = (each for each in (value, *value.values()) if isinstance(each, dict))
    return next((each for each in inner if "messages" in each or responses.is_request(each)), value)


def _json_values(text: str, path: Path) -> list[Any]:
    values, at = [], 0
    try:
        while start := re.compile(r"\S").search(text, at):
            value, at = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    return values
