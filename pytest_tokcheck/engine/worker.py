"""A process that runs checks for a front.

It is our own, so it may do what a plugin must not do to the user's: hide torch while transformers is imported, calm the
garbage collector, and end without tidying up. Together these more than halve the time to load a tokenizer.
"""

import gc
import multiprocessing
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.process import apart_from_the_user, end_with_the_parent
from pytest_tokcheck.engine.examiner import Answer, Examiner
from pytest_tokcheck.engine.registry import all_checks, loading_check


class Worker:
    def __init__(self, options: Options, *, with_torch: bool) -> None:
        self.with_torch = with_torch
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, options, with_torch), daemon=True)
        with theirs, apart_from_the_user():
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


def _hide_torch_from_transformers() -> None:
    """A check can still import it."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    with quiet():
        from transformers import AutoTokenizer  # noqa: F401
    del sys.modules["torch"]


def _serve(connection: Connection, options: Options, with_torch: bool) -> None:
    end_with_the_parent()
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
