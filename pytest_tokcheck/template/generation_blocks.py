"""Write {% generation %} blocks for a template, from its probed format.

The template is kept whole, and its output is split at the marks of a reply. So nothing depends on how it is written.
"""

import json
import re
from collections.abc import Iterator

from pytest_tokcheck.conversations import examples as e
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.tags import between

# A message's own text gets a guard inside each mark, so that only the template's marks are found.
_HEAD = """\
{#- The chat template stands unchanged inside whole_chat. The other lines mark each reply for assistant_only_loss. -#}
{%- macro guarded(text) %}{{ text
GUARDS
}}{% endmacro %}
{%- set safe = namespace(chat=[], fields={}, parts=[]) %}
{%- for entry in messages %}
    {%- set safe.fields = entry %}
    {%- for key, value in entry.items() if key not in ("role", "tool_calls") %}
        {%- if value is string and guarded(value) != value %}
            {%- set safe.fields = dict(safe.fields, **{key: guarded(value)}) %}
        {%- elif value is sequence and value is not string and value is not mapping %}
            {%- set safe.parts = [] %}
            {%- for part in value %}
                {%- set has_text = part is mapping and part.text is string %}
                {%- set safe.parts = safe.parts + [dict(part, text=guarded(part.text)) if has_text else part] %}
            {%- endfor %}
            {%- set safe.fields = dict(safe.fields, **{key: safe.parts}) %}
        {%- endif %}
    {%- endfor %}
    {%- set safe.chat = safe.chat + [safe.fields] %}
{%- endfor %}
{%- set messages = safe.chat %}
{%- set whole_chat %}
"""
_TAIL = """{%+ endset %}
{%- set reply_opens, reply_ends = "\\ue000opens\\ue000", "\\ue000ends\\ue000" %}
{%- set marked_chat = whole_chat
REPLACEMENTS
%}
{%- for stretch in marked_chat.split(reply_opens) %}
    {%- set parts = stretch.replace("~not-a-mark-7319~", "").split(reply_ends) %}
    {%- if loop.first or not parts[0] | trim or (loop.last and add_generation_prompt and parts | length == 1) %}
        {{- parts | join }}
    {%- else %}
        {%- generation %}{{- parts[0] }}{%- endgeneration %}
        {{- parts[1:] | join }}
    {%- endif %}
{%- endfor %}
"""


def with_generation_blocks(source: str, form: ChatFormat) -> Iterator[str]:
    """Ways to write it, the likeliest first. Each has yet to be tested."""
    header = form.reply_header.rstrip(" ") or form.user_end.strip(" ")
    if not header.strip():
        return
    # Where the template writes a token by its name, so do the blocks: a trainer may change the tokenizer's EOS.
    tokens = form.renderer.tokens.items()
    named = {text: name for name, text in tokens if text and text not in source and re.search(rf"\b{name}\b", source)}

    def literal(text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, named))})", text) if named else [text]
        return " ~ ".join(named.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)

    def step(text: str, replacement: str) -> str:
        return f"    | replace({literal(text)}, {replacement})"

    prefill = form.prompt_tail.partition(header)[2]
    resumes, results = _after_a_result(form)
    opening = [step(opener, f"{literal(opener)} ~ reply_opens") for opener in (header, *resumes)]
    if prefill.strip():
        opening.append(f"    | replace(reply_opens ~ {literal(prefill)}, {literal(prefill)} ~ reply_opens)")
    first, offer = _before_a_first_reply(form) if not form.has_own_header or not form.reply_header.strip() else ([], [])
    opening += [step(tag, f"{literal(tag)} ~ reply_opens") for tag in first]
    for ends in _ends(form, results):
        # What follows a header or a tool result may be no reply, but another turn.
        others = [text for text in (*_other_openers(form, ends), *results[: len(resumes)], *offer) if text not in ends]
        # Where replies have no header of their own, one may follow another.
        again = " ~ reply_opens" * (not form.has_own_header or not form.reply_header.strip())
        steps = [*opening, *(step(end, f"{literal(end)} ~ reply_ends{again}") for end in ends)]
        steps += [step(text, f"reply_ends ~ {literal(text)}") for text in dict.fromkeys(others)]
        marks = dict.fromkeys(mark.strip() for mark in (header, *resumes, *first, *ends, *others) if mark.strip()[1:])
        guards = [step(mark, f'{literal(mark[0])} ~ "~not-a-mark-7319~" ~ {literal(mark[1:])}') for mark in marks]
        yield (
            _HEAD.replace("GUARDS", "\n".join(guards))
            + source.removesuffix("\n")
            + _TAIL.replace("REPLACEMENTS", "\n".join(steps))
        )


