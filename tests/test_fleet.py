"""Many models in one run."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from support.models import CHATML
from support.running import run_pytest, users_environment
from zoo.data import CHAT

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


@contextmanager
def machines(*folders):
    with ExitStack() as stack:
        specs = []
        for folder in folders:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
            server = subprocess.Popen(command, cwd=folder, env=users_environment(), stdout=subprocess.PIPE)
            stack.callback(stack.enter_context(server).kill)
            server.stdout.readline()  # It is listening.
            specs += ["--tx", f"socket={address}//chdir={folder}"]
        yield ["-d", *specs]


@pytest.mark.slow
def test_socket_workers(fleet):
    with machines(fleet, fleet) as flags:
        assert_only_one_model_is_lost(run_pytest(fleet, *flags))


NOTE_THE_READER = """
import os
from pytest_tokcheck.training.readers import RowFile

read = RowFile.__iter__


def noting(self):
    with open("readers.txt", "a") as notes:
        print(self.path.name, os.getpid(), file=notes)
    return read(self)


RowFile.__iter__ = noting
"""


@pytest.mark.slow
def test_shards_on_several_machines_give_what_one_gives(make, tmp_path):
    make("smollm")
    sound = json.dumps({"messages": CHAT})
    leaking = json.dumps({"messages": [CHAT[0], CHAT[1] | {"content": "Yes.<|im_end|>"}]})
    (tmp_path / "rows").mkdir()
    for number, lines in enumerate([[sound] * 3, [sound, "{", leaking], [leaking, sound]]):
        (tmp_path / "rows" / f"train-{number}.jsonl").write_text("\n".join(lines))

    def said(*flags):
        given = ("--tokcheck-model=model", "--tokcheck-data=rows", "--tokcheck-report=report.json", "-k", "data.")
        checks = run_pytest(tmp_path, *given, *flags).report()["models"][0]["checks"]
        return {check["id"]: check["findings"] for check in checks}

    alone = said()
    assert "row 7 " in alone["data.content"][0]["input"]
    (tmp_path / "conftest.py").write_text(NOTE_THE_READER)
    with machines(tmp_path, tmp_path) as flags:
        assert said(*flags) == alone
    readers = [line.split() for line in (tmp_path / "readers.txt").read_text().splitlines()]
    assert (len(readers), len({process for _, process in readers})) == (3, 2)
