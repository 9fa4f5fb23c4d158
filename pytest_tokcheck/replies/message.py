"""A reply, whoever parsed it, in one form that can be compared."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_tokcheck.conversations.chat import Message
from pytest_tokcheck.conversations.leaves import REASONING_FIELDS, parsed_arguments


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any  # an object, or the text of what is none
    id: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.name} {json.dumps(self.arguments, ensure_ascii=False)}"


@dataclass(frozen=True)
class Parsed:
    """Whitespace at the edges of its texts does not count."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()

    @classmethod
    def of(cls, message: Mapping[str, Any]) -> "Parsed":
        return cls.of_deltas([message])

    @classmethod
    def of_deltas(cls, deltas: Iterable[Mapping[str, Any]]) -> "Parsed":
        """Adds them up as OpenAI's clients do. Raises TypeError or AttributeError for what is no message."""
        content, reasoning, calls = [], [], dict[int, dict[str, Any]]()
        for delta in deltas:
            content.append(delta.get("content") or "")
            reasoning.append(next(filter(None, map(delta.get, REASONING_FIELDS)), ""))
            for part in delta.get("tool_calls") or ():
                index, function = part.get("index"), part.get("function") or {}
                call = calls.setdefault(len(calls) if index is None else index, {"name": "", "arguments": ""})
                given = function.get("arguments")
                call["arguments"] += json.dumps(given) if isinstance(given, Mapping) else given or ""
                call["name"] += function.get("name") or ""
                call["id"] = call.get("id") or part.get("id")
        made = (
            Call(call["name"], parsed_arguments(call["arguments"].strip() or "{}"), call["id"])
            for call in calls.values()
        )
        return cls("".join(content).strip(), "".join(reasoning).strip(), tuple(made))

    def as_message(self) -> Message:
        """As a template takes it."""
        message: Message = {"role": "assistant", "content": self.content}
        message |= dict.fromkeys(REASONING_FIELDS, self.reasoning) if self.reasoning else {}
        calls = [
            {"id": call_id(number), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for number, call in enumerate(self.calls)
        ]
        return message | ({"tool_calls": calls} if calls else {})

    def __str__(self) -> str:
        texts = [
            f"{name} {json.dumps(text, ensure_ascii=False)}"
            for name in ("reasoning", "content")
            if (text := getattr(self, name))
        ]
        return "; ".join([*texts, *(f"call {call}" for call in self.calls)]) or "nothing"


def call_id(number: int) -> str:
    """Mistral's templates insist on nine letters and digits."""
    return f"zqcallid{number}"


def difference(right: Parsed, got: Parsed) -> str | None:
    """What a parser does wrong, as the rest of a sentence. It also serves as a key."""
    if len(got.calls) != len(right.calls):
        if len(got.calls) > len(right.calls):
            return "makes up a tool call"
        return "leaves a tool call in the content" if right.calls[-1].name in got.content else "loses a tool call"
    for ours, theirs in zip(right.calls, got.calls, strict=True):
        if ours.name != theirs.name:
            return "changes the name of a tool"
        if not isinstance(theirs.arguments, dict):
            return "gives arguments that are not a JSON object"
        if _typed(ours.arguments) != _typed(theirs.arguments):
            only_types = _untyped(ours.arguments) == _untyped(theirs.arguments)
            return "changes the type of an argument" if only_types else "changes the arguments of a call"
    if right.reasoning and right.reasoning not in right.content and right.reasoning in got.content:
        return "leaves reasoning in the content"
    if got.content != right.content:
        if right.content in got.content:
            return "leaves markup in the content"
        return "loses content" if got.content in right.content else "changes the content"
    if got.reasoning != right.reasoning:
        return "changes the reasoning" if got.reasoning else "loses the reasoning"
    return None


def _typed(arguments: Any) -> str:
    """In Python, True equals 1."""
    return json.dumps(arguments, sort_keys=True)


def _untyped(arguments: Any) -> Any:
    def text(value: Any) -> str:
        return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).lower()

    return {key: text(value) for key, value in arguments.items()} if isinstance(arguments, dict) else arguments
