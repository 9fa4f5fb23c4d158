"""Replies to try a parser on. Short ones come first, because a finding shows the first that goes wrong."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_tokcheck.replies.form import THINKING_ON
from pytest_tokcheck.replies.message import Call, Parsed
from pytest_tokcheck.replies.writer import Writer, Written

_TEXT, _THOUGHT = "Let me look that up.", "The user wants the tides."
_PLAIN: dict[str, Any] = {"harbour": "Fremantle"}
_ORDINARY: tuple[dict[str, Any], ...] = (
    {"days": 3},
    {"metric": False},
    {"depth": 2.5},
    {"harbour": "Port Hedland, Tromsø 🦜", "days": -7, "metric": True},
    {"ports": ["Bunbury", "Albany"]},
    {"boat": {"hull": "wood", "keel": True, "masts": [1, 2]}},
    {"harbour": "6160"},
    {"harbour": 'the "Freo" doctor\nC:\\tides'},
)
_RARE: tuple[dict[str, Any], ...] = (
    {"days": None},
    {"harbour": ""},
    {"harbour": "true"},
    {"harbour": "it's <b>a & b</b>"},
    {"harbour": '{"a": [1]}'},
    {"harbour": "    indented\n"},
    {"ports": []},
    {"boat": {"hull": None}},
)
_TYPES = {
    "harbour": "string",
    "days": "integer",
    "metric": "boolean",
    "depth": "number",
    "ports": "array",
    "boat": "object",
}
_WORDS = ("tide", "Größe", "你好", "🦜", " ", "\n", '"', "'", "\\", "{", "}", "[", "<", ">", ",", ":", "=", "7", "null")


def _tool(name: str, properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "Ask the harbour.", "parameters": parameters}}


_PROPERTIES = {key: {"type": kind, "description": key} for key, kind in _TYPES.items()}
_PROPERTIES["ports"] = {**_PROPERTIES["ports"], "items": {"type": "string"}}  # type: ignore[dict-item]
TOOLS = (_tool("tide_table", _PROPERTIES), _tool("ring_bell", {}))


def _calling(*arguments: dict[str, Any], content: str = "", reasoning: str = "") -> Parsed:
    return Parsed(content, reasoning, tuple(Call("tide_table", each) for each in arguments))


ORDINARY = (
    Parsed("High tide is at noon."),
    Parsed("High tide is at noon.", _THOUGHT),
    _calling(_PLAIN),
    _calling(_PLAIN, reasoning=_THOUGHT),
    _calling(_PLAIN, content=_TEXT),
    _calling(_PLAIN, content=_TEXT, reasoning=_THOUGHT),
    Parsed(calls=(Call("ring_bell", {}),)),
    _calling(_PLAIN, {"harbour": "Broome"}),
    *map(_calling, _ORDINARY),
    Parsed("Größe 🦜: if a < b:\n\n    return [1, {2: 3}]"),
)
RARE = (
    _calling(_PLAIN, _PLAIN),
    _calling(_PLAIN, {"days": 1}, {"days": 2}),
    *map(_calling, _RARE),
    Parsed('{"name": "Ada", "age": 36}'),
    Parsed("[1, 2] is a list, and tide_table(harbour) a function. 1 <"),
    Parsed("Noon.", "Shall I call tide_table? No: 1 < 2.\n\nSo I answer."),
)


def drawn(count: int, seed: int) -> Iterator[Parsed]:
    chance = random.Random(seed)

    def text() -> str:
        return f"a{''.join(chance.choices(_WORDS, k=chance.randint(1, 6)))}z"

    def arguments() -> dict[str, Any]:
        chosen = chance.sample((*_ORDINARY, {"harbour": text()}, {"ports": [text()]}), 2)
        return dict(sorted((chosen[0] | chosen[1]).items()))

    for _ in range(count):
        calls = [arguments() for _ in range(chance.randint(0, 2))]
        yield _calling(
            *calls, content=text() * (chance.random() < 0.5 or not calls), reasoning=chance.choice(("", text()))
        )


def written_by(writer: Writer, replies: Iterable[Parsed], *, always_tools: bool = True) -> Iterator[Written]:
    """Those that the template writes, each once. Reasoning is also tried with the switch for it on."""
    seen = set()
    has_calls = "calls" in writer.format.features
    for reply in replies:
        tools = TOOLS if has_calls and (always_tools or reply.calls) else None
        written = writer.write(reply, tools)
        if reply.reasoning and not (written and written.reply.reasoning):
            written = writer.write(reply, tools, THINKING_ON)
        if written and (written.reply.content or written.reply.calls) and (written.prompt, written.body) not in seen:
            seen.add((written.prompt, written.body))
            yield written
