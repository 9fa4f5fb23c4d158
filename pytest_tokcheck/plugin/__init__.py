"""The pytest front. pytest imports this for every project, so until a model is named it stays light and idle."""

import os
from pathlib import Path
from typing import Any

import pytest

from pytest_tokcheck.config.options import FLAGS, flag_help
from pytest_tokcheck.config.settings import load_options, report_files
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.plugin.fixtures import (
    _tokcheck_model_under_test,
    tokcheck_model,
    tokcheck_snapshot,
    tokcheck_tokenizer,
)
from pytest_tokcheck.plugin.node_ids import take_node_ids

__all__ = ["_tokcheck_model_under_test", "tokcheck_model", "tokcheck_snapshot", "tokcheck_tokenizer"]

_PREFIX = "--tokcheck-"
_STARTED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tokcheck", "tokenizer, chat template, stream and stop checks")
    for name, setting in FLAGS.items():
        shape: dict[str, Any] = {"action": "store_true", "default": None}
        if not setting.is_switch:
            shape = {"action": "append" if setting.repeatable else "store", "metavar": setting.metavar}
        group.addoption(_PREFIX + name, help=flag_help(setting), **shape)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    def retire_unless_started() -> None:
        if _STARTED not in early_config.stash:
            _retire_reports(early_config, early_config.known_args_namespace, "pytest did not start.")

    early_config.add_cleanup(retire_unless_started)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | pytest.ExitCode | None:
    """Start again with `--flag=value` where the value is a path.

    Before plugins load, pytest takes such a value for a test path, and looks for its rootdir and settings there.
    """
    config.stash[_STARTED] = True
    given = [str(argument) for argument in config.invocation_params.args]
    joined = _join_path_values(given, config.invocation_params.dir)
    if joined == given or hasattr(config, "workerinput"):
        return None
    return pytest.main(joined, plugins=list(config.invocation_params.plugins or ()))


def _join_path_values(arguments: list[str], start: Path) -> list[str]:
    takes_value = {_PREFIX + name for name, setting in FLAGS.items() if not setting.is_switch}
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1] in takes_value and os.path.exists(start / argument.partition("::")[0]):  # noqa: PTH110
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tokcheck: a check of pytest-tokcheck, or a test that uses its fixtures")
    if config.getoption("help", False) or config.getoption("version", 0):
        return
    try:
        options = load_options(_flags(config.option), config.invocation_params.dir)
        named = take_node_ids(config.args)
        if options.model:
            from pytest_tokcheck.plugin.session import TokcheckSession

            config.pluginmanager.register(TokcheckSession(config, options, named), "tokcheck-session")
        elif named:
            raise UsageError("a check's id does not say where its model is. Pass --tokcheck-model M as well.")
    except UsageError as error:
        _retire_reports(config, config.option, f"the run did not start: {error}")
        raise pytest.UsageError(f"tokcheck: {error}") from None


def _flags(parsed: object) -> dict[str, Any]:
    flags = {name: getattr(parsed, f"tokcheck_{name.replace('-', '_')}", None) for name in FLAGS}
    return flags | {"snapshot-update": getattr(parsed, "update_snapshots", False)}


def _retire_reports(config: pytest.Config, parsed: object, reason: str) -> None:
    if paths := report_files(_flags(parsed), config.invocation_params.dir):
        from pytest_tokcheck.reports.files import retire_reports

        retire_reports(paths, reason)
