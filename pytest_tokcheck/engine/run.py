"""What one running check is given besides its model."""

from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from random import Random
from typing import TypeVar

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.user_code import UserCode, user_code_in
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.inputs import search
from pytest_tokcheck.inputs.texts import shortened

_T = TypeVar("_T")


_Sized = TypeVar("_Sized", bound=Sized)


class Run:
    """Inputs pass through here to be counted: a check that tried none is a skip."""

    def __init__(self, check_id: str, options: Options, front: Front) -> None:
        self.check_id = check_id
        self.options = options
        self.front = front
        self._cases = 0
        self.has_applied_laws = False
        self.matched: list[tuple[Path, str]] = []  # the snapshots that the check found unchanged

    @property
    def cases(self) -> int:
        return self._cases

    @property
    def user_code(self) -> UserCode:
        code = user_code_in(self.options.code)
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

    def search_texts(
        self, goes_wrong: Callable[[str], object], draw: Callable[[Random], str] = search.draw_text
    ) -> str | None:
        """A short random text that goes wrong, if one is found."""
        text = self.search(draw, goes_wrong)
        return text and shortened(text, goes_wrong)

    def search_chats(self, goes_wrong: Callable[[search.Messages], object]) -> search.Messages | None:
        messages = self.search(search.draw_chat, goes_wrong)
        return messages and search.shortened_chat(messages, goes_wrong)

    def search(self, draw: Callable[[Random], _T], goes_wrong: Callable[[_T], object]) -> _T | None:
        chance = Random(self.options.seed)
        drawn = (draw(chance) for _ in range(self.options.by_profile(15, 100, 1000)))
        return next(filter(goes_wrong, self.each(drawn)), None)
