"""What the commands share: their options, and the terminal."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pytest_tokcheck.config.options import FLAGS, Options, flag_help
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.config.trust import TRUST
from pytest_tokcheck.core.front import Front

if TYPE_CHECKING:
    from rich.text import Text

    from pytest_tokcheck.model.model import Model

_F = TypeVar("_F", bound=Callable[..., Any])
STYLES = {
    r"^(FAIL|ERROR) \S+": "bold red",
    r"^WARN \S+": "bold yellow",
    "^Fix:": "bold green",
    "^More: .*": "dim",
    "^== .* ==$": "bold",
}


def flags(*names: str) -> Callable[[_F], _F]:
    """The plugin's options, with or without their prefix. No names: all but the model."""

    def add(command: _F) -> _F:
        for name, setting in reversed(FLAGS.items()):
            if name in (*names, TRUST) or not (names or name == "model"):
                shape: dict[str, Any] = {"is_flag": True, "default": None}
                if not setting.is_switch:
                    shape = {"multiple": setting.repeatable, "metavar": setting.metavar}
                spellings = (f"--{name}", f"--tokcheck-{name}", name.replace("-", "_"))
                command = click.option(*spellings, help=flag_help(setting), cls=_Flag, **shape)(command)
        return command

    return add


class _Flag(click.Option):
    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        """The help shows the short spelling only."""
        record = super().get_help_record(ctx)
        return record and (record[0].replace(f", {self.opts[1]}", ""), record[1])


def as_flags(models: Iterable[str], given: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("_", "-"): value for name, value in given.items()} | {"model": list(models)}


def options_for(models: Iterable[str], given: dict[str, Any], *, uses: Iterable[str] = ()) -> Options:
    """For a command that runs no more than the model's files. Of the settings that act, it takes those in `uses`."""
    unused = {"code", "trainer", "data", "endpoint", "against", "report"}.difference(uses)
    return load_options(as_flags(models, given), Path.cwd(), spelling="--{}", unused=unused)


def open_model(source: Source, options: Options) -> "Model":
    from pytest_tokcheck.model.model import Model

    model = Model(source, options)
    model.require_intact()
    return model


def hide_torch(options: Options) -> None:
    """transformers starts seconds sooner without it. This cannot be undone, so the plugin never does it."""
    if not (options.trust_remote_code or options.trainer):
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


class Terminal(Front):
    def progress(self, message: str) -> None:
        click.echo(message, err=True)

    def tick(self, message: str) -> None:
        if sys.stderr.isatty():
            click.echo(f"\r\x1b[K{message}", err=True, nl=False)

    def redraw(self, bar: str, *, last: bool) -> bool:
        if not sys.stderr.isatty():
            return super().redraw(bar, last=last)
        click.echo(f"\r{bar}", err=True, nl=last)
        return True


def say(text: "str | Text" = "", style: str = "") -> None:
    """Colour on a terminal, plain text in a pipe. Nothing in the text is taken for markup."""
    from rich.console import Console

    Console(markup=False, highlight=False, emoji=False, soft_wrap=True).print(text, style=style)


def say_marked(text: str, styles: dict[str, str]) -> None:
    """Colour the parts that match each pattern."""
    from rich.text import Text

    styled = Text(text)
    for pattern, style in styles.items():
        styled.highlight_regex(f"(?m){pattern}", style)
    say(styled)
