"""A full disk is named, and a process that is ended leaves no file of ours behind."""

import os
import signal
import subprocess
import sys

import pytest

TERMINATED = """
import os, signal
from pytest_tokcheck.core.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "file").write_text("x")
    os.kill(os.getpid(), signal.SIGTERM)
"""
KILLED = """
import os, pathlib
from pytest_tokcheck.core.storage import write_atomically
os.fsync = lambda _: os.kill(os.getpid(), 9)
write_atomically(pathlib.Path("config.json"), "new")
"""
FULL = """
import resource, signal, sys
from pytest_tokcheck.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
main()
"""


@pytest.mark.parametrize(
    ("code", "number"), [(TERMINATED, signal.SIGTERM), (KILLED, signal.SIGKILL)], ids=["term", "kill"]
)
def test_a_signal(tmp_path, code, number):
    (tmp_path / "config.json").write_text("old")
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == -number
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"config.json": "old"}


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "status"), [(["check", ".", "-k", "reload"], 1), (["fix", "."], 4)])
def test_no_room_for_a_temporary_file(make, arguments, status):
    model = make("smollm").edit("generation_config.json", eos_token_id=0)
    done = subprocess.run([sys.executable, "-c", FULL, *arguments], cwd=model.path, capture_output=True, text=True)
    assert (done.returncode, "or set TMPDIR" in done.stdout + done.stderr) == (status, True), done.stderr
