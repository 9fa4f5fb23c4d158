"""A process that runs checks for a front.

It is our own, so it may do what a plugin must not do to the user's: hide torch while transformers is imported, calm the
garbage collector, and end without tidying up. Together these more than halve the time to load a tokenizer.
"""

import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.options import Options, Source
from pytest_tokcheck.registry import LOAD_CHECK
from pytest_tokcheck.results import Result
from pytest_tokcheck.run import Front
from pytest_tokcheck.runner import Runner

Answer = tuple[Result, list[tuple[Path, str]]]  # with the snapshots that the check confirmed
_READY = b"pytest-tokcheck helper\n"
_SET_PARENT_DEATH_SIGNAL = 1


class Helper:
    def __init__(self, options: Options) -> None:
        # -P: nothing is imported from the current folder, which the user may not trust.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1"},  # Idle threads of numpy and torch spin.
        )
        self._options: Options | None = options  # until they are sent

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, source: Source, check_id: str) -> Answer | None:
        """None if the process has died."""
        assert self._process.stdin and self._process.stdout
        try:
            if self._options:
                while self._process.stdout.readline() not in (_READY, b""):
                    continue  # what a sitecustomize module printed
                pickle.dump(self._options, self._process.stdin)
                self._options = None
            pickle.dump((source, check_id), self._process.stdin)
            self._process.stdin.flush()
            answer: Answer = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Not while another thread is in `run`."""
        with suppress(OSError), self._process:
            self.kill()


class _Recorder(Front):
    def __init__(self) -> None:
        self.matched: list[tuple[Path, str]] = []

    def confirm(self, path: Path, text: str) -> None:
        self.matched.append((path, text))


def _serve() -> None:
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the pipe.
    pipe.write(b"\n" + _READY)
    pipe.flush()
    if sys.platform == "linux":  # Die with the front, even in the middle of a check.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    gc.set_threshold(1_000_000)
    sys.modules["torch"] = None  # type: ignore[assignment]
    with quiet():
        from transformers import AutoTokenizer  # noqa: F401
    # transformers now believes that there is no torch. A check that needs it can still import it.
    del sys.modules["torch"]
    with suppress(EOFError):  # The front has gone.
        runner, loaded = Runner(pickle.load(sys.stdin.buffer)), None
        while True:
            source, check_id = pickle.load(sys.stdin.buffer)
            if source != loaded:
                gc.unfreeze()  # A frozen model is never freed.
                runner.model(source)
                if check_id != LOAD_CHECK:  # No other check's time should include the loading.
                    runner.run(source, LOAD_CHECK, Front())
            gc.freeze()
            loaded, front = source, _Recorder()
            pickle.dump((runner.run(source, check_id, front), front.matched), pipe)
            pipe.flush()


if __name__ == "__main__":
    _serve()
