"""Which of the vocabulary's ids end a reply of the chat format."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.tags import SPECIAL_TOKEN_SHAPE
from pytest_tokcheck.tokenizing.views import View


def is_control(view: View, token_id: int) -> bool:
    text = view.piece(token_id)
    return bool(text.strip()) and (token_id in view.added or SPECIAL_TOKEN_SHAPE.fullmatch(text) is not None)


@dataclass(frozen=True)
class Ending:
    """What the template writes after a reply.

    token: a special token of the vocabulary closes it. text: plain text does. next-role: nothing does, but the next
    turn opens with a special token. none: nothing does.
    """

    kind: Literal["token", "text", "next-role", "none"]
    text: str  # from the reply's last character to the next turn
    role_tokens: tuple[int, ...] = ()  # those in `text`; generation ends if any of them is a stop id
    end_of_turn: int | None = None  # the one that ought to be
    spelling: str = ""  # of the end-of-turn token


def role_tokens_in(view: View, text: str) -> list[tuple[int, int]]:
    """The position and id of each added token whose text stands in `text`, whether or not it encodes as one."""
    found = [
        (match.start(), -len(token.text), token.id)
        for token in view.added.values()
        if token.text.strip() and token.text in text
        for match in re.finditer(re.escape(token.text), text)
    ]
    kept, end = [], 0
    for start, negative_length, token_id in sorted(found):
        if start >= end:
            kept.append((start, token_id))
            end = start - negative_length
    return kept


def control_ids(view: View, text: str) -> list[int]:
    """The special tokens in a text. Some vocabularies hold theirs as ordinary entries, which are still one id."""
    found = dict(role_tokens_in(view, text))
    encoded = cache(lambda: set(view.encode(text)))
    for match in SPECIAL_TOKEN_SHAPE.finditer(text):
        token_id = view.id_of(match[0])
        if token_id is not None and match.start() not in found and token_id in encoded():
            found.setdefault(match.start(), token_id)
    return [found[position] for position in sorted(found)]


class Turns:
    def __init__(self, chat_format: ChatFormat, view: View) -> None:
        self._format = chat_format
        self._view = view
        chat_format.renderer.need(Chat(examples.ONE_TURN), "a plain chat")
        if chat_format.task:
            raise Inapplicable(f"the template is made for one task: it {chat_format.task}")
        self._prompt_tail = chat_format.prompt_tail
        self.prompt_role_tokens = control_ids(view, self._prompt_tail)
        self.user_role_tokens = control_ids(view, chat_format.after_last_question)[:1]
        if chat_format.user_end and chat_format.reply_end in chat_format.user_end:
            self.user_role_tokens = control_ids(view, chat_format.reply_end) or self.user_role_tokens

    def reply(self) -> Ending:
        form = self._format
        form.require("ends")
        return self._ending(form.after_last_reply, None if "headers" in form.unknown else form.before_question)

    def tool_call(self) -> Ending | None:
        """None if the template writes no calls."""
        last, earlier = self._format.after_call, self._format.call_to_result
        if last is None:
            return None
        last = self._without_header(last)
        role_tokens = control_ids(self._view, last)
        reply = self.reply()
        if reply.kind == "next-role" and earlier is not None:
            role_tokens = control_ids(self._view, earlier)
            opening = control_ids(self._view, earlier[common_length(last, earlier) :])
            return self._marked("next-role", earlier, role_tokens, opening[0]) if opening else None
        if reply.kind != "token":
            return None
        if not role_tokens:
            return Ending("none", last)
        return self._marked(
            "token", last, role_tokens, reply.end_of_turn if reply.end_of_turn in role_tokens else role_tokens[-1]
        )

    def _ending(self, last: str | None, earlier: str | None) -> Ending:
        closing = self._without_header(last) if last is not None else ""
        if last is None and earlier is not None:
            closing = earlier
        elif earlier is not None:
            # Phi-3 appends EOS after the last turn's end-of-turn token, so what both places share is the closing.
            # gpt-oss shares nothing: there, the last turn shows what the model writes.
            shared = self._format.shared_start(closing, earlier)
            if self._closes_turns(shared):
                closing = shared
        role_tokens = control_ids(self._view, closing)
        if role_tokens:
            closes_user = [role_token for role_token in role_tokens if role_token in self.user_role_tokens]
            special = [role_token for role_token in role_tokens if self._is_special(role_token)]
            shape = self._format.tag.match(closing.lstrip())
            plain_first = shape and not control_ids(self._view, shape[0]) and shape[0] in self._prompt_tail
            if not plain_first or closing.lstrip()[len(shape[0] if shape else "") :].startswith(
                self._view.piece(role_tokens[0])
            ):
                return self._marked("token", closing, role_tokens, (closes_user or special or role_tokens)[-1])
        if closing.strip():
            shape = self._format.tag.search(closing)
            return Ending("text", closing, spelling=shape[0] if shape else closing.strip().partition("\n")[0])
        opening = role_tokens_in(self._view, (earlier or "").lstrip())
        if earlier and opening and opening[0][0] == 0:
            return self._marked("next-role", earlier, [opening[0][1]], opening[0][1])
        return Ending("none", earlier or "")

    def _marked(self, kind: Literal["token", "next-role"], text: str, role_tokens: list[int], chosen: int) -> Ending:
        return Ending(kind, text, tuple(role_tokens), chosen, self._view.piece(chosen))

    def _is_special(self, token_id: int) -> bool:
        return token_id in self._view.added and self._view.added[token_id].special

    def _closes_turns(self, shared: str) -> bool:
        role_tokens = control_ids(self._view, shared)
        shape = self._format.tag.search(shared)
        return any(role_token in self.user_role_tokens for role_token in role_tokens) or bool(
            shape and shape[0] in self._prompt_tail
        )

    def _without_header(self, tail: str) -> str:
        """Some templates open another reply whatever add_generation_prompt says."""
        header = self._prompt_tail[len(self._format.user_end) :].lstrip()
        return tail.removesuffix(header) if self._format.reply_opener else tail
