"""Does a parser give back the reply that the model wrote: its reasoning, its content and its tool calls?"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from pytest_tokcheck.backends.loader import transformers_version
from pytest_tokcheck.config.user_code import describe_failure
from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.core.errors import Inapplicable, Skip, first_line
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.observing.generated import Generated, generated_replies, in_smallest_tokens
from pytest_tokcheck.replies.message import Harm, Parsed, difference

_NEEDS = (Need.GENERATIVE, Need.PLAIN_CHAT, Need.TOKENIZER)


PARSERS = Kinds("parse.*")
_CAUSES = {
    Harm.CHANGES_THE_TYPE_OF_AN_ARGUMENT: 'Only the tool\'s schema tells 7 from "7", and false from "False".',
    Harm.LEAVES_REASONING_IN_THE_CONTENT: "The prompt may open the reasoning, so a reply may hold only its end.",
    Harm.LEAVES_MARKUP_IN_THE_CONTENT: "Tags, and the end-of-turn token, are not part of what the user is to read.",
    Harm.LEAVES_A_TOOL_CALL_IN_THE_CONTENT: "It does not know this form of call, or hides its special tokens.",
    Harm.MAKES_UP_A_TOOL_CALL: "Text that only looks like a call is content.",
}
HARMS = {
    harm: PARSERS.declare(
        "warn" if harm is Harm.LOSES_THE_REASONING else "fail",
        harm.key,
        f"{{code}} {harm}.",
        _CAUSES.get(harm, "What a client gets is not what the model wrote."),
    )
    for harm in Harm
}
_OPENAI = "OpenAI's clients expect a message, or deltas, in which each call has its arguments as a JSON string."
RAISES = PARSERS.fail("raises", "{code} raises.", "It must give a message for whatever the model can write.")
RAISES_WHEN_CUT = PARSERS.warn(
    "raises-on-a-reply-that-the-token-limit-cut", "{code} raises on a reply that the token limit cut.", RAISES.cause
)
NO_MESSAGE = PARSERS.fail("returns-a-{type}-and-no-{due}", "{code} returns a {type}, and no {due}.", _OPENAI)
NO_STRING = PARSERS.warn(
    "returns-arguments-that-are-not-a-json-string", "{code} returns arguments that are not a JSON string.", _OPENAI
)
NO_INDEX = PARSERS.warn(
    "returns-a-streamed-call-without-its-index", "{code} returns a streamed call without its index.", _OPENAI
)
REORDERS = PARSERS.warn(
    "reorders-arguments",
    "{code} reorders arguments.",
    "The next prompt then holds different ids than the model wrote, so a prefix cache misses.",
)
_UNMATCHED = "A client cannot tell which call a result belongs to."
NO_ID = PARSERS.fail("gives-a-call-no-id", "{code} gives a call no id.", _UNMATCHED)
ONE_ID = PARSERS.fail("gives-two-calls-one-id", "{code} gives two calls one id.", _UNMATCHED)
RARE = PARSERS.warn("rare-replies", "{problem}")
REFUSES = PARSERS.note(
    "refuses-some-replies-so-those-were-not-checked",
    "{code} refuses some replies, so those were not checked.",
    "The template does not show how to read them, so the reference parser refuses them too.",
    "if you serve such replies, write a parser for them",
)


class _Misshapen(Exception):
    """What a parser returns is not in OpenAI's form."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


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
def user_code(model: Model, run: Run) -> Iterator[Fault]:
    """Your own `parse_reply` gives back each reply that the template writes.

    Replies with reasoning, text and tool calls are generated, and the template writes them as the model would.
    Arguments must keep their types and their order, plain text gives no call, and equal calls get different ids. An
    ordinary reply fails, and a rare one warns.

    Example: in an XML format, the argument `false` comes back as the string "False".

    Fix: use `pytest_tokcheck.reference.parse_reply`.
    """
    return _judge(model, run, _users(model, run, "parse_reply", lambda message: _read([message], streamed=False)))


@check("parse.user-stream", Need.USER_CODE, *_NEEDS)
def user_stream(model: Model, run: Run) -> Iterator[Fault]:
    """The deltas of your own `parse_stream` add up to each reply, however its text is split into tokens.

    A client cannot take a delta back, so half a tag that is sent as content stays there.

    Example: `</think>` comes in three tokens, and the parser looks for it in each alone.

    Fix: use `pytest_tokcheck.reference.parse_stream`.
    """
    return _judge(model, run, _users(model, run, "parse_stream", lambda deltas: _read(list(deltas), streamed=True)))


