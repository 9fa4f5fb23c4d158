"""Checks for the layer between text and a language model. docs/api.md lists what is public."""

from typing import TYPE_CHECKING

from pytest_tokcheck.backends.private import keep_from_rewriting

if TYPE_CHECKING:
    from pytest_tokcheck.api import Report, check, check_trainer

keep_from_rewriting(__name__)

__all__ = ["Report", "check", "check_trainer"]


def __getattr__(name: str) -> object:
    """pytest imports this package in every project, and `reference` runs in servers, so nothing loads until asked."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pytest_tokcheck import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
