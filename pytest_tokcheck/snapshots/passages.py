"""Write a template's own prose once, and name it wherever else it stands, so that a diff shows a changed word once.

This is only how a file is written. `document.parse` puts each passage back, and checks compare whole chats.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pytest_tokcheck.core.display import quote
from pytest_tokcheck.snapshots.document import INDENT, PASSAGE, Section

# Lines are cut by these, so they are a part of the format.
_TAG = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{3,30}\])")
_PROSE = re.compile(r"[^\W\d_][,.:]? +[^\W\d_]|[\u3040-\u9fff\uac00-\ud7af]{4}")
_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])(?=[ A-Z])")
_MANY_IDS = 5


def said_in(value: Any) -> Iterator[str]:
    """The lines of text in a chat's inputs."""
    if isinstance(value, str):
        yield from (line.strip() for line in value.split("\n") if len(line.strip()) > 3)
    elif isinstance(value, dict):
        yield from said_in([item for key, item in value.items() if key not in ("role", "type")])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from said_in(item)


def pattern_of(inputs: Any) -> re.Pattern[str]:
    """Matches that text, the longest first."""
    said = sorted(set(said_in(inputs)), key=lambda text: (-len(text), text))
    return re.compile(f"({'|'.join(map(re.escape, said)) or '(?!)'})")


def cut_into_lines(text: str, inputs: Any) -> list[str]:
    """After each line break, and around each sentence that the template itself writes."""
    own, lines = pattern_of(inputs), []
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        rest = ""
        for number, stretch in enumerate(own.split(line)):
            parts = _TAG.split(stretch)
            prose = [n for n in range(0, len(parts), 2) if _PROSE.search(parts[n])]
            if number % 2 or not prose:
                rest += stretch
                continue
            sentences = _SENTENCE_END.split("".join(parts[prose[0] : prose[-1] + 1]))
            last = "" if _PROSE.search(sentences[-1]) else sentences.pop()
            lines += [rest + "".join(parts[: prose[0]]), *sentences]
            rest = last + "".join(parts[prose[-1] + 1 :])
        lines.append(rest)
    return list(filter(None, lines))


@dataclass(frozen=True)
class _Line:
    text: str
    # Templates often spell their system prompt twice, once for chats with tools, and an edit may change only one.
    with_tools: bool


class _Chat:
    def __init__(self, section: Section) -> None:
        self.section = section
        with_tools = bool(section.inputs and section.inputs[-1].get("tools"))
        own = pattern_of([quote(text)[1:-1] for text in said_in(section.inputs)])
        self._own = [line.startswith('"') and bool(own.search(line)) for line in section.lines]
        self.long = {
            n: _Line(line, with_tools)
            for n, line in enumerate(section.lines)
            if not self._own[n] and (_PROSE.search(line) if line.startswith('"') else line.count(" | ") >= _MANY_IDS)
        }

    def link(self, first: int | None, second: int | None) -> object:
        """What leads from one long line to the next, if one passage could hold both."""
        if first is None or second is None or any(self._own[first:second]):
            return None
        lines = self.section.lines[first : second + 1]
        return tuple(lines) if len({line.startswith('"') for line in lines}) == 1 else None

    def steps(self) -> Iterator[tuple[int, object, object]]:
        """Each long line's place, with what leads to it and from it."""
        places: list[int | None] = [None, *self.long, None]
        for before, at, after in zip(places, self.long, places[2:], strict=False):
            yield at, self.link(before, at), self.link(at, after)


def fold(sections: list[Section]) -> list[Section]:
    """A passage is the longest run of lines that always stand together."""
    chats = list(map(_Chat, sections))
    into: dict[_Line, set[object]] = defaultdict(set)
    out_of: dict[_Line, set[object]] = defaultdict(set)
    uses = Counter(line for chat in chats for line in chat.long.values())
    for chat in chats:
        for at, before, after in chat.steps():
            into[chat.long[at]].add(before)
            out_of[chat.long[at]].add(after)
    names: dict[tuple[object, ...], str] = {}
    folded = []
    for chat in chats:
        spans: list[list[int]] = []
        for at, before, _ in chat.steps():
            if uses[chat.long[at]] < 2:
                continue
            if before and spans and into[chat.long[at]] == out_of[chat.long[spans[-1][1]]] == {before}:
                spans[-1][1] = at
            else:
                spans.append([at, at])
        folded.append(replace(chat.section, lines=list(_with_names(chat, spans, names))))
    return folded


def _with_names(chat: _Chat, spans: list[list[int]], names: dict[tuple[object, ...], str]) -> Iterator[str]:
    lines, done, known = chat.section.lines, 0, len(names)
    for first, last in spans:
        yield from lines[done:first]
        done = last + 1
        if (passage := (chat.long[first], *lines[first:done])) in names:
            yield PASSAGE + names[passage]
            continue
        kind = "text" if lines[first].startswith('"') else "ids"
        names[passage] = f"{kind} {len(names) - known + 1} of {quote(chat.section.title)}"
        yield f"{PASSAGE}{names[passage]}:"
        yield from (INDENT + line for line in lines[first:done])
    yield from lines[done:]
