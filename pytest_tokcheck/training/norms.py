"""What a sound row looks like for one model, learnt once, and the rules that rows of every form share.

A rule names a kind of trouble. The data suite says what each kind means.
"""

import re
from collections.abc import Iterator

from pytest_tokcheck.backends.trl_version import trl_looks_for_a_bos
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, excerpt
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.tags import SPECIAL_TOKEN_SHAPE
from pytest_tokcheck.training.forms import Trouble

TRL_LENGTH = 1024  # SFTConfig.max_length by default
# A reply that ends in any family's end-of-turn token has it as text, unless the vocabulary has it too.
END_OF_TURN_TEXT = re.compile(r"(</s>|<eos>|<[|｜]?(?:im_end|eot_id|eom_id|end|end[_▁]?of[_▁]?\w+)[|｜]?>)\s*\Z")
# How people mark the parts of an example without a template.
_ROLE_LABEL = r"(?:^|\n|#|\s\s)[#*\[< ]*(?i:{})[*\]> ]*(?::|\n)"
_TURN_LABEL = re.compile(_ROLE_LABEL.format("user|human|instruction|question|q|assistant|bot|gpt|response|answer"))
_OPEN_ANSWER = re.compile(_ROLE_LABEL.format("assistant|response|answer") + r"\s*\Z")


