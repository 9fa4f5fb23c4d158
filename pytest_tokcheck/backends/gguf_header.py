"""The header of a GGUF file: its metadata, and the names and shapes of its tensors.

The `gguf` library takes seconds for a vocabulary, follows any count that a damaged file states, and reads no URL.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pytest_tokcheck.core.errors import Unusable

ReadRange = Callable[[int, int], bytes]  # from a start, so many bytes
MAX_HEADER_BYTES = 512 * 2**20
TOKENS = "tokenizer.ggml.tokens"
EMBEDDINGS = "token_embd.weight"
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FIRST_READ = 2**18


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in ggml's order: the length of a row comes first
    type: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    data_start: int

    @property
    def is_of_a_model(self) -> bool:
        """Not a projector, an importance matrix, an adapter or a later shard, whatever the file is named."""
        if TOKENS in self.metadata:
            return True
        return EMBEDDINGS in self.tensors and not self.metadata.get("split.no")


class _Damaged(Exception):
    pass


def read_header(path: Path) -> Header:
    """Raises Unusable."""

    def read(start: int, length: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    try:
        return parse_header(read, path.stat().st_size, path.name)
    except OSError as error:
        raise Unusable(path.name, f"cannot be read: {error.strerror}", "restore it") from None


def parse_header(read: ReadRange, size: int, name: str) -> Header:
    """Raises Unusable."""
    try:
        header = _Parser(read, size).header()
        if (needed := _size_needed(header)) > size:
            raise _Damaged(f"is cut short: {size:,} of {needed:,} bytes")
    except _Damaged as damage:
        raise Unusable(name, str(damage), "download it again, or export it again") from None
    return header


def _size_needed(header: Header) -> int:
    if not header.tensors:
        return 0
    from gguf import GGML_QUANT_SIZES

    last = max(header.tensors.values(), key=lambda tensor: tensor.offset)
    values_in_block, block_bytes = GGML_QUANT_SIZES.get(last.type, (1, 0))  # A newer type has no known size.
    return int(header.data_start + last.offset + math.prod(last.shape) // values_in_block * block_bytes)


class _Parser:
    def __init__(self, read: ReadRange, size: int) -> None:
        self._read = read
        self._size = size
        self._data = b""
        self._at = 0
        self._order = "<"

    def header(self) -> Header:
        if self._take(4) != b"GGUF":
            raise _Damaged("is no GGUF file")
        version = self._take(4)
        self._order = ">" if version[0] == 0 else "<"
        if (number := struct.unpack(f"{self._order}I", version)[0]) not in (2, 3):
            raise _Damaged(f"has version {number} of GGUF, and only 2 and 3 can be read")
        tensor_count, key_count = self._numbers("Q", 2)
        self._need(13 * key_count + 24 * tensor_count)  # the least that each takes
        metadata = {self._strings(1)[0]: self._value() for _ in range(key_count)}
        tensors = {self._strings(1)[0]: self._tensor() for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise _Damaged("is damaged: general.alignment is no positive number")
        return Header(metadata, tensors, self._at + -self._at % alignment)

    def _tensor(self) -> TensorInfo:
        (dimensions,) = self._numbers("I", 1)
        if dimensions > 8:
            raise _Damaged(f"is damaged: a tensor has {dimensions:,} dimensions")
        shape = tuple(self._numbers("Q", dimensions))
        return TensorInfo(shape, *self._numbers("I", 1), *self._numbers("Q", 1))

    def _value(self) -> Any:
        (kind,) = self._numbers("I", 1)
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        (kind,) = self._numbers("I", 1)
        (count,) = self._numbers("Q", 1)
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise _Damaged(f"is damaged: a value has the unknown type {kind}")
        return self._numbers(_NUMBERS[kind], count)

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(self._order + code))
        return list(struct.unpack(f"{self._order}{count}{code}", data))

    def _strings(self, count: int) -> list[str]:
        self._need(8 * count)
        length_at, strings = struct.Struct(f"{self._order}Q").unpack_from, []
        for _ in range(count):
            self._need(8)
            (length,) = length_at(self._data, self._at)
            self._at += 8
            strings.append(self._take(length).decode(errors="replace"))
        return strings

    def _take(self, length: int) -> bytes:
        self._need(length)
        self._at += length
        return self._data[self._at - length : self._at]

    def _need(self, length: int) -> None:
        """No count is believed that the file is too small for."""
        end, have = self._at + length, len(self._data)
        if end <= have:
            return
        if end > self._size:
            raise _Damaged(f"is cut short: its header needs more than its {self._size:,} bytes")
        if end > MAX_HEADER_BYTES:
            raise _Damaged(f"has a header beyond the limit of {MAX_HEADER_BYTES >> 20} MiB")
        self._data += self._read(have, min(self._size, max(end, 2 * have, _FIRST_READ)) - have)
        if end > len(self._data):
            raise _Damaged("is cut short")
