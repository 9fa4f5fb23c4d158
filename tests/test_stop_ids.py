"""A chat model whose end-of-turn token is no stop id fails, unless something shows that this is harmless."""

import pytest

from support.running import run_check, text_of


@pytest.fixture
def model(make):
    """No config names a token of its template, as in a base model."""
    tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    model = make("smollm").edit("tokenizer_config.json", **tokens)
    for file in ("config.json", "generation_config.json"):
        model.edit(file, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    return model


@pytest.mark.parametrize(
    ("files", "outcome"),
    [
        ({}, "fail"),
        ({"README.md": "---\nlicense: mit\n---\nA fine model."}, "fail"),
        ({"README.md": "This model is a pretrained transformer that we fine-tuned for chat."}, "fail"),
        ({"README.md": "Its base is not instruction-tuned, so we fine-tuned it on chats."}, "fail"),
        ({"README.md": "This is a foundation model. It was instruction fine-tuned on dialogues."}, "fail"),
        ({"README.md": "---\ntags: [pretrained]\n---"}, "warn"),
        ({"README.md": "**This repo contains the base 7B model**, which has these features."}, "warn"),
        ({"README.md": "- Training Stage: Pretraining\n"}, "warn"),
        ({"README.md": "- Training Stage: Pretraining & Post-training\n"}, "fail"),
        ({"README.md": "---\ntags: [pretrained]\n---", "trainer_state.json": "{}"}, "fail"),
        ({"README.md": "---\ntags: [pretrained]\nbase_model: /somewhere\n---"}, "fail"),
    ],
)
def test_only_its_publishers_word_makes_it_a_base_model(model, files, outcome):
    for name, content in files.items():
        model.write(name, content)
    assert run_check(model, "stop.turn-end").outcome == outcome


def test_an_acceptance_of_the_warning_covers_the_failure(model):
    accept = {"stop.turn-end/reply-may-run-on": "It is a base model."}
    assert run_check(model, "stop.turn-end", accept=accept).outcome == "accepted"


def test_a_folder_without_any_config_warns(model):
    assert run_check(model.remove("config.json", "generation_config.json"), "stop.turn-end").outcome == "warn"


@pytest.mark.parametrize(("model_type", "outcome"), [("qwen2", "fail"), ("llama", "pass"), ("unheard-of", "warn")])
def test_the_tokenizers_eos_is_no_stop_id_of_generate(make, model_type, outcome):
    """Llama's config class has 2 by default, which is this model's end-of-turn token."""
    model = (
        make("smollm").remove("generation_config.json").edit("config.json", lambda config: config.pop("eos_token_id"))
    )
    assert run_check(model.edit("config.json", model_type=model_type), "stop.turn-end").outcome == outcome


@pytest.mark.parametrize(
    ("weights", "ids", "outcome"),
    [("model.onnx", [0, 2], "pass"), ("model.onnx", [0], "fail"), ("model.safetensors", [0, 2], "fail")],
)
def test_onnx_runtime_reads_its_own_config(model, weights, ids, outcome):
    model.remove("generation_config.json").write(weights, "weights")
    result = run_check(model.write("genai_config.json", {"model": {"eos_token_id": ids}}), "stop.turn-end")
    assert (result.outcome, "genai_config.json" in text_of(result)) == (outcome, ids == [0])
