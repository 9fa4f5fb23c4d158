"""Put two cores to work on each model.

One side takes the checks from the first on, and the other from the last back, until they meet. Neighbours share most of
what they compute, so little is done twice. Both sides are helpers, unless the front has to load the model anyway. What
a helper leaves undone, the front runs.
"""

import os
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress

from pytest_tokcheck.errors import Skip, Unusable
from pytest_tokcheck.helper import Answer, Helper
from pytest_tokcheck.model.weights import adapter_files, weight_files
from pytest_tokcheck.options import Options, Source
from pytest_tokcheck.registry import all_checks
from pytest_tokcheck.results import Result
from pytest_tokcheck.run import Front
from pytest_tokcheck.runner import Runner

_WORTH_IT = 20  # checks
# The order for two helpers, by parts of check ids. Checks that no group names go where the empty one stands.
_GROUPS = (
    ("files.load", "files.agreement", "snapshot.vocabulary"),  # One process parses tokenizer.json,
    (".vocabulary", ".merges", "parity."),  # holds the whole vocabulary,
    ("files.views", "tokens.round-trip", "template.content", "stream."),  # and draws the random inputs.
    (),
    ("files.reload", "stop.strings"),  # The other starts with the longest two.
)


def _matches(check_id: str, parts: Iterable[str]) -> bool:
    return any(part in check_id for part in parts)


def _group(check_id: str) -> int:
    return next((n for n, parts in enumerate(_GROUPS) if _matches(check_id, parts)), _GROUPS.index(()))


class _Board:
    """One model's checks, as the front and the threads that feed the helpers see them."""

    def __init__(self, source: Source, check_ids: list[str], *, front_works: bool) -> None:
        self.source = source
        self._waiting = check_ids
        self._front_works = front_works
        self._running: set[str] = set()
        self._answers: dict[str, Answer] = {}
        self._threads: list[threading.Thread] = []
        self._at_work = 0
        self._changed = threading.Condition()

    def employ(self, helper: Helper, end: int, *, dismiss: bool) -> None:
        """`end` is the index of the check that it takes next. `dismiss`: no other model follows."""
        with self._changed:
            self._at_work += 1
        self._threads.append(threading.Thread(target=self._feed, args=(helper, end, dismiss), daemon=True))
        self._threads[-1].start()

    def _feed(self, helper: Helper, end: int, dismiss: bool) -> None:
        check_id = None
        try:
            while (check_id := self._take(end)) and (answer := helper.run(self.source, check_id)):
                with self._changed:
                    self._answers[check_id] = answer
                    self._running.remove(check_id)
                    self._changed.notify_all()
        finally:
            if dismiss or check_id:
                helper.close()
            with self._changed:
                self._running -= {check_id}
                self._at_work -= 1
                self._changed.notify_all()

    def _take(self, end: int) -> str | None:
        with self._changed:
            if not self._waiting:
                return None
            self._running.add(check_id := self._waiting.pop(end))
            return check_id

    def claim(self, check_id: str) -> Answer | None:
        """A helper's answer, or None if the front is to run the check."""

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


class SharedRunner(Runner):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._to_share: dict[Source, list[str]] = {}
        self._front_loads = False
        self._board: _Board | None = None
        self._helpers: list[Helper] = []

    def share(self, selected: Mapping[Source, list[str]], *, front_loads: bool = False) -> None:
        """Say which checks will be run on each model, and whether something else loads the models in this process."""
        # A model's own code may want torch. The user's may have registered a class, which no helper would know.
        if selected and not self.options.trust_remote_code and "transformers" not in sys.modules:
            self._to_share, self._front_loads = dict(selected), front_loads
            self._begin(next(iter(selected)))

    def run(self, source: Source, check_id: str, front: Front) -> Result:
        if source in self._to_share:
            self._begin(source)
        answer = self._board.claim(check_id) if self._board and self._board.source == source else None
        if answer is None:
            return super().run(source, check_id, front)
        result, matched = answer
        for path, text in matched:
            front.confirm(path, text)
        return result

    def close(self) -> None:
        for helper in self._helpers:
            helper.kill()
        if self._board:
            self._board.finish()
        for helper in self._helpers:
            helper.close()
        self.release()

    def _begin(self, source: Source) -> None:
        if self._board:
            self._board.finish()
        selected = [i for i in self._to_share.pop(source) if i in all_checks()]
        kept = self._kept_in_front(source)
        shared = [i for i in selected if not _matches(i, kept)]
        if len(shared) < _WORTH_IT:
            return
        front_works = self._front_loads or shared != selected
        # A front that works has imported torch already, which stop.strings needs.
        ordered = [i for i in shared if i != "stop.strings"] if front_works else sorted(shared, key=_group)
        self._board = _Board(source, ordered, front_works=front_works)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        ends = (0, -1)[front_works:cores]
        self._helpers = [helper for helper in self._helpers if helper.is_alive]
        with suppress(OSError):
            while len(self._helpers) < len(ends):
                self._helpers.append(Helper(self.options))
        for helper, end in zip(self._helpers, ends, strict=False):
            self._board.employ(helper, end, dismiss=not self._to_share)

    def _kept_in_front(self, source: Source) -> list[str]:
        """Parts of the ids of checks that show progress, write files, or need torch or the user's own process."""
        options = self.options
        reasons = {
            ("generate.", "snapshot.generation"): options.generate != "never" and self._has_weights(source),
            ("endpoint.", "snapshot.endpoint"): options.endpoint,
            ("data.",): options.data,
            ("user-code",): options.code,
            ("snapshot.",): options.snapshot_update,
            ("parity.",): options.against,
        }
        return [part for parts, reason in reasons.items() if reason for part in parts]

    def _has_weights(self, source: Source) -> bool:
        try:
            folder = self.model(source).folder
        except (Skip, Unusable):
            return False
        return bool(weight_files(folder) or adapter_files(folder))
