"""Shapes of a model's tensors, from safetensors headers, without loading the weights."""

import json
import re
from dataclasses import dataclass

from pytest_tokcheck.errors import Unusable
from pytest_tokcheck.model.folder import Folder, inspect_file

_EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared)\.(\w+\.)*weight$")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Tensor:
    file: str
    name: str
    shape: tuple[int, ...]


def find_embeddings(folder: Folder) -> Tensor | None:
    for file in folder.matching("adapter_model.safetensors", "model*.safetensors"):
        if folder.repo and not folder.repo.cached(file):
            continue
        for name, entry in _header(folder, file).items():
            if _EMBEDDINGS.search(name) and "lora_" not in name and len(entry["shape"]) == 2:
                return Tensor(file, name, tuple(entry["shape"]))
    return None


def _header(folder: Folder, file: str) -> dict[str, dict[str, list[int]]]:
    try:
        inspect_file(folder.root / file, file)
        with (folder.root / file).open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            return dict(json.loads(stream.read(min(length, _MAX_HEADER_BYTES))))
    except (Unusable, ValueError):
        return {}  # A clone without its large files still has a tokenizer to check.
