"""What is wrong with one row. Each rule names a kind of trouble; suites/data.py says what each kind means."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pytest_tokcheck.data.forms import Ids, Text
from pytest_tokcheck.display import common_length, excerpt, quote
from pytest_tokcheck.inputs import chats
from pytest_tokcheck.inputs.chats import Chat
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.config import TOKENIZER_CONFIG
from pytest_tokcheck.model.turns import MARKER_SHAPE, THINK_TAG, between

IGNORED = -100  # the label that the loss skips
TRL_LENGTH = 1024  # SFTConfig.max_length by default
# A reply that ends in any family's end marker has it as text, unless the vocabulary has it too.
_END_MARKER = re.compile(r"(</s>|<eos>|<[|｜]?(?:im_end|eot_id|eom_id|end|end[_▁]?of[_▁]?\w+)[|｜]?>)\s*\Z")

Trouble = tuple[str, str]  # its kind, and the evidence


class Rules:
    def __init__(self, model: Model) -> None:
        self.view = view = model.view
        self.seq2seq = model.kind == "seq2seq"
        self.is_chat = bool(model.copies) and not self.seq2seq
        self.limit = model.options.max_length or _context(model)
        self.eos, self.pad = model.role_id("eos_token"), model.role_id("pad_token")
        self.adds_bos = view.wrapping[0][:1] if not self.seq2seq else []
        self.bos, self.header, self.next_turn = self.adds_bos, "", ""
        ends = [*model.terminators, *(n for n in model.stop_ids.ids if n in model.markers or not self.is_chat)]
        self.end_texts = [*model.config.stop_strings]
        if self.is_chat:
            self._learn_format(model)
        self.ends = frozenset(ends)
        self.markers = frozenset(model.markers)
        self.known_roles = {"system", "user", "assistant", "tool", "developer"} | set(
            re.findall(r"""['"](\w+)['"]""", str(model.template.sources) if self.is_chat else "")
        )
        # Decoded ids lack the whitespace that markers strip, and SentencePiece adds some, so they are compared without.
        self.packed_header, self.packed_next_turn = _packed(self.header), _packed(self.next_turn)
        self.end_texts += [view.piece(n) for n in self.ends]
        self.closes_last_reply = not self.is_chat or model.ending.kind in ("token", "text")
        self.eos_stops = self.eos in model.stop_ids.ids
        special = sorted(
            {t.text for t in view.added.values() if t.special} | set(filter(None, map(view.piece, self.ends))), key=len
        )
        self.special = frozenset(special)
        self.special_starts = re.compile("|".join(map(re.escape, {text[:2] for text in special})) or "(?!)")
        self.special_lengths = sorted({len(text) for text in special})

    def _learn_format(self, model: Model) -> None:
        """Find the text before a reply and before a user's turn."""
        template, view, ending = model.template, self.view, model.ending
        whole, prompt = (
            template.need(Chat(chats.TWO_TURNS), "a plain chat"),
            template.need(Chat(chats.ONE_TURN), "a plain chat"),
        )
        gap, tail = between(whole, chats.QUESTION, chats.ANSWER) or "", between(prompt, chats.QUESTION) or ""
        lead = THINK_TAG.split(gap[: common_length(gap, tail)] or gap)[0]
        closer = MARKER_SHAPE.search(lead)
        self.header = lead[closer.end() :].lstrip() if closer and lead[closer.end() :].strip() else lead.strip(" ")
        after = between(whole, chats.ANSWER, chats.FOLLOW_UP) or ""
        closer = MARKER_SHAPE.search(after) if ending.kind in ("token", "text") else None
        self.next_turn = after[closer.end() :].strip() if closer else ""
        first = view.encode(prompt)[:1]
        # SmolLM2 calls the opener of every turn its BOS, which says nothing about how a row starts.
        self.bos = (
            first if first == [model.role_id("bos_token")] and not self.header.startswith(view.piece(first[0])) else []
        )
        self.end_texts += [text for text in (ending.spelling, closer and closer[0]) if text]

    def of_chat(self, chat: Chat, text: str, ids: list[int]) -> Iterator[Trouble]:
        replies = 0
        for message in chat.messages:
            content, is_reply = _text_of(message.get("content")), message["role"] == "assistant"
            replies += is_reply
            if message["role"] not in self.known_roles:
                yield "role", quote(message["role"])
            elif isinstance(message.get("content"), list) and "'type': " in text:
                yield "python-value", excerpt(text, text.index("'type': "))
            elif content.strip() not in text and not _is_written(THINK_TAG.split(content)[-1].strip(), text):
                yield "dropped", f"{message['role']}: {excerpt(content)}"
            if marker := self._control_text(content):
                yield "control-text", excerpt(content, content.index(marker))
            elif is_reply and content.rstrip().endswith(">") and (found := _END_MARKER.search(content)):
                yield (
                    "as-text",
                    f"{excerpt(content, len(content))} ends in {self.view.show(self.view.encode(found[1]))}",
                )
            if calls := message.get("tool_calls"):
                yield from _of_calls(calls, text)
            elif is_reply and not content.strip():
                yield "empty-reply", str(chat)
        names: Iterator[Any] = (
            tool.get("function", tool) if isinstance(tool, dict) else {} for tool in chat.tools or ()
        )
        if name := next(
            (str(f["name"]) for f in names if isinstance(f, dict) and "name" in f and str(f["name"]) not in text), None
        ):
            yield "dropped", f"the tool {name}"
        if not replies:
            yield "no-reply", str(chat)
        elif (
            self.closes_last_reply
            and self.ends
            and self.markers.isdisjoint(ids[-12:])
            and chat.messages[-1]["role"] == "assistant"
        ):
            yield "template-end", self._end(ids)
        yield from self._of_length(len(ids))

    def of_text(self, row: Text, ids: list[int]) -> Iterator[Trouble]:
        """`ids` are without the special tokens that encoding adds."""
        text = row.text
        formatted = self.is_chat and self.header in text
        yield from self._of_length(len(ids) + len(self.adds_bos))
        if self.seq2seq:
            return
        if row.has_empty_reply:
            yield "empty-reply", excerpt(text, len(text))
        if self.is_chat and not formatted:
            yield "plain-pair" if row.is_pair else "format", excerpt(text)
        if formatted or not self.is_chat:
            yield from self._of_start(ids, self.adds_bos)
        if spelled := self._spelled(text, ids):
            yield spelled
        elif (
            formatted
            and (reply := self._open_reply(text, self.header, self.next_turn, last=not row.is_pair)) is not None
        ):
            yield "no-end", excerpt(reply, len(reply))
        elif (row.is_pair or not self.is_chat) and not text.rstrip().endswith(tuple(self.end_texts)):
            found = _END_MARKER.search(text)
            yield "as-text" if found else "trainer-ends" if row.is_pair else "no-eos", excerpt(text, len(text))

    def of_ids(self, row: Ids, ids: list[int], text: str) -> Iterator[Trouble]:
        """`ids` are the row's without padding, and `text` is their decoding."""
        labels = row.labels or row.ids
        if self.seq2seq:
            if row.labels and self.ends.isdisjoint(row.labels):
                yield "no-end", self._end([n for n in row.labels if n != IGNORED])
            return
        if len(labels) != len(row.ids):
            yield "labels", f"{len(labels)} labels for {len(row.ids)} ids"
            return
        if labels != row.ids and any(label != n for label, n in zip(labels, row.ids, strict=True) if label != IGNORED):
            yield "labels", f"ids {row.ids[-6:]}, labels {labels[-6:]}"
            return
        yield from self._of_start(ids, [])
        yield from self._of_length(len(ids))
        # A trainer cuts at a round length, or at the model's.
        cut = len(ids) == self.limit or (not len(ids) % 128 and len(ids) == len(row.ids))
        packed = _packed(text)
        open_reply = packed if self.ends.isdisjoint(ids) else None
        if self.is_chat:
            open_reply = self._open_reply(packed, self.packed_header, self.packed_next_turn, last=True)
        if spelled := self._spelled(text, ids):
            yield spelled
        elif labels.count(IGNORED) == len(labels):
            yield "no-label", self._end(ids)
        elif self.is_chat and self.packed_header not in packed:
            yield "cut" if cut else "format", excerpt(text)
        elif open_reply is not None:
            yield (
                "cut" if cut else "no-end",
                self._end(ids) if packed.endswith(open_reply) else excerpt(open_reply, len(open_reply)),
            )
        elif (masked := self._masked_end(row.ids, labels)) is not None:
            yield (
                "masked",
                f"... {self.view.show(row.ids[masked - 1 : masked + 1])} with labels {labels[masked - 1 : masked + 1]}",
            )
        elif (
            self.is_chat
            and self.closes_last_reply
            and (last := self._last_end(row.ids)) is not None
            and labels[last] == IGNORED
            and text.rfind(self.view.piece(row.ids[last])) > text.rfind(self.header.strip())
        ):
            yield (
                "masked",
                f"... {self.view.show(row.ids[last - 1 : last + 1])} with labels {labels[last - 1 : last + 1]}",
            )

    def _last_end(self, ids: list[int]) -> int | None:
        """Where the last turn is closed, before any padding with the same id."""
        return next(
            (at for at in range(len(ids) - 1, 0, -1) if ids[at] in self.ends and not self._follows_end(ids, at)), None
        )

    def _end(self, ids: list[int]) -> str:
        return f"... {self.view.show(ids[-5:])}"

    def _control_text(self, content: str) -> str | None:
        """One search for each of a few beginnings, since a vocabulary can have thousands of special tokens."""
        for start in self.special_starts.finditer(content):
            for length in self.special_lengths:
                if (text := content[start.start() : start.start() + length]) in self.special:
                    return text
        return None

    def _of_length(self, length: int) -> Iterator[Trouble]:
        if length > TRL_LENGTH or (self.limit and length > self.limit):
            yield "too-long" if self.limit and length > self.limit else "over-default", f"{length:,} tokens"

    def _of_start(self, ids: list[int], added: list[int]) -> Iterator[Trouble]:
        bos = self.bos or self.adds_bos
        leading = [n for n in ids[:3] if n in bos or self.view.piece(n).strip()] if bos and ids[:1] == bos else ids[:2]
        if bos and leading[:2] == bos * 2:
            yield "double-bos", self.view.show_near(ids, width=4)
        elif added and ids[:1] == added:
            yield "trainer-bos", self.view.show_near(added + ids, width=4)
        elif self.bos and (added or ids[:1]) != self.bos:
            yield "no-bos", self.view.show_near(ids, width=4)
        elif self.is_chat and not bos and len(ids) > 1 and ids[0] == ids[1] and ids[0] in self.view.added:
            yield "double-bos", self.view.show_near(ids, width=4)

    def _spelled(self, text: str, ids: list[int]) -> Trouble | None:
        for end in self.ends:
            marker = self.view.piece(end)
            if text.count(marker) > ids.count(end):
                return "as-text", f"{excerpt(text, text.rindex(marker), 60)} ends in {self._end(ids)}"
        return None

    def _open_reply(self, text: str, header: str, next_turn: str, *, last: bool) -> str | None:
        """The first reply without a terminator."""
        if not self.closes_last_reply or not header:
            return None
        _, *replies = text.split(header)
        for number, reply in enumerate(replies, start=1):
            is_last = number == len(replies) and not (next_turn and next_turn in reply)
            reply = reply.partition(next_turn)[0] if next_turn else reply
            # A template that always opens another reply leaves an empty one at the end.
            if not any(end in reply for end in self.end_texts) and not (
                is_last and (not last or (number > 1 and not reply.strip()))
            ):
                return reply
        return None

    def _masked_end(self, ids: list[int], labels: list[int]) -> int | None:
        """Where a terminator has no label, though the token before it has."""
        for end in self.ends:
            at = 0
            with suppress(ValueError):
                while at := ids.index(end, at + 1):
                    if labels[at] == IGNORED != labels[at - 1] and not self._follows_end(ids, at):
                        return at
        return None

    def _follows_end(self, ids: list[int], at: int) -> bool:
        """Padding with the terminator's id, after the line break that follows the real one."""
        before = (n for n in reversed(ids[max(0, at - 4) : at]) if self.view.decode([n]).strip())
        return next(before, None) in self.ends


def _packed(text: str) -> str:
    return "".join(text.split())


def _is_written(content: str, text: str) -> bool:
    """Some templates write a tool's result as a JSON string."""
    return content in text or json.dumps(content, ensure_ascii=False)[1:-1] in text or json.dumps(content)[1:-1] in text


def _context(model: Model) -> int | None:
    declared = model.config.read(TOKENIZER_CONFIG).get("model_max_length")
    context = model.config.number("max_position_embeddings", "n_positions")
    return min((int(n) for n in (declared, context and context.value) if n and n < 10**9), default=None)


def _text_of(content: Any) -> str:
    """For content in parts, the longest text."""
    if isinstance(content, list):
        return max((str(part.get("text") or "") for part in content if isinstance(part, dict)), key=len, default="")
    return content if isinstance(content, str) else ""


def _of_calls(calls: Any, text: str) -> Iterator[Trouble]:
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict):
            continue
        arguments = function.get("arguments")
        if isinstance(arguments, str) and '"' in arguments and quote(arguments)[:40] in text:
            yield "string-arguments", excerpt(text, text.index(quote(arguments)[:40]))
        elif str(function.get("name")) not in text:
            yield "dropped", f"the call of {function.get('name')}"
