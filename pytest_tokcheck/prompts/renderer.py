"""Whatever builds a prompt from a request: a Jinja template, another engine, a library, or the user's code."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.requests import ROUTE_FIELD
from pytest_tokcheck.conversations.shapes import Shape
from pytest_tokcheck.core.errors import Broken, Refused, RenderError, Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.prompts.dialect import Dialect, dialect_of, with_string_arguments
from pytest_tokcheck.prompts.routes import SERVERS, Route, Traits, convert

Branches = tuple[str, set[int]]  # a template's name, and the branches of it that were taken


@dataclass(frozen=True)
class Source:
    """What a renderer's source shows without running it. All is empty where it cannot be read."""

    literals: Sequence[str] = ()
    variables: frozenset[str] = frozenset()
    fields: frozenset[str] = frozenset()  # the keys that it reads
    roles: Sequence[str] = ()  # that it compares a role with
    part_types: Sequence[str] = ()
    phrases: Sequence[str] = ()  # that it looks for inside a message
    lists_tools: bool = False
    writes_roles: bool = True
    traits: Traits = field(default_factory=Traits)

    @property
    def text(self) -> str:
        return "\n".join(self.literals)

    def names(self, word: str) -> bool:
        return word in self.fields or word in self.literals


class Renderer(ABC):
    """A new one needs `name` and `render_as_is`. The rest says more, where more can be known."""

    name: str  # for keys and labels
    file = ""  # where a fix goes
    tokens: Mapping[str, str] = {}  # bos_token and the like
    arguments: Mapping[str, Any] = {}  # from the settings
    routes: tuple[Route, ...] = ("transformers",)  # on which requests reach it
    runtimes: tuple[str, ...] = ()  # If only these use it, the laws run on it when one of them is in use.
    worst: Level = "fail"  # "note" for one that the user cannot change
    branches_taken: Branches = ("default", set())  # by the last rendering
    reads_clock = False
    finishes_chats = True  # False for one that may build only prompts

    def __str__(self) -> str:
        """For the middle of a sentence."""
        return self.name

    @property
    def subject(self) -> str:
        """For the start of a sentence."""
        return self.name

    @abstractmethod
    def render_as_is(self, chat: Chat, *, now: datetime | None = None) -> str:
        """Raises Refused or Broken."""

    @lazy
    def source(self) -> Source:
        return Source()

    @lazy
    def dialect(self) -> Dialect:
        return dialect_of(self.render_as_is, {}, tests_arguments=False)

    def own_shapes(self) -> list[Shape]:
        """Further shapes of request that are worth trying on it."""
        return []

    def line_that_writes(self, chat: Chat, position: int) -> int | None:
        return None

    def line_of_branch(self, name: str, branch: int) -> int | None:
        return None

    def line_in_file(self, chat: Chat, line: int | None) -> int | None:
        return line

    def quote_line(self, chat: Chat, line: int | None) -> str:
        """Behind its place, as a compiler does."""
        return ""

    def prepare(self, chat: Chat, route: Route = "transformers", *, adapt: bool = True) -> Chat:
        """The chat as the renderer gets it."""
        return convert(self._adapted(chat, route) if adapt else chat, route, self.source.traits)

    def _adapted(self, chat: Chat, route: Route) -> Chat:
        """A caller can write in the dialect, but a server has its own way with tools and calls."""
        if route in SERVERS:
            return replace(self.dialect, string_arguments=False, bare_tools=False).adapt(chat)
        return self.dialect.adapt(chat)

    def render(self, chat: Chat) -> str:
        """In its dialect. Raises Refused or Broken."""
        return self.render_as_is(self.prepare(chat))

    def attempt(self, chat: Chat) -> str | None:
        return self.attempt_as_is(self.prepare(chat))

    def attempt_as_is(self, chat: Chat) -> str | None:
        try:
            return self.render_as_is(chat)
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

    def request(self, chat: Chat, route: Route = "transformers", *, adapt: bool = True) -> dict[str, Any]:
        """The body of a request that gives this chat's prompt on this route, without the settings.

        It names the route unless vLLM, which `tokcheck show` follows, builds the same prompt.
        """
        chat = replace(chat, arguments={**self.arguments, **chat.arguments})
        chat = self._adapted(chat, route) if adapt else chat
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


def quoted_line(place: str, lines: Sequence[str], number: int | None) -> str:
    """Nothing for a line that holds a whole template."""
    text = lines[number - 1].strip() if number and number <= len(lines) else ""
    return f"{place}:{number} | {text[:110]}{' ...' if text[110:] else ''}" if 0 < len(text) < 400 else ""
