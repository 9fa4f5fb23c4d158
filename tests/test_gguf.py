"""A GGUF file alone as the model."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_tokcheck.backends.gguf_file import GgufFile
from support.gguf_export import write_gguf
from support.models import CHATML_IN_GO
from support.running import problems, run_check, run_checks, run_command, text_of

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not installed")
WITHOUT_LLAMA_CPP = {"PATH": os.defpath}


def export(model, **fields):
    folder = model.path.with_name(f"{model.path.name}-export")
    folder.mkdir(exist_ok=True)
    return write_gguf(model.path, folder / "m.gguf", weights=False, **fields)


@pytest.mark.slow
def test_a_sound_file_passes_with_its_modelfile_and_a_foreign_one_warns(make):
    gguf = export(make("smollm"))
    gguf.with_name("Modelfile").write_text(
        f'FROM ./m.gguf\r\nTEMPLATE """{CHATML_IN_GO}"""\r\nPARAMETER stop <|im_end|>\r\n'
    )
    results = run_checks(gguf.parent, profile="quick")
    assert not problems(results, ("fail", "warn", "error"))
    assert {results[check].outcome for check in ("stop.turn-end", "template.tools", "parity.chats")} == {"pass"}
    assert "--tokcheck-against" in results["tokens.round-trip"].reason

    gguf.with_name("Modelfile").write_text('FROM ./m.gguf\nTEMPLATE """[INST] {{ .Prompt }} [/INST]"""\n')
    assert "The Modelfile's template is another chat format's" in text_of(run_check(gguf, "parity.chats"))


def stop_ids_of_llama_cpp(gguf):
    said = subprocess.run(["llama-tokenize", "-m", gguf, "-p", "a"], capture_output=True, text=True, check=True).stderr
    return sorted(map(int, re.findall(r"EOG token\s*= (\d+)", said)))


@pytest.mark.slow
@needs_llama_cpp
def test_the_advice_for_a_missing_stop_id_makes_llama_cpp_stop(make):
    model = make("smollm").change_template("CLOSE", "<|done|>")
    done = model.add_token("<|done|>", special=True)
    gguf = export(model)
    # It also stops on <reponame> (4), which only matters to code completion.
    assert stop_ids_of_llama_cpp(gguf) == [*sorted(GgufFile(gguf).stop_ids), 4] == [0, 2, 4]
    (finding,) = run_check(gguf, "stop.turn-end").findings
    assert (finding.level, ".json" in finding.cause + finding.actual, finding.edits) == ("fail", False, ())
    program, *arguments = finding.fix.removeprefix("run: ").split()
    subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=gguf.parent, check=True)
    assert done in stop_ids_of_llama_cpp(gguf.with_name("mended.gguf"))


@pytest.mark.parametrize(
    ("env", "whose"),
    [pytest.param({}, "llama.cpp", marks=needs_llama_cpp), (WITHOUT_LLAMA_CPP, "transformers' reading of the GGUF")],
)
def test_show_says_whose_ids_they_are(make, env, whose):
    gguf = export(make("smollm"))
    run = run_command(gguf.parent, "show", "m.gguf", "Hello<|im_end|>", env=env)
    assert run.output.split() == f'{whose}: 2 tokens 19556 "Hello" | 2 "<|im_end|>"*'.split()


@pytest.mark.slow
@needs_llama_cpp
def test_diff_and_snapshots_see_another_split_pattern(make, tmp_path):
    old, new = export(make("smollm")), export(make("smollm", "new"), pre="llama-bpe")
    run = run_command(tmp_path, "diff", old, new)
    assert (run.status, "llama.cpp splits text into different ids" in run.output) == (1, True), run.output
    assert run_command(tmp_path, "check", old, "-k", "snapshot", "--snapshot-update").status == 0
    run = run_command(tmp_path, "check", new, "-k", "snapshot.texts")
    assert (run.status, "The ids of a text changed" in run.output) == (1, True), run.output
    run = run_command(tmp_path, "check", old, "-k", "snapshot", env=WITHOUT_LLAMA_CPP)
    assert (run.status, "holds the ids of llama.cpp" in run.output) == (1, True), run.output


@pytest.mark.parametrize(("content", "cause"), [(b"GGUF\3\0\0\0\7", "is cut short"), (b"", "is empty")])
def test_a_damaged_file_is_named(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    assert f"m.gguf {cause}" in problems(run_checks(tmp_path / "m.gguf"), ["fail"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "failing"), [("gpt-2", []), ("llama-spm", []), ("phi-3", ["template.messages"])])
def test_llama_cpps_own_files(corpus, tmp_path, name, failing):
    """Phi-3's first template drops the system message."""
    results = run_checks(corpus / "vectors" / f"ggml-vocab-{name}.gguf", home=tmp_path, profile="quick")
    assert [check for check, result in results.items() if result.failed] == failing
