"""A model as it is at a git revision."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_tokcheck.checkpoint.folder import SMALL_FILES, Folder
from pytest_tokcheck.config.sources import Source, parse_source
from pytest_tokcheck.core.errors import UsageError


def _git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout


def _commit(folder: Path, revision: str) -> str | None:
    found = _git(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return found.decode().strip() if found else None


@contextmanager
def resolve(label: str, start: Path) -> Iterator[Source]:
    """Besides what --tokcheck-model takes: FOLDER@REVISION, and a revision alone for the current folder."""
    name, at, revision = label.partition("@")
    if (start / label).exists():
        yield parse_source(label, start)
        return
    if at and (start / name).exists():
        path, commit = (
            start / name,
            _commit(start / name if (start / name).is_dir() else (start / name).parent, revision),
        )
        if commit is None:
            raise UsageError(f"{label}: {name or '.'} is in no git repository that has the revision {revision}.")
    else:
        path, commit = start, _commit(start, label)
    if commit is None:
        yield parse_source(label, start)
        return
    folder = path if path.is_dir() else path.parent
    listed = (_git(folder, "ls-tree", "-r", "-z", "--name-only", commit) or b"").decode().split("\0")
    with TemporaryDirectory(prefix="tokcheck-") as scratch:
        for file in Folder(folder, listed).matching(*(SMALL_FILES if path.is_dir() else [path.name])):
            # With its filters, git gives the file behind an LFS pointer. Without the object, files.load says so.
            content = _git(folder, "cat-file", "--filters", f"{commit}:./{file}") or _git(
                folder, "show", f"{commit}:./{file}"
            )
            (Path(scratch) / file).parent.mkdir(exist_ok=True)
            (Path(scratch) / file).write_bytes(content or b"")
        yield Source(label, path.name, Path(scratch) if path.is_dir() else Path(scratch) / path.name)
