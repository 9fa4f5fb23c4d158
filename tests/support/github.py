"""A model's git repository, and the workflows' shell steps run as GitHub's runner does."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

from support.running import run_command, users_environment

ROOT = Path(__file__).parents[2]
WORKFLOWS = Path(".github/workflows")


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def start_repo(model):
    git(model.path, "init", "-q", "-b", "main")
    assert run_command(model.path, "init", "--source", ROOT).status == 0
    git(model.path, "add", ".")
    git(model.path, "commit", "-qm", "Start")
    return model


def merge(folder):
    """Commit the changes as a pull request, and check out its merge, as actions/checkout does."""
    for command in (
        "switch -qc change",
        "add .",
        "commit -qm Change",
        "switch -q --detach main",
        "merge --no-ff change",
    ):
        git(folder, *command.split())


def run_steps(folder, workflow, temp, *, install=False):
    """Run a workflow's shell steps as the runner does. Returns each one's exit status, the log and the summary."""
    temp.mkdir(exist_ok=True)
    files = {"GITHUB_PATH": temp / "path", "GITHUB_STEP_SUMMARY": temp / "summary.md"}
    for file in files.values():
        file.write_text("")
    statuses, log = [], ""
    document = yaml.safe_load((folder / WORKFLOWS / workflow).read_text())
    for step in document["jobs"]["check"]["steps"]:
        if "run" in step and "llama.cpp" not in step["name"] and (install or not step["name"].startswith("Install")):
            path = os.pathsep.join(
                [*files["GITHUB_PATH"].read_text().split(), str(Path(sys.executable).parent), os.environ["PATH"]]
            )
            env = users_environment() | {"PIP_COMPILE": "false"}
            env |= {name: value for name, value in document["env"].items() if "${{" not in value}
            env |= {**files, "RUNNER_TEMP": temp, "PATH": path, "TOKCHECK_SOURCE": install or ""}
            done = subprocess.run(
                ["bash", "-e", "-c", step["run"]], cwd=folder, env=env, capture_output=True, text=True
            )
            statuses.append(done.returncode)
            log += done.stdout + done.stderr
    return statuses, log, files["GITHUB_STEP_SUMMARY"].read_text()
