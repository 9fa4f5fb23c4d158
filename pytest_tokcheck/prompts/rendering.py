"""One chat, rendered once, with the place in the prompt of each of its values."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.values import NAMES, SENTINEL, THINK_TAG, Value, values_of
from pytest_tokcheck.core.errors import RenderError
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.routes import Route
from pytest_tokcheck.prompts.tags import PYTHON_PARTS

Part = Literal["header", "content", "reasoning", "call", "result", "end", "tools"]
_MOVING = ("system", "developer")  # Their text may stand anywhere.

_WORDS_BEFORE = re.compile(r"""[^\W\d_]+,? [^\W\d_]+:? +[`'"(]?\Z""")
_WORDS_AFTER = re.compile(r"""[`'")]?,? +[a-z]+ [a-z]+\b""")


class Span(NamedTuple):
    start: int
    end: int
    message: int  # -1 for the tools
    part: Part


class Gap(NamedTuple):
    """What the renderer writes after a message: up to the next one, or to the end of the prompt."""

    number: int  # of that message
    role: str
    next_role: str  # empty at the end
    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Rendering:
    def __init__(self, form: ChatFormat, chat: Chat, route: Route = "transformers", *, adapt: bool = True) -> None:
        self.format = form
        self.chat = chat
        self.route = route
        self.error: RenderError | None = None
        self.text = ""
        self.given = form.renderer.prepare(chat, route, adapt=adapt)  # as the renderer sees it
        try:
            self.text = form.renderer.render_as_is(self.given)
        except RenderError as error:
            self.error = error.with_traceback(None)
        self.branches = form.renderer.branches_taken
        self.values = [] if self.error else values_of(chat, form.think_tag if form.think_tags else THINK_TAG)
        self.places: dict[str, list[int]] = {}  # of each sentinel
        for match in SENTINEL.finditer(self.text):
            self.places.setdefault(match[0].lower(), []).append(match.start())
        # By its sentinel: each value that is no name, and stands there once and unchanged.
        self.spans = {each.mark: span for each in self.values if each.kind not in NAMES and (span := self._span(each))}

    def _span(self, value: Value) -> Span | None:
        places = self.places.get(value.mark, ())
        if len(places) != 1 or (length := self._length_at(value, places[0])) is None:
            return None
        return Span(places[0], places[0] + length, value.message, self._part_of(value))

    def _length_at(self, value: Value, start: int) -> int | None:
        if self.text.startswith(value.text, start):
            return len(value.text)
        if self._part_of(value) in ("content", "reasoning"):
            return None
        # A result, an argument or a description may stand in a string of JSON or of Python.
        for form in (json.dumps(value.text, ensure_ascii=False)[1:-1], repr(value.text)[1:-1]):
            if self.text.startswith(form, start):
                return len(form)
        if value.message < 0:  # Or in a comment, which marks each of its lines.
            lines = r"\s*\n(?:\s*(?://+|#+|\*))*\s*".join(
                re.escape(line.strip()) for line in value.text.split("\n") if line.strip()
            )
            if found := re.compile(lines).match(self.text, start):
                return found.end() - start
        return None

    def _part_of(self, value: Value) -> Part:
        if value.message < 0:
            return "tools"
        if value.kind == "text":
            return "result" if self.role_of(value) == "tool" else "content"
        return "reasoning" if value.kind == "reasoning" else "call"

    def role_of(self, value: Value | Span) -> str:
        return str(self.chat.messages[value.message]["role"]) if value.message >= 0 else ""

    def is_lost(self, value: Value) -> bool:
        return value.mark not in self.places

    @cached_property
    def layout(self) -> list[Span]:
        """In order: the spans of the values, of each reply's header, and of its end-of-turn token."""
        form, found = self.format, list(self.spans.values())
        for gap in self.gaps:
            ends = [(gap.start + gap.text.index(end), len(end)) for end in form.reply_ends if end in gap.text]
            if gap.role == "assistant" and ends:
                found.append(Span(min(ends)[0], sum(min(ends)), gap.number, "end"))
            if gap.role == "user" and form.reply_opener and form.reply_opener in gap.text:
                start = gap.start + gap.text.index(form.reply_opener)
                found.append(Span(start, start + len(form.reply_opener), gap.number + 1, "header"))
        return sorted(found)

    @cached_property
    def extents(self) -> dict[int, Span]:
        """From the first to the last value of each message that is written."""
        found: dict[int, Span] = {}
        for span in self.spans.values():
            if span.message >= 0:
                known = found.get(span.message, span)
                found[span.message] = known._replace(start=min(known.start, span.start), end=max(known.end, span.end))
        return found

    @cached_property
    def gaps(self) -> list[Gap]:
        """Only those between neighbours that are both written, with no other turn between them."""
        return list(self._gaps())

    def _gaps(self) -> Iterator[Gap]:
        messages, extents = self.chat.messages, self.extents
        starts = sorted(span.start for span in extents.values() if self.role_of(span) not in _MOVING)
        for number, span in extents.items():
            is_last = number == len(messages) - 1
            if not is_last and number + 1 not in extents:
                continue
            stop = len(self.text) if is_last else extents[number + 1].start
            if span.end <= stop and bisect_left(starts, span.end) == bisect_left(starts, stop):
                next_role = "" if is_last else messages[number + 1]["role"]
                yield Gap(number, messages[number]["role"], next_role, span.end, self.text[span.end : stop])

    @cached_property
    def frame(self) -> str:
        """The renderer's own text: the prompt with each value blanked out, and all else in its place."""
        pieces: list[str] = []
        at = 0
        for start, end, *_ in sorted(self.spans.values()):
            pieces += (self.text[at:start], "\0" * (end - max(at, start)))
            at = max(at, end)
        return "".join(pieces) + self.text[at:]

    @cached_property
    def tags(self) -> list[re.Match[str]]:
        """Those of the frame, less any that a sentence only quotes."""
        frame = self.frame.replace("\0", "_")
        return [tag for tag in self.format.tag.finditer(frame) if not self._is_quoted(frame, tag)]

    def _is_quoted(self, frame: str, tag: re.Match[str]) -> bool:
        before, after = frame[max(0, tag.start() - 60) : tag.start()], frame[tag.end() : tag.end() + 60]
        if " " not in before and " " not in after:
            return False
        before, after = (self.format.tag.sub("", text) for text in (before, after))
        return bool(_WORDS_BEFORE.search(before) or _WORDS_AFTER.match(after))

    @cached_property
    def is_faithful(self) -> bool:
        """Whether each value is written as it was sent, or left out. Only then is the frame all the renderer's."""
        return self.error is None and all(
            value.kind in NAMES or value.mark in self.spans or self.is_lost(value) for value in self.values
        )

    @property
    def has_parts_as_python(self) -> bool:
        return f"{PYTHON_PARTS}text'" in self.text

    def window(self, message: int) -> tuple[int, int]:
        """All between the neighbours of a message."""
        own = self.extents.get(message)
        others = [span for span in self.extents.values() if self.role_of(span) not in _MOVING]
        earlier = (span.end for span in others if span.message < message and (not own or span.end <= own.start))
        start = max(earlier, default=0)
        later = (span.start for span in others if span.message > message and span.start >= (own.end if own else start))
        return start, min(later, default=len(self.text))
