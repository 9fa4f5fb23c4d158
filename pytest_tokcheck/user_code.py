"""Load the file given to --tokcheck-code."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from pytest_tokcheck.errors import Skip, UsageError, first_line
from pytest_tokcheck.options import Options

SIGNATURES = {
    "encode_chat": ("tokenizer", "messages"),
    "stream_decode": ("tokenizer", "prompt_ids", "ids"),
    "truncate": ("chunks", "stops"),
}


@cache
def load_user_code(path: Path) -> dict[str, Callable[..., Any]]:
    loader = SourceFileLoader("_tokcheck_user_code", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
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


def user_function(options: Options, name: str) -> tuple[Callable[..., Any], Path]:
    """One of the user's functions and its file, or a skip."""
    if options.code is None:
        raise Skip("your own code: pass --tokcheck-code FILE")
    functions = load_user_code(options.code)
    if name not in functions:
        raise Skip(f"{options.code.name} defines no {name}")

    def call(*arguments: Any) -> Any:
        try:
            result = functions[name](*arguments)
            return list(result) if isinstance(result, Iterator) else result
        except SystemExit as error:
            raise RuntimeError(f"it calls sys.exit({error.code!r})").with_traceback(error.__traceback__) from None

    return call, options.code


def describe_failure(error: BaseException, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return first_line(error) + (f" ({path.name}, line {lines[-1]})" if lines else "")
