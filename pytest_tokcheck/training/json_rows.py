"""The rows of a JSON Lines or JSON file."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import ijson

from pytest_tokcheck.training.row import MAX_ROW_LENGTH, Row, TooLong

_CHUNK = 2**16
_BEFORE_OBJECT = re.compile(r"(?=\{)")
_FIRST_KEY = re.compile(r'\{\s*"[^"]*"')
# Python writes both, and ijson refuses the first and hides the second.
_NAN = re.compile(r'(?<=[^\\]":)\s*(?:NaN|-?Infinity)\b')
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)


def json_lines(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line := line.strip(" \t\r\n\ufeff"):  # Files that were joined have a byte-order mark each.
            try:
                yield Row(number, json.loads(line))
            except json.JSONDecodeError as error:
                yield Row(number, line, f"it is not valid JSON ({error.msg}, column {error.colno})")
            except (ValueError, RecursionError):
                yield Row(number, line, "it is nested too deeply, or holds too long a number")


def json_values(text: IO[str], *, in_array: bool) -> Iterator[Row]:
    """The items of arrays, or objects that follow each other. After a broken one, a new parser takes the next."""
    pieces, values = _pieces(text), ijson.sendable_list()
    parser, line, start, length = _parser(values, in_array), 1, None, 0
    piece = next(pieces, None)
    while piece:
        line, _, said = piece
        start, length = start or (piece if said.startswith("{") else None), length + len(said)
        if length > MAX_ROW_LENGTH:
            raise TooLong
        problem = _send(parser, said)
        if values:
            yield from (Row(start[0] if start else line, value) for value in values)
            values.clear()
            start, length = None, 0
        if not problem:
            piece = next(pieces, None)
            continue
        if start or said.rpartition("}")[2].strip(" \t\r\n,[]\ufeff"):  # A spare comma loses nothing.
            yield Row(start[0] if start else line, said[:200], problem)
        piece = next((later for later in pieces if _starts_like(later, start)), None)
        if not piece:
            return
        parser, start, length = _parser(values, in_array), None, 0
        _send(parser, "[" if in_array else " ")
    try:
        parser.close()
    except ijson.JSONError:
        yield Row(start[0] if start else line, None, "the file is cut short: a bracket is not closed")


_Piece = tuple[int, int, str]  # line, column and text. Each object starts a piece.


def _pieces(text: IO[str]) -> Iterator[_Piece]:
    line, column = 1, 0
    while chunk := text.readline(_CHUNK):
        while not chunk.endswith(("\n", "\r", " ", ",")) and len(chunk) < _CHUNK + 64 and (more := text.read(1)):
            chunk += more  # so that no escape is cut in two
        for said in filter(None, _BEFORE_OBJECT.split(chunk)):
            yield line, column, said
            column += len(said)
        if chunk.endswith(("\n", "\r")):
            line, column = line + 1, 0


def _starts_like(piece: _Piece, broken: _Piece | None) -> bool:
    if not piece[2].startswith("{") or not broken:
        return piece[2].startswith("{")
    key = _FIRST_KEY.match(broken[2])
    return piece[1] == broken[1] or bool(key and piece[2].startswith(key[0]))


def _parser(values: Any, in_array: bool) -> Any:
    return ijson.items_coro(values, "item" if in_array else "", multiple_values=True, use_float=True)


def _send(parser: Any, said: str) -> str | None:
    """Why the parser refuses it."""
    said = _NAN.sub("null", said) if "NaN" in said or "Infinity" in said else said
    said = _ESCAPE.sub(lambda found: "\udcff" if found[1] else found[0], said) if "\\u" in said else said
    try:
        parser.send(said.encode())
    except UnicodeError:
        return "it is not UTF-8, or holds half of a character"
    except (ijson.JSONError, RecursionError) as error:
        return f"it is not valid JSON ({str(error).splitlines()[0].rpartition('error: ')[2].rstrip('.')})"
    return None
