"""The requests that a model card's code blocks show. They are parsed, and never run."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_BLOCK = re.compile(r"^[ \t]*```[^\n]*\n(.*?)^[ \t]*```", re.MULTILINE | re.DOTALL)
_SERVER_ARGUMENTS = re.compile(r"""chat[_-]template[_-]kwargs["']?\s*[:= ]\s*'?(\{[^{}]*\})""")
_OF_THE_LIBRARY = re.compile(
    r"conversation|messages|tokenize|add_generation_prompt|add_special_tokens|continue_final_message|chat_template"
    r"|return_\w+|padding\w*|truncation|max_length|\w+_kwargs"
)
UNKNOWN = "An example."  # for a value that the code computes


@dataclass(frozen=True)
class Shown:
    line: int
    name: str  # of a template argument, or "messages"
    value: Any


def shown_in(card: str) -> Iterator[Shown]:
    for block in _BLOCK.finditer(card):
        first = card.count("\n", 0, block.start(1))
        for found in _SERVER_ARGUMENTS.finditer(block[1]):
            line = first + block[1].count("\n", 0, found.start()) + 1
            for node in _nodes(found[1].replace("\\", "")):
                if isinstance(node, ast.Dict):
                    yield from (Shown(line, name, value) for name, value in _value(node).items())
        for node in _nodes(textwrap.dedent(block[1])):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "apply_chat_template":
                given = (each for each in node.keywords if each.arg and not _OF_THE_LIBRARY.fullmatch(each.arg))
                yield from (Shown(first + each.lineno, str(each.arg), _value(each.value)) for each in given)
            elif isinstance(node, ast.List) and _is_a_chat(messages := _value(node)):
                yield Shown(first + node.lineno, "messages", messages)


def _nodes(code: str) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        yield from ast.walk(ast.parse(re.sub(r"(?m)^(>>>|\.\.\.) ", "", code)))


def _value(node: ast.AST | None) -> Any:
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str | int | float | None) else UNKNOWN
    if isinstance(node, ast.List):
        return list(map(_value, node.elts))
    if isinstance(node, ast.Dict):
        return {str(_value(key)): _value(value) for key, value in zip(node.keys, node.values, strict=True)}
    return {"true": True, "false": False}.get(getattr(node, "id", ""), UNKNOWN)


def _is_a_chat(items: list[Any]) -> bool:
    """One that stands whole, and of which only texts may be unknown."""
    if not all(isinstance(each, dict) and each.keys() == {"role", "content"} for each in items):
        return False
    is_plain = all(isinstance(each["content"], str) and each["role"] not in (UNKNOWN, "tool") for each in items)
    return is_plain and bool(items) and items[-1]["role"] == "user"
