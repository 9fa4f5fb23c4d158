"""check, show, explain and report."""

import json
import re
import subprocess
import sys

import pytest

from support.running import run_command


def test_check_runs_nothing_that_the_folder_brings(make):
    model = make("smollm").edit("generation_config.json", eos_token_id=0)
    for name in ("conftest.py", "serving.py"):
        model.write(name, "open('ran', 'w')\ndef truncate(chunks, stops): ...")
    model.write("pytest.ini", "[pytest]\naddopts = -p serving")
    model.write("tokcheck.toml", 'code = "serving.py"\nreport = "config.json"\ntrust-remote-code = true')
    config = model.read("config.json")
    assert run_command(model.path, "check", ".").status == 4
    model.remove("tokcheck.toml")
    run = run_command(model.path, "check", ".", "--profile", "quick", "--tokcheck-report=report.json")
    assert (run.status, run.outcomes()["stop.turn-end"]) == (1, "fail")
    assert "FAIL stop.turn-end  .\n" in run.output
    assert "\x1b" not in run.output
    assert not (model.path / "ran").exists()
    assert model.read("config.json") == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "./absent"], "does not exist"),
        (["check", "--unknown"], "No such option"),
        (["explain", "stop.turnend"], 'Did you mean "stop.turn-end"?'),
        (["show", "."], "either a TEXT or --chat"),
        (["show", ".", "x", "--ids", "1"], "either a TEXT or --chat"),
        (["report", "absent.json"], "absent.json cannot be read"),
        (["diff", ".@HEAD", "."], "no git repository"),
        (["fix", "org/model"], "is not a folder"),
    ],
)
def test_usage_errors(tmp_path, arguments, message):
    run = run_command(tmp_path, *arguments)
    assert (run.status, message in run.output, "Traceback" in run.output) == (4, True, False), run.output


@pytest.mark.parametrize("arguments", [["--help"], ["explain", "stop.turn-end"]])
def test_help_and_explain_import_nothing_heavy(arguments):
    code = "from pytest_tokcheck.cli import main; main()"
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", code, *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert not imported & {"torch", "transformers", "tokenizers", "numpy", "hypothesis", "huggingface_hub", "pytest"}


def test_show_has_both_views_only_when_they_differ(make):
    path = make("stock-smollm").path
    assert run_command(path, "show", ".", "a<|im_end|>").output.splitlines()[:2] == [
        "AutoTokenizer and tokenizer.json: 2 tokens",
        '  81 "a" | 2 "<|im_end|>"*',
    ]
    output = run_command(path, "show", ".", "a  12").output
    assert (output.count('81 "a"'), '\n  256 "··"\n' in output) == (1, True)
    assert "They differ from token 2 on" in output


MESSAGE = {"role": "user", "content": "Beef from Brazil"}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([MESSAGE]).encode(),
        json.dumps({"messages": [MESSAGE]}).encode("utf-16"),
        f"{json.dumps(MESSAGE)}\r\n\r\n".encode("utf-8-sig"),
    ],
    ids=["list", "request", "lines"],
)
def test_show_a_chat(make, content):
    output = run_command(
        make("stock-mistral").write("chat.json", content).path, "show", ".", "--chat", "chat.json"
    ).output
    assert '"<s>[INST]·Beef·from·Brazil[/INST]"' in output
    assert '1 "<s>"* | 3 "[INST]"* | 2507 "·Be"' in output


def test_report_merges_runs(tmp_path):
    def write(name, model, **outcomes):
        checks = [{"id": f"stop.{check}", "outcome": outcome, "later": 1} for check, outcome in outcomes.items()]
        (tmp_path / name).write_text(
            json.dumps({"format": 1, "versions": {}, "models": [{"model": model, "checks": checks}]})
        )

    write("a.json", "m", one="pass", two="skip")
    write("b.json", "m", one="warn", two="pass")
    write("c.json", "other", one="fail")
    run = run_command(tmp_path, "report", "a.json", "b.json", "c.json", "-o", "report.json", "-o", "all.html")
    assert (run.outcomes(0), run.outcomes(1)) == ({"stop.one": "warn", "stop.two": "pass"}, {"stop.one": "fail"})
    assert "other" in (tmp_path / "all.html").read_text()
    (tmp_path / "a.json").write_text('{"format": 2}')
    assert "has format 2" in run_command(tmp_path, "report", "a.json").output


def test_show_decodes_ids(make):
    path = make("smollm").path
    lines = run_command(path, "show", ".", "--ids", "tensor([[81, 2, -100]], device='cuda:0')").output.splitlines()
    assert lines[1] == '  81 "a" | 2 "<|im_end|>"* | -100 (no token)'
    assert lines[-2:] == ['Text: "a<|im_end|>"', 'With skip_special_tokens: "a"']
    run = run_command(path, "show", ".", "--ids", "1, two")
    assert (run.status, 'not "two"' in run.output) == (4, True)


@pytest.mark.slow
def test_a_healthy_run_fits_a_screen_and_verbose_shows_all(make):
    path = make("stock-smollm").path
    short, whole = (run_command(path, "check", ".", "--profile=quick", *flag).output for flag in ([], ["-v"]))
    assert len(short.splitlines()) <= 48
    assert "--tokcheck-data" in short
    assert "the model is not an adapter" not in short
    assert "the model is not an adapter" in whole.partition("== does not apply ==")[2]


@pytest.mark.slow
def test_a_token_cannot_start_a_workflow_command(make):
    model = make("smollm")
    model.edit("generation_config.json", eos_token_id=model.add_token("a\n::error::x", special=True))
    output = run_command(model.path, "check", ".", "--profile=quick", "-v").output
    assert "::error::x" in output
    assert not re.search(r"(?m)^\s*::", output)


def test_a_split_pattern_that_backtracks_is_named_once(make):
    split = {"type": "Split", "pattern": {"Regex": r"(\w+\s?)+!!|\w+"}, "behavior": "Isolated", "invert": False}
    model = make("smollm").edit("tokenizer.json", lambda data: data["pre_tokenizer"]["pretokenizers"].insert(0, split))
    checked = run_command(model.path, "check", ".", "-k", "round-trip or code-points or views")
    shown = run_command(model.path, "show", ".", "a" * 60)
    for run, status in ((checked, 1), (shown, 4)):
        assert (run.status, run.output.count("\nFix:") <= 1, "backtracks without end" in run.output) == (
            status,
            True,
            True,
        )
        assert not re.search("Traceback|as a bug", run.output)
