"""Build a chat from an order of turns and a choice of shapes, with a sentinel of its own in every value."""

import json
from collections.abc import Iterable
from itertools import count, cycle
from typing import Any, NamedTuple

from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.schemas import arguments_of, properties_of
from pytest_tokcheck.conversations.shapes import Shape, implied_by, order_shapes

THINK_TAGS = ("<think>", "</think>")
_ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant"}
_CONTENT = {"S": "system content", "U": "user content", "A": "reply content", "T": "result content"}
_WORDS = {
    "S": ("Be brief.", "Use metric units.", "Answer in English."),
    "D": ("Be kind.", "Name your sources."),
    "U": ("Is it cold in Oslo?", "And in Bergen?", "What should I wear?", "Will it snow?"),
    "A": ("Yes, it is.", "Less so.", "A warm coat.", "Not today."),
    "T": ("It is mild.", "Rain is likely.", "The wind is calm."),
}
_VERBS = ("lookup", "convert", "notify")


class ChatSpec(NamedTuple):
    turns: str
    chosen: frozenset[Shape] = frozenset()

    @classmethod
    def of(cls, turns: str, shapes: Iterable[Shape] = ()) -> "ChatSpec":
        return cls(turns, frozenset(shapes))

    @property
    def shapes(self) -> frozenset[Shape]:
        """All that the chat has: by its order of turns, by choice, and by what those imply."""
        own = order_shapes(self.turns) | self.chosen
        return own.union(*(implied_by(shape.implies) for shape in self.chosen))


def build(spec: ChatSpec, think_tags: tuple[str, str] = THINK_TAGS) -> Chat:
    chat = _Builder(spec, think_tags).chat()
    for shape in sorted((shape for shape in spec.chosen if shape.edit), key=lambda shape: shape.name):
        chat = shape.edit(chat) if shape.edit else chat
    return chat


