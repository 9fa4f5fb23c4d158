"""Real pytest runs in temporary model repos."""

import gc
import re
import subprocess
import sys
import weakref
from xml.etree import ElementTree

import pytest

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.engine import registry
from pytest_tokcheck.engine.runner import Runner
from support.models import SMOLLM
from support.running import run_check, run_pytest

REPORT = "--tokcheck-report=report.json"
QUICK = ("--tokcheck-profile=quick", REPORT)


@pytest.fixture
def repo(make):
    return make("smollm")


@pytest.fixture
def broken(repo):
    (repo.path / "generation_config.json").write_text('{"eos_token_id": 0}')
    return repo


def test_without_a_model_nothing_changes_and_nothing_heavy_is_imported(tmp_path):
    heavy = [
        "transformers",
        "tokenizers",
        "torch",
        "jinja2",
        "numpy",
        "huggingface_hub",
        "pytest_tokcheck.engine.runner",
    ]
    (tmp_path / "test_own.py").write_text(f"import sys\ndef test_own(): assert not set({heavy}) & set(sys.modules)")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:huggingface_hub"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 passed in" in output
    assert "tokcheck" not in output


@pytest.mark.slow
def test_a_healthy_folder_passes_and_is_left_alone(repo):
    before = {path.name for path in repo.path.iterdir()}
    run = run_pytest(repo.path, "--tokcheck-model", ".", "-W", "error", "-rs")
    assert run.status == 0, run.output
    assert "record one with --snapshot-update" in run.output
    assert "SKIPPED [1] tokcheck::model: " in run.output  # and not our own source file
    assert {path.name for path in repo.path.iterdir()} - before == {".pytest_cache"}


def test_a_failure_reads_as_a_finding_and_not_as_a_traceback(broken):
    run = run_pytest(broken.path, "--tokcheck-model=.", "-k", "turn-end", "--junitxml=junit.xml", REPORT)
    assert run.status == 1
    assert (
        """_
FAIL stop.turn-end  .
Replies end in <|im_end|> (2), which does not stop generation.

  reply ends   ... 30 "."  2 "<|im_end|>"
  stop ids     0 "<|endoftext|>"   from generation_config.json
  generation_config.json:1 | {"eos_token_id": 0}

eos_token_id in generation_config.json lacks it.
The model will run on to the token limit and invent further turns.
Fix: in generation_config.json, set "eos_token_id": [0, 2]
More: tokcheck explain stop.turn-end
"""
        in run.output
    )
    (case,) = ElementTree.parse(broken.path / "junit.xml").iter("testcase")
    assert (case.get("name"), case[0].tag) == ("stop.turn-end", "failure")
    report = run.report()
    (check,) = report["models"][0]["checks"]
    assert (report["format"], report["models"][0]["model"], check["outcome"], check["cases"]) == (1, ".", "fail", 2)
    assert {"pytest-tokcheck", "transformers"} <= report["versions"].keys()
    assert {"level", "summary", "input", "expected", "actual", "cause", "fix"} <= check["findings"][0].keys()


def test_last_failed_runs_only_the_failure(broken):
    (broken.path / "test_own.py").write_text("def test_own(): pass")
    run_pytest(broken.path, "--tokcheck-model=.", "-k", "stop or own", *QUICK)
    run = run_pytest(broken.path, "--tokcheck-model=.", "--lf", "-v", *QUICK)
    assert run.outcomes() == {"stop.turn-end": "fail"}
    assert "tokcheck::model::stop.turn-end" in run.output


def test_the_users_autouse_fixtures_do_not_run_for_checks(repo):
    repo.write("conftest.py", "import pytest\n@pytest.fixture(autouse=True)\ndef database(): raise OSError")
    assert run_pytest(repo.path, "--tokcheck-model=.", "-k", "files.load").status == 0


