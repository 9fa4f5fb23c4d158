"""Learn the headers and the ends of turns, from what stands between the messages of plain chats."""

import re
from collections.abc import Sequence
from typing import Any

from pytest_tokcheck.conversations import examples as e
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.core.display import common_length
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.prompts.tags import AddedTokens, between, is_spelt_as_closer, shared_start, tag_pattern

CALL = e.call("tide_table", {"harbour": "Fremantle"})
CALLED = (*e.ONE_TURN, e.calling(CALL))
ROUND = (*CALLED, e.result_of(CALL, e.TIDE_RESULT))
_GLYPHS = re.compile(r"(?=\S*[^\w\s]\S*[^\w\s])\S{3,}")  # a word with two signs or more


class TurnProbe:
    def __init__(self, renderer: Renderer, added: AddedTokens) -> None:
        self.renderer = renderer
        self.added = added
        self.two_turns = self.text(e.TWO_TURNS, asks=True)
        self.plain_prompt = self.text(e.ONE_TURN, asks=True)
        self.round = self.text(ROUND, asks=True, tools=e.TOOLS)
        self.opening = self.two_turns.partition(e.QUESTION)[0]
        self.before_reply = between(self.two_turns, e.QUESTION, e.ANSWER) or ""
        self.before_question = between(self.two_turns, e.ANSWER, e.FOLLOW_UP) or ""
        self.prompt_tail = between(self.plain_prompt, e.QUESTION) or ""
        self.after_last_question = between(self.text(e.ONE_TURN), e.QUESTION) or ""
        self.after_last_reply = between(self.text(e.ANSWERED), e.ANSWER)
        self.has_turns = between(self.two_turns, e.QUESTION, e.ANSWER) is not None and e.FOLLOW_UP in self.two_turns
        self._gap = self.before_reply or self.prompt_tail

    def text(self, messages: Sequence[Message], *, asks: bool = False, tools: Any = None, **arguments: Any) -> str:
        return self.renderer.attempt(Chat(messages, asks, tools, arguments)) or ""

    @lazy
    def tag(self) -> re.Pattern[str]:
        written = "\n".join((self.renderer.source.text, *self.renderer.tokens.values(), self.two_turns, self.round))
        written += self.text((*e.ONE_TURN, e.reasoned(e.ANSWER, e.THOUGHT))) + self.text(CALLED, tools=e.TOOLS)
        known = [token for token in self.added.ids if token in written]
        return tag_pattern([*known, *self._unlisted_tags(tag_pattern(known))])

    def _unlisted_tags(self, listed: re.Pattern[str]) -> list[str]:
        """Without a tokenizer: signs that end the last reply and the earlier one, and then those that open a turn."""
        end = (self.after_last_reply or "").strip()
        if not _GLYPHS.fullmatch(end) or listed.search(end) or not self.before_question.lstrip().startswith(end):
            return []
        first, second = (gap.strip().removeprefix(end).lstrip() for gap in (self.before_reply, self.before_question))
        opener = re.sub(r"\w+$", "", first[: common_length(first, second)]).strip()
        return [end, opener] if _GLYPHS.fullmatch(opener) and not listed.search(opener) else [end]

    def tags_in(self, text: str | None) -> list[str]:
        return self.tag.findall(text or "")

    def _shared(self, first: str, second: str) -> str:
        return shared_start(first, second, self.tag)

    def _pieces(self, header: str) -> list[str]:
        """Each tag with the word behind it, and each word with the signs before it."""
        return [piece.strip() for piece in re.findall(rf"(?:{self.tag.pattern})\w*|[^\w\s<]*[ ]?\w+", header)]

    def _only_of_replies(self, text: str) -> list[str]:
        return [piece for piece in self._pieces(text) if piece not in self.before_question]

    # Headers

    @lazy
    def _always_written(self) -> str:
        """Behind a question, with a generation prompt or without."""
        return min(
            self._shared(self._gap, self.after_last_question), self._shared(self._gap, self.prompt_tail), key=len
        )

    @lazy
    def user_end(self) -> str:
        always = self._always_written
        if always.strip() in self.before_question and not self._opens_turns(always.strip()):
            return always
        first = self.tag.match(always.lstrip())
        rest = always.lstrip()[first.end() :] if first else ""
        if first and rest.strip() and self._closes_turns(first[0]):
            return always.removesuffix(rest)  # The header behind it is written unasked.
        later = self._pieces(self._gap[len(always) :])
        has_header = any(piece in self.prompt_tail for piece in later) and not self._only_of_replies(rest)[1:]
        return always if later and (has_header or not first) and self._is_an_end(always) else ""

    def _is_an_end(self, text: str) -> bool:
        """A reasoning block may follow a header that is written unasked. That header also ends a call's result."""
        after_result = between(self.round, e.TIDE_RESULT) or ""
        return is_spelt_as_closer(text.strip()) or not text.strip() or text.strip() not in after_result

    def _opens_turns(self, tag: str) -> bool:
        start = self.opening.lstrip().removeprefix(self.renderer.tokens.get("bos_token") or "\0").lstrip()
        return bool(tag) and (start.startswith(tag) or self.tags_in(self.opening)[-1:] == [tag])

    def _closes_turns(self, tag: str) -> bool:
        return (tag in self.before_question and not self._opens_turns(tag)) or (
            is_spelt_as_closer(tag) and tag not in self.before_question
        )

    @property
    def header_is_optional(self) -> bool:
        return not self._always_written.removeprefix(self.user_end).strip()

    @lazy
    def whole_header(self) -> str:
        """With the reasoning tags or the channel that may follow the role."""
        of_history = self._gap[len(self.user_end) :]
        shared = self._shared(self._gap, self.prompt_tail)[len(self.user_end) :]
        names_the_role = self._only_of_replies(shared) or not self._only_of_replies(of_history)
        return (shared if shared.strip() and names_the_role else of_history).lstrip()

    @lazy
    def reply_opener(self) -> str:
        return next(iter(self._only_of_replies(self.whole_header) or self._pieces(self.whole_header)), "")

    @lazy
    def user_header(self) -> str:
        return (self.before_question.partition(self.reply_end)[2] if self.reply_end else self.before_question).lstrip()

    @lazy
    def user_opener(self) -> str:
        pieces = self._pieces(self.user_header)
        own = [piece for piece in pieces if piece not in self.before_reply] or pieces
        return own[-1] if own and own[-1] in self.opening else ""

    @lazy
    def turn_opener(self) -> str:
        first, second = (self.tag.match(opener) for opener in (self.reply_opener, self.user_opener))
        return first[0] if first and second and first[0] == second[0] else ""

    # Ends

    @lazy
    def reply_end(self) -> str:
        tags = [tag for tag in self.tags_in(self.before_question) if tag != self.reply_opener]
        closes_questions = [tag for tag in tags if tag in self.tags_in(self.user_end)]
        closes_last = [tag for tag in tags if tag in self.tags_in(self.after_last_reply) and self._may_close(tag)]
        comes_first = [tag for tag in tags[:1] if self._may_close(tag) and (tags[1:] or tag not in self.opening)]
        return next(iter((*reversed(closes_questions), *reversed(closes_last), *comes_first)), "")

    def _may_close(self, tag: str) -> bool:
        if is_spelt_as_closer(tag) or tag == self.renderer.tokens.get("eos_token"):
            return True
        ends_a_turn = self.opening.endswith(self.before_question) and self.before_question.lstrip().startswith(tag)
        return not self._opens_turns(tag) and (tag not in self.opening or ends_a_turn) and tag not in self.whole_header

    @lazy
    def last_reply_end(self) -> str:
        tags = self.tags_in(self.after_last_reply)
        return self.reply_end if self.reply_end in tags or not tags or tags[0] in self.whole_header else tags[0]
