"""A check earns its place by failing on a fault that is put in, and by passing on a healthy model."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from pytest_tokcheck.config.options import RUNTIMES
from pytest_tokcheck.conversations.examples import ANSWERED
from pytest_tokcheck.conversations.requests import read_request_file
from pytest_tokcheck.engine.registry import all_checks
from support.running import problems, run_check, run_checks, text_of
from support.standins import Engine, serve
from zoo import all_faults, consumers, with_code
from zoo.data import CHAT, rendered, replies_only, write_rows
from zoo.endpoints import AGENT
from zoo.files import as_embedder
from zoo.parsers import RESPONSE_TEMPLATE, with_tagged_calls
from zoo.templates import RENDER_CHAT, take_images
from zoo.weights import adapt, healthy_weights

CASES = [(fault, family) for fault in all_faults() for family in fault.families]


def runtimes(fault):
    """They are in use, so that each fault has its worst level. TGI reads none of these folders' templates."""
    unused = set() if fault.level == "warn" else {"tgi"}
    # A run of the laws on a real llama-server takes four seconds.
    if os.environ.get("TOKCHECK_SLOW") != "all" and "llama.cpp" not in " ".join(fault.says):
        unused.add("llamacpp")
    return [name for name in RUNTIMES if name not in unused]


def case(fault, family):
    """A check's further faults, and a fault's further tokenizers, are left to CI."""
    first = next(each for each in CASES if each[0].check == fault.check)
    marks = [] if (fault, family) == first else [pytest.mark.slow]
    return pytest.param(fault, family, id=f"{fault.check}-{fault.name}-{family}", marks=marks)


@pytest.mark.parametrize(("fault", "family"), [case(*each) for each in CASES])
def test_the_fault_is_caught_and_its_cause_named(make, fault, family, tmp_path):
    model = make(family)
    options = fault.put_in(model)
    result = run_check(model, fault.check, runtime=runtimes(fault), **(options if isinstance(options, dict) else {}))
    said = text_of(result)
    assert fault.level in {finding.level for finding in result.findings}, f"{result.outcome}: {said}"
    assert result.outcome == {"note": "pass"}.get(fault.level, fault.level), said
    assert [words for words in fault.says if words not in said] == [], said
    assert result.cases or fault.check.startswith(("endpoint.", "snapshot.", "generate.shapes", "data.rows"))
    for finding in result.findings:
        assert re.fullmatch(rf"{fault.check}/[a-z0-9]+(-[a-z0-9]+)*", finding.key)
        if finding.request:
            (tmp_path / "request.json").write_text(json.dumps(finding.request))
            assert len(read_request_file(tmp_path / "request.json")) == 1


def test_every_check_has_a_fault_in_two_tokenizers():
    families = {check: {family for fault, family in CASES if fault.check == check} for check in all_checks()}
    assert [check for check, found in families.items() if len(found) < 2] == []


@pytest.mark.slow
def test_every_check_passes_on_a_healthy_model(make, tmp_path):
    model = with_tagged_calls(healthy_weights(make("mistral")))
    model.edit("tokenizer_config.json", pad_token="<unk>", model_max_length=32768)
    model.edit("tokenizer_config.json", chat_template=(model.path / "chat_template.jinja").read_text())
    shutil.copytree(model.path, tmp_path / "base")
    options = with_code(model, "from pytest_tokcheck.reference import *") | {"base": tmp_path / "base"}
    pair = {"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:]}
    rows = [{"messages": [*ANSWERED]}, replies_only(model, rendered(model)), pair]
    options["data"] = write_rows(model, rows)["data"]
    options |= {"against": [str(tmp_path / "base")]} | serve(
        Engine(model, raw_adds_bos=False, parses=True, **AGENT), "openai"
    )
    run_checks(model, "snapshot.*", snapshot_update=True, **options)
    results = run_checks(model, **options)
    results |= run_checks(
        adapt(healthy_weights(make("smollm", "adapted")), ["embed_tokens", "lm_head"]), "generate.adapter"
    )
    results |= run_checks(take_images(make("mistral", "sighted")), "*.media*")
    coded = make("smollm", "coded").remove("chat_template.jinja")
    results |= run_checks(coded, "template.user-code", **with_code(coded, coded.marked(RENDER_CHAT)))
    described = with_tagged_calls(make("smollm", "described"))
    results |= run_checks(described.edit("tokenizer_config.json", response_template=RESPONSE_TEMPLATE), "parse.resp*")
    for check in ("files.pooling", "files.embedder-limits"):
        results |= run_checks(as_embedder(make("bert", "embedder"), "cls_token"), check)
    results |= _consumers_of_healthy_models(make)
    results |= run_checks(make("stock-smollm", "trained").with_weights(), "generate.format")
    assert not problems(results, ("fail", "warn", "error"))
    if not shutil.which("llama-server"):
        del results["parity.llama-cpp"]
    assert {check: result.reason for check, result in results.items() if result.outcome != "pass"} == {}


def _consumers_of_healthy_models(make):
    sighted = consumers.as_llava(make("mistral", "llava"))
    run_checks(sighted, "snapshot.media", snapshot_update=True)
    results = run_checks(sighted, ["dryrun.processor", "snapshot.media"])
    results |= run_checks(consumers.as_lora(make("smollm", "lora")), "dryrun.adapter")
    results |= run_checks(consumers.as_classifier(make("smollm", "classifier")), ["files.labels", "dryrun.batch"])
    embedder = as_embedder(make("bert", "pooled")).edit("1_Pooling/config.json", word_embedding_dimension=768)
    results |= run_checks(embedder, "dryrun.embedder")
    exported = consumers.with_card(consumers.with_gguf(make("smollm", "exported")))
    exported.write("genai_config.json", {"model": {"context_length": 4096}, "search": {"max_length": 4096}})
    checks = ["dryrun.gguf", "files.exports", "template.card", "parity.llama-cpp", "parity.configs"]
    return results | run_checks(exported, checks, against=[f"python:{sys.executable}"])


@pytest.mark.slow
def test_the_other_healthy_twin_passes(make):
    results = run_checks(make("smollm"))
    assert [check for check, result in results.items() if result.outcome not in ("pass", "skip")] == []
    assert [finding.level for finding in results["tokens.code-points"].findings] == ["note"]


def test_every_check_has_its_doc_entry():
    manual = (Path(__file__).parent.parent / "docs" / "checks.md").read_text(encoding="utf-8")
    for check in all_checks().values():
        assert "\n\nExample: " in check.doc
        assert "\n\nFix: " in check.doc
        assert f"### {check.id}\n\n{check.doc}\n" in manual, "run: python docs/make_pages.py"
    assert manual.count("\n### ") == len(all_checks())
