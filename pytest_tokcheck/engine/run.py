"""What one running check is given besides its model."""

from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.user_code import UserCode
from pytest_tokcheck.core.front import Front

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_T = TypeVar("_T")


_Sized = TypeVar("_Sized", bound=Sized)


class Run:
    """Inputs pass through here to be counted: a check that tried none is a skip."""

    def __init__(self, options: Options, front: Front, user_code: Callable[[], UserCode | None]) -> None:
        self.options = options
        self.front = front
        self._user_code = user_code
        self._cases = 0
        self.matched: list[tuple[Path, str]] = []  # the snapshots that the check found unchanged

    @property
    def cases(self) -> int:
        return self._cases

    @property
    def user_code(self) -> UserCode:
        code = self._user_code()
        assert code, "the check must declare that it needs the user's code"
        return code

    def one(self, value: _T) -> _T:
        self._cases += 1
        return value

    def each(self, inputs: Iterable[_T]) -> Iterator[_T]:
        return map(self.one, inputs)

    def batch(self, inputs: _Sized) -> _Sized:
        self._cases += len(inputs)
        return inputs

    def search_texts(self, goes_wrong: Callable[[str], object]) -> str | None:
        from pytest_tokcheck.inputs.search import TEXTS

        return self.search(TEXTS, goes_wrong)

    def search_chats(self, goes_wrong: Callable[[list[dict[str, str]]], object]) -> list[dict[str, str]] | None:
        from pytest_tokcheck.inputs.search import CHATS

        return self.search(CHATS, goes_wrong)

    def search(self, strategy: "SearchStrategy[_T]", goes_wrong: Callable[[_T], object]) -> _T | None:
        """The smallest random input that goes wrong, if there is one."""
        from pytest_tokcheck.inputs.search import smallest

        def counted(value: _T) -> bool:
            return bool(goes_wrong(self.one(value)))

        return smallest(strategy, counted, examples=self.options.by_profile(15, 100, 1000), seed=self.options.seed)
