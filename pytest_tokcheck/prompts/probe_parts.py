"""Learn what stands around reasoning, tools, calls and results, from chats with them and without."""

import re
from collections.abc import Iterator
from itertools import pairwise

from pytest_tokcheck.conversations import examples as e
from pytest_tokcheck.conversations.values import THINK_TAG
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.results import slug
from pytest_tokcheck.prompts.chat_format import Block
from pytest_tokcheck.prompts.probe_turns import CALL, CALLED, ROUND, TurnProbe
from pytest_tokcheck.prompts.tags import between, closer_by_spelling, is_spelt_as_closer, tag_name

Pair = tuple[str, str]


class PartProbe(TurnProbe):
    def _inner_tags(self, text: str | None) -> list[str]:
        """Without those of the turns."""
        of_turns = self.before_question + self.after_last_question + self.reply_opener + self.last_reply_end
        return [tag_name(tag) for tag in self.tags_in(text) if tag not in of_turns]

    def _mentions(self, opener: str, closer: str) -> bool:
        """Whether the source looks for the closer, or shows the two as a pair."""
        source = self.renderer.source
        pairs = (pair for literal in source.literals if opener in literal for pair in pairwise(self.tags_in(literal)))
        return any(closer in phrase for phrase in source.phrases) or (opener, closer) in pairs

    def _pairs_around(self, before: list[str], after: list[str]) -> Iterator[Pair]:
        """A faulty template may write only one of the two."""
        before, after = [tag for tag in before if tag not in after], [tag for tag in after if tag not in before]
        for tag in before:
            if (
                (closer := self.added.neighbour(tag, 1))
                and self._inner_tags(closer)
                and (closer in after or self._mentions(tag, closer))
            ):
                yield tag, closer
        for tag in after:
            if (opener := self.added.neighbour(tag, -1)) and opener not in before and self._mentions(opener, tag):
                yield opener, tag
        if len(before) == len(after) == 1:
            yield before[0], after[0]

    # Reasoning

    @lazy
    def around_reasoning(self) -> str:
        thought = {"reasoning_content": e.THOUGHT}
        texts = (
            self.text((*e.ONE_TURN, e.assistant(e.ANSWER) | thought)),
            self.text((*e.ONE_TURN, e.calling(CALL) | thought), tools=e.TOOLS),
        )
        return next((between(text, e.QUESTION) or "" for text in texts if e.THOUGHT in text), "")

    @lazy
    def _around_thought(self) -> tuple[str, str]:
        before, _, rest = self.around_reasoning.partition(e.THOUGHT)
        return before, re.split(f"{e.ANSWER}|tide_table", rest)[0]

    @lazy
    def think_tags(self) -> Pair | None:
        if spelt := THINK_TAG.search(self.renderer.source.text + self.prompt_tail + self.around_reasoning):
            opener = spelt[0].replace("/", "")
            return opener, f"{opener[0]}/{opener[1:]}"
        before, after = map(self._inner_tags, self._around_thought)
        of_the_field = self._pairs_around(before[-1:], after[:1])
        return next(of_the_field, None) or next(self._cut_from_replies(), None) or self._opened_by_the_prompt()

    def _cuts_at(self, tag: str) -> bool:
        text = self.text((*e.ONE_TURN, e.assistant(f"{e.THOUGHT}{tag}{e.ANSWER}"), e.user(e.FOLLOW_UP)))
        return e.ANSWER in text and e.THOUGHT not in text

    def _cut_from_replies(self) -> Iterator[Pair]:
        for closer in filter(self.tag.fullmatch, self.renderer.source.phrases):
            opener = self.added.neighbour(closer, -1) or next(iter(self._only_in_the_prompt), None)
            ends_a_prompt = opener in self._only_in_the_prompt or closer in self.prompt_tail
            if opener and (self._cuts_at(closer) or (ends_a_prompt and closer in self.added.visible)):
                yield opener, closer

    @lazy
    def _only_in_the_prompt(self) -> list[str]:
        switched = (self.text(e.ONE_TURN, asks=True, enable_thinking=on, thinking=on) for on in (True, False))
        tails = self.prompt_tail + "".join(between(text, e.QUESTION) or "" for text in switched)
        return [tag for tag in self._inner_tags(tails) if tag not in self.before_reply]

    def _opened_by_the_prompt(self) -> Pair | None:
        """Reasoning tags are no special tokens, since a parser has to see them."""
        for opener in self._only_in_the_prompt[:1]:
            if {opener, closer := self.added.neighbour(opener, 1) or ""} <= self.added.visible:
                return opener, closer
        return None

    @property
    def takes_inline_reasoning(self) -> bool:
        """A client sends the tags back in a reply's text if it was shown them."""
        if not self.think_tags:
            return False
        closer = self.think_tags[1]
        return bool(THINK_TAG.match(closer)) or closer in self.added.visible or self._cuts_at(closer)

    @lazy
    def reply_header(self) -> str:
        return re.split("|".join(map(re.escape, self.think_tags or ())) or "(?!)", self.whole_header)[0]

    @lazy
    def part_ends(self) -> tuple[str, ...]:
        closers = {block.closer for block in self.blocks.values()}
        spelt = (tag for tag in self.tags_in(self.renderer.source.text) if is_spelt_as_closer(tag) and "/" not in tag)
        seen = () if self.think_tags else self.tags_in(self._around_thought[1])[:1]
        return tuple({*spelt, *seen} - closers)

    # Tools, calls and results

    @lazy
    def _called(self) -> str:
        return self.text(CALLED, tools=e.TOOLS)

    @lazy
    def after_call(self) -> str | None:
        return between(self._called, "Fremantle")

    @lazy
    def call_to_result(self) -> str | None:
        return between(self.round, "Fremantle", e.TIDE_RESULT)

    @lazy
    def before_result(self) -> str:
        return self.call_to_result or between(self.round, e.QUESTION, e.TIDE_RESULT) or ""

    @lazy
    def opens_after_result(self) -> bool:
        answered = self.text((*ROUND, e.assistant(e.ANSWER)), tools=e.TOOLS)
        return self.reply_opener in (between(answered, e.TIDE_RESULT, e.ANSWER) or "")

    @lazy
    def has_python_calls(self) -> bool:
        return bool(re.search(r"tide_table\w*\(\s*harbour", self._called))

    @lazy
    def blocks(self) -> dict[str, Block]:
        thinking = self.think_tags or ()
        tags = dict.fromkeys(
            map(tag_name, self.tags_in(self.renderer.source.text + self.round + self.around_reasoning))
        )
        closers = {tag: closer for tag in tags if tag not in thinking and (closer := closer_by_spelling(tag, tags))}
        names = {}
        for name, texts in self._around_each_part().items():
            before, after = ([tag for tag in self._inner_tags(text) if tag not in thinking] for text in texts)
            for opener, closer in self._pairs_around(before, after):
                if {opener, closer}.isdisjoint((*closers, *closers.values(), *thinking, *self._ends_of_calls)):
                    closers[opener] = closer
            outer = (tag for tag, closer in closers.items() if tag in before or closer in after)
            names[min(outer, key=lambda tag: before.index(tag) if tag in before else -1, default="")] = name
        return {tag: Block(closer, names.get(tag, slug(tag))) for tag, closer in closers.items()}

    def _around_each_part(self) -> dict[str, Pair]:
        """By the name of its block: the text before the part, and after it."""
        reply = between(self._called, e.QUESTION, "Fremantle") or between(self.round, e.QUESTION, "Fremantle") or ""
        own = set(self.tags_in(self.before_reply + (self.after_last_reply or "")))
        call = [
            self.tag.sub(lambda tag: "" if tag[0] in own else tag[0], text) for text in (reply, self.after_call or "")
        ]
        shared = self._shared(self.before_result, self.after_call or "")
        result = self.before_result.removeprefix(shared), between(self.round, e.TIDE_RESULT) or ""
        result = result[0], result[1].partition(self.reply_opener or "\0")[0]
        return {"tool-call": (call[0], call[1]), "tool-response": result}

    @lazy
    def _ends_of_calls(self) -> list[str]:
        """Where a reply with a call does not end as others do: its last tag."""
        found = []
        # Llama's templates have another with a built-in tool.
        for text in (self._called, self.text(CALLED, tools=e.TOOLS, builtin_tools=["tide_table"])):
            tags = self.tags_in(between(text, "Fremantle"))
            if self.reply_end not in tags and self.last_reply_end not in tags:
                before = self.tags_in(between(text, e.QUESTION, "Fremantle"))
                found += [tag for tag in tags[-1:] if not self._closes_one_of(before, tag)]
        return found

    def _closes_one_of(self, openers: list[str], tag: str) -> bool:
        return any(
            tag in (closer_by_spelling(tag_name(each), [tag]), self.added.neighbour(each, 1)) for each in openers
        )

    @lazy
    def reply_ends(self) -> frozenset[str]:
        closers = {block.closer for block in self.blocks.values()}
        return frozenset({self.reply_end, self.last_reply_end, *(set(self._ends_of_calls) - closers)} - {""})

    @lazy
    def closes_calls(self) -> bool:
        parallel = between(self.text(e.PARALLEL_ROUND, asks=True, tools=e.TOOLS), "Rottnest", e.TIDE_RESULT) or ""
        texts = (self.after_call or "", self.before_result, parallel)
        return any(end in text for end in self.reply_ends for text in texts)

    @property
    def closes_every_turn(self) -> bool:
        """Whether all turns open with one tag, and close with another."""
        ends = self.reply_ends - self.blocks.keys()
        is_sure = any(end in self.user_end or is_spelt_as_closer(end) or end in self.added.ids for end in ends)
        system = self.text((e.system(e.INSTRUCTION), *e.ONE_TURN))
        header, _, rest = system.partition(e.QUESTION)[0].partition(e.INSTRUCTION)
        # With an opener of its own and no end, the system turn shows that this format closes only replies.
        if rest and self.turn_opener not in header and not any(end in rest + self.user_end for end in ends):
            return False
        return bool(self.turn_opener) and self.turn_opener not in self.reply_ends and is_sure