def _after_a_result(form: ChatFormat) -> tuple[list[str], list[str]]:
    """Where a reply has no header after a tool result: the text that it follows. And the tags that open a result."""

    def text(*messages: Message) -> str:
        return form.renderer.attempt(Chat(messages, False, e.TOOLS)) or ""

    answered = between(text(*e.TOOL_ROUND, e.assistant(e.ANSWER)), e.TIDE_RESULT, e.ANSWER) or ""
    own = form.tag.findall(between(text(*e.CALLED), "Fremantle") or "")
    results = [tag for tag in form.tag.findall(form.before_result) if tag not in own]
    tags = [tag for tag in form.tag.findall(answered) if tag not in (form.think_tags or ())]
    return tags[-1:] if not (form.reply_opener and form.opens_after_result) else [], results or own[-1:]


def _before_a_first_reply(form: ChatFormat) -> tuple[list[str], list[str]]:
    """The tags that a reply follows if no question comes before it, and the one with which tools may stand there."""
    chats = (Chat((*start, e.assistant(e.ANSWER), *e.ONE_TURN)) for start in ((), (e.system(e.INSTRUCTION),)))
    texts = (text for chat in chats if e.ANSWER in (text := form.renderer.attempt(chat) or ""))
    tags = [
        tag
        for text in texts
        for tag in form.tag.findall(text.partition(e.ANSWER)[0])[-1:]
        if tag not in form.before_reply
    ]
    offered = form.tag.findall(form.renderer.attempt(Chat(e.ONE_TURN, tools=e.TOOLS)) or "")
    return list(dict.fromkeys(tags)), [tag for tag in offered if tag not in form.plain_prompt][:1]


def _ends(form: ChatFormat, results: list[str]) -> Iterator[list[str]]:
    """Some formats end a reply, or a call, only with the next turn's opener."""
    ends = sorted(form.reply_ends) or form.tag.findall(form.before_question)[:1] or [form.user_header.strip()]
    if not all(ends):
        return
    if form.closes_calls or not results:
        yield ends
    yield list(dict.fromkeys((*ends, *results[:1])))
    yield list(dict.fromkeys(filter(None, (*ends, *results[:1], form.user_opener))))


def _other_openers(form: ChatFormat, ends: list[str]) -> Iterator[str]:
    """What opens a system message or a question, behind a reply and its end."""
    opening = form.renderer.attempt(Chat((e.system(e.INSTRUCTION), *e.ONE_TURN))) or ""
    own = [tag for tag in form.tag.findall(opening.partition(e.INSTRUCTION)[0]) if "system" in tag.lower()]
    yield from own[:1]
    late_system = Chat((*e.ANSWERED, e.system(e.INSTRUCTION), e.user(e.FOLLOW_UP)))
    for chat, said in (
        (Chat(e.TWO_TURNS), e.FOLLOW_UP),
        (Chat(e.TWO_TURNS, tools=e.TOOLS), e.FOLLOW_UP),
        (late_system, e.INSTRUCTION),
    ):
        gap = between(form.renderer.attempt(chat), e.ANSWER, said) or ""
        for end in ends:
            gap = gap.rpartition(end)[2]
        tag = form.tag.match(gap := gap.strip())
        opener = tag[0] if tag and tag[0] not in form.reply_header else gap
        if opener and opener not in form.reply_header:
            yield opener
