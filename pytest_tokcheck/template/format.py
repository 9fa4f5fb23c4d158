"""One description of a chat format, learned by rendering chats that differ in one thing. It needs no tokenizer."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_tokcheck.conversations import examples as e
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.leaves import REASONING_FIELDS, THINK_TAG
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.template.markup import PYTHON_PARTS, TAG, between, closer_of, is_closer, shared_start, tag_name
from pytest_tokcheck.template.renderer import Template

ASSISTANT_WORD = re.compile(r"assistant|model|bot|gpt|response|\bAI\b", re.IGNORECASE)
USER_WORD = re.compile(r"user|human", re.IGNORECASE)
MEDIA = ("image", "image_url", "audio", "input_audio", "video")
_OPENER = re.compile(rf"(?:{TAG.pattern})\w*|[^\w\s<]*[ ]?\w+")
_CALL = e.call("tide_table", {"harbour": "Fremantle"})
_CALLED = (*e.ONE_TURN, e.calling(_CALL))
_ROUND = (*_CALLED, e.result_of(_CALL, e.TIDE_RESULT))
_JOB = re.compile(r"\b(?i:translat|transcri|extract|recogni[sz]|caption|summari[sz]|classif|rerank)\w*|\bOCR\b")
_SENTENCE = re.compile(r"(?:[^\W\d]+ ){3}")
_INSTRUCTIONS = 8  # words. No header has as many.


class Format:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._two_turns = template.attempt(Chat(e.TWO_TURNS))
        # What stands between a question and its reply, between that and the next question, and at the end of a prompt.
        self.before_reply = between(self._two_turns, e.QUESTION, e.ANSWER) or ""
        self.before_question = between(self._two_turns, e.ANSWER, e.FOLLOW_UP) or ""
        self.plain_prompt = self._text(e.ONE_TURN, asks=True)
        self.prompt_tail = between(self.plain_prompt, e.QUESTION) or ""

    def _text(self, messages: Sequence[Message], *, asks: bool = False, tools: Any = None) -> str:
        return self.template.attempt(Chat(messages, asks, tools)) or ""

    def _after(self, words: str, messages: Sequence[Message], *, asks: bool = False, tools: Any = None) -> str | None:
        return between(self._text(messages, asks=asks, tools=tools), words)

    # What it is made to take

    @lazy
    def task(self) -> str | None:
        """What a template that is not for chats does, as a transcriber's, a reranker's or a guard's."""
        last, syntax = self.after_last_reply, self.template.syntax
        if last is not None and len(re.findall(r"[^\W\d]{2,} ", TAG.sub("", last))) >= _INSTRUCTIONS:
            return "quotes a chat and asks about it"
        if self._two_turns is None and self._text(e.ONE_TURN, asks=True) and not syntax.names_role("assistant"):
            return "takes one message"
        if "messages" not in syntax.variables and "role" not in syntax.fields and syntax.variables:
            return "reads no messages, but inputs of its own"
        whole = (self._two_turns or "").lower()
        question, answer, follow_up = (text.split()[0].lower() for text in (e.QUESTION, e.ANSWER, e.FOLLOW_UP))
        if not (question in whole and follow_up in whole) and (job := _JOB.search(TAG.sub("", self._any_prompt))):
            return f'asks for one thing ("{job[0]}"), and keeps no history'
        instructed = self._text([e.system(e.INSTRUCTION), e.user(e.parts(e.QUESTION))], asks=True)
        takes_no_text = not re.search(f"{question}|{e.INSTRUCTION}", whole + instructed, re.IGNORECASE)
        if takes_no_text and self.placeholders and _SENTENCE.search(self._any_prompt):
            return "writes an instruction of its own for its input"
        if last is not None or answer in whole or (question in whole and follow_up in whole):
            return None
        probes = [[{"role": role, "content": e.QUESTION}] for role in ("user", "system", *syntax.roles)]
        takes_input = any(question in self._text(probe, asks=True).lower() for probe in probes) or self.placeholders
        return "takes one input, and writes no replies" if takes_input and not syntax.writes_roles else None

    @property
    def _any_prompt(self) -> str:
        return self.plain_prompt or self._text([e.user([{"type": "image"}, *e.parts(e.QUESTION)])], asks=True)

    @lazy
    def features(self) -> frozenset[str]:
        syntax = self.template.syntax
        offered, plain = self._text(e.ONE_TURN, asks=True, tools=e.TOOLS), self._text(e.ONE_TURN, asks=True)
        tools = "tools" in syntax.variables and (self.template.dialect.tools or offered != plain or syntax.lists_tools)
        parts = self._text([e.user(e.parts(e.QUESTION))], asks=True)
        has = {
            "tools": tools,
            "calls": tools or "tool_calls" in syntax.words,
            "parts": e.QUESTION in parts and not re.search("""['"]text['"]: """, parts),
            "reasoning": not syntax.fields.isdisjoint(REASONING_FIELDS),
            "reasoning tags": self.think_tags,
            "developer": syntax.names_role("developer"),
        }
        tested = (value for name, values in syntax.compared.items() if "type" in name for value in values)
        media = (*self.placeholders, *(value for value in tested if value in MEDIA))
        return frozenset((*(name for name, there in has.items() if there), *media))

    @lazy
    def placeholder_texts(self) -> dict[str, str]:
        """By the type of a part: what one of them adds to a prompt."""
        found, words = {}, self.template.syntax.text
        for kind in (kind for kind in MEDIA if kind.removeprefix("input_").removesuffix("_url") in words):
            part = {"type": kind, kind: {"url": "file:///a"} if "_" in kind else "file:///a"}
            without, one, two = (self._text([e.user([*[part] * n, *e.parts(e.QUESTION)])], asks=True) for n in range(3))
            # The first may change more, as where it removes the system message.
            added = _added(one, two) or (_added(without, one) if without else one)
            if added.strip() and PYTHON_PARTS not in one and "file:///" not in one:
                found[kind] = added
        return found

    @lazy
    def placeholders(self) -> dict[str, str]:
        """The part of that text by which they can be counted. Some are numbered."""
        found = {}
        for kind, text in self.placeholder_texts.items():
            tags = [tag for tag in TAG.findall(text) if tag not in self.plain_prompt and not re.search(r"\d", tag)]
            found[kind] = tags[len(tags) // 2] if tags else max(re.split(r"\d+", text), key=len).strip()
        return found

    # Turns

    @property
    def has_turns(self) -> bool:
        return between(self._two_turns, e.QUESTION, e.ANSWER) is not None and e.FOLLOW_UP in (self._two_turns or "")

    @lazy
    def user_end(self) -> str:
        """What closes a user's turn. In a format such as [INST], that is all that stands before a reply."""
        gap, closed = self.before_reply or self.prompt_tail, self._after(e.QUESTION, e.ONE_TURN) or ""
        end = min(shared_start(gap, closed), shared_start(gap, self.prompt_tail), key=len)
        if not ASSISTANT_WORD.search(end):
            return end
        # The template writes the header whether or not it is asked to.
        first = TAG.match(end.lstrip())
        closes = first and (first[0] in self.before_question or is_closer(first[0])) and not self._opens_both(first[0])
        return end[: end.index(first[0]) + len(first[0])] if first and closes else ""

    def _opens_both(self, tag: str) -> bool:
        return bool(re.match(rf"\s*{re.escape(tag)}(?i:{ASSISTANT_WORD.pattern})", self.before_reply))

    @lazy
    def reply_header(self) -> str:
        """What opens a reply, without the reasoning tags or the channel that may follow."""
        gap = self.before_reply or self.prompt_tail
        shared = shared_start(gap, self.prompt_tail)
        own = shared[len(self.user_end) :]
        is_whole = own.strip() and (ASSISTANT_WORD.search(own) or not ASSISTANT_WORD.search(gap))
        header = own if is_whole else gap[len(self.user_end) :]
        return THINK_TAG.split(header)[0].lstrip()

    @lazy
    def user_header(self) -> str:
        """What opens a user's turn after a reply."""
        end = self.reply_end
        return self.before_question.partition(end)[2].lstrip() if end else self.before_question.lstrip()

    @lazy
    def reply_opener(self) -> str:
        """The part of the header that every kind of reply has."""
        return _opener(self.reply_header, ASSISTANT_WORD, 0)

    @lazy
    def user_opener(self) -> str:
        opener = _opener(self.user_header, USER_WORD, -1)
        return opener if opener in (self._two_turns or "").partition(e.QUESTION)[0] else ""

    @lazy
    def opens_after_result(self) -> bool:
        """False in a format whose reply goes on in the same turn after a tool result."""
        answered = self._text((*_ROUND, e.assistant(e.ANSWER)), tools=e.TOOLS)
        return self.reply_opener in (between(answered, e.TIDE_RESULT, e.ANSWER) or "")

    @lazy
    def before_result(self) -> str:
        text = self._text(_ROUND, asks=True, tools=e.TOOLS)
        return between(text, "Fremantle", e.TIDE_RESULT) or between(text, e.QUESTION, e.TIDE_RESULT) or ""

    @lazy
    def closes_calls(self) -> bool:
        """Whether some call ends as a reply does."""
        last = self._after("Fremantle", _CALLED, tools=e.TOOLS) or ""
        parallel = between(self._text(e.PARALLEL_ROUND, asks=True, tools=e.TOOLS), "Rottnest", e.TIDE_RESULT) or ""
        return any(end in text for end in self.reply_ends for text in (last, self.before_result, parallel))

    @lazy
    def turn_tags(self) -> re.Pattern[str]:
        """Empty unless all turns open with one tag, and close with another."""
        ends = self.reply_ends - self.blocks.keys()
        closes_all = any(end in self.user_end or is_closer(end) for end in ends)
        has_pair = self.turn_opener and self.turn_opener not in self.reply_ends and closes_all
        return re.compile("|".join(map(re.escape, (self.turn_opener, *ends))) if has_pair else "")

    @lazy
    def turn_opener(self) -> str:
        """The tag that opens the turns of all roles, as ChatML's does."""
        tags = [TAG.match(opener) for opener in (self.reply_opener, self.user_opener)]
        return tags[0][0] if tags[0] and tags[1] and tags[0][0] == tags[1][0] else ""

    @lazy
    def after_last_reply(self) -> str | None:
        """None if the template does not write that reply as it was given."""
        return self._after(e.ANSWER, e.ANSWERED)

    @property
    def leaves_last_reply_open(self) -> bool:
        return self.after_last_reply is not None and not self.after_last_reply.strip()

    @lazy
    def reply_end(self) -> str:
        """The tag that closes a reply which a question follows."""
        tags = [tag for tag in TAG.findall(self.before_question) if not ASSISTANT_WORD.search(tag) or is_closer(tag)]
        opening = TAG.findall((self._two_turns or "").partition(e.QUESTION)[0])
        last = TAG.findall(self.after_last_reply or "")
        closes_both = [tag for tag in tags if tag in TAG.findall(self.user_end)]
        closes_last = [tag for tag in tags if tag in last and (tag not in opening or is_closer(tag))]
        return next(iter((*closes_both, *reversed(closes_last), *(tag for tag in tags[:1] if is_closer(tag)))), "")

    @lazy
    def last_reply_end(self) -> str:
        """What the model writes. gpt-oss has another tag for this than for an earlier reply."""
        tags = TAG.findall(self.after_last_reply or "")
        return self.reply_end if self.reply_end in tags or not tags or tags[0] in self.reply_header else tags[0]

    @lazy
    def reply_ends(self) -> frozenset[str]:
        """Each tag that closes some kind of reply."""
        ends = {self.reply_end, self.last_reply_end}
        for arguments in ({}, {"builtin_tools": ["tide_table"]}):  # Llama's templates then have another.
            text = self.template.attempt(Chat(_CALLED, False, e.TOOLS, arguments))
            tags = TAG.findall(between(text, "Fremantle") or "")
            if ends.isdisjoint(tags):
                ends.update(tag for tag in tags[-1:] if tag not in self.blocks.values())
        return frozenset(ends - {""})

    @lazy
    def other_ends(self) -> tuple[str, ...]:
        """Tags that may close a part of a reply which has a header of its own, such as its reasoning."""
        tags = set(TAG.findall(self.template.syntax.text)) - set(self.blocks.values())
        return tuple(tag for tag in tags if is_closer(tag) and "/" not in tag)

    # Inside a turn

    @lazy
    def think_tags(self) -> tuple[str, str] | None:
        tags = THINK_TAG.findall(self.template.syntax.text)
        opener = tags[0].replace("/", "") if tags else ""
        return (opener, f"{opener[0]}/{opener[1:]}") if tags else None

    @lazy
    def around_reasoning(self) -> str:
        """All that the template writes in a reply with reasoning, up to its text."""
        texts = (
            self._text((*e.ONE_TURN, {**reply, "reasoning_content": e.THOUGHT}), tools=tools)
            for reply, tools in _REPLIES
        )
        return next((between(text, e.QUESTION) or "" for text in texts if e.THOUGHT in text), "")

    @lazy
    def blocks(self) -> dict[str, str]:
        """Opening tags, and the tags that must close them: by their names, as in <tool_call> and </tool_call>."""
        rendered = self._text(_ROUND, asks=True, tools=e.TOOLS) + self.around_reasoning
        tags = dict.fromkeys(map(tag_name, TAG.findall(self.template.syntax.text + rendered)))
        return {tag: closer for tag in tags if not THINK_TAG.match(tag) and (closer := closer_of(tag, tags))}

    @lazy
    def inner_blocks(self) -> dict[str, str]:
        """Without the tags that open and close a reply, which have laws of their own."""
        return {tag: closer for tag, closer in self.blocks.items() if closer not in self.reply_ends}

    @lazy
    def has_python_calls(self) -> bool:
        return bool(re.search(r"tide_table\w*\(\s*harbour", self._text(_CALLED, tools=e.TOOLS)))

    def own_texts(self, sign: re.Pattern[str]) -> Iterator[str]:
        """The places where the template's literal text has a sign that would elsewhere be a fault."""
        for literal in self.template.syntax.literals:
            yield from (literal[max(0, m.start() - 8) : m.end() + 8].strip() for m in sign.finditer(literal))


_REPLIES = ((e.assistant(e.ANSWER), None), (e.calling(_CALL), e.TOOLS))


def _added(before: str, after: str) -> str:
    start = len(shared_start(after, before))
    return after[start : start + max(0, len(after) - len(before))]


def _opener(header: str, role: re.Pattern[str], otherwise: int) -> str:
    pieces: list[str] = _OPENER.findall(header)
    return next(filter(role.search, pieces), pieces[otherwise] if pieces else "").strip()
