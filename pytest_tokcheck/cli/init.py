"""`tokcheck init`"""

import json
import os
from dataclasses import replace
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from pytest_tokcheck.cli.common import Terminal, flags, options_for, say
from pytest_tokcheck.config.settings import find_settings
from pytest_tokcheck.core.display import count, printable, quote
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import write_atomically

_SETTINGS = """# Settings of pytest-tokcheck. Each --tokcheck-* flag can stand here too.
model = {models}

# Your own inputs, which are checked and recorded in the snapshots.
# texts = ["SELECT *  FROM t;"]
# chats = [[{{ role = "user", content = "Hi" }}]]
# stop-strings = ["\\nObservation:"]

# Findings that may fail or warn, each with its reason. A run prints the lines to paste.
[accept]
# "tokens.pad/in-template" = "We never train this model."
"""


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--source",
    metavar="URL",
    help="Where the workflows install pytest-tokcheck from: anything that pip takes. Default: "
    "the git URL that this copy came from.",
)
@flags("generate", "trust-remote-code")
def init(models: tuple[str, ...], source: str | None, **given: Any) -> int:
    """Write the settings, the first snapshots and GitHub workflows.

    Run it in the root of a repository. The default MODEL is that folder. It overwrites nothing.
    """
    from pytest_tokcheck.engine.runner import Runner
    from pytest_tokcheck.files.model_files import with_all_parts

    start = Path.cwd()
    file, settings = find_settings(start)
    labels = list(models) or ([] if "model" in settings else ["."])
    options = with_all_parts(options_for(labels, given))
    runner = Runner(replace(options, snapshot_update=True, require=()))
    runner.validate()
    source = source or _installed_from()
    if "\n" in source or "${{" in source:
        raise UsageError("--source must be one line, without a workflow expression.")
    for model in options.model:
        runner.model(model).require_intact()
        folder = options.snapshot_folder(model)
        topics = (i.removeprefix("snapshot.") for i in runner.check_ids() if i.startswith("snapshot."))
        missing = [topic for topic in topics if not (folder / f"{topic}.snap").exists()]
        results = [runner.run(model, f"snapshot.{topic}", Terminal()) for topic in missing]
        if failed := next((result for result in results if result.failed), None):
            why = failed.reason or f"{failed.findings[0].summary} {failed.findings[0].cause}"
            raise UsageError(f"{failed.id} of {model.label}: {why}")
        recorded = sum(result.outcome != "skip" for result in results)
        say(
            printable(
                f"{'wrote' if recorded else 'kept '} snapshots/{model.name}/"
                + (f" ({count(recorded, 'file')})" if recorded else "")
            )
        )
    _create(file or start / "tokcheck.toml", _SETTINGS.format(models=quote(labels)))
    if file and "model" not in settings:
        say(printable(f"Add this to the settings in {file.name}: model = {quote(labels)}"), "yellow")
    for workflow in sorted(files(__package__).joinpath("workflows").iterdir(), key=lambda entry: entry.name):
        text = workflow.read_text("utf-8").replace("@SOURCE@", source.replace("'", "''"))
        _create(options.home / ".github" / "workflows" / workflow.name, text)
    if not source:
        say(
            "The package is not on PyPI. In both workflows, put where pip can get it between the quotes of "
            "TOKCHECK_SOURCE. A repository variable of that name works too, but not for a fork's pull request.",
            "yellow",
        )
    say("Next: run pytest to see the findings, and commit these files.")
    return 0


def _create(path: Path, text: str) -> None:
    name = printable(os.path.relpath(path))
    if os.path.lexists(path):
        say(f"kept  {name}")
        return
    try:
        write_atomically(path, text)
    except OSError as error:
        raise UsageError(f"{name} cannot be written: {error.strerror}") from None
    say(f"wrote {name}")


def _installed_from() -> str:
    """A path on this machine is of no use to a runner, and a URL with a password must not be committed."""
    origin = json.loads(distribution("pytest-tokcheck").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if "vcs_info" not in origin or url.scheme != "https" or url.username:
        return ""
    return f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
