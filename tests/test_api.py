"""`pytest_tokcheck.check`, on folders and on objects in memory."""

import json
import os
import random
import subprocess
import sys
import threading
import warnings
from copy import deepcopy

import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pytest_tokcheck import Report, check
from support.running import run_command, run_pytest
from zoo.weights import healthy_weights


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def failures(report):
    return [finding.key for finding in report.findings if finding.level == "fail"]


def outcomes(report):
    return {result["id"]: result["outcome"] for result in report.to_dict()["models"][0]["checks"]}


def test_importing_loads_nothing_heavy():
    heavy = {"transformers", "tokenizers", "torch", "jinja2", "numpy", "huggingface_hub", "pytest", "hypothesis"}
    code = f"import sys; from pytest_tokcheck import Report, check; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_the_three_fronts_give_one_report(make, tmp_path):
    make("smollm").edit("generation_config.json", eos_token_id=0)
    selection = "stop and not strings"
    report = check("model", profile="quick", select=selection)
    run_pytest(
        tmp_path, "--tokcheck-model=model", "--tokcheck-profile=quick", "-k", selection, "--tokcheck-report=p.json"
    )
    command = run_command(tmp_path, "check", "model", "--profile=quick", "-k", selection, "--report=c.json")
    report.write(tmp_path / "a.json")
    written = [json.loads((tmp_path / f"{name}.json").read_text()) for name in "apc"]
    assert written[0] == report.to_dict()
    for result in (result for each in written for result in each["models"][0]["checks"]):
        result["seconds"] = 0
    assert written[0] == written[1] == written[2]
    assert (command.status, command.output) == (1, f"{report}\n")
    assert isinstance(report, Report)
    assert failures(report) == ["stop.turn-end/reply-runs-on"]
    assert "&lt;title&gt;tokcheck: failed" in report._repr_html_()
    with pytest.raises(AssertionError, match="does not stop generation"):
        report.raise_if_failed()


@pytest.mark.slow
def test_a_template_edited_in_memory_fails_and_comes_back_unchanged(make):
    tokenizer = AutoTokenizer.from_pretrained(make("smollm").path)
    assert not check(tokenizer, profile="quick").failed
    tokenizer.chat_template = tokenizer.chat_template.replace("in messages", "in messages if message.role != 'system'")
    tokenizer("A call leaves its truncation in the backend.", truncation=True, max_length=4)

    def state():
        return tokenizer.backend_tokenizer.to_str(), repr(vars(tokenizer) | {"_tokenizer": None})

    before = state()
    assert "template.messages/system-dropped" in failures(check(tokenizer))
    assert state() == before


def test_what_a_save_would_lose_is_found(make):
    from tokenizers import pre_tokenizers

    tokenizer = AutoTokenizer.from_pretrained(make("stock-smollm").path)
    assert outcomes(check(tokenizer, select="reload")) == {"files.reload": "pass"}
    steps = [pre_tokenizers.Split("e", "isolated"), tokenizer.backend_tokenizer.pre_tokenizer]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert failures(check(tokenizer, select="reload")) == ["files.reload/ordinary-text-changes"]


@pytest.fixture
def objects(make):
    path = healthy_weights(make("smollm")).path
    return AutoTokenizer.from_pretrained(path), AutoModelForCausalLM.from_pretrained(path)


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["transformers", "peft"])
def test_weights_in_training_and_the_process_stay_as_they_are(objects, wrapped):
    tokenizer, model = objects
    if wrapped:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"]))
    tokenizer.chat_template += "{{ [''] | random }}{% set _ = [1, 2] | random %}"
    model.train().get_input_embeddings().eval()

    def state():
        generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        process = dict(os.environ), list(sys.path), list(warnings.filters), torch.is_grad_enabled()
        configs = model.config.to_dict(), model.generation_config.to_dict()
        return generators, process, deepcopy(configs), [module.training for module in model.modules()]

    before = state()
    report = check(tokenizer, weights=model, profile="nightly", select="generate or stop.turn-end or renders")
    assert state() == before
    assert {i for i, outcome in outcomes(report).items() if outcome != "pass"} == {
        "generate.adapter",
        "generate.format",
    }


@pytest.mark.slow
def test_faults_of_weights_in_memory(objects):
    tokenizer, model = objects
    model.generation_config.eos_token_id = 0
    assert failures(check(tokenizer, weights=model, profile="quick", generate="never")) == [
        "stop.turn-end/reply-runs-on"
    ]
    model.generation_config.eos_token_id = 2
    tokenizer.add_special_tokens({"pad_token": "<|new|>"})
    with torch.no_grad():
        model.get_input_embeddings().weight[1] = 0
    found = failures(check(tokenizer, weights=model, profile="quick", generate="never"))
    assert found == ["files.embeddings/used-id", "generate.rows/everyday-token"]


def test_each_call_reads_the_users_code_anew(make, tmp_path):
    make("smollm")
    for source, failed in (
        ("def truncate(chunks, stops): return chunks", True),
        ("from pytest_tokcheck.reference import *", False),
    ):
        (tmp_path / "serving.py").write_text(source)
        assert check("model", code=tmp_path / "serving.py", select="stop.user-code").failed == failed


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (".", {"profil": "quick"}, 'Did you mean "profile"'),
        (".", {"profile": "fast"}, "profile must be one of"),
        (".", {"select": "stop and"}, "is not an expression"),
        (".", {"select": "absent"}, "matches no check"),
        (".", {"weights": object()}, "weights go with a tokenizer in memory"),
        ("./absent", {}, "does not exist"),
        (5, {}, "a transformers tokenizer, not a int"),
    ],
)
def test_bad_arguments(model, keywords, message):
    with pytest.raises(ValueError, match=message):
        check(model, **keywords)


def test_another_threads_changes_stay(make, monkeypatch):
    make("smollm")
    drawn, done = [], threading.Event()

    def work():
        while not done.wait(0.001):
            drawn.extend((random.random(), numpy.random.random()))
            os.environ["SET_BY_A_THREAD"] = "1"

    monkeypatch.setenv("SET_BY_A_THREAD", "0")
    (thread := threading.Timer(0.1, work)).start()
    check("model", select="files.views or tokens.round-trip")
    done.set()
    thread.join()
    drawn += [random.random() for _ in range(9)]
    assert (os.environ["SET_BY_A_THREAD"], len(set(drawn))) == ("1", len(drawn))


def test_what_the_users_code_changes_is_undone(make, tmp_path):
    make("smollm")
    (tmp_path / "serving.py").write_text("import os\nos.environ['OWN'] = '1'\nfrom pytest_tokcheck.reference import *")
    path = list(sys.path)
    check("model", code=tmp_path / "serving.py", select="stop.user-code")
    assert ("OWN" in os.environ, sys.path, type(os.environ).__module__) == (False, path, "os")
