"""`tokcheck diff`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_tokcheck.cli.common import STYLES, flags, hide_torch, options_for, say, say_marked
from pytest_tokcheck.config.settings import find_settings
from pytest_tokcheck.conversations.requests import read_request_file
from pytest_tokcheck.core.display import printable
from pytest_tokcheck.core.errors import UsageError

if TYPE_CHECKING:
    from pytest_tokcheck.reports.comparison import Example, ModelComparison


@click.command()
@click.argument("old")
@click.argument("new")
@click.option(
    "--chat",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Compare your own requests too: a request body, or a JSON Lines log of them.",
)
@flags("report", "profile", "runtime", "trust-remote-code")
def diff(old: str, new: str, chat: Path | None, **given: Any) -> int:
    """Say what changed in behaviour, which findings are new or fixed, and whether that is safe to merge.

    OLD and NEW are models, or git revisions: FOLDER@REVISION, or a revision alone for the current folder. From a
    revision to ".", each model of the settings is compared. Exit status: 0 for the same behaviour and no new finding,
    1 for a difference, 4 if a side cannot be read.

    \b
      tokcheck diff main . --report summary.md
      tokcheck diff org/model@v1 org/model@v2 --chat requests.jsonl
    """
    from pytest_tokcheck.diff.pull_request import review
    from pytest_tokcheck.diff.revisions import versions
    from pytest_tokcheck.reports.comparison import VERDICTS, Comparison
    from pytest_tokcheck.reports.files import write_report

    start = Path.cwd()
    has_models = "model" in find_settings(start)[1]
    options = options_for([] if has_models else ["."], given, uses=["against"])
    requests = [request for request, _ in read_request_file(chat)] if chat else []
    hide_torch(options)
    with versions(old, new, options if has_models else replace(options, model=()), start) as pairs:
        own_files = frozenset([chat.absolute()] if chat else [])
        comparison = Comparison([review(*pair, requests, own_files) for pair in pairs])
    for path in options.report:
        write_report(comparison, path)
    for model in comparison.worst_first:
        if not model.problem or model.fixed_findings:  # A change may repair a file that could not be read.
            _show(model)
    if problems := [model.problem for model in comparison.models if model.problem]:
        raise UsageError("\n".join(problems))
    say(f"Verdict: {VERDICTS[comparison.verdict]}.", "bold")
    return int(comparison.verdict != "safe")


def _show(model: "ModelComparison") -> None:
    from pytest_tokcheck.core.results import Result
    from pytest_tokcheck.reports.text import describe

    say(" ".join((*model.headline(), *model.remarks)))
    for change in model.changes:
        say(f"\n{printable(change.title)}", "bold")
        for example in (*change.examples, *change.lines):
            _show_example(example)
    for finding in model.new_findings:
        result = Result(finding.key.partition("/")[0], "fail", findings=(finding,))
        say_marked(f"\n{describe(f'{model.new}  (new)', result)}", STYLES)
    for finding in model.fixed_findings:
        say(f"\nFIXED {finding.key}: {finding.summary}", "green")
    say(f"\n{model.carried_over()}".rstrip())


def _show_example(example: "Example") -> None:
    from rich.text import Text

    from pytest_tokcheck.reports.marks import marked

    old, new = printable(example.old), printable(example.new)
    sides = ((" ", printable(example.input), "", ""), ("-", old, new, "red"), ("+", new, old, "green"))
    for sign, text, other, colour in sides:
        whole = Text.assemble(*((part, "reverse" if changed else "") for changed, part in marked(text, other)))
        for line in whole.split("\n") if text else ():
            say(Text(f"  {sign} ") + line, colour)
