"""Leave the user's process as it was, without undoing what its other threads do meanwhile."""

import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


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
