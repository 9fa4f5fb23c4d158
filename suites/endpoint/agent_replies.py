"""What the server makes of a reply with tool calls or reasoning."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.endpoints.protocol import Completion, Rejected, Request
from pytest_tokcheck.endpoints.session import Server, asking
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.replies.calls import pattern_of
from pytest_tokcheck.replies.message import Call, Harm, Parsed, difference
from pytest_tokcheck.replies.parser import parse

from . import SHORT_QUESTIONS, on_server, parsed_here

LIMIT = 512  # tokens, with room for reasoning
_CALL = Call("tide_table", {"harbour": "Tromsø", "days_ahead": 3})
ASKING = Chat([examples.user("Call tide_table for the harbour Tromsø, 3 days ahead.")], tools=examples.TOOLS[:1])


CALLS = Kinds("endpoint.tool-calls")
NOT_SET_UP = CALLS.warn("not-set-up", "The server is set up without tools.")
FAILS_ON_TOOLS = CALLS.fail("error", "A request with tools makes the server fail.")
NO_CALL_SENT = CALLS.fail(
    "loses-a-tool-call-it-ends-with-tool-calls-and-sends-none",
    'The server loses a tool call: it ends with "tool_calls", and sends none.',
)
ONLY_REASONING = Kinds("endpoint.reasoning").warn(
    "sends-a-finished-reply-as-reasoning-alone", "The server sends a finished reply as reasoning alone."
)
HARMS = {
    harm: Kinds("endpoint.tool-calls", "endpoint.reasoning").fail(harm.key, f"The server {harm}.") for harm in Harm
}
_OF_REASONING = (Harm.LEAVES_REASONING_IN_THE_CONTENT, Harm.CHANGES_THE_REASONING, Harm.LOSES_THE_REASONING)
_OF_THE_ANSWER = (Harm.LOSES_CONTENT, Harm.CHANGES_THE_CONTENT)


@check("endpoint.tool-calls", Need.ENDPOINT, Need.GENERATIVE, Need.PLAIN_CHAT)
@on_server
def tool_calls(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """A tool call comes back in `tool_calls` with its arguments intact, whole and streamed.

    The model is asked for a call, and made to write one where the server allows it. If it declines, this skips. Where
    the server returns the reply's ids, its message must equal the reference parser's. One that refuses tools warns.

    Example: vLLM serves Qwen3 with `--tool-call-parser mistral`, so every call stays in the content as text.

    Fix: start the server with the parser that `tokcheck formats` names.
    """
    if "tools" not in model.chat.format.features or not server.endpoint.has_chat:
        raise Inapplicable(
            "the template takes no tools" if server.endpoint.has_chat else "the server has no chat route"
        )
    request, advice = Request(ASKING, LIMIT), server.endpoint.advice.tools
    try:
        whole = server.ask(request)
    except Rejected as refusal:
        is_setup = run.one(refusal).status < 500 or "tool" in refusal.detail.lower()
        yield (NOT_SET_UP if is_setup else FAILS_ON_TOOLS)(
            actual=refusal.detail,
            labels=("", "", "error"),
            cause="The model's template takes tools, and the server refuses a request that has some.",
            fix=advice,
        )
        return
    if whole.at_limit and whole.parsed.calls:
        raise Skip("the reply does not end after its call: see stop.turn-end")
    if whole.claims_calls and not whole.parsed.calls and not _shows_a_call(model, server, request, whole):
        yield _fault(NO_CALL_SENT, None, run.one(whole).parsed, advice)
        return
    if not _shows_a_call(model, server, request, whole):
        request = _forced(model, server, request)
    for harm, when, right, got in _harms(model, run, server, request):
        if harm not in _OF_REASONING:  # which has a check of its own
            level: Level = "warn" if harm in (*_OF_THE_ANSWER, Harm.LEAVES_MARKUP_IN_THE_CONTENT) else "fail"
            yield _fault(HARMS[harm], right, got, advice, level=level, when=when)
            return


@check("endpoint.reasoning", Need.ENDPOINT, Need.GENERATIVE, Need.PLAIN_CHAT)
@on_server
def reasoning(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """A model's reasoning stays out of `content`, and its answer stays in, whole and streamed.

    Reasoning in the content warns, because some clients split it off themselves. A lost answer fails.

    Example: llama.cpp with `--reasoning-format none` sends `<think>` and all that follows as content.

    Fix: start the server with the reasoning parser that `tokcheck formats` names.
    """
    if not model.chat.reply_form.reasoning_closer or not server.endpoint.has_chat:
        raise Inapplicable(
            "the template has no reasoning" if server.endpoint.has_chat else "the server has no chat route"
        )
    request = Request(asking(SHORT_QUESTIONS[2]), LIMIT)
    whole = server.ask(request)
    if not (whole.parsed.reasoning or _right(model, server, request, whole).reasoning):
        raise Skip("the model did not reason")
    for harm, when, right, got in _harms(model, run, server, request):
        level: Level = "fail" if harm in _OF_THE_ANSWER else "warn"
        yield _fault(HARMS[harm], right, got, server.endpoint.advice.reasoning, level=level, when=when)
        return
    # Without the reply's ids, the model may be to blame.
    if not (whole.ids or whole.at_limit or whole.parsed.content):
        yield _fault(ONLY_REASONING, None, whole.parsed, server.endpoint.advice.reasoning)


def _right(model: Model, server: Server, request: Request, reply: Completion) -> Parsed:
    """By the reply's ids. Without them, its message with whatever markup is left in the content taken out."""
    form, got = model.chat.reply_form, reply.parsed
    here = parsed_here(model, server, request, reply)
    # A server may read a call that the reference cannot, such as one with its keys in another order.
    if here and len(here.calls) >= len(got.calls):
        return here
    assert isinstance(request.prompt, Chat)
    is_unparsed = not got.reasoning and bool(form.reasoning_closer) and form.reasoning_closer in got.content
    prompt = (server.render(request.prompt) or "") if is_unparsed else ""
    rest = Parsed.of_deltas(parse(form, prompt, [got.content], request.prompt.tools))
    calls = got.calls or rest.calls or ((_CALL,) if request.prompt.tools and _has_bare_call(model, got.content) else ())
    content = rest.content if rest.reasoning or rest.calls else got.content
    for tag in _call_tags(model) if got.calls else ():
        content = content.replace(tag, "").strip()
    return Parsed(content, got.reasoning or rest.reasoning, calls)


