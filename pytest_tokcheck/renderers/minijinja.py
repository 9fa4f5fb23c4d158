"""minijinja, set up as in TGI's router/src/infer/chat_template.rs."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Broken, Refused, RenderError
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.renderers import Given
from pytest_tokcheck.template.engines import OtherEngine
from pytest_tokcheck.template.sandbox import FROZEN_TIME

_FUEL = 50_000_000  # instructions


def find(given: Given) -> Iterator[Renderer]:
    if given.template:
        yield Minijinja(given.template)


class Minijinja(OtherEngine):
    """TGI has Python's string methods, and unlike transformers sets neither trim_blocks nor lstrip_blocks."""

    name = "minijinja"
    runtimes = ("tgi",)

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
