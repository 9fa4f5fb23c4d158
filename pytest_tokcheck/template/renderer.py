"""Learn what form of chat a template wants, and render chats with it."""

import difflib
import itertools
import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.leaves import functions_of
from pytest_tokcheck.conversations.requests import ROUTE_FIELD
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.template.markup import PYTHON_PARTS
from pytest_tokcheck.template.routes import SERVERS, Route, convert
from pytest_tokcheck.template.sandbox import FROZEN_TIME, Broken, Program, Refused, RenderError, Runaway
from pytest_tokcheck.template.syntax import Syntax

GIVEN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")
_SLOW = 0.25  # seconds for a short chat, where real templates take a thousandth
MAX_SLOW_SECONDS = 8
_CUT = "CONTINUE_FINAL_MESSAGE_TAG"  # transformers' own, which some templates look for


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

    def as_text(call: Any) -> Any:
        arguments = (
            next(iter(functions_of([call])), {}).get("arguments")
            if isinstance(call, dict) and "function" in call
            else None
        )
        if not isinstance(arguments, dict):
            return call
        return {**call, "function": {**call["function"], "arguments": json.dumps(arguments, ensure_ascii=False)}}

    return (
        {**message, "tool_calls": list(map(as_text, message["tool_calls"]))}
        if isinstance(message.get("tool_calls"), list)
        else message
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
        self.branches_taken: tuple[str, set[int]] = ("default", set())  # by the last rendering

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
        if chat.continues:
            return self._continued(chat, now)
        program = self.program(name := self.name_for(chat))
        started = time.thread_time()
        try:
            text = program.render(self.context(chat), now=now, mark_blocks=mark_blocks)
            self._add_time(time.thread_time() - started, text)
        except Runaway as error:
            self._runaway = error
            raise
        finally:
            self.branches_taken = name, program.taken
        return text

    def _continued(self, chat: Chat, now: datetime) -> str:
        """transformers renders the last message with a tag at its end, and cuts the prompt there."""
        *earlier, last = chat.messages
        content = last.get("content")
        if isinstance(content, list) and content and isinstance(content[-1], dict) and "text" in content[-1]:
            content = [*content[:-1], {**content[-1], "text": f"{content[-1]['text']}{_CUT} "}]
        elif isinstance(content, str):
            content = f"{content}{_CUT} "
        tagged = replace(chat, messages=[*earlier, {**last, "content": content}], continues=False)
        before, found, after = self.render_as_is(tagged, now=now).rpartition(_CUT)
        said = content[-1].get("text") if isinstance(content, list) and content else content
        # transformers also asks that the template names the field, and writes the text as it is.
        if not found or "content" not in str(self.sources) or str(said).removesuffix(f"{_CUT} ").strip() not in before:
            raise Broken("the last message has no text in the prompt, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()  # The template trims it.

    def _add_time(self, seconds: float, text: str) -> None:
        """A run renders thousands of short chats, so a template that crawls on each must not go on."""
        self._slow_seconds = self._slow_seconds + seconds if seconds > _SLOW and len(text) < 5000 else 0
        if self._slow_seconds > MAX_SLOW_SECONDS:
            raise Runaway(f"it is slow on short chats, and passed the limit of {MAX_SLOW_SECONDS} seconds in a row")

    def prepare(self, chat: Chat, route: Route = "transformers", *, adapt: bool = True) -> Chat:
        """The chat as the template gets it. A caller can write in its dialect, but a server has its own way."""
        if adapt:
            chat = (self._server_dialect if route in SERVERS else self.dialect).adapt(chat)
        return convert(chat, route, self.syntax.traits)

    @lazy
    def _server_dialect(self) -> Dialect:
        return replace(self.dialect, string_arguments=False, bare_tools=False)

    def render(self, chat: Chat) -> str:
        """As transformers does, in the template's dialect. Raises Refused or Broken."""
        return self.render_as_is(self.prepare(chat))

    @lazy
    def syntax(self) -> Syntax:
        programs = []
        for name in self.sources:
            with suppress(Broken):
                programs.append(self.program(name))
        return Syntax(programs, "\n".join(self.sources.values()))

    def request(self, chat: Chat, route: Route = "transformers", *, adapt: bool = True) -> dict[str, Any]:
        """The body of a request that gives this chat's prompt on this route, without the settings.

        It names the route unless vLLM, which `tokcheck show` follows, builds the same prompt.
        """
        chat = replace(chat, arguments={**self.arguments, **chat.arguments})
        chat = (self._server_dialect if route in SERVERS else self.dialect).adapt(chat) if adapt else chat
        as_openai = replace(chat, messages=list(map(with_string_arguments, chat.messages)))
        is_valid = all("content" in message or "tool_calls" in message for message in chat.messages)
        if is_valid and self._outcome(as_openai, "vllm") == self._outcome(chat, route):
            return as_openai.to_request()
        return (as_openai if route in SERVERS else chat).to_request() | {ROUTE_FIELD: route}

    def _outcome(self, chat: Chat, route: Route) -> str:
        try:
            return self.render_as_is(self.prepare(chat, route, adapt=False))
        except RenderError as error:
            return str(error)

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
    def reads_clock(self) -> bool:
        return any("strftime_now" in source for source in self.sources.values())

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
            if examples.QUESTION[:7].lower() in text.lower() and not (list_content and PYTHON_PARTS in text):
                return self._with_call_form(self._with_tool_form(dialect))
            if list_content:
                break  # It renders the chat and loses the question, which no system message or tool may excuse.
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

    def _with_tool_form(self, dialect: Dialect) -> Dialect:
        chat = Chat(examples.ONE_TURN, tools=examples.TOOLS)
        for each in (dialect, replace(dialect, bare_tools=True)):
            with suppress(RenderError):
                if "tide_table" in self.render_as_is(each.adapt(chat)):
                    return each
        return dialect

    def _with_call_form(self, dialect: Dialect) -> Dialect:
        """Most templates want a call's arguments as an object, and a few as a JSON string."""
        chat, as_string = Chat(examples.CALLED, False, examples.TOOLS), replace(dialect, string_arguments=True)
        texts = []
        for each in (dialect, as_string):
            try:
                texts.append(self.render_as_is(each.adapt(chat)))
            except RenderError:
                texts.append("")
        # One that tests the arguments' type means to take both, so a Python value is its fault.
        takes_both = re.search(r"arguments\W* is (not )?(string|mapping)", str(self.sources))
        is_wrong = not texts[0] or ("{'harbour': " in texts[0] and not takes_both)
        return as_string if is_wrong and texts[1] and "{'harbour': " not in texts[1] else dialect
