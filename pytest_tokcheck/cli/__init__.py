"""The `tokcheck` command."""

from typing import Annotated

import typer

from pytest_tokcheck.registry import all_checks
from pytest_tokcheck.settings import suggestion

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _about() -> None:
    """Check a language model's tokenizer, chat template, streaming and stopping."""


@app.command()
def explain(check: Annotated[str, typer.Argument(help="A check id, such as stop.turn-end.")]) -> None:
    """Say why a check matters, with an example and the fix."""
    if check not in all_checks():
        typer.echo(f'There is no check "{check}".{suggestion(check, all_checks())}', err=True)
        raise typer.Exit(4)
    typer.echo(f"{check}: {all_checks()[check].doc}")


def main() -> None:
    app()
