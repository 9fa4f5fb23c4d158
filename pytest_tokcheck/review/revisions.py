"""The models that the two sides of `tokcheck diff` name, which may be at git revisions."""

import glob
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_tokcheck.checkpoint.folder import SMALL_FILES, VOCABULARIES, Folder
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.settings import find_settings
from pytest_tokcheck.config.sources import Source, locate, parse_source
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.review.pull_request import Version

Pair = tuple[Version | None, Version | None]  # None: the model is new, or has left the settings


def _git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout


def _commit(folder: Path, revision: str) -> str | None:
    found = _git(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return found.decode().strip() if found else None


def _nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.isdir(each))  # noqa: PTH112 (Path's raises on a long name)


def _folder_of(path: Path) -> Path:
    return path.parent if path.suffix in (".jinja", ".gguf") or os.path.isfile(path) else path  # noqa: PTH113


def _files_at(path: Path, commit: str) -> dict[str, str]:
    """That file, or that folder's small files, each with git's name for it as seen from the nearest folder."""
    folder, near = _folder_of(path), _nearest_folder(path)
    tree = f"{commit}:./{folder.relative_to(near).as_posix()}/".replace("././", "./")
    listed = (_git(near, "ls-tree", "-r", "-z", "--name-only", "--full-tree", tree) or b"").decode().split("\0")
    files = Folder(folder, listed).matching(*(SMALL_FILES if folder == path else [glob.escape(path.name)]))
    return {file: tree + file for file in files}


def _extract(path: Path, commit: str, stack: ExitStack) -> Path:
    """A copy of a file, or of a folder's small files, as the commit has it."""
    near, scratch = _nearest_folder(path), stack.enter_context(scratch_folder())
    for file, name in _files_at(path, commit).items():
        # With its filters, git gives the file behind an LFS pointer. Without the object, files.load says so.
        (scratch / file).parent.mkdir(exist_ok=True)
        (scratch / file).write_bytes(_git(near, "cat-file", "--filters", name) or _git(near, "show", name) or b"")
    return scratch if _folder_of(path) == path else scratch / path.name


def _resolve(label: str, start: Path, default: Path, options: Options, stack: ExitStack) -> Version:
    """Besides what --tokcheck-model takes: FOLDER@REVISION, and a revision alone for `default`."""
    name, at, revision = label.partition("@")
    path, commit = start, None
    if at and not (start / label).exists() and (path := start / name).exists():
        if (commit := _commit(path if path.is_dir() else path.parent, revision)) is None:
            raise UsageError(f"{label}: {name or '.'} is in no git repository that has the revision {revision}.")
    elif not (start / label).exists():
        path, commit = default, _commit(start, label)
    source = Source(label, path.name, _extract(path, commit, stack)) if commit else parse_source(label, start)
    hint = f"The git repository has no revision {label} either." if source.repo and _commit(start, "HEAD") else ""
    return Version(source, replace(options, template=None), hint=hint)


def _settings_at(commit: str, home: Path, stack: ExitStack) -> dict[str, Any]:
    copy = stack.enter_context(scratch_folder())
    (copy / ".git").touch()  # Settings are not looked for above this.
    for name in ("tokcheck.toml", "pyproject.toml"):
        if text := _git(home, "show", f"{commit}:./{name}"):
            (copy / name).write_bytes(text)
    return dict(find_settings(copy)[1])


def _pairs(revision: str, commit: str, options: Options, stack: ExitStack) -> Iterator[Pair]:
    """The settings of that commit may list other models, pin another Hub revision, or name another template."""
    home, settings = options.home, _settings_at(commit, options.home, stack)
    template = _extract(home / settings["template"], commit, stack) if settings.get("template") else None
    labels = settings.get("model", [])
    listed = [_source_at(str(label), commit, home) for label in (labels if isinstance(labels, list) else [labels])]

    def then(source: Source) -> Version | None:
        if source.repo:
            pinned = next((each for each in listed if _is_same(each, source)), source)
            return Version(pinned, replace(options, template=template))
        assert source.path
        if not _files_at(source.path, commit):
            return None
        label = revision if source.path == home else f"{source.label}@{revision}"
        return Version(
            Source(label, source.name, _extract(source.path, commit, stack)), replace(options, template=template)
        )

    dropped = [each for each in listed if not any(_is_same(each, source) for source in options.model)]
    olds = {source: then(source) for source in options.model}
    new = [source for source, old in olds.items() if old is None]
    if len(new) == len(dropped) == 1:
        olds[new[0]] = then(dropped.pop())  # renamed
    yield from ((old, Version(source, options, True)) for source, old in olds.items())
    yield from ((Version(source, options), None) for source in dropped)


def _source_at(label: str, commit: str, home: Path) -> Source:
    """A folder that has gone since would be taken for a Hub id."""
    path = locate(label, home)
    return Source(label, path.name, path) if _files_at(path, commit) else parse_source(label, home)


def _is_same(one: Source, other: Source) -> bool:
    return (one.path, one.repo, one.inside) == (other.path, other.repo, other.inside)


@contextmanager
def versions(old: str, new: str, options: Options, start: Path) -> Iterator[list[Pair]]:
    """`options` name the models of the settings. From a revision to the settings' folder, each of them is compared."""
    with ExitStack() as stack:
        commit, path = None if (start / old).exists() else _commit(start, old), locate(new, start)
        is_a_model = any(file for pattern in (*VOCABULARIES, "adapter_config.json") for file in start.glob(pattern))
        is_listed = any(source.path == start for source in options.model)
        if commit and path == options.home == start and options.model and (is_listed or not is_a_model):
            yield list(_pairs(old, commit, options, stack))
        else:
            default = path if not is_a_model and path.is_relative_to(start) and os.path.exists(path) else start  # noqa: PTH110
            yield [(_resolve(old, start, default, options, stack), _resolve(new, start, start, options, stack))]
