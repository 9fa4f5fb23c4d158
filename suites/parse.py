"""Does a parser give back the reply that the model wrote: its reasoning, its content and its tool calls?"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pytest_tokcheck.backends.loader import transformers_version
from pytest_tokcheck.checkpoint.config import TOKENIZER_CONFIG
from pytest_tokcheck.checkpoint.generated import Generated, generated_replies, in_smallest_tokens
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.config.user_code import describe_failure
from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.core.errors import Inapplicable, Skip, first_line
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.replies.message import Parsed, difference

_NEEDS = (Need.GENERATIVE, Need.PLAIN_CHAT, Need.TOKENIZER)
_REFUSES = "refuses some replies, so those were not checked"
_CAUSES = {
    "raises": "It must give a message for whatever the model can write.",
    "changes the type of an argument": 'Only the tool\'s schema tells 7 from "7", and false from "False".',
    "leaves reasoning in the content": "The prompt may open the reasoning, so a reply may hold only its end.",
    "leaves markup in the content": "Tags, and the end-of-turn token, are not part of what the user is to read.",
    "leaves a tool call in the content": "It does not know this form of call, or hides its special tokens.",
    "makes up a tool call": "Text that only looks like a call is content.",
    "reorders arguments": "The next prompt then holds different ids than the model wrote, so a prefix cache misses.",
    "gives a call no id": "A client cannot tell which call a result belongs to.",
    "returns": "OpenAI's clients expect a message, or deltas, in which each call has its arguments as a JSON string.",
    _REFUSES: "The template does not show how to read them, so the reference parser refuses them too.",
    "gives two calls one id": "A client cannot tell which result belongs to which call.",
}
# These are choices that some clients can live with.
_ONLY_WARN = ("loses the reasoning", "reorders arguments", "raises on a reply that the token limit cut")
_NO_STRING, _NO_INDEX = "returns arguments that are not a JSON string", "returns a streamed call without its index"


class _Misshapen(Exception):
    """What a parser returns is not in OpenAI's form."""


@dataclass(frozen=True)
class _Parser:
    name: str
    parse: Callable[[Generated, list[int]], Parsed]
    describe: Callable[[Exception], str]
    fix: str
    file: str
    line: int | None = None
    gives_ids: bool = True
    streams: bool = False


@check("parse.user-code", Need.USER_CODE, *_NEEDS)
def user_code(model: Model, run: Run) -> Iterator[Finding]:
    """Your own `parse_reply` gives back each reply that the template writes.

    Replies with reasoning, text and tool calls are generated, and the template writes them as the model would.
    Arguments must keep their types and their order, plain text gives no call, and equal calls get different ids. An
    ordinary reply fails, and a rare one warns.

    Example: in an XML format, the argument `false` comes back as the string "False".

    Fix: use `pytest_tokcheck.reference.parse_reply`.
    """
    return _judge(model, run, _users(model, run, "parse_reply", lambda message: _read([message], streamed=False)))


@check("parse.user-stream", Need.USER_CODE, *_NEEDS)
def user_stream(model: Model, run: Run) -> Iterator[Finding]:
    """The deltas of your own `parse_stream` add up to each reply, however its text is split into tokens.

    A client cannot take a delta back, so half a tag that is sent as content stays there.

    Example: `</think>` comes in three tokens, and the parser looks for it in each alone.

    Fix: use `pytest_tokcheck.reference.parse_stream`.
    """
    return _judge(model, run, _users(model, run, "parse_stream", lambda deltas: _read(list(deltas), streamed=True)))


@check("parse.response-template", *_NEEDS)
def response_template(model: Model, run: Run) -> Iterator[Finding]:
    """The `response_template` that the model ships gives back each reply that its chat template writes.

    transformers' `parse_response`, TRL, and the `hf` parsers of vLLM and SGLang all go by it.

    Example: a fine-tune changes the chat template to XML calls, and the response template still expects JSON.

    Fix: make the response template describe what the chat template writes.
    """
    if not model.config.read(TOKENIZER_CONFIG).get("response_template"):
        raise Inapplicable("the model ships no response_template")
    tokenizer = model.tokenizer.loaded.tokenizer
    if not getattr(tokenizer, "response_template", None) or not hasattr(tokenizer, "get_response_parser"):
        raise Skip(f"transformers {transformers_version()} reads no response_template")

    def parse(reply: Generated, ids: list[int]) -> Parsed:
        return Parsed.of(tokenizer.parse_response(ids, prefix=reply.prompt_ids, tools=_tools(reply)))

    fix = f"in {TOKENIZER_CONFIG}, make response_template describe what {model.chat.template} writes"
    return _judge(
        model, run, _Parser("The response_template", parse, first_line, fix, TOKENIZER_CONFIG, gives_ids=False)
    )


