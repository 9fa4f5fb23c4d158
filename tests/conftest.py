import importlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.models import Shelf
from support.standins import stop_all

ROOT = Path(__file__).parent.parent
# Two workers share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# boto3 must never look for real credentials or a real service.
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_DEFAULT_REGION="us-east-1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")


def pytest_runtest_setup(item):
    if item.path.is_relative_to(ROOT / "tests"):
        importlib.import_module("support.preload")
    if item.get_closest_marker("slow") and not os.environ.get("TOKCHECK_SLOW"):
        pytest.skip("slow: set TOKCHECK_SLOW=1")
    if item.get_closest_marker("exhaustive") and os.environ.get("TOKCHECK_SLOW") != "all":
        pytest.skip("exhaustive: set TOKCHECK_SLOW=all")
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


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


@pytest.fixture
def checkout(tmp_path):
    """The files as they are now, committed to a repository of their own."""
    copy = tmp_path / "checkout"
    for name in ("pytest_tokcheck", "suites"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.fixture(autouse=True)
def _stop_the_stand_ins():
    yield
    stop_all()
