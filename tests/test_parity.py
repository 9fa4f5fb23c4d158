"""Real implementations side by side: sentencepiece, mistral-common, GGUF with llama.cpp, and KerasHub."""

import shutil
from importlib.util import find_spec

import pytest

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.model.model import Model
from support.gguf_export import write_gguf
from support.models import CHATML, MISTRAL_V3
from support.running import problems, run_check, run_checks, text_of
from zoo.files import as_embedder
from zoo.tokens import wrap_with


def findings(results, level):
    return [f.summary for result in results.values() for f in result.findings if f.level == level]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["stock-mistral", "mixtral", "tekken", "t5"])
def test_a_folders_own_files_are_compared_unasked(make, family):
    results = run_checks(make(family), "parity.*")
    assert not problems(results)
    assert results["parity.ids"].cases > 2000


@pytest.fixture
def exported(make, tmp_path):
    model = make("stock-smollm")
    (tmp_path / "export").mkdir()
    return model, write_gguf(model.path, tmp_path / "export" / "m.gguf", weights=False)


def test_a_faithful_gguf_passes_and_llama_cpp_sides_with_the_file(exported):
    model, gguf = exported
    results = run_checks(model, "parity.*", against=[str(gguf)])
    assert not problems(results)
    assert (
        results["parity.vocabulary"].outcome
        == results["parity.ends"].outcome
        == results["parity.chats"].outcome
        == "pass"
    )
    if not shutil.which("llama-tokenize"):
        pytest.skip(results["parity.ids"].reason)
    assert results["parity.markers"].outcome == "pass"
    assert results["parity.ids"].cases > 2000


@pytest.mark.slow
def test_a_gguf_whose_end_of_turn_llama_cpp_knows_and_a_foreign_modelfile(make, exported):
    model, gguf = exported
    other = (
        make("stock-smollm", "other").edit("config.json", eos_token_id=0).edit("generation_config.json", eos_token_id=0)
    )
    other.edit("tokenizer_config.json", eos_token="<|endoftext|>")
    write_gguf(other.set_flags("<|im_end|>", special=False).path, gguf, weights=False)
    assert not problems(run_checks(model, "parity.*", against=[str(gguf)], profile="quick"))
    gguf.with_name("Modelfile").write_text('FROM ./m.gguf\nPARAMETER stop "[INST]"\nparameter stop </s>\n')
    result = run_check(model, "parity.ends", against=[str(gguf)])
    assert [(f.level, f.summary) for f in result.findings] == [
        ("warn", "The Modelfile's stop lines are another chat format's."),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "check", "outcome", "words"),
    [
        ({"pre": "nonesuch"}, "parity.reads", "warn", "unknown pre-tokenizer type"),
        ({"pre": "llama-bpe", "bos": None}, "parity.ends", "fail", "BOS rule"),
        ({"bos": None}, "parity.ends", "pass", ""),
        ({"pre": "default"}, "parity.ids", "fail", 'tokenizer.ggml.pre, which is "default"'),
    ],
)
def test_what_only_llama_cpp_can_tell(exported, fields, check, outcome, words):
    if not shutil.which("llama-tokenize"):
        pytest.skip("llama.cpp is not installed")
    model, gguf = exported
    result = run_check(model, check, against=[str(write_gguf(model.path, gguf, weights=False, **fields))])
    assert (result.outcome, words in text_of(result)) == (outcome, True), text_of(result)


def test_a_ggufs_named_templates_are_compared_each_with_its_own(make):
    model = make("smollm")
    tool_use = (model.path / "chat_template.jinja").read_text()
    model.write("chat_template.jinja", CHATML).write("additional_chat_templates/tool_use.jinja", tool_use)
    write_gguf(model.path, model.path / "m.gguf", weights=False)
    assert run_check(model, "parity.chats").outcome == "pass"


@pytest.mark.slow
def test_an_embedders_gguf_must_append_its_eos(make):
    model = as_embedder(make("smollm"), "lasttoken")
    wrap_with(model, after=["<|im_end|>"])
    for eos, outcome in ((True, "pass"), (False, "fail")):
        write_gguf(model.path, model.path / "m.gguf", weights=False, eos=eos)
        assert run_check(model, "parity.ends").outcome == outcome


