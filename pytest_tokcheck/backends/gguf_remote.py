"""A GGUF file on the Hub, of any size. Only its header is fetched."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_tokcheck.backends.gguf_header import Header, parse_header, read_header
from pytest_tokcheck.backends.hub import MAX_UNASKED_DOWNLOAD, HubRepo
from pytest_tokcheck.core.errors import NotFound, Skip
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.core.storage import write_atomically

_SIZE = struct.Struct("<Q")
_SHARD_COUNT = re.compile(rb"(?<=split\.count\x02\x00\x00\x00)..", re.DOTALL)


def fetch_header(repo: HubRepo, name: str) -> tuple[Path, Header]:
    """With a file that llama.cpp can tokenize with. Raises Unusable."""
    if path := repo.cached(name):
        return path, read_header(path)
    try:
        return _by_ranges(repo, name)
    except (Skip, OSError):
        if (repo.size(name) or 0) > MAX_UNASKED_DOWNLOAD:
            problem = f"cannot be read in parts, and is a download of over {MAX_UNASKED_DOWNLOAD >> 30} GiB"
            raise NotFound(name, problem, f"first run: hf download {repo.id} {repo.prefix}{name}") from None
    path = repo.download(name)
    return path, read_header(path)


def _by_ranges(repo: HubRepo, name: str) -> tuple[Path, Header]:
    vocabulary, kept = repo.own_cache / name, repo.own_cache / f"{name}.header"
    if kept.is_file():
        stored = kept.read_bytes()
        start = stored[_SIZE.size :]
        return vocabulary, parse_header(lambda at, n: start[at : at + n], _SIZE.unpack_from(stored)[0], name)

    size, parts = repo.size(name), []
    if size is None:
        raise Skip(f"the size of {name} is unknown")

    def read(at: int, length: int) -> bytes:
        parts.append(repo.read_range(name, at, length))
        return parts[-1]

    header = parse_header(read, size, name)
    start = b"".join(parts)[: header.data_start]
    write_atomically(vocabulary, _without_tensors(start))
    write_atomically(kept, _SIZE.pack(size) + start)
    return vocabulary, header


@contextmanager
def as_whole_file(path: Path) -> Iterator[Path]:
    """For a file of which only the header was fetched, one of its real size that takes no room."""
    kept = path.with_name(f"{path.name}.header")
    if not kept.is_file():
        yield path
        return
    stored = kept.read_bytes()
    with scratch_folder() as scratch:
        (scratch / path.name).write_bytes(stored[_SIZE.size :])
        os.truncate(scratch / path.name, _SIZE.unpack_from(stored)[0])
        yield scratch / path.name


def _without_tensors(start: bytes) -> bytes:
    """The count of tensors follows the magic and the version."""
    return start[:8] + bytes(8) + _SHARD_COUNT.sub(bytes(2), start[16:])
