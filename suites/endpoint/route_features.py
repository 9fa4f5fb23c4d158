"""What only one of the APIs can say: blocks of instructions, tools of other types, and earlier responses."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.endpoints.protocol import Rejected, Request
from pytest_tokcheck.endpoints.routes import ServerRoute
from pytest_tokcheck.engine.kit import Fault, Kinds

_FUNCTION = {"type": "function", "name": "ring_bell", "description": "Zq2x Ring it.", "parameters": {"type": "object"}}
_OTHER_TOOLS: dict[str, dict[str, Any]] = {
    "namespace": {"type": "namespace", "name": "ship", "description": "On board.", "tools": [_FUNCTION]},
    "custom": {"type": "custom", "name": "write_log", "description": "Zq2x Write a line."},
}

FEATURES = Kinds("endpoint.routes")
GLUES = FEATURES.warn(
    "{api}-glues-{role}",
    "{route} joins the blocks of a {role} message with nothing between them.",
    "The last word of one block runs into the first of the next.",
)
DROPS_TOOL = FEATURES.warn(
    "{api}-drops-{type}-tools",
    "{route} drops a tool of the type {type}.",
    "It takes the request without an error, and the model never learns of that tool.",
)
FORGETS = FEATURES.warn(
    "{api}-ignores-previous-response",
    "{route} ignores previous_response_id.",
    "It takes the request without an error, and the model sees none of the earlier turns.",
)


def on_route(route: ServerRoute, fault: Fault, request: Request) -> Fault:
    """With the route's name, and a command that shows the fault."""
    others = "use another route" if route.api != "chat" else "avoid such requests"
    return replace(
        fault,
        fields={"api": route.api, "path": route.path, "route": route.subject, **fault.fields},
        fix=fault.fix or f"{others} or upgrade the server; to report it to its makers, give them the curl line",
        source=route.curl(request),
    )


def across_routes(faults: Iterable[Fault]) -> Iterator[Fault]:
    """What several routes do is one finding, under the key of the first."""
    alike: dict[object, list[Fault]] = {}
    for fault in faults:
        own = sorted((name, str(value)) for name, value in fault.fields.items() if name not in ("api", "path", "route"))
        alike.setdefault((fault.kind, fault.level, fault.key_suffix, str(own)), []).append(fault)
    for first, *others in alike.values():
        paths = " and ".join(dict.fromkeys(each.fields["path"] for each in (first, *others)))
        yield replace(first, fields={**first.fields, "route": f"On {paths}, the server"})


def feature_faults(route: ServerRoute, first: ServerRoute) -> Iterator[Fault]:
    if route is not first:
        yield from _glued(route, first)
    if route.api == "responses":
        for kind in _OTHER_TOOLS:
            if chat := dropped_tool(route, kind):
                yield on_route(route, DROPS_TOOL(type=kind), Request(chat, 1))
        yield from _forgetting(route)


def _glued(route: ServerRoute, first: ServerRoute) -> Iterator[Fault]:
    """Two halves of a word make fewer tokens glued than with anything between them."""

    def is_glued(on: ServerRoute, chats: list[Chat]) -> bool:
        split, whole, spaced = (on.see(chat).prompt_length for chat in chats)
        return split == whole != spaced

    contents = (examples.parts("Answer in Engl", "ish."), "Answer in English.", "Answer in Engl ish.")
    chats = [Chat([examples.system(content), *examples.ONE_TURN]) for content in contents]
    with suppress(Rejected):
        if is_glued(route, chats) and not is_glued(first, chats):
            yield on_route(route, GLUES(role="system"), Request(chats[0], 1))


def dropped_tool(route: ServerRoute, kind: str) -> Chat | None:
    """The request that shows it. A server that refuses the tool has said so."""
    function: dict[str, Any] = {**examples.TIDES["function"], "description": "Zq1x Look up the tides."}
    chat = Chat(examples.ONE_TURN, tools=[{"type": "function", "function": function}, _OTHER_TOOLS[kind]])
    with suppress(Rejected):
        return chat if route.lost(chat, ["zq1x", "zq2x"]) == ["zq2x"] else None
    return None


def _forgetting(route: ServerRoute) -> Iterator[Fault]:
    with suppress(Rejected):
        earlier = route.ask(Request(Chat(examples.ONE_TURN), 16, more=json.dumps({"store": True})))
        later, more = Chat([examples.user(examples.FOLLOW_UP)]), json.dumps({"previous_response_id": earlier.id})
        if earlier.id and route.see(later, more=more).prompt_length == route.see(later).prompt_length:
            yield on_route(route, FORGETS(), Request(later, 1, more=json.dumps({"previous_response_id": "resp_1"})))
