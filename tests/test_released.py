"""What users stored in format 1 opens in every later release. The files in released/ are never recorded again."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from pytest_tokcheck.reports.files import to_json
from pytest_tokcheck.reports.stored import read_report
from pytest_tokcheck.snapshots.document import header
from support.running import problems, run_checks
from zoo.references import exchange_ids

FORMAT_1 = Path(__file__).parent / "released" / "format-1"


def test_the_snapshots_and_the_settings(make, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    results = run_checks(make("smollm"), "snapshot.*")
    assert not problems(results, ("fail", "warn", "error"))
    passed = {
        f"{check.removeprefix('snapshot.')}.snap" for check, result in results.items() if result.outcome == "pass"
    }
    assert passed == {path.name for path in (FORMAT_1 / "snapshots" / "model").iterdir()}


@pytest.mark.slow
def test_the_snapshots_still_catch_and_are_migrated(make, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    model = make("smollm").change_template("OPENassistant", "OPENbot")
    exchange_ids(model, 40001, 47000)
    results = run_checks(model, "snapshot.*")
    assert {"snapshot.chats", "snapshot.vocabulary"} <= {check for check, result in results.items() if result.failed}
    run_checks(model, "snapshot.*", snapshot_update=True)
    assert {path.read_text().partition("\n")[0] for path in tmp_path.glob("snapshots/*/*.snap")} == {header(2)}
    assert not problems(run_checks(model, "snapshot.*"))


def test_the_snapshots_of_format_2(make, tmp_path):
    shutil.copytree(FORMAT_1.with_name("format-2"), tmp_path, dirs_exist_ok=True)
    results = run_checks(make("stock-smollm"), "snapshot.*")
    assert Counter(result.outcome for result in results.values()) == {"pass": 7, "skip": 3}, problems(results)


def test_the_digest_of_a_templates_code_stays_as_it_was_recorded(make, tmp_path):
    shutil.copytree(FORMAT_1.with_name("format-2-with-code"), tmp_path, dirs_exist_ok=True)
    model = make("stock-smollm")
    results = run_checks(model, "snapshot.*")
    assert (results["snapshot.chats"].outcome, results["snapshot.special"].outcome) == ("pass", "pass")
    template = model.read("tokenizer_config.json")["chat_template"]
    edited = template.replace("if add_generation_prompt", "if add_generation_prompt and messages|length < 99")
    model.edit("tokenizer_config.json", chat_template=edited)
    assert run_checks(model, "snapshot.chats")["snapshot.chats"].failed


def test_the_report_is_read_whole():
    def holds(now, stored):
        if isinstance(stored, dict):
            return all(holds(now[key], value) for key, value in stored.items())
        return (
            all(holds(*pair) for pair in zip(now, stored, strict=True)) if isinstance(stored, list) else now == stored
        )

    path = FORMAT_1 / "report.json"
    assert holds(json.loads(to_json(read_report(path))), json.loads(path.read_text()))
