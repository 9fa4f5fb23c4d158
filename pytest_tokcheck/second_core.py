"""Put a second core to work on one model.

A child process runs the checks from the last backwards while the front runs them from the first, until the two meet. It
hides torch, so it is at work seconds before the front has imported transformers. If it fails, the front runs them all.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_tokcheck.options import Options, Source
from pytest_tokcheck.registry import all_checks
from pytest_tokcheck.results import Result
from pytest_tokcheck.run import Front
from pytest_tokcheck.runner import Runner

# These need torch, the user's own process, or the one session with a server or a data file.
_FRONT_ONLY = (
    "generate.",
    "endpoint.",
    "data.",
    "snapshot.generation",
    "snapshot.endpoint",
    "stop.strings",
    "user-code",
)
_WORTH_IT = 20  # checks

_Matched = list[tuple[Path, str]]  # the snapshots that a check confirmed


class SharedRunner(Runner):
    _child: "subprocess.Popen[bytes] | None" = None

    def share(self, check_ids: Iterable[str]) -> None:
        """Start the child on those of the checks that it can run. A fleet spreads by model instead."""
        options = self.options
        kept = (*_FRONT_ONLY, *["snapshot."] * options.snapshot_update, *["parity."] * bool(options.against))
        shared = [i for i in check_ids if i in all_checks() and not any(part in i for part in kept)]
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if len(options.models) > 1 or len(shared) < _WORTH_IT or cores < 2 or options.trust_remote_code:
            return
        self._arrived = threading.Condition()
        self._done: dict[str, tuple[Result, _Matched]] = {}
        self._busy_with: str | None = None
        with suppress(OSError):
            # -P: nothing is imported from the current folder, which the user may not trust.
            command = [sys.executable, "-P", "-m", __name__]
            self._child = child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            threading.Thread(target=self._listen, args=(child, shared[::-1]), daemon=True).start()

    def _listen(self, child: "subprocess.Popen[bytes]", check_ids: list[str]) -> None:
        assert child.stdin and child.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError), child:
            pickle.dump((self.options, check_ids), child.stdin)
            child.stdin.close()
            for check_id in check_ids:
                with self._arrived:
                    if check_id in self._results:  # They have met.
                        child.kill()
                        break
                    self._busy_with = check_id
                    self._arrived.notify_all()
                self._done[check_id] = pickle.load(child.stdout)
        with self._arrived:
            self._busy_with = None
            self._arrived.notify_all()

    def run(self, source: Source, check_id: str, front: Front) -> Result:
        if self._child:
            with self._arrived:
                self._arrived.wait_for(lambda: self._busy_with != check_id)
            if check_id in self._done:
                result, matched = self._done[check_id]
                for path, text in matched:
                    front.confirm(path, text)
                return result
        return super().run(source, check_id, front)

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self.release()


class _Recorder(Front):
    def __init__(self) -> None:
        self.matched: _Matched = []

    def confirm(self, path: Path, text: str) -> None:
        self.matched.append((path, text))


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    options: Options
    options, check_ids = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # Whatever a library prints must stay out of the pipe.
        runner = Runner(options)
        for check_id in check_ids:
            front = _Recorder()
            pickle.dump((runner.run(options.models[0], check_id, front), front.matched), pipe)
            pipe.flush()


if __name__ == "__main__":
    _serve()
