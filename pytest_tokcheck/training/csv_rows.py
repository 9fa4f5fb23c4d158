"""The rows of a CSV file."""

import csv
import itertools
from collections.abc import Iterator

from pytest_tokcheck.training.columns import KNOWN_COLUMNS, MAIN_COLUMNS, column_name
from pytest_tokcheck.training.row import MAX_ROW_LENGTH, Row

_SEPARATORS = ",;\t|"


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


def csv_rows(lines: Iterator[str]) -> Iterator[Row]:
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
            if problem := _misfit(cells, header, separator):
                yield Row(line, separator.join(cells), problem)
            elif any(cell.strip() for cell in cells):
                yield Row(line, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        yield Row(start + 1, head[start].strip(), f"the header's quotes are not balanced ({error})")
    finally:
        csv.field_size_limit(limit)


def _misfit(cells: list[str], header: list[str], separator: str) -> str | None:
    if any(cells[len(header) :]) or (any(header[len(cells) :]) and "".join(cells).strip()):
        return f"it has {len(cells)} cells, and the header has {len(header)}"
    # Many writers of TSV quote nothing. Commas are too common in text to tell by.
    for at, cell in enumerate(cells if separator == "\t" and len(header) > 1 else ()):
        tabs = [line.count("\t") for line in cell.split("\n")]
        if len(tabs) > 1 and tabs == [len(header) - 1 - at, *[len(header) - 1] * (len(tabs) - 2), at]:
            return f"an open quote joins several lines that each have the cells of a row ({len(tabs)} lines)"
    return None
