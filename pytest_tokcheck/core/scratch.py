"""Temporary folders that go away with the process, also when it is terminated."""

import re
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from pytest_tokcheck.core.errors import Skip, UsageError

# By their words, since Rust libraries raise no OSError.
_FULL = re.compile("No space left on device|Disk quota exceeded|File too large|No usable temporary directory")
_folders: set[str] = set()


def remove_scratch_folders() -> None:
    for folder in list(_folders):
        shutil.rmtree(folder, ignore_errors=True)


def _tidy_and_end(number: int, _: object) -> None:
    remove_scratch_folders()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Raises Skip if there is no room in it. A SIGTERM handler of the user's stays in place."""
    is_ours = threading.current_thread() is threading.main_thread()
    if is_ours := is_ours and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _tidy_and_end)
    folder = ""
    try:
        with TemporaryDirectory(prefix="tokcheck-") as folder:
            _folders.add(folder)
            yield Path(folder)
    except Exception as error:
        if not (full := _FULL.search(str(error))) or isinstance(error, Skip | UsageError):
            raise
        place = f" in {gettempdir()}" if folder else ""
        raise Skip(f"a temporary file{place} cannot be written ({full[0]}): free some space, or set TMPDIR") from None
    finally:
        _folders.discard(folder)
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
