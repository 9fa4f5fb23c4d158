"""Put two cores to work on one model.

One side takes the checks from the first on, and the other from the last back, until they meet. Neighbours share most of
what they compute, so little is done twice. Both sides are helpers, unless the front has to load the model anyway. What
a helper leaves undone, the front runs.
"""

import os
import sys
import threading
from collections.abc import Iterable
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
    ("files.load", "files.agreement", ".vocabulary", ".merges", "parity."),  # One process holds the whole vocabulary,
    ("files.views", "tokens.round-trip", "template.content", "stream."),  # and draws the random inputs.
    (),
    ("files.reload", "stop.strings"),  # The other starts with the longest two.
)


def _matches(check_id: str, parts: Iterable[str]) -> bool:
    return any(part in check_id for part in parts)


def _group(check_id: str) -> int:
    return next((n for n, parts in enumerate(_GROUPS) if _matches(check_id, parts)), _GROUPS.index(()))


class SharedRunner(Runner):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._changed = threading.Condition()
        self._waiting: list[str] = []
        self._running: set[str] = set()
        self._answers: dict[str, Answer] = {}
        self._helpers: list[Helper] = []
        self._threads: list[threading.Thread] = []
        self._front_works = True

    def share(self, check_ids: Iterable[str], *, front_loads: bool = False) -> None:
        """Start the helpers. A fleet spreads by model instead, and a model's own code may want torch."""
        if len(self.options.models) > 1 or self.options.trust_remote_code:
            return
        if "transformers" in sys.modules:  # The user's code may have registered a class, which no helper would know.
            return
        selected = [i for i in check_ids if i in all_checks()]
        kept = self._kept_in_front()
        shared = [i for i in selected if not _matches(i, kept)]
        if len(shared) < _WORTH_IT:
            return
        self._front_works = front_loads or shared != selected
        if self._front_works:  # It has imported torch already.
            self._waiting = [i for i in shared if i != "stop.strings"]
        else:
            self._waiting = sorted(shared, key=_group)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        for end in (0, -1)[self._front_works : cores]:
            with suppress(OSError):
                self._helpers.append(helper := Helper(self.options))
                self._threads.append(threading.Thread(target=self._feed, args=(helper, end), daemon=True))
                self._threads[-1].start()

    def _kept_in_front(self) -> list[str]:
        """Parts of the ids of checks that show progress, write files, or need torch or the user's own process."""
        options = self.options
        reasons = {
            ("generate.", "snapshot.generation"): options.generate != "never" and self._has_weights(),
            ("endpoint.", "snapshot.endpoint"): options.endpoint,
            ("data.",): options.data,
            ("user-code",): options.code,
            ("snapshot.",): options.snapshot_update,
            ("parity.",): options.against,
        }
        return [part for parts, reason in reasons.items() if reason for part in parts]

    def _has_weights(self) -> bool:
        try:
            folder = self.model(self.options.models[0]).folder
        except (Skip, Unusable):
            return False
        return bool(weight_files(folder) or adapter_files(folder))

    def _feed(self, helper: Helper, end: int) -> None:
        try:
            while check_id := self._take(end):
                answer = None
                try:
                    answer = helper.run(check_id)
                finally:
                    self._deliver(check_id, answer)
                if answer is None:
                    break
        finally:
            helper.close()
            with self._changed:
                self._helpers.remove(helper)
                self._changed.notify_all()

    def _take(self, end: int) -> str | None:
        with self._changed:
            if not self._waiting:
                return None
            self._running.add(check_id := self._waiting.pop(end))
            return check_id

    def _deliver(self, check_id: str, answer: Answer | None) -> None:
        with self._changed:
            self._running.remove(check_id)
            if answer:
                self._answers[check_id] = answer
            self._changed.notify_all()

    def _is_with_helpers(self, check_id: str) -> bool:
        return check_id in self._running or (
            check_id in self._waiting and bool(self._helpers) and not self._front_works
        )

    def run(self, source: Source, check_id: str, front: Front) -> Result:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_with_helpers(check_id))
            if check_id in self._waiting:
                self._waiting.remove(check_id)
        if check_id not in self._answers:
            return super().run(source, check_id, front)
        result, matched = self._answers[check_id]
        for path, text in matched:
            front.confirm(path, text)
        return result

    def close(self) -> None:
        with self._changed:
            for helper in self._helpers:
                helper.kill()
        for thread in self._threads:
            thread.join()
        self.release()
