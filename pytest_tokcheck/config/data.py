"""Where the training rows are: files, a Hub data set, or what a TRL config names."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_tokcheck.config.shards import may_hold_rows, missing_shards, shards_in
from pytest_tokcheck.config.sources import locate
from pytest_tokcheck.config.values import Place, existing_file
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import read_user_file

_ROW_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow)(\.\w+)?\Z", re.IGNORECASE)
_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]*))?(?::(?P<split>[\w.-]+))?", re.ASCII)


@dataclass(frozen=True)
class Data:
    name: str
    files: tuple[Path, ...] = ()
    repo: str | None = None
    config: str | None = None
    split: str = "train"
    missing: tuple[str, ...] = ()  # the shards that the folder lacks


@dataclass(frozen=True)
class TrainerConfig:
    path: Path
    fields: Mapping[str, Any]


def data_at(label: str, place: Place) -> Data:
    path = locate(label, place.folder)
    if os.path.isfile(path):  # noqa: PTH113  Path's raises on a long name.
        return Data(path.name, (path,))
    if os.path.isdir(path):  # noqa: PTH112
        files = shards_in(path)
        return _of_shards(path.name, files, missing_shards(path, files, is_whole=True), place)
    if re.search(r"[*?\[]", label):
        found = glob.glob(os.path.expanduser(label), root_dir=place.folder, recursive=True)  # noqa: PTH111, PTH207
        files = list(filter(may_hold_rows, (place.folder / file for file in sorted(found))))
        picks_numbers = re.search(r"[\d\]]", Path(label).name.partition("-of-")[0])
        missing = [] if picks_numbers else missing_shards(place.folder, files, is_whole=False)
        return _of_shards(label, files, missing, place)
    # A mistyped path is not sent to the Hub where its shape gives it away.
    if (hub := _HUB.fullmatch(label)) and not _ROW_FILE.search(label) and not os.path.isdir(path.parent):  # noqa: PTH112
        return Data(label, (), hub["repo"], hub["config"] or None, hub["split"] or "train")
    raise UsageError(f"{place.name}: there is not a file {str(path)[:300]}.")


def _of_shards(name: str, files: list[Path], missing: list[str], place: Place) -> Data:
    if not files:
        raise UsageError(f"{place.name}: {name} has no JSON Lines, JSON, CSV, Parquet or Arrow file.")
    return Data(name, tuple(files), missing=tuple(missing))


def trainer_config(label: str, place: Place) -> TrainerConfig:
    import yaml

    path = existing_file(label, place)
    text = read_user_file(path)
    try:
        fields = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a key.
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        where = f": see line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UsageError(f"{path} cannot be read as YAML{where}.") from None
    if not isinstance(fields, dict) or not fields:
        raise UsageError(f"{path} is no TRL config: it needs lines such as dataset_name: org/name")
    if "base_model" in fields or "finetuning_type" in fields:
        raise UsageError(f"{path} is Axolotl's or LLaMA-Factory's. Save its prepared rows, and give those as the data.")
    return TrainerConfig(path, fields)
