"""Many models in one run."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from support.models import CHATML
from support.running import run_pytest

# The second template kills whichever worker checks it, as a crash in native code would.
CRASH = """
import os

def pytest_runtest_protocol(item):
    if "::t2::" in item.nodeid:
        os._exit(9)
    open(f"{item.nodeid.split('::')[1]}.workers", "a").write(f"{os.getpid()}\\n")
"""


@pytest.fixture
def fleet(tmp_path):
    for number in range(6):
        (tmp_path / f"t{number}.jinja").write_text(CHATML)
    models = [f"t{number}.jinja" for number in range(6)]
    (tmp_path / "tokcheck.toml").write_text(f'model = {models}\nprofile = "quick"\nreport = "report.json"')
    (tmp_path / "conftest.py").write_text(CRASH)
    return tmp_path


def assert_only_one_model_is_lost(run):
    assert run.status == 1, run.output
    outcomes = [set(run.outcomes(number).values()) for number in range(6)]
    assert outcomes.pop(2) == {"error", "skip"}
    assert outcomes == [{"pass", "skip"}] * 5
    assert len({len(run.outcomes(number)) for number in range(6)}) == 1
    assert [len(set(file.read_text().split())) for file in run.folder.glob("*.workers")] == [1] * 5


@pytest.mark.slow
def test_local_workers(fleet):
    assert_only_one_model_is_lost(run_pytest(fleet, "-n2"))


def test_socket_workers(fleet):
    with ExitStack() as stack:
        specs = []
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
            command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
            server = stack.enter_context(subprocess.Popen(command, cwd=fleet, env=env, stdout=subprocess.PIPE))
            stack.callback(server.kill)
            server.stdout.readline()  # It is listening.
            specs += ["--tx", f"socket={address}//chdir={fleet}"]
        assert_only_one_model_is_lost(run_pytest(fleet, "-d", *specs))
