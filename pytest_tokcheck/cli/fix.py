"""`tokcheck fix`"""

import re
import sys
import textwrap
from dataclasses import replace
from typing import Any

import click

from pytest_tokcheck.cli.common import Terminal, flags, hide_torch, options_for, say, say_marked
from pytest_tokcheck.cli.diff import DIFF_STYLES
from pytest_tokcheck.core.display import count, listing, printable
from pytest_tokcheck.core.errors import UsageError


@click.command()
@click.argument("folder")
@click.option("--write", is_flag=True, help="Apply the edits, and keep each original as FILE.orig.")
@flags("base", "trust-remote-code")
def fix(folder: str, write: bool, **given: Any) -> int:
    """Print the safe fixes as a patch, or apply them.

    Each edit is tried on a copy first. One that changes the ids of a sound prompt is shown, and not applied.
    Exit status: 1 if the folder still has a failure afterwards, else 0.
    """
    from pytest_tokcheck.review.repair import plan_repairs

    options = replace(options_for([folder], given), template=None)
    path = options.model[0].path
    if path and path.is_file():
        raise UsageError(
            f"{folder} is a file, and only a folder's configs are edited. For advice: tokcheck check {folder}"
        )
    if path is None or not path.is_dir():
        raise UsageError(f"{folder} is no folder. For a Hub model, first run: hf download {folder} --local-dir DIR")
    if write and re.search(r"/models--[^/]+/snapshots/", path.resolve().as_posix()):
        raise UsageError(f"{folder} is in the Hub cache, which other programs trust. Copy it first, with: cp -rL")
    hide_torch(options)
    plan = plan_repairs(options.model[0], options, Terminal())
    saved = listing(path.name for path in plan.write()) if write else ""
    for check_id, finding in plan.mended:
        say(f"{'Fixed' if write else 'Can fix'} {check_id}: {finding.summary}", "green")
    for (check_id, finding), reason in plan.left:
        say(
            f"Left for you ({finding.level}) {check_id}: {finding.summary}",
            "red" if finding.level == "fail" else "yellow",
        )
        if reason:
            say(textwrap.indent(printable(f"Not patched: {reason}"), "    "))
        say(f"    Fix: {' '.join(finding.fix.split())}")
    if not plan.texts:
        say("No finding has a safe edit." if plan.left else "There is nothing to fix.")
    elif sys.stdout.isatty():
        say_marked(
            "\n" + "\n".join(printable(line.rstrip("\r")[:400]) for line in plan.patch().split("\n")), DIFF_STYLES
        )
    else:  # byte for byte, so that git apply takes it
        sys.stdout.flush()
        sys.stdout.buffer.write(f"\n{plan.patch()}\n".encode())
    if plan.texts and write:
        say(f"Wrote {count(len(plan.texts), 'file')}." + (f" The originals: {saved}" if saved else ""))
    elif plan.texts:
        say(printable(f"To apply this: tokcheck fix {folder} --write"))
    remaining = [finding for (_, finding), _ in plan.left] + ([] if write else [finding for _, finding in plan.mended])
    return int(any(finding.level == "fail" for finding in remaining))
