"""The ids of our pytest nodes: `tokcheck::<model name>::<check id>`."""

import os
from pathlib import PurePath

ROOT = "tokcheck"


def split_id(nodeid: str) -> tuple[str, str] | None:
    """The model's name and the check id, if the node is one of ours. xdist may have appended "@group"."""
    parts = nodeid.split("::")
    return (parts[1], parts[2].partition("@")[0]) if len(parts) == 3 and parts[0] == ROOT else None


def take_node_ids(arguments: list[str]) -> list[list[str]]:
    """Take ours out of pytest's arguments, which it would look for on disk. Each gives a name, and maybe a check id."""
    named = []
    for argument in list(arguments):
        path, *parts = str(argument).split("::")
        # pytest prints the first part as a path from the current folder.
        if parts and PurePath(path).name == ROOT and not os.path.isfile(path):  # noqa: PTH113
            arguments.remove(argument)
            named.append([parts[0], *(part.partition("@")[0] for part in parts[1:])])
    return named
