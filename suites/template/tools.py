"""Tool definitions, calls and results."""

import re
from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.backends.jinja import Broken, Refused, RenderError
from pytest_tokcheck.display import contrast, excerpt, quote
from pytest_tokcheck.errors import Skip
from pytest_tokcheck.inputs import chats
from pytest_tokcheck.inputs.chats import Chat
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.template import Template, with_string_arguments
from pytest_tokcheck.model.turns import between
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding, Level
from pytest_tokcheck.run import Run

_OFFERED = Chat(chats.ONE_TURN, tools=chats.TOOLS)
_ROUND = Chat(chats.TOOL_ROUND, tools=chats.TOOLS)
_CALLED = Chat(chats.CALLED, prompt=False, tools=chats.TOOLS)
_ESCAPED_HTML = re.compile(r"&#34;|&quot;|&amp;|&#39;")


def _mentions(template: Template, word: str) -> bool:
    return any(word in source for source in template.sources.values())


def _offers_tools(template: Template) -> bool:
    offered = template.attempt(_OFFERED)
    changes = template.dialect.tools or (offered is not None and offered != template.attempt(Chat(chats.ONE_TURN)))
    return changes and _mentions(template, "tools")


def _finding(
    template: Template, level: Level, summary: str, chat: Chat, wanted: str, text: str, near: str, fix: str
) -> Finding:
    return Finding(
        level,
        summary,
        input=str(chat),
        expected=wanted,
        actual=excerpt(text, text.rfind(near) if near in text else len(text), 200),
        labels=("chat", "expected", "prompt"),
        cause=f"{template} raises no error, so the model works from something else than was sent.",
        fix=f"in {template}, {fix}",
        file=template.file,
    )


@check("template.tools")
def tools(model: Model, run: Run) -> Iterator[Finding]:
    """Where a template takes tools, each one's name, description and parameters reach the prompt.

    A template that ignores tools altogether is skipped.

    Example: the template writes `tools[0]`, so the model knows of one tool only.

    Fix: loop over the tools, and write each with `tojson`.
    """
    template = model.template
    template.need(Chat(chats.ONE_TURN), "a plain chat")
    try:
        template.render(_OFFERED)
    except Broken as error:
        unwrapped = template.attempt(replace(_OFFERED, tools=[tool["function"] for tool in chats.TOOLS]))
        if unwrapped and "tide_table" in unwrapped:
            yield _crash(template, "warn", _OFFERED, error, 'tools in their usual {"type": "function"} wrapper')
        else:
            yield _crash(template, "fail", _OFFERED, error, "tools")
        return
    except Refused:
        raise Skip("the template refuses tools") from None
    if not _offers_tools(template):
        raise Skip("the template ignores tools")
    system = chats.system(chats.INSTRUCTION)
    words = {
        "tool": ("tide_table", "ferry_times"),
        "parameter": ("harbour", "days_ahead", "jetty"),
        "description": ("crossings",),
    }
    for chat in run.each(
        (_OFFERED, replace(_OFFERED, messages=(system, *chats.ONE_TURN)), replace(_OFFERED, messages=chats.TWO_TURNS))
    ):
        text = template.attempt(chat)
        for what, word in ((kind, word) for kind in words for word in words[kind] if text and word not in text):
            summary = f"The prompt lacks the {what} {quote(word)}."
            yield _finding(
                template, "fail", summary, chat, quote(word), text or "", "tide_table", "write every tool in full"
            )
            return
    text = template.render(_OFFERED)
    if _ESCAPED_HTML.search(text):
        yield _finding(
            template,
            "warn",
            "Tool definitions are HTML-escaped.",
            _OFFERED,
            "JSON",
            text,
            "&",
            "remove the escape or safe filter",
        )
    elif "'type': " in text and "'harbour'" in text:
        yield _finding(
            template,
            "warn",
            "Tool definitions are written as Python values.",
            _OFFERED,
            "JSON",
            text,
            "'harbour'",
            "write them with tojson",
        )
    elif "\\u00e1" in text:
        summary = "Non-ASCII text in tool definitions is escaped."
        yield _finding(
            template, "warn", summary, _OFFERED, '"Málaga"', text, "\\u00e1", "remove ensure_ascii from tojson"
        )


