"""Templates with a prelude, for a search that renders the same chats many times."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import jinja2

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Broken, RenderError, first_line
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.repair.prelude import Step, with_prelude
from pytest_tokcheck.template.jinja import Template, TemplateFile
from pytest_tokcheck.template.sandbox import tojson

_TRUSTING = jinja2.Environment()  # A prelude is our own, and needs no sandbox.
_TRUSTING.filters["tojson"] = tojson


class Candidate(Template):
    """The template as it would be shipped. It renders each chat once."""

    def __init__(self, old: Template, steps: Sequence[Step] = ()) -> None:
        sources = {name: with_prelude(source, steps) for name, source in old.sources.items()}
        super().__init__(TemplateFile(old.file, sources), old.tokens, old.arguments)
        self._rendered: dict[str, str | RenderError] = {}

    def render_as_is(self, chat: Chat, *, now: datetime | None = None, mark_blocks: bool = False) -> str:
        if (key := repr(chat)) not in self._rendered:
            try:
                self._rendered[key] = super().render_as_is(chat)
            except RenderError as error:
                self._rendered[key] = error.with_traceback(None)
        if isinstance(found := self._rendered[key], RenderError):
            raise found.with_traceback(None)
        return found


class Sketch(Renderer):
    """The prelude alone, and then the old template, which has seen most of what comes out. It proves nothing."""

    name = "jinja2"

    def __init__(self, old: Candidate, steps: Sequence[Step]) -> None:
        self._old, self.source = old, old.source
        self._prelude = _TRUSTING.from_string(with_prelude("", steps))

    def render_as_is(self, chat: Chat, *, now: datetime | None = None) -> str:
        try:
            made: dict[str, Any] = vars(self._prelude.make_module(self._old.context(chat)))
        except Exception as error:
            raise Broken(first_line(error)) from None
        effort = {name: made[name] for name in ("reasoning_effort",) if name in made}
        messages, tools = made.get("messages", chat.messages), made.get("tools", chat.tools)
        return self._old.render_as_is(
            replace(chat, messages=messages, tools=tools, arguments={**chat.arguments, **effort})
        )