def test_the_space_form_keeps_the_users_settings(repo, tmp_path):
    repo.write("pytest.ini", "[pytest]\npython_files = none.py")
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "pytest.ini").write_text("[pytest]\npython_files = own_*.py")
    (tmp_path / "project" / "own_one.py").write_text("def test_own(): pass")
    run = run_pytest(tmp_path / "project", "--tokcheck-model", "../model", "-k", "own or files.load", REPORT)
    assert f"rootdir: {tmp_path / 'project'}\n" in run.output
    assert "2 passed" in run.output
    assert run.report()["models"][0]["model"] == "../model"


def test_a_warning_passes_unless_the_run_is_strict(make):
    path, arguments = make("stock-smollm").path, ("--tokcheck-model=.", "-k", "files.views or snapshot.texts", *QUICK)
    run = run_pytest(path, *arguments, "-rA")
    assert (run.status, run.outcomes()) == (0, {"files.views": "warn", "snapshot.texts": "skip"})
    assert "1 warned" in run.output
    assert 'disagree on "a  12"' in run.output
    run = run_pytest(path, *arguments, "--tokcheck-strict")
    assert (run.status, run.outcomes()) == (1, {"files.views": "fail", "snapshot.texts": "fail"})


def test_acceptances_apply_and_go_stale(broken):
    broken.write("tokcheck.toml", 'model = "."\n[accept]\n"stop.turn-end" = "set per request"\nfiles.load = "old"')
    run = run_pytest(broken.path, "-k", "turn-end or files.load", REPORT)
    assert (run.status, run.outcomes()["stop.turn-end"]) == (0, "accepted")
    assert "set per request" in run.output
    assert "files.load passes, so its acceptance no longer applies" in run.output


def test_a_required_suite_that_ran_nothing_fails(repo):
    required = ("--tokcheck-require=generate", "--tokcheck-require=stop")
    run = run_pytest(repo.path, "--tokcheck-model=.", *required, "-k", "required", *QUICK)
    assert (run.status, run.outcomes()) == (1, {"generate.required": "fail", "stop.required": "pass"})
    assert "the folder has no weights" in run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokcheck-model=./absent"], "./absent does not exist"),
        (["--tokcheck-model=.", "--tokcheck-profile=fast"], "one of quick, standard, nightly, not 'fast'"),
        (["--tokcheck-model=.", "--tokcheck-code=absent.py"], "there is not a file"),
        (["--tokcheck-model=a/m", "--tokcheck-model=a/m@v2"], "would both record under snapshots/a--m"),
    ],
)
def test_usage_errors(tmp_path, arguments, message):
    run = run_pytest(tmp_path, *arguments)
    assert run.status == 4
    assert message in run.output
    assert len(run.output.strip().splitlines()) == 1


@pytest.mark.slow
def test_a_missing_model_among_several_is_one_failure_under_xdist(broken, tmp_path):
    broken.change_template("'OPENassistant", "raise_exception('\\ud800') + 'OPENassistant")
    models = ("--tokcheck-model=./absent", "--tokcheck-model=model")
    run = run_pytest(tmp_path, *models, "-n2", "--dist=loadgroup", "-k", "files.load or renders", REPORT)
    assert run.status == 1
    assert run.outcomes(0) == {"files.load": "fail", "template.renders": "skip"}
    assert run.outcomes(1) == {"files.load": "pass", "template.renders": "fail"}


OWN_TESTS = """
from hypothesis import given, settings
from pytest_tokcheck.strategies import chats, texts, whitespace

seen = []

def test_ids(tokcheck_tokenizer, tokcheck_snapshot):
    seen.append(tokcheck_tokenizer)
    assert tokcheck_tokenizer.encode("a b", add_special_tokens=False) == tokcheck_snapshot
    assert "one\\r\\ntwo" == tokcheck_snapshot

@settings(max_examples=5, deadline=None)
@given(texts(), whitespace(), chats())
def test_strategies(tokcheck_tokenizer, text, space, chat):
    assert tokcheck_tokenizer is seen[-1]
    assert space.isspace() and isinstance(text, str)
    assert chat[-1]["content"] in tokcheck_tokenizer.apply_chat_template(chat, tokenize=False)

def test_weights(tokcheck_model):
    assert tokcheck_model.config.vocab_size == 49152
"""