@check("template.tool-calls")
def tool_calls(model: Model, run: Run) -> Iterator[Finding]:
    """Where a template takes tools, calls and their results reach the prompt, with arguments encoded once.

    A lost result or mangled arguments fail. A lost call, lost text beside a call, and escaped non-ASCII warn. A note
    says whether arguments must be given as an object or as a JSON string.

    Example: `arguments | tojson | tojson` puts a quoted string where the model was trained to see an object.

    Fix: write every call and result, and apply `tojson` once.
    """
    template = model.template
    template.need(Chat(chats.ONE_TURN), "a plain chat")
    writes_calls = _mentions(template, "tool_calls")
    if not writes_calls and not _offers_tools(template):
        raise Skip("the template ignores tools")
    try:
        text = template.render(_ROUND)
    except Refused:
        raise Skip("the template refuses tool calls") from None
    except Broken as error:
        if template.attempt(_OFFERED) is None:
            raise Skip("the template cannot render tools: see template.tools") from None
        yield _crash(template, "fail" if writes_calls else "warn", _ROUND, error, "a tool call and its result")
        return
    run.cases += 4
    findings = [*_losses(template, text), *_arguments(template)]
    yield from sorted(findings, key=lambda finding: ("fail", "warn", "note").index(finding.level))[:1]


def _losses(template: Template, text: str) -> Iterator[Finding]:
    parallel = replace(_ROUND, messages=chats.PARALLEL_ROUND)
    later = replace(_ROUND, messages=(*chats.TOOL_ROUND, chats.assistant(chats.ANSWER), chats.user(chats.FOLLOW_UP)))
    beside = replace(
        _ROUND, messages=(*chats.ONE_TURN, chats.calling(chats.TIDE_CALL, content=chats.ANSWER), chats.TOOL_ROUND[-1])
    )
    long = replace(_ROUND, messages=(*chats.CALLED, chats.result_of(chats.TIDE_CALL, "Ebb. " * 2000 + "Slackwater")))
    wanted: list[tuple[Level, str, Chat, str]] = [
        ("fail", "A tool's result", _ROUND, chats.TIDE_RESULT),
        ("fail", "The first of two tool results", parallel, chats.TIDE_RESULT),
        ("fail", "The second of two tool results", parallel, chats.FERRY_RESULT),
        ("fail", "The user's question before a tool call", _ROUND, chats.QUESTION),
        ("fail", "The end of a long tool result", long, "Slackwater"),
        ("warn", "A tool call", _ROUND, "Fremantle"),
        ("warn", "The first of two parallel calls", parallel, "Fremantle"),
        ("warn", "The second of two parallel calls", parallel, "Rottnest"),
        ("warn", "An earlier turn's tool result", later, chats.TIDE_RESULT),
        ("warn", "A reply's text beside its tool call", beside, chats.ANSWER),
    ]
    for level, what, chat, word in wanted:
        rendered = template.attempt(chat)
        if rendered is not None and word not in rendered:
            turn = rendered.rpartition(chats.QUESTION)[2]
            if (
                word == "Fremantle"
                and chat is _ROUND
                and "tide_table" in turn.partition(chats.TIDE_RESULT)[0]
                and _mentions(template, "tool_calls")
            ):
                level, what = "fail", "A tool call's arguments"
            yield _finding(
                template,
                level,
                f"{what} never {'reach' if what.endswith('arguments') else 'reaches'} the prompt.",
                chat,
                quote(word),
                rendered,
                "\0",
                "write it, or refuse the chat with raise_exception",
            )
    turn = text.rpartition(chats.QUESTION)[2].partition(chats.TIDE_RESULT)[0]
    written = between(template.attempt(_CALLED), chats.QUESTION) or ""
    for tag in re.findall(r"<(\w+)>", written.partition("Fremantle")[0]) if "Fremantle" in written else ():
        if f"</{tag}>" not in written and re.search("tool|call|function", tag):
            summary = f"A tool call opens <{tag}> and never closes it."
            yield _finding(template, "warn", summary, _CALLED, f"</{tag}>", written, "Fremantle", f"write </{tag}>")
    if "Fremantle" in turn and (
        word := next((word for word in ("tide_table", "days_ahead", "73") if word not in turn), "")
    ):
        yield _finding(
            template,
            "fail",
            f"A tool call lacks {quote(word)}.",
            _ROUND,
            quote(word),
            text,
            "Fremantle",
            "write the name and every argument",
        )


