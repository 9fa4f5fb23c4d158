"""Tell a folder from a Hub id, and give each model its name."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_tokcheck.core.errors import UsageError

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?P<inside>(?:/\w[\w.+-]*)*)/?(?:@(?P<revision>\S+))?", re.ASCII
)
_FILES = (".jinja", ".gguf")


@dataclass(frozen=True)
class Objects:
    """A model in memory."""

    tokenizer: Any
    weights: Any
    trainer: Any = None


@dataclass(frozen=True)
class Served:
    """All that is known of a model that only a server has."""

    template: str = ""
    tokens: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Source:
    """Where a model is."""

    label: str  # as the user typed it
    name: str  # of its snapshot folder and its test ids
    path: Path | None = None
    repo: str | None = None
    revision: str | None = None
    inside: str = ""  # a subfolder of the Hub repo, or a GGUF file in it
    part: str = ""  # a further GGUF file or tokenizer of the folder, whose first is checked under the folder's name
    served: Served | None = None
    objects: Objects | None = field(default=None, compare=False)  # `path` then holds what saving them writes

    @property
    def names_a_file(self) -> bool:
        return self.inside.lower().endswith(".gguf") or bool(self.path and self.path.is_file())


def locate(label: str, relative_to: Path) -> Path:
    return Path(os.path.normpath(relative_to / os.path.expanduser(label)))  # noqa: PTH111 (Path's raises on "~x")


def parse_source(label: str, relative_to: Path) -> Source:
    path = locate(label, relative_to)
    if (hub := _HUB_ID.fullmatch(label)) and not _is_local(hub, path, relative_to):
        name = (hub["repo"] + hub["inside"]).replace("/", "--").removesuffix(".gguf")
        return Source(label, name, repo=hub["repo"], revision=hub["revision"], inside=hub["inside"][1:])
    if os.path.normpath(label) == ".":
        return Source(label, "model", path)
    return Source(label, path.stem if path.suffix in _FILES else path.name, path)


def _is_local(hub: re.Match[str], path: Path, relative_to: Path) -> bool:
    """A mistyped path is not sent to the Hub where its shape gives it away."""
    if hub["inside"] and os.path.isdir(relative_to / hub["repo"]):  # noqa: PTH112 (Path's raises on a long name)
        return True
    names_a_file = path.suffix == ".jinja" or (path.suffix == ".gguf" and not hub["inside"])
    return names_a_file or hub[0].endswith("/") or os.path.exists(path)  # noqa: PTH110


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
        # Files are mostly saved as chat_template.jinja or model.gguf, so their folders tell them apart.
        is_shared = sum(other.name == source.name for other in distinct) > 1
        if is_shared and name == source.name and source.path and source.path.suffix in _FILES:
            name = f"{source.path.parent.name}--{name}"
        source = replace(source, name=name)
        # Case-blind, as the file systems of macOS and Windows are.
        other = sources.setdefault(source.name.casefold(), source)
        if other is not source:
            raise UsageError(
                f"{other.label} and {label} would both record under snapshots/{source.name}. "
                f'Give one another name in the settings: names = {{ "{label}" = "{source.name}-2" }}'
            )
    return tuple(sources.values())
