"""Hard conditions: a kill in the middle of a write, a full disk, an ASCII locale, and damaged snapshots."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.snapshots.document import Section, dump, header, parse
from support.models import CHATML
from support.running import run_check, run_command, text_of, users_environment
from zoo.tokens import absurd_id

KILLED_WHILE_WRITING = """
import os, signal
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
from pytest_tokcheck.cli import main
main()
"""


@pytest.fixture
def template(tmp_path):
    (tmp_path / "t.jinja").write_text(
        CHATML.replace("assistant", "assistant 🦜") + "{{ messages[9].x.y if tools }}", encoding="utf-8"
    )
    assert run_check(tmp_path / "t.jinja", "snapshot.chats", snapshot_update=True).outcome == "pass"
    return tmp_path / "t.jinja"


def test_a_killed_update_leaves_the_old_snapshot(template, tmp_path):
    before = (tmp_path / "snapshots/t/chats.snap").read_bytes()
    template.write_text(CHATML)
    done = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_WRITING, "check", "t.jinja", "--snapshot-update"], cwd=tmp_path
    )
    assert done.returncode == -signal.SIGKILL
    assert (tmp_path / "snapshots/t/chats.snap").read_bytes() == before


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_says_so_and_loses_nothing(template, tmp_path, monkeypatch, code):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    before = {path.name: path.read_bytes() for path in (tmp_path / "snapshots/t").iterdir()}
    monkeypatch.setattr(os, "fsync", refuse)
    result = run_check(template, "snapshot.chats", snapshot_update=True)
    assert (result.outcome, os.strerror(code) in text_of(result)) == ("fail", True)
    assert {path.name: path.read_bytes() for path in (tmp_path / "snapshots/t").iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["-m", "pytest", "--tokcheck-model=t.jinja", "--tokcheck-report=r.json"],
        ["-c", "from pytest_tokcheck.cli import main; main()", "check", "t.jinja", "--report=r.json"],
    ],
    ids=["pytest", "command"],
)
def test_an_ascii_locale_and_a_crlf_checkout(template, tmp_path, command):
    for path in (template, tmp_path / "snapshots/t/chats.snap"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, env=env, capture_output=True)
    assert b"Traceback" not in done.stdout + done.stderr
    outcomes = {
        check["id"]: check["outcome"] for check in json.loads((tmp_path / "r.json").read_text())["models"][0]["checks"]
    }
    assert outcomes["snapshot.chats"] == "pass"
    assert "error" not in outcomes.values()


@settings(derandomize=True, database=None)
@given(
    st.sampled_from([1, 2]),
    st.lists(
        st.sampled_from(
            [header(), "# end of 1 section", "## a", "> {", '> "x"', "> [1]", "text", "", "<<<<<<< a", "\ufeff", "#"]
        )
    ),
)
def test_the_snapshot_parser_reads_or_names_the_damage(version, lines):
    try:
        sections = parse("\n".join([header(version), *lines]), "f.snap")
    except Unusable as damage:
        assert damage.file == "f.snap"
    else:
        assert parse(dump(sections), "f.snap") == sections


@settings(derandomize=True, database=None)
@given(st.text())
def test_any_input_survives_a_snapshot(text):
    sections = [Section("title", [text, {text: [text]}], ["line"])]
    assert parse(dump(sections), "f.snap") == sections


def test_a_report_never_takes_the_place_of_a_models_file(template, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    run = run_command(tmp_path, "check", "t.jinja", "--report=config.json")
    assert (run.status, "would overwrite" in run.output, (tmp_path / "config.json").read_text()) == (4, True, "{}")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config.json", "added_tokens_decoder", []),
        ("tokenizer_config.json", "tokenizer_class", 5),
        ("config.json", "model_type", ["llama"]),
        ("config.json", "vocab_size", "49152"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(make, file, key, value):
    said = text_of(run_check(make("smollm").edit(file, **{key: value}), "files.load"))
    assert [part for part in (file, key, repr(value)) if part not in said] == [], said


@pytest.mark.slow
def test_an_absurd_id_costs_no_memory(make):
    model = make("smollm")
    absurd_id(model)
    check = f"ulimit -d 4000000; {Path(sys.executable).parent / 'tokcheck'} check . --generate=never"
    run = subprocess.run(check, shell=True, cwd=model.path, env=users_environment(), capture_output=True, text=True)
    assert (run.returncode, "the id 4,000,000,000" in run.stdout) == (1, True), run.stdout + run.stderr
