"""The list of checks. A check is a decorated function in suites/, whose docstring is its manual."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_tokcheck.options import SUITES
from pytest_tokcheck.results import Finding

if TYPE_CHECKING:
    from pytest_tokcheck.model import Model
    from pytest_tokcheck.run import Run

CheckFunction = Callable[["Model", "Run"], Iterable[Finding]]

_PACKAGE = "pytest_tokcheck.suites"
# Reports a model that cannot be read, so it runs first, and alone when that is so.
LOAD_CHECK = "files.load"
_FIRST = (LOAD_CHECK, "template.renders")


@dataclass(frozen=True)
class Check:
    id: str
    function: CheckFunction
    # Whether its running satisfies --tokcheck-require. Reading a file's header shows nothing about a GPU runner.
    proves_suite: bool = True

    @property
    def suite(self) -> str:
        return self.id.partition(".")[0]

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""


_checks: dict[str, Check] = {}


def check(check_id: str, *, proves_suite: bool = True) -> Callable[[CheckFunction], CheckFunction]:
    def register(function: CheckFunction) -> CheckFunction:
        _checks[check_id] = Check(check_id, function, proves_suite)
        return function

    return register


@cache
def all_checks() -> dict[str, Check]:
    """Every check by its id, in running order."""
    if _PACKAGE not in sys.modules and importlib.util.find_spec(_PACKAGE) is None:
        _import_from_checkout()
    for module in pkgutil.walk_packages(importlib.import_module(_PACKAGE).__path__, f"{_PACKAGE}."):
        importlib.import_module(module.name)
    ordered = sorted(_checks.values(), key=lambda c: (SUITES.index(c.suite), c.id not in _FIRST, c.id))
    return {entry.id: entry for entry in ordered}


def _import_from_checkout() -> None:
    """`python -m pytest` in a checkout imports this package from there, where suites/ is its sibling."""
    spec = importlib.util.spec_from_file_location(_PACKAGE, Path(__file__).parent.parent / "suites" / "__init__.py")
    assert spec and spec.loader
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])
