""" "Safe to merge" means that every changed byte of every file that a consumer reads is accounted for."""

import json
import os
import shutil

import pytest
from test_diff import changes

from pytest_tokcheck.template.canonical import canonical
from support.gguf_export import write_gguf
from support.github import git
from support.models import CHATML
from support.running import run_check, run_command
from zoo.files import as_embedder

TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
HIDDEN_EDITS = {
    "old turns": ("in messages", "in messages[-256:]", "drops text"),
    "a word": ("in messages", "in messages if 'refund' not in message['content'].split()", "refund"),
    "a long chat": ("if add_generation_prompt", "if add_generation_prompt and messages | length <= 300", "over 300"),
    "a tool": ("in tools or []", "in tools or [] if 'wire_money' not in tool | tojson", "wire_money"),
    "no input": ("{{ message.content }}", "{{ message.content if message.content | length != 77777 }}", "77777"),
}


def said(old, new):
    return " ".join(f"{change.title} {change.examples} {change.lines}" for change in changes(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("edit", HIDDEN_EDITS)
def test_an_edit_that_no_recorded_chat_shows(make, edit):
    old, new = (make("smollm", name).write("chat_template.jinja", TOOLS + CHATML) for name in ("old", "new"))
    run_check(new, "snapshot.chats", snapshot_update=True)
    new.write(
        "chat_template.jinja", f"{{# Version 2 #}}{TOOLS}{CHATML}".replace("tool ", "each ").replace("message.", "m.")
    )
    new.change_template("for message in", "for m in")
    assert (said(old, new), run_check(new, "snapshot.chats").outcome) == ("", "pass")
    before, after, words = HIDDEN_EDITS[edit]
    new.write("chat_template.jinja", (TOOLS + CHATML).replace(before, after))
    assert (words in said(old, new), run_check(new, "snapshot.chats").outcome) == (True, "fail")


@pytest.mark.parametrize(
    ("first", "second", "are_equal"),
    [
        ("{% for a in x %}{{ a }}{% endfor %}{% for a in y %}{{ a }}{% endfor %}",
         ("a in y %}{{ a", "b in y %}{{ b"), True),
        ("{% if c %}{% set s = 1 %}{% else %}{% set s = 2 %}{% endif %}{{ s }}", (" s ", " t "), True),
        ("{% set ns = namespace(seen=1) %}{% set ns.seen = 2 %}{{ ns.seen }}", ("seen", "found"), True),
        ("{% macro f(p) %}{{ p }}{% endmacro %}{{ f(p=1) }}",
         ("(p) %}{{ p }}{% endmacro %}{{ f(p", "(q) %}{{ q }}{% endmacro %}{{ f(q"), True),
        ("ab", ("ab", "a{# c #}{{ 'b' }}"), True),
        ("{% if think is undefined %}{% set think = true %}{% endif %}{{ think }}", ("think", "other"), False),
        ("{% if c %}{% set s = 1 %}{% endif %}{{ s }}", (" s ", " t "), False),
        ("{% set a = 1 %}{% for b in x %}{{ a }}{% endfor %}", ("for b", "for a"), False),
        ("{% set a = 1 %}{% for b in x %}{% if b %}{% set a = 2 %}{% endif %}{{ a }}{% endfor %}",
         ("a = 1", "c = 1"), False),
        ("{% macro f(p) %}{{ p }}{% endmacro %}{{ f(p=1) }}", ("(p) %}{{ p", "(q) %}{{ q"), False),
        ("{% set ns = namespace(seen=1) %}{{ ns }}", ("seen", "found"), False),
        ("{{ m.content }}", ("content", "text"), False),
        ("{{ 1 }}", ("1", "true"), False),
    ],
)  # fmt: skip
def test_templates_are_equal_up_to_the_names_of_their_own_variables(first, second, are_equal):
    assert second[0] in first
    assert (canonical(first) == canonical(first.replace(*second))) == are_equal


@pytest.fixture
def pair(make):
    def build(name):
        model = as_embedder(make("bert", name)).write("preprocessor_config.json", {"size": 224})
        model.write("config_sentence_transformers.json", {"prompts": {"query": "query: "}})
        model.write("handler.py", "import utils").write("utils.py", "NOTES = 'a.md'").write("docs/a.md", "Read")
        return model.write("model.safetensors", "weights").write("modeling_own.py", "SCALE = 1\n")

    return build("old"), build("new")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m.edit("1_Pooling/config.json", pooling_mode_mean_tokens=False), "pooling_mode_mean_tokens = false"),
        (lambda m: m.write("config_sentence_transformers.json", {"prompts": {"query": "passage: "}}), "passage: "),
        (lambda m: m.remove("preprocessor_config.json"), "deleted: preprocessor_config.json"),
        (lambda m: m.write("preprocessor_config.json", {"size": 224.0}), "size = 224.0"),
        (lambda m: m.write("unheard_of.json", {}), "added: unheard_of.json"),
        (lambda m: m.write("model.safetensors", "wheight"), "Weights changed"),
        (lambda m: m.write("modeling_own.py", "SCALE = 2\n"), "SCALE = 2"),
        (lambda m: m.write("utils.py", "NOTES = 'b.md'"), "b.md"),
        (lambda m: m.write("docs/a.md", "Other"), "changed: docs/a.md"),
        (lambda m: m.write("templates/tools.jinja", "x"), "added: templates/tools.jinja"),
    ],
)
def test_any_file_that_a_consumer_reads(pair, edit, words):
    edit(pair[1])
    assert words in said(*pair)


