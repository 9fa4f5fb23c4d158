"""Files of the user's: written so that each is old or new, never half of each; and read as people save them."""

import json
import os
import shutil
from pathlib import Path

from pytest_tokcheck.core.errors import UsageError


def write_atomically(path: Path, content: str | bytes) -> None:
    """A link at `path` is replaced, not written through."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file() and not path.is_symlink():
            shutil.copymode(path, draft)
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
