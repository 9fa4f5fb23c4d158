"""The prompt that the server builds for tools, calls, results, reasoning and parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import product

from pytest_tokcheck.conversations import examples as e
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, count, listing, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.endpoints.protocol import Completion, Rejected
from pytest_tokcheck.endpoints.session import Server
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.prompts.routes import Route
from pytest_tokcheck.tokenizing.views import contrast_ids

from . import on_server, own_renderer


@dataclass(frozen=True)
class _Step:
    """A chat, and one that differs from it in one thing. Their lengths tell a loss where no ids come back."""

    what: str
    feature: str
    chat: Chat
    without: Chat
    words: tuple[str, ...]  # that only this thing holds
    level: Level = "fail"


def _reasoned(message: dict[str, object]) -> dict[str, object]:
    return {**message, "reasoning_content": e.THOUGHT, "reasoning": e.THOUGHT}


_ROUTES: tuple[Route, ...] = ("vllm", "sglang", "transformers")
_PLAIN, _OFFERED, _ROUND = Chat(e.ONE_TURN), Chat(e.ONE_TURN, tools=e.TOOLS), Chat(e.TOOL_ROUND, tools=e.TOOLS)
_QUESTION, _CALL, _RESULT = e.TOOL_ROUND
_NO_ARGUMENTS = Chat((_QUESTION, e.calling(e.call("tide_table", {})), _RESULT), tools=e.TOOLS)
_NO_RESULT = Chat((_QUESTION, _CALL, {**_RESULT, "content": "."}), tools=e.TOOLS)
_STEPS = (
    _Step("the tools", "tools", _OFFERED, _PLAIN, ("tide_table", "ferry_times", "days_ahead")),
    _Step("a tool call", "calls", _ROUND, _NO_ARGUMENTS, ("Fremantle", "73")),
    _Step("a tool result", "calls", _ROUND, _NO_RESULT, (e.TIDE_RESULT,)),
    _Step("a parallel call", "calls", Chat(e.PARALLEL_ROUND, tools=e.TOOLS), _ROUND, ("Rottnest", e.FERRY_RESULT)),
    _Step(
        "the reasoning before a call",
        "reasoning",
        Chat((_QUESTION, _reasoned(_CALL), _RESULT), tools=e.TOOLS),
        _ROUND,
        (e.THOUGHT,),
        "warn",
    ),
    _Step(
        "earlier reasoning",
        "reasoning",
        Chat((_QUESTION, _reasoned(e.ANSWERED[1]), e.TWO_TURNS[2])),
        Chat(e.TWO_TURNS),
        (e.THOUGHT,),
        "warn",
    ),
    _Step("a content part", "", Chat([e.user(e.parts(e.QUESTION, e.FOLLOW_UP))]), _PLAIN, (e.QUESTION, e.FOLLOW_UP)),
)


AGENT = Kinds("endpoint.agent-prompt")
LOST = AGENT.fail("{part}-lost", "The chat route loses {part}.")
DIFFERS = AGENT.warn("{part}-differs", "The chat route writes {part} differently, {where}.")
REFUSED = AGENT.fail("{part}-refused", "The chat route refuses a chat with {part}.")
OWN_RENDERER = AGENT.note("own-renderer", "vLLM writes {part} as {library} does, and not as the template.")


@check("endpoint.agent-prompt", Need.ENDPOINT, Need.GENERATIVE, Need.PLAIN_CHAT)
@on_server
def agent_prompt(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """The server writes tools, calls, results, reasoning and content parts into the prompt as the local template does.

    It may convert a request as vLLM or SGLang does. Losing something fails, and any other difference warns. Where the
    server shows no ids, two chats that differ in one thing tell what it loses.

    Example: llama.cpp with `--chat-template chatml` accepts tools, and never shows them to the model.

    Fix: give the server the model's own template.
    """
    if not server.endpoint.has_chat:
        raise Inapplicable("the server has no chat route")
    if not server.inspect(_PLAIN).prompt_length:
        raise Skip("the server shows neither the prompt's ids nor their count")
    takes_tools, found = True, list[Fault]()
    for step in _STEPS:
        has_feature = step.feature in model.chat.format.features or (not step.feature and server.endpoint.takes_parts)
        if not has_feature or (step.chat.tools and not takes_tools) or not _local_prompts(model, server, step.chat):
            continue
        try:
            findings = list(_compare(model, server, step))
        except Rejected as refusal:
            if step.chat is _OFFERED:  # endpoint.tool-calls says what is missing.
                takes_tools = False
                continue
            findings = [_refused(model, server, step, refusal)]
        run.one(step)
        found += findings
        # Each later chat with tools holds what this one does.
        takes_tools &= not (step.chat.tools and any(finding.level == "fail" for finding in findings))
    yield from [finding for finding in found if finding.kind is not DIFFERS] or found[:1]


def _local_prompts(model: Model, server: Server, chat: Chat) -> list[list[int]]:
    """Each that is right. The server's day may be another."""
    days = [datetime.now() + timedelta(n) for n in (0, -1, 1)]
    texts = (server.render(chat, day, route) for route, day in product(_ROUTES, days))
    return [view.encode(text) for text in dict.fromkeys(texts) if text for view in reversed(model.tokenizer.views)]


