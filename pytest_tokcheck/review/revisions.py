"""The models that the two sides of `tokcheck diff` name, which may be at git revisions."""

import glob
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_tokcheck.checkpoint.folder import SMALL_FILES, VOCABULARIES, Folder
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.settings import find_settings
from pytest_tokcheck.config.sources import Source, locate, parse_source
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.review.pull_request import Version


def _git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout


def _commit(folder: Path, revision: str) -> str | None:
    found = _git(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return found.decode().strip() if found else None


def _extract(path: Path, commit: str, stack: ExitStack) -> Path:
    """A copy of a file, or of a folder's small files, as the commit has it."""
    is_file = path.is_file() or path.suffix in (".jinja", ".gguf")
    folder, scratch = path.parent if is_file else path, stack.enter_context(scratch_folder())
    listed = (_git(folder, "ls-tree", "-r", "-z", "--name-only", commit) or b"").decode().split("\0")
    for file in Folder(folder, listed).matching(*([glob.escape(path.name)] if is_file else SMALL_FILES)):
        # With its filters, git gives the file behind an LFS pointer. Without the object, files.load says so.
        name = f"{commit}:./{file}"
        (scratch / file).parent.mkdir(exist_ok=True)
        (scratch / file).write_bytes(_git(folder, "cat-file", "--filters", name) or _git(folder, "show", name) or b"")
    return scratch / path.name if is_file else scratch


def _resolve(label: str, start: Path, stack: ExitStack) -> Source:
    """Besides what --tokcheck-model takes: FOLDER@REVISION, and a revision alone for the current folder."""
    name, at, revision = label.partition("@")
    path, commit = start, None
    if at and not (start / label).exists() and (path := start / name).exists():
        if (commit := _commit(path if path.is_dir() else path.parent, revision)) is None:
            raise UsageError(f"{label}: {name or '.'} is in no git repository that has the revision {revision}.")
    elif not (start / label).exists():
        path, commit = start, _commit(start, label)
    return Source(label, path.name, _extract(path, commit, stack)) if commit else parse_source(label, start)


def _at_commit(source: Source, revision: str, commit: str, options: Options, stack: ExitStack) -> Version:
    """The settings of that commit may pin a Hub model to another revision, or name a template that has changed."""
    home, copy = options.home, stack.enter_context(scratch_folder())
    (copy / ".git").touch()  # Settings are not looked for above this.
    for name in ("tokcheck.toml", "pyproject.toml"):
        (copy / name).write_bytes(_git(home, "show", f"{commit}:./{name}") or b"")
        if not (copy / name).stat().st_size:
            (copy / name).unlink()
    settings = find_settings(copy)[1]
    template = _extract(home / settings["template"], commit, stack) if settings.get("template") else None
    options = replace(options, template=template)
    if source.path:
        label = revision if source.path == home else f"{source.label}@{revision}"
        return Version(Source(label, source.name, _extract(source.path, commit, stack)), options)
    labels = settings.get("model", [])
    earlier = (parse_source(str(label), home) for label in (labels if isinstance(labels, list) else [labels]))
    return Version(next((each for each in earlier if each.repo == source.repo), source), options)


@contextmanager
def versions(old: str, new: str, options: Options, start: Path) -> Iterator[list[tuple[Version, Version]]]:
    """`options` name the models of the settings. From a revision to the settings' folder, each of them is compared."""
    with ExitStack() as stack:
        commit = None if (start / old).exists() else _commit(start, old)
        is_a_model = any(file for pattern in (*VOCABULARIES, "adapter_config.json") for file in start.glob(pattern))
        is_listed = any(source.path == start for source in options.model)
        if commit and locate(new, start) == options.home == start and options.model and (is_listed or not is_a_model):
            yield [(_at_commit(s, old, commit, options, stack), Version(s, options, True)) for s in options.model]
        else:
            first, second = (_resolve(label, start, stack) for label in (old, new))
            yield [(Version(first, replace(options, template=None)), Version(second, replace(options, template=None)))]