def _tools(reply: Generated) -> list[Mapping[str, Any]] | None:
    return list(reply.written.tools) if reply.written.tools else None


def _read(deltas: list[Any], *, streamed: bool) -> Parsed:
    for delta in deltas:
        if not hasattr(delta, "get"):
            raise _Misshapen(f"returns a {type(delta).__name__}, and no {'delta' if streamed else 'message'}")
        for call in delta.get("tool_calls") or ():
            if isinstance((call.get("function") or {}).get("arguments"), Mapping):
                raise _Misshapen(_NO_STRING)
            if streamed and call.get("index") is None:
                raise _Misshapen(_NO_INDEX)
    return Parsed.of_deltas(deltas)


def _users(model: Model, run: Run, name: str, read: Callable[[Any], Parsed]) -> _Parser:
    code, tokenizer = run.user_code, model.tokenizer.loaded.tokenizer
    function = code.function(name)
    return _Parser(
        f"{name} in {code.path.name}",
        lambda reply, ids: read(function(tokenizer, list(reply.prompt_ids), list(ids), deepcopy(_tools(reply)))),
        lambda error: describe_failure(error, code.path),
        f"use pytest_tokcheck.reference.{name}, which learns the form of a reply from the template",
        code.path.name,
        code.line_of(name),
        streams=name == "parse_stream",
    )


def _judge(model: Model, run: Run, parser: _Parser) -> Iterator[Finding]:
    harms: set[str] = set()
    first = generated_replies(model)[0]
    if first.written.reply.content not in model.tokenizer.view.decode(first.ids):
        raise Skip("AutoTokenizer does not decode a reply to its text: see files.views")
    for reply in run.each(generated_replies(model)):
        for harm, got in _breaches(model, parser, reply):
            # A fault that an ordinary reply shows is not told again for each rare one.
            if harm not in harms and (reply.is_ordinary or not harms - {_REFUSES}):
                harms.add(harm)
                yield _finding(parser, reply, harm, got)
            break


def _breaches(model: Model, parser: _Parser, reply: Generated) -> Iterator[tuple[str, str]]:
    right = reply.written.reply
    for ids, when in (
        (reply.ids, ""),
        (in_smallest_tokens(model.tokenizer.view, reply), " when the text comes in smaller tokens"),
    ):
        try:
            got = parser.parse(reply, ids) if ids else right
        except _Misshapen as shape:
            yield str(shape), ""
            return
        except Exception as error:
            # A parser may refuse, as the reference does, where the template does not show how to read a call.
            form = model.chat.reply_form
            may_refuse = isinstance(error, ValueError) and (form.no_text or (reply.written.tools and not form.calls))
            yield _REFUSES if may_refuse else f"raises{when}", parser.describe(error)
            return
        if harm := difference(right, got):
            yield harm + when, str(got)
        if [list(call.arguments) for call in got.calls] != [list(call.arguments) for call in right.calls]:
            yield "reorders arguments", str(got)
        if parser.gives_ids and ids and not all(call.id for call in got.calls):
            yield "gives a call no id", str(got)
        if parser.gives_ids and ids and len({call.id for call in got.calls}) < len(got.calls):
            yield "gives two calls one id", " and ".join(str(call.id) for call in got.calls)
    try:
        if parser.gives_ids:
            parser.parse(reply, reply.ids[: len(reply.ids) * 2 // 3])
    except Exception as error:
        yield "raises on a reply that the token limit cut", parser.describe(error)


def _finding(parser: _Parser, reply: Generated, harm: str, got: str) -> Finding:
    fails = (
        reply.is_ordinary
        and harm not in (*_ONLY_WARN, _NO_STRING, _NO_INDEX)
        and not (harm.endswith("tokens") and not parser.streams)
    )
    kind = next((kind for kind in _CAUSES if harm.startswith(kind)), None)
    return Finding(
        "note" if harm == _REFUSES else "fail" if fails else "warn",
        f"{parser.name} {harm}.",
        key=harm if reply.is_ordinary else "rare replies",
        input=excerpt(reply.written.text, width=240),
        expected=str(reply.written.reply)[:240],
        actual=got[:240],
        labels=("the model writes", "expected", "parsed"),
        cause=_CAUSES[kind] if kind else "What a client gets is not what the model wrote.",
        fix="if you serve such replies, write a parser for them" if harm == _REFUSES else parser.fix,
        file=parser.file,
        line=parser.line,
    )
