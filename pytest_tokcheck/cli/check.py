"""`tokcheck check`"""

from typing import Any

import click

from pytest_tokcheck.cli.common import Terminal, flags, options_for, say, say_marked
from pytest_tokcheck.errors import UsageError

STYLES = {r"^(FAIL|ERROR) \S+": "bold red", r"^WARN \S+": "bold yellow", "^Fix:": "bold green", "^More: .*": "dim"}


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@flags()
@click.option("--snapshot-update", is_flag=True, help="Record snapshots.")
def check(models: tuple[str, ...], **given: Any) -> int:
    """Run all checks, without pytest.

    It reads no pytest settings and no conftest.py, so it is safe in a folder that you do not trust. Without a MODEL, it
    checks those of the settings. Exit status: 0 if nothing failed, 1 if something did, 4 for a usage error.
    """
    from pytest_tokcheck.reports import Report
    from pytest_tokcheck.reports.files import write_report
    from pytest_tokcheck.reports.text import describe, sections
    from pytest_tokcheck.shared_runner import SharedRunner

    options = options_for(models, given)
    if not options.models:
        raise UsageError("name a model, such as: tokcheck check .")
    runner = SharedRunner(options)
    runner.validate()
    runner.share(dict.fromkeys(options.models, runner.check_ids()))
    click.get_current_context().call_on_close(runner.close)
    results = {}
    for source in options.models:
        results[source.label] = runner.run_all(source, Terminal())
        for result in results[source.label]:
            if result.failed:
                say_marked(describe(source.label, result) + "\n", STYLES)
    report = Report.of_run(results, options)
    for title, text in sections(report):
        say(f"== {title.removeprefix('tokcheck: ')} ==", "bold")
        say_marked(text + "\n", STYLES)
    for path in options.report:
        write_report(report, path)
    return int(report.failed)
