"""Tell a folder from a Hub id, and give each model its name."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pytest_tokcheck.errors import UsageError
from pytest_tokcheck.options import Source

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\S+))?", re.ASCII)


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


def name_sources(labels: Iterable[str], relative_to: Path, names: Mapping[str, str]) -> tuple[Source, ...]:
    sources: dict[str, Source] = {}
    for label in dict.fromkeys(labels):
        source = parse_source(label, relative_to)
        source = replace(source, name=names.get(label, source.name))
        # Case-blind, as the file systems of macOS and Windows are.
        other = sources.setdefault(source.name.casefold(), source)
        if other is not source:
            raise UsageError(
                f"{other.label} and {label} would both record under snapshots/{source.name}. "
                f'Name one otherwise in the settings: names = {{ "{label}" = "{source.name}-2" }}'
            )
    return tuple(sources.values())
