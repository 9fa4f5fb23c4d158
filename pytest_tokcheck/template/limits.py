"""A template is someone else's program. This sandbox stops one that runs away, long before the machine suffers."""

import functools
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from jinja2 import Template
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pytest_tokcheck.backends.private import jinja_arguments

MAX_SECONDS = 3  # of processor time, for one rendering
MAX_LENGTH = 20_000_000  # characters or items in one value, and in the output
MAX_BUILT = 1_000_000_000  # the same, summed over every value that one rendering builds
MAX_NUMBER_BITS = 4096

# These take a width or a count, and build a value that large from nothing.
_WIDENING = frozenset(
    ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "to_bytes")
) | {"generate_lorem_ipsum", "round"}
_COPYING = ("replace", "join", "format", "string", "list", "wordwrap", "sum", "upper", "lower", "title", "reverse")
_SIZED = (str, bytes, list, tuple)
_OF_A_DICT = frozenset(dir(dict))
_OF_A_LOOP = frozenset(("first", "last", "index", "index0"))
_SAFE: dict[tuple[type, str], bool] = {}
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
        with _ticking(self._watch_the_clock):
            # generate() would rewrite the traceback of every refusal, which takes longer than the rendering.
            for part in template.root_render_func(template.new_context(dict(context))):
                if (length := length + len(part)) > MAX_LENGTH:
                    _allow(length)
                parts.append(part)
        return "".join(parts)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _OF_A_DICT:  # the most common case by far
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _OF_A_LOOP:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja decides by the type and the name alone, and takes long."""
        if (key := (type(obj), attr)) not in _SAFE:
            _SAFE[key] = super().is_safe_attribute(obj, attr, value)
        return _SAFE[key]

    def step(self) -> None:
        self._steps += 1
        if not self._steps % 64:
            self._watch_the_clock()

    def _watch_the_clock(self) -> None:
        if time.thread_time() > self._deadline:
            raise OverLimit(f"it ran for more than the limit of {MAX_SECONDS} seconds on one chat")

    def checked(self, value: _T) -> _T:
        self.step()
        if isinstance(value, _SIZED):
            if (length := len(value)) > MAX_LENGTH:
                _allow(length)
            self._count(length)
        return value

    def nested(self, value: _T) -> _T:
        """For a new container, which may hold another many times over at no cost, until it is printed or compared."""
        _allow(_weight(value))
        return self.checked(value)

    def _count(self, built: int) -> None:
        self._built += built
        if self._built > MAX_BUILT:
            raise OverLimit(f"it built more than the limit of {MAX_BUILT:,} characters in all")

    def concat(self, parts: Any) -> str:
        """Jinja joins the output of a macro or a `set` block with this."""
        parts = list(parts)
        _allow(sum(map(len, parts)))
        return self.checked("".join(parts))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            return self.checked(left + right)
        if operator == "*":
            for value, times in ((left, right), (right, left)):
                if isinstance(value, _SIZED) and isinstance(times, int):
                    _allow(_weight(value) * times)
        if operator == "%" and isinstance(left, str):
            _allow_format(left, right if isinstance(right, tuple) else ())
        if operator in ("*", "**") and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_NUMBER_BITS:
                raise OverLimit(f"it computes a number of more than the limit of {MAX_NUMBER_BITS} bits")
        return self.checked(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        _allow_call(getattr(function, "__name__", ""), owner, (*args, *kwargs.values()))
        check = self.nested if function is dict else self.checked
        return check(super().call(context, function, *args, **kwargs))

    def limit_filters(self) -> None:
        for name in self.filters.keys() & {*_WIDENING, *_COPYING}:
            self.filters[name] = self._limited(name, self.filters[name])

    def _limited(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        passed = jinja_arguments(function)

        @functools.wraps(function)
        def limited(*args: Any, **kwargs: Any) -> Any:
            value, *rest = (*args[passed:], *kwargs.values())
            if name in ("join", "sum"):  # A generator can be read only once.
                value = list(value)
                args = (*args[:passed], value, *args[passed + 1 :])
            if name == "join":
                _allow_call(name, rest[0] if rest else "", (value,))
            elif name == "sum":  # Adding lists copies all that came before, each time.
                self._count(len(value) * (_weight(value) - len(value)) // 2)
            else:
                _allow_call(name, value, tuple(rest))
            return self.checked(function(*args, **kwargs))

        return limited


def _allow(length: int) -> None:
    if length > MAX_LENGTH:
        raise OverLimit(f"it builds a value of more than the limit of {MAX_LENGTH:,} characters")


@contextmanager
def _ticking(tick: Callable[[], None]) -> Iterator[None]:
    """Call `tick` each second of processor time, even inside a filter. Others' time-outs use the wall clock's timer."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGVTALRM, lambda *_: tick())
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_DFL)


def _weight(value: Any, known: dict[int, int] | None = None) -> int:
    """About how long the value is when printed."""
    if not isinstance(value, list | tuple | dict):
        return len(value) if isinstance(value, _SIZED) else 1
    known = {} if known is None else known
    if id(value) not in known:
        items = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_weight(item, known) for item in items)
    return known[id(value)]


def _allow_format(form: str, values: tuple[Any, ...]) -> None:
    widths = [int(width[:20]) for width in re.findall(r"[%:][^%{}\d]{0,3}(\d{7,})", form)]
    if re.search(r"%[^%a-z]*\*|:[^{}]*\{", form):  # It takes a width from its values.
        widths += [value for value in values if isinstance(value, int)]
    _allow(max(widths, default=0))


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
            _allow_format(owner, args)
