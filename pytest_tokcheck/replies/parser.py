"""Split a reply's text into reasoning, content and calls, as it arrives."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any, Literal

from pytest_tokcheck.prompts.probe import probe
from pytest_tokcheck.prompts.tags import AddedTokens, squeezed
from pytest_tokcheck.replies import samples
from pytest_tokcheck.replies.calls import ID
from pytest_tokcheck.replies.form import ReplyForm, probe_replies
from pytest_tokcheck.replies.message import Call, Harm, Parsed, difference
from pytest_tokcheck.replies.values import Unreadable
from pytest_tokcheck.replies.writer import Tools, Writer, Written
from pytest_tokcheck.template.jinja import Template, TemplateFile

Delta = dict[str, Any]
_State = Literal["start", "reasoning", "content", "calls"]
_LONGEST_MARKUP = 512  # characters. Without a limit, "<" and endless whitespace would be read again for each token.


def derive(writer: Writer) -> ReplyForm:
    """A form for calls is kept only if it reads the ordinary replies back."""
    form = probe_replies(writer)
    for written in samples.written_by(writer, samples.ORDINARY):
        if form.calls and (wrong := difference(written.reply, read_back(form, written))):
            form.calls, form.no_calls = None, f"a parser derived from the template {wrong}"
    for written in samples.written_by(writer, samples.ORDINARY[:2], always_tools=False):
        if (wrong := difference(written.reply, read_back(form, written))) not in (
            None,
            Harm.LEAVES_MARKUP_IN_THE_CONTENT,
        ):
            form.no_text = f"a parser derived from the template {wrong}"
    return form


def form_of(tokenizer: Any) -> ReplyForm:
    """Of a transformers tokenizer."""
    chat_template, tokens = tokenizer.chat_template, tokenizer.special_tokens_map
    sources = chat_template if isinstance(chat_template, Mapping) else {"default": chat_template}
    if not all(isinstance(source, str) for source in sources.values()):
        return ReplyForm(no_calls="the tokenizer has no chat template")
    added = tuple((n, token.content, token.special) for n, token in tokenizer.added_tokens_decoder.items())
    return _form_of(tuple(sources.items()), tuple(pair for pair in tokens.items() if isinstance(pair[1], str)), added)


@lru_cache(maxsize=16)
def _form_of(
    sources: tuple[tuple[str, str], ...], tokens: tuple[tuple[str, str], ...], added: tuple[tuple[int, str, bool], ...]
) -> ReplyForm:
    template = Template(TemplateFile("the template", dict(sources)), dict(tokens), {})
    added_tokens = AddedTokens({n: text for n, text, _ in added}, {n for n, _, is_special in added if is_special})
    return derive(Writer(probe(template, added_tokens)))


def read_back(form: ReplyForm, written: Written) -> Parsed:
    return Parsed.of_deltas(parse(form, written.prompt, [written.text], written.tools))


def parse(
    form: ReplyForm, prompt: str, chunks: Iterable[str], tools: Tools, *, special: Iterable[str] = (), salt: str = ""
) -> Iterator[Delta]:
    """`special` tokens never reach a text. `salt` makes the ids of calls differ from those of other replies."""
    opened = squeezed(prompt[-200:]).endswith(tuple(map(squeezed, form.reasoning_openers)))
    parser = _Parser(form, tools, special, "reasoning" if opened else "start")
    for chunk in chunks:
        yield from parser.feed(chunk)
    yield from parser.feed("", last=True)
    made = 0
    while parser.state == "calls":  # Text may stand between calls.
        text, parser.state = "".join(parser.calls_text), "content"
        try:
            calls, rest = _read_calls(form, text, tools)
        except Unreadable:  # It only began as a call does, or the token limit cut it.
            calls, rest = [], text
            parser.take_no_calls()
        yield from (_delta(index, call, salt) for index, call in enumerate(calls, start=made))
        made += len(calls)
        yield from parser.feed(rest, last=True)


def _read_calls(form: ReplyForm, text: str, tools: Tools) -> tuple[list[Call], str]:
    assert form.calls
    calls, rest = form.calls.read(text, tools)
    # Where no tag marks a call, only its name tells it from JSON or prose.
    names = {(tool.get("function") or tool).get("name") for tool in tools or ()}
    if not any(map(form.tag.search, form.calls.openers)) and not all(call.name in names for call in calls):
        raise Unreadable
    return calls, rest


def _delta(index: int, call: Call, salt: str) -> Delta:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    made_up = sha256(ascii((salt, index, function)).encode()).hexdigest()[:9]  # Mistral's templates want nine.
    return {"tool_calls": [{"index": index, "id": call.id or made_up, "type": "function", "function": function}]}


class _Parser:
    """Text is held back only while it may be the beginning of markup, or whitespace at an end."""

    def __init__(self, form: ReplyForm, tools: Tools, special: Iterable[str], state: _State) -> None:
        self.state = state
        self.calls_text: list[str] = []
        self._held = ""
        self._spaces: list[str] = []
        self._begun: set[str] = set()
        openers = form.calls.openers if form.calls and tools else set()
        after_text = [each for each in openers if each in form.calls_after_text or form.tag.match(each.lstrip())]
        self._bare_calls = any(not opener.strip() for opener in openers)
        special = list(special)
        moves: dict[_State, list[tuple[Iterable[str], _State]]] = {
            "start": [
                ((*special, *form.content_closers, form.reasoning_closer), "start"),
                (form.content_openers, "content"),
                (form.reasoning_openers, "reasoning"),
                (openers, "calls"),
            ],
            "reasoning": [((*special, *form.reasoning_openers), "reasoning"), ([form.reasoning_closer], "start")],
            "content": [((*special, *form.content_closers), "content"), (after_text, "calls")],
        }
        if form.has_channels:
            moves["content"].append(([form.reasoning_closer], "start"))
        self._parts_apart = form.has_channels
        self._moves = {
            state: {key: to for texts, to in rules for text in texts if (key := squeezed(text.partition(ID)[0]))}
            for state, rules in moves.items()
        }
        self._firsts = {state: {key[0] for key in keys} for state, keys in self._moves.items()}

    def take_no_calls(self) -> None:
        self._moves["content"] = {key: to for key, to in self._moves["content"].items() if to != "calls"}

    def feed(self, chunk: str, *, last: bool = False) -> Iterator[Delta]:
        if self.state == "calls":
            self.calls_text.append(chunk)
        else:
            yield from self._scan(chunk, last=last)

    def _scan(self, chunk: str, *, last: bool) -> Iterator[Delta]:
        text, sent, at = self._held + chunk, 0, 0
        while at < len(text) and self.state != "calls":
            end, following = self._markup_at(text, at, last=last)
            if end is None:
                break
            if following is None:
                if self.state == "start" and not text[at].isspace():
                    self.state = "calls" if self._bare_calls else "content"
                at += self.state != "calls"
                continue
            yield from self._send(text[sent:at])
            if self._parts_apart and following == "start":
                self._spaces[:] = ["\n"]
            self.state = following
            sent = at = at if following == "calls" else end
        yield from self._send(text[sent:at])
        self._held = text[at:]
        if self.state == "calls":
            self.calls_text, self._held = [self._held], ""

    def _markup_at(self, text: str, at: int, *, last: bool) -> tuple[int | None, _State | None]:
        """Where the longest markup that starts there ends, and what follows it. No end: it is too early to say."""
        if text[at] not in self._firsts[self.state]:
            return at, None
        keys, seen = list(self._moves[self.state]), ""
        longest: tuple[int, _State | None] = at, None
        for position in range(at, min(len(text), at + _LONGEST_MARKUP)):
            if text[position].isspace():
                continue
            seen += text[position]
            if seen in self._moves[self.state]:
                longest = position + 1, self._moves[self.state][seen]
            if not (keys := [key for key in keys if key.startswith(seen) and key != seen]):
                return longest
        return longest if last or len(text) - at >= _LONGEST_MARKUP else (None, None)

    def _send(self, text: str) -> Iterator[Delta]:
        field = "reasoning_content" if self.state == "reasoning" else "content"
        text = text if field in self._begun else text.lstrip()
        if words := text.rstrip():
            yield {field: "".join(self._spaces) * (field in self._begun) + words}
            self._begun.add(field)
            self._spaces.clear()
        if text[len(words) :]:
            self._spaces.append(text[len(words) :])
