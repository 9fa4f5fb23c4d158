"""A template is someone else's program. This sandbox stops one that runs away, long before the machine suffers."""

import functools
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jinja2 import Template
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 3  # of processor time, for one rendering
MAX_LENGTH = 20_000_000  # characters or items in one value, and in the output
MAX_BUILT = 1_000_000_000  # the same, summed over every value that one rendering builds
MAX_NUMBER_BITS = 4096

# These take a width or a count, and build a value that large from nothing.
_WIDENING = frozenset(
    ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "to_bytes")
) | {"generate_lorem_ipsum", "round"}
_SIZED = (str, bytes, list, tuple)
_T = TypeVar("_T")


class OverLimit(Exception):
    pass


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))
    _deadline = float("inf")
    _steps = 0
    _built = 0

    def run(self, template: Template, context: Mapping[str, Any]) -> str:
        self._deadline, self._built = time.thread_time() + MAX_SECONDS, 0
        parts, length = [], 0
        for part in template.generate(context):
            length += len(part)
            _allow(length)
            parts.append(part)
        return "".join(parts)

    def step(self) -> None:
        self._steps += 1
        if not self._steps % 64 and time.thread_time() > self._deadline:
            raise OverLimit(f"it ran for more than the limit of {MAX_SECONDS} seconds on one chat")

    def checked(self, value: _T) -> _T:
        self.step()
        if isinstance(value, _SIZED):
            self._built += len(value)
            _allow(len(value))
            if self._built > MAX_BUILT:
                raise OverLimit(f"it built more than the limit of {MAX_BUILT:,} characters in all")
        return value

    def concat(self, parts: Any) -> str:
        """Jinja joins the output of a macro or a `set` block with this."""
        parts = list(parts)
        _allow(sum(map(len, parts)))
        return self.checked("".join(parts))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for value, times in ((left, right), (right, left)):
                if isinstance(value, _SIZED) and isinstance(times, int):
                    _allow(_weight(value) * times)
        if operator == "%" and isinstance(left, str):
            _allow_format(left)
        if operator in ("*", "**") and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_NUMBER_BITS:
                raise OverLimit(f"it computes a number of more than the limit of {MAX_NUMBER_BITS} bits")
        return self.checked(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        _allow_call(getattr(function, "__name__", ""), owner, (*args, *kwargs.values()))
        return self.checked(super().call(context, function, *args, **kwargs))

    def limit_filters(self) -> None:
        for name in (*(_WIDENING & set(self.filters)), "replace", "join", "format", "string", "list", "wordwrap"):
            self.filters[name] = self._limited(name, self.filters[name])

    def _limited(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        passed = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts its own argument first

        @functools.wraps(function)
        def limited(*args: Any, **kwargs: Any) -> Any:
            value, *rest = (*args[passed:], *kwargs.values())
            if name == "join":
                value = list(value)
                args = (*args[:passed], value, *args[passed + 1 :])
                _allow_call(name, rest[0] if rest else "", (value,))
            else:
                _allow_call(name, value, tuple(rest))
            return self.checked(function(*args, **kwargs))

        return limited


def _allow(length: int) -> None:
    if length > MAX_LENGTH:
        raise OverLimit(f"it builds a value of more than the limit of {MAX_LENGTH:,} characters")


def _weight(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(len(item) + 1 if isinstance(item, _SIZED) else 1 for item in value)
    return len(value) if isinstance(value, _SIZED) else 1


def _allow_format(form: str) -> None:
    for width in re.findall(r"[%:][^%{}\d]{0,3}(\d{7,})", form):
        _allow(int(width[:20]))


def _allow_call(name: str, owner: Any, args: tuple[Any, ...]) -> None:
    """Judge the size of a result before it is built."""
    if name in _WIDENING:
        lines = owner.count("\n") + owner.count("\t") + 1 if isinstance(owner, str) else 1
        for width in args:
            _allow(lines * (width if isinstance(width, int) else _weight(width)))
    elif isinstance(owner, str):
        if name == "replace" and len(args) >= 2:
            _allow(owner.count(str(args[0])) * _weight(args[1]))
        elif name == "join" and args and isinstance(args[0], _SIZED):
            _allow(len(owner) * len(args[0]) + _weight(args[0]))
        elif name == "format":
            _allow_format(owner)