def test_files_without_a_tokenizer_do_not_hide_the_folders_gguf(exported):
    model, gguf = exported
    gguf.rename(model.path / "smol.gguf")
    assert (
        run_check(model.write("mmproj-f16.gguf", "GGUF").write("imatrix.gguf", "GGUF"), "parity.reads").outcome
        == "pass"
    )


def test_a_draft_model_and_a_lone_tokenizer_file_need_no_template(make):
    model, draft = make("smollm"), make("smollm", "draft").remove("chat_template.jinja")
    draft.edit("config.json", num_hidden_layers=2).edit("generation_config.json", eos_token_id=0)
    against = [str(draft), str(draft.path / "tokenizer.json")]
    results = run_checks(model, "parity.*", against=against, profile="quick")
    assert not problems(results)
    assert findings(results, "warn") == ["draft/ lacks the stop id <|im_end|> (2)."]


def test_a_folder_of_mistrals_own_file_agrees_with_the_vendors_conversion(corpus, tmp_path):
    (tmp_path / "own").mkdir()
    shutil.copyfile(MISTRAL_V3, tmp_path / "own/tokenizer.model.v3")
    against = [str(corpus / "models" / "mistral-7b-instruct-v0.3")]
    assert not problems(run_checks(tmp_path / "own", "parity.*", against=against))


@pytest.fixture
def keras():
    if not find_spec("keras_hub"):
        pytest.skip("keras-hub is not installed")


@pytest.mark.slow
@pytest.mark.usefixtures("keras")
def test_keras_hub(make):
    smollm = make("stock-smollm")
    results = run_checks(smollm, "parity.*", against=[f"keras:{smollm}"])
    assert "KerasHub gives different ids for line breaks, tabs and runs of spaces." in findings(results, "fail")
    assert "KerasHub stands alone" in text_of(results["parity.ids"])
    assert results["parity.markers"].outcome == results["parity.ends"].outcome == "pass"

    # Incident 4: a preset that was made from the base model knows neither the chat special tokens nor their end-of-turn
    # token.
    preset = make("stock-smollm", "preset").edit("config.json", bos_token_id=0, eos_token_id=0)
    preset.edit("tokenizer.json", lambda data: data.update(added_tokens=data["added_tokens"][:1]))
    preset.edit("tokenizer_config.json", bos_token="<|endoftext|>", eos_token="<|endoftext|>", added_tokens_decoder={})
    failures = findings(run_checks(smollm, "parity.*", against=[f"keras:{preset}"]), "fail")
    assert "KerasHub spells <|im_start|>, <|im_end|> out as text." in failures
    assert "KerasHub ends a sequence with another token." in failures


def test_mistral_v03_differs_from_mistral_common_only_where_it_is_known_to(corpus):
    results = run_checks(corpus / "models" / "mistral-7b-instruct-v0.3", "parity.*", against=[str(MISTRAL_V3)])
    assert not problems(results)
    said = " ".join(findings(results, "warn"))
    assert "24 unused ids" in said
    assert "a tool result in plain text" in said
    assert "a reply's trailing newline" in said


@pytest.mark.parametrize(
    ("vectors", "folder", "differences"),
    [
        ("llama-spm", "llama-2-7b-hf", [15, 0]),
        ("llama-bpe", "llama-3.2-3b-instruct", [0, 0]),
        ("qwen2", "qwen2.5-7b-instruct", [0]),
    ],
)
def test_our_views_against_llama_cpps_vectors(corpus, vectors, folder, differences):
    stem = corpus / "vectors" / f"ggml-vocab-{vectors}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in stem.with_suffix(".gguf.out").read_text().splitlines()]
    options = load_options({"model": [folder]}, corpus / "models")
    views = Model(options.model[0], options).tokenizer.views
    assert [
        sum(view.encode(text) != ids for text, ids in zip(texts, expected, strict=True)) for view in views
    ] == differences


def test_llama_2_against_its_real_gguf(corpus):
    gguf = corpus / "vectors" / "ggml-vocab-llama-spm.gguf"
    results = run_checks(corpus / "models" / "llama-2-7b-hf", "parity.*", against=[str(gguf)])
    assert not problems(results)
    assert "AutoTokenizer stands alone" in text_of(results["parity.ids"])
