"""Learn a renderer's chat format, by rendering chats that differ in one thing."""

import re
from dataclasses import fields

from pytest_tokcheck.conversations import examples as e
from pytest_tokcheck.conversations.values import REASONING_FIELDS
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.chat_format import MEDIA, ChatFormat, Fact
from pytest_tokcheck.prompts.probe_parts import PartProbe
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.prompts.tags import PYTHON_PARTS, AddedTokens

_JOB = re.compile(r"\b(?i:translat|transcri|extract|recogni[sz]|caption|summari[sz]|classif|rerank)\w*|\bOCR\b")
_SENTENCE = re.compile(r"(?:[^\W\d]+ ){3}")
_INSTRUCTIONS = 8  # words. No header has as many.


def probe(renderer: Renderer, added: AddedTokens | None = None) -> ChatFormat:
    found = _Probe(renderer, added or AddedTokens({}))
    return ChatFormat(**{field.name: getattr(found, field.name) for field in fields(ChatFormat)})


class _Probe(PartProbe):
    @property
    def unknown(self) -> dict[Fact, str]:
        found: dict[Fact, str] = {}
        if not self.has_turns:
            found["headers"] = "does not write two turns as they are"
        if not self.has_turns and self.after_last_reply is None:
            found["ends"] = "does not write a reply as it is"
        if "reasoning" in self.features and not (self.around_reasoning or self.think_tags or self._cuts_reasoning):
            found["reasoning"] = "renders no reply with reasoning"
        if "calls" in self.features and not (self.round or self._called):
            found["calls"] = "renders no chat with a call"
        if "calls" in self.features and not self.round:
            found["results"] = "renders no chat with a result"
        if not self.features.isdisjoint(MEDIA) and not any(self._with_parts(kind, 1) for kind in MEDIA):
            found["media"] = "renders no chat with an image, audio or video"
        return found

    @property
    def added_tokens(self) -> frozenset[str]:
        return frozenset(self.added.ids)

    @property
    def _cuts_reasoning(self) -> bool:
        return bool(self.text((*e.ONE_TURN, e.reasoned(e.ANSWER, e.THOUGHT))))

    @lazy
    def task(self) -> str | None:
        last, source = self.after_last_reply, self.renderer.source
        if last is not None and len(re.findall(r"[^\W\d]{2,} ", self.tag.sub("", last))) >= _INSTRUCTIONS:
            return "quotes a chat and asks about it"
        if not source.literals:
            return None  # Only a template is made for one task.
        if not self.two_turns and self.plain_prompt and "assistant" not in source.roles:
            return "takes one message"
        if "messages" not in source.variables and "role" not in source.fields and source.variables:
            return "reads no messages, but inputs of its own"
        whole = self.two_turns.lower()
        question, answer, follow_up = (text.split()[0].lower() for text in (e.QUESTION, e.ANSWER, e.FOLLOW_UP))
        keeps_history = question in whole and follow_up in whole
        any_prompt = self.plain_prompt or self.text([e.user([{"type": "image"}, *e.parts(e.QUESTION)])], asks=True)
        if not keeps_history and (job := _JOB.search(self.tag.sub("", any_prompt))):
            return f'asks for one thing ("{job[0]}"), and keeps no history'
        instructed = self.text([e.system(e.INSTRUCTION), e.user(e.parts(e.QUESTION))], asks=True)
        takes_no_text = not re.search(f"{question}|{e.INSTRUCTION}", whole + instructed, re.IGNORECASE)
        if takes_no_text and self.placeholders and _SENTENCE.search(any_prompt):
            return "writes an instruction of its own for its input"
        if last is not None or answer in whole or keeps_history:
            return None
        chats = [[{"role": role, "content": e.QUESTION}] for role in ("user", "system", *source.roles)]
        takes_input = any(question in self.text(chat, asks=True).lower() for chat in chats) or self.placeholders
        return "takes one input, and writes no replies" if takes_input and not source.writes_roles else None

    @lazy
    def features(self) -> frozenset[str]:
        """What its prompts show, and what its source means to take."""
        source = self.renderer.source
        offers = self.text(e.ONE_TURN, asks=True, tools=e.TOOLS) != self.plain_prompt
        in_parts = self.text([e.user(e.parts(e.QUESTION))], asks=True)
        has = {
            "tools": "tools" in source.variables and (offers or self.renderer.dialect.tools or source.lists_tools),
            "calls": source.names("tool_calls"),
            "parts": e.QUESTION in in_parts and not re.search("""['"]text['"]: """, in_parts),
            "reasoning": not source.fields.isdisjoint(REASONING_FIELDS),
            "reasoning tags": self.takes_inline_reasoning,
            "developer": "developer" in source.roles,
        }
        if not source.literals:
            instructed = self.text([{"role": "developer", "content": e.INSTRUCTION}, *e.ONE_TURN], asks=True)
            has["tools"], has["calls"] = offers, self.after_call is not None
            has["reasoning"], has["developer"] = bool(self.around_reasoning), e.INSTRUCTION in instructed
        has["calls"] |= has["tools"]
        media = (*self.placeholders, *(kind for kind in source.part_types if kind in MEDIA))
        return frozenset((*(name for name, is_there in has.items() if is_there), *media))

    def _with_parts(self, kind: str, number: int) -> str:
        part = {"type": kind, kind: {"url": "file:///a"} if "_" in kind else "file:///a"}
        return self.text([e.user([*[part] * number, *e.parts(e.QUESTION)])], asks=True)

    @lazy
    def placeholder_texts(self) -> dict[str, str]:
        found, words = {}, self.renderer.source.text
        for kind in MEDIA:
            if words and kind.removeprefix("input_").removesuffix("_url") not in words:
                continue
            without, one, two = (self._with_parts(kind, number) for number in range(3))
            # The first may change more, as where it removes the system message.
            added = self._added(one, two) or (self._added(without, one) if without else one)
            if added.strip() and PYTHON_PARTS not in one and "file:///" not in one:
                found[kind] = added
        return found

    def _added(self, before: str, after: str) -> str:
        start = len(self._shared(after, before))
        return after[start : start + max(0, len(after) - len(before))]

    @lazy
    def placeholders(self) -> dict[str, str]:
        found = {}
        for kind, text in self.placeholder_texts.items():
            tags = [tag for tag in self.tags_in(text) if tag not in self.plain_prompt]
            tags = [tag for tag in tags if tag in self.added.ids or not re.search(r"\d", tag)]  # Some are numbered.
            found[kind] = tags[len(tags) // 2] if tags else max(re.split(r"\d+", text), key=len).strip()
        return found

    @property
    def prose(self) -> tuple[str, ...]:
        """Without a source to read, the sentences of its prompts."""
        sentences = (line for line in self.round.split("\n") if len(re.findall(r"[^\W\d]+ ", line)) >= _INSTRUCTIONS)
        return tuple(self.renderer.source.literals or sentences)
