"""The whole path in a git repository: init, commit, break, read the report, update."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.running import run_command, run_pytest, users_environment
from zoo.weights import healthy_weights

ROOT = Path(__file__).parent.parent
WORKFLOWS = Path(".github/workflows")


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def repo(make):
    model = make("smollm")
    git(model.path, "init", "-q", "-b", "main")
    assert run_command(model.path, "init", "--source", ROOT).status == 0
    git(model.path, "add", ".")
    git(model.path, "commit", "-qm", "Start")
    return model


def run_steps(folder, workflow, temp, *, install=False):
    """Run a workflow's shell steps as the runner does. Returns each one's exit status, the log and the summary."""
    temp.mkdir(exist_ok=True)
    files = {"GITHUB_PATH": temp / "path", "GITHUB_STEP_SUMMARY": temp / "summary.md"}
    for file in files.values():
        file.write_text("")
    statuses, log = [], ""
    for step in yaml.safe_load((folder / WORKFLOWS / workflow).read_text())["jobs"]["check"]["steps"]:
        if "run" in step and (install or not step["name"].startswith("Install")):
            path = os.pathsep.join(
                [*files["GITHUB_PATH"].read_text().split(), str(Path(sys.executable).parent), os.environ["PATH"]]
            )
            env = users_environment() | {"PIP_COMPILE": "false"}
            env |= {**files, "RUNNER_TEMP": temp, "PATH": path, "TOKCHECK_SOURCE": install or ""}
            done = subprocess.run(
                ["bash", "-e", "-c", step["run"]], cwd=folder, env=env, capture_output=True, text=True
            )
            statuses.append(done.returncode)
            log += done.stdout + done.stderr
    return statuses, log, files["GITHUB_STEP_SUMMARY"].read_text()


def test_the_whole_path(repo, tmp_path):
    assert run_command(repo.path, "diff", "main", ".").status == 0
    repo.write("test_unrelated.py", "import a_module_that_the_runner_lacks")
    repo.change_template("message.reasoning_content + '</think>'", "message.reasoning_content + '</thought>'")

    statuses, log, summary = run_steps(repo.path, "tokcheck.yml", tmp_path / "runner")
    assert statuses == [0, 1, 0], log
    assert summary.startswith("## ❌ tokcheck: 1 check failed")
    row = next(line for line in summary.splitlines() if "reasoning in the last reply" in line)
    assert row.index("cover.</think>") < row.index("cover.</thought>")
    assert "::error file=snapshots/model/chats.snap,line=" in log
    assert re.search(r"::warning file=chat_template.jinja,line=\d\d,title=template.thinking", log)
    assert (tmp_path / "runner" / "tokcheck.html").exists()

    run = run_command(repo.path, "diff", ".@HEAD", ".")
    assert (run.status, "chats render differently" in run.output) == (1, True)

    repo.remove("test_unrelated.py")
    assert run_pytest(repo.path, "--snapshot-update", "-k", "snapshot").status == 0
    added, removed, name = git(repo.path, "diff", "--numstat", "snapshots").split()
    assert (name, added) == ("snapshots/model/chats.snap", removed)
    assert int(added) <= 16


def test_init_overwrites_nothing(repo):
    for name in ("tokcheck.toml", "snapshots/model/texts.snap", WORKFLOWS / "tokcheck.yml"):
        repo.write(name, (repo.path / name).read_text() + "# mine\n")
    repo.remove("snapshots/model/chats.snap")
    output = run_command(repo.path, "init").output
    assert "wrote snapshots/model/ (1 file)" in output
    assert git(repo.path, "diff", "--shortstat").strip() == "3 files changed, 3 insertions(+)"


def test_this_repository_uses_the_same_workflows():
    for template in (ROOT / "pytest_tokcheck/cli/workflows").iterdir():
        assert (ROOT / WORKFLOWS / template.name).read_text() == template.read_text().replace("@SOURCE@", ".")


def test_the_workflows_pass_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed")
    done = subprocess.run(["actionlint", *(ROOT / WORKFLOWS).iterdir()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_the_install_step(repo, checkout, tmp_path):
    statuses, log, summary = run_steps(repo.path, "tokcheck.yml", tmp_path / "runner", install=checkout)
    assert statuses == [0, 0, 0, 0], log
    assert summary.startswith("## ✅")


@pytest.mark.slow
def test_the_nightly_steps(repo, tmp_path):
    """Its install step is left out: it is the other one's, with gigabytes of CUDA."""
    statuses, log, summary = run_steps(repo.path, "tokcheck-nightly.yml", tmp_path / "runner")
    assert (statuses, "generate.required" in summary) == ([1, 0], True)
    assert run_pytest(healthy_weights(repo).path, "--snapshot-update", "-k", "snapshot").status == 0
    statuses, log, summary = run_steps(repo.path, "tokcheck-nightly.yml", tmp_path / "runner")
    assert statuses == [0, 0], log
    assert f"seed {log.partition('--tokcheck-seed=')[2].split()[0]}" in summary
