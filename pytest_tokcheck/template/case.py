"""One chat, rendered once, with the place of each of its leaves in the prompt."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.leaves import NAMES, SENTINEL, Leaf, leaves_of
from pytest_tokcheck.template.markup import PYTHON_PARTS
from pytest_tokcheck.template.renderer import Template
from pytest_tokcheck.template.routes import Route
from pytest_tokcheck.template.sandbox import RenderError


class Span(NamedTuple):
    start: int
    end: int


class Gap(NamedTuple):
    """What the template writes after a message: up to the next one, or to the end of the prompt."""

    number: int  # of that message
    role: str
    next_role: str  # empty at the end
    start: int
    text: str


class Case:
    def __init__(self, template: Template, chat: Chat, route: Route = "transformers", *, adapt: bool = True) -> None:
        self.chat = chat
        self.route = route
        self.error: RenderError | None = None
        self.text = ""
        self.given = template.prepare(chat, route, adapt=adapt)  # as the template sees it
        try:
            self.text = template.render_as_is(self.given)
        except RenderError as error:
            self.error = error.with_traceback(None)
        self.branches = template.branches_taken
        self.leaves = leaves_of(chat) if self.error is None else []
        self.places: dict[str, list[int]] = {}  # of each sentinel
        for match in SENTINEL.finditer(self.text):
            self.places.setdefault(match[0].lower(), []).append(match.start())
        # Of each leaf that is no name, and stands there once and unchanged.
        self.spans = {leaf.mark: span for leaf in self.leaves if leaf.kind not in NAMES and (span := self._span(leaf))}

    def _span(self, leaf: Leaf) -> Span | None:
        places = self.places.get(leaf.mark, ())
        if len(places) != 1:
            return None
        if self.text.startswith(leaf.text, places[0]):
            return Span(places[0], places[0] + len(leaf.text))
        # A result, an argument or a description may stand in a string of JSON or of Python.
        if leaf.kind not in ("text", "reasoning") or self.role_of(leaf) == "tool":
            for form in (json.dumps(leaf.text, ensure_ascii=False)[1:-1], repr(leaf.text)[1:-1]):
                if self.text.startswith(form, places[0]):
                    return Span(places[0], places[0] + len(form))
        return None

    def role_of(self, leaf: Leaf) -> str:
        return str(self.chat.messages[leaf.message]["role"]) if leaf.message >= 0 else ""

    @cached_property
    def extents(self) -> dict[int, Span]:
        """From the first to the last leaf of each message that is written."""
        found: dict[int, Span] = {}
        for leaf in self.leaves:
            if leaf.message >= 0 and (span := self.spans.get(leaf.mark)):
                start, end = found.get(leaf.message, span)
                found[leaf.message] = Span(min(start, span.start), max(end, span.end))
        return found

    @cached_property
    def gaps(self) -> list[Gap]:
        """Only those between neighbours that are both written, with no other turn between them."""
        return list(self._gaps())

    def _gaps(self) -> Iterator[Gap]:
        messages, extents = self.chat.messages, self.extents
        starts = sorted(span.start for n, span in extents.items() if messages[n]["role"] not in ("system", "developer"))
        for number, (_, end) in extents.items():
            is_last = number == len(messages) - 1
            if not is_last and number + 1 not in extents:
                continue
            stop = len(self.text) if is_last else extents[number + 1].start
            if end <= stop and bisect_left(starts, end) == bisect_left(starts, stop):
                next_role = "" if is_last else messages[number + 1]["role"]
                yield Gap(number, messages[number]["role"], next_role, end, self.text[end:stop])

    @cached_property
    def frame(self) -> str:
        """The template's own text: the prompt with each leaf blanked out, and all else in its place."""
        pieces: list[str] = []
        at = 0
        for start, end in sorted(self.spans.values()):
            pieces += (self.text[at:start], "\0" * (end - max(at, start)))
            at = max(at, end)
        return "".join(pieces) + self.text[at:]

    @cached_property
    def is_faithful(self) -> bool:
        """Whether each leaf is written as it was sent, or left out. Only then is the frame all the template's."""
        return self.error is None and all(
            leaf.kind in NAMES or leaf.mark in self.spans or leaf.mark not in self.places for leaf in self.leaves
        )

    @property
    def has_parts_as_python(self) -> bool:
        return f"{PYTHON_PARTS}text'" in self.text

    def window(self, message: int) -> Span:
        """All between the neighbours of a message."""
        own, roles = self.extents.get(message), [each["role"] for each in self.chat.messages]
        others = [
            (n, span) for n, span in self.extents.items() if roles[n] not in ("system", "developer")
        ]  # They move.
        start = max((span.end for n, span in others if n < message and (not own or span.end <= own.start)), default=0)
        ends = (span.start for n, span in others if n > message and span.start >= (own.end if own else start))
        return Span(start, min(ends, default=len(self.text)))
