"""Where the training rows are: files, a Hub data set, or what a TRL config names."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_tokcheck.config.sources import locate
from pytest_tokcheck.config.values import Place, existing_file
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.core.storage import read_user_file

_ROW_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow)(\.gz)?\Z", re.IGNORECASE)
# What `datasets` keeps beside the rows.
_NO_ROWS = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow")
_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]*))?(?::(?P<split>[\w.-]+))?", re.ASCII)


@dataclass(frozen=True)
class Data:
    name: str
    files: tuple[Path, ...] = ()
    repo: str | None = None
    config: str | None = None
    split: str = "train"


@dataclass(frozen=True)
class TrainerConfig:
    path: Path
    fields: Mapping[str, Any]


def data_at(label: str, place: Place) -> Data:
    path = locate(label, place.folder)
    if os.path.isfile(path):  # noqa: PTH113  Path's raises on a long name.
        return Data(path.name, (path,))
    if os.path.isdir(path):  # noqa: PTH112
        return _among(sorted(path.glob("**/*")), path, path.name, place)
    if re.search(r"[*?\[]", label):
        found = sorted(map(Path, glob.glob(os.path.expanduser(label), root_dir=place.folder, recursive=True)))  # noqa: PTH111, PTH207
        return _among([place.folder / file for file in found], None, label, place)
    # A mistyped path is not sent to the Hub where its shape gives it away.
    if (hub := _HUB.fullmatch(label)) and not _ROW_FILE.search(label) and not os.path.isdir(path.parent):  # noqa: PTH112
        return Data(label, (), hub["repo"], hub["config"] or None, hub["split"] or "train")
    raise UsageError(f"{place.name}: there is not a file {str(path)[:300]}.")


def _among(paths: list[Path], folder: Path | None, name: str, place: Place) -> Data:
    visible = (p for p in paths if not folder or not any(part.startswith(".") for part in p.relative_to(folder).parts))
    files = tuple(p for p in visible if _ROW_FILE.search(p.name) and not _NO_ROWS.fullmatch(p.name) and p.is_file())
    if not files:
        raise UsageError(f"{place.name}: {folder or name} has no JSON Lines, JSON, CSV, Parquet or Arrow file.")
    return Data(name, files)


def trainer_config(label: str, place: Place) -> TrainerConfig:
    import yaml

    path = existing_file(label, place)
    try:
        fields = yaml.safe_load(read_user_file(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(fields, dict) or not fields:
        raise UsageError(f"{path} is no TRL config: it needs lines such as dataset_name: org/name")
    if "base_model" in fields or "finetuning_type" in fields:
        raise UsageError(f"{path} is Axolotl's or LLaMA-Factory's. Save its prepared rows, and give those as the data.")
    return TrainerConfig(path, fields)
