"""What agent clients send, as the habits by which each of their requests differs from a plain loop of tool calls."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.grammar import ChatSpec, build
from pytest_tokcheck.conversations.requests import Api
from pytest_tokcheck.conversations.schemas import properties_of
from pytest_tokcheck.conversations.shapes import SHAPES
from pytest_tokcheck.conversations.values import REASONING_FIELDS, texts_in


@dataclass(frozen=True)
class Habit:
    name: str  # in the keys of findings
    phrase: str
    instead: str  # what the client could send
    edit: Callable[[Chat], Chat]


def _each(role: str, change: Callable[[Message, int], Message]) -> Callable[[Chat], Chat]:
    def edit(chat: Chat) -> Chat:
        return replace(chat, messages=[change(m, n) if m["role"] == role else m for n, m in enumerate(chat.messages)])

    return edit


def _after(role: str, message: Message) -> Callable[[Chat], Chat]:
    def edit(chat: Chat) -> Chat:
        at = max(n for n, each in enumerate(chat.messages) if each["role"] == role) + 1
        return replace(chat, messages=[*chat.messages[:at], message, *chat.messages[at:]])

    return edit


def _in_parts(more: int = 0) -> Callable[[Message, int], Message]:
    def change(message: Message, number: int) -> Message:
        further = [f"Zq{60 + number}x Mind the units."] * more
        return {**message, "content": examples.parts(*texts_in(message["content"]), *further)}

    return change


def _reasoning(field: str) -> Callable[[Chat], Chat]:
    return _each("assistant", lambda message, number: {**message, field: f"Zq{70 + number}x Let me see."})


def _text_first(chat: Chat) -> Chat:
    at = next(n for n, message in enumerate(chat.messages) if message["role"] == "assistant")
    return _each("assistant", lambda each, n: {**each, "content": "Zq80x I will look."} if n == at else each)(chat)


def _long_ids(chat: Chat) -> Chat:
    def longer(holder: Message, key: str) -> Message:
        return {**holder, key: f"call_{holder[key]:a>24}"}

    chat = _each("assistant", lambda each, _: {**each, "tool_calls": [longer(c, "id") for c in each["tool_calls"]]})(
        chat
    )
    return _each("tool", lambda each, _: longer(each, "tool_call_id"))(chat)


def _tool(name: str, form: str | None = None, description: str | None = "Does it.") -> Callable[[Chat], Chat]:
    def edit(chat: Chat) -> Chat:
        numbers = count(500)
        schema = {
            "type": "object",
            **properties_of(form, "place", lambda: f"zq{next(numbers)}x"),
            "required": ["place"],
        }
        function: dict[str, Any] = {"name": name, "description": description, "parameters": schema}
        return replace(chat, tools=[*(chat.tools or ()), {"type": "function", "function": function}])

    return edit


def _effort(effort: str) -> Habit:
    def edit(chat: Chat) -> Chat:
        return replace(chat, arguments={"reasoning_effort": effort})

    return Habit(f"effort-{effort}", f'the reasoning effort "{effort}"', "set another effort, or none", edit)


def _of_shape(name: str, edit: Callable[[Chat], Chat]) -> Habit:
    return Habit(name, SHAPES[name].phrase, SHAPES[name].instead, edit)


_ONE_SYSTEM = SHAPES["late-system"].instead
_SCHEMAS = {"object-items": "object items", "default": "default", "anyOf": "anyOf", "$ref": "$ref"}
# In the order in which they are applied.
_HABITS = (
    Habit("two-systems", "two system messages", _ONE_SYSTEM, _after("system", examples.system("Zq51x Be kind."))),
    _of_shape("two-questions", _after("user", examples.user("Zq52x And in Bergen?"))),
    _of_shape("system-parts", _each("system", _in_parts(1))),
    _of_shape("developer", _each("system", lambda message, _: {**message, "role": "developer"})),
    _of_shape("late-system", _after("user", examples.system("Zq53x Be brief now."))),
    _of_shape("user-part", _each("user", _in_parts())),
    _of_shape("user-parts", _each("user", _in_parts(1))),
    _of_shape("result-part", _each("tool", _in_parts())),
    _of_shape("null-content", _each("assistant", lambda message, _: {**message, "content": None})),
    _of_shape("absent-content", _each("assistant", lambda each, _: {k: v for k, v in each.items() if k != "content"})),
    Habit("reasoning", "reasoning that is sent back", "leave the reasoning out", _reasoning(REASONING_FIELDS[0])),
    Habit("reasoning-field", "reasoning that is sent back", "leave the reasoning out", _reasoning("reasoning")),
    Habit("text-and-call", "text and reasoning beside a tool call", "leave the reasoning out", _text_first),
    _of_shape("long-ids", _long_ids),
    *(_of_shape(name, _tool(f"use_{form.strip('$').replace(' ', '_')}", form)) for name, form in _SCHEMAS.items()),
    _of_shape("number-enum", _tool("use_levels", "number enum")),
    _of_shape("no-description", _tool("use_silently", description=None)),
    _effort("medium"),
    _effort("high"),
)
HABITS = {habit.name: habit for habit in _HABITS}
FOR_CLIENTS = "run tokcheck fix MODEL --for-clients"
# The habits and shapes for which that repair has a step.
REWRITABLE = {
    *(f"{whose}-{parts}" for whose in ("system", "user", "reply", "result") for parts in ("part", "parts")),
    *("two-systems", "two-questions", "developer", "late-system", "question-after-result", "null-content"),
    *("absent-content", "long-ids", "unnamed-result", "no-description", "effort-medium", "effort-high"),
}
_STRICT = "$ref anyOf number-enum default"
_SENT_BACK = "reasoning text-and-call"
# Each echoes the server's call ids, which are mostly long, and names no tool in a result.
_RECORDED: dict[str, dict[Api, str]] = {
    "claude-code": {
        "messages": f"system-parts late-system user-parts result-part object-items effort-high {_SENT_BACK}"
    },
    "codex": {"responses": f"two-systems developer two-questions user-parts object-items {_SENT_BACK}"},
    "litellm": {"chat": f"system-parts two-questions user-parts absent-content effort-high {_SENT_BACK}"},
    "openai-agents": {
        "chat": f"null-content reasoning-field text-and-call {_STRICT}",
        "responses": f"{_STRICT} {_SENT_BACK}",
    },
    "opencode": {
        "chat": f"two-questions default object-items {_SENT_BACK}",
        "messages": f"user-part default object-items {_SENT_BACK}",
        "responses": "developer user-part object-items",
    },
    "pi": {
        "chat": "developer user-part null-content reasoning-field text-and-call object-items effort-medium",
        "messages": f"user-part object-items {_SENT_BACK}",
        "responses": f"developer user-part object-items effort-medium {_SENT_BACK}",
    },
    "pydantic-ai": {
        "chat": f"two-systems null-content reasoning-field text-and-call {_STRICT}",
        "messages": f"system-parts result-part {_STRICT} {_SENT_BACK}",
        "responses": f"two-systems no-description {_STRICT} {_SENT_BACK}",
    },
}
CLIENTS = tuple(_RECORDED)


@dataclass(frozen=True)
class Recording:
    client: str
    api: Api
    habits: tuple[Habit, ...]

    def __str__(self) -> str:
        return f"{self.client} on {self.api}" if len(_RECORDED[self.client]) > 1 else self.client


RECORDINGS = tuple(
    Recording(client, api, tuple(habit for habit in _HABITS if habit.name in ("long-ids", *names.split())))
    for client, routes in _RECORDED.items()
    for api, names in routes.items()
)


def loop_with(habits: Iterable[Habit]) -> Chat:
    """The request that ends a loop of two rounds."""
    chat, chosen = build(ChatSpec.of("SUCTCT", [SHAPES["tools"], SHAPES["unnamed-result"]])), set(habits)
    for habit in (habit for habit in _HABITS if habit in chosen):
        chat = habit.edit(chat)
    return chat


def obstacles(recording: Recording, problem: Callable[[Chat], str | None]) -> list[tuple[Habit | None, Chat, str]]:
    """What keeps its request from working, each with the smallest request that shows it. None is the loop itself."""
    if not problem(loop_with(recording.habits)):
        return []
    if said := problem(plain := loop_with(())):
        return [(None, plain, said)]
    alone = [(habit, loop_with([habit])) for habit in recording.habits]
    if found := [(habit, chat, said) for habit, chat in alone if (said := problem(chat))]:
        return list(found)
    for end, habit in enumerate(recording.habits, start=1):
        if said := problem(chat := loop_with(recording.habits[:end])):
            return [(habit, chat, said)]
    return []
