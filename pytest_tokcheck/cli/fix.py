"""`tokcheck fix`"""

import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_tokcheck.cli.common import Terminal, flags, hide_torch, open_model, options_for, say, say_marked
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.core.display import count, listing, printable
from pytest_tokcheck.core.errors import Skip, UsageError

if TYPE_CHECKING:
    from pytest_tokcheck.repair.plan import Plan

_PATCH_STYLES = {r"^ *-.*": "red", r"^ *\+.*": "green", "^@@.*": "cyan"}


@click.command()
@click.argument("folder")
@click.option("--write", is_flag=True, help="Apply the edits, and keep each original as FILE.orig.")
@click.option(
    "--assistant-mask",
    is_flag=True,
    help="Instead, add {% generation %} blocks to the chat template, as assistant_only_loss needs them.",
)
@flags("base", "trust-remote-code")
def fix(folder: str, write: bool, assistant_mask: bool, **given: Any) -> int:
    """Print the safe fixes as a patch, or apply them.

    Each edit is tried on a copy first. One that changes the ids of a sound prompt is shown, and not applied.
    Exit status: 1 if the folder still has a failure afterwards, else 0.
    """
    from pytest_tokcheck.repair.plan import plan_repairs

    options = replace(options_for([folder], given), template=None)
    path = options.model[0].path
    if path and path.is_file():
        raise UsageError(
            f"{folder} is a file, and only a folder's configs are edited. For advice: tokcheck check {folder}"
        )
    if path is None or not path.is_dir():
        raise UsageError(f"{folder} is not a folder. For a Hub model, first run: hf download {folder} --local-dir DIR")
    if write and re.search(r"/models--[^/]+/snapshots/", path.resolve().as_posix()):
        raise UsageError(f"{folder} is in the Hub cache, which other programs trust. Copy it first, with: cp -rL")
    hide_torch(options)
    if assistant_mask:
        return _add_assistant_mask(options, path, write)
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
    else:
        _show_patch(plan, saved if write else None, f"tokcheck fix {folder}")
    remaining = [finding for (_, finding), _ in plan.left] + ([] if write else [finding for _, finding in plan.mended])
    return int(any(finding.level == "fail" for finding in remaining))


def _add_assistant_mask(options: Options, path: Path, write: bool) -> int:
    from pytest_tokcheck.repair.assistant_mask import plan_assistant_mask

    try:
        plan = plan_assistant_mask(model := open_model(options.model[0], options), path)
    except Skip as reason:
        say(printable(f"No blocks were added: {reason}."), "red")
        return 1
    if not plan.texts:
        say("The template has {% generation %} blocks. To test them: tokcheck check -k template.assistant-mask")
        return 0
    saved = listing(path.name for path in plan.write()) if write else None
    say("With these blocks every generated conversation renders as before, and the mask covers its replies.", "green")
    if model.chat.format.leaves_last_reply_open:
        say("The template writes nothing after the last reply, so that reply trains no stop: append one.", "yellow")
    _show_patch(plan, saved, f"tokcheck fix {options.model[0].label} --assistant-mask")
    return 0


def _show_patch(plan: "Plan", saved: str | None, command: str) -> None:
    """`saved` names the originals, and is None if nothing was written."""
    if sys.stdout.isatty():
        lines = (printable(line.rstrip("\r")[:400]) for line in plan.patch().split("\n"))
        say_marked("\n" + "\n".join(lines), _PATCH_STYLES)
    else:  # byte for byte, so that git apply takes it
        sys.stdout.flush()
        sys.stdout.buffer.write(f"\n{plan.patch()}\n".encode())
    if saved is None:
        say(printable(f"To apply this: {command} --write"))
    else:
        say(f"Wrote {count(len(plan.texts), 'file')}." + (f" The originals: {saved}" if saved else ""))
