"""Whether the server takes what agent clients send."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import RECORDINGS, Recording, obstacles
from pytest_tokcheck.conversations.requests import PATHS, Api, api_of, read_request_file
from pytest_tokcheck.conversations.values import with_sentinels
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.endpoints.protocol import Rejected, Request
from pytest_tokcheck.endpoints.routes import ServerRoute, routes_of
from pytest_tokcheck.endpoints.session import Server
from pytest_tokcheck.engine.kit import Fault, Model, Need, Run, check

from ..clients import LOG_BROKEN, WITH_TOOLS, Obstacle, account, described, needed_values, shown
from . import on_server
from .route_features import dropped_tool

_WITH_NAMESPACES = ("codex",)


@check("endpoint.clients", Need.CLIENTS, Need.ENDPOINT, Need.GENERATIVE)
@on_server
def clients(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """Says for each known agent client whether the server takes its requests, and if not, what to change.

    A request works if the server takes it on the client's route, and its instructions, questions, tools, calls and
    results reach the prompt. One that does not fails if `--tokcheck-client` names its client, or a log that holds it.
    Of a log, each request is sent that no later one extends.

    Example: the server passes the reasoning effort `high` on, and the template knows only `low` and `medium`.

    Fix: what the finding says.
    """
    if model.chat.exists and "tools" not in model.chat.format.features and not run.options.client:
        raise Inapplicable("the template takes no tools")
    present = {route.api: route for route in routes_of(server)}
    writes_loops = not model.chat.exists or {"tools", "calls"} <= model.chat.format.features
    loop_fix = server.endpoint.advice.tools if writes_loops else f"{WITH_TOOLS}: the model's own does not"

    def obstacles_of(recording: Recording) -> list[Obstacle] | None:
        if route := present.get(recording.api):
            return list(_obstacles(route, recording, loop_fix))
        is_named = recording.client in run.options.client
        has_another = any(each.client == recording.client and each.api in present for each in RECORDINGS)
        problem, fix = f"has no {PATHS[recording.api]}", "use a server that has it, or a proxy that converts it"
        is_asked = recording.api in server.endpoint.apis or is_named
        return [Obstacle(recording, f"no-{recording.api}", problem, fix, {})] if is_asked and not has_another else None

    yield from account(run, "the server", obstacles_of)
    for log in (each for each in run.options.client if isinstance(each, Path)):
        yield from _of_a_log(run, log, present)


def _as_sent(chat: Chat) -> tuple[Chat, str | None]:
    """An effort is a field of the request."""
    arguments = dict(chat.arguments)
    effort = arguments.pop("reasoning_effort", None)
    return replace(chat, arguments=arguments), effort


def _problem(route: ServerRoute, chat: Chat) -> str | None:
    needed, (sent, effort) = needed_values(chat), _as_sent(chat)
    try:
        lost = route.lost(sent, needed, effort=effort)
    except Rejected as refusal:
        return f"refuses: {refusal.said}"
    return f"drops {needed[lost[0]]}" if lost else None


def _obstacles(route: ServerRoute, recording: Recording, loop_fix: str) -> Iterator[Obstacle]:
    for habit, chat, said in obstacles(recording, partial(_problem, route)):
        fix = f"have the client {habit.instead}" if habit else loop_fix
        sent, effort = _as_sent(chat)
        evidence = {**shown(chat), "source": route.curl(Request(sent, 1, effort=effort))}
        yield Obstacle(recording, habit.name if habit else "loop", described(habit, said), fix, evidence)
    if recording.client in _WITH_NAMESPACES and (chat_with := dropped_tool(route, "namespace")):
        fix, evidence = (
            "turn off the client's tools that stand in a namespace",
            {"source": route.curl(Request(chat_with, 1))},
        )
        yield Obstacle(recording, "namespace", "drops the tools in a namespace", fix, evidence)


def _of_a_log(run: Run, log: Path, present: dict[Api, ServerRoute]) -> Iterator[Fault]:
    requests = read_request_file(log)
    for number, (chat, body) in enumerate(requests, start=1):
        size = len(chat.messages)
        if any(later.messages[:size] == chat.messages and later.tools == chat.tools for later, _ in requests[number:]):
            continue
        route = present.get(api := api_of(run.one(body)))
        if said := _problem(route, with_sentinels(chat)) if route else f"has no {PATHS[api]}":
            verb, _, error = said.partition(": ")
            yield LOG_BROKEN(
                log=log.name,
                what=verb,
                number=number,
                where="the server",
                problem=f"{verb} it" if error else verb,
                actual=error,
                labels=("", "", "error"),
                cause="Its texts were sent with marks, to see which of them reach the prompt.",
                fix="have the client send it in another form, or on another route",
            )
