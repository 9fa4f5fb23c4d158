"""The `tokcheck` command: a thin front on the same runner as the plugin."""

import io
import sys
from pathlib import Path
from typing import Any

import click

from pytest_tokcheck.cli.check import check
from pytest_tokcheck.cli.diff import diff
from pytest_tokcheck.cli.explain import explain
from pytest_tokcheck.cli.fix import fix
from pytest_tokcheck.cli.formats import formats
from pytest_tokcheck.cli.init import init
from pytest_tokcheck.cli.report import report
from pytest_tokcheck.cli.show import show
from pytest_tokcheck.config.settings import flags_in, refuse_repeats, report_files
from pytest_tokcheck.core.display import printable
from pytest_tokcheck.core.errors import Skip, Unusable, UsageError, backtracking_in
from pytest_tokcheck.reports.retire import NOT_FINISHED, retire_reports

USAGE_ERROR = 4  # as pytest's


@click.group(
    commands=[check, show, formats, diff, fix, explain, report, init],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="pytest-tokcheck")
def tokcheck() -> None:
    """Check a language model's tokenizer, chat template, streaming and stopping.

    A MODEL is a folder, an adapter, a .gguf or .jinja file, or a Hub id: org/name[/subfolder][@revision].
    """


def _retire_reports(flags: dict[str, Any]) -> None:
    """Before the command line is parsed, which may fail."""
    if {"-h", "--help"}.isdisjoint(sys.argv) and (sys.argv[1:2] == ["check"] or "report" in flags):
        models = [argument for argument in sys.argv[2:] if not argument.startswith("-")]
        retire_reports(report_files(flags | {"model": models}, Path.cwd(), has_a_model=True), NOT_FINISHED)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # in a locale that is not UTF-8
    flags = flags_in(sys.argv[1:], "--", "--tokcheck-")
    _retire_reports(flags)
    try:
        refuse_repeats(flags)
        sys.exit(tokcheck.main(prog_name="tokcheck", standalone_mode=False))
    except click.ClickException as error:
        error.show()
    except (UsageError, Skip, Unusable) as error:
        click.echo(
            f"tokcheck: {printable(str(error.as_usage_error() if isinstance(error, Unusable) else error))}", err=True
        )
    except click.Abort:
        sys.exit(130)
    except BaseException as error:  # A panic in Rust is no Exception.
        if not (damage := backtracking_in(error)):
            raise
        click.echo(f"tokcheck: {damage.as_usage_error()}", err=True)
    sys.exit(USAGE_ERROR)
