import errno
import json
import os
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_tokcheck.cli.fix import fix
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.json_text import set_value
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.engine import registry
from pytest_tokcheck.faults import Kind
from pytest_tokcheck.repair.plan import plan_repairs
from support.models import CHATML
from support.running import problems, run_checks, run_command
from zoo import files, tokens


def plan_for(model):
    options = load_options({"model": [str(model)]}, model.path.parent)
    return plan_repairs(options.model[0], options, Front())


@pytest.mark.slow
def test_many_faults_are_mended_at_once(make):
    model = make("mistral")
    for put_in in (
        files.stored_truncation,
        files.stored_padding,
        files.ordinary_token_as_stop_id,
        files.class_of_version_5,
    ):
        put_in(model)
    for put_in in (tokens.dropout, tokens.end_of_turn_not_special, tokens.post_processor_appends_eos):
        put_in(model)
    plan_for(model).write()
    assert not problems(run_checks(model, profile="quick"))
    assert model.read("tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.slow
def test_the_patch_applies_and_write_keeps_links_and_originals(make, tmp_path):
    model = make("stock-smollm")
    blob = tmp_path / "blob"
    blob.write_bytes(b'{\r\n\t"eos_token_id": 0\r\n}')
    model.remove("generation_config.json")
    (model.path / "generation_config.json").symlink_to(blob)
    shutil.copytree(model.path, tmp_path / "copy")

    run = run_command(model.path, "fix", ".")
    assert (run.status, (model.path / "generation_config.json").is_symlink()) == (1, True)
    subprocess.run(["git", "apply"], input=plan_for(model).patch().encode(), cwd=tmp_path / "copy", check=True)

    assert run_command(model.path, "fix", ".", "--write").status == 0
    assert (model.path / "generation_config.json").read_bytes() == b'{\r\n\t"eos_token_id": [0, 2]\r\n}'
    assert (
        blob.read_bytes()
        == (model.path / "generation_config.json.orig").read_bytes()
        == b'{\r\n\t"eos_token_id": 0\r\n}'
    )
    assert (tmp_path / "copy/generation_config.json").read_bytes() == (
        model.path / "generation_config.json"
    ).read_bytes()
    # The other class would give a prompt different ids.
    assert "Not patched: on a copy, the edit changes the ids that AutoTokenizer gives" in run.output
    assert "GPT2Tokenizer" in (model.path / "tokenizer_config.json").read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.edit("config.json", vocab_size=33026).edit("generation_config.json", eos_token_id=33025),
        lambda m: m.edit("generation_config.json", eos_token_id=m.id_of("<0x0A>")),
        lambda m: m.edit("tokenizer_config.json", eos_token="<unk>"),
        lambda m: tokens.wrap_with(m, ["<s>"], ["</s>"]),
    ],
    ids=["a codec's end", "a line break", "one file against two", "an embedder's EOS"],
)
def test_what_may_be_meant_is_not_edited(make, change):
    model = make("mistral").remove("chat_template.jinja")
    change(model)
    plan = plan_for(model)
    assert (plan.texts, bool(plan.left)) == ({}, True)


@pytest.mark.slow
def test_a_full_disk_is_no_fix(make, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = make("smollm").edit("generation_config.json", eos_token_id=0)
    before = sorted(model.path.iterdir())
    monkeypatch.setattr(os, "fsync", refuse)
    run = CliRunner().invoke(fix, [str(model), "--write"])
    assert ("Fixed" in run.output, "No file changed" in str(run.exception)) == (False, True)
    assert sorted(model.path.iterdir()) == before


@pytest.mark.slow
@pytest.mark.parametrize("files", [["tokenizer_config.json"], ["tokenizer_config.json", "tokenizer.json"]])
def test_a_normalized_end_token_gets_its_flag_back_and_keeps_its_class(make, files):
    model = make("mistral").edit("tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    prefix = [{"type": "Prepend", "prepend": "\u2581"}, tokens.replacing(" ", "\u2581")]
    model.edit("tokenizer.json", normalizer={"type": "Sequence", "normalizers": prefix}, pre_tokenizer=None)
    sound = model.read("tokenizer.json")
    model.set_flags("</s>", normalized=True)
    if "tokenizer.json" not in files:
        model.write("tokenizer.json", sound)
    plan_for(model).write()
    config = model.read("tokenizer_config.json")
    assert (config["tokenizer_class"], config["added_tokens_decoder"]["2"]["normalized"]) == ("LlamaTokenizer", False)
    assert model.read("tokenizer.json") == sound


def test_the_hub_cache_is_refused(make, tmp_path):
    run = run_command(tmp_path, "fix", make("smollm", "models--a--b/snapshots/abc"), "--write")
    assert (run.status, "Hub cache" in run.output) == (4, True)


def test_what_needs_retraining_is_only_said(make):
    plan = plan_for(make("mistral").write("chat_template.jinja", CHATML))
    assert plan.texts == {}
    assert any(check == "stop.plain-text" and "retrain" in finding.fix for (check, finding), _ in plan.left)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (Edit("generation_config.json", ("eos_token_id",), 5), "new finding of stop.turn-end"),
        (Edit("config.json", ("bos_token_id",), None), "starts generation"),
        (Edit("generation_config.json", ("max_new_tokens",), -1), "from loading a config"),
        (Edit("tokenizer.json", ("pre_tokenizer", "prepend_scheme"), "always"), "changes the ids"),
    ],
)
def test_a_harmful_edit_is_not_offered(make, monkeypatch, edit, why):
    def bad_advice(model, run):
        value = model.files.folder.json(edit.file)
        for key in edit.path:
            value = value.get(key)
        if value != edit.value:
            yield Kind(("tokens.pad",), "warn", "wrong", "Wrong.")(fix=edit)

    monkeypatch.setitem(registry.all_checks(), "tokens.pad", registry.Check("tokens.pad", bad_advice))
    plan = plan_for(make("mistral"))
    assert plan.texts == {}
    assert why in plan.left[0][1]


keys = st.text('a"\\é,:} ', max_size=3)
values = st.recursive(
    st.none() | st.integers() | keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(keys, values, max_size=3), keys, values, st.sampled_from([None, 2, "\t"]), st.booleans())
def test_setting_a_value_changes_only_that_value(inner, key, value, indent, ascii_only):
    text = json.dumps({"before": [1, {}], "inner": [inner], "after": "é"}, indent=indent, ensure_ascii=ascii_only)
    edited = set_value(text, ("inner", 0, key), value)
    assert json.loads(edited) == {"before": [1, {}], "inner": [inner | {key: value}], "after": "é"}
    assert edited.startswith(text[: text.index('"inner"')])
    assert edited.endswith(text[text.index('"after"') :])


def test_a_link_to_nothing_is_a_failure_that_is_left(make):
    model = make("smollm").remove("generation_config.json")
    (model.path / "generation_config.json").symlink_to("absent")
    run = run_command(model.path, "fix", ".")
    assert (run.status, "is a link to nothing" in run.output) == (1, True), run.output


@pytest.mark.slow
def test_the_original_is_as_private_as_the_file(make):
    model = make("smollm").edit("generation_config.json", eos_token_id=0)
    (model.path / "generation_config.json").chmod(0o600)
    assert run_command(model.path, "fix", ".", "--write").status == 0
    assert [path.stat().st_mode & 0o777 for path in model.path.glob("generation_config.json*")] == [0o600] * 2
