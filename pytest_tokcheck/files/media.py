"""What the config files say about images, audio and video."""

import re
from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.files.config import Config, Field

_ID_KEY = re.compile(r"(image|img|vision|audio|video|[be]o[ia])(_\w+)?_token_(id|index)")
_SIGNS = {
    "image": re.compile(r"vision_config|visual|(image|img)_token_(id|index)|image_processor(_type)?"),
    "audio": re.compile(r"audio_config|audio_token_(id|index)"),
    "video": re.compile(r"video_token_(id|index)|video_processor(_type)?"),
}


def _entries(section: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in section.items():
        yield (*path, key), value
        if isinstance(value, dict) and key.endswith("_config"):
            yield from _entries(value, (*path, key))


def media_fields(config: Config) -> list[Field]:
    """The ids of placeholders, and of the tokens around them. A negative one is no token."""
    entries = _entries(config.read("config.json"))
    return [
        Field("config.json", path, n)
        for path, n in entries
        if _ID_KEY.fullmatch(path[-1]) and type(n) is int and n >= 0
    ]


def media_taken(config: Config) -> frozenset[str]:
    files = ("config.json", "preprocessor_config.json", "processor_config.json")
    keys = {path[-1] for file in files for path, value in _entries(config.read(file)) if value is not None}
    return frozenset(kind for kind, sign in _SIGNS.items() if any(map(sign.fullmatch, keys)))
