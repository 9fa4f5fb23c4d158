"""Tool definitions, calls and results."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.turns import between
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import contrast, excerpt, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.renderer import Template, with_string_arguments
from pytest_tokcheck.template.sandbox import Broken, Refused, RenderError

_OFFERED = Chat(examples.ONE_TURN, tools=examples.TOOLS)
_ROUND = Chat(examples.TOOL_ROUND, tools=examples.TOOLS)
_CALLED = Chat(examples.CALLED, add_generation_prompt=False, tools=examples.TOOLS)
_ESCAPED_HTML = re.compile(r"&#34;|&quot;|&amp;|&#39;")
_UNESCAPE = "remove the escape or safe filter"
_USE_JSON = "write them with tojson"
_NO_ASCII = "remove ensure_ascii from tojson"


def _mentions(template: Template, word: str) -> bool:
    return any(word in source for source in template.sources.values())


def _offers_tools(template: Template) -> bool:
    offered = template.attempt(_OFFERED)
    changes = template.dialect.tools or (offered is not None and offered != template.attempt(Chat(examples.ONE_TURN)))
    return changes and _mentions(template, "tools")


@dataclass(frozen=True)
class _Prompt:
    """What a template made of a chat, as the evidence of a finding."""

    template: Template
    chat: Chat
    text: str

    def finding(self, level: Level, summary: str, *, wanted: str, fix: str, near: str = "") -> Finding:
        at = self.text.rfind(near) if near in self.text else len(self.text)
        return Finding(
            level,
            summary,
            key=re.sub(r'"[^"]*"|<\w+>', "", summary),
            input=str(self.chat),
            request=self.template.request(self.chat),
            expected=wanted,
            actual=excerpt(self.text, at, 200),
            labels=("chat", "expected", "prompt"),
            cause=f"{self.template} raises no error, so the model works from something else than was sent.",
            fix=f"in {self.template}, {fix}",
            file=self.template.file,
        )


@check("template.tools", Need.PLAIN_CHAT)
def tools(model: Model, run: Run) -> Iterator[Finding]:
    """Where a template takes tools, each one's name, description and parameters reach the prompt.

    A template that ignores tools altogether is skipped.

    Example: the template writes `tools[0]`, so the model knows of one tool only.

    Fix: loop over the tools, and write each with `tojson`.
    """
    template = model.chat.template
    try:
        template.render(run.one(_OFFERED))
    except Broken as error:
        unwrapped = template.attempt(replace(_OFFERED, tools=[tool["function"] for tool in examples.TOOLS]))
        if unwrapped and "tide_table" in unwrapped:
            yield _crash(template, "warn", _OFFERED, error, 'tools in their usual {"type": "function"} wrapper')
        else:
            yield _crash(template, "fail", _OFFERED, error, "tools")
        return
    except Refused:
        raise Skip("the template refuses tools") from None
    if not _offers_tools(template):
        raise Skip("the template ignores tools")
    yield from islice(_missing_parts(template, run), 1)  # A lost tool takes its parameters with it.
    yield from _escaped_definitions(template)


def _missing_parts(template: Template, run: Run) -> Iterator[Finding]:
    words = {
        "tool": ("tide_table", "ferry_times"),
        "parameter": ("harbour", "days_ahead", "jetty"),
        "description": ("crossings",),
    }
    for messages in run.each(
        (examples.ONE_TURN, (examples.system(examples.INSTRUCTION), *examples.ONE_TURN), examples.TWO_TURNS)
    ):
        chat = replace(_OFFERED, messages=messages)
        if text := template.attempt(chat):
            prompt, fix = _Prompt(template, chat, text), "write every tool in full"
            for what, word in ((kind, quote(word)) for kind in words for word in words[kind] if word not in text):
                yield prompt.finding(
                    "fail", f"The prompt lacks the {what} {word}.", wanted=word, near="tide_table", fix=fix
                )


def _escaped_definitions(template: Template) -> Iterator[Finding]:
    text = template.render(_OFFERED)
    warn = partial(_Prompt(template, _OFFERED, text).finding, "warn")
    if _ESCAPED_HTML.search(text):
        yield warn("Tool definitions are HTML-escaped.", wanted="JSON", near="&", fix=_UNESCAPE)
    elif "'type': " in text and "'harbour'" in text:
        yield warn("Tool definitions are written as Python values.", wanted="JSON", near="'harbour'", fix=_USE_JSON)
    elif "\\u00e1" in text:
        yield warn("Non-ASCII text in tool definitions is escaped.", wanted='"Málaga"', near="\\u00e1", fix=_NO_ASCII)


@check("template.tool-calls", Need.PLAIN_CHAT)
def tool_calls(model: Model, run: Run) -> Iterator[Finding]:
    """Where a template takes tools, calls and their results reach the prompt, with arguments encoded once.

    A lost result or mangled arguments fail. A lost call, lost text beside a call, and escaped non-ASCII warn. A note
    says whether arguments must be given as an object or as a JSON string.

    Example: `arguments | tojson | tojson` puts a quoted string where the model was trained to see an object.

    Fix: write every call and result, and apply `tojson` once.
    """
    template = model.chat.template
    writes_calls = _mentions(template, "tool_calls")
    if not writes_calls and not _offers_tools(template):
        raise Skip("the template ignores tools")
    try:
        text = template.render(run.one(_ROUND))
    except Refused:
        raise Skip("the template refuses tool calls") from None
    except Broken as error:
        if template.attempt(_OFFERED) is None:
            raise Skip("the template cannot render tools: see template.tools") from None
        yield _crash(template, "fail" if writes_calls else "warn", _ROUND, error, "a tool call and its result")
        return
    yield from _losses(template, text, run)
    yield from _incomplete_call(template, text)
    yield from _arguments(template)


def _losses(template: Template, text: str, run: Run) -> Iterator[Finding]:
    parallel = replace(_ROUND, messages=examples.PARALLEL_ROUND)
    later = replace(
        _ROUND, messages=(*examples.TOOL_ROUND, examples.assistant(examples.ANSWER), examples.user(examples.FOLLOW_UP))
    )
    beside = replace(
        _ROUND,
        messages=(
            *examples.ONE_TURN,
            examples.calling(examples.TIDE_CALL, content=examples.ANSWER),
            examples.TOOL_ROUND[-1],
        ),
    )
    long = replace(
        _ROUND, messages=(*examples.CALLED, examples.result_of(examples.TIDE_CALL, "Ebb. " * 2000 + "Slackwater"))
    )
    wanted: list[tuple[Level, str, Chat, str]] = [
        ("fail", "A tool's result", _ROUND, examples.TIDE_RESULT),
        ("fail", "The first of two tool results", parallel, examples.TIDE_RESULT),
        ("fail", "The second of two tool results", parallel, examples.FERRY_RESULT),
        ("fail", "The user's question before a tool call", _ROUND, examples.QUESTION),
        ("fail", "The end of a long tool result", long, "Slackwater"),
        ("warn", "A tool call", _ROUND, "Fremantle"),
        ("warn", "The first of two parallel calls", parallel, "Fremantle"),
        ("warn", "The second of two parallel calls", parallel, "Rottnest"),
        ("warn", "An earlier turn's tool result", later, examples.TIDE_RESULT),
        ("warn", "A reply's text beside its tool call", beside, examples.ANSWER),
    ]
    fix = "write it, or refuse the chat with raise_exception"
    if "Fremantle" not in text and "tide_table" in _turn_of_the_call(text) and _mentions(template, "tool_calls"):
        summary = "A tool call's arguments never reach the prompt."
        yield _Prompt(template, _ROUND, text).finding("fail", summary, wanted='"Fremantle"', fix=fix)
    results_lost, calls_lost = examples.TIDE_RESULT not in text, "Fremantle" not in text
    for level, what, chat, word in run.each(wanted):
        if chat is not _ROUND and ((results_lost and "result" in what) or (calls_lost and "calls" in what)):
            continue
        if (rendered := template.attempt(chat)) is not None and word not in rendered:
            prompt = _Prompt(template, chat, rendered)
            yield prompt.finding(level, f"{what} never reaches the prompt.", wanted=quote(word), fix=fix)


def _turn_of_the_call(text: str) -> str:
    return text.rpartition(examples.QUESTION)[2].partition(examples.TIDE_RESULT)[0]


def _incomplete_call(template: Template, text: str) -> Iterator[Finding]:
    written = between(template.attempt(_CALLED), examples.QUESTION) or ""
    for tag in re.findall(r"<(\w+)>", written.partition("Fremantle")[0]) if "Fremantle" in written else ():
        if (closer := f"</{tag}>") not in written and re.search("tool|call|function", tag):
            prompt, summary = _Prompt(template, _CALLED, written), f"A tool call opens <{tag}> and never closes it."
            yield prompt.finding("warn", summary, wanted=closer, near="Fremantle", fix=f"write {closer}")
    turn = _turn_of_the_call(text)
    missing = [quote(word) for word in ("tide_table", "days_ahead", "73") if word not in turn]
    if missing and "Fremantle" in turn:
        prompt, fix = _Prompt(template, _ROUND, text), "write the name and every argument"
        yield prompt.finding("fail", f"A tool call lacks {missing[0]}.", wanted=missing[0], near="Fremantle", fix=fix)


def _arguments(template: Template) -> Iterator[Finding]:
    call = examples.calling(examples.call("tide_table", {"harbour": "Tromsø & Bodø", "days_ahead": 73}))
    chat, with_string = (
        replace(_CALLED, messages=(*examples.ONE_TURN, m)) for m in (call, with_string_arguments(call))
    )
    text, from_string = (
        (template.attempt(each) or "").rpartition(examples.QUESTION)[2] for each in (chat, with_string)
    )
    if "Troms" not in text:
        return
    finding = partial(_Prompt(template, chat, text).finding, near="Troms", wanted='{"harbour": "Tromsø & Bodø", ...}')
    if '\\"harbour\\"' in text:
        yield finding("fail", "A call's arguments are encoded twice.", fix="apply tojson once")
    elif _ESCAPED_HTML.search(text):
        # Without "&amp;", only the text around the arguments is.
        yield finding("fail" if "&amp;" in text else "warn", "A tool call is HTML-escaped.", fix=_UNESCAPE)
    elif "{'harbour': " in text:
        # A template that wants a string, as the OpenAI API has it, looks the same as one that has lost its tojson.
        takes_both = re.search(r"arguments\W* is (not )?(string|mapping)", str(template.sources))
        summary = "A call's arguments are written as a Python value"
        if '"harbour": "Troms' in from_string and not takes_both:
            yield finding("warn", f"{summary}, unless they are given as a string.", fix=_USE_JSON)
        else:
            yield finding("fail", f"{summary}.", fix=_USE_JSON)
    elif "Troms\\u00f8" in text:
        yield finding("warn", "Non-ASCII text in a call's arguments is escaped.", fix=_NO_ASCII)
    elif template.dialect.string_arguments:
        yield Finding(
            "note",
            "A tool call's arguments must be a JSON string.",
            key="wants-string",
            cause=f"{template} crashes on an object.",
            fix="pass json.dumps(arguments)",
        )
    elif '\\"harbour\\"' in from_string or not from_string:
        yield Finding(
            "note",
            "A tool call's arguments must be an object. The OpenAI API gives a JSON string.",
            key="wants-object",
            cause=f"{template} {'encodes a string a second time' if from_string else 'raises on a string'}.",
            fix="pass json.loads(arguments)",
        )


def _crash(template: Template, level: Level, chat: Chat, error: RenderError, what: str) -> Finding:
    return Finding(
        level,
        f"The template crashes on {what}.",
        key=f"crashes on {what.split()[-1]}{'' if level == 'fail' else ' perhaps'}",
        input=str(chat),
        request=template.request(chat),
        actual=str(error),
        labels=("chat", "", "error"),
        cause=f"{template} takes tools, and breaks at {error}",
        fix=f"correct that line of {template}",
        line=template.line_in_file(chat, error.line),
        file=template.file,
    )


@check("template.null-content", Need.PLAIN_CHAT)
def null_content(model: Model, run: Run) -> Iterator[Finding]:
    """A tool call renders alike whether its content is null, absent or empty.

    OpenAI clients send null. transformers 5 removes it before rendering, and other runtimes do not.

    Example: the prompt gets the word "None" before each call.

    Fix: write `message.content or ''`.
    """
    template = model.chat.template
    empty = template.attempt(_ROUND)
    if empty is None or "Fremantle" not in empty:
        raise Skip("the template writes no tool calls")
    question, call, result = template.dialect.adapt(_ROUND).messages[-3:]
    absent = {key: value for key, value in call.items() if key != "content"}
    for label, message in run.each((("null", {**call, "content": None}), ("absent", absent))):
        adapted = template.dialect.adapt(_ROUND)
        chat = replace(adapted, messages=(*adapted.messages[:-3], question, message, result))
        try:
            text = template.render_as_is(chat)
        except Refused:
            continue
        except Broken as error:
            expected, actual = "as with empty content", str(error)
        else:
            if text.split() == empty.split():
                continue
            expected, actual = contrast(empty, text)
        yield Finding(
            "warn",
            f"A tool call with {label} content does not render as one with empty content.",
            key="not-as-empty",
            input=str(chat),
            request=template.request(chat),
            expected=expected,
            actual=actual,
            labels=("chat", "empty", label),
            cause=f"{template} uses the content of a call without testing it, and OpenAI clients send null.",
            fix=f"in {template}, write (message.content or ''); until then, send an empty string",
            file=template.file,
        )
