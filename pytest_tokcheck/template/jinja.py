"""A Jinja chat template, rendered as transformers does."""

import difflib
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.shapes import Shape
from pytest_tokcheck.core.errors import Broken, RenderError, Runaway
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.dialect import Dialect, dialect_of
from pytest_tokcheck.prompts.renderer import Renderer, Source, quoted_line
from pytest_tokcheck.prompts.routes import SERVERS
from pytest_tokcheck.template.derived import derived_shapes
from pytest_tokcheck.template.sandbox import FROZEN_TIME, Program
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


class Template(Renderer):
    name = "jinja2"
    routes = ("transformers", *SERVERS)

    def __init__(self, copy: TemplateFile, tokens: Mapping[str, str], arguments: Mapping[str, Any]) -> None:
        self.file = copy.file
        self.sources = copy.sources
        self.tokens = tokens
        self.arguments = arguments
        self.reads_clock = any("strftime_now" in source for source in self.sources.values())
        self._programs: dict[str, Program] = {}
        self._runaway: Runaway | None = None
        self._slow_seconds = 0.0

    def __str__(self) -> str:
        return self.file if self._has_a_file else f"the chat_template of {self.file}"

    @property
    def _has_a_file(self) -> bool:
        return not self.file.lower().endswith((".json", ".gguf"))

    @property
    def subject(self) -> str:
        return "The template"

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
        given: dict[str, Any] = {
            "messages": list(chat.messages),
            "tools": chat.tools and list(chat.tools),
            "documents": None,
        }
        given["add_generation_prompt"] = chat.add_generation_prompt
        return {**self.tokens, **given, **self.arguments, **chat.arguments}

    def render_as_is(self, chat: Chat, *, now: datetime | None = None, mark_blocks: bool = False) -> str:
        now = now or FROZEN_TIME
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

    @lazy
    def syntax(self) -> Syntax:
        programs = []
        for name in self.sources:
            with suppress(Broken):
                programs.append(self.program(name))
        return Syntax(programs, "\n".join(self.sources.values()))

    @lazy
    def source(self) -> Source:
        return self.syntax.source

    def own_shapes(self) -> list[Shape]:
        return derived_shapes(self, self.syntax, self.free_variables)

    def line_that_writes(self, chat: Chat, position: int) -> int | None:
        return self.program(self.name_for(chat)).line_that_writes(self.context(chat), position)

    def line_of_branch(self, name: str, branch: int) -> int | None:
        return self.program(name).branches[branch].line

    def line_in_file(self, chat: Chat, line: int | None) -> int | None:
        """A template inside another file has no lines of its own."""
        return line if self.name_for(chat) == "default" and self._has_a_file else None

    def quote_line(self, chat: Chat, line: int | None) -> str:
        name = self.name_for(chat)
        place = self.file if self.line_in_file(chat, line) else "chat_template" if name == "default" else name
        return quoted_line(place, self.sources.get(name, "").split("\n"), line)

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
        tests_arguments = re.search(r"arguments\W* is (not )?(string|mapping)", str(self.sources))
        return dialect_of(self.render_as_is, self._missing_arguments, tests_arguments=bool(tests_arguments))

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
