"""Optional dependencies."""

from importlib.util import find_spec

from pytest_tokcheck.core.errors import Skip


def need(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise Skip(f'{module} is not installed: pip install "pytest-tokcheck[{extra}]"')
