"""Shapes and single rows of safetensors files, read without loading the weights or downloading them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from pytest_tokcheck.core.display import runs
from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.files.folder import Folder, inspect_file

_EMBEDDINGS = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|embed|embeddings)\.(\w+\.)*weight$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output_layer)\.(\w+\.)*weight$|^(output|head)\.weight$")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_INDEX = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"


class DamagedWeights(Skip):
    def __init__(self, file: str, problem: str) -> None:
        super().__init__(f"{file} {problem}")
        self.file = file


@dataclass(frozen=True)
class Tensor(ABC):
    file: str
    name: str
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    @abstractmethod
    def rows(self, indexes: Sequence[int]) -> Any:
        """A NumPy array with these rows, in this order."""


@dataclass(frozen=True)
class _Stored(Tensor):
    folder: Folder
    start: int  # in the file

    def rows(self, indexes: Sequence[int]) -> Any:
        import numpy

        if self.dtype not in _NUMPY_TYPES:
            raise Skip(f"{self.name} is quantized ({self.dtype})")
        kind = numpy.dtype(_NUMPY_TYPES[self.dtype])
        size = self.shape[1] * kind.itemsize
        found: dict[int, Any] = {}
        for first, last in runs(indexes):
            values = numpy.frombuffer(
                _read(self.folder, self.file, self.start + first * size, (last - first + 1) * size), kind
            )
            if self.dtype == "BF16":  # the upper half of a 32-bit float
                values = (values.astype("<u4") << 16).view("<f4")
            found.update(enumerate(values.astype("f8").reshape(-1, self.shape[1]), start=first))
        return numpy.array([found[index] for index in indexes])


class Tensors(ABC):
    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def get(self, name: str) -> Tensor | None: ...

    def check_local_files(self) -> list[str]:
        """Raise DamagedWeights for a shard that is missing or cut short. Returns the shards."""
        return []

    @property
    def embeddings(self) -> Tensor | None:
        return self._table(_EMBEDDINGS)

    @property
    def head(self) -> Tensor | None:
        return self._table(_HEAD)

    def _table(self, pattern: re.Pattern[str]) -> Tensor | None:
        names = [
            name
            for name in self.names
            if pattern.search(name) and not re.search("lora_|vis|audio|original_module", name)
        ]
        tensors = (self.get(name) for name in sorted(names, key=len))
        return next((tensor for tensor in tensors if tensor and len(tensor.shape) == 2), None)


class StoredTensors(Tensors):
    """A model's tensors by name, or an adapter's. Only the shards that are asked about are opened."""

    def __init__(self, folder: Folder, *, adapter: bool = False) -> None:
        self._folder = folder
        self._headers: dict[str, dict[str, Tensor]] = {}
        self._has_stale_index = False
        self.format: object = None  # the library that saved them, once a file is opened
        files = folder.matching(ADAPTER_FILE) if adapter else folder.matching("model.safetensors")
        index = {} if files or adapter else folder.json(_INDEX).get("weight_map")
        if index and isinstance(index, dict) and set(index.values()) & folder.names:
            self._files = {name: str(file) for name, file in index.items()}
        elif files := files or ([] if adapter else folder.matching("model-*.safetensors")):
            self._files = {name: file for file in files for name in self._header(file)}
            self._has_stale_index = bool(index)
        else:
            others = folder.matching("*.bin", "*.pt", "*.pth", "*.gguf", "*.safetensors")
            raise Skip(f"the folder has no {'safetensors ' * bool(others)}weights")

    @property
    def names(self) -> list[str]:
        return list(self._files)

    @property
    def one_of_each_file(self) -> list[str]:
        return list({file: name for name, file in self._files.items()}.values())

    def get(self, name: str) -> Tensor | None:
        return self._header(self._files[name]).get(name) if name in self._files else None

    def check_local_files(self) -> list[str]:
        files = sorted(set(self._files.values()))
        if self._has_stale_index:
            raise DamagedWeights(_INDEX, f"is of another save: it names none of the shards, such as {files[0]}")
        for file in files if not self._folder.repo else ():
            self._header(file)
        return files

    def _header(self, file: str) -> dict[str, Tensor]:
        if file not in self._headers:
            self._headers[file], self.format = _read_header(self._folder, file)
        return self._headers[file]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _read_header(folder: Folder, file: str) -> tuple[dict[str, Tensor], object]:
    if file not in folder:
        raise DamagedWeights(file, "is named in the index, and is missing")
    if not folder.repo:
        require_real_file(folder, file)
    # huggingface_hub's parsers do not give the header's length, where the rows start, and 0.x has none for a file.
    length = int.from_bytes(_read(folder, file, 0, 8), "little")
    try:
        header = msgspec.json.decode(_read(folder, file, 8, length) if length <= _MAX_HEADER_BYTES else b"", type=dict)
        about = header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise DamagedWeights(file, "has no safetensors header") from None
    end = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if not folder.repo and (size := (folder.root / file).stat().st_size) < end:
        raise DamagedWeights(file, f"is cut short: {size:,} of {end:,} bytes")
    tensors: dict[str, Tensor] = {
        name: _Stored(file, name, entry.shape, entry.dtype, folder, 8 + length + entry.data_offsets[0])
        for name, entry in entries.items()
    }
    return tensors, about.get("format") if isinstance(about, dict) else None


def require_real_file(folder: Folder, file: str) -> None:
    """A clone without its large files still has a tokenizer to check."""
    try:
        inspect_file(folder.root / file, file)
    except Unusable as stand_in:
        raise Skip(f"{stand_in}: {stand_in.fix}") from None


def _read(folder: Folder, file: str, start: int, length: int) -> bytes:
    if folder.repo and not folder.repo.cached(file):
        return folder.repo.read_range(file, start, length)
    with (folder.root / file).open("rb") as stream:
        stream.seek(start)
        data = stream.read(length)
    if len(data) < length:
        raise DamagedWeights(file, "is cut short")
    return data
