"""The requests that a repair for clients is to make work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import HABITS, RECORDINGS, Habit, loop_with
from pytest_tokcheck.conversations.examples import parts
from pytest_tokcheck.conversations.grammar import ChatSpec, build
from pytest_tokcheck.conversations.requests import read_request_file
from pytest_tokcheck.conversations.shapes import SHAPES
from pytest_tokcheck.conversations.values import with_sentinels
from pytest_tokcheck.prompts.cases import Cases
from pytest_tokcheck.prompts.dialect import with_string_arguments
from pytest_tokcheck.prompts.routes import SERVERS, Route, as_received, with_parsed_arguments

_IN_PLAIN_CHATS = (
    "two-systems",
    "two-questions",
    "system-parts",
    "developer",
    "late-system",
    "user-part",
    "user-parts",
)
PLAINEST = _CHAT, _INSTRUCTED, _LOOP = "a plain chat", "a system message", "a loop of tool calls"
# Orders of turns that any client may come to, by the shape that names each.
_IN_ANY_LOOP = {"question-after-result": "SUCTU", "reply-after-result": "SUCTAU"}
_WITH_INSTRUCTIONS = ("SU", "DU", "SSU", "SDU", "DSU", "DDU", "SUU", "SUASU", "SUADU")


class Request(NamedTuple):
    what: str  # in a sentence
    chat: Chat
    route: Route
    is_one_shape: bool = True

    def given_to(self, cases: Cases) -> Chat:
        renderer = cases.format.renderer
        chat = replace(self.chat, arguments={**renderer.dialect.arguments, **self.chat.arguments})
        return renderer.prepare(as_received(chat, self.route), self.route, adapt=False)


def requests_of(clients: Sequence[str | Path], cases: Cases, runtimes: frozenset[str]) -> Iterator[Request]:
    """Of all known clients if none is named. A template without a format for calls gets no tool loop."""
    routes: list[Route] = ["transformers", "transformers-4"] * bool(runtimes - set(SERVERS))
    routes += [route for route in SERVERS if route in runtimes]
    keeps_text = any(runtime.startswith("transformers") for runtime in runtimes)
    for what, chat, is_one_shape in _chats(clients, cases):
        for route in routes:
            yield Request(what, with_parsed_arguments(chat), route, is_one_shape)
        if keeps_text and (what == _LOOP or not is_one_shape):
            as_text = replace(chat, messages=list(map(with_string_arguments, chat.messages)))
            yield Request(SHAPES["text-arguments"].phrase if is_one_shape else what, as_text, routes[0], is_one_shape)


def _chats(clients: Sequence[str | Path], cases: Cases) -> Iterator[tuple[str, Chat, bool]]:
    for log in (each for each in clients if isinstance(each, Path)):
        for number, (chat, _) in enumerate(read_request_file(log), start=1):
            yield f"request {number} of {log.name}", with_sentinels(chat), False
    if not (recordings := [each for each in RECORDINGS if each.client in clients or not clients]):
        return
    habits = [habit for habit in HABITS.values() if any(habit in each.habits for each in recordings)]
    yield _CHAT, build(ChatSpec.of("UAU", [])), True
    yield _INSTRUCTED, _plain(()), True
    yield from ((habit.phrase, _plain([habit]), True) for habit in habits if habit.name in _IN_PLAIN_CHATS)
    if HABITS["late-system"] in habits:
        yield SHAPES["late-system"].phrase, build(ChatSpec.of("SUASU", [])), True
    if HABITS["developer"] in habits:
        yield "a developer message in parts", _plain([HABITS["system-parts"], HABITS["developer"]]), True
    yield "a reply in parts", build(ChatSpec.of("UAU", [SHAPES["reply-parts"]])), True
    yield from ((f"the chats of {each}", _plain(each.habits), False) for each in recordings)
    if not writes_calls(cases):
        return
    yield _LOOP, loop_with(()), True
    for name, turns in _IN_ANY_LOOP.items():
        yield SHAPES[name].phrase, build(ChatSpec.of(turns, [SHAPES["tools"]])), True
    yield from ((habit.phrase, loop_with([habit]), True) for habit in habits)
    yield from ((f"the tool loop of {each}", loop_with(each.habits), False) for each in recordings)


def mixed_forms(cases: Cases) -> Iterator[Chat]:
    """Parts in one message at a time. A template may take them in one place or role, and not in another."""
    offers = [[], [SHAPES["tools"]]] if writes_calls(cases) else [[]]
    for turns, tools in product(_WITH_INSTRUCTIONS, offers):
        chat = build(ChatSpec.of(turns, tools))
        for at, message in enumerate(chat.messages):
            messages = list(chat.messages)
            messages[at] = {**message, "content": parts(message["content"], "Zq99x Thank you.")}
            yield Request("", replace(chat, messages=messages), "transformers").given_to(cases)


def writes_calls(cases: Cases) -> bool:
    """Some templates take tools and results, and leave it to the caller to put a call into a reply's text."""
    loop = cases.of(ChatSpec.of("UCT", [SHAPES["tools"]]))
    arguments = [value for value in loop.values if value.kind == "argument"]
    return "calls" in cases.features and not (arguments and all(map(loop.is_lost, arguments)))


def _plain(habits: Sequence[Habit]) -> Chat:
    chat = build(ChatSpec.of("SUAU", []))
    for habit in habits:
        chat = habit.edit(chat) if habit.name in _IN_PLAIN_CHATS or habit.name.startswith("effort") else chat
    return chat
