"""A process that runs checks for a front.

It is our own, so it may do what a plugin must not do to the user's: hide torch while transformers is imported, calm the
garbage collector, and end without tidying up. Together these more than halve the time to load a tokenizer.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from types import ModuleType

from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.scratch import remove_scratch_folders
from pytest_tokcheck.engine.examiner import Answer, Examiner
from pytest_tokcheck.engine.registry import all_checks, loading_check

# Nothing is imported from the current folder, which the user may not trust. Idle threads of numpy and torch spin.
_ENVIRONMENT = {"PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1"}
# Parsing a vocabulary makes millions of small allocations. With these, glibc seldom goes to the kernel for them.
_ENVIRONMENT |= {"MALLOC_TOP_PAD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "268435456"}


class Worker:
    def __init__(self, options: Options, *, with_torch: bool) -> None:
        self.with_torch = with_torch
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, options, with_torch), daemon=True)
        with theirs, _apart_from_the_user():
            self._process.start()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def run(self, source: Source, repo: HubRepo | None, check_id: str) -> Answer | None:
        """None if the process has died."""
        try:
            self._connection.send((source, repo, check_id))
            answer: Answer = self._connection.recv()
        except (OSError, EOFError):
            return None
        return answer

    def kill(self) -> None:
        self._process.terminate()  # so that it removes its temporary folders

    def close(self) -> None:
        """Not while another thread is in `run`."""
        self.kill()
        self._process.join(5)
        self._process.kill()
        self._process.join()
        self._connection.close()


@contextmanager
def _apart_from_the_user() -> Iterator[None]:
    """Starting a process would run the user's script again in it, and fix the user's start method for good."""
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    earlier = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
    sys.modules["__main__"] = ModuleType("__main__")
    os.environ.update(_ENVIRONMENT)
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)
        for name in _ENVIRONMENT:
            del os.environ[name]
        os.environ.update(earlier)


def _end_with_the_front() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    remove_scratch_folders()
    os._exit(1)


def _hide_torch_from_transformers() -> None:
    """A check can still import it."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    with quiet():
        from transformers import AutoTokenizer  # noqa: F401
    del sys.modules["torch"]


def _serve(connection: Connection, options: Options, with_torch: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The front decides what an interrupt means.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The user's process may ignore it.
    threading.Thread(target=_end_with_the_front, daemon=True).start()
    for stream in (1, 2):  # What a library prints is not part of the run's output.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    gc.set_threshold(1_000_000)
    if not with_torch:
        _hide_torch_from_transformers()
    examiner, loaded = Examiner(options), None
    with suppress(EOFError):  # The front has gone.
        while True:
            source, repo, check_id = connection.recv()
            check = all_checks()[check_id]
            if source != loaded:
                gc.unfreeze()  # A frozen model is never freed.
                examiner.model(source, repo)
                if not check.loads:  # No other check's time should include the loading.
                    examiner.examine(source, loading_check(), Front())
            gc.freeze()
            loaded = source
            connection.send(examiner.examine(source, check, Front()))
