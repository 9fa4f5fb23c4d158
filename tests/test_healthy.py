"""Models in wide use do not fail, whatever their kind. A false failure is as much a bug as a miss."""

import json
import shutil
from base64 import b64encode
from statistics import median

import pytest

from pytest_tokcheck.tokenizing.views import BYTE_OF
from support.models import CHATML, MISTRAL_V3
from support.running import problems, run_check, run_checks, run_command
from zoo.files import as_embedder
from zoo.stops import with_own_code

ENCODERS_AND_OTHERS = (
    "google-bert/bert-base-uncased",
    pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
    "google-t5/t5-small",
    "facebook/bart-large-cnn",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",  # written in Python, and upper case only
    "sentence-transformers/all-MiniLM-L6-v2",
)
TEMPLATES_THAT_MUST_FAIL = {"phi-3-medium-4k-instruct", "phi-3-mini-128k-instruct--2024-04"}
TEMPLATES_THAT_MAY_FAIL = {"llama3-chatqa-1.5"}


@pytest.mark.slow
@pytest.mark.parametrize("model", ENCODERS_AND_OTHERS)
def test_hub_tokenizers(model, tmp_path):
    assert not problems(run_checks(model, home=tmp_path, generate="never"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "removed"),
    [
        ("tekken", ()),
        ("stock-mistral", ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja")),
        ("mixtral", ("tokenizer.json",)),
        ("stock-smollm", ("tokenizer.json",)),
        ("bert", ("tokenizer.json",)),
    ],
)
def test_one_vocabulary_file_is_enough(make, family, removed):
    results = run_checks(make(family).remove(*removed), profile="quick")
    assert not problems(results)
    assert results["tokens.round-trip"].outcome == "pass"


def test_a_multimodal_folder_with_the_processors_template(make):
    model = make("smollm")
    config = model.read("config.json")
    model.write(
        "config.json",
        {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": config},
    )
    parts = CHATML.replace("{{ message.content }}", "{% for part in message.content %}{{ part.text }}{% endfor %}")
    model.remove("chat_template.jinja", "generation_config.json").write("chat_template.json", {"chat_template": parts})
    results = run_checks(model, profile="quick")
    assert not problems(results)
    assert results["stop.turn-end"].outcome == results["template.messages"].outcome == "pass"


def test_named_templates_are_each_used(make):
    model = make("smollm")
    tool_use = (model.path / "chat_template.jinja").read_text().replace("tool in tools", "tool in tools[:1]")
    model.write("chat_template.jinja", CHATML).write("additional_chat_templates/tool_use.jinja", tool_use)
    assert [check for check, result in run_checks(model, "template.*").items() if result.failed] == ["template.tools"]


def test_an_adapter_borrows_its_bases_files_and_inherits_its_faults(make, tmp_path):
    make("smollm", "base").edit("generation_config.json", eos_token_id=0)
    (tmp_path / "adapter").mkdir()
    config = {"base_model_name_or_path": "base", "peft_type": "LORA", "task_type": "CAUSAL_LM"}
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(config))
    (finding,) = run_check(tmp_path / "adapter", "stop.turn-end").findings
    assert (finding.level, finding.inherited) == ("fail", True)
    shutil.move(tmp_path / "base", tmp_path / "moved")
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "/gone"}))
    results = run_checks(tmp_path / "adapter")
    (finding,) = results.pop("files.load").findings
    assert (finding.level, "--tokcheck-base" in finding.fix) == ("fail", True)
    assert {result.outcome for result in results.values()} == {"skip"}


@pytest.mark.slow
def test_without_the_flag_no_code_of_the_model_runs(make):
    model = make("smollm").remove("config.json")
    model.write("own.py", "import transformers\nclass Own(transformers.PreTrainedTokenizerFast): pass")
    model.edit("tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    results = run_checks(model, profile="quick")
    assert not problems(results)
    assert "--tokcheck-trust-remote-code" in results["files.views"].reason
    assert results["stop.turn-end"].outcome == "pass"
    assert run_check(model, "files.views", trust_remote_code=True).outcome == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapper",
    [
        {"model_type": "qwen2_5_omni", "architectures": ["Qwen2_5OmniForConditionalGeneration"]},
        {"model_type": "llava", "auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}},
    ],
)
def test_a_wrapper_stops_as_its_inner_model_does(make, wrapper):
    model = make("smollm").write("generation_config.json", {})
    inner = {"eos_token_id": 2, "text_config": {"vocab_size": 49152}}
    results = run_checks(model.write("config.json", {**wrapper, "thinker_config": inner}), profile="quick")
    assert not problems(results)
    assert results["stop.turn-end"].outcome == results["files.embeddings"].outcome == "pass"


def own_tokenizer(model):
    """Leaves only the vocabulary in its library's own format, and the added tokens."""
    if model.family == "mistral":
        shutil.copyfile(MISTRAL_V3, model.path / "tokenizer.model")
    else:
        ranks = model.read("tokenizer.json")["model"]["vocab"].items()
        lines = (f"{b64encode(bytes(BYTE_OF[char] for char in token)).decode()} {n}\n" for token, n in ranks)
        model.write("own.tiktoken", "".join(lines))
    model.edit("tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    return with_own_code(model.remove("tokenizer.json"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smollm", "mistral"])