class _Builder:
    def __init__(self, spec: ChatSpec, think_tags: tuple[str, str]) -> None:
        self._turns = spec.turns
        self._chosen = {shape.dimension: shape.value for shape in spec.chosen}
        self._media_turn = "T" if any(shape.name == "image-result" for shape in spec.chosen) else "U"
        self._think_tags = think_tags
        self._numbers = count(1)
        calls = self._chosen.get("calls") or 1
        self._parallel = calls if isinstance(calls, int) else 2
        offered = self._chosen.get("tools")
        used = max(self._parallel, min(self._turns.count("C"), 2)) if "C" in self._turns else 1
        # Each tool's name, and that of its first parameter.
        self._names = [(f"zq{900 + n}x_{_VERBS[n]}", f"zq{910 + n}x_place") for n in range(3 if offered == 3 else used)]
        self._calls: list[dict[str, Any]] = []
        self._words = {turn: cycle(words) for turn, words in _WORDS.items()}

    def chat(self) -> Chat:
        messages: list[Message] = []
        for at, turn in enumerate(self._turns):
            if turn == "T":
                messages += self._results(at)
            else:
                messages.append(self._calling(at) if turn == "C" else self._message(turn, at))
        flag = self._chosen.get("switch", self._turns[-1] not in "AC")
        return Chat(messages, flag, self._tools())

    def _mark(self) -> str:
        return f"zq{next(self._numbers)}x"

    def _text(self, words: str) -> str:
        text, more = f"Zq{next(self._numbers)}x {words}", self._chosen.get("text", "")
        return f"{more}{text}{more}" if more.isspace() else text + more

    def _has(self, dimension: str, at: int, letters: str) -> bool:
        """Whether the turn at this place gets the dimension's shape."""
        if dimension not in self._chosen or "where" not in self._chosen:
            return dimension in self._chosen
        return bool(at == [n for n, turn in enumerate(self._turns) if turn in letters][self._chosen["where"]])

    def _message(self, turn: str, at: int) -> Message:
        message = {"role": _ROLES[turn], **self._content(turn, at)}
        if turn == "A":
            self._reason(message, at)
            message |= {"tool_calls": []} if self._chosen.get("calls") == 0 else {}
        return message

    def _content(self, turn: str, at: int) -> dict[str, Any]:
        words = self._words[turn]
        if turn == self._media_turn and self._has("media", at, turn):
            return {"content": [self._part(kind, next(words)) for kind in self._chosen["media"]]}
        if not self._has(_CONTENT.get(turn, ""), at, turn):
            return {"content": self._text(next(words))}
        form = self._chosen[_CONTENT[turn]]
        if form == "json":
            return {"content": json.dumps({"sky": f"{self._mark()} clear", "wind": [3, None]})}
        if isinstance(form, int):
            return {"content": [self._part("text", next(words)) for _ in range(form)]}
        return {} if form is ... else {"content": form}

    def _part(self, kind: str, words: str) -> dict[str, Any]:
        if kind == "text":
            return {"type": "text", "text": self._text(words)}
        held = {"image_url": {"url": "file:///picture.png"}, "input_audio": {"data": "AAAA", "format": "wav"}}
        return {"type": kind, kind: held.get(kind, f"file:///{kind}")}

    def _reason(self, message: Message, at: int) -> None:
        if not self._has("reasoning", at, "AC"):
            return
        form = self._chosen["reasoning"]
        if not form:
            message["reasoning_content"] = form
        elif form not in ("inline", "lone"):
            message[form] = self._text("Let me see.")
        elif isinstance(message.get("content"), str):
            opening = f"{self._think_tags[0]}\n" if form == "inline" else ""
            message["content"] = f"{opening}{self._text('Let me see.')}\n{self._think_tags[1]}\n\n{message['content']}"

    def _calling(self, at: int) -> Message:
        beside = self._chosen["beside"] if self._has("beside", at, "C") else ""
        content = [self._part("text", "I will look.")] if beside == "parts" else beside and self._text("I will look.")
        message: Message = {"role": "assistant", **({} if beside is ... else {"content": content})}
        self._reason(message, at)
        first, step = self._turns.count("C", 0, at), self._chosen.get("calls") != "same"
        self._calls = [self._call(*self._names[(first + n * step) % len(self._names)]) for n in range(self._parallel)]
        return message | {"tool_calls": self._calls}

    def _call(self, name: str, parameter: str) -> dict[str, Any]:
        spelling, number = self._chosen.get("spelling of calls"), next(self._numbers)
        arguments = arguments_of(self._chosen.get("arguments", ""), parameter, self._mark)
        function = {"name": name, "arguments": json.dumps(arguments) if spelling == "text" else arguments}
        # Mistral's templates insist on ids of nine letters and digits.
        call_id = f"call_{number:a>24}" if spelling == "long ids" else f"call{number:05}"
        return {**({} if spelling == "no ids" else {"id": call_id}), "type": "function", "function": function}

    def _results(self, at: int) -> list[Message]:
        spelling, results = self._chosen.get("spelling of calls"), []
        for call in self._calls[:: -1 if self._chosen.get("calls") == "reversed" else 1]:
            result: Message = {"role": "tool"}
            result |= {"tool_call_id": call["id"]} if "id" in call and spelling != "bare" else {}
            result |= {} if spelling in ("unnamed", "bare") else {"name": call["function"]["name"]}
            results.append(result | self._content("T", at))
        return results

    def _tools(self) -> list[dict[str, Any]] | None:
        offered = self._chosen.get("tools", 1 if "schema" in self._chosen else None)
        if not offered:
            return None if offered is None else []
        tools = []
        for name, parameter in self._names:
            schema: dict[str, Any] = {
                "type": "object",
                **properties_of(self._chosen.get("schema"), parameter, self._mark),
            }
            schema["required"] = [parameter]
            function = {"name": name, "description": self._text("Finds it."), "parameters": schema}
            # A string names what the tool lacks.
            function.pop(offered, None)
            for lacking in ("properties", "required") if offered == "properties" else (offered,):
                schema.pop(lacking, None)
            tools.append({"type": "function", "function": function})
        return tools
