"""The form in which a renderer wants a chat."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.values import functions_of
from pytest_tokcheck.core.errors import Broken, Refused, RenderError
from pytest_tokcheck.prompts.tags import PYTHON_PARTS

Render = Callable[[Chat], str]


@dataclass(frozen=True)
class Dialect:
    """What a template needs before it renders a plain chat."""

    list_content: bool = False
    tools: bool = False
    system: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)
    string_arguments: bool = False  # of tool calls
    bare_tools: bool = False  # without {"type": "function", "function": ...} around each

    @property
    def without_parts(self) -> "Dialect":
        return replace(self, list_content=False)

    def adapt(self, chat: Chat) -> Chat:
        if self == _NO_DIALECT:
            return chat
        messages = [self._adapt(message) for message in chat.messages]
        if self.system and messages[0]["role"] != "system":
            messages.insert(0, self._adapt(examples.system("Be brief.")))
        tools = chat.tools or (examples.TOOLS if self.tools else None)
        tools = functions_of(tools) if tools and self.bare_tools else tools
        return replace(chat, messages=messages, tools=tools, arguments={**self.arguments, **chat.arguments})

    def _adapt(self, message: Message) -> Message:
        if self.list_content and isinstance(message.get("content"), str):
            message = {**message, "content": examples.parts(message["content"])}
        return with_string_arguments(message) if self.string_arguments else message


_NO_DIALECT = Dialect()


def with_string_arguments(message: Message) -> Message:
    """A message as the OpenAI API has it, where a call's arguments are a JSON string."""
    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(_as_text, calls))} if isinstance(calls, list) else message


def _as_text(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), dict):
        return call
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def dialect_of(render: Render, arguments: Mapping[str, Any], *, tests_arguments: bool) -> Dialect:
    """`tests_arguments`: it asks for the type of a call's arguments, and so means to take both an object and text."""
    for system, tools, list_content in itertools.product((False, True), repeat=3):
        dialect = Dialect(list_content, tools, system, arguments)
        try:
            text = render(dialect.adapt(Chat(examples.ONE_TURN)))
        except Refused:
            continue
        except Broken:
            if tools and list_content:
                break  # Only a refusal, never a crash, can ask for a system message.
            continue
        if examples.QUESTION[:7].lower() in text.lower() and not (list_content and PYTHON_PARTS in text):
            return _with_call_form(render, _with_tool_form(render, dialect), tests_arguments)
        if list_content:
            break  # It renders the chat and loses the question, which no system message or tool may excuse.
    return Dialect(arguments=arguments)


def _text(render: Render, dialect: Dialect, chat: Chat) -> str:
    try:
        return render(dialect.adapt(chat))
    except RenderError:
        return ""


def _with_tool_form(render: Render, dialect: Dialect) -> Dialect:
    chat, forms = Chat(examples.ONE_TURN, tools=examples.TOOLS), (dialect, replace(dialect, bare_tools=True))
    return next((each for each in forms if "tide_table" in _text(render, each, chat)), dialect)


def _with_call_form(render: Render, dialect: Dialect, tests_arguments: bool) -> Dialect:
    """Most templates want a call's arguments as an object, and a few as a JSON string."""
    chat, as_string = Chat(examples.CALLED, False, examples.TOOLS), replace(dialect, string_arguments=True)
    of_object, of_string = _text(render, dialect, chat), _text(render, as_string, chat)
    python_value = "{'harbour': "
    object_fails = not of_object or (python_value in of_object and not tests_arguments)
    return as_string if object_fails and of_string and python_value not in of_string else dialect
