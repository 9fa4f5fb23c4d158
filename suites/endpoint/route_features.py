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
_BARE_REPLY = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]}
_OPTIONAL: dict[str, dict[str, Any]] = {
    "chat": {"user": "tokcheck", "max_completion_tokens": 1},
    "messages": {
        "metadata": {"user_id": "tokcheck"},
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    },
    "responses": {
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "tokcheck",
        "input": [*examples.ONE_TURN, _BARE_REPLY, examples.user(examples.FOLLOW_UP)],
    },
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
REFUSES_FIELD = FEATURES.warn(
    "{api}-refuses-{field}", "{route} refuses a valid {field}.", "The API allows it in this form, and clients send it."
)
DROPS_EMPTY_RESULT = FEATURES.warn(
    "{api}-drops-empty-results",
    "{route} drops a tool result that is empty.",
    "The model sees a call without an answer.",
)
IGNORES_FIELD = FEATURES.fail(
    "{api}-ignores-{field}", "{route} ignores a string in {field}.", "The model never sees those instructions."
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
    yield from _optional_fields(route)
    if route is not first:
        yield from _empty_result(route, first)
        yield from _glued(route, first)
        yield from _instructions_as_a_string(route)
    if route.api == "responses":
        for kind in _OTHER_TOOLS:
            if chat := dropped_tool(route, kind):
                yield on_route(route, DROPS_TOOL(type=kind), Request(chat, 1))
        yield from _forgetting(route)


def _optional_fields(route: ServerRoute) -> Iterator[Fault]:
    def refusal(fields: dict[str, Any]) -> Rejected | None:
        try:
            route.see(Chat(examples.ONE_TURN), more=json.dumps(fields))
        except Rejected as error:
            return error
        return None

    fields = _OPTIONAL[route.api]
    for name, value in fields.items() if refusal(fields) and not refusal({}) else ():
        if error := refusal({name: value}):
            fault = REFUSES_FIELD(field=name, actual=error.said, labels=("", "", "error"))
            yield on_route(route, fault, Request(Chat(examples.ONE_TURN), 1, more=json.dumps({name: value})))


def _empty_result(route: ServerRoute, first: ServerRoute) -> Iterator[Fault]:
    """A command may print nothing. Its result still has a turn."""
    results = (examples.result_of(examples.TIDE_CALL, content) for content in (examples.parts(), "", "."))
    empty, blank, full = (Chat([*examples.CALLED, result], tools=examples.TOOLS[:1]) for result in results)
    with suppress(Rejected):
        ours = route.see(full).prompt_length - route.see(empty).prompt_length
        if ours > first.see(full).prompt_length - first.see(blank).prompt_length + 1:
            yield on_route(route, DROPS_EMPTY_RESULT(), Request(empty, 1))


def _instructions_as_a_string(route: ServerRoute) -> Iterator[Fault]:
    field = "system" if route.api == "messages" else "instructions"
    short, long = (json.dumps({field: examples.INSTRUCTION * times}) for times in (1, 3))
    chat = Chat(examples.ONE_TURN)
    with suppress(Rejected):
        takes_system = not route.lost(Chat([examples.system("Zq1x Be brief."), *examples.ONE_TURN]), ["zq1x"])
        if takes_system and route.see(chat, more=short).prompt_length == route.see(chat, more=long).prompt_length:
            yield on_route(route, IGNORES_FIELD(field=field), Request(chat, 1, more=short))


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
