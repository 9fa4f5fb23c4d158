"""The one Hypothesis runner. It leaves the user's profile, database and folder alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, configuration
from hypothesis.errors import Flaky
from hypothesis.strategies import SearchStrategy
from platformdirs import user_cache_path

from pytest_tokcheck import strategies
from pytest_tokcheck.backends.private import hypothesis_home

_T = TypeVar("_T")

# Drawing costs more than testing, so checks that use one of these objects share its draws.
TEXTS = strategies.texts()
TEXTS_AND_SPACES = TEXTS | strategies.whitespace()
CHATS = strategies.chats()


class _Found(Exception):
    pass


def smallest(strategy: SearchStrategy[_T], goes_wrong: Callable[[_T], bool], *, examples: int, seed: int) -> _T | None:
    found: list[_T] = list(islice(filter(goes_wrong, deepcopy(_drawn(strategy, examples, seed))), 1))

    def attempt(value: _T) -> None:
        if goes_wrong(value):
            found[:] = [value]
            raise _Found

    if found:  # The same seed meets the same input again, and this time shrinks it.
        _explore(strategy, attempt, examples, seed)
    return found[0] if found else None


@lru_cache(maxsize=8)
def _drawn(strategy: SearchStrategy[Any], examples: int, seed: int) -> list[Any]:
    values: list[Any] = []
    _explore(strategy, lambda value: values.append(value), examples, seed)
    return values


def _explore(strategy: SearchStrategy[_T], attempt: Callable[[_T], None], examples: int, seed: int) -> None:
    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(Phase.generate, Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    # Code that goes wrong only sometimes has still gone wrong.
    with _home_in_user_cache(), suppress(_Found, Flaky):
        hypothesis.seed(seed)(settings(hypothesis.given(strategy)(attempt)))()


@contextmanager
def _home_in_user_cache() -> Iterator[None]:
    """Hypothesis makes .hypothesis/ even without a database. The setting is global."""
    previous = hypothesis_home()
    configuration.set_hypothesis_home_dir(user_cache_path("pytest-tokcheck") / "hypothesis")
    try:
        yield
    finally:
        configuration.set_hypothesis_home_dir(previous)