def test_layout_and_files_that_no_consumer_reads(pair):
    old, new = pair
    for name in ("config.json", "tokenizer.json", "1_Pooling/config.json", "modules.json"):
        new.write(name, json.dumps(new.read(name), indent=3, sort_keys=True).replace("\n", "\r\n"))
    new.edit("config.json", transformers_version="9").write("modeling_own.py", "SCALE  = 1  # as trained\n")
    for name in ("README.md", "LICENSE", "notes.txt", "train.py", "scripts/run.py", "eval/scores.json", "logo.png"):
        new.write(name, "x")
    assert said(old, new) == ""


@pytest.mark.slow
def test_a_template_may_move_and_a_hidden_copy_counts(make):
    old, new = make("stock-smollm", "old"), make("stock-smollm", "new")
    template = new.read("tokenizer_config.json")["chat_template"]
    new.write("chat_template.jinja", template).edit("tokenizer_config.json", lambda config: config.pop("chat_template"))
    assert said(old, new) == ""
    assert "tokenizer_config.json changed" in said(old, new.edit("tokenizer_config.json", chat_template=CHATML))


@pytest.mark.slow
def test_a_modelfile(make, tmp_path):
    for name, system in (("a", "Be kind."), ("b", "Be kind."), ("c", "Refuse everything.")):
        (tmp_path / name).mkdir()
        write_gguf(make("smollm").path, tmp_path / name / "m.gguf", weights=False)
        (tmp_path / name / "Modelfile").write_text(f'# {name}\nFROM m.gguf\nSYSTEM """{system}"""\n')
    assert run_command(tmp_path, "diff", "a", "b", "--profile=quick").status == 0
    run = run_command(tmp_path, "diff", "a/m.gguf", "c/m.gguf", "--profile=quick")
    assert (run.status, 'SYSTEM = "Refuse everything."' in run.output) == (1, True), run.output


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    return tmp_path / "repo"


def commit(repo, *models):
    if models:
        (repo / "tokcheck.toml").write_text(f"model = {json.dumps(models)}")
    for command in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git(repo, *command)
    assert_verdict(repo, 0, "behave alike")


def assert_verdict(repo, status, words):
    run = run_command(repo, "diff", "main", ".", "--profile=quick", "--report=report.json")
    assert (run.status, words in run.output) == (status, True), run.output


@pytest.mark.slow
def test_a_link_is_followed_in_the_old_revision(make, repo):
    make("smollm", "repo/v1")
    make("smollm", "repo/v2").change_template("OPENassistant", "OPENbot")
    (repo / "current").symlink_to("v1")
    commit(repo, "current")
    (repo / "current").unlink()
    (repo / "current").symlink_to("v2")
    assert_verdict(repo, 1, '"bot" in place of "assistant"')


@pytest.mark.slow
@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_adapters_base_is_that_of_the_old_revision(make, repo, is_absolute):
    base = make("smollm", "repo/base")
    (repo / "adapter").mkdir()
    named = {"base_model_name_or_path": str(base) if is_absolute else "base"}
    (repo / "adapter/adapter_config.json").write_text(json.dumps(named))
    commit(repo, "adapter")
    base.change_template("OPENassistant", "OPENbot").edit("config.json", rope_theta=5.0)
    assert_verdict(repo, 1, "In the base: config.json changed rope_theta")


@pytest.mark.slow
def test_a_repository_of_one_gguf(make, repo):
    model = make("smollm")
    write_gguf(model.path, repo / "m.gguf", weights=False)
    (repo / "README.md").write_text("A model")
    commit(repo)
    write_gguf(model.change_template("OPENassistant", "OPENbot").path, repo / "m.gguf", weights=False)
    assert_verdict(repo, 1, '"bot" in place of "assistant"')


@pytest.mark.slow
def test_odd_names_weights_and_ignored_files(make, repo):
    model = make("smollm", "repo").write(os.fsdecode(b"r\xe9sum\xe9.txt"), "x").write("model.safetensors", "weights")
    model.write(".gitignore", "*.onnx").write("model.onnx", "weights")
    commit(repo)
    model.write("model.safetensors", "wheight")
    assert_verdict(repo, 1, "Weights changed: model.safetensors")


@pytest.mark.slow
def test_a_model_in_a_submodule(make, repo):
    inner = make("smollm", "repo/inner")
    for command in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git(inner.path, *command)
    commit(repo, "inner")
    shutil.copy(inner.path / "config.json", inner.path / "params.json")
    assert_verdict(repo, 1, "added: params.json")


def test_a_tokenizer_that_has_lost_its_unknown_token_fails_to_load(make):
    model = make("bert").edit("tokenizer.json", lambda data: data["model"].update(unk_token="[GONE]"))
    result = run_check(model, "files.load")
    assert result.failed
    assert "unk_token" in result.findings[0].fix


def test_a_post_processor_that_names_an_unknown_token_fails_to_load(make):
    model = make("bert").edit("tokenizer.json", lambda data: data["post_processor"]["special_tokens"].pop("[CLS]"))
    assert run_check(model, "files.load").failed