def _seen(server: Server, chat: Chat) -> Completion:
    try:
        return server.inspect(chat)
    except Rejected as refusal:
        if "enable-auto-tool-choice" not in refusal.detail:
            raise
        return server.inspect(chat, no_calls=True)  # vLLM then writes the tools all the same.


def _compare(model: Model, server: Server, step: _Step) -> Iterator[Fault]:
    view, seen, rights = model.tokenizer.views[-1], _seen(server, step.chat), _local_prompts(model, server, step.chat)
    ids = seen.prompt_ids
    if ids in rights if ids else seen.prompt_length in map(len, rights):
        return
    before, earlier = _seen(server, step.without), _local_prompts(model, server, step.without) or [[]]
    growth, right_growth = seen.prompt_length - before.prompt_length, len(rights[0]) - len(earlier[0])
    if ids:
        right = max(rights, key=lambda each: common_length(each, ids))
        missing = [word for word in step.words if word in view.decode(right) and word not in view.decode(ids)]
        expected, actual = contrast_ids(view, right, view, ids)
        where = f"from token {common_length(right, ids) + 1} on"
        actual = f"without {listing(map(quote, missing))}" if missing else actual
        is_lost, is_new = bool(missing), before.prompt_ids in earlier or step.without is _NO_ARGUMENTS
    else:
        expected, actual = (f"{count(n, 'token')} more with it than without" for n in (right_growth, growth))
        where = f"in {count(growth, 'token')} against {right_growth:,}"
        is_lost, is_new = (
            growth <= right_growth / 4 > 0,
            growth not in {len(a) - len(b) for a in rights for b in earlier},
        )
    if not is_lost and (library := own_renderer(model, server)):
        cause, fix = "Nothing is lost.", "nothing needs to change, unless the model was fine-tuned with the template"
        yield OWN_RENDERER(part=step.what, library=library, expected=expected, actual=actual, cause=cause, fix=fix)
    elif is_lost or is_new:
        yield (LOST if is_lost else DIFFERS)(
            part=step.what,
            where=where,
            level=step.level,
            same_as=("endpoint.chat-prompt/builds-a-different-prompt",) if not is_lost else (),
            input=str(step.chat),
            request=model.chat.renderer.request(step.chat, "vllm"),
            expected=expected,
            actual=actual,
            labels=("chat", "local", "server"),
            cause=(
                "It takes the request without an error, and the model never sees that."
                if is_lost
                else "It has another template, or builds or converts the request in its own way. Nothing is lost."
            ),
            fix=server.endpoint.advice.template,
        )


def _refused(model: Model, server: Server, step: _Step, refusal: Rejected) -> Fault:
    return REFUSED(
        part=step.what,
        level=step.level if step.chat is _ROUND else "warn",
        input=str(step.chat),
        request=model.chat.renderer.request(step.chat, "vllm"),
        actual=refusal.detail,
        labels=("chat", "", "error"),
        cause="The local template renders it.",
        fix=server.endpoint.advice.template,
    )
