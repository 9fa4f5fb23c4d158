"""What was asked for runs, on all of its input, or the run is red."""

import bz2
import gzip
import json
import lzma
import os
import shutil

import pyarrow
import pytest
from datasets import Dataset

from pytest_tokcheck import check
from support.gguf_export import write_gguf
from support.models import CHATML
from support.running import problems, run_check, run_checks, run_command, run_pytest, text_of
from zoo.data import CHAT

SOUND, UNANSWERED = (json.dumps({"messages": chat}).encode() + b"\n" for chat in (CHAT, CHAT[:1]))
CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
    "1": bytes,
}


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["-n2"]], ids=["alone", "xdist"])
def test_a_selection_of_skips_is_no_pass(make, tmp_path, more):
    make("smollm", "m")
    run = run_pytest(tmp_path, "--tokcheck-model=m", "-k", "endpoint.", "--junitxml=j.xml", *more)
    assert (run.status, "pass --tokcheck-endpoint" in run.output, "1 failed" in run.output) == (1, True, True)
    assert "Nothing was checked" in (tmp_path / "j.xml").read_text()


def test_the_other_fronts_agree(make, tmp_path, monkeypatch):
    make("smollm", "m")
    monkeypatch.chdir(tmp_path)
    assert run_command(tmp_path, "check", "m", "-k", "endpoint.").status == 1
    assert check("m", select="endpoint.").failed
    assert not check("m", select="endpoint. or files.load").failed


def test_a_check_that_is_named_runs(make, tmp_path):
    make("smollm", "m")
    run = run_pytest(tmp_path, "--tokcheck-model=m", "tokcheck::m::files.load", "tokcheck::m::generate.stops")
    assert (run.status, "You named generate.stops" in run.output) == (1, True)


def test_a_request_needs_a_model(tmp_path):
    (tmp_path / "test_mine.py").write_text("def test_mine(): pass")
    assert run_pytest(tmp_path, "--tokcheck-data=test_mine.py").status == 4


@pytest.mark.parametrize(
    ("flag", "selection", "words"),
    [
        ("--data=dta/train", "data.", "cannot be read from the Hub"),
        ("--code=serving.py", "user-code", "no chat template"),
        ("--against=other.model", "parity.", "other.model was not checked"),
    ],
)
def test_what_is_named_and_cannot_run(make, tmp_path, flag, selection, words):
    make("gpt2", "m")
    (tmp_path / "serving.py").write_text("from pytest_tokcheck.reference import encode_chat")
    (tmp_path / "other.model").write_text("IQ== 0\n")
    run = run_command(tmp_path, "check", "m", flag, "-k", f"files.load or {selection}", env={"HF_HUB_OFFLINE": "1"})
    assert (run.status, words in run.output) == (1, True), run.output


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/train.jsonl").write_bytes(SOUND)
    (tmp_path / "rows/README.md").write_text("Rows")
    return tmp_path / "rows"


@pytest.mark.slow
@pytest.mark.parametrize("ending", CODECS)
def test_each_shard_is_read(make, rows, ending):
    model, shard = make("smollm"), rows / f"more.jsonl.{ending}"
    shard.write_bytes(CODECS[ending](SOUND * 3))
    assert (problems(results := run_checks(model, "data.*", data=rows)), results["data.rows"].cases) == ("", 4)
    shard.write_bytes(CODECS[ending](UNANSWERED))
    assert shard.name in problems(run_checks(model, "data.*", data=rows))
    shard.write_bytes(CODECS[ending](SOUND * 3)[:-5])
    assert shard.name in problems(run_checks(model, "data.rows", data=rows))


@pytest.mark.parametrize("name", ["more.jsonl.7z", "more.xlsx", "gone.jsonl"])
def test_a_shard_that_cannot_be_read_is_named(make, rows, name):
    (rows / name).symlink_to("absent") if "gone" in name else (rows / name).write_bytes(b"7z\xbc\xaf\x27\x1c\0\4")
    assert name in problems(run_checks(make("smollm"), "data.rows", data=rows))


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_fails(make, tmp_path, has_index):
    model, folder = make("smollm"), tmp_path / "saved"
    Dataset.from_list([{"messages": CHAT}] * 6).save_to_disk(folder, num_shards=3)
    if not has_index:
        (folder / "state.json").unlink()
    assert run_check(model, "data.rows", data=folder).outcome == "pass"
    (folder / "data-00001-of-00003.arrow").unlink()
    assert "lacks data-00001-of-00003.arrow" in problems(run_checks(model, "data.rows", data=folder))
    assert "lacks saved/data-00001" in problems(run_checks(model, "data.rows", data="saved/*.arrow"))


