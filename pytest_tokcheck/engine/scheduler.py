"""Put two cores to work on each model.

One side takes the checks from the first on, and the other from the last back, until they meet. Neighbours share most of
what they compute, so little is done twice. Both sides are workers, unless the front has to load the model anyway. What
a worker leaves undone, the front runs.
"""

import multiprocessing
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.results import Result
from pytest_tokcheck.engine.examiner import Examiner
from pytest_tokcheck.engine.needs import Cost, Need, met_only_in_front
from pytest_tokcheck.engine.registry import Check
from pytest_tokcheck.engine.worker import Answer, Worker

_WORTH_IT = 20  # checks
# These are built once in each process, so one worker takes all the checks that need them.
_SHARED = (Need.VOCABULARY, Need.OTHER_FORMS, Need.RANDOM_INPUTS)
_RENDERED = {Need.CONVERSATIONS, Need.SURVEY}


def _place(check: Check) -> tuple[bool, bool, int, int]:
    """The other worker starts with the slowest checks, and then renders the conversations."""
    group = next((n for n, need in enumerate(_SHARED) if need in check.needs), len(_SHARED))
    group += bool(check.needs & _RENDERED)
    return not check.loads, check.cost == Cost.SLOW, group, -check.cost * (check.cost < Cost.SLOW)


class _Board:
    """One model's checks, as the front and the threads that feed the workers see them."""

    def __init__(self, source: Source, repo: HubRepo | None, checks: list[Check], *, front_works: bool) -> None:
        self.source = source
        self._repo = repo
        self._waiting = [check.id for check in checks]
        self._rendering = {check.id for check in checks if check.needs & _RENDERED}
        self._renderer: int | None = None  # the end of the worker that has rendered the conversations
        self._front_works = front_works
        self._running: set[str] = set()
        self._answers: dict[str, Answer] = {}
        self._threads: list[threading.Thread] = []
        self._at_work = 0
        self._changed = threading.Condition()

    def employ(self, worker: Worker, end: int, *, dismiss: bool) -> None:
        """`end` is the index of the check that it takes next. `dismiss`: no other model follows."""
        with self._changed:
            self._at_work += 1
        self._threads.append(threading.Thread(target=self._feed, args=(worker, end, dismiss), daemon=True))
        self._threads[-1].start()

    def _feed(self, worker: Worker, end: int, dismiss: bool) -> None:
        check_id = None
        try:
            while (check_id := self._take(end)) and (answer := worker.run(self.source, self._repo, check_id)):
                with self._changed:
                    self._answers[check_id] = answer
                    self._running.remove(check_id)
                    self._changed.notify_all()
        finally:
            if dismiss or check_id:
                worker.kill()
            with self._changed:
                self._running -= {check_id}
                self._at_work -= 1
                self._changed.notify_all()

    def _take(self, end: int) -> str | None:
        with self._changed:
            free = [each for each in self._waiting if each not in self._rendering or self._renderer in (None, end)]
            if not free:
                return None
            self._running.add(check_id := free[end])
            self._waiting.remove(check_id)
            self._renderer = end if check_id in self._rendering else self._renderer
            return check_id

    def claim(self, check_id: str) -> Answer | None:
        """A worker's answer, or None if the front is to run the check."""

        def is_settled() -> bool:
            promised = check_id in self._waiting and self._at_work and not self._front_works
            return not promised and check_id not in self._running

        with self._changed:
            self._changed.wait_for(is_settled)
            if check_id in self._waiting:
                self._waiting.remove(check_id)
            return self._answers.get(check_id)

    def finish(self) -> None:
        with self._changed:
            self._waiting.clear()
        for thread in self._threads:
            thread.join()


class Scheduler:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner
        self._planned: dict[Source, list[Check]] = {}
        self._front_loads = False
        self._board: _Board | None = None
        self._workers: list[Worker] = []

    def plan(self, selected: Mapping[Source, list[Check]], *, front_loads: bool) -> None:
        # A model's own code may want torch. The user's may have registered a class, which no worker would know.
        alone = self._examiner.options.trust_remote_code or "transformers" in sys.modules
        if selected and not alone and not multiprocessing.current_process().daemon:  # A daemon may start no process.
            self._planned, self._front_loads = dict(selected), front_loads
            self._begin(next(iter(selected)))

    def result_of(self, source: Source, check: Check, front: Front) -> Result | None:
        """None if the front is to run the check."""
        if source in self._planned:
            self._begin(source)
        answer = self._board.claim(check.id) if self._board and self._board.source == source else None
        if answer is None:
            return None
        result, matched = answer
        for path, text in matched:
            front.confirm(path, text)
        return result

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        if self._board:
            self._board.finish()
        for worker in self._workers:
            worker.close()

    def _begin(self, source: Source) -> None:
        if self._board:
            self._board.finish()
        model, selected = self._examiner.model(source), self._planned.pop(source)
        kept = met_only_in_front(model)
        shared = [check for check in selected if not check.needs & kept]
        if len(shared) < _WORTH_IT:
            return
        front_works = self._front_loads or shared != selected
        # A front that works has imported torch already.
        ordered = [c for c in shared if Need.TORCH not in c.needs] if front_works else sorted(shared, key=_place)
        self._board = _Board(source, model.files.repo, ordered, front_works=front_works)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        ends = (0, -1)[front_works:cores]
        self._workers = [worker for worker in self._workers if worker.is_alive]
        with suppress(OSError):
            while len(self._workers) < len(ends):
                self._workers.append(Worker(self._examiner.options))
        for worker, end in zip(self._workers, ends, strict=False):
            self._board.employ(worker, end, dismiss=not self._planned)
