"""What must be known of pytest's command line before pytest has parsed it, or apart from its settings file."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from pytest_tokcheck.config.settings import find_settings, flags_in
from pytest_tokcheck.config.sources import locate, parse_source
from pytest_tokcheck.config.trust import comes_with_a_model, is_trusted, refuse_untrusted
from pytest_tokcheck.core.errors import UsageError

PREFIX = "--tokcheck-"
_RUN_NOTHING = {"-h", "--help", "-V", "--version", "--co", "--collect-only", "--collectonly", "--markers"}
_RUN_NOTHING |= {"--fixtures", "--funcargs", "--fixtures-per-test", "--setup-plan", "--setup-only", "--cache-show"}


def typed_arguments(config: pytest.Config) -> list[str]:
    """The user's own, as opposed to the addopts of a file."""
    arguments = [str(argument) for argument in config.invocation_params.args]
    with suppress(ValueError):
        arguments[:0] = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    return _with_argument_files(arguments)


def _added_arguments(config: pytest.Config) -> list[str]:
    with suppress(ValueError, TypeError, AttributeError):
        return _with_argument_files(config.getini("addopts"))
    return []


def _with_argument_files(arguments: list[str], depth: int = 8) -> list[str]:
    """pytest reads @FILE as one argument on each line."""
    expanded = []
    for argument in arguments:
        if argument.startswith("@") and depth and os.path.isfile(argument[1:]):  # noqa: PTH113
            expanded += _with_argument_files(Path(argument[1:]).read_text(errors="replace").splitlines(), depth - 1)
        else:
            expanded.append(argument)
    return expanded


def all_arguments(config: pytest.Config) -> list[str]:
    return [*_added_arguments(config), *typed_arguments(config)]


def runs_tests(config: pytest.Config) -> bool:
    return _RUN_NOTHING.isdisjoint(all_arguments(config))


def without_trust_from_the_model(config: pytest.Config, flags: dict[str, Any]) -> dict[str, Any]:
    """The addopts of a file that comes with the model count as its settings. Raises UsageError."""
    typed, file = flags_in(typed_arguments(config), PREFIX), config.inipath
    added = {name: value for name, value in flags_in(_added_arguments(config), PREFIX).items() if name not in typed}
    if not file or not added or is_trusted(typed):
        return flags
    if not comes_with_a_model(file.parent, typed.get("model", ()), config.invocation_params.dir):
        return flags
    refuse_untrusted(file, added, PREFIX)
    return flags | {"trust-settings": None}


def model_folders(config: pytest.Config) -> list[Path]:
    """Those that may hold a stranger's tests: not the current folder, and none that holds it."""
    start, flags = config.invocation_params.dir, flags_in(all_arguments(config), PREFIX)
    file, settings = None, dict[str, Any]()
    with suppress(UsageError):
        file, settings = find_settings(start)
    paths = []
    for name in ("model", "base", "against"):
        home, labels = (start, flags.get(name)) if name in flags or not file else (file.parent, settings.get(name))
        paths += [parse_source(str(label), home).path for label in _listed(labels)]
    return foreign_folders(paths, start)


def foreign_folders(paths: Iterable[Path | None], start: Path) -> list[Path]:
    folders = (_folder_of(path) for path in paths if path)
    return [folder for folder in folders if folder and not start.resolve().is_relative_to(folder.resolve())]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _folder_of(path: Path) -> Path | None:
    """A template or a vocabulary may lie among the user's own tests."""
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a long name)
        return path
    others = os.path.isfile(path) and any(path.parent.glob("*config.json"))  # noqa: PTH113
    return path.parent if others or (path.suffix == ".gguf" and not path.parent.name.startswith("test")) else None


def names_a_test_in(folder: Path, test_paths: list[str], start: Path) -> bool:
    return any(locate(str(path).partition("::")[0], start).is_relative_to(folder) for path in test_paths)
