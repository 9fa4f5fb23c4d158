"""One description of a chat format. An empty text is a fact that is absent, and `unknown` has those not learned."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.prompts.tags import shared_start

Fact = Literal["headers", "ends", "reasoning", "calls", "results", "media"]
MEDIA = ("image", "image_url", "audio", "input_audio", "video")


@dataclass(frozen=True)
class Block:
    closer: str
    name: str  # of what it holds, for a key


@dataclass(frozen=True)
class ChatFormat:
    renderer: Renderer
    tag: re.Pattern[str]  # matches each of its tags
    added_tokens: frozenset[str]
    task: str | None  # what a template that is not for chats does, as a transcriber's or a guard's
    features: frozenset[str]  # what it is made to take
    unknown: Mapping[Fact, str]  # and why

    # What it writes around the messages of a plain chat
    plain_prompt: str
    prompt_tail: str  # behind the question
    after_last_question: str  # without a generation prompt
    before_reply: str  # between a question and its reply
    before_question: str  # between that reply and the next question
    after_last_reply: str | None  # None if that reply is not written as it was given

    # Headers
    user_end: str
    reply_header: str  # without the reasoning tags that may follow
    user_header: str
    reply_opener: str  # the part of the header that names the role
    user_opener: str
    turn_opener: str  # the tag that opens the turns of all roles, as ChatML's does
    header_is_optional: bool  # False where the generation prompt is written unasked, as [/INST] is

    # Ends
    reply_end: str  # the tag that closes a reply which a question follows
    last_reply_end: str  # what the model writes. gpt-oss has another tag for that.
    reply_ends: frozenset[str]  # of each kind of reply
    part_ends: tuple[str, ...]  # of a part of a reply that has a header of its own, such as its reasoning
    closes_every_turn: bool

    # Inside a turn
    think_tags: tuple[str, str] | None
    around_reasoning: str  # all that it writes in a reply with reasoning
    blocks: Mapping[str, Block]  # by their opening tags
    after_call: str | None  # behind the last argument of a last reply
    call_to_result: str | None
    before_result: str
    opens_after_result: bool  # False where the reply goes on in the same turn
    closes_calls: bool  # as it closes a reply
    has_python_calls: bool
    placeholder_texts: Mapping[str, str]  # by the type of a part: what one of them adds to a prompt
    placeholders: Mapping[str, str]  # the piece of that by which they can be counted

    prose: tuple[str, ...]  # its own text

    def require(self, *facts: Fact) -> None:
        for fact in facts:
            if fact in self.unknown:
                raise Skip(f"the format's {fact} could not be learned, because {self.renderer} {self.unknown[fact]}")

    def shared_start(self, first: str, second: str) -> str:
        return shared_start(first, second, self.tag)

    @property
    def think_tag(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.think_tags or ())) or "(?!)")

    def is_inside_reasoning(self, text: str) -> bool:
        return bool(self.think_tags) and self.think_tag.findall(text)[-1:] == list(self.think_tags or ())[:1]

    @property
    def has_own_header(self) -> bool:
        """False where one tag, such as [/INST], both ends a question and opens the reply."""
        return self.header_is_optional or bool(self.user_end.strip())

    @property
    def closers(self) -> set[str]:
        return {block.closer for block in self.blocks.values()}

    @property
    def inner_blocks(self) -> dict[str, Block]:
        """Without the tags that open and close a reply, which have laws of their own."""
        return {tag: block for tag, block in self.blocks.items() if block.closer not in self.reply_ends}

    @property
    def leaves_last_reply_open(self) -> bool:
        return self.after_last_reply is not None and not self.after_last_reply.strip()
