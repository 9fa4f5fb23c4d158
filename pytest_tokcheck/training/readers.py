"""Stream the rows of a JSON Lines, JSON, CSV or Parquet file, gzipped or not. A broken row does not end the stream."""

import csv
import gzip
import io
import itertools
import json
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.core.errors import first_line
from pytest_tokcheck.training.forms import KNOWN_COLUMNS, MAIN_COLUMNS, column_name

MAX_ROW_LENGTH = 64 * 2**20  # characters
_CHUNK = 2**16
_SEPARATORS = ",;\t|"
_DECODER = json.JSONDecoder()


class Row(NamedTuple):
    line: int | None
    value: Any
    problem: str | None = None  # why it cannot be read


class RowFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fraction = 0.0  # of the file that has been read

    def __iter__(self) -> Iterator[Row]:
        size, last_line = self.path.stat().st_size or 1, 0
        with self.path.open("rb") as file:
            stream: Any = gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # noqa: SIM115
            try:
                if stream.peek(4)[:4] == b"PAR1":
                    yield from self._parquet(stream, stream is file)
                    return
                for number, row in enumerate(self._text(stream)):
                    if not number % 256:
                        self.fraction = file.tell() / size
                    last_line = row.line or last_line
                    yield row
            except (OSError, EOFError, zlib.error, UnicodeError) as error:
                yield Row(last_line + 1, None, f"the file is cut short or damaged from here on ({first_line(error)})")

    def _text(self, stream: Any) -> Iterator[Row]:
        start = stream.peek(4)[:4]
        if start == b"PK\x03\x04":
            yield Row(1, None, "this is a ZIP archive or an Excel workbook: save it as CSV or JSON Lines")
            return
        # An invalid byte becomes a lone surrogate, which spoils only its own row.
        text = io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape", newline="")
        head = text.read(_CHUNK)
        name = self.path.name.lower().removesuffix(".gz")
        if name.endswith((".csv", ".tsv")) or not (
            name.endswith(("json", "jsonl")) or head.lstrip().startswith(("{", "["))
        ):
            yield from _csv(_lines(head, text))
        elif re.match(r"\s*(\[|\{\s*\n)", head) and not re.match(
            r'\s*\[\{[^\n]{0,9}"(role|from)":[^\n]*\]\s*(\n|\Z)', head
        ):
            yield from _json_values(head, text)
        else:
            yield from _json_lines(_lines(head, text))

    def _parquet(self, stream: IO[bytes], seekable: bool) -> Iterator[Row]:
        need("pyarrow", "data")
        import pyarrow
        import pyarrow.parquet

        with ExitStack() as stack:
            if not seekable:
                shutil.copyfileobj(stream, stream := stack.enter_context(TemporaryFile()))
            try:
                file, done = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20), 0
                columns = [name for name in file.schema_arrow.names if column_name(name) in KNOWN_COLUMNS] or None
                for batch in file.iter_batches(512, columns=columns):
                    done += len(batch)
                    self.fraction = done / file.metadata.num_rows
                    yield from (Row(None, value) for value in batch.to_pylist())
            except pyarrow.ArrowException as error:
                yield Row(None, None, f"the Parquet file is cut short or damaged ({first_line(error)})")


def _lines(head: str, rest: IO[str]) -> Iterator[str]:
    return itertools.chain(io.StringIO(head + rest.readline(), newline=""), rest)


def _json_lines(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line := line.strip(" \t\r\n\ufeff"):  # Files that were joined have a byte-order mark each.
            try:
                yield Row(number, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Row(number, line, _invalid(error))


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg}, column {error.colno})"
    return "it is nested too deeply, or holds too long a number"


def _json_values(buffer: str, rest: IO[str]) -> Iterator[Row]:
    """The items of arrays, or objects that follow each other, of any layout."""
    at, line, counted, is_open = 0, 1, 0, False
    separator = re.compile(r"[\s,\ufeff]*")
    while True:
        at = separator.match(buffer, at).end()  # type: ignore[union-attr]
        line, counted = line + buffer.count("\n", counted, at), at
        if buffer.startswith("]" if is_open else "[", at):  # Files that were joined have an array each.
            is_open, at = not is_open, at + 1
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            # An error far from the buffer's end is no row that merely goes on in the next chunk.
            cut = isinstance(error, json.JSONDecodeError) and (
                len(buffer) - error.pos < 16 or "Unterminated" in error.msg
            )
            more = rest.read(max(_CHUNK, len(buffer) - at)) if cut and len(buffer) - at < MAX_ROW_LENGTH else ""
            if more:
                buffer, at, counted = buffer[at:] + more, 0, 0
                continue
            if at == len(buffer):
                if is_open:
                    yield Row(line, None, "the file is cut short: its array is not closed")
                return
            yield Row(line, buffer[at : at + 200], _invalid(error))
            buffer, at, counted = buffer[at:], 0, 0
            # Go on at the next object that starts as this one does.
            start = re.match(r'\{\s*"[^"]*"', buffer)
            while (
                start
                and (at := buffer.find(start[0], 1)) < 0
                and len(buffer) < MAX_ROW_LENGTH
                and (more := rest.read(_CHUNK))
            ):
                buffer += more
            if at <= 0:
                return
        else:
            yield Row(line, value)
            at = end


def _header_score(line: str, separator: str) -> tuple[int, int]:
    return sum(column_name(cell) in KNOWN_COLUMNS for cell in line.split(separator)), line.count(separator)


def _find_header(head: list[str]) -> tuple[int, str] | None:
    """The first line with a known column, and the separator that shows most of them."""
    start = next((n for n, line in enumerate(head) if any(_header_score(line, s)[0] for s in _SEPARATORS)), None)
    # Only a title may stand above it, and a title has fewer cells.
    widths = [max(len([cell for cell in line.split(s) if cell.strip()]) for s in _SEPARATORS) for line in head]
    if start is None or (start and max(widths[:start]) >= max(widths[start], 2)):
        return None
    return start, max(_SEPARATORS, key=lambda separator: _header_score(head[start], separator))


def _csv(lines: Iterator[str]) -> Iterator[Row]:
    head = list(itertools.islice(lines, 12))
    if not (found := _find_header(head)):
        if any(line.strip() for line in head):
            yield Row(1, head[0].strip(), f"no header names a known column ({', '.join(MAIN_COLUMNS)})")
        return
    start, separator = found
    limit = csv.field_size_limit(MAX_ROW_LENGTH)
    try:
        reader = csv.reader(itertools.chain(head[start:], lines), delimiter=separator, strict=True)
        header = [column_name(cell) for cell in next(reader)]
        if twice := [name for name in header if name in KNOWN_COLUMNS and header.count(name) > 1]:
            yield Row(start + 1, head[start].strip(), f"the header names {twice[0]} twice")
            return
        while True:
            line = start + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield Row(line, None, f"its quotes are not balanced ({error})")
                continue
            if any(cells[len(header) :]) or (any(header[len(cells) :]) and "".join(cells).strip()):
                yield Row(line, separator.join(cells), f"it has {len(cells)} cells, and the header has {len(header)}")
            elif any(cell.strip() for cell in cells):
                yield Row(line, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        yield Row(start + 1, head[start].strip(), f"the header's quotes are not balanced ({error})")
    finally:
        csv.field_size_limit(limit)
