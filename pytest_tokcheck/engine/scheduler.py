"""Put the cores to work on each model.

The checks stand in a row in which neighbours share most of what they compute. Each worker starts at a place of its own,
and takes the nearest check that is left, so little is done twice. What a worker leaves undone, the front runs.
"""

import multiprocessing
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.config.user_code import user_code_in
from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.core.process import cores
from pytest_tokcheck.engine.examiner import Answer, Examiner
from pytest_tokcheck.engine.needs import Need, met_only_in_front
from pytest_tokcheck.engine.registry import Check
from pytest_tokcheck.engine.sharing import SharedAnswers
from pytest_tokcheck.engine.worker import Worker
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.tokenizing.views import RAW

_WORTH_IT = 20  # checks
# Each worker loads the tokenizer, so for the largest ones more than two would cost too much memory.
_LARGE_TOKENIZER = 20 * 2**20  # bytes
# These are built once in each process, so one worker takes all the checks that need them.
_SHARED = (Need.VOCABULARY, Need.OTHER_FORMS, Need.RANDOM_INPUTS)
_RENDERED = {Need.CONVERSATIONS, Need.CASES}


def _place(check: Check) -> tuple[bool, bool, int, int]:
    """The worker at the far end imports torch."""
    group = next((n for n, need in enumerate(_SHARED) if need in check.needs), len(_SHARED))
    group += bool(check.needs & _RENDERED)
    return not check.loads, Need.TORCH in check.needs, group, -check.cost


def _is_a_dry_run(check: Check) -> bool:
    """transformers must see torch for it."""
    return check.needs >= {Need.DRY_RUN, Need.TORCH}


class _Board:
    """One model's checks, as the front and the threads that feed the workers see them."""

    def __init__(
        self, source: Source, repo: HubRepo | None, checks: list[Check], *, front_works: bool, has_dry_run: bool
    ) -> None:
        self.source = source
        self._repo = repo
        self._places = {check.id: n for n, check in enumerate(checks)}
        self._waiting = list(self._places)
        self._rendering = {check.id for check in checks if check.needs & _RENDERED}
        self._dry_runs = {check.id for check in checks if _is_a_dry_run(check) and has_dry_run}
        self._renderer: int | None = None  # the start of the worker that has rendered the conversations
        self._front_works = front_works
        self._running: set[str] = set()
        self._answers: dict[str, Answer] = {}
        self._threads: list[threading.Thread] = []
        self._at_work = 0
        self._changed = threading.Condition()

    def employ(self, worker: Worker, start: int, *, dismiss: bool) -> None:
        """`start` is its place in the row. `dismiss`: no other model follows."""
        with self._changed:
            self._at_work += 1
        self._threads.append(threading.Thread(target=self._feed, args=(worker, start, dismiss), daemon=True))
        self._threads[-1].start()

    def _feed(self, worker: Worker, start: int, dismiss: bool) -> None:
        check_id = None
        try:
            while (check_id := self._take(worker, start)) and (answer := worker.run(self.source, self._repo, check_id)):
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

    def _take(self, worker: Worker, start: int) -> str | None:
        with self._changed:
            free = [each for each in self._waiting if each not in self._rendering or self._renderer in (None, start)]
            free = [each for each in free if worker.with_torch or each not in self._dry_runs]
            if not free:
                return None
            self._running.add(check_id := min(free, key=lambda each: abs(self._places[each] - start)))
            self._waiting.remove(check_id)
            self._renderer = start if check_id in self._rendering else self._renderer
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
    def __init__(self, examiner: Examiner, shared: SharedAnswers) -> None:
        self._examiner = examiner
        self._shared = shared
        self._planned: dict[Source, list[Check]] = {}
        self._front_loads = False
        self._board: _Board | None = None
        self._workers: list[Worker] = []

    def plan(self, selected: Mapping[Source, list[Check]], *, front_loads: bool) -> None:
        # A model's own code may want torch. The user's may have registered a class, which no worker would know.
        options = self._examiner.options
        alone = options.trust_remote_code or "transformers" in sys.modules
        alone |= "render_chat" in (user_code_in(options.code) or ())  # Most checks then call it.
        if selected and not alone and not multiprocessing.current_process().daemon:  # A daemon may start no process.
            self._planned, self._front_loads = dict(selected), front_loads
            self._begin(next(iter(selected)))

    def answer_to(self, source: Source, check: Check) -> Answer | None:
        """None if the front is to run the check."""
        if source in self._planned:
            self._begin(source)
        return self._board.claim(check.id) if self._board and self._board.source == source else None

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
        selected = [check for check in selected if not self._shared.recall(model, check)]
        kept = met_only_in_front(model)
        shared = [check for check in selected if not check.needs & kept]
        front_works = self._front_loads or shared != selected
        self._workers = [worker for worker in self._workers if worker.is_alive]
        # For a few checks, a worker is worth it only if it is there, and spares the front the loading.
        if len(shared) < _WORTH_IT and (front_works or not self._workers):
            return
        # A front that works has imported torch already.
        ordered = [c for c in shared if Need.TORCH not in c.needs] if front_works else sorted(shared, key=_place)
        has_dry_run = self._examiner.options.generate != "never" and any(map(_is_a_dry_run, ordered))
        self._board = _Board(source, model.files.repo, ordered, front_works=front_works, has_dry_run=has_dry_run)
        starts = _starts(ordered, model)[front_works : cores() if len(shared) >= _WORTH_IT else 1]
        with suppress(OSError):
            while len(self._workers) < len(starts):
                is_at_far_end = len(self._workers) == min(1, len(starts) - 1)
                self._workers.append(Worker(self._examiner.options, with_torch=has_dry_run and is_at_far_end))
        for worker, start in zip(self._workers, starts, strict=False):
            self._board.employ(worker, start, dismiss=not self._planned)


def _starts(row: list[Check], model: Model) -> list[int]:
    """Both ends, then where the conversations begin, and where the random inputs do."""
    with suppress(Unusable, OSError):
        if (model.files.folder.root / RAW).stat().st_size > _LARGE_TOKENIZER:
            return [0, len(row)]
    inner = (next((n for n, c in enumerate(row) if c.needs & needs), 0) for needs in (_RENDERED, {Need.RANDOM_INPUTS}))
    return list(dict.fromkeys((0, len(row), *inner)))