def _call_tags(model: Model) -> list[str]:
    form = model.chat.reply_form.calls
    ends = (gap for (_, after), gaps in form.gaps.items() if after == "end" for gap in gaps) if form else ()
    return model.chat.format.tag.findall(" ".join((*form.openers, *ends))) if form else []


def _has_bare_call(model: Model, content: str) -> bool:
    """Whether a text holds the call in its tags, or what is left of it when its special tokens are hidden."""
    view, form = model.tokenizer.view, model.chat.reply_form.calls
    if _CALL.name in content and "harbour" in content and any(tag in content for tag in _call_tags(model)):
        return True
    gaps = [
        gap
        for (before, after), each in (form.gaps.items() if form else ())
        for gap in each
        if before == "name" and after in ("object", "key")
    ]
    visible = pattern_of(view.decode(view.encode(gap), hide_special=True) for gap in gaps).pattern
    return bool(re.search(rf"{_CALL.name}\s*(?:{visible})\s*(\{{\s*\W?|(?<=>))(harbour|days_ahead)", content))


def _shows_a_call(model: Model, server: Server, request: Request, reply: Completion) -> bool:
    return not reply.at_limit and bool(_right(model, server, request, reply).calls)


def _forced(model: Model, server: Server, request: Request) -> Request:
    """A grammar spells the call out in any tokens, so it counts only if the model's own special tokens came."""
    written = model.chat.writer.write(Parsed(calls=(_CALL,)), ASKING.tools)
    if written and server.endpoint.can_force:
        forced = replace(request, force=written.body)
        role_tokens = set(model.tokenizer.view.encode(written.body)) & model.tokenizer.view.added.keys()
        with suppress(Rejected):
            reply = server.ask(forced)
            if reply.ids and role_tokens <= set(reply.ids) and _shows_a_call(model, server, forced, reply):
                return forced
    raise Skip("the model declined to call a tool")


def _harms(model: Model, run: Run, server: Server, request: Request) -> Iterator[tuple[Harm, str, Parsed, Parsed]]:
    """Each with when it shows, what was right and what came."""
    whole, streamed = (server.ask(each) for each in run.each((request, replace(request, stream=True))))
    for reply, when in ((whole, ""), (streamed, "when streaming")):
        if not reply.at_limit:
            right = _right(model, server, request, reply)
            is_broken = any(not isinstance(call.arguments, dict) for call in reply.parsed.calls)
            if (
                harm := Harm.GIVES_ARGUMENTS_THAT_ARE_NOT_A_JSON_OBJECT
                if is_broken
                else difference(right, reply.parsed)
            ):
                yield harm, when, right, reply.parsed
    if not (harm := difference(whole.parsed, streamed.parsed)) or whole.at_limit or streamed.at_limit:
        return
    again = (server.ask(each, repeat=1).parsed for each in (request, replace(request, stream=True)))
    if whole.ids == streamed.ids if whole.ids and streamed.ids else tuple(again) == (whole.parsed, streamed.parsed):
        yield harm, "when streaming", whole.parsed, streamed.parsed


def _fault(kind: Kind, right: Parsed | None, got: Parsed, fix: str, *, level: Level = "fail", when: str = "") -> Fault:
    return kind(
        level=level,
        only_when=when,
        key_suffix=when,
        expected=str(right)[:240] if right and right != got else "",
        actual=str(got)[:240],
        labels=("", "the model wrote", "the server sent"),
        cause="It has no parser for this part of a reply, or one that does not fit this model.",
        fix=fix,
    )
