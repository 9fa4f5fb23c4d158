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

from pytest_tokcheck.config.options import SUITES
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.engine.laws import LAWS
from pytest_tokcheck.engine.needs import Cost, Need
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.faults import KINDS, Fault, Kind
from pytest_tokcheck.model.model import Model

CheckFunction = Callable[[Model, Run], Iterable[Fault]]

OnSkip = Callable[[Model, Skip], Fault | None]
_PACKAGE = "pytest_tokcheck.suites"
# In their suites, these name the cause of what the others would only see the effect of.
_FIRST: tuple[str, ...] = ("files.load", "template.renders", "generate.tied-head", "parity.vocabulary")
_FIRST += ("dryrun.class", "endpoint.answers", "endpoint.chat-prompt", "endpoint.raw-prompt")
# And these sum up what the others of their suites have named.
_LAST = ("endpoint.routes", "endpoint.route-replies", "endpoint.clients")


@dataclass(frozen=True)
class Check:
    id: str
    function: CheckFunction
    needs: frozenset[Need] = frozenset()
    cost: Cost = Cost.LIGHT
    # It reports a model that cannot be read. Every other check skips then.
    loads: bool = False
    # Whether its running satisfies --tokcheck-require. Reading a file's header shows nothing about a GPU runner.
    proves_suite: bool = True
    # Given the reason for a skip, it may give a finding instead.
    on_skip: OnSkip | None = None

    @property
    def suite(self) -> str:
        return self.id.partition(".")[0]

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in KINDS if kind.is_of(self.id)]

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""


_checks: dict[str, Check] = {}


def check(
    check_id: str,
    *needs: Need,
    cost: Cost = Cost.LIGHT,
    loads: bool = False,
    proves_suite: bool = True,
    on_skip: OnSkip | None = None,
) -> Callable[[CheckFunction], CheckFunction]:
    def register(function: CheckFunction) -> CheckFunction:
        _checks[check_id] = Check(check_id, function, frozenset(needs), cost, loads, proves_suite, on_skip)
        return function

    return register


@cache
def all_checks() -> dict[str, Check]:
    """Every check by its id, in running order."""
    if _PACKAGE not in sys.modules and importlib.util.find_spec(_PACKAGE) is None:
        _import_from_checkout()
    for module in pkgutil.walk_packages(importlib.import_module(_PACKAGE).__path__, f"{_PACKAGE}."):
        importlib.import_module(module.name)
    unknown = {entry.check_id for entry in LAWS} - _checks.keys()
    assert not unknown, f"a law names a check that does not exist: {unknown}"
    ordered = sorted(_checks.values(), key=lambda c: (SUITES.index(c.suite), _place_in_suite(c.id), c.id))
    return {entry.id: entry for entry in ordered}


def _place_in_suite(check_id: str) -> int:
    return -1 if check_id in _FIRST else _LAST.index(check_id) + 1 if check_id in _LAST else 0


def declared_keys() -> set[str]:
    kinds = ((entry.id, kind) for entry in all_checks().values() for kind in entry.kinds if kind.checks != ("*",))
    return {f"{check_id}/{kind.key}" for check_id, kind in kinds}


def loading_check() -> Check:
    return next(entry for entry in all_checks().values() if entry.loads)


def _import_from_checkout() -> None:
    """`python -m pytest` in a checkout imports this package from there, where suites/ is its sibling."""
    spec = importlib.util.spec_from_file_location(_PACKAGE, Path(__file__).parents[2] / "suites" / "__init__.py")
    assert spec and spec.loader
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])
