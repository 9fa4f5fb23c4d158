"""Learn what form of chat a template wants, and render chats with it."""

import difflib
import itertools
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.template.sandbox import FROZEN_TIME, Broken, Program, Refused, RenderError, Runaway

GIVEN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")
_SLOW = 0.25  # seconds for a short chat, where real templates take a thousandth
MAX_SLOW_SECONDS = 8


@dataclass(frozen=True)
class TemplateFile:
    """One file's templates by name. Most have only "default"."""

    file: str
    sources: Mapping[str, str]


@dataclass(frozen=True)
class Dialect:
    """What a template needs before it renders a plain chat."""

    list_content: bool = False
    tools: bool = False
    system: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)
    string_arguments: bool = False  # of tool calls

    def adapt(self, chat: Chat) -> Chat:
        messages = [self._adapt(message) for message in chat.messages]
        if self.system and messages[0]["role"] != "system":
            messages.insert(0, self._adapt(examples.system("Be brief.")))
        tools = chat.tools or (examples.TOOLS if self.tools else None)
        return replace(chat, messages=messages, tools=tools, arguments={**self.arguments, **chat.arguments})

    def _adapt(self, message: Message) -> Message:
        if self.list_content and isinstance(message.get("content"), str):
            message = {**message, "content": examples.parts(message["content"])}
        return with_string_arguments(message) if self.string_arguments else message


def with_string_arguments(message: Message) -> Message:
    """A message as the OpenAI API has it, where a call's arguments are a JSON string."""

    def convert(call: Any) -> Any:
        arguments = call.get("function", {}).get("arguments")
        if not isinstance(arguments, dict):
            return call
        return {**call, "function": {**call["function"], "arguments": json.dumps(arguments, ensure_ascii=False)}}

    return (
        {**message, "tool_calls": list(map(convert, message["tool_calls"]))} if message.get("tool_calls") else message
    )


class Template:
    def __init__(self, copy: TemplateFile, tokens: Mapping[str, str], arguments: Mapping[str, Any]) -> None:
        self.file = copy.file
        self.sources = copy.sources
        self.tokens = tokens  # bos_token and the like
        self.arguments = arguments  # from the settings
        self._programs: dict[str, Program] = {}
        self._runaway: Runaway | None = None
        self._slow_seconds = 0.0

    def __str__(self) -> str:
        """For a sentence."""
        return f"the chat_template of {self.file}" if self.file.endswith(".json") else self.file

    def program(self, name: str = "default") -> Program:
        if name not in self.sources:
            raise Broken(f'it has templates named {", ".join(self.sources)}, and none named "{name}"')
        if name not in self._programs:
            self._programs[name] = Program(self.sources[name])
        return self._programs[name]

    def name_for(self, chat: Chat) -> str:
        if "chat_template" in chat.arguments:
            return str(chat.arguments["chat_template"])
        return "tool_use" if chat.tools is not None and "tool_use" in self.sources else "default"

    def context(self, chat: Chat) -> dict[str, Any]:
        given = dict(
            zip(
                GIVEN_VARIABLES,
                (list(chat.messages), chat.tools and list(chat.tools), None, chat.add_generation_prompt),
                strict=True,
            )
        )
        return {**self.tokens, **given, **self.arguments, **chat.arguments}

    def render_as_is(self, chat: Chat, *, now: datetime = FROZEN_TIME, mark_blocks: bool = False) -> str:
        """Raises Refused or Broken."""
        if self._runaway:  # Every further try could cost the whole time limit.
            raise self._runaway.with_traceback(None)
        program = self.program(self.name_for(chat))
        started = time.thread_time()
        try:
            text = program.render(self.context(chat), now=now, mark_blocks=mark_blocks)
            self._add_time(time.thread_time() - started, text)
        except Runaway as error:
            self._runaway = error
            raise
        return text

    def _add_time(self, seconds: float, text: str) -> None:
        """A run renders thousands of short chats, so a template that crawls on each must not go on."""
        self._slow_seconds = self._slow_seconds + seconds if seconds > _SLOW and len(text) < 5000 else 0
        if self._slow_seconds > MAX_SLOW_SECONDS:
            raise Runaway(f"it is slow on short chats, and passed the limit of {MAX_SLOW_SECONDS} seconds in a row")

    def render(self, chat: Chat) -> str:
        """Render in the template's dialect. Raises Refused or Broken."""
        return self.render_as_is(self.dialect.adapt(chat))

    def request(self, chat: Chat) -> dict[str, Any]:
        """The body of a request that renders as this chat does, without the settings."""
        chat = self.dialect.adapt(chat)
        return replace(chat, arguments={**self.arguments, **chat.arguments}).to_request()

    def line_in_file(self, chat: Chat, line: int | None) -> int | None:
        """A template inside a JSON file has no lines of its own."""
        return line if self.name_for(chat) == "default" and not self.file.endswith(".json") else None

    def attempt(self, chat: Chat) -> str | None:
        try:
            return self.render(chat)
        except RenderError:
            return None

    def need(self, chat: Chat, what: str) -> str:
        """Render, or skip the check. template.renders reports a crash."""
        try:
            return self.render(chat)
        except Refused:
            raise Skip(f"the template refuses {what}") from None
        except Broken:
            raise Skip(f"the template cannot render {what}: see template.renders") from None

    @lazy
    def free_variables(self) -> list[str]:
        """The template's own arguments, such as enable_thinking."""
        try:
            names = {name for source in self.sources for name in self.program(source).variables}
        except Broken:
            return []
        return sorted(names - {*GIVEN_VARIABLES, *self.tokens, *self.arguments})

    @lazy
    def dialect(self) -> Dialect:
        for system, tools, list_content in itertools.product((False, True), repeat=3):
            dialect = Dialect(list_content, tools, system, self._missing_arguments)
            try:
                text = self.render_as_is(dialect.adapt(Chat(examples.ONE_TURN)))
            except Refused:
                continue
            except Broken:
                if tools and list_content:
                    break  # Only a refusal, never a crash, can ask for a system message.
                continue
            if examples.QUESTION[:7].lower() in text.lower() and not (list_content and "'type': 'text'" in text):
                return self._with_call_form(dialect)
        return Dialect(arguments=self._missing_arguments)

    @lazy
    def _missing_arguments(self) -> dict[str, str]:
        """Stand-ins for arguments that the template cannot do without. A misspelt name is none of them."""
        found: dict[str, str] = {}
        for _ in self.free_variables:
            try:
                self.render_as_is(Chat(examples.ONE_TURN, arguments=found))
            except RenderError as error:
                known = [*GIVEN_VARIABLES, "message", "content", "bos_token", "eos_token"]
                name = next((name for name in self.free_variables if f"'{name}' is undefined" in error.message), None)
                if name is None or name.endswith("_token") or difflib.get_close_matches(name, known, cutoff=0.75):
                    return {}
                found[name] = f"({name})"
            else:
                return found
        try:
            self.render_as_is(Chat(examples.ONE_TURN, arguments=found))
        except RenderError:
            return {}
        return found

    def _with_call_form(self, dialect: Dialect) -> Dialect:
        """Most templates want a call's arguments as an object, and a few as a JSON string."""
        chat = Chat(examples.CALLED, add_generation_prompt=False, tools=examples.TOOLS)
        try:
            self.render_as_is(dialect.adapt(chat))
        except RenderError:
            as_string = replace(dialect, string_arguments=True)
            try:
                self.render_as_is(as_string.adapt(chat))
            except RenderError:
                return dialect
            return as_string
        return dialect
