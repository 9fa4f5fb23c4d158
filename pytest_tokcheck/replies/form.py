"""The form of a reply, learned by having the template write replies that differ in one thing."""

import re
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any

from pytest_tokcheck.prompts.tags import TAG
from pytest_tokcheck.replies.calls import ID, CallForm
from pytest_tokcheck.replies.message import Call, Parsed, call_id
from pytest_tokcheck.replies.values import ObjectReader, Unreadable
from pytest_tokcheck.replies.writer import Writer, Written

_TEXT, _THOUGHT, _NAMES, _KEYS = "Zqtext.", "Zqthought.", ("zqfirst", "zqsecond"), ("zqa", "zqb")
_VALUES: tuple[Any, ...] = ("Zqvalue", 7319)
_SLOT = re.compile(r"(?P<name>zqfirst|zqsecond)|(?P<key>zq[ab]\b)|(?P<value>Zqvalue|7319)")
_SCHEMA = {"type": "object", "properties": {key: {"type": "string", "description": "Any"} for key in _KEYS}}
_TOOLS = [{"type": "function", "function": {"name": n, "description": "Any", "parameters": _SCHEMA}} for n in _NAMES]
THINKING_ON = {"enable_thinking": True, "thinking": True}
# Between a key and its string in an object: the key's closing quote, a colon or an equals sign, and a quote.
_IN_AN_OBJECT = re.compile(r"""["']?\s*[:=]\s*(["']|<[^\s<>]*["'][^\s<>]*>)""")
_ID_FIELD = re.compile(rf''', *"\w+": *"{ID}"|"\w+": *"{ID}", *|(?:{TAG.pattern}){ID}(?={TAG.pattern})''')
_JSON_OPENER = re.compile(r'(?P<start>.*\{)\s*"(?P<key>\w+)":\s*"', re.DOTALL)
_JSON_KEY = re.compile(r'",\s*"(?P<key>\w+)":\s*')
# A header of Harmony may name the recipient before or after the channel, and its models write the other order.
_HARMONY = re.compile(r"(?P<channel>\S+?)commentary.*?(?P<message><[^<>]+>)$")


@dataclass
class ReplyForm:
    tag: re.Pattern[str] = TAG
    reasoning_openers: set[str] = field(default_factory=set)
    reasoning_closer: str = ""
    content_openers: set[str] = field(default_factory=set)
    content_closers: set[str] = field(default_factory=set)  # and end-of-turn tokens
    calls: CallForm | None = None
    calls_after_text: set[str] = field(default_factory=set)  # those of the calls' openers that may follow content
    has_channels: bool = False  # Reasoning and content may then follow each other any number of times.
    no_calls: str = ""  # why there is no form for them
    no_text: str = ""  # why not even reasoning and content can be told apart

    @property
    def markup(self) -> str:
        gaps = [gap for each in self.calls.gaps.values() for gap in each] if self.calls else []
        of_calls = (*self.calls.openers, *gaps, self.calls.raw_quote) if self.calls else ()
        own = (*self.reasoning_openers, self.reasoning_closer, *self.content_openers, *self.content_closers)
        return "\n".join((*own, *of_calls))


def probe_replies(writer: Writer) -> ReplyForm:
    """What the probes show. `parser.derive` then tests it."""
    form = ReplyForm(writer.format.tag)
    _probe_reasoning(writer, form)
    for reasoning, tools in product(("", _THOUGHT), (None, _TOOLS)):
        written = writer.write(Parsed(_TEXT, reasoning), tools)
        if written and _TEXT in written.body:
            before, _, after = written.body.partition(_TEXT)
            form.content_openers.add(_after_reasoning(form, before))
            form.content_closers |= {after, written.end}
    _probe_calls(writer, form)
    if form.calls:
        _allow_other_spellings(form.calls)
    form.content_closers |= writer.format.reply_ends
    return form


def _call(number: int, *values: Any) -> Call:
    return Call(_NAMES[number], dict(zip(_KEYS, values, strict=False)))


def _probe_reasoning(writer: Writer, form: ReplyForm) -> None:
    if tags := writer.format.think_tags:
        form.reasoning_openers, form.reasoning_closer = {tags[0]}, tags[1]
    replies = (Parsed(_TEXT, _THOUGHT), Parsed("", _THOUGHT, (_call(0),)))
    for arguments, reply in product(({}, THINKING_ON), replies):
        if (written := writer.write(reply, _TOOLS if reply.calls else None, arguments)) and written.reply.reasoning:
            before, _, after = written.body.partition(_THOUGHT)
            # An opener that the prompt writes is its last tag.
            closer = form.tag.match(after.lstrip())
            prompt = written.prompt.rstrip().removesuffix(closer[0]) if closer else written.prompt
            opener = before.strip() or "".join(re.findall(f"(?:{form.tag.pattern})[^<]*$", prompt))
            if closer and opener:
                form.reasoning_openers.add(opener)
                form.reasoning_closer = (
                    form.reasoning_closer if form.reasoning_closer in after[:40] and tags else closer[0]
                )
                return


