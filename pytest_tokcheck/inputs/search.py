"""The one Hypothesis runner. It leaves the user's profile, database and folder alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, configuration
from hypothesis.errors import Flaky
from hypothesis.strategies import SearchStrategy
from platformdirs import user_cache_path

_T = TypeVar("_T")


class _Found(Exception):
    pass


def smallest(strategy: SearchStrategy[_T], goes_wrong: Callable[[_T], bool], *, examples: int, seed: int) -> _T | None:
    found: list[_T] = []

    def attempt(value: _T) -> None:
        if goes_wrong(value):
            found[:] = [value]
            raise _Found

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
    return found[0] if found else None


@contextmanager
def _home_in_user_cache() -> Iterator[None]:
    """Hypothesis makes .hypothesis/ even without a database. The setting is global and has no getter."""
    previous = vars(configuration).get("__hypothesis_home_directory")
    configuration.set_hypothesis_home_dir(user_cache_path("pytest-tokcheck") / "hypothesis")
    try:
        yield
    finally:
        configuration.set_hypothesis_home_dir(previous)
