"""Checkpoints with equal files share their results, and get the same ones as each would alone."""

import shutil

from pytest_tokcheck.checkpoint.fingerprint import MEANINGFUL
from pytest_tokcheck.checkpoint.folder import Folder
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.engine.runner import Runner
from support.running import run_checks, run_pytest
from zoo.weights import healthy_weights


def test_only_equal_inputs_are_shared(make, tmp_path):
    names = ["first", "twin", "stale", "runs-on", "small"]
    models = {name: make("mistral", name).edit("config.json", global_step=n) for n, name in enumerate(names)}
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


def test_the_fingerprint_holds_every_key_that_a_check_reads(make, monkeypatch):
    read, parse = set(), Folder.json

    class Watched(dict):
        def get(self, key, default=None):
            read.add(key)
            return super().get(key, default)

    def watched(folder, name):
        return (Watched if name in ("config.json", "generation_config.json") else dict)(parse(folder, name))

    monkeypatch.setattr(Folder, "json", watched)
    run_checks(make("mistral"), profile="quick")
    assert "eos_token_id" in read
    assert [key for key in read if not MEANINGFUL.search(key)] == []
