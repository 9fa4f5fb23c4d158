"""Worker processes change how long a run takes, and nothing else. These runs start afresh, as a user's do."""

import json
import subprocess
import sys

import psutil
import pytest

from support.running import run_checks, users_environment

WATCHING = """
import sys
def pytest_unconfigure():
    print("imported:", sorted({"torch", "transformers"} & sys.modules.keys()))
"""
KILLING = """
import multiprocessing
def pytest_runtestloop():
    workers = multiprocessing.active_children()
    print("killed:", bool(workers))
    for worker in workers:
        worker.kill()
"""
EIGHT_CORES = """
import multiprocessing, os
os.sched_getaffinity = lambda _: set(range(8))
def pytest_runtestloop():
    print("workers:", len(multiprocessing.active_children()))
"""
DYING = """
import os, psutil
def pytest_runtestloop():
    open("pids", "w").write(" ".join(str(worker.pid) for worker in psutil.Process().children()))
    os.kill(os.getpid(), 9)
"""
COUNTING = """
import weakref
from pytest_tokcheck.tokenizing.tokenizer import Tokenizer
alive, build = weakref.WeakSet(), Tokenizer.load
def counted(self, *args):
    with open("alive", "a") as log:
        log.write(str(len(set(alive) - {self})))
    alive.add(self)
    return build(self, *args)
Tokenizer.load = counted
"""
REGISTERING = """
import transformers
def refuse(*args, **kwargs):
    raise ValueError("the user's own loader")
transformers.AutoTokenizer.from_pretrained = refuse
"""


def run(model, conftest, *arguments):
    (model.path.parent / "conftest.py").write_text(conftest)
    command = [sys.executable, "-m", "pytest", "--tokcheck-model=model", "--tokcheck-report=report.json", *arguments]
    return subprocess.run(
        command, cwd=model.path.parent, env=users_environment(), capture_output=True, text=True, timeout=200
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conftest", "sign"),
    [(WATCHING, "imported: []"), pytest.param(KILLING, "killed: True", marks=pytest.mark.slow)],
    ids=["at work", "killed"],
)
def test_the_results_are_those_of_one_process(make, conftest, sign):
    model = make("mistral")
    run_checks(model, "snapshot.*", snapshot_update=True)
    model.edit("generation_config.json", eos_token_id=0)
    done = run(model, conftest)
    assert (done.returncode, sign in done.stdout, "6 snapshots passed" in done.stdout) == (1, True, True), done.stdout
    shared = json.loads((model.path.parent / "report.json").read_text())["models"][0]["checks"]
    alone = json.loads(json.dumps([result.to_dict() for result in run_checks(model).values()]))
    assert [check | {"seconds": 0} for check in shared] == [check | {"seconds": 0} for check in alone]
    assert next(check["outcome"] for check in shared if check["id"] == "stop.strings") == "pass"


@pytest.mark.slow
def test_they_go_on_from_model_to_model_and_hold_one(make, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(COUNTING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    make("mistral", "other").write("tokenizer.json", "{")
    make("smollm", "third").edit("generation_config.json", eos_token_id=0)
    model = make("smollm")
    done = run(model, WATCHING, "--tokcheck-model=other", "--tokcheck-model=third", "--tokcheck-profile=quick")
    models = json.loads((model.path.parent / "report.json").read_text())["models"]
    failed = [[check["id"] for check in each["checks"] if check["outcome"] in ("fail", "error")] for each in models]
    assert (failed, "imported: []" in done.stdout) == ([[], ["files.load"], ["stop.turn-end"]], True), done.stdout
    assert set((tmp_path / "alive").read_text()) == {"0"}


@pytest.mark.slow
def test_more_cores_get_more_workers(make):
    model = make("mistral")
    done = run(model, EIGHT_CORES, "--tokcheck-profile=quick")
    assert (done.returncode, "workers: 4" in done.stdout) == (0, True), done.stdout
    shared = json.loads((model.path.parent / "report.json").read_text())["models"][0]["checks"]
    alone = run_checks(model, profile="quick").values()
    assert [(c["outcome"], c["cases"]) for c in shared] == [(r.outcome, r.cases) for r in alone]


def test_they_end_with_a_run_that_is_killed(make):
    model = make("smollm")
    run(model, DYING)
    pids = list(map(int, (model.path.parent / "pids").read_text().split()))
    _, alive = psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=60)
    assert pids
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_what_python_prints_as_it_starts_does_no_harm(make, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Telemetry enabled', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = run(make("smollm"), WATCHING, "--tokcheck-profile=quick")
    assert (done.returncode, "imported: []" in done.stdout) == (0, True), done.stdout


@pytest.mark.slow
def test_what_a_conftest_does_to_transformers_counts(make):
    assert "the user's own loader" in run(make("smollm"), REGISTERING).stdout


SCRIPT = """
import multiprocessing, os, sys
import pytest_tokcheck
open("starts", "a").write("x")
environment = dict(os.environ)
report = pytest_tokcheck.check("model", profile="quick")
multiprocessing.set_start_method("fork")
print(report.failed, "transformers" in sys.modules, environment == os.environ, multiprocessing.active_children())
"""


@pytest.mark.slow
def test_they_run_neither_the_users_script_nor_the_current_folders_modules(make, tmp_path):
    make("smollm")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/gate.py").write_text(SCRIPT)
    for name in ("multiprocessing", "pickle", "transformers"):
        (tmp_path / f"{name}.py").write_text("open('starts', 'a').write('imported')")
    done = subprocess.run([sys.executable, "scripts/gate.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr, (tmp_path / "starts").read_text()) == ("False False True []\n", "", "x")
