"""The pytest front. pytest imports this for every project, so until a model is named it stays light and idle."""

import os
from pathlib import Path
from typing import Any

import pytest

from pytest_tokcheck.backends.private import keep_from_rewriting, pass_over_conftest
from pytest_tokcheck.config.options import FLAGS, flag_help
from pytest_tokcheck.config.settings import flags_in, load_options, refuse_repeats, report_files
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.plugin.command_line import (
    PREFIX,
    all_arguments,
    foreign_folders,
    model_folders,
    names_a_test_in,
    runs_tests,
    typed_arguments,
    without_trust_from_the_model,
)
from pytest_tokcheck.plugin.fixtures import (
    _tokcheck_model_under_test,
    tokcheck_model,
    tokcheck_snapshot,
    tokcheck_tokenizer,
)
from pytest_tokcheck.plugin.node_ids import take_node_ids
from pytest_tokcheck.reports.retire import NOT_FINISHED, retire_reports

__all__ = ["_tokcheck_model_under_test", "tokcheck_model", "tokcheck_snapshot", "tokcheck_tokenizer"]

_REQUESTS = ("data", "endpoint", "code", "against", "client", "template", "require")
_UNCOLLECTED = pytest.StashKey[list[Path]]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("tokcheck", "tokenizer, chat template, stream and stop checks")
    for name, setting in FLAGS.items():
        shape: dict[str, Any] = {"action": "store_true", "default": None}
        if not setting.is_switch:
            shape = {"action": "append" if setting.repeatable else "store", "metavar": setting.metavar}
        group.addoption(PREFIX + name, help=flag_help(setting), **shape)
    # No later hook is called if the command line does not parse.
    if (config := pluginmanager.get_plugin("pytestconfig")) and runs_tests(config):
        _retire_reports(config, NOT_FINISHED)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    start, parsed = early_config.invocation_params.dir, early_config.known_args_namespace
    folders = model_folders(early_config)
    test_paths = [*parsed.file_or_dir, *(early_config.rootpath / path for path in early_config.getini("testpaths"))]
    if any(early_config.rootpath.is_relative_to(folder) for folder in folders):
        # pytest has taken the model's folder for the project, and its addopts may name test paths.
        typed = _join_path_values(typed_arguments(early_config), start)
        test_paths = parsed.file_or_dir = [path for path in parsed.file_or_dir if path in typed]
    early_config.stash[_UNCOLLECTED] = [folder for folder in folders if not names_a_test_in(folder, test_paths, start)]
    for folder in early_config.stash[_UNCOLLECTED]:
        pass_over_conftest(early_config.pluginmanager, folder)


@pytest.hookimpl(tryfirst=True)
def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    folders = config.stash.get(_UNCOLLECTED, [])
    if any(collection_path.resolve().is_relative_to(folder.resolve()) for folder in folders):
        return True
    return None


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
    takes_value = {PREFIX + name for name, setting in FLAGS.items() if not setting.is_switch}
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
        options = load_options(
            without_trust_from_the_model(config, _flags(config.option)), config.invocation_params.dir
        )
        refuse_repeats(flags_in(typed_arguments(config), PREFIX))
        named = take_node_ids(config.args)
        if options.model:
            keep_from_rewriting("huggingface_hub", "hypothesis")
            from pytest_tokcheck.plugin.session import TokcheckSession

            session = TokcheckSession(config, options, named)
            config.pluginmanager.register(session, "tokcheck-session")
            # A trainer's config names a model too, and an adapter its base.
            start = config.invocation_params.dir
            for folder in foreign_folders(session.local_folders(), start):
                if not names_a_test_in(folder, config.args, start):
                    config.stash.setdefault(_UNCOLLECTED, []).append(folder)
        elif named:
            raise UsageError("a check's id does not say where its model is. Pass --tokcheck-model M as well.")
        elif asked := next((name for name in flags_in(typed_arguments(config), PREFIX) if name in _REQUESTS), None):
            raise UsageError(f"{PREFIX}{asked} needs a model. Pass --tokcheck-model M as well.")
    except UsageError as error:
        _retire_reports(config, f"the run did not start: {error}")
        raise pytest.UsageError(f"tokcheck: {error}") from None


def _flags(parsed: object) -> dict[str, Any]:
    flags = {name: getattr(parsed, f"tokcheck_{name.replace('-', '_')}", None) for name in FLAGS}
    return flags | {"snapshot-update": getattr(parsed, "update_snapshots", False)}


def _retire_reports(config: pytest.Config, reason: str) -> None:
    retire_reports(report_files(flags_in(all_arguments(config), PREFIX), config.invocation_params.dir), reason)
