"""A run that checked nothing, or was cut short, does not look like a pass."""

import json

import pytest

from support.models import CHATML
from support.running import run_check, run_checks, run_command, run_pytest, text_of

REPORTS = ("report.json", "report.md", "report.html")
FLAGS = [f"--tokcheck-report={name}" for name in REPORTS]
INTERRUPTING = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
def truncate(chunks, stops):
    signal.raise_signal(signal.SIGINT)
"""


def run_front(front, folder, model, *arguments):
    if front == "pytest":
        return run_pytest(folder, f"--tokcheck-model={model}", *arguments)
    return run_command(folder, "check", model, *arguments)


def assert_incomplete(folder, why):
    assert why in json.loads((folder / "report.json").read_text())["incomplete"]
    for name in REPORTS[1:]:
        text = (folder / name).read_text()
        assert "tokcheck: incomplete" in text
        assert "nothing failed" not in text


@pytest.fixture
def template(tmp_path):
    (tmp_path / "t.jinja").write_text(CHATML)
    return tmp_path / "t.jinja"


@pytest.mark.parametrize("key", ["files.load", "files.load/unusable"])
def test_a_model_that_does_not_load_cannot_be_accepted(make, key):
    model = make("smollm").write("tokenizer.json", "{").write("tokcheck.toml", f'accept = {{ "{key}" = "later" }}')
    run = run_command(model.path, "check", ".")
    assert (run.status, "nothing else was checked" in run.output, "your reason" in run.output) == (1, True, False)


@pytest.mark.parametrize("front", ["pytest", "command"])
def test_an_interrupted_run_says_so(template, tmp_path, front):
    (tmp_path / "serving.py").write_text(INTERRUPTING)
    assert run_front(front, tmp_path, "t.jinja", "--tokcheck-code=serving.py", *FLAGS).status in (2, 130)
    assert_incomplete(tmp_path, "the run was interrupted after")
    assert "incomplete" in run_command(tmp_path, "report", "report.json").output


def test_a_run_that_stops_at_its_first_failure_says_so(template, tmp_path):
    template.write_text("{% if")
    assert "the run stopped after" in run_front("pytest", tmp_path, "t.jinja", "-x", *FLAGS).report()["incomplete"]


@pytest.mark.parametrize("front", ["pytest", "command"])
@pytest.mark.parametrize("mistake", ["--tokcheck-profile=fast", "--no-such-flag", "-k=stop and", "settings", "model"])
def test_a_usage_error_leaves_no_green_report(template, tmp_path, front, mistake):
    assert run_front(front, tmp_path, "t.jinja", "-k", "renders", *FLAGS).status == 0
    assert "nothing failed" in (tmp_path / "report.md").read_text()
    if mistake == "settings":
        (tmp_path / "tokcheck.toml").write_text("profil = 'quick'")
    elif mistake == "model":
        template.unlink()
    assert run_front(front, tmp_path, "t.jinja", *[mistake] * mistake.startswith("-"), *FLAGS).status == 4
    assert_incomplete(tmp_path, "")


def test_only_our_own_report_is_retired_and_only_by_a_run(template, tmp_path):
    run_front("pytest", tmp_path, "t.jinja", "-k", "renders", *FLAGS)
    (tmp_path / "report.md").write_text("My notes")
    for option in ("--collect-only", "--help", "--markers"):
        assert "incomplete" not in run_front("pytest", tmp_path, "t.jinja", option, *FLAGS).report()
    run_front("pytest", tmp_path, "t.jinja", "--tokcheck-seed=x", *FLAGS)
    assert (tmp_path / "report.md").read_text() == "My notes"


def test_a_baseline_that_no_model_uses_is_named(template, tmp_path):
    assert run_command(tmp_path, "check", "t.jinja", "--snapshot-update").status == 0
    template.rename(tmp_path / "new.jinja")
    run = run_command(tmp_path, "check", "new.jinja", "--report=report.json")
    assert "uses the baseline snapshots/t." in run.output
    assert run.report()["unused_baselines"] == ["t"]
    (tmp_path / "tokcheck.toml").write_text('model = ["t.jinja", "new.jinja"]')
    assert "snapshots/t" not in run_command(tmp_path, "check", "new.jinja").output


@pytest.mark.parametrize(
    ("front", "selection"),
    [
        ("pytest", ["-k", "snapshot.generation"]),
        ("pytest", ["tokcheck::t::snapshot.generation"]),
        ("pytest", ["-n2", "-k", "snapshot.generation"]),
        ("command", ["-k", "snapshot.generation"]),
    ],
)
def test_no_selection_leaves_a_requirement_out(template, tmp_path, front, selection):
    run = run_front(front, tmp_path, "t.jinja", *selection, "--tokcheck-require=generate", FLAGS[0])
    assert (run.status, run.outcomes()) == (1, {"snapshot.generation": "skip", "generate.required": "fail"})


@pytest.mark.parametrize("kept", [slice(None, 3), slice(None, -1), slice(1, None)], ids=["head", "no end", "no first"])
def test_a_snapshot_that_lost_whole_sections(template, tmp_path, kept):
    run_check(template, "snapshot.chats", snapshot_update=True)
    path = tmp_path / "snapshots/t/chats.snap"
    header, *blocks = path.read_text().rstrip().split("\n\n")
    path.write_text("\n\n".join([header, *blocks[kept]]) + "\n")
    result = run_check(template, "snapshot.chats")
    assert (result.outcome, "last line" in text_of(result)) == ("fail", True)


OWN_TESTS = """
import pytest
from tokenizers import normalizers

