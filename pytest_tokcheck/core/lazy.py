"""A cached property that also remembers why it could not be had."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pytest_tokcheck.core.errors import Skip, Unusable

_T = TypeVar("_T")


class lazy(Generic[_T]):
    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute
        self._name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        state = vars(instance)
        failure = f"{self._name} failure"
        if failure not in state:
            try:
                value = state[self._name] = self._compute(instance)
            except (Skip, Unusable) as error:
                state[failure] = error
            else:
                return value
        raise state[failure].with_traceback(None)
