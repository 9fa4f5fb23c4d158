"""The whole path in a git repository: init, commit, break, read the report, update."""

import re
import shutil
import subprocess

import pytest

from support.github import ROOT, WORKFLOWS, git, merge, run_steps, start_repo
from support.running import run_command, run_pytest
from zoo.weights import healthy_weights


@pytest.fixture
def repo(make):
    return start_repo(make("smollm"))


@pytest.mark.slow
def test_the_whole_path(repo, tmp_path):
    repo.write("test_unrelated.py", "import a_module_that_the_runner_lacks")
    repo.change_template("message.reasoning_content + '</think>'", "message.reasoning_content + '</thought>'")
    merge(repo.path)

    statuses, log, summary = run_steps(repo.path, "tokcheck.yml", tmp_path / "runner")
    assert statuses == [0, 1, 0], log
    assert "The snapshots do not match" in summary.splitlines()[2]
    row = next(line for line in summary.splitlines() if line.startswith("| `reasoning in the last reply"))
    assert row.index("cover.</think>") < row.index("cover.</thought>")
    assert "::error file=snapshots/model/chats.snap,line=" in log
    assert re.search(r"::warning file=chat_template.jinja,line=\d\d,title=template.thinking", log)
    assert (tmp_path / "runner" / "tokcheck.html").exists()

    repo.remove("test_unrelated.py")
    assert run_pytest(repo.path, "--snapshot-update", "-k", "snapshot").status == 0
    added, removed, name = git(repo.path, "diff", "--numstat", "snapshots").split()
    assert (name, added) == ("snapshots/model/chats.snap", removed)
    assert int(added) <= 24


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


@pytest.mark.exhaustive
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