@pytest.mark.slow
def test_fixtures_run_once_for_each_model(make, tmp_path):
    make("smollm", "one").with_weights()
    make("mistral", "two")
    (tmp_path / "test_own.py").write_text(OWN_TESTS)
    arguments = ("--tokcheck-model=one", "--tokcheck-model=two", "-m", "tokcheck", "-k", "test_own")
    run = run_pytest(tmp_path, *arguments, "--snapshot-update")
    assert "5 passed, 1 skipped" in run.output, run.output
    assert (tmp_path / "snapshots/one/tests/test_own/test_ids.snap").read_text().endswith('81 "a"\n278 "·b"\n')
    assert run_pytest(tmp_path, *arguments).status == 0
    assert "3 skipped" in run_pytest(tmp_path).output


@pytest.mark.slow
def test_an_update_deletes_nothing(repo):
    kept = ["snapshots/model/README.md", "snapshots/model/generation.snap", "__snapshots__/test_gone.ambr"]
    for name in kept:
        (repo.path / name).parent.mkdir(parents=True, exist_ok=True)
        (repo.path / name).write_text("# serializer version: 1\n# name: test_gone\n  1\n# ---\n")
    run = run_pytest(repo.path, "--tokcheck-model=.", "--snapshot-update", *QUICK)
    assert "7 snapshots generated" in run.output, run.output
    assert all((repo.path / name).exists() for name in kept)
    repo.change_template("OPENtools", "OPENfunctions")
    run = run_pytest(repo.path, "--tokcheck-model=.", "-k", "snapshot", *QUICK)
    assert [check for check, outcome in run.outcomes().items() if outcome == "fail"] == ["snapshot.chats"]
    assert "\x1b" not in run.output


def test_a_model_is_freed_after_a_failure(broken, make, tmp_path):
    options = load_options({"model": [str(broken), str(make("gpt2", "other"))]}, tmp_path)
    runner = Runner(options)
    results = [runner.run(options.model[0], i, Front()) for i in ("stop.turn-end", "generate.stops")]
    tokenizer = weakref.ref(runner.model(options.model[0]).tokenizer.loaded.tokenizer)
    runner.model(options.model[1])
    gc.collect()
    assert [result.outcome for result in results] == ["fail", "skip"]
    assert tokenizer() is None


def test_a_check_that_breaks_is_an_error(repo, monkeypatch):
    monkeypatch.setitem(registry.all_checks(), "stop.turn-end", registry.Check("stop.turn-end", lambda *_: 1 / 0))
    result = run_check(repo, "stop.turn-end")
    assert (result.outcome, result.failed) == ("error", True)
    assert "ZeroDivisionError" in result.reason


def test_a_hub_revision_meets_the_same_name(tmp_path):
    run = run_pytest(tmp_path, f"--tokcheck-model={SMOLLM}@main", "-v", "-k", "files.load")
    assert "tokcheck::HuggingFaceTB--SmolLM2-135M-Instruct::files.load" in run.output
    assert run.status == 0


@pytest.mark.slow
def test_pytest_takes_the_node_ids_back(broken):
    broken.write("tokcheck.toml", 'model = "."').write("test_own.py", "def test_own(): pass")
    (printed,) = re.findall(r"(?m)^FAILED (\S+)", run_pytest(broken.path, "-k", "turn-end").output)
    assert run_pytest(broken.path, printed, REPORT).outcomes() == {"stop.turn-end": "fail"}
    assert "1 failed, 2 passed" in run_pytest(broken.path, printed, "test_own.py", "tokcheck::model::files.load").output
    assert "1 failed in" in run_pytest(broken.path, printed, "-n2").output
    for wrong, advice in (
        ("tokcheck::model::stop.turnend", "Did you mean"),
        ("tokcheck::m::files.load", "names: model"),
    ):
        run = run_pytest(broken.path, wrong)
        assert (run.status, advice in run.output) == (4, True)
