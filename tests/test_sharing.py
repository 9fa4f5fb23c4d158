"""Checkpoints with equal files share their results, and get the same ones as each would alone."""

import shutil
import sys
from pathlib import Path

import pytest

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.model.fingerprint import fingerprint
from pytest_tokcheck.model.model import Model
from support.running import run_checks, run_pytest
from zoo.weights import healthy_weights


@pytest.mark.slow
def test_only_equal_inputs_are_shared(make, tmp_path):
    names = ["first", "twin", "stale", "runs-on", "small"]
    models = {
        name: make("mistral", name).edit("config.json", _name_or_path=f"run/checkpoint-{n}")
        for n, name in enumerate(names)
    }
    models["twin"].write("trainer_state.json", {"global_step": 2})
    models["first"].write("trainer_state.json", {"global_step": 1})
    models["runs-on"].edit("generation_config.json", eos_token_id=0)
    models["small"].edit("config.json", vocab_size=100)
    run_checks(models["first"], "snapshot.special", snapshot_update=True)
    for name in ("twin", "stale"):
        shutil.copytree(tmp_path / "snapshots/first", tmp_path / "snapshots" / name)
    baseline = tmp_path / "snapshots/stale/special.snap"
    baseline.write_text(baseline.read_text().replace("truncation null", "truncation 5"))
    selection = "snapshot.special or turn-end or embeddings or template.messages"
    flags = [
        *(f"--tokcheck-model={name}" for name in names),
        "--tokcheck-profile=quick",
        "--tokcheck-report=report.json",
    ]
    run = run_pytest(tmp_path, *flags, "-k", selection)
    failed = [[check for check, outcome in run.outcomes(n).items() if outcome == "fail"] for n in range(5)]
    assert failed == [[], [], ["snapshot.special"], ["stop.turn-end"], ["files.embeddings"]], run.output
    assert "2 snapshots passed" in run.output
    assert {check["seconds"] for check in run.report()["models"][1]["checks"]} == {0}


def test_each_checkpoints_weights_are_checked(make, tmp_path):
    for name in ("sound", "cut"):
        model = healthy_weights(make("mistral", name))
    weights = model.path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    options = load_options({"model": ["sound", "cut"], "generate": "never"}, tmp_path)
    runner = Runner(options)
    assert [runner.run(source, "generate.shapes", Front()).outcome for source in options.model] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("file", "values"),
    [("config.json", {"rms_norm_eps": "1e-05"}), ("special_tokens_map.json", {"eos_token": 5})],
)
def test_a_model_that_cannot_load_inherits_no_pass(make, tmp_path, file, values):
    make("mistral", "a")
    make("mistral", "b").edit(file, **values)
    flags = ["-k", "files.load", "--tokcheck-report=report.json"]
    together = run_pytest(tmp_path, "--tokcheck-model=a", "--tokcheck-model=b", *flags).outcomes(1)
    assert together == run_pytest(tmp_path, "--tokcheck-model=b", *flags).outcomes()
    assert together == {"files.load": "fail"} or file != "config.json"


def test_each_file_that_a_run_opens_is_in_the_fingerprint(make, tmp_path):
    model, opened = make("stock-smollm").write("README.md", "A card").write("unknown_config.json", {}), set()
    sys.addaudithook(lambda event, given: event == "open" and opened is not None and opened.add(str(given[0])))
    run_checks(model, profile="quick")
    read, opened = {Path(path).name for path in opened if Path(path).parent == model.path}, None
    options = load_options({"model": [str(model)]}, tmp_path)
    assert {"config.json", "README.md"} <= read
    for name in (*read, "unknown_config.json"):
        before = fingerprint(Model(options.model[0], options))
        model.write(name, (model.path / name).read_bytes() + b" ")
        assert fingerprint(Model(options.model[0], options)) != before, name
