"""`tokcheck report`"""

from pathlib import Path

import click

from pytest_tokcheck.reports.retire import NOT_FINISHED, retire_reports


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="REPORT.json...")
@click.option(
    "-o",
    "--output",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write .json, .md or .html. Repeatable.",
)
@click.option("--annotations", is_flag=True, help="Print GitHub annotations for the files at fault.")
def report(runs: tuple[Path, ...], output: tuple[Path, ...], annotations: bool) -> None:
    """Merge JSON reports, and write them in any format.

    Where runs overlap, the worse outcome stands. Without an option, it prints Markdown.
    """
    from pytest_tokcheck.reports import annotations as github
    from pytest_tokcheck.reports.files import write_report
    from pytest_tokcheck.reports.markdown import to_markdown
    from pytest_tokcheck.reports.stored import merge, read_report

    inputs = {path.resolve() for path in runs}
    retire_reports((path for path in output if path.resolve() not in inputs), NOT_FINISHED)
    merged = merge([read_report(path) for path in runs])
    for path in output:
        write_report(merged, path)
    if annotations:
        for line in github.annotations(merged):
            click.echo(line)
    elif not output:
        click.echo(to_markdown(merged), nl=False)
