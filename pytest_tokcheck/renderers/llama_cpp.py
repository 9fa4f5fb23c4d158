"""llama.cpp's own Jinja, behind the conversions of its chat route."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from pytest_tokcheck.backends import llama_server
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.values import REASONING_FIELDS
from pytest_tokcheck.core.errors import Broken, Refused, RenderError, Runaway
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.dialect import with_string_arguments
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.prompts.routes import Route
from pytest_tokcheck.renderers import Given
from pytest_tokcheck.template.engines import OtherEngine
from pytest_tokcheck.template.sandbox import FROZEN_TIME

_CLOCK = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
DATE = {"date_string": FROZEN_TIME.strftime("%d %b %Y")}  # llama.cpp gives each template today's
_PLACE = re.compile(r"at line (\d+)")


def find(given: Given) -> Iterator[Renderer]:
    if given.template and llama_server.is_installed():
        yield LlamaCppJinja(given.template)


class LlamaCppJinja(OtherEngine):
    name = "llama.cpp"
    runtimes = ("llamacpp",)
    finishes_chats = False

    def prepare(self, chat: Chat, route: Route = "transformers", *, adapt: bool = True) -> Chat:
        """The server makes its own conversions."""
        return self._adapted(chat, "vllm") if adapt else chat

    def render_as_is(self, chat: Chat, *, now: datetime | None = None) -> str:
        parts = [
            part for message in chat.messages if isinstance(message.get("content"), list) for part in message["content"]
        ]
        if chat.continues or any(not isinstance(part, dict) or part.get("type") != "text" for part in parts):
            raise Refused("llama.cpp continues a reply, and places media, by itself")
        try:
            self._template.render(chat)  # Only jinja2 has limits on size.
        except Runaway:
            raise
        except RenderError:
            pass
        messages = [_with_reasoning_content(with_string_arguments(message)) for message in chat.messages]
        body = replace(chat, messages=messages, arguments={**DATE, **self.arguments, **chat.arguments}).to_request()
        server = self._servers.get(self._template.name_for(chat))
        if not isinstance(server, llama_server.PromptServer):
            raise Broken(str(server or "it has no such template"))
        try:
            return server.prompt(body).replace("<tokcheck>", "")
        except llama_server.Rejected as error:
            raise _error_of(str(error)) from None

    @lazy
    def _servers(self) -> dict[str, llama_server.PromptServer | str]:
        """For each template that llama.cpp reads, a server, or why it refuses the template."""
        servers: dict[str, llama_server.PromptServer | str] = {}
        for name in self._template.sources.keys() & {"default", "tool_use"}:
            try:
                servers[name] = llama_server.PromptServer(
                    _with_stopped_clock(self._template.sources[name]), self.tokens
                )
            except llama_server.Rejected as error:
                servers[name] = str(error)
        return servers


def _with_reasoning_content(message: Message) -> Message:
    """The route reads no other name. That is no fault of a template: see the endpoint suite."""
    return {("reasoning_content" if key in REASONING_FIELDS else key): value for key, value in message.items()}


def _with_stopped_clock(source: str) -> str:
    return _CLOCK.sub(lambda call: json.dumps(FROZEN_TIME.strftime(call[2]), ensure_ascii=False), source)


def _error_of(message: str) -> RenderError:
    """What comes without a place in the template is the route's own refusal of a request."""
    place, said = _PLACE.search(message), message.strip().splitlines()[-1].removeprefix("Error: ")
    is_a_crash = "Jinja Exception" not in said and (place or "parser" in message)
    return (Broken if is_a_crash else Refused)(said.removeprefix("Jinja Exception: "), int(place[1]) if place else None)
