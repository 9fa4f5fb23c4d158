"""Tell a folder from a Hub id, and give each model its name."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_tokcheck.core.errors import UsageError

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\S+))?", re.ASCII)


@dataclass(frozen=True)
class Objects:
    """A model in memory."""

    tokenizer: Any
    weights: Any


@dataclass(frozen=True)
class Source:
    """Where a model is."""

    label: str  # as the user typed it
    name: str  # of its snapshot folder and its test ids
    path: Path | None = None
    repo: str | None = None
    revision: str | None = None
    objects: Objects | None = field(default=None, compare=False)  # `path` then holds what saving them writes


def locate(label: str, relative_to: Path) -> Path:
    return Path(os.path.normpath(relative_to / os.path.expanduser(label)))  # noqa: PTH111 (Path's raises on "~x")


def parse_source(label: str, relative_to: Path) -> Source:
    path = locate(label, relative_to)
    hub = _HUB_ID.fullmatch(label)
    if hub and not os.path.exists(path) and path.suffix != ".jinja":  # noqa: PTH110 (Path's raises on a long name)
        return Source(label, hub["repo"].replace("/", "--"), repo=hub["repo"], revision=hub["revision"])
    if os.path.normpath(label) == ".":
        return Source(label, "model", path)
    return Source(label, path.stem if path.suffix == ".jinja" else path.name, path)


def name_of(source: Source, names: Mapping[str, str], home: Path) -> str:
    """The keys of `names` are Hub ids, or paths from `home` in any spelling."""
    if source.label in names:
        return names[source.label]
    here = source.path and os.path.realpath(source.path)
    return next((name for key, name in names.items() if os.path.realpath(locate(key, home)) == here), source.name)


def name_sources(given: Iterable[Source], names: Mapping[str, str], home: Path) -> tuple[Source, ...]:
    sources: dict[str, Source] = {}
    distinct = list(dict.fromkeys(given))
    for source in distinct:
        name, label = name_of(source, names, home), source.label
        # Templates are mostly saved as chat_template.jinja, so their folders tell them apart.
        is_shared = sum(other.name == source.name for other in distinct) > 1
        if is_shared and name == source.name and source.path and source.path.suffix == ".jinja":
            name = f"{source.path.parent.name}--{name}"
        source = replace(source, name=name)
        # Case-blind, as the file systems of macOS and Windows are.
        other = sources.setdefault(source.name.casefold(), source)
        if other is not source:
            raise UsageError(
                f"{other.label} and {label} would both record under snapshots/{source.name}. "
                f'Name one otherwise in the settings: names = {{ "{label}" = "{source.name}-2" }}'
            )
    return tuple(sources.values())
