"""Print ids beside their pieces."""

import re
import shutil
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from pytest_tokcheck.cli.common import say
from pytest_tokcheck.core.display import common_length, count, piece, quote
from pytest_tokcheck.core.errors import UsageError

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model
    from pytest_tokcheck.tokenizing.views import View


def show_ids(title: str, view: "View", ids: list[int]) -> None:
    say(f"{title}: {count(len(ids), 'token')}", "bold")
    show_tokens(view, ids)
    say("")


def show_differences(title: str, view: "View", ids: list[int], shown: list[int]) -> None:
    """Only what differs from the ids that were shown before."""
    say(f"{title}: {count(len(ids), 'token')}" + (", the same except" if ids != shown else ""), "bold")
    start = common_length(shown, ids)
    for kind, a, b, c, d in SequenceMatcher(None, shown[start:], ids[start:], autojunk=len(ids) > 5000).get_opcodes():
        if kind != "equal":
            how = f"in place of {view.show_near(shown[start + a : start + b])}" if a < b else "where it adds"
            say(f"  at token {start + a + 1}, {how}:", "dim")
            show_tokens(view, ids[start + c : start + d]) if c < d else say("  nothing")
    say("")


def show_decoded(model: "Model", listed: str) -> None:
    """`listed` is as Python, JSON or torch print ids."""
    words = re.sub(r"^\s*(tensor|array)|\b(device|dtype)=[^,)]+|[][(),]", " ", listed).split()
    if wrong := next((word for word in words if not re.fullmatch("-?[0-9]{1,18}", word)), None):
        raise UsageError(f"--ids takes whole numbers, such as 1,2,3, and not {quote(wrong[:40])}.")
    if not words:
        raise UsageError("--ids takes whole numbers, such as 1,2,3, and none was given.")
    ids, view = list(map(int, words)), model.tokenizer.view
    show_ids(view.name, view, ids)
    if not model.tokenizer.is_table:
        known = [n for n in ids if view.token(n) is not None]
        texts = view.decode(known), view.decode(known, hide_special=True)
        say(f"Text: {quote(texts[0])}")
        if texts[1] != texts[0]:
            say(f"With skip_special_tokens: {quote(texts[1])}")


def show_tokens(view: "View", ids: list[int]) -> None:
    from rich.text import Text

    width, line = shutil.get_terminal_size().columns, Text("  ")
    for token_id in ids:
        special = token_id in view.added and view.added[token_id].special
        text = piece(view.piece(token_id)) if view.token(token_id) is not None else "(no token)"
        shown = Text.assemble(
            (f"{token_id} ", "dim"),
            (text + "*" * special, "bold magenta" if special else "cyan"),
        )
        if len(line) > 2 and line.cell_len + shown.cell_len + 3 > width:
            say(line)
            line = Text("  ")
        line += Text(" | " * (len(line) > 2)) + shown
    say(line)