def _after_reasoning(form: ReplyForm, text: str) -> str:
    return text.partition(form.reasoning_closer)[2] if form.reasoning_closer and form.reasoning_closer in text else text


def _probe_calls(writer: Writer, form: ReplyForm) -> None:
    simplest = writer.write(Parsed(calls=(_call(0, _VALUES[0]),)), _TOOLS)
    if simplest is None or _KEYS[0] not in simplest.body or _VALUES[0] not in simplest.body:
        form.no_calls = "the template writes no tool call with its name and arguments"
        return
    form.calls = calls = CallForm()
    in_object = _IN_AN_OBJECT.fullmatch(simplest.body.partition(_KEYS[0])[2].partition(_VALUES[0])[0])
    escaped = writer.write(Parsed(calls=(_call(0, "a\\b"),)), _TOOLS)
    calls.raw_quote = in_object[1] if in_object and escaped and "a\\b" in escaped.body else ""
    arguments = [(), *((value,) for value in _VALUES), _VALUES, _VALUES[::-1]]
    replies = [Parsed(calls=(_call(0, *each), *more)) for each in arguments for more in ((), (_call(1),))]
    replies += [Parsed(text, thought, (_call(0),)) for text, thought in product(("", _TEXT), ("", _THOUGHT))]
    for written in filter(None, (writer.write(reply, _TOOLS) for reply in replies)):
        try:
            _learn(form, calls, written, in_object=bool(in_object))
        except Unreadable:
            form.calls, form.no_calls = None, "the template writes arguments in a notation of its own"
            return
    for gap in list(calls.gaps.get(("name", "object"), ())):
        if harmony := _HARMONY.search(gap):
            _add_the_other_order(form, calls, harmony["channel"], harmony["message"])
    for (before, after), gaps in list(calls.gaps.items()):  # Where the template takes one call, a model may make more.
        if after == "end" and (before, "name") not in calls.gaps:
            calls.gaps[before, "name"] = {gap + opener for gap in gaps for opener in calls.openers if opener.strip()}


def _allow_other_spellings(calls: CallForm) -> None:
    """A model may leave out the id that the template writes, and put the keys of a JSON call in another order."""
    for gaps in (calls.openers, *calls.gaps.values()):
        gaps |= {_ID_FIELD.sub("", gap) for gap in gaps}
    openers = [match for opener in sorted(calls.openers) if (match := _JSON_OPENER.fullmatch(opener))]
    middles = [match for gap in sorted(calls.gaps.get(("name", "object"), ())) if (match := _JSON_KEY.fullmatch(gap))]
    if openers and middles:
        calls.json_keys = openers[0]["key"], middles[0]["key"]
        calls.openers |= {f'{each["start"]}"{key}":' for each in openers for key in (middles[0]["key"], "id")}


def _learn(form: ReplyForm, calls: CallForm, written: Written, *, in_object: bool) -> None:
    text = written.body
    for number in range(len(written.reply.calls)):
        text = text.replace(call_id(number), ID)
    slots = _slots(text, calls, in_object=in_object)
    opener, rest = text[: slots[0][1]], text[slots[-1][2] :]
    if _TEXT in opener and written.reply.content:
        before, _, opener = opener.partition(_TEXT)
        form.content_openers.add(_after_reasoning(form, before))
        form.calls_after_text.add(opener)
    calls.openers.add(_after_reasoning(form, opener))
    for (before, _, start), (after, end, _) in pairwise(slots):
        calls.add(before, after, text[start:end])
    calls.add(slots[-1][0], "end", rest.partition(_TEXT)[0])
    form.content_closers |= {written.end, rest.partition(_TEXT)[2]}


def _slots(text: str, calls: CallForm, *, in_object: bool) -> list[tuple[str, int, int]]:
    """The kind, start and end of each name, and of each object or each key and value."""
    found = [(str(match.lastgroup), *match.span()) for match in _SLOT.finditer(text)]
    if not in_object:
        return found
    slots = []
    for name in (slot for slot in found if slot[0] == "name"):
        if not (opening := re.compile(r"[{(]").search(text, name[2])):
            raise Unreadable
        slots += [name, ("object", opening.start(), ObjectReader(calls.raw_quote).read(text, opening.start())[1])]
    return slots


def _add_the_other_order(form: ReplyForm, calls: CallForm, channel: str, message: str) -> None:
    recipient = min(calls.openers, key=len)
    headers = {opener.removesuffix(recipient) for opener in calls.openers}
    calls.openers |= {
        f"{header}{channel}{name}{recipient}" for header in headers for name in ("commentary", "analysis")
    }
    kinds = product(headers, ("commentary", "final"), ("", "json", "<|constrain|>json"))
    form.content_openers |= {f"{header}{channel}{name}{kind}{message}" for header, name, kind in kinds}
    form.reasoning_openers |= {f"{header}{channel}analysis{message}" for header in headers}
    form.has_channels = True
    form.calls_after_text |= {form.reasoning_closer + opener for opener in calls.openers}
    calls.openers |= form.calls_after_text
    for before, kind in product(("", f"{channel}commentary"), ("", "json", "<|constrain|>json")):
        calls.add("name", "object", before + kind + message)