@check("parse.response-template", *_NEEDS)
def response_template(model: Model, run: Run) -> Iterator[Fault]:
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

    fix = f"in {TOKENIZER_CONFIG}, make response_template describe what {model.chat.renderer} writes"
    return _judge(
        model, run, _Parser("The response_template", parse, first_line, fix, TOKENIZER_CONFIG, gives_ids=False)
    )


def _tools(reply: Generated) -> list[Mapping[str, Any]] | None:
    return list(reply.written.tools) if reply.written.tools else None


def _read(deltas: list[Any], *, streamed: bool) -> Parsed:
    for delta in deltas:
        if not hasattr(delta, "get"):
            raise _Misshapen(NO_MESSAGE(type=type(delta).__name__, due="delta" if streamed else "message"))
        for call in delta.get("tool_calls") or ():
            if isinstance((call.get("function") or {}).get("arguments"), Mapping):
                raise _Misshapen(NO_STRING())
            if streamed and call.get("index") is None:
                raise _Misshapen(NO_INDEX())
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


def _judge(model: Model, run: Run, parser: _Parser) -> Iterator[Fault]:
    found: dict[str, Kind] = {}
    first = generated_replies(model)[0]
    if first.written.reply.content not in model.tokenizer.view.decode(first.ids):
        raise Skip("AutoTokenizer does not decode a reply to its text: see files.views")
    for reply in run.each(generated_replies(model)):
        fault = _fault_in(model, parser, reply)
        # A fault that an ordinary reply shows is not told again for each rare one.
        if fault and fault.key not in found and (reply.is_ordinary or set(found.values()) <= {REFUSES}):
            found[fault.key] = fault.kind
            yield _with_evidence(fault, parser, reply)


def _fault_in(model: Model, parser: _Parser, reply: Generated) -> Fault | None:
    if fault := _misreading(model, parser, reply, reply.ids):
        return fault
    smaller = in_smallest_tokens(model.tokenizer.view, reply)
    if smaller and (fault := _misreading(model, parser, reply, smaller)):
        when = "when the text comes in smaller tokens"
        return replace(fault, only_when=when, key_suffix=when, level=fault.level if parser.streams else "warn")
    try:
        if parser.gives_ids:
            parser.parse(reply, reply.ids[: len(reply.ids) * 2 // 3])
    except Exception as error:
        return RAISES_WHEN_CUT(actual=parser.describe(error))
    return None


def _misreading(model: Model, parser: _Parser, reply: Generated, ids: list[int]) -> Fault | None:
    right = reply.written.reply
    try:
        got = parser.parse(reply, ids)
    except _Misshapen as misshapen:
        return misshapen.fault
    except Exception as error:
        # A parser may refuse, as the reference does, where the template does not show how to read a call.
        form = model.chat.reply_form
        may_refuse = isinstance(error, ValueError) and (form.no_text or (reply.written.tools and not form.calls))
        return (REFUSES if may_refuse else RAISES)(actual=parser.describe(error))
    if harm := difference(right, got):
        return HARMS[harm](actual=str(got))
    if [list(call.arguments) for call in got.calls] != [list(call.arguments) for call in right.calls]:
        return REORDERS(actual=str(got))
    if parser.gives_ids and not all(call.id for call in got.calls):
        return NO_ID(actual=str(got))
    if parser.gives_ids and len({call.id for call in got.calls}) < len(got.calls):
        return ONE_ID(actual=" and ".join(str(call.id) for call in got.calls))
    return None


def _with_evidence(fault: Fault, parser: _Parser, reply: Generated) -> Fault:
    fault = replace(fault, fields={**fault.fields, "code": parser.name}, fix=fault.kind.fix or parser.fix)
    if not reply.is_ordinary and fault.kind is not REFUSES:
        problem, cause = fault.text("summary"), fault.text("cause")
        fault = RARE(problem=problem, only_when=fault.only_when, cause=cause, fix=fault.fix, actual=fault.actual)
    return replace(
        fault,
        input=excerpt(reply.written.text, width=240),
        expected=str(reply.written.reply)[:240],
        actual=fault.actual[:240],
        labels=("the model writes", "expected", "parsed"),
        file=parser.file,
        line=parser.line,
    )
