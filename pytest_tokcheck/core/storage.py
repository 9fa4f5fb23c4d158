"""Files of the user's: written so that each is old or new, never half of each; and read as people save them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from stat import S_IMODE
from typing import BinaryIO

from pytest_tokcheck.core.errors import UsageError


@contextmanager
def _open_draft(draft: Path) -> Iterator[BinaryIO]:
    """Where the system allows, the file has no name until it is whole, so a killed process leaves nothing behind."""
    with ExitStack() as stack:
        try:
            descriptors = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, descriptors)
            unnamed = os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (AttributeError, OSError):
            unnamed = None
        yield stack.enter_context(draft.open("wb") if unnamed is None else os.fdopen(unnamed, "wb"))
        if unnamed is not None:
            draft.unlink(missing_ok=True)
            os.link(str(unnamed), draft, src_dir_fd=descriptors)


def write_atomically(path: Path, content: str | bytes, *, like: Path | None = None) -> None:
    """It gets the permissions of `like`, or of the file that it replaces. A link is replaced, not written through."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with _open_draft(draft) as file:
            if (original := like or path).is_file() and (like or not path.is_symlink()):
                os.chmod(file.fileno() if os.chmod in os.supports_fd else draft, S_IMODE(original.stat().st_mode))  # noqa: PTH101
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_user_file(path: Path, errors: str = "strict") -> str:
    """Read a file that a person or a Windows shell may have saved."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def is_our_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return bool(re.search(rb'"pytest-tokcheck":|tokcheck: ', file.read(2000)))
    except OSError:
        return False
