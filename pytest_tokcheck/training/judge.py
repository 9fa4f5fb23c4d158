"""Which laws each kind of example gets."""

import re
from collections.abc import Iterator

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.training.chat_rows import ChatRules
from pytest_tokcheck.training.encoding import Encoded
from pytest_tokcheck.training.forms import Example, Ids, Messages, Prompt, Reading, Text, Trouble
from pytest_tokcheck.training.id_rows import is_cut, judge_ids
from pytest_tokcheck.training.layout import Layout
from pytest_tokcheck.training.norms import Norms
from pytest_tokcheck.training.preferences import judge_pair
from pytest_tokcheck.training.reply_laws import ReplyLaws
from pytest_tokcheck.training.text_rows import judge_text
from pytest_tokcheck.training.trainers import TrainerRows

_PRINTED_LIST = re.compile(
    r"\[\{'(?:type': '(?:text|image)|text': .{0,999}?'type': 'text|(?:role|from)': '\w+', '(?:content|value))"
)


class Judge:
    def __init__(self, model: Model, norms: Norms, trainer: TrainerRows | None) -> None:
        self._norms, self._trainer = norms, trainer
        self._chats = ChatRules(model, norms)
        self._layout = Layout(model, norms) if norms.is_chat else None
        self._replies = ReplyLaws(model, self._layout) if self._layout else None

    def row(self, reading: Reading, encoded: list[Encoded]) -> Iterator[Trouble]:
        first = encoded[0]
        yield from reading.troubles
        for each in encoded:
            yield from self._example(each)
            yield from self._of_replies(each)
        if reading.is_preference:
            yield from judge_pair(self._norms, *encoded)
        example = first.example
        if reading.cells and (
            not isinstance(example, Ids) or (example.source and not is_cut(self._norms, example, first.ids))
        ):
            yield from self._chats.judge_columns(reading.cells, "".join(each.text for each in encoded))

    def _of_a_prompt(self, given: Chat | str, encoded: Encoded) -> Iterator[Trouble]:
        norms = self._norms
        yield from (each for each in norms.of_length(len(encoded.ids)) if each[0] == "too-long")
        if isinstance(given, Chat):
            yield from self._chats.judge_content(given, encoded.text)
            if given.messages[-1]["role"] == "assistant":
                yield "prompt-has-reply", str(given)
        elif norms.is_chat and norms.header not in given:
            yield "prompt-unformatted", excerpt(given)
        else:
            yield from norms.of_start(encoded.ids, norms.added_before(given))

    def _of_replies(self, encoded: Encoded) -> Iterator[Trouble]:
        if not (self._replies and self._layout) or isinstance(encoded.example, Prompt):
            return
        if isinstance(encoded.example, Messages):
            yield from self._replies.of_chat(encoded.example.chat, encoded.text)
        elif self._replies.may_apply(encoded.text) and (not self._trainer or self._trainer.are_whole):
            yield from self._replies.of_ids(self._layout.spell(encoded.ids), encoded.labels)

    def _example(self, encoded: Encoded) -> Iterator[Trouble]:
        norms, example, trainer = self._norms, encoded.example, self._trainer
        if isinstance(example, Prompt):
            yield from self._of_a_prompt(example.given, encoded)
        elif isinstance(example, Messages):
            yield from self._chats.judge(example.chat, encoded.text, encoded.ids)
            if self._layout and _starts_with_space(example):
                yield from (t for t in self._layout.judge(self._layout.spell(encoded.ids)) if t[0] == "seam")
        elif isinstance(example, Text):
            yield from judge_text(norms, self._layout, example, encoded.ids)
        else:
            cut = is_cut(norms, example, encoded.ids)
            if trainer and not trainer.keeps_start and len(encoded.ids) == norms.limit:
                yield "start-cut", norms.view.show_near(encoded.ids, width=6)
                return
            is_whole = not trainer or trainer.are_whole
            troubles = judge_ids(norms, self._layout, example, encoded, is_whole=is_whole)
            # Ids from a plain prompt and completion were never meant to be a chat.
            is_plain = isinstance(example.source, Text) and example.source.prompt is not None
            yield from (("plain-pair", t[1]) if is_plain and t[0] in ("format", "prose") else t for t in troubles)
            if isinstance(example.source, Messages) and not cut:
                yield from self._chats.judge_content(example.source.chat, encoded.text)
        if "[{'" in encoded.text and (printed := _PRINTED_LIST.search(encoded.text)) and not _has_parts(example):
            yield "printed-list", excerpt(encoded.text, printed.start())
        if encoded.prompt and not norms.seq2seq:
            yield from norms.of_seam(encoded.prompt_ids, encoded.ids)


def _starts_with_space(example: Messages) -> bool:
    """Only such a reply can merge with its header."""
    texts = (message.get("content") for message in example.chat.messages if message["role"] == "assistant")
    return any(isinstance(text, str) and text[:1].isspace() for text in texts)


def _has_parts(example: Example) -> bool:
    chat = example.source if isinstance(example, Ids) else example
    return isinstance(chat, Messages) and any(isinstance(each.get("content"), list) for each in chat.chat.messages)
