"""`tokcheck explain`"""

import click

from pytest_tokcheck.cli.common import say_marked
from pytest_tokcheck.core.display import suggestion
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.engine.registry import all_checks


@click.command()
@click.argument("check", required=False)
def explain(check: str | None) -> None:
    """Say why a check matters, with an example and the fix.

    CHECK is an id such as stop.turn-end. With a suite's name, or with nothing, it lists the checks.
    """
    checks = all_checks()
    if check in checks:
        say_marked(f"{check}: {checks[check].doc}", {r"\A\S+": "bold", "^(Example|Fix):": "bold"})
        return
    listed = [entry for entry in checks.values() if check in (None, entry.suite)]
    if not listed:
        raise UsageError(f'there is no check "{check}".{suggestion(check or "", checks)}')
    width = max(len(entry.id) for entry in listed)
    say_marked("\n".join(f"{entry.id:{width}}  {entry.doc.splitlines()[0]}" for entry in listed), {r"^\S+": "bold"})
