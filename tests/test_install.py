"""The package as users get it."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.running import users_environment

ROOT = Path(__file__).parent.parent


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=users_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_wheel_and_a_git_url_work_without_torch(checkout, make, tmp_path):
    model = make("stock-smollm")
    # In the model's repo, where a plugin that adds its suites to the test paths would collect nothing.
    venv = model.path / ".venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "wheel", "--no-deps", "-w", tmp_path / "wheels", checkout)
    before = {path.name for path in model.path.iterdir()}
    for source in (*(tmp_path / "wheels").iterdir(), f"git+{checkout.as_uri()}"):
        run(venv / "bin/pip", "uninstall", "-y", "pytest-tokcheck")
        run(venv / "bin/pip", "install", "--no-compile", "-c", ROOT / ".ci/constraints.txt", source)
        output = run(venv / "bin/pytest", "--tokcheck-model", ".", "--snapshot-update", cwd=model.path)
        assert 'torch is not installed: pip install "pytest-tokcheck[generate]"' in output
        assert "7 snapshots" in output
        assert "stop id" in run(venv / "bin/tokcheck", "explain", "stop.turn-end")
        assert {path.name for path in model.path.iterdir()} - before == {"snapshots", ".pytest_cache"}


def test_the_suites_are_found_when_a_checkout_shadows_the_install(checkout):
    # -S leaves out the finder of an editable install, which a wheel does not have.
    code = (
        f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})\n"
        "from pytest_tokcheck.engine.registry import all_checks\n"
        "print(all_checks()['files.load'].function.__code__.co_filename)"
    )
    assert run(sys.executable, "-S", "-c", code, cwd=checkout).startswith(str(checkout / "suites"))


def test_every_package_is_listed():
    folders = [
        path.parent.relative_to(ROOT)
        for top in ("pytest_tokcheck", "suites")
        for path in (ROOT / top).rglob("__init__.py")
    ]
    listed = (ROOT / "pyproject.toml").read_text()
    assert [folder for folder in folders if f'{".".join(folder.parts)}",' not in listed] == []
