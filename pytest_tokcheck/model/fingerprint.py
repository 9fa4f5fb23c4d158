"""A digest of each file that a check or a loader can read of a model, apart from the values of its weights."""

import json
import re
from contextlib import suppress
from hashlib import file_digest, sha256
from typing import Any

from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.files.folder import GGUFS, MAX_FILE_BYTES, Folder
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.files.read_files import WEIGHTS, is_of_a_trainer
from pytest_tokcheck.model.model import Model


def fingerprint(model: Model) -> str | None:
    """None for a model that is not a folder of intact files, or has a GGUF file, which is too large to read."""
    files = model.files
    try:
        if files.is_bare_template or files.given.matching(*GGUFS) or files.gguf or model.source.objects:
            return None
        facts: list[Any] = [_of_files(files)]
        with suppress(Skip):
            facts += [files.base.source, _of_files(files.base)]
        with suppress(Skip):
            facts.append(model.embedding_rows)
        return sha256(json.dumps(facts, default=str).encode()).hexdigest()
    except (Unusable, OSError):
        return None


def _of_files(files: Files) -> Any:
    origin = files.repo and (files.repo.id, files.repo.commit, files.repo.fallback)
    # Without a model_type, transformers guesses one from the folder's name.
    name = "" if "config.json" not in files.folder or "model_type" in files.folder.json("config.json") else files.source
    return [*map(_of_folder, dict.fromkeys((files.given, files.folder))), origin, name, files.source.part]


def _of_folder(folder: Folder) -> dict[str, str | None]:
    """Each file's name, and the content of those that are read."""
    contents: dict[str, str | None] = dict.fromkeys(sorted(folder.names))
    for name in folder.names:
        if name == "config.json":
            contents[name] = _without_its_origin(folder)
        elif _may_be_read(folder, name):
            with (folder.root / name).open("rb") as file:
                contents[name] = file_digest(file, "sha256").hexdigest()
    return contents


def _may_be_read(folder: Folder, name: str) -> bool:
    """By a check that does not declare that it reads weights. No check reads a file beyond the limit."""
    if WEIGHTS.search(name) or is_of_a_trainer(name) or (folder.repo and not folder.repo.cached(name)):
        return False
    return (folder.root / name).stat().st_size <= MAX_FILE_BYTES


def _without_its_origin(folder: Folder) -> str:
    """transformers overwrites _name_or_path as it loads the file."""
    origin = folder.json("config.json").get("_name_or_path")
    stamp = rf'"_name_or_path"\s*:\s*{re.escape(json.dumps(origin))}' if isinstance(origin, str) else "(?!)"
    return re.sub(stamp, "", folder.text("config.json"), count=1)
