"""The core, in a form that needs no torch and holds on transformers 4.57 as on 5. CI runs it on both."""

import shutil
from pathlib import Path

import pytest

from pytest_tokcheck.backends.loader import transformers_version
from support.models import CHATML, SMOLLM
from support.running import problems, run_checks, run_pytest

ROOT = Path(__file__).parent.parent
VERSION_5 = not transformers_version().startswith("4.")


@pytest.mark.slow
def test_a_baseline_of_version_5_differs_only_where_the_loader_does(tmp_path):
    shutil.copytree(ROOT / "snapshots", tmp_path / "snapshots")
    assert not problems(run_checks("openai-community/gpt2", home=tmp_path, generate="never", profile="quick"))
    results = run_checks(SMOLLM, home=tmp_path, generate="never", profile="quick")
    assert results["files.views"].outcome == ("warn" if VERSION_5 else "pass")
    failed = {check: result for check, result in results.items() if result.failed}
    assert failed.keys() == (set() if VERSION_5 else {"snapshot.texts", "snapshot.encoding"})
    assert all(f.expected.startswith("AutoTokenizer: ") for result in failed.values() for f in result.findings)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["stock-smollm", "stock-mistral"])
def test_record_break_and_fail_through_pytest(make, family):
    model = make(family)
    arguments = ("--tokcheck-model", "../model", "--tokcheck-profile=quick", "--tokcheck-report=report.json")
    run = run_pytest(model.path, *arguments, "--snapshot-update")
    assert (run.status, "7 snapshots generated" in run.output) == (0, True), run.output
    model.edit("generation_config.json", eos_token_id=model.id_of(model.spare))
    run = run_pytest(model.path, *arguments, "-k", "turn-end or snapshot")
    assert [check for check, outcome in run.outcomes().items() if outcome == "fail"] == [
        "stop.turn-end",
        "snapshot.special",
    ]


def test_a_role_token_that_is_no_token(make):
    results = run_checks(make("mixtral").write("chat_template.jinja", CHATML), "stop.*")
    assert [check for check, result in results.items() if result.failed] == ["stop.plain-text"]
