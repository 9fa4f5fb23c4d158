import os
from pathlib import Path

import pytest

from support.models import Shelf

# Two workers share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("TOKCHECK_SLOW"):
        pytest.skip("slow: set TOKCHECK_SLOW=1")


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "shelf"
    root.mkdir(exist_ok=True)
    return Shelf(root)


@pytest.fixture
def make(shelf, tmp_path):
    """A fresh copy of a family's folder."""
    return lambda family, name="model": shelf.copy(family, tmp_path / name)


@pytest.fixture(scope="session")
def corpus():
    if "TOKCHECK_CORPUS" not in os.environ:
        pytest.skip("set TOKCHECK_CORPUS to an unpacked corpus of vendor folders")
    return Path(os.environ["TOKCHECK_CORPUS"])