class Norms:
    def __init__(self, model: Model, limit: int | None = None) -> None:
        self.view = view = model.tokenizer.view
        self.seq2seq = model.kind == "seq2seq"
        self.is_chat = model.chat.exists and not self.seq2seq
        self.limit = limit or model.options.max_length or _context(model)
        self.adds_bos = view.wrapping[0][:1] if not self.seq2seq else []
        self.bos = self.adds_bos  # what a row must start with
        self._bos_text = model.tokenizer.special_tokens.get("bos_token", "")
        self._trainer_looks_for_bos = trl_looks_for_a_bos()
        self.header = self.next_turn = ""  # the text before a reply, and before a user's turn
        self.inner_tags: set[str] = set()  # which stand inside a reply, and open no turn
        self.end_texts = [*model.config.stop_strings]
        if self.is_chat:
            self._learn_format(model)
        stops = (n for n in model.stops.ids if n in model.chat.control_ids or not self.is_chat)
        self.ends = frozenset((*model.stops.end_of_turn_ids, *stops))
        self.end_texts += map(view.piece, self.ends)
        self.pad, self.eos = (model.tokenizer.special_id(name) for name in ("pad_token", "eos_token"))
        self.eos_text = model.tokenizer.special_tokens.get("eos_token", "")
        self.end_of_turn_ids, self.stop_ids = model.stops.end_of_turn_ids, model.stops.ids
        # What may stand between two chats in one row.
        self.separators = {self.pad, self.eos, *self.stop_ids, *self.ends, *self.bos, *self.adds_bos}
        self.closes_last_reply = not self.is_chat or model.chat.ending.kind in ("token", "text")

    def _learn_format(self, model: Model) -> None:
        view, ending = self.view, model.chat.ending
        prompt, chat_format = model.chat.renderer.need(Chat(examples.ONE_TURN), "a plain chat"), model.chat.format
        self.header = chat_format.reply_header or chat_format.user_end.strip(" ")
        after = chat_format.before_question
        closer = chat_format.tag.search(after) if ending.kind in ("token", "text") else None
        self.next_turn = after[closer.end() :].strip() if closer else ""
        self.end_texts += [text for text in (ending.spelling, closer and closer[0]) if text]
        calls = (tag for tag, block in chat_format.inner_blocks.items() if block.name == "tool-call")
        self.inner_tags = {*(chat_format.think_tags or ()), *calls}
        first = view.encode(prompt)[:1]
        # SmolLM2 calls the opener of every turn its BOS, which says nothing about how a row starts.
        is_bos = first == [model.tokenizer.special_id("bos_token")] and not self.header.startswith(view.piece(first[0]))
        self.bos = first if is_bos else []

    def show_end(self, ids: list[int]) -> str:
        return f"... {self.view.show(ids[-5:])}"

    def added_before(self, text: str) -> list[int]:
        """What the trainer puts before the ids of a text."""
        has_its_own = self._bos_text and text.startswith(self._bos_text)
        return [] if has_its_own and self._trainer_looks_for_bos else self.adds_bos

    def of_length(self, length: int) -> Iterator[Trouble]:
        if self.limit and length > self.limit:
            yield "too-long", f"{length:,} tokens"
        elif length > TRL_LENGTH:
            yield "over-default", f"{length:,} tokens"

    def of_start(self, ids: list[int], added: list[int]) -> Iterator[Trouble]:
        """`added` is what the trainer will put before `ids`."""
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

    def of_inner_bos(self, ids: list[int]) -> Iterator[Trouble]:
        """Behind an end-of-turn token, a BOS starts another chat or turn."""
        for bos in self.bos or self.adds_bos:
            for at in range(2, len(ids)) if ids.count(bos) > 1 and bos not in (self.pad, self.eos) else ():
                before = (
                    [n for n in ids[max(0, at - 4) : at] if self.view.decode([n]).strip()] if ids[at] == bos else []
                )
                if before and before[-1] not in self.separators:
                    yield "inner-bos", self.view.show_near(ids, at, 6)
                    return

    def of_seam(self, prompt_ids: list[int], ids: list[int]) -> Iterator[Trouble]:
        ids = ids[1:] if ids[:1] == self.adds_bos != prompt_ids[:1] else ids
        if ids[: len(prompt_ids)] != prompt_ids[: len(ids)]:
            at = common_length(prompt_ids, ids)
            alone, joined = (self.view.show(each[max(0, at - 1) : at + 3]) for each in (prompt_ids, ids))
            yield "seam", f"(the prompt) {alone} | (the row) {joined}"

    def spelled_end(self, text: str, ids: list[int]) -> Trouble | None:
        for end in self.ends:
            role_token = self.view.piece(end)
            if text.count(role_token) > ids.count(end):
                return "as-text", f"{excerpt(text, text.rindex(role_token), 60)} ends in {self.show_end(ids)}"
        return None

    def is_prose(self, text: str) -> bool:
        """Whether it has no mark of any chat format, as the text of continued pretraining."""
        for token in filter(None, (self.eos_text, *map(self.view.piece, self.adds_bos))):
            text = text.replace(token, "\n")
        return not (SPECIAL_TOKEN_SHAPE.search(text) or _TURN_LABEL.search(text) or re.search("[A-Z]{4}:", text))

    def of_answer_label(self, text: str) -> Iterator[Trouble]:
        if _OPEN_ANSWER.search(text[-80:].rstrip().removesuffix(self.eos_text)):
            yield "empty-reply", excerpt(text, len(text))

    def leaves_last_reply_open(self, text: str) -> bool:
        """In a format that writes nothing after the last reply."""
        if self.closes_last_reply or not self.header.strip():
            return False
        _, found, reply = text.rpartition(self.header.strip())
        ends = (*self.end_texts, self.eos_text, *map(self.view.piece, self.stop_ids))
        return bool(found) and not any(end in reply for end in ends if end)

    def open_reply(self, text: str, header: str, next_turn: str, *, last: bool) -> str | None:
        """The first reply without an end-of-turn token. `last`: whether the last reply needs one too."""
        if not self.closes_last_reply or not header:
            return None
        _, *replies = text.split(header)
        for number, rest in enumerate(replies, start=1):
            reply, follows, _ = rest.partition(next_turn) if next_turn else (rest, "", "")
            is_last = number == len(replies) and not follows
            # A template that always opens another reply leaves an empty one at the end.
            is_excused = is_last and (not last or (number > 1 and not reply.strip()))
            if not is_excused and not any(end in reply for end in self.end_texts):
                return reply
        return None


def _context(model: Model) -> int | None:
    declared = model.config.read(TOKENIZER_CONFIG).get("model_max_length")
    context = model.config.number("max_position_embeddings", "n_positions")
    return min((int(n) for n in (declared, context and context.value) if n and n < 10**9), default=None)
