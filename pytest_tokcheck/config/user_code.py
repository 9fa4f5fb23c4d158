"""Load the file given to --tokcheck-code."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from pytest_tokcheck.core.errors import Skip, UsageError, first_line

SIGNATURES = {
    "render_chat": ("request",),
    "encode_chat": ("tokenizer", "messages"),
    "stream_decode": ("tokenizer", "prompt_ids", "ids"),
    "truncate": ("chunks", "stops"),
    "parse_reply": ("tokenizer", "prompt_ids", "ids", "tools"),
    "parse_stream": ("tokenizer", "prompt_ids", "ids", "tools"),
}


class UserCode:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._beside_its_neighbours():
            self._functions = _load(path)

    @contextmanager
    def _beside_its_neighbours(self) -> Iterator[None]:
        """So that it can import them."""
        folder = f"{self.path.parent}{os.sep}"  # a string of our own
        sys.path.append(folder)
        try:
            yield
        finally:
            sys.path[:] = [entry for entry in sys.path if entry is not folder]

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def function(self, name: str) -> Callable[..., Any]:
        """One of the user's functions, or a skip."""
        if name not in self._functions:
            raise Skip(f"{self.path.name} defines no {name}")

        def call(*arguments: Any) -> Any:
            try:
                with self._beside_its_neighbours():
                    result = self._functions[name](*arguments)
                    return list(result) if isinstance(result, Iterator) else result
            except SystemExit as error:
                raise RuntimeError(f"it calls sys.exit({error.code!r})").with_traceback(error.__traceback__) from None

        return call

    def line_of(self, name: str) -> int | None:
        """Where the file defines the function."""
        code = getattr(self._functions[name], "__code__", None)
        return code.co_firstlineno if code and code.co_filename == str(self.path) else None


_loaded: dict[Path, UserCode] = {}


def user_code_in(path: Path | None, *, reload: bool = False) -> UserCode | None:
    """The file is run once for each run, which begins with `reload`."""
    if path and (reload or path not in _loaded):
        _loaded[path] = UserCode(path)
    return _loaded[path] if path else None


def _load(path: Path) -> dict[str, Callable[..., Any]]:
    loader = SourceFileLoader("_tokcheck_user_code", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} cannot be imported: {describe_failure(error, path)}") from None
    finally:
        sys.dont_write_bytecode = writes_bytecode
    functions = {name: getattr(module, name) for name in SIGNATURES if hasattr(module, name)}
    if not functions:
        raise UsageError(f"{path} defines none of {', '.join(SIGNATURES)}.")
    for name, function in functions.items():
        try:
            inspect.signature(function).bind(*SIGNATURES[name])
        except TypeError:
            raise UsageError(f"{path}: {name} must take ({', '.join(SIGNATURES[name])}).") from None
    return functions


def describe_failure(error: BaseException, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return first_line(error) + (f" ({path.name}, line {lines[-1]})" if lines else "")
