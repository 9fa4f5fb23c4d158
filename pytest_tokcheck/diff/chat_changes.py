"""Changes in the prompts that chats get. An edit that shows in many chats stands once."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from pytest_tokcheck.comparison import differences
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_end_length, common_length, count, excerpt, listing, quote
from pytest_tokcheck.core.errors import Refused, RenderError
from pytest_tokcheck.diff.text_changes import view_pairs
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.routes import as_received
from pytest_tokcheck.reports.comparison import Change, Example
from pytest_tokcheck.snapshots.passages import pattern_of
from pytest_tokcheck.template.exploration import chats_between
from pytest_tokcheck.tokenizing.views import contrast_ids

_WORD = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,30}\]|\w+|.", re.DOTALL)
_MOST_EDITS = 6
_MOST_WORDS = 2000  # Comparing more, word by word, takes seconds.
_CONTEXT = 36  # characters
_OWN = "\0"  # stands for the chat's own text, in which one edit differs from chat to chat
_Span = tuple[int, int, int, int]  # in the old text, then in the new


@dataclass
class _Edit:
    rank: int  # the most harmful first
    what: str
    example: Example
    chats: set[str] = field(default_factory=set)


class ChatChanges:
    def __init__(self, old: Model, new: Model, requests: Sequence[Chat]) -> None:
        """`requests` are the user's own, and are rendered as vLLM would."""
        self._old, self._new = old, new
        self._own = {f"your request {n}": chat for n, chat in enumerate(requests, start=1)}
        self._chats: dict[str, Chat] = {}
        if old.chat.has_template and new.chat.has_template:
            self._chats = self._own | {f"your chat {n}": chat for n, chat in enumerate(old.options.chats, start=1)}
            for title, chat in (*old.chat.explored[0].items(), *new.chat.explored[0].items()):
                self._chats.setdefault(title, chat)
        self.prompts = {title: (self._render(old, title), self._render(new, title)) for title in self._chats}
        if self._chats and old.chat.template.syntax.tree != new.chat.template.syntax.tree:
            self._look_further()

    def _look_further(self) -> None:
        """Add each chat that shows an edit which no other does."""
        template = self._old.chat.template
        seen = {key for title in self.prompts for key, _ in _edits_in(title, self._chats[title], *self.prompts[title])}
        for title, chat in chats_between(template.syntax.tree, self._new.chat.template.syntax.tree):
            self._chats.setdefault(title, template.dialect.adapt(chat))
            prompts = self._render(self._old, title), self._render(self._new, title)
            if shown := {key for key, _ in _edits_in(title, self._chats[title], *prompts)} - seen:
                self.prompts[title] = prompts
                seen |= shown

    def _render(self, model: Model, title: str) -> str | RenderError:
        template, chat = model.chat.template, self._chats[title]
        try:
            if title in self._own:
                chat = template.prepare(as_received(chat, "vllm"), "vllm", adapt=False)
            return template.render_as_is(chat)
        except RenderError as error:
            return error

    def in_text(self) -> Iterator[Change]:
        old, new = self._old, self._new
        if old.chat.has_template != new.chat.has_template:
            files = [model.files.templates[0].file if model.chat.has_template else "" for model in (old, new)]
            title = f"The chat template was {'removed' if old.chat.has_template else 'added'}"
            yield Change(title, [Example("", *files)], breaks=old.chat.has_template)
        edits: dict[tuple[str, str], _Edit] = {}
        for title, (before, after) in self.prompts.items():
            for key, edit in _edits_in(title, self._chats[title], before, after):
                edits.setdefault(key, edit).chats.add(title)
        ordered = sorted(edits.values(), key=lambda edit: (edit.rank, -len(edit.chats)))
        for edit in ordered[:_MOST_EDITS]:
            yield Change(
                f"The chat template {edit.what}, in {len(edit.chats)} of {len(self.prompts)} chats", [edit.example]
            )
        if rest := ordered[_MOST_EDITS:]:
            yield Change(f"The prompts differ in {count(len(rest), 'more way')}", [edit.example for edit in rest[:20]])

    def in_ids(self) -> Iterator[Change]:
        """Of the chats whose text stays the same."""
        same = {title: text for title, (text, other) in self.prompts.items() if isinstance(text, str) and text == other}
        for first, second in reversed(view_pairs(self._old, self._new)) if same else ():
            if changed := differences(list(same.values()), [first.tokens_of], second.tokens_of):
                text = changed[0].input
                title = next(title for title in same if same[title] == text)
                example = Example(title, *contrast_ids(first, first.encode(text), second, second.encode(text)))
                yield Change(
                    f"{len(changed)} of {len(self.prompts)} chats get different ids from {second.name}", [example]
                )
                return

    def of_the_requests(self) -> str:
        if not self.prompts:
            return "Your requests were not compared, since one side has no chat template."
        views = view_pairs(self._old, self._new)

        def differs(before: str | RenderError, after: str | RenderError) -> bool:
            if isinstance(before, str) and isinstance(after, str):
                return before != after or any(a.encode(before) != b.encode(after) for a, b in views)
            return type(before) is not type(after)

        changed = [n for n, title in enumerate(self._own, start=1) if differs(*self.prompts[title])]
        failing = [n for n, title in enumerate(self._own, start=1) if not isinstance(self.prompts[title][1], str)]
        said = f"The prompt changes for {len(changed)} of your {count(len(self._own), 'request')}"
        said += f": {listing(changed, 10)}." if changed else "."
        return said + (f" The template does not render request {listing(failing, 10)}." if failing else "")