def _arguments(template: Template) -> Iterator[Finding]:
    call = chats.calling(chats.call("tide_table", {"harbour": "Tromsø & Bodø", "days_ahead": 73}))
    chat = replace(_CALLED, messages=(*chats.ONE_TURN, call))

    def written(message: chats.Message) -> str:
        return (template.attempt(replace(chat, messages=(*chats.ONE_TURN, message))) or "").rpartition(chats.QUESTION)[
            2
        ]

    text, from_string = written(call), written(with_string_arguments(call))
    string_works = '"harbour": "Troms' in from_string
    if "Troms" not in text:
        return
    if '\\"harbour\\"' in text:
        yield _finding(
            template,
            "fail",
            "A call's arguments are encoded twice.",
            chat,
            '{"harbour": ...}',
            text,
            "harbour",
            "apply tojson once",
        )
    elif _ESCAPED_HTML.search(text):
        level: Level = "fail" if "&amp;" in text else "warn"  # or only the text around the arguments is
        yield _finding(
            template,
            level,
            "A tool call is HTML-escaped.",
            chat,
            '"Tromsø & Bodø"',
            text,
            "Troms",
            "remove the escape or safe filter",
        )
    elif "{'harbour': " in text:
        # A template that wants a string, as the OpenAI API has it, looks the same as one that has lost its tojson.
        string_works &= not re.search(r"arguments\W* is (not )?(string|mapping)", str(template.sources))
        summary = "A call's arguments are written as a Python value" + (
            ", unless they are given as a string." if string_works else "."
        )
        yield _finding(
            template,
            "warn" if string_works else "fail",
            summary,
            chat,
            '{"harbour": ...}',
            text,
            "harbour",
            "write them with tojson",
        )
    elif "Troms\\u00f8" in text:
        summary = "Non-ASCII text in a call's arguments is escaped."
        yield _finding(template, "warn", summary, chat, '"Tromsø"', text, "Troms", "remove ensure_ascii from tojson")
    elif template.dialect.string_arguments:
        yield Finding(
            "note",
            "A tool call's arguments must be a JSON string.",
            cause=f"{template} crashes on an object.",
            fix="pass json.dumps(arguments)",
        )
    elif '\\"harbour\\"' in from_string or not from_string:
        yield Finding(
            "note",
            "A tool call's arguments must be an object. The OpenAI API gives a JSON string.",
            cause=f"{template} {'encodes a string a second time' if from_string else 'raises on a string'}.",
            fix="pass json.loads(arguments)",
        )


def _crash(template: Template, level: Level, chat: Chat, error: RenderError, what: str) -> Finding:
    return Finding(
        level,
        f"The template crashes on {what}.",
        input=str(chat),
        actual=str(error),
        labels=("chat", "", "error"),
        cause=f"{template} takes tools, and breaks at {error}",
        fix=f"correct that line of {template}",
        file=template.file,
    )


@check("template.null-content")
def null_content(model: Model, run: Run) -> Iterator[Finding]:
    """A tool call renders alike whether its content is null, absent or empty.

    OpenAI clients send null. transformers 5 removes it before rendering, and other runtimes do not.

    Example: the prompt gets the word "None" before each call.

    Fix: write `message.content or ''`.
    """
    template = model.template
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
            input=str(chat),
            expected=expected,
            actual=actual,
            labels=("chat", "empty", label),
            cause=f"{template} uses the content of a call without testing it, and OpenAI clients send null.",
            fix=f"in {template}, write (message.content or ''); until then, send an empty string",
            file=template.file,
        )
        return
