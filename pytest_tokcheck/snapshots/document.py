"""The snapshot file: a header, then sections of a title, the inputs, and what the model did with them."""

import difflib
import json
import re
import struct
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from pytest_tokcheck.core.display import count, quote
from pytest_tokcheck.core.errors import Unusable

FORMAT = 2  # Format 1 has no passages, and no last line that counts the sections.
PASSAGE, INDENT = "@ ", "    "
RECORD_AGAIN = "restore the file from version control, or record it again with --snapshot-update"


@dataclass
class Section:
    title: str
    inputs: list[Any] = field(default_factory=list)  # JSON values, one to a line
    lines: list[str] = field(default_factory=list)
    line: int | None = field(default=None, compare=False)  # of its title, in the file that it was read from


def header(version: int | str = FORMAT) -> str:
    return f"# pytest-tokcheck snapshot, format {version}"


def _last_line(sections: Sized) -> str:
    return f"# end of {count(len(sections), 'section')}"


def digest(parts: Iterable[str]) -> str:
    return sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:10]


def digest_ids(ids: Sequence[int]) -> str:
    return sha256(struct.pack(f"<{len(ids)}I", *ids)).hexdigest()[:10]


def dump(sections: Sequence[Section]) -> str:
    blocks = ("\n".join([f"## {s.title}", *(f"> {quote(value)}" for value in s.inputs), *s.lines]) for s in sections)
    return "\n\n".join([header(), *blocks, _last_line(sections)]) + "\n"


def parse(text: str, file: str) -> list[Section]:
    first, *lines = (line.rstrip() for line in text.strip().split("\n"))
    if any(re.match(r"(<{7}|>{7}) ", line) for line in (first, *lines)):
        raise Unusable(file, "holds merge-conflict markers", "record it again with --snapshot-update")
    version = re.fullmatch(header("([0-9]{1,9})"), first)
    if not version:
        raise Unusable(file, f'does not begin with "{header()}"', RECORD_AGAIN)
    if int(version[1]) > FORMAT:
        raise Unusable(file, f"has format {version[1]}, and this release reads {FORMAT}", "upgrade pytest-tokcheck")
    is_counted = bool(lines) and lines[-1].startswith("# end of ")
    sections = _sections(lines[:-1] if is_counted else lines, file)
    if int(version[1]) == 1:
        return sections
    if not is_counted:
        raise Unusable(file, "is cut short: it lacks its last line", RECORD_AGAIN, len(lines) + 1)
    if lines[-1] != _last_line(sections):
        problem = f"has {count(len(sections), 'section')}, and its last line says {quote(lines[-1])}"
        raise Unusable(file, problem, RECORD_AGAIN, len(lines) + 1)
    return _unfolded(sections, file)


def _unfolded(sections: list[Section], file: str) -> list[Section]:
    """`@ name:` defines a passage by the indented lines below it, and `@ name` stands for those lines."""
    passages: dict[str, list[str]] = {}
    for section in sections:
        lines: list[str] = []
        passage: list[str] = []
        for line in section.lines:
            if line.startswith(INDENT):
                passage.append(line.removeprefix(INDENT))
                lines.append(passage[-1])
            elif not line.startswith(PASSAGE):
                lines.append(line)
            elif line.endswith(":"):
                passage = passages[line.removesuffix(":")] = []
            elif line in passages:
                lines += passages[line]
            else:
                raise Unusable(file, f"names a passage that it lacks: {line}", RECORD_AGAIN, section.line)
        section.lines = lines
    return sections


def _sections(lines: list[str], file: str) -> list[Section]:
    sections: list[Section] = []
    for number, line in enumerate(lines, start=2):
        if line.startswith("## "):
            sections.append(Section(line[3:], line=number))
        elif line and not sections:
            raise Unusable(file, f"has text outside a section, at line {number}", RECORD_AGAIN, number)
        elif line.startswith("> "):
            try:
                sections[-1].inputs.append(json.loads(line[2:]))
            except (ValueError, RecursionError):
                raise Unusable(file, f"has an input that is not JSON, at line {number}", RECORD_AGAIN, number) from None
        elif line:
            sections[-1].lines.append(line)
    if not sections:
        raise Unusable(file, "is cut short: it has no section", RECORD_AGAIN)
    return sections


def changed_lines(old: Sequence[str], new: Sequence[str]) -> tuple[list[str], list[str]]:
    """The lines that went, and those that came."""
    changes = [op for op in difflib.SequenceMatcher(None, old, new).get_opcodes() if op[0] != "equal"]
    return [line for op in changes for line in old[op[1] : op[2]]], [
        line for op in changes for line in new[op[3] : op[4]]
    ]


def line_diff(old: Sequence[str], new: Sequence[str]) -> list[str]:
    return list(difflib.unified_diff(old, new, lineterm="", n=2))[2:]