def test_max_rows(make, rows):
    (rows / "train.jsonl").write_bytes(SOUND * 2 + UNANSWERED)
    results = run_checks(make("smollm"), "data.*", data=rows, max_rows=2)
    assert (problems(results), "first 2 rows" in text_of(results["data.rows"])) == ("", True)


@pytest.fixture
def ggufs(make, tmp_path):
    """A sound file, and one whose template drops the user's text."""
    model, folder = make("smollm").write("chat_template.jinja", CHATML), tmp_path / "export"
    folder.mkdir()
    write_gguf(model.path, folder / "a-Q4_K_M.gguf", weights=False)
    model.change_template("{{ message.content }}", "{{ message.content if message.role != 'user' }}")
    write_gguf(model.path, folder / "b-Q8_0.gguf", weights=False)
    return model.write("chat_template.jinja", CHATML), folder


@pytest.mark.slow
def test_each_gguf_of_a_folder_is_a_model(ggufs):
    _, folder = ggufs
    arguments = ("-k", "template.messages", "--profile=quick")
    run = run_command(folder.parent, "check", "export", *arguments)
    assert (run.status, "FAIL template.messages  export/b-Q8_0.gguf" in run.output) == (1, True), run.output
    shutil.copy(folder / "a-Q4_K_M.gguf", folder / "b-Q8_0.gguf")
    assert run_command(folder.parent, "check", "export", *arguments).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["b-Q8_0.gguf", "m-Q4_K_M-imatrix.gguf"])
def test_each_gguf_beside_the_original_is_compared(ggufs, name):
    model, folder = ggufs
    shutil.copy(folder / "a-Q4_K_M.gguf", model.path)
    assert run_check(model, "parity.chats").outcome == "pass"
    shutil.copy(folder / "b-Q8_0.gguf", model.path / name)
    assert name in problems(run_checks(model, "parity.chats"))


def test_a_gguf_is_known_by_its_content(ggufs):
    _, folder = ggufs
    renamed = (folder / "a-Q4_K_M.gguf").rename(folder / "m-Q4_K_M-imatrix.gguf")
    assert run_check(renamed, "files.load").outcome == "pass"
    first = renamed.rename(folder / "m-00001-of-00002.gguf")
    assert "m-00002-of-00002.gguf cannot be read" in problems(run_checks(first, "files.load"))


def test_a_gguf_that_was_not_pulled_is_not_green(make):
    model = make("smollm").write("m.gguf", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\n")
    assert "m.gguf is a Git LFS pointer" in problems(run_checks(model, "parity.reads"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not installed")
def test_a_recorded_snapshot_is_compared_or_fails(ggufs):
    folder, without = ggufs[1], {"PATH": os.defpath}
    arguments = ("check", "a-Q4_K_M.gguf", "-k", "snapshot.special")
    assert run_command(folder, *arguments, "--snapshot-update", env=without).status == 0
    assert "1 passed" in run_command(folder, *arguments).output
    assert run_command(folder, *arguments, "--snapshot-update").status == 0
    run = run_command(folder, *arguments, env=without)
    assert (run.status, "cannot be compared" in run.output, "llama-tokenize" in run.output) == (1, True, True)


def test_a_request_that_is_given_twice_is_refused(tmp_path):
    assert "given twice" in run_command(tmp_path, "check", ".", "--data=a.jsonl", "--data", "b.jsonl").output


def test_an_adapter_whose_base_cannot_be_reached_does_not_pass(make):
    model = make("smollm").remove("config.json").write("adapter_config.json", {"base_model_name_or_path": "/absent"})
    assert "cannot be reached" in run_check(model, "stop.turn-end").reason
