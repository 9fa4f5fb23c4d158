"""The laws of a reply, on each of a server's routes for agents."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.values import REASONING_FIELDS
from pytest_tokcheck.core.display import contrast, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.endpoints.protocol import Completion, Rejected, Request
from pytest_tokcheck.endpoints.routes import ServerRoute, routes_of
from pytest_tokcheck.endpoints.session import Server, asking
from pytest_tokcheck.endpoints.wire import Flaw
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.replies.message import Harm, Parsed, difference

from . import SHORT_QUESTIONS, on_server
from .agent_replies import ASKING, HARMS, LIMIT, ONLY_REASONING
from .route_features import across_routes, on_route

_PARALLEL = Chat(
    [examples.user("Call tide_table for Tromsø and ferry_times for Bodø, both at once.")], tools=examples.TOOLS
)
# llama.cpp can abort where a model calls a tool that is not offered, so the others stay.
_BARE = Chat([examples.user("Call ring_bell.")], tools=[*examples.TOOLS, examples.BARE_TOOL])
_QUESTION = asking(SHORT_QUESTIONS[2])
_RESULT = "High water is at noon."
_OF_A_PARSER = tuple(f"{check}/{kind.key}" for kind in HARMS.values() for check in kind.checks)

REPLIES = Kinds("endpoint.route-replies")
STREAM_DIFFERS = REPLIES.fail(
    "{api}-streams-other-{part}",
    "{route} streams other {part} than its whole reply has.",
    "Its stream does not add up to its whole reply, each time that it is asked.",
)
OFF_SPEC = REPLIES.fail(
    "{api}-{flaw_key}", "{route} {flaw}.", "A client's SDK raises on that, or reads the reply wrongly."
)
_TOLERATED = (
    Flaw.NO_USAGE,
    Flaw.BLOCK_LEFT_OPEN,
    Flaw.INDEX_SKIPPED,
    Flaw.END_DIFFERS,
    Flaw.CALL_WITHOUT_TYPE,
)  # by some clients
SHARED_INDEX = REPLIES.fail(
    "{api}-calls-share-an-index",
    "{route} streams parallel tool calls under one index.",
    "Clients add deltas up by their index, and get one call with both names and broken arguments.",
)
BLANK_BLOCK = REPLIES.warn(
    "{api}-stream-adds-blank-text",
    "{route} streams a blank text block that its whole reply lacks.",
    "A client sends it back, so the next prompt holds what the model did not say there, and some APIs refuse it.",
)
ROUTES_DIFFER = REPLIES.warn(
    "{api}-{harm_key}", "{route} {harm}.", "The chat route gives the same request another reply, each time."
)
FALSE_END = REPLIES.fail(
    "{api}-cut-reply-looks-whole",
    "{route} ends a reply that the token limit cut as {reason}.",
    "A client takes half an answer, or half a call, for a whole one.",
)
CALLS_UNANNOUNCED = REPLIES.warn(
    "{api}-calls-unannounced", "{route} ends a reply with tool calls as {reason}.", "Some clients then end their loop."
)
STOP_UNANNOUNCED = REPLIES.warn(
    "{api}-stop-sequence-unannounced",
    '{route} ends a reply at a stop sequence as "end_turn".',
    "A client cannot tell that its sequence was met.",
)
CHOICE_IGNORED = REPLIES.warn(
    "{api}-ignores-tool-choice-{choice}", "{route} ignores the tool_choice {choice}.", "The reply {holds}."
)
ANSWER_AS_REASONING = REPLIES.fail(
    "{api}-answer-as-reasoning",
    "{route} sends the answer as reasoning, with thinking turned off.",
    "Its parser waits for the end of reasoning that never began, so the client gets an empty answer.",
)
RAISES = REPLIES.fail(
    "{api}-error-{when}", "{route} answers with an error, {when}.", "The same request works otherwise."
)
NOT_TAKEN_BACK = REPLIES.fail(
    "{api}-refuses-its-own-{what}",
    "{route} refuses its own {what} when a client sends it back.",
    "It stays in the client's history, so every later request fails too.",
)
NOT_IN_PROMPT = REPLIES.fail(
    "{api}-forgets-its-own-{what}",
    "{route} leaves its own {what} out of the next prompt.",
    "The model does not see what it did, and does it again.",
    same_as=("endpoint.routes/{api}-loses-{what}", "endpoint.agent-prompt/{part}-lost"),
)
REWRITES = REPLIES.warn(
    "{api}-rewrites-the-prompt",
    "{route} builds a second prompt that does not begin with the first.",
    "The local template's does. The prefix cache misses in each round.",
    same_as=("endpoint.chat-prompt/builds-a-different-prompt",),
)
DECLINED = REPLIES.note("declined", "The model made no tool call, so the laws of calls were not tried.")


@check("endpoint.route-replies", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def route_replies(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """On each route, a stream adds up to the whole reply, the finish reason is true, and the reply is taken back.

    It asks with thinking on and off, with and without tools, for one call and for two, with each `tool_choice`, and
    with limits that cut the reasoning, the text and the call. It then answers the calls for two rounds. Replies are
    compared only if each repeats.

    Example: on /v1/responses, a reply that the limit cut has the status `completed`.

    Fix: use another route, and report it to the server's makers with the finding's `curl` line.
    """
    present, has_called, found = routes_of(server), False, list[Fault]()
    takes_tools = not model.chat.exists or "tools" in model.chat.format.features
    for route in run.each(present):
        try:
            route.ask(Request(_QUESTION, LIMIT))
        except Rejected:
            continue  # endpoint.routes reports it.
        own = list(_of_answers(route, present[0]))
        if takes_tools and (calling := _with_a_call(route)):
            has_called = True
            own += [*_of_calls(route, present[0], calling), *_of_the_loop(model, route, calling)]
        found += [on_route(route, fault, request) for fault, request in own]
    yield from across_routes(found)
    if takes_tools and not has_called:
        yield DECLINED()


_Found = Iterator[tuple[Fault, Request]]


def _with_a_call(route: ServerRoute) -> Request | None:
    for request in (Request(ASKING, LIMIT), Request(ASKING, LIMIT, choice="required")):
        with suppress(Rejected):
            if (reply := route.ask(request)).parsed.calls and not reply.at_limit:
                return request
    return None


def _of_answers(route: ServerRoute, first: ServerRoute) -> _Found:
    plain = Request(_QUESTION, LIMIT)
    yield from _adds_up(route, first, plain)
    yield from _says_when_cut(route, plain)
    if route.api == "messages" and len(said := route.ask(plain).parsed.content) > 2:
        with suppress(Rejected):
            reply = route.ask(stopped := replace(plain, stop=said[-3:]))
            if reply.parsed != route.ask(plain).parsed and reply.reason == "end_turn" and _repeats(route, plain):
                yield STOP_UNANNOUNCED(), stopped
    for effort in ("none", "medium") if route.ask(plain).parsed.reasoning else ("medium",):
        with suppress(Rejected):  # endpoint.clients tries the efforts that clients send.
            request = Request(replace(_QUESTION, arguments={"enable_thinking": effort != "none"}), LIMIT, effort=effort)
            reply = route.ask(request)
            if effort == "none" and reply.parsed.reasoning and not (reply.parsed.content or reply.at_limit):
                same_as = (f"endpoint.reasoning/{ONLY_REASONING.key}",)
                yield _fault(ANSWER_AS_REASONING, None, reply.parsed, same_as=same_as), request
            yield from _adds_up(route, first, request)


def _of_calls(route: ServerRoute, first: ServerRoute, calling: Request) -> _Found:
    whole = route.ask(calling)
    if not whole.claims_calls and not calling.choice:
        yield CALLS_UNANNOUNCED(reason=quote(whole.reason)), calling
    yield from _adds_up(route, first, calling)
    for request in (Request(_PARALLEL, LIMIT), Request(_BARE, LIMIT), Request(ASKING, LIMIT, choice="tide_table")):
        with suppress(Rejected):
            yield from _adds_up(route, first, request)
    yield from _says_when_cut(route, calling)
    offered = replace(_QUESTION, tools=ASKING.tools)
    for chat, choice in ((ASKING, "none"), (offered, "required"), (offered, "tide_table")):
        with suppress(Rejected):  # A server may say that it does not know a choice.
            reply = route.ask(request := Request(chat, LIMIT, choice=choice))
            if bool(reply.parsed.calls) == (choice == "none") and not reply.at_limit:
                holds = "holds a call" if reply.parsed.calls else "holds no call"
                named = "function" if choice == "tide_table" else choice
                yield _fault(CHOICE_IGNORED, None, reply.parsed, choice=named, holds=holds), request


def _repeats(route: ServerRoute, *requests: Request) -> bool:
    return all(route.ask(each, repeat=1).parsed == route.ask(each).parsed for each in requests)


def _adds_up(route: ServerRoute, first: ServerRoute, request: Request) -> _Found:
    streaming, whole = replace(request, stream=True), route.ask(request)
    try:
        streamed = route.ask(streaming)
    except Rejected as refusal:
        yield _error(RAISES, refusal, when="when streaming"), streaming
        return
    flaws = [(flaw, each) for each in (request, streaming) for flaw in route.ask(each).flaws]
    for flaw, each in flaws:
        yield OFF_SPEC(flaw=flaw, flaw_key=flaw.name, level="warn" if flaw in _TOLERATED else "fail"), each
    if whole.at_limit or streamed.at_limit:
        return
    if (theirs := _of_the_chat_route(route, first, request)) and (harm := difference(theirs, whole.parsed)):
        yield _harm(ROUTES_DIFFER, harm, theirs, whole.parsed, labels=("", first.path, route.path)), request
    if _share_an_index(streamed):
        yield SHARED_INDEX(), streaming
    elif not flaws and streamed.parsed not in (whole.parsed, theirs) and _repeats(route, request, streaming):
        ours, other = whole.parsed, streamed.parsed
        part = "calls" if ours.calls != other.calls else "text" if ours.content != other.content else "reasoning"
        level: Level = "warn" if part == "reasoning" else "fail"
        known, labels = _OF_A_PARSER * (route.api == "chat"), ("", "whole", "streamed")
        yield _fault(STREAM_DIFFERS, ours, other, part=part, level=level, same_as=known, labels=labels), streaming
    elif streamed.text.isspace() and not whole.text and route.api != "chat":
        yield BLANK_BLOCK(actual=quote(streamed.text), labels=("", "", "text")), streaming


def _of_the_chat_route(route: ServerRoute, first: ServerRoute, request: Request) -> Parsed | None:
    """Its reply, if the model wrote as many tokens there after as long a prompt, and each route repeats its own."""
    with suppress(Rejected):
        ours, theirs = route.ask(request), first.ask(request)
        is_comparable = (theirs.prompt_count, theirs.count) == (ours.prompt_count, ours.count)
        # Else that route is at fault.
        is_comparable &= bool(theirs.parsed.reasoning or not ours.parsed.reasoning)
        is_comparable &= bool(theirs.parsed.content or not ours.parsed.content)
        if is_comparable and theirs.parsed != ours.parsed and _repeats(route, request) and _repeats(first, request):
            return theirs.parsed
    return None


def _share_an_index(streamed: Completion) -> bool:
    named = [part for delta in streamed.deltas for part in delta.get("tool_calls") or () if part.get("id")]
    indexes = {
        part["id"]: part["index"] for part in named if "index" in part and (part.get("function") or {}).get("name")
    }
    return len(set(indexes.values())) < len(indexes)


def _says_when_cut(route: ServerRoute, request: Request) -> _Found:
    """In the reasoning or the text, and near the end, which for a call lies in its arguments."""
    length = (whole := route.ask(request)).count or 0
    limits = sorted(
        {n for n in ((length // 2, length - 3) if request.prompt is ASKING else (2,)) if 0 < n < length - 1}
    )
    for limit in limits if not whole.at_limit else ():
        for cut in (replace(request, limit=limit, stream=stream) for stream in (False, True)):
            try:
                reply = route.ask(cut)
            except Rejected as refusal:
                if refusal.status >= 500 or refusal.status == 200:  # Some APIs want a least number of tokens.
                    yield _error(RAISES, refusal, when="when the limit cuts a reply", level="warn"), cut
                break
            is_cut = (route.ask(replace(cut, stream=False)).count or 0) == limit and reply.parsed != whole.parsed
            if is_cut and reply.at_limit is False:
                yield _fault(FALSE_END, None, reply.parsed, reason=quote(reply.reason)), cut
            if any(not isinstance(call.arguments, dict) for call in reply.parsed.calls):
                yield from _takes_back(route, _answered(ASKING, reply), "cut call", "warn")


def _takes_back(route: ServerRoute, chat: Chat, what: str, level: Level) -> _Found:
    try:
        route.see(chat)
    except Rejected as refusal:
        yield _error(NOT_TAKEN_BACK, refusal, what=what, level=level), Request(chat, 1)


def _answered(chat: Chat, reply: Completion) -> Chat:
    """As a client goes on: with the reply as it came, and a result for each call."""
    said = reply.parsed
    calls = [
        {
            "id": call.id or f"call0000{n}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for n, call in enumerate(said.calls)
    ]
    message: Message = {"role": "assistant", "content": said.content, "tool_calls": calls}
    message |= {field: said.reasoning for field in REASONING_FIELDS if any(delta.get(field) for delta in reply.deltas)}
    message |= {"output": reply.items} if reply.items else {}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
    return replace(chat, messages=[*chat.messages, message, *results])


def _of_the_loop(model: Model, route: ServerRoute, request: Request) -> _Found:
    chat, reply = ASKING, route.ask(request)
    for _ in range(2):
        later = _answered(chat, reply)
        if refused := list(_takes_back(route, later, "reply", "fail")):
            yield from refused if _renders(model, later) is not None else ()
            return
        yield from _extends(model, route, chat, later, reply.parsed)
        with suppress(Rejected):
            chat, reply = later, route.ask(replace(request, prompt=later))
        if chat is not later or reply.at_limit or not reply.parsed.calls:
            return


def _renders(model: Model, chat: Chat) -> str | None:
    """Empty without a local template."""
    with suppress(Skip):
        return model.chat.renderer.attempt_as_is(model.chat.renderer.prepare(chat, "vllm"))
    return ""


def _extends(model: Model, route: ServerRoute, chat: Chat, later: Chat, said: Parsed) -> _Found:
    first, second = route.see(chat), route.see(later)
    if not (first.prompt_text and second.prompt_text):
        if 0 < second.prompt_length <= first.prompt_length:
            yield NOT_IN_PROMPT(what="reply"), Request(later, 1)
        return
    ours, ours_later = _renders(model, chat), _renders(model, later)
    for what, text in (("tool call", said.calls[0].name), ("reasoning", said.reasoning)):
        is_due = ours_later.count(text) > ours.count(text) if ours and ours_later else what == "tool call"
        if text and is_due and second.prompt_text.count(text) <= first.prompt_text.count(text):
            yield NOT_IN_PROMPT(what=what, level="fail" if what == "tool call" else "warn"), Request(later, 1)
    if ours and ours_later and ours_later.startswith(ours) and not second.prompt_text.startswith(first.prompt_text):
        expected, actual = contrast(first.prompt_text, second.prompt_text)
        yield REWRITES(expected=expected, actual=actual, labels=("", "first", "second")), Request(later, 1)


def _fault(kind: Kind, right: Parsed | None, got: Parsed, **more: Any) -> Fault:
    more = {"labels": ("", "", "reply"), **more}
    return kind(expected=str(right)[:240] if right else "", actual=str(got)[:240], **more)


def _harm(kind: Kind, harm: Harm, right: Parsed, got: Parsed, **more: Any) -> Fault:
    return _fault(kind, right, got, harm=harm, harm_key=harm.key, **more)


def _error(kind: Kind, refusal: Rejected, **more: Any) -> Fault:
    return kind(actual=f"status {refusal.status}: {refusal.said}", labels=("", "", "error"), **more)
