"""What every check is written with."""

from pytest_tokcheck.engine.laws import broken_laws, law
from pytest_tokcheck.engine.needs import Cost, Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.faults import Fault, Kind, Kinds
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.cases import Case

__all__ = ["Case", "Cost", "Fault", "Kind", "Kinds", "Model", "Need", "Run", "broken_laws", "check", "law"]
