"""`tokcheck check`"""

from pathlib import Path
from typing import Any

import click

from pytest_tokcheck.api import run_checks
from pytest_tokcheck.cli.common import STYLES, Terminal, as_flags, flags, say_marked
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.results import Result


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("-k", "select", metavar="EXPRESSION", help='Select checks, as pytest does: -k "stop and not strings".')
@click.option("-v", "--verbose", is_flag=True, help="Show all evidence, all notes, and the checks that do not apply.")
@flags()
@click.option("--snapshot-update", is_flag=True, help="Record snapshots.")
def check(models: tuple[str, ...], select: str | None, verbose: bool, **given: Any) -> int:
    """Run the checks, without pytest.

    It reads no pytest settings and no conftest.py, so it is safe in a folder that you do not trust. Without a MODEL, it
    checks those of the settings. Exit status: 0 if nothing failed, 1 if something did, 4 for a usage error.
    """
    from pytest_tokcheck.reports.text import describe, summary

    def say_failure(source: Source, result: Result) -> None:
        if result.failed:
            say_marked(describe(source.label, result) + "\n", STYLES)

    options = load_options(as_flags(models, given), Path.cwd(), spelling="--{}")
    if not options.model:
        raise UsageError("name a model, such as: tokcheck check . Or name a server with --endpoint URL.")
    report = run_checks(options, select, Terminal(), say_failure)
    say_marked(summary(report, verbose=verbose), STYLES)
    return int(report.failed)
