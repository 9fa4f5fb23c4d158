"""`tokcheck diff`"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from pytest_tokcheck.cli.common import flags, hide_torch, open_model, options_for, say, say_marked
from pytest_tokcheck.core.display import printable
from pytest_tokcheck.core.errors import Unusable, UsageError

DIFF_STYLES = {r"^ *-.*": "red", r"^ *\+.*": "green", "^@@.*": "cyan"}


@click.command()
@click.argument("old")
@click.argument("new")
@flags("trust-remote-code")
def diff(old: str, new: str, **given: Any) -> int:
    """Say what changed in behaviour, the most harmful first.

    OLD and NEW are models, or git revisions: FOLDER@REVISION, or a revision alone for the current folder.
    Exit status: 0 for the same behaviour, 1 for different, 4 for trouble.

    \b
      tokcheck diff main .
      tokcheck diff org/model@v1 org/model@v2
    """
    from pytest_tokcheck.review.changes import compare
    from pytest_tokcheck.review.revisions import resolve

    options = options_for(["."], given)
    hide_torch(options)
    with resolve(old, Path.cwd()) as first, resolve(new, Path.cwd()) as second:
        models = []
        for source in (first, second):
            try:
                models.append(open_model(source, replace(options, template=None)))
            except Unusable as error:
                if error.file == "The folder":
                    raise UsageError(
                        f"{source.label}: {error}. For a model in a subfolder, write FOLDER@REVISION FOLDER."
                    ) from None
                raise UsageError(
                    f"{source.label}: {error.as_usage_error()}".replace(f"{source.label}: {source.label}", source.label)
                ) from None
        changes = compare(*models)
    if not changes:
        say(printable(f"{old} and {new} behave alike."))
        return 0
    say_marked(printable(f"--- {old}\n+++ {new}"), DIFF_STYLES)
    for change in changes:
        say(f"\n{printable(change.title)}", "bold")
        for example in change.examples:
            rows = [(" ", example.input), ("-", example.old), ("+", example.new)]
            say_marked(
                printable("\n".join(f"  {sign} {line}" for sign, text in rows if text for line in text.split("\n"))),
                DIFF_STYLES,
            )
    return 1
