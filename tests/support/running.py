"""Run the product: through the runner in this process, or through a real pytest or command in another."""

import json
import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.reports.text import describe

# Each run is forked from a process that has imported the libraries, which saves it five seconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["support.preload"])
# Python 3.11 does not hand its module path to that process.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.getenv("PYTHONPATH")]))


def run_checks(model, pattern="*", *, home=None, **flags):
    """The results of the checks that match, by id."""
    flags = {name.replace("_", "-"): str(value) if isinstance(value, Path) else value for name, value in flags.items()}
    home = home or Path(str(model)).parent
    options = load_options({"model": [str(model)], "trust-settings": True, **flags}, home)
    runner, patterns = Runner(options), [pattern] if isinstance(pattern, str) else pattern
    try:
        return {
            i: runner.run(options.model[0], i, Front())
            for i in runner.check_ids()
            if any(fnmatch(i, p) for p in patterns)
        }
    finally:
        runner.close()


def run_check(model, check_id, **options):
    return run_checks(model, check_id, **options)[check_id]


def text_of(result):
    """All that the findings say, notes too."""
    fields = [(f.summary, f.input, f.expected, f.actual, f.cause, f.fix) for f in result.findings]
    return "\n".join([result.reason or "", *(text for row in fields for text in row)])


def problems(results, outcomes=("fail", "error")):
    return "\n\n".join(describe("", result) for result in results.values() if result.outcome in outcomes)


@dataclass
class Finished:
    status: int
    output: str
    folder: Path

    def report(self, name="report.json"):
        return json.loads((self.folder / name).read_text())

    def outcomes(self, model=0):
        return {check["id"]: check["outcome"] for check in self.report()["models"][model]["checks"]}


def run_pytest(folder, *arguments, env=None):
    return _fork("pytest", folder, arguments, env)


def run_command(folder, *arguments, env=None):
    return _fork("tokcheck", folder, arguments, env)


def users_environment():
    """Without the variables of the pytest that runs these tests: syrupy takes them for a worker's, and keeps quiet."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}


def _fork(program, folder, arguments, env):
    environment = users_environment() | {"COLUMNS": "160"} | (env or {})
    with tempfile.NamedTemporaryFile() as log:
        process = _processes.Process(
            target=_main, args=(program, folder, list(map(str, arguments)), environment, log.name)
        )
        process.start()
        process.join(300)
        process.kill()
        return Finished(process.exitcode, Path(log.name).read_text(errors="replace"), Path(folder))


def _main(program, folder, arguments, environment, log):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = [program, *arguments]
    if program == "pytest":
        import pytest

        # The libraries were imported before pytest could rewrite their plugins.
        sys.exit(int(pytest.main([*arguments, "-Wignore::pytest.PytestAssertRewriteWarning"])))
    from pytest_tokcheck.cli import main

    main()
