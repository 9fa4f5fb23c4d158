"""If the model wrote exactly what a row trains, would a user get the reply that the row means?"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.values import functions_of, parsed_arguments, texts_in
from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.tags import squeezed
from pytest_tokcheck.replies.form import ReplyForm
from pytest_tokcheck.replies.message import Call, Parsed, difference_in_calls
from pytest_tokcheck.replies.parser import parse
from pytest_tokcheck.replies.writer import Tools
from pytest_tokcheck.training.forms import IGNORED, Trouble
from pytest_tokcheck.training.labels import with_mask
from pytest_tokcheck.training.layout import Layout, Reply, Spelled

_TAG = re.compile(r"</?\w[\w-]*>")
_SWITCHES = ("enable_thinking", "thinking")
_TAIL = 60  # characters of a prompt that may open reasoning


class ReplyLaws:
    def __init__(self, model: Model, layout: Layout) -> None:
        self._model, self._layout, self._format = model, layout, model.chat.format

    @lazy
    def _form(self) -> ReplyForm | None:
        with suppress(Skip):
            return self._model.chat.reply_form
        return None

    @lazy
    def _call_openers(self) -> list[str]:
        """Only tags: a bare brace opens a call in some formats, and any JSON answer."""
        openers = self._form.calls.openers if self._form and self._form.calls else ()
        return [found[0] for opener in openers if (found := self._format.tag.search(opener))]

    @lazy
    def _prefills(self) -> set[str]:
        """What serving may put behind the header, with thinking on or off."""
        settings = [{}, *({name: on} for name in _SWITCHES for on in (True, False))]
        prompts = (self._format.renderer.attempt(Chat(examples.ONE_TURN, arguments=each)) or "" for each in settings)
        header = self._layout.norms.header.strip() or "\0"
        return {squeezed(prompt.rpartition(header)[2]) for prompt in prompts if header in prompt}

    def of_chat(self, chat: Chat, text: str) -> Iterator[Trouble]:
        """`text` is the rendered chat."""
        for said in (each.get("content") for each in chat.messages if each["role"] == "assistant"):
            if isinstance(said, str) and any(tag in said for tag in self._call_openers) and said.strip() in text:
                yield from self._of_calls(text[: text.index(said.strip())], said)
        calling = [number for number, message in enumerate(chat.messages) if message.get("tool_calls")]
        if not calling or "tools" not in self._format.features:
            return
        offered = str([chat.tools, *(texts_in(each.get("content")) for each in chat.messages[: calling[0]])])
        for function in functions_of(chat.messages[calling[0]]["tool_calls"]):
            if str(function.get("name")) not in offered:
                yield "undefined-tool", f"a call of {function.get('name')}"
        header = self._layout.norms.header
        if calling[-1] == len(chat.messages) - 1 and self._form and self._form.calls and header in text:
            yield from self._parses_back(chat, *text.rpartition(header))

    def _parses_back(self, chat: Chat, prompt: str, header: str, reply: str) -> Iterator[Trouble]:
        functions = functions_of(chat.messages[-1]["tool_calls"])
        meant = Parsed(
            calls=tuple(
                Call(str(each.get("name")), parsed_arguments(each.get("arguments") or {})) for each in functions
            )
        )
        got = self._parsed(prompt + header, reply, chat.tools)
        are_objects = all(isinstance(call.arguments, dict) for call in (*meant.calls, *got.calls))
        if got.calls and are_objects and chat.tools and difference_in_calls(meant, got):
            yield "parse-back", f"(the row means) {meant} | (a server reads) {Parsed(calls=got.calls)}"[:400]

    def _parsed(self, prompt: str, reply: str, tools: Tools) -> Parsed:
        assert self._form
        for end in self._layout.norms.end_texts:
            reply = reply.partition(end)[0]
        return Parsed.of_deltas(parse(self._form, prompt[-_TAIL:], [reply], tools))

    def may_apply(self, text: str) -> bool:
        return any(sign in text for sign in ("</", *(self._format.think_tags or ()), *self._call_openers))

    def of_ids(self, row: Spelled, labels: list[int] | None) -> Iterator[Trouble]:
        tags = self._format.think_tags
        has_reasoning, has_calls = (
            bool(tags and tags[1] in row.text),
            any(tag in row.text for tag in self._call_openers),
        )
        if not (has_reasoning or has_calls or (labels and "</" in row.text)):
            return
        for reply in self._layout.replies(row):
            start = row.place_of(reply.start)
            text = row.text[start : row.place_of(reply.stop)]
            if tags and has_reasoning:
                yield from self._of_reasoning(row, labels, reply, text, *tags)
            if has_calls and reply.is_closed and any(tag in text for tag in self._call_openers):
                yield from self._of_calls(row.text[:start], text)
            if labels:
                yield from self._mask_cuts_no_tag(row, labels, reply)

    def _of_reasoning(
        self, row: Spelled, labels: list[int] | None, reply: Reply, text: str, opener: str, closer: str
    ) -> Iterator[Trouble]:
        if closer not in text:
            return
        before = text[: text.index(closer)]
        header = row.text[row.place_of(reply.header) : row.place_of(reply.start)]
        if before.strip() and opener not in header + before:
            yield "reasoning-unopened", excerpt(text, len(before))
        at = row.token_at(row.place_of(reply.start) + len(before))
        is_masked = labels and labels[at] == IGNORED and any(label != IGNORED for label in labels[at : reply.stop])
        if labels and is_masked and not any(each.startswith(squeezed(before + closer)) for each in self._prefills):
            yield "reasoning-end-masked", with_mask(self._layout.norms.view, row.ids, labels, at)

    def _of_calls(self, prompt: str, reply: str) -> Iterator[Trouble]:
        # A parser looks for calls only where tools are offered. Which ones, a rendered row no longer says.
        calls = self._parsed(prompt, reply, [{"name": ""}]).calls
        has_broken_json = any(not isinstance(call.arguments, dict) for call in calls)
        if has_broken_json or (not calls and reply.lstrip().startswith(tuple(self._call_openers))):
            yield "call-unreadable", excerpt(reply)
        elif calls and calls[0].name not in prompt and "tools" in self._format.features:
            yield "undefined-tool", f"a call of {calls[0].name}"

    def _mask_cuts_no_tag(self, row: Spelled, labels: list[int], reply: Reply) -> Iterator[Trouble]:
        """A result that is masked inside a reply begins and ends between tags."""
        start = row.place_of(reply.start)
        for tag in _TAG.finditer(row.text, start, row.place_of(reply.stop)):
            # A token at either edge may hold text from outside the tag, which may be masked otherwise.
            first, last = row.token_at(tag.start()), row.token_at(tag.end() - 1)
            first += row.place_of(first) < tag.start()
            last -= row.stops[last] > tag.end()
            for before, at in pairwise(range(first, last + 1)):
                if (labels[before] == IGNORED) != (labels[at] == IGNORED):
                    yield "mask-inside-tag", with_mask(self._layout.norms.view, row.ids, labels, at)
                    return
