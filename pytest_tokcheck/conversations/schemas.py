"""The parameters of a tool and the arguments of a call, in each of their shapes."""

from collections.abc import Callable
from typing import Any

Mark = Callable[[], str]  # gives a new sentinel
_KEYWORDS = ("type", "description", "properties", "required", "nullable", "items", "enum", "name")


def _number(mark: Mark) -> int:
    """A sentinel that is a number."""
    return 7319000 + int(mark()[2:-1]) % 1000


def properties_of(form: str | None, first: str, mark: Mark) -> dict[str, Any]:
    """The "properties" of a tool's parameters, and what they refer to."""

    def described(kind: Any = None, **more: Any) -> dict[str, Any]:
        return {**({"type": kind} if kind else {}), "description": f"{mark()} Says which.", **more}

    def holding() -> dict[str, Any]:
        inner = f"{mark()}_inner"
        return {
            "type": "object",
            "properties": {inner: {"type": "string", "description": "Inner."}},
            "required": [inner],
        }

    def alternatives() -> list[dict[str, Any]]:
        return [{"type": "string", "enum": [mark()]}, {"type": "null"}]

    forms: dict[str | None, Callable[[], list[dict[str, Any]]]] = {
        "types": lambda: [
            *map(described, ("integer", "number", "boolean")),
            described("array", items={"type": "string"}),
        ],
        "enum": lambda: [described("string", enum=[mark(), mark()])],
        "number enum": lambda: [described("integer", enum=[_number(mark), _number(mark)])],
        "nested": lambda: [described(**holding())],
        "object items": lambda: [described("array", items=holding())],
        "default": lambda: [described("string", default=mark()), described("integer", default=_number(mark))],
        "const": lambda: [described("string", const=mark())],
        "anyOf": lambda: [described(anyOf=alternatives())],
        "oneOf": lambda: [described(oneOf=alternatives())],
        "$ref": lambda: [described(**{"$ref": "#/$defs/Inner"})],
        "type list": lambda: [described(["string", "null"])],
        "untyped": lambda: [described()],
        "undescribed": lambda: [{"type": "string"}],
        "no items": lambda: [described("array")],
        "free object": lambda: [described("object")],
    }
    properties = {first: described("string")}
    if form == "keyword names":
        properties |= {name: described("string") for name in _KEYWORDS}
    properties |= {f"{mark()}_option": schema for schema in forms.get(form, list)()}
    return {"properties": properties, **({"$defs": {"Inner": holding()}} if form == "$ref" else {})}


def arguments_of(form: str, first: str, mark: Mark) -> dict[str, Any]:
    """A form that starts with a space is text to put into the first argument."""
    forms: dict[str, Callable[[], list[Any]]] = {
        "numbers": lambda: [_number(mark), _number(mark) + 0.5],
        "booleans": lambda: [True, False],
        "null": lambda: [None],
        "falsy": lambda: [0, "", []],
        "list": lambda: [[mark(), mark()]],
        "nested": lambda: [{f"{mark()}_inner": mark(), f"{mark()}_list": [{f"{mark()}_deep": _number(mark)}]}],
    }
    if form == "none":
        return {}
    arguments = {first: f"{mark()} Oslo{form if form.startswith(' ') else ''}"}
    return arguments | {f"{mark()}_option": value for value in forms.get(form, list)()}
