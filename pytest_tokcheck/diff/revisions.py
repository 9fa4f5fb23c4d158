"""The models that the two sides of `tokcheck diff` name, which may be at git revisions."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.settings import find_settings
from pytest_tokcheck.config.sources import Source, locate, parse_source
from pytest_tokcheck.core.errors import Skip, Unusable, UsageError
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.diff.git import Revision, commit_of, root_of
from pytest_tokcheck.diff.pull_request import Version
from pytest_tokcheck.files.folder import VOCABULARIES
from pytest_tokcheck.files.model_files import Files

Pair = tuple[Version | None, Version | None]  # None: the model is new, or has left the settings


def _open(folder: Path, revision: str, stack: ExitStack) -> Revision | None:
    """Of the repository that holds the folder."""
    near = next(each for each in (folder, *folder.parents) if os.path.isdir(each))  # noqa: PTH112 (Path's raises on a long name)
    commit, root = commit_of(near, revision), root_of(near)
    return Revision(root, commit, stack.enter_context(scratch_folder())) if commit and root else None


def _version_at(revision: Revision, label: str, path: Path, options: Options) -> Version:
    source = Source(label, path.name, revision.export(path))
    if not source.path or not source.path.exists():
        raise UsageError(f"{label}: that revision has no model at {os.path.relpath(path)}.")
    return Version(source, _with_base_at(revision, source, path, options), left_out=revision.ignored)


def _with_base_at(revision: Revision, source: Source, path: Path, options: Options) -> Options:
    """A base that lies in the repository is that of the revision too."""
    if isinstance(options.base, Source):
        places = [options.base.path] if options.base.path else []
        label = options.base.label
    else:
        try:
            label = Files(source, options).base_label
        except (Skip, Unusable):
            return options
        places = [locate(label, folder) for folder in (options.home, path, path.parent)]
    if place := next(filter(revision.has, places), None):
        return replace(options, base=Source(label, place.name, revision.export(place)))
    is_new = any(os.path.isdir(place) for place in places)  # noqa: PTH112
    return replace(options, base="none") if is_new else options


def _resolve(label: str, start: Path, default: Path, options: Options, stack: ExitStack) -> Version:
    """Besides what --tokcheck-model takes: FOLDER@REVISION, and a revision alone for `default`."""
    name, at, wanted = label.partition("@")
    options, path, revision = replace(options, template=None), default, None
    if at and not (start / label).exists() and (path := locate(name or ".", start)).exists():
        # A link, or a file, is in the repository of the folder above it.
        if (revision := _open(path.parent if path.is_symlink() else path, wanted, stack)) is None:
            raise UsageError(f"{label}: {name or '.'} is in no git repository that has the revision {wanted}.")
    elif not (start / label).exists():
        path, revision = default, _open(start, label, stack)
    if revision:
        return _version_at(revision, label, path, options)
    source = parse_source(label, start)
    hint = f"The git repository has no revision {label} either." if source.repo and commit_of(start, "HEAD") else ""
    return Version(source, options, hint=hint)


def _settings_at(revision: Revision, home: Path, stack: ExitStack) -> dict[str, Any]:
    copy = stack.enter_context(scratch_folder())
    (copy / ".git").touch()  # Settings are not looked for above this.
    for name in ("tokcheck.toml", "pyproject.toml"):
        if text := revision.text(home / name):
            (copy / name).write_bytes(text)
    return dict(find_settings(copy)[1])


def _pairs(name: str, revision: Revision, options: Options, stack: ExitStack) -> Iterator[Pair]:
    """That revision's settings may list other models, pin another Hub revision, or name another template or base."""
    home, settings = options.home, _settings_at(revision, options.home, stack)
    template = revision.export(locate(settings["template"], home)) if settings.get("template") else None
    earlier = replace(options, template=template, base="default")
    if base := settings.get("base"):
        earlier = replace(earlier, base="none" if base == "none" else _source_at(str(base), revision, home))
    labels = settings.get("model", [])
    listed = [_source_at(str(label), revision, home) for label in (labels if isinstance(labels, list) else [labels])]

    def then(source: Source) -> Version | None:
        if source.repo:
            return Version(next((each for each in listed if _is_same(each, source)), source), earlier)
        assert source.path
        if not revision.has(source.path):
            return None
        return _version_at(revision, name if source.path == home else f"{source.label}@{name}", source.path, earlier)

    dropped = [each for each in listed if not any(_is_same(each, source) for source in options.model)]
    olds = {source: then(source) for source in options.model}
    new = [source for source, old in olds.items() if old is None]
    if len(new) == len(dropped) == 1:
        olds[new[0]] = then(dropped.pop())  # renamed
    yield from ((old, Version(source, options, True)) for source, old in olds.items())
    yield from ((Version(source, options), None) for source in dropped)


def _source_at(label: str, revision: Revision, home: Path) -> Source:
    """A folder that has gone since would be taken for a Hub id."""
    path = locate(label, home)
    return Source(label, path.name, path) if revision.has(path) else parse_source(label, home)


def _is_same(one: Source, other: Source) -> bool:
    return (one.path, one.repo, one.inside) == (other.path, other.repo, other.inside)


@contextmanager
def versions(old: str, new: str, options: Options, start: Path) -> Iterator[list[Pair]]:
    """`options` name the models of the settings. From a revision to the settings' folder, each of them is compared."""
    with ExitStack() as stack:
        path = locate(new, start)
        is_a_model = any(file for pattern in (*VOCABULARIES, "adapter_config.json") for file in start.glob(pattern))
        is_listed = any(source.path == start for source in options.model)
        of_the_settings = path == options.home == start and options.model and (is_listed or not is_a_model)
        if of_the_settings and not (start / old).exists() and (revision := _open(start, old, stack)):
            yield list(_pairs(old, revision, options, stack))
        else:
            default = path if not is_a_model and path.is_relative_to(start) and os.path.exists(path) else start  # noqa: PTH110
            yield [(_resolve(old, start, default, options, stack), _resolve(new, start, start, options, stack))]
