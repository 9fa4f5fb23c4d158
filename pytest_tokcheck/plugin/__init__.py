"""The pytest front. pytest imports this for every project, so until a model is named it stays light and idle."""

import os
from pathlib import Path

import pytest

from pytest_tokcheck.errors import UsageError
from pytest_tokcheck.options import FLAGS
from pytest_tokcheck.plugin.fixtures import (
    _tokcheck_model_under_test,
    tokcheck_model,
    tokcheck_snapshot,
    tokcheck_tokenizer,
)
from pytest_tokcheck.settings import load_options

__all__ = ["_tokcheck_model_under_test", "tokcheck_model", "tokcheck_snapshot", "tokcheck_tokenizer"]

_PREFIX = "--tokcheck-"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tokcheck", "tokenizer, chat template, stream and stop checks")
    for flag in FLAGS:
        if flag.kind == "switch":
            group.addoption(_PREFIX + flag.name, action="store_true", help=flag.help)
        else:
            action = "append" if flag.repeatable else "store"
            group.addoption(
                _PREFIX + flag.name, action=action, metavar=flag.metavar or "|".join(flag.choices), help=flag.help
            )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | pytest.ExitCode | None:
    """Start again with `--flag=value` where the value is a path.

    Before plugins load, pytest takes such a value for a test path, and looks for its rootdir and settings there.
    """
    given = [str(argument) for argument in config.invocation_params.args]
    joined = _join_path_values(given, config.invocation_params.dir)
    if joined == given or hasattr(config, "workerinput"):
        return None
    return pytest.main(joined, plugins=list(config.invocation_params.plugins or ()))


def _join_path_values(arguments: list[str], start: Path) -> list[str]:
    takes_value = {_PREFIX + flag.name for flag in FLAGS if flag.kind != "switch"}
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
    flags = {flag.name: config.getoption(_PREFIX + flag.name) for flag in FLAGS}
    flags["snapshot-update"] = config.getoption("update_snapshots", False)
    try:
        options = load_options(flags, config.invocation_params.dir)
        if options.models:
            from pytest_tokcheck.plugin.session import TokcheckSession

            config.pluginmanager.register(TokcheckSession(config, options), "tokcheck-session")
    except UsageError as error:
        raise pytest.UsageError(f"tokcheck: {error}") from None
