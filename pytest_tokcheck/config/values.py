"""Turn what the user wrote for a setting into what the checks use. A ValueError means that it is not as wanted."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_tokcheck.config.sources import Source, locate, parse_source
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import CLIENTS
from pytest_tokcheck.conversations.requests import BadRequest, read_request, read_request_file, well_formed
from pytest_tokcheck.core.errors import UsageError

ANY_KIND = "any"  # The server is asked.
ENDPOINT_KINDS = (
    "openai",
    "anthropic",
    "responses",
    "llamacpp",
    "ollama",
    "tgi",
    "djl",
    "triton",
    "sagemaker-tgi",
    "sagemaker-djl",
    "sagemaker-openai",
)


@dataclass(frozen=True)
class Place:
    """Where a value was written."""

    folder: Path  # from which its paths start
    name: str  # for an error


def as_tuple(value: list[Any], _: Place) -> tuple[Any, ...]:
    return tuple(value)


def source(label: str, place: Place) -> Source:
    return parse_source(label, place.folder)


def base(label: str, place: Place) -> Source | str:
    return label if label == "none" else source(label, place)


def existing_file(value: str, place: Place) -> Path:
    if not os.path.isfile(path := locate(value, place.folder)):  # noqa: PTH113  Path.is_file raises on a long name.
        raise UsageError(f"{place.name}: there is not a file {str(path)[:300]}.")
    return path


def report_file(value: str, place: Place) -> Path:
    path = locate(value, place.folder)
    if path.suffix.lower() not in (".json", ".md", ".html") or path.is_dir():
        raise ValueError
    return path


@dataclass(frozen=True)
class Python:
    path: Path


def other_form(value: str, place: Place) -> Path | Python | str:
    if value.startswith("python:"):
        return _python(value.removeprefix("python:"), place)
    preset = value.removeprefix("keras:")
    path = locate(preset, place.folder)
    if preset != value:
        return str(path) if path.is_dir() else preset
    if not path.exists():
        raise UsageError(f"{place.name}: there is not a file or folder {path}.")
    return path


def _python(label: str, place: Place) -> Python:
    """An interpreter, its environment's folder, or its name on PATH."""
    path = locate(label, place.folder)
    candidates = (path, path / "bin" / "python", path / "Scripts" / "python.exe", label if "/" not in label else "")
    if found := next(filter(None, (shutil.which(each) for each in candidates if each)), None):
        return Python(Path(found))
    raise UsageError(f"{place.name}: there is no Python at {path}. Give an interpreter, such as .venv/bin/python.")


def endpoint(value: str, place: Place) -> tuple[str, str]:
    """The value is not repeated in an error, since a URL can hold a key."""
    is_a_url = value.startswith(("http://", "https://"))
    kind, _, target = (ANY_KIND, "", value) if is_a_url else value.partition("=")
    if not is_a_url and (kind not in ENDPOINT_KINDS or not target):
        raise UsageError(
            f"{place.name} must be a URL, or KIND=TARGET, with one of these kinds: {', '.join(ENDPOINT_KINDS)}."
        )
    if kind.startswith("sagemaker-"):
        if not re.fullmatch(r"[A-Za-z0-9-]+(/[A-Za-z0-9-]+)?", target):
            raise UsageError(f"{place.name}: after {kind}= comes an endpoint's name, not a URL.")
    elif not re.fullmatch(r"https?://([^\s/]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?([/?][!-~]*)?", target):
        raise UsageError(
            f"{place.name}: {'it must be' if is_a_url else f'after {kind}= comes'} a URL, such as http://localhost:8000."
        )
    return kind, target


def without_keys(url: str) -> str:
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)


def client(value: str, place: Place) -> Path | str:
    if value in CLIENTS:
        return value
    if not (path := locate(value, place.folder)).is_file():
        raise UsageError(f"{place.name}: {value} is no file, and none of these clients: {', '.join(CLIENTS)}.")
    read_request_file(path)
    return path


def chats(value: list[Any], _: Place) -> tuple[Chat, ...]:
    bodies = (chat if isinstance(chat, dict) else {"messages": chat} for chat in _as_json(value))
    # TOML has no null, so there a message without content leaves it out.
    chats = []
    for number, body in enumerate(bodies, start=1):
        try:
            chats.append(well_formed(read_request(body, content_is_optional=True)))
        except BadRequest as error:
            raise BadRequest(f"In chat {number}: {error}") from None
    return tuple(chats)


def template_arguments(table: dict[str, Any], _: Place) -> Any:
    if "messages" in table:
        raise ValueError
    return _as_json(table)


def reasons(table: dict[str, Any], _: Place) -> dict[str, str]:
    flat = dict(_flatten(table))
    if not all(isinstance(reason, str) and reason.strip() for reason in flat.values()):
        raise ValueError
    return flat


def _as_json(value: Any) -> Any:
    """A copy of plain data. TOML has dates too."""
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise ValueError from None


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted check id as nested tables."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
