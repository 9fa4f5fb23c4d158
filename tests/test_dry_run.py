"""The dry run on real folders, and what it must leave alone."""

import json
import shutil
import subprocess

import pytest
import torch

from pytest_tokcheck.backends import hollow
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.files.config import rotary_defaults
from support.running import problems, run_check, run_checks, run_command, text_of
from zoo.consumers import as_llava, other_python, with_card, with_gguf

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ANYTHING = ("fail", "warn", "error")


@pytest.mark.slow
def test_healthy_vendor_folders_are_really_run_and_get_no_finding(corpus, tmp_path):
    folders = [path.parent for path in sorted(corpus.glob("[mw]*/*/config.json")) if "broken" not in path.parent.name]
    folders = [path for path in folders if "auto_map" not in json.loads((path / "config.json").read_text())]
    for folder in folders:
        results = run_checks(folder, "dryrun.*", home=tmp_path, base="none")
        assert not problems(results, ANYTHING), folder
        assert "pass" in (results["dryrun.batch"].outcome, results["dryrun.processor"].outcome), folder
    assert len(folders) > 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "check"),
    [
        (SMOLVLM, "dryrun.processor"),
        ("openai/whisper-tiny", "dryrun.processor"),
        ("sentence-transformers/all-mpnet-base-v2", "dryrun.embedder"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "dryrun.embedder"),
        ("dslim/bert-base-NER", "dryrun.batch"),
        ("facebook/bart-large-mnli", "dryrun.batch"),
    ],
)
def test_hub_models_of_each_task_pass_without_their_weights(model, check, tmp_path):
    results = run_checks(model, ["dryrun.*", "files.labels", "files.setting-names"], home=tmp_path, base="none")
    assert not problems(results, ANYTHING)
    assert (results[check].outcome, results["dryrun.tensors"].outcome) == ("pass", "pass"), results[check].reason


def test_an_error_without_a_control_is_a_skip(make, monkeypatch):
    def fails(*_):
        raise RuntimeError("a fault of the stand-in")

    monkeypatch.setattr(hollow, "_embed", fails)
    result = run_check(make("smollm").edit("config.json", num_hidden_layers=1), "dryrun.batch")
    assert (result.outcome, "no change to the files" in result.reason) == ("skip", True)


def test_a_dry_run_leaves_the_random_state_alone(make):
    model, before = make("smollm").edit("generation_config.json", do_sample=True), torch.get_rng_state()
    assert run_check(model, "dryrun.batch").outcome == "pass"
    assert torch.equal(torch.get_rng_state(), before)


def test_generate_never_turns_it_off(make):
    results = run_checks(make("smollm"), "dryrun.*", generate="never")
    assert {result.outcome for result in results.values()} == {"skip"}


def test_code_that_comes_with_the_model_is_not_run(make, tmp_path):
    model = as_llava(make("smollm")).write("own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    model.edit("processor_config.json", processor_class="Own", auto_map={"AutoProcessor": "own.Own"})
    model.write("modules.json", [{"path": "", "type": "own.Own"}])
    with_card(model, f"x=open({str(tmp_path / 'ran')!r}, 'w')")
    results = run_checks(model, ["dryrun.*", "template.card"])
    assert (results["dryrun.embedder"].outcome, (tmp_path / "ran").exists()) == ("skip", False)


@pytest.mark.skipif(not shutil.which("llama-fit-params"), reason="needs llama.cpp")
def test_llama_cpp_names_what_the_header_does_not_show(make):
    result = run_check(with_gguf(make("smollm"), head_dim=16), "dryrun.gguf")
    assert (result.outcome, "Its loader says" in text_of(result)) == ("fail", True)


@pytest.mark.slow
def test_another_python_shows_the_ids_and_prompts_that_differ(make):
    model = make("stock-smollm")
    model.edit("tokenizer_config.json", chat_template="{{ messages[0].content }}{{ messages[0].keys() | length }}")
    results = run_checks(model, "parity.*", profile="quick", **other_python())
    assert not problems(results)
    ran = [check for check in ("ids", "chats", "decoding", "configs", "vocabulary") if results[f"parity.{check}"].cases]
    assert len(ran) == 5
    assert "transformers 4.57" in text_of(results["parity.ids"])


@pytest.mark.slow
def test_the_rotary_defaults_are_those_of_transformers_4():
    code = "import sys, transformers as t; print([int(t.CONFIG_MAPPING[n]().rope_theta) for n in sys.argv[1:]])"
    names = [name for name in rotary_defaults() if "neox" not in name]
    python = other_python()["against"][0].removeprefix("python:")
    assert json.loads(subprocess.check_output([python, "-c", code, *names])) == [rotary_defaults()[n] for n in names]


def test_a_python_that_is_not_there_is_a_usage_error(make):
    with pytest.raises(UsageError, match="there is no Python"):
        run_checks(make("smollm"), against=["python:nowhere/python"])


def test_settings_of_a_stranger_start_no_python(make):
    model = make("smollm").write("tokcheck.toml", 'against = ["python:python"]')
    run = run_command(model.path, "check", ".")
    assert (run.status, "--tokcheck-trust-settings" in run.output) == (4, True)
