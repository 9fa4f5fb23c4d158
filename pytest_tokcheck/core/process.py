"""Leave the user's process as it was, without undoing what its other threads do meanwhile."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from pytest_tokcheck.core.scratch import remove_scratch_folders


def is_only_thread() -> bool:
    """A progress bar's watcher draws no random numbers."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return all(type(thread).__module__.startswith("tqdm") for thread in others)


@contextmanager
def process_as_it_was() -> Iterator[None]:
    """The user's code, and importing a library, can change any of these."""
    with _own_variables_undone(), _random_states_restored(), warnings.catch_warnings():
        yield


@contextmanager
def _own_variables_undone() -> Iterator[None]:
    ours, plain = threading.get_ident(), type(os.environ)
    earlier: dict[str, str | None] = {}

    def note(name: str) -> None:
        if threading.get_ident() == ours:
            earlier.setdefault(name, os.environ.get(name))
        else:
            earlier.pop(name, None)

    class Watched(plain):  # type: ignore[misc, valid-type]
        def __setitem__(self, name: str, value: str) -> None:
            note(name)
            super().__setitem__(name, value)

        def __delitem__(self, name: str) -> None:
            note(name)
            super().__delitem__(name)

    os.environ.__class__ = Watched
    try:
        yield
    finally:
        os.environ.__class__ = next(kind for kind in plain.__mro__ if kind.__module__ != __name__)
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _random_states_restored() -> Iterator[None]:
    """Only if no other thread can have drawn from them, for that would get the same numbers again."""
    restorers, hook = _restorers() if is_only_thread() else [], threading.getprofile()

    def on_new_thread(*_: Any) -> None:
        restorers.clear()
        sys.setprofile(hook)

    threading.setprofile(on_new_thread)
    try:
        yield
    finally:
        threading.setprofile(hook)
        for restore, state in restorers:
            restore(state)


def _restorers() -> list[tuple[Callable[[Any], None], Any]]:
    restorers: list[tuple[Callable[[Any], None], Any]] = [(random.setstate, random.getstate())]
    if numpy := sys.modules.get("numpy"):
        restorers.append((numpy.random.set_state, numpy.random.get_state()))
    if torch := sys.modules.get("torch"):
        restorers.append((torch.set_rng_state, torch.get_rng_state()))
    return restorers


# Nothing is imported from the current folder, which the user may not trust. Idle threads of numpy and torch spin.
_ENVIRONMENT = {"PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1"}
# Parsing a vocabulary makes millions of small allocations. With these, glibc seldom goes to the kernel for them.
_ENVIRONMENT |= {"MALLOC_TOP_PAD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "268435456"}


@contextmanager
def apart_from_the_user() -> Iterator[None]:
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


def end_with_the_parent() -> None:
    """For a process of our own."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        remove_scratch_folders()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The front decides what an interrupt means.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The user's process may ignore it.
    threading.Thread(target=wait, daemon=True).start()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