def test_a_tokenizer_with_its_own_code_is_checked_by_its_files(make, family):
    model = own_tokenizer(make(family))
    results = run_checks(model, profile="quick")
    assert not problems(results, ("fail", "warn", "error"))
    assert {results[check].outcome for check in ("stop.turn-end", "template.markers", "files.embeddings")} == {"pass"}
    assert "--tokcheck-trust-remote-code" in results["tokens.round-trip"].reason

    model.edit("tokenizer_config.json", lambda config: config["added_tokens_decoder"]["2"].update(special=False))
    (finding,) = run_check(model, "tokens.special-flags").findings
    assert (finding.level, "own code may decide otherwise" in finding.cause) == ("warn", True)

    model.remove("own.tiktoken", "tokenizer.model", "chat_template.jinja")
    assert "Nothing can be checked: the tokenizer needs the model's own code" in problems(run_checks(model, "files.*"))


def test_a_ctc_head_has_no_embeddings_to_outgrow(make):
    model = make("bert").write(
        "config.json",
        {"architectures": ["Wav2Vec2ForCTC"], "vocab_size": 30, "eos_token_id": 2},
    )
    assert not problems(run_checks(model, profile="quick", generate="never"), ("fail", "warn", "error"))


def test_an_embedder_in_a_subfolder(make):
    model = as_embedder(make("bert", "outer/0_Transformer"), limit=1024)
    for name in ("modules.json", "1_Pooling"):
        shutil.move(model.path / name, model.path.parent)
    modules = model.path.parent / "modules.json"
    modules.write_text(modules.read_text().replace('"path": ""', '"path": "0_Transformer"'))
    results = run_checks(model.path.parent, profile="quick")
    assert [check for check, result in results.items() if result.failed] == ["files.embedder-limits"]


def test_a_reply_in_role_tokens_of_its_own_with_a_header_that_is_always_written(make):
    model = make("smollm")
    model.add_token("<|reply|>"), model.add_token("<|/reply|>")
    template = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ '<|reply|>' + m.content + '<|/reply|>' if m.role == 'assistant' else m.content }}<|im_end|>
{%- endfor %}<|im_start|>assistant
"""
    model.write("chat_template.jinja", template + "\n").edit("config.json", vocab_size=50_000)
    assert not problems(run_checks(model, profile="quick"))


def test_a_template_that_refuses_system_messages(make):
    refusal = "{{ raise_exception('No system role') if messages[0].role == 'system' }}"
    model = make("smollm").write("chat_template.jinja", refusal + CHATML)
    assert not run_check(model, "tokens.special-flags").findings


def test_a_format_that_ends_turns_with_a_blank_line(make):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:"
    model = make("gpt2").write("chat_template.jinja", template).edit("generation_config.json", stop_strings=["\n\n"])
    assert not problems(run_checks(model, "stop.*"), ("fail", "error"))


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, pytest.param(1, marks=pytest.mark.exhaustive)], ids=["a third", "all"])
def test_corpus_templates(corpus, tmp_path, step):
    failed, paths = set(), sorted((corpus / "templates").glob("*.jinja"))
    faulty = [path for path in paths if path.stem in TEMPLATES_THAT_MUST_FAIL]
    for path in sorted({*paths[::step], *faulty}):
        results = run_checks(path, "template.*", home=tmp_path, profile="quick")
        assert not problems(results, ["error"])
        failed |= {path.stem} if problems(results) else set()
    assert failed - TEMPLATES_THAT_MAY_FAIL == TEMPLATES_THAT_MUST_FAIL


@pytest.mark.slow
def test_corpus_folders(corpus, tmp_path):
    failures, warnings = {}, []
    index = json.loads((corpus / "models" / "index.json").read_text())
    for entry in index:
        results = run_checks(corpus / "models" / entry["name"], home=tmp_path, base="none")
        if failed := [check for check, result in results.items() if result.failed]:
            failures[entry["name"]] = failed
        else:
            warnings.append(sum(f.level == "warn" for result in results.values() for f in result.findings))
    assert failures == {
        "llama-3-8b-instruct--launch": ["stop.turn-end"],
        "gpt-oss-20b": ["stop.turn-end"],
        "broken-granite-emptied": ["files.load"],
    }
    assert failures.keys() == {entry["name"] for entry in index if entry["must_fail"]}
    assert median(warnings) <= 3


def test_a_static_embedder_needs_no_pad_token(make, tmp_path):
    make("bert", "static/0_StaticEmbedding").remove("tokenizer_config.json", "config.json", "vocab.txt")
    modules = [{"path": "0_StaticEmbedding", "type": "sentence_transformers.models.StaticEmbedding"}]
    (tmp_path / "static/modules.json").write_text(json.dumps(modules))
    results = run_checks(tmp_path / "static", profile="quick")
    assert (problems(results), results["files.embedder-limits"].outcome) == ("", "pass")


def test_each_route_of_a_router_is_checked(make, tmp_path):
    routes = {name: make("bert", f"routed/{name}_0_Transformer") for name in ("query", "document")}
    types = {route.path.name: "sentence_transformers.models.Transformer" for route in routes.values()}
    router = {"types": types, "structure": {name: [route.path.name] for name, route in routes.items()}}
    (tmp_path / "routed/router_config.json").write_text(json.dumps(router))
    (tmp_path / "routed/modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Router"}]')
    assert run_command(tmp_path, "check", "routed", "--profile=quick").status == 0
    routes["document"].write("tokenizer.json", "{")
    assert "FAIL files.load  routed/document_0_Transformer" in run_command(tmp_path, "check", "routed").output


def test_a_save_that_takes_over_what_the_loader_did_is_named(make, tmp_path):
    from transformers import AutoTokenizer

    base, tuned = make("stock-smollm", "base"), make("stock-smollm", "tuned")
    AutoTokenizer.from_pretrained(base.path).save_pretrained(tuned.path)
    (finding,) = run_check(tuned, "base.ids", base=base.path).findings
    assert (finding.level, "saving wrote it into the file" in finding.cause) == ("warn", True)
    assert finding.fix.startswith("nothing, if you trained with")