@pytest.fixture(scope="module")
def padded(tokcheck_tokenizer):
    tokcheck_tokenizer.pad_token = "<|endoftext|>"
    return tokcheck_tokenizer

def observed(tokenizer):
    backend = tokenizer.backend_tokenizer
    return tokenizer.chat_template, tokenizer.eos_token, len(tokenizer), backend.encode("Hello new<x>").ids

seen = []

def test_changes_it(padded):
    seen.append(observed(padded))
    padded.chat_template, padded.eos_token = "x", "<|endoftext|>"
    padded.add_tokens(["<x>"])
    padded.backend_tokenizer.normalizer = normalizers.Lowercase()
    padded("Hello new", truncation=True, max_length=1)

def test_sees_no_change(padded):
    assert [observed(padded), padded.pad_token] == [*seen, "<|endoftext|>"]

def test_fails(tokcheck_tokenizer):
    assert tokcheck_tokenizer.encode("a") == [7]
"""


def test_own_tests_do_not_leak_and_are_in_the_report(make):
    model = make("smollm").write("test_own.py", OWN_TESTS)
    run = run_pytest(model.path, "--tokcheck-model=.", "-k", "test_own", *FLAGS)
    assert run.outcomes() == {
        "test_own.py::test_changes_it": "pass",
        "test_own.py::test_sees_no_change": "pass",
        "test_own.py::test_fails": "fail",
    }, run.output
    markdown = (model.path / "report.md").read_text()
    assert ("1 check failed" in markdown, "assert [81] == [7]" in markdown) == (True, True)


@pytest.mark.parametrize("front", [run_command, run_pytest])
def test_a_model_that_does_not_load_fails_under_any_selection(make, front):
    model = make("smollm").write("tokenizer.json", "{")
    arguments = ("check", ".") if front is run_command else ("--tokcheck-model=.",)
    run = front(model.path, *arguments, "-k", "template or stop", "--tokcheck-report=report.json")
    assert run.status == 1
    assert list(run.outcomes().values()).count("fail") == 1
    assert "tokenizer.json" in run.output


def test_an_accepted_finding_absorbs_no_other(make):
    model = make("smollm").write("generation_config.json", {"eos_token_id": 500})
    accepted = run_checks(model, "[fs][it][lo]*", accept={"files.config-ids": "Known."})
    assert (accepted["files.config-ids"].outcome, accepted["stop.turn-end"].outcome) == ("accepted", "fail")


def test_the_baseline_of_a_renamed_folder_is_named_though_the_settings_name_it(tmp_path):
    (tmp_path / "a.jinja").write_text(CHATML)
    (tmp_path / "tokcheck.toml").write_text('names = { "./a.jinja" = "prod" }')
    assert run_command(tmp_path, "check", "./a.jinja", "-k", "snapshot", "--snapshot-update").status == 0
    (tmp_path / "a.jinja").rename(tmp_path / "b.jinja")
    assert "snapshots/prod" in run_command(tmp_path, "check", "./b.jinja", "-k", "snapshot").output


def test_what_a_modules_fixture_changes_ends_with_the_module(make):
    fixture = """
import pytest
@pytest.fixture(scope="module")
def left(tokcheck_tokenizer):
    tokcheck_tokenizer.padding_side = "left"
@pytest.mark.parametrize("again", [0, 1])
def test_a(left, tokcheck_tokenizer, again):
    assert tokcheck_tokenizer.padding_side == "left"
"""
    other = 'def test_b(tokcheck_tokenizer):\n    assert tokcheck_tokenizer.padding_side == "right"'
    model = make("smollm").write("test_a.py", fixture).write("test_b.py", other)
    run = run_pytest(model.path, "--tokcheck-model=.", "-k", "test_a or test_b")
    assert "3 passed" in run.output, run.output


@pytest.mark.parametrize("front", ["pytest", "command"])
@pytest.mark.parametrize("ending", ["no value", "killed"])
def test_no_green_report_outlives_a_run_that_never_starts(template, tmp_path, front, ending):
    assert run_front(front, tmp_path, "t.jinja", "-k", "renders", *FLAGS).status == 0
    (tmp_path / "serving.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGKILL)")
    last = "--tokcheck-profile" if ending == "no value" else "--tokcheck-code=serving.py"
    assert run_front(front, tmp_path, "t.jinja", *FLAGS, last).status in (4, -9)
    assert_incomplete(tmp_path, "")


@pytest.mark.parametrize("front", [run_pytest, lambda folder, *more: run_command(folder, "check", *more)])
def test_nor_one_that_settings_name_which_do_not_parse(template, tmp_path, front):
    settings = f'model = "t.jinja"\nreport = {json.dumps(REPORTS)}\n'
    (tmp_path / "tokcheck.toml").write_text(settings)
    assert front(tmp_path, "-k", "renders").status == 0
    (tmp_path / "tokcheck.toml").write_text(f"{settings}profile = quick")
    assert front(tmp_path).status == 4
    assert_incomplete(tmp_path, "")


def test_nor_that_of_a_comparison(template, tmp_path):
    assert run_command(tmp_path, "diff", "t.jinja", "t.jinja", *FLAGS).status == 0
    assert run_command(tmp_path, "diff", "t.jinja", "t.jinja", *FLAGS, "--profile", "quik").status == 4
    assert_incomplete(tmp_path, "")
