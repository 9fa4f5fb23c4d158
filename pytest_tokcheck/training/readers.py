"""Stream rows from files, compressed or not, or from the Hub. A broken row does not end the stream."""

import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from lzma import LZMAError
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.config.data import Data
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.training.csv_rows import csv_rows
from pytest_tokcheck.training.json_rows import json_lines, json_values
from pytest_tokcheck.training.row import MAX_ROW_LENGTH, Row, TooLong

_HEAD = 2**16
# A line that is one chat: its first object has a role, before any nested value.
_BARE_CHAT = re.compile(r'\s*\[ ?\{(?:"(?:[^"\\]|\\.)*+"|[^"{}\[\n])*?"(?:role|from)" ?:')
_ARROW = (b"\xff\xff\xff\xff", b"ARRO")  # a stream, as save_to_disk writes it, and a file


# By how a file begins, whatever its name. pyarrow has the codecs that Python lacks.
_FSSPEC_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"\x5d\x00\x00": "lzma"}
_PYARROW_CODECS = {b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd", b"\x04\x22\x4d\x18": "lz4"}


class DataRows:
    def __init__(self, data: Data, only: int | None = None) -> None:
        """`only` is the number of one of its files."""
        self.name, self._only = data.name, only
        self._data = data
        self._done, self._file = 0, None if data.repo else RowFile(data.files[0])

    @property
    def fraction(self) -> float:
        return (self._done + self._file.fraction) / len(self._data.files) if self._file else 0

    def __iter__(self) -> Iterator[Row]:
        files = self._data.files
        if not files:
            yield from _hub_rows(self._data)
            return
        root = os.path.commonpath(files)
        for self._done, path in enumerate(files):
            if self._only not in (None, self._done):
                continue
            self._file, name = RowFile(path), os.path.relpath(path, root)
            if files[1:] and path.is_file() and not path.stat().st_size:
                yield Row(None, None, "the file is empty", name)
            yield from (row._replace(file=name) for row in self._file) if files[1:] else self._file


def _hub_rows(data: Data) -> Iterator[Row]:
    need("datasets", "data")
    import datasets

    try:
        rows = datasets.load_dataset(data.repo, data.config, split=data.split, streaming=True)
        yield from (Row(None, value) for value in (rows.decode(False) if rows.features else rows))
    except Exception as error:
        raise Skip(f"{data.name} is not a file, and cannot be read from the Hub: {first_line(error)[:200]}") from None


class RowFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fraction = 0.0  # of the file that has been read

    def __iter__(self) -> Iterator[Row]:
        last_line = 0
        try:
            size = self.path.stat().st_size or 1
            with self.path.open("rb") as file:
                head = _decompressed(file).read(_HEAD)
            with self.path.open("rb") as file:
                stream = _decompressed(file)
                if head[:4] in (b"PAR1", *_ARROW):
                    yield from self._table(stream, head[:4], stream is file)
                    return
                for number, row in enumerate(self._text(stream, head)):
                    if not number % 256:
                        self.fraction = file.tell() / size
                    last_line = row.line or last_line
                    yield row
        except TooLong:
            limit = f"{MAX_ROW_LENGTH:,} characters"
            yield Row(last_line + 1, None, f"it is beyond the limit of {limit} (the rest of the file is not read)")
        except (OSError, EOFError, zlib.error, LZMAError, UnicodeError) as error:
            yield Row(last_line + 1, None, f"the file is cut short or damaged from here on ({first_line(error)})")

    def _text(self, stream: Any, start: bytes) -> Iterator[Row]:
        if start.startswith(b"PK\x03\x04"):
            yield Row(1, None, "this is a ZIP archive or an Excel workbook: save it as CSV or JSON Lines")
            return
        if start.startswith(b"version https://git-lfs"):
            yield Row(1, None, "the file is a Git LFS pointer: run git lfs pull")
            return
        encoding = json.detect_encoding(start)
        # An invalid byte becomes a lone surrogate, which spoils only its own row.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
        head, suffix = start.decode(encoding, "replace").lstrip(), format_suffix(self.path)
        if suffix in (".csv", ".tsv") or not (suffix or head.startswith(("{", "["))):
            yield from csv_rows(_lines(text))
        elif re.match(r"\[|\{\s*\n", head) and not _BARE_CHAT.match(head):
            yield from json_values(text, in_array=head.startswith("["))
        else:
            yield from json_lines(_lines(text))

    def _table(self, stream: IO[bytes], start: bytes, seekable: bool) -> Iterator[Row]:
        need("pyarrow", "data")
        import pyarrow

        with ExitStack() as stack:
            if not seekable:
                shutil.copyfileobj(stream, stream := stack.enter_context(TemporaryFile()))
            size = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            try:
                for batch in _batches(stream, start):
                    self.fraction = min(1, stream.tell() / size)
                    columns = {
                        field.name: [_decoded(cell, field.type) for cell in column.to_pylist()]
                        if "arrow.json" in str(field.type)
                        else column.to_pylist()
                        for field, column in zip(batch.schema, batch.columns, strict=True)
                    }
                    for cells in zip(*columns.values(), strict=True):
                        yield Row(None, dict(zip(columns, cells, strict=True)))
            except (pyarrow.ArrowException, ValueError, OverflowError) as error:
                kind = "Arrow" if start in _ARROW else "Parquet"
                yield Row(None, None, f"the {kind} file is cut short or damaged ({first_line(error)})")


def format_suffix(path: Path) -> str:
    """Without that of a codec. Empty if the name does not tell."""
    known = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
    return next((suffix.lower() for suffix in reversed(path.suffixes[-2:]) if suffix.lower() in known), "")


def _decompressed(file: io.BufferedReader) -> Any:
    start = file.peek(8)
    for magic, codec in _FSSPEC_CODECS.items():
        if start.startswith(magic):
            from fsspec.compression import compr

            return compr[codec](file, mode="rb")
    if codec := _PYARROW_CODECS.get(start[:4], ""):
        need("pyarrow", "data")
        import pyarrow

        return pyarrow.CompressedInputStream(file, codec)
    return file


def _batches(stream: IO[bytes], start: bytes) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if start == _ARROW[0]:
        yield from pyarrow.ipc.open_stream(stream)
    elif start == _ARROW[1]:
        file = pyarrow.ipc.open_file(stream)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
        has_media = "binary" in str(file.schema_arrow)
        yield from file.iter_batches(16 if has_media else 512)


def _decoded(cell: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed shapes as JSON."""
    if cell is None or "arrow.json" not in str(kind):
        return cell
    if isinstance(cell, list):
        return [_decoded(item, kind.value_type) for item in cell]
    if isinstance(cell, dict):
        return {name: _decoded(item, kind.field(name).type) for name, item in cell.items()}
    return json.loads(cell)


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_ROW_LENGTH + 1):
        if len(line) > MAX_ROW_LENGTH:
            raise TooLong
        yield line
