"""A digest of all that a check can read of a model, apart from the values of its weights."""

import json
import re
from contextlib import suppress
from hashlib import file_digest, sha256
from typing import Any

from pytest_tokcheck.checkpoint.config import GENERATION
from pytest_tokcheck.checkpoint.files import Files
from pytest_tokcheck.checkpoint.folder import SMALL_FILES, Folder
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.weights import has_weights
from pytest_tokcheck.core.errors import Skip, Unusable

# The keys of the configs that a check reads, or that the loader validates. The rest is a trainer's bookkeeping.
MEANINGFUL = re.compile(
    "token|vocab|position|length|embed|size|dim|head|layer|type|rope|rotary|alibi|relative|coder|architectures|auto_map"
    "|version|stop|suppress|visual|image|audio|video|vision|media|config|window|^n_|^d_|_ids?$|_index$"
)
_CONFIGS = ("config.json", GENERATION)


def fingerprint(model: Model) -> str | None:
    """None for a model that is not a folder of intact files, or has a GGUF file, which is too large to read."""
    files = model.files
    try:
        if files.is_bare_template or files.given.ggufs or model.source.objects:
            return None
        facts = [_of_files(files), files.repo and (files.repo.id, files.repo.commit, files.repo.fallback)]
        with suppress(Skip):
            facts += [files.base.source.label, _of_files(files.base)]
        with suppress(Skip):
            facts.append(model.embedding_rows[0])
        return sha256(json.dumps(facts, default=str).encode()).hexdigest()
    except (Unusable, OSError):
        return None


def _of_files(files: Files) -> Any:
    card = [files.card.get(key) for key in ("base_model", "pipeline_tag", "tags")]
    return [*map(_of_folder, dict.fromkeys((files.given, files.folder))), card, has_weights(files.folder)]


def _of_folder(folder: Folder) -> dict[str, Any]:
    contents: dict[str, Any] = {}
    for name in folder.matching(*SMALL_FILES, "*.py"):
        if name in _CONFIGS:
            entries = folder.json(name).items()
            contents[name] = {k: v for k, v in entries if isinstance(v, dict) or MEANINGFUL.search(k)}
        elif name != "README.md" and (folder.root / name).exists():
            with (folder.root / name).open("rb") as file:
                contents[name] = file_digest(file, "sha256").hexdigest()
    return contents
