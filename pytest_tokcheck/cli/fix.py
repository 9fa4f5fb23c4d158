"""`tokcheck fix`"""

import re
import shlex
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
    from pytest_tokcheck.repair.for_clients import Repair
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
@click.option(
    "--for-clients",
    is_flag=True,
    help="Instead, make the chat template take what agent clients send. FOLDER may be a .jinja or a GGUF file too.",
)
@flags("base", "client", "runtime", "trust-remote-code")
def fix(folder: str, write: bool, assistant_mask: bool, for_clients: bool, **given: Any) -> int:
    """Print the safe fixes as a patch, or apply them.

    Each edit is tried on a copy first. One that changes the ids of a sound prompt is shown, and not applied.
    Exit status: 1 if the folder still has a failure afterwards, or a client's request still does not work, else 0.
    """
    from pytest_tokcheck.repair.plan import plan_repairs

    options = replace(options_for([folder], given), template=None)
    if assistant_mask and for_clients:
        raise UsageError("--assistant-mask and --for-clients are two repairs. Run one after the other.")
    if given["client"] and not for_clients:
        raise UsageError("--client says whom a repair is for, so it needs --for-clients.")
    path = _editable(folder, options.model[0].path, write=write, takes_files=for_clients)
    hide_torch(options)
    if assistant_mask:
        return _add_assistant_mask(options, path, write)
    if for_clients:
        return _repair_for_clients(options, path, write)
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


def _editable(folder: str, path: Path | None, *, write: bool, takes_files: bool) -> Path:
    if path and path.is_file() and not takes_files:
        raise UsageError(
            f"{folder} is a file, and only a folder's configs are edited. For advice: tokcheck check {folder}"
        )
    if path is None or not path.exists():
        wanted = "file or folder" if takes_files else "folder"
        raise UsageError(
            f"{folder} is not a {wanted}. For a Hub model, first run: hf download {folder} --local-dir DIR"
        )
    if write and re.search(r"/models--[^/]+/snapshots/", (path if path.is_dir() else path.parent).resolve().as_posix()):
        raise UsageError(f"{folder} is in the Hub cache, which other programs trust. Copy it first, with: cp -rL")
    return path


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


def _repair_for_clients(options: Options, path: Path, write: bool) -> int:
    from pytest_tokcheck.repair.client_plan import ClientPlan

    try:
        found = ClientPlan(open_model(options.model[0], options), path)
        repairs = dict(found.repairs(Terminal()))
    except Skip as reason:
        say(printable(f"Nothing was repaired: {reason}."), "red")
        return 1
    plan = found.plan
    saved = listing(each.name for each in plan.write()) if write else None
    for files, repair in repairs.items():
        _describe(printable(files), repair)
    if plan.texts:
        named = [f" --{name} {each}" for name in ("client", "runtime") for each in getattr(options, name)]
        _show_patch(plan, saved, f"tokcheck fix {options.model[0].label} --for-clients{''.join(named)}")
    if found.beside_gguf and any(repair.steps for repair in repairs.values()):
        flag = shlex.quote(str(plan.folder / found.beside_gguf))
        say(printable(f"The GGUF is not edited. Start llama-server with: --jinja --chat-template-file {flag}"))
    return int(any(repair.left or (repair.steps and plan.texts and not write) for repair in repairs.values()))


def _describe(files: str, repair: "Repair") -> None:
    if repair.steps:
        say(f"With a prelude, the template in {files} also takes:", "green")
        say(printable("\n".join(f"  - {what}" for what in repair.mended)))
        say(
            f"Of {repair.conversations:,} generated conversations, each that worked has the same prompt, "
            f"and no finding is new. Engines tried: {', '.join(repair.engines)}."
        )
        if "llama.cpp" not in repair.engines:
            say("llama.cpp's Jinja was not tried. To try it, put llama-server on PATH.", "yellow")
    elif not repair.left:
        say(f"The template in {files} takes what the clients send. There is nothing to repair.", "green")
    if not repair.has_calls:
        say("It has no format for tool calls, and a repair invents none, so only chats were tried.", "yellow")
    for what, reason in repair.left.items():
        say(printable(f"Not mended in {files}: {what}."), "red")
        say(printable(f"    {reason}"))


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
