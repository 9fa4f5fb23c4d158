"""minijinja, set up as in TGI's router/src/infer/chat_template.rs."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Broken, Refused, RenderError
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.dialect import Dialect
from pytest_tokcheck.prompts.renderer import Renderer, Source
from pytest_tokcheck.renderers import Given
from pytest_tokcheck.template.jinja import Template
from pytest_tokcheck.template.sandbox import FROZEN_TIME

_FUEL = 50_000_000  # instructions


def find(given: Given) -> Iterator[Renderer]:
    if given.template:
        yield Minijinja(given.template)


class Minijinja(Renderer):
    """TGI has Python's string methods, and unlike transformers sets neither trim_blocks nor lstrip_blocks."""

    name = "minijinja"
    runtimes = ("tgi",)
    worst = "warn"

    def __init__(self, template: Template) -> None:
        self._template = template
        self.file, self.tokens, self.arguments = template.file, template.tokens, template.arguments

    def __str__(self) -> str:
        return str(self._template)

    @property
    def subject(self) -> str:
        return "Under minijinja, the template"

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

    def render_as_is(self, chat: Chat, *, now: datetime | None = None) -> str:
        if chat.continues:
            raise Refused("TGI continues a last reply by itself")
        self._template.render_as_is(chat)  # Only jinja2 has limits on size.
        try:
            return str(self._environment.render_template(self._template.name_for(chat), **self._template.context(chat)))
        except RenderError:
            raise
        except Exception as error:
            raise Broken(getattr(error, "message", str(error)), getattr(error, "line", None)) from None

    @lazy
    def _environment(self) -> Any:
        import minijinja

        return minijinja.Environment(
            loader=lambda name: _as_tgi_edits_it(self._template.sources[name]),
            filters={"tojson": _tojson},
            globals={"raise_exception": _refuse, "strftime_now": FROZEN_TIME.strftime},
            fuel=_FUEL,
            pycompat=True,
            debug=False,
        )


def _as_tgi_edits_it(source: str) -> str:
    source = re.sub(r"\{%(-?)\s*generation\s*(-?)%\}", r"{%\1 if true \2%}", source.replace("[::-1]", "|reverse"))
    return re.sub(r"\{%(-?)\s*endgeneration\s*(-?)%\}", r"{%\1 endif \2%}", source)


def _refuse(message: object) -> NoReturn:
    raise Refused(str(message))


def _tojson(value: Any, **options: Any) -> str:
    """Both engines' filters differ in spacing for every template, which would hide what is this one's own."""
    return json.dumps(value, **{"ensure_ascii": False, **options})
