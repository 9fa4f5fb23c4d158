"""A reply, whoever parsed it, in one form that can be compared."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from pytest_tokcheck.conversations.chat import Message
from pytest_tokcheck.conversations.values import REASONING_FIELDS, parsed_arguments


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


class Harm(StrEnum):
    """What a parser does wrong, as the rest of a sentence. The names are the keys of findings."""

    MAKES_UP_A_TOOL_CALL = "makes up a tool call"
    LEAVES_A_TOOL_CALL_IN_THE_CONTENT = "leaves a tool call in the content"
    LOSES_A_TOOL_CALL = "loses a tool call"
    CHANGES_THE_NAME_OF_A_TOOL = "changes the name of a tool"
    GIVES_ARGUMENTS_THAT_ARE_NOT_A_JSON_OBJECT = "gives arguments that are not a JSON object"
    CHANGES_THE_TYPE_OF_AN_ARGUMENT = "changes the type of an argument"
    CHANGES_THE_ARGUMENTS_OF_A_CALL = "changes the arguments of a call"
    LEAVES_REASONING_IN_THE_CONTENT = "leaves reasoning in the content"
    LEAVES_MARKUP_IN_THE_CONTENT = "leaves markup in the content"
    LOSES_CONTENT = "loses content"
    CHANGES_THE_CONTENT = "changes the content"
    CHANGES_THE_REASONING = "changes the reasoning"
    LOSES_THE_REASONING = "loses the reasoning"

    @property
    def key(self) -> str:
        return self.name.lower().replace("_", "-")


def difference(right: Parsed, got: Parsed) -> Harm | None:
    return difference_in_calls(right, got) or _difference_in_texts(right, got)


def difference_in_calls(right: Parsed, got: Parsed) -> Harm | None:
    if len(got.calls) > len(right.calls):
        return Harm.MAKES_UP_A_TOOL_CALL
    if len(got.calls) < len(right.calls):
        return Harm.LEAVES_A_TOOL_CALL_IN_THE_CONTENT if right.calls[-1].name in got.content else Harm.LOSES_A_TOOL_CALL
    for ours, theirs in zip(right.calls, got.calls, strict=True):
        if ours.name != theirs.name:
            return Harm.CHANGES_THE_NAME_OF_A_TOOL
        if not isinstance(theirs.arguments, dict):
            return Harm.GIVES_ARGUMENTS_THAT_ARE_NOT_A_JSON_OBJECT
        if _typed(ours.arguments) != _typed(theirs.arguments):
            only_types = _untyped(ours.arguments) == _untyped(theirs.arguments)
            return Harm.CHANGES_THE_TYPE_OF_AN_ARGUMENT if only_types else Harm.CHANGES_THE_ARGUMENTS_OF_A_CALL
    return None


def _difference_in_texts(right: Parsed, got: Parsed) -> Harm | None:
    if right.reasoning and right.reasoning not in right.content and right.reasoning in got.content:
        return Harm.LEAVES_REASONING_IN_THE_CONTENT
    if got.content != right.content:
        if right.content in got.content:
            return Harm.LEAVES_MARKUP_IN_THE_CONTENT
        return Harm.LOSES_CONTENT if got.content in right.content else Harm.CHANGES_THE_CONTENT
    if got.reasoning != right.reasoning:
        return Harm.CHANGES_THE_REASONING if got.reasoning else Harm.LOSES_THE_REASONING
    return None


def _typed(arguments: Any) -> str:
    """In Python, True equals 1."""
    return json.dumps(arguments, sort_keys=True)


def _untyped(arguments: Any) -> Any:
    def text(value: Any) -> str:
        return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).lower()

    return {key: text(value) for key, value in arguments.items()} if isinstance(arguments, dict) else arguments