def _edits_in(
    title: str, chat: Chat, before: str | RenderError, after: str | RenderError
) -> Iterator[tuple[tuple[str, str], _Edit]]:
    if not (isinstance(before, str) and isinstance(after, str)):
        if type(before) is not type(after):
            what = (
                "no longer raises" if isinstance(after, str) else "raises" if isinstance(after, Refused) else "crashes"
            )
            shown = (
                excerpt(side, len(side)) if isinstance(side, str) else f"error: {side}"[:200]
                for side in (before, after)
            )
            what = what if isinstance(after, str) else f"now {what}"
            yield (what, ""), _Edit(3 if isinstance(after, str) else 0, what, Example(title, *shown))
        return
    if before == after:
        return
    own = pattern_of([chat.messages, chat.tools])
    values = quote([text for m in chat.messages for key, text in m.items() if key != "role" and isinstance(text, str)])
    for a, b, c, d in _spans(before, after):
        went, came = before[a:b], after[c:d]
        example = Example(title, _in_context(before, a, b), _in_context(after, c, d))
        is_cut_out = not came and any(map(str.isalnum, went)) and quote(went)[1:-1] in values
        if lost := [said for said in own.findall(went) + [went] * is_cut_out if after.count(said) < before.count(said)]:
            verb = "drops or rewrites" if came.strip() else "drops"
            yield ("drops", ""), _Edit(1, f"now {verb} text of the chat, such as {_short(lost[0])}", example)
            continue
        what = f"also writes {_short(came)}" if came else f"no longer writes {_short(went)}"
        what = f"writes {_short(came)} in place of {_short(went)}" if went and came else what
        yield (own.sub(_OWN, went), own.sub(_OWN, came)), _Edit(2, what, example)


def _short(text: str) -> str:
    return excerpt(text, width=48)


def _in_context(text: str, start: int, end: int) -> str:
    first, last = max(0, start - _CONTEXT), min(end, start + 160) + _CONTEXT
    return "... " * bool(first) + quote(text[first:last]) + " ..." * (last < len(text))


def _spans(before: str, after: str) -> Iterator[_Span]:
    """The lines that differ are compared word by word."""
    lines = before.splitlines(keepends=True), after.splitlines(keepends=True)
    for a, b, c, d in _differing(*lines, 0) if sum(map(len, lines)) < _MOST_WORDS else _middle(*lines):
        old, new = _WORD.findall(before[a:b]), _WORD.findall(after[c:d])
        inner = _differing(old, new, 3) if len(old) + len(new) < _MOST_WORDS else _middle(old, new)
        yield from ((a + e, a + f, c + g, c + h) for e, f, g, h in inner)


def _differing(old: list[str], new: list[str], gap: int) -> list[_Span]:
    """In characters. Differences with no more than `gap` characters between them are one."""
    spans: list[_Span] = []
    at = other = 0
    for kind, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        end, others_end = at + sum(map(len, old[a:b])), other + sum(map(len, new[c:d]))
        if kind != "equal":
            first = spans.pop() if spans and at - spans[-1][1] <= gap else (at, end, other, others_end)
            spans.append((first[0], end, first[2], others_end))
        at, other = end, others_end
    return spans


def _middle(old: list[str], new: list[str]) -> list[_Span]:
    """All between the first difference and the last."""
    start = common_length(old, new)
    end = common_end_length(old[start:], new[start:])
    head, tail = sum(map(len, old[:start])), sum(map(len, old[len(old) - end :]))
    return [(head, sum(map(len, old)) - tail, head, sum(map(len, new)) - tail)]
