"""The shards of a data set's folder. Any file is one, unless it is of a kind that holds no rows."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_tokcheck.core.errors import UsageError

_NO_ROWS = re.compile(
    r"(dataset_infos?|dataset_dict|state|croissant|metadata)\.json|cache-\w+\.arrow|_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini"
    r"|(licen[cs]e|notice|readme|citation|changelog|notes?|requirements|makefile|\w*sums)[\w-]*(\.txt)?"
    r"|.*\.(md|rst|pdf|html?|py|pyc|ipynb|sh|ya?ml|toml|cff|bib|lock|log|crc|md5|sha\d+|snap|jinja)"
    r"|.*\.(png|jpe?g|gif|svg|webp|bmp|tiff?|wav|flac|mp[34]|ogg|opus|m4a|webm|mkv|avi|mov)",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"(?P<stem>.*-)(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(-\w{16})?(?P<end>\..*)")


def may_hold_rows(path: Path) -> bool:
    return not path.is_dir() and not _NO_ROWS.fullmatch(path.name)


def shards_in(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"{error.filename} cannot be listed: {error.strerror}.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        is_new = (real := Path(parent).resolve()) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        files += [Path(parent, name) for name in names if is_new and not name.startswith(".")]
    return sorted(filter(may_hold_rows, files))


def missing_shards(folder: Path, files: list[Path], *, is_whole: bool) -> list[str]:
    """The gaps in a numbered series; and in a whole folder, what `save_to_disk` has listed."""
    missing = [path for path in _listed(folder) if not path.exists()] if is_whole else []
    series: dict[tuple[Path, str, str, str], set[int]] = {}
    for file in files:
        if shard := _NUMBERED.fullmatch(file.name):
            key = file.parent, shard["stem"], shard["count"], shard["end"]
            series.setdefault(key, set()).add(int(shard["number"]))
    for (parent, stem, count, end), numbers in series.items():
        first = 1 if int(count) in numbers else 0
        gaps = sorted(set(range(first, first + int(count))) - numbers)
        missing += [parent / f"{stem}{number:0{len(count)}}-of-{count}{end}" for number in gaps]
    return list(dict.fromkeys(os.path.relpath(path, folder) for path in missing))


def _listed(folder: Path) -> Iterator[Path]:
    for index in (*folder.rglob("state.json"), *folder.rglob("dataset_dict.json")):
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):  # not that library's file
            listed = json.loads(index.read_bytes())
            yield from (index.parent / entry["filename"] for entry in listed.get("_data_files", ()))
            yield from (index.parent / split for split in listed.get("splits", ()))
