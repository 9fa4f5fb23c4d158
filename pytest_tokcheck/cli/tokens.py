"""Print ids beside their pieces."""

import shutil
from typing import TYPE_CHECKING

from pytest_tokcheck.cli.common import say
from pytest_tokcheck.core.display import count, piece

if TYPE_CHECKING:
    from pytest_tokcheck.checkpoint.views import View


def show_ids(title: str, view: "View", ids: list[int]) -> None:
    say(f"{title}: {count(len(ids), 'token')}", "bold")
    show_tokens(view, ids)
    say("")


def show_tokens(view: "View", ids: list[int]) -> None:
    from rich.text import Text

    width, line = shutil.get_terminal_size().columns, Text("  ")
    for token_id in ids:
        special = token_id in view.added and view.added[token_id].special
        shown = Text.assemble(
            (f"{token_id} ", "dim"),
            (piece(view.piece(token_id)) + "*" * special, "bold magenta" if special else "cyan"),
        )
        if len(line) > 2 and line.cell_len + shown.cell_len + 3 > width:
            say(line)
            line = Text("  ")
        line += Text(" | " * (len(line) > 2)) + shown
    say(line)
