"""What the other engines for a Jinja template share."""

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.dialect import Dialect
from pytest_tokcheck.prompts.renderer import Renderer, Source
from pytest_tokcheck.template.jinja import Template


class OtherEngine(Renderer):
    worst = "warn"

    def __init__(self, template: Template) -> None:
        self._template = template
        self.file, self.tokens, self.arguments = template.file, template.tokens, template.arguments
        self.reads_clock = template.reads_clock

    def __str__(self) -> str:
        return str(self._template)

    @property
    def subject(self) -> str:
        return f"Under {self.name}, the template"

    @lazy
    def source(self) -> Source:
        return self._template.source

    @lazy
    def dialect(self) -> Dialect:
        return self._template.dialect

    def line_in_file(self, chat: Chat, line: int | None) -> int | None:
        return self._template.line_in_file(chat, line)

    def quote_line(self, chat: Chat, line: int | None) -> str:
        return self._template.quote_line(chat, line)
