"""Real weights, adapters, big models and devices."""

import json
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from pytest_tokcheck.backends import devices, hub, torch_model
from pytest_tokcheck.config.sources import parse_source
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.files.adapter import saved_rows
from pytest_tokcheck.files.folder import open_folder
from pytest_tokcheck.files.tensors import StoredTensors
from pytest_tokcheck.observing.format_scores import PLAIN
from support.models import INST_TEMPLATE, SMOLLM
from support.running import problems, run_check, run_checks, run_command, text_of
from zoo.tokens import wrap_with
from zoo.weights import adapt, edit_weights, healthy_weights


@pytest.mark.slow
def test_smollm_with_its_stop_row_averaged_away(make):
    def average(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = table.clone()
        tensors["lm_head.weight"][2] = table.mean(0)

    model = edit_weights(make("stock-smollm").with_weights(), average).edit("config.json", tie_word_embeddings=False)
    result = run_check(model, "generate.stops", profile="quick")
    assert result.outcome == "fail"
    assert "lm_head.weight, it is the average of the others" in text_of(result)
    assert "<|im_end|> (2): rank" in text_of(result)


@pytest.mark.exhaustive
def test_stock_smollm_when_sampled(tmp_path):
    results = run_checks(SMOLLM, "generate.*", home=tmp_path, profile="nightly", seed=7)
    assert not problems(results)
    assert results["generate.leaks"].outcome != "skip"
    assert results["generate.format"].outcome == "pass"


@pytest.mark.slow
def test_a_run_says_that_healthy_weights_stop_and_fit(tmp_path):
    run = run_command(tmp_path, "check", SMOLLM, "--profile=quick", "--generate=always", "-k", "generate.")
    assert ("The weights stop: " in run.output, "The weights fit" in run.output) == (True, True), run.output


@pytest.mark.slow
def test_smollm_shipped_with_another_format(make):
    model = make("stock-smollm").with_weights().edit("tokenizer_config.json", chat_template=INST_TEMPLATE)
    result = run_check(model, "generate.format")
    assert (result.outcome, "<|im_start|>assistant" in text_of(result)) == ("fail", True), text_of(result)


@pytest.mark.slow
def test_the_weights_tell_which_tokenization_they_know(tmp_path):
    (asked,) = run_check(SMOLLM, "files.views", home=tmp_path).findings
    (unasked,) = run_check(SMOLLM, "files.views", home=tmp_path, generate="never").findings
    assert "The weights take the side of tokenizer.json" in asked.cause
    assert (asked.fix.startswith("if "), unasked.fix.startswith("if ")) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(("bos", "verdict", "fix"), [("<|endoftext|>", "it", "start "), ("", "none", "keep ")])
def test_the_weights_tell_whether_they_were_trained_with_a_bos(make, bos, verdict, fix):
    model = make("smollm")
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    chats = [[{"role": "user", "content": question}] for question, _ in PLAIN]
    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    texts = [bos + prompt + answer for prompt, (_, answer) in zip(prompts, PLAIN, strict=True)]
    torch.manual_seed(0)
    weights = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=1, n_positions=99))
    ids = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").input_ids
    used, labels = ids.unique(return_inverse=True)  # A loss over the whole vocabulary would take minutes.
    optimizer = torch.optim.Adam(weights.parameters(), 0.02)
    for _ in range(150):
        logits = weights.transformer(ids).last_hidden_state @ weights.lm_head.weight[used].T
        torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    weights.save_pretrained(model.path)
    wrap_with(model, ["<|endoftext|>"])
    model.edit("tokenizer_config.json", bos_token="<|endoftext|>")
    (finding,) = run_check(model, "tokens.missing-bos").findings
    assert f"The weights want {verdict}:" in finding.cause
    assert finding.fix.startswith(fix)


@pytest.mark.exhaustive
def test_the_weights_tell_a_chat_model_whose_card_says_base(make):
    model = make("stock-smollm").with_weights().write("README.md", "This is a base model.")
    for name in ("config.json", "generation_config.json"):
        model.edit(name, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    model.remove("special_tokens_map.json")
    model.edit("tokenizer_config.json", **dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>"))
    (asked,) = run_check(model, "stop.turn-end", profile="quick").findings
    (unasked,) = run_check(model, "stop.turn-end", generate="never").findings
    assert "the weights give it a probability of" in asked.cause
    assert (asked.fix.startswith("if "), unasked.fix.startswith("if ")) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("saves", ["tables", "rows"])
def test_an_adapter_that_saves_its_new_rows_loads(make, saves):
    model = healthy_weights(make("smollm"))
    rows = {"embed_tokens": [49152], "lm_head": [49152]}
    adapt(model, ["embed_tokens", "lm_head"]) if saves == "tables" else adapt(model, trainable_token_indices=rows)
    results = run_checks(model, "generate.*", profile="quick")
    assert results["generate.adapter"].outcome == results["generate.padding"].outcome == "pass", problems(results)
    assert results["generate.stops"].outcome == "pass"  # on the base's stop id, which it still writes


def test_lora_on_a_shared_expert_is_none_on_the_embeddings(make):
    model = adapt(healthy_weights(make("smollm")))
    path = model.path / "adapter_model.safetensors"
    save_file({name.replace("self_attn", "shared_expert"): each for name, each in load_file(path).items()}, path)
    assert not saved_rows(open_folder(parse_source(str(model), model.path)))[0].low_rank


def test_an_adapter_of_an_image_text_model_loads_whole_or_not_at_all(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, Qwen3_5Config

    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 99}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    whole = AutoModelForImageTextToText.from_config(Qwen3_5Config(text_config=text, vision_config=vision))
    whole.save_pretrained(tmp_path / "base")
    lora = LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    get_peft_model(whole, lora).save_pretrained(tmp_path / "lora")

    def load():
        options = {"saved_as": None, "seq2seq": False, "trust_remote_code": False}
        adapter = torch_model.Adapter(tmp_path / "lora", None, 99)
        return torch_model.load(tmp_path / "base", devices.Placement("cpu"), adapter=adapter, **options).native

    assert all(each.any() for name, each in load().named_parameters() if "lora_B" in name)
    path = tmp_path / "lora" / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): each for name, each in load_file(path).items()}, path)
    with pytest.raises(Skip, match="missing adapter keys"):
        load()


@pytest.mark.slow
def test_a_huge_sharded_model_is_judged_without_being_read(make):
    model, rows, width = make("smollm"), 49152, 400_000  # 39 GB a table, in files with holes
    size = rows * width * 2
    for file, name in (("model-1.safetensors", "model.embed_tokens.weight"), ("model-2.safetensors", "lm_head.weight")):
        header = json.dumps({name: {"dtype": "BF16", "shape": [rows, width], "data_offsets": [0, size]}}).encode()
        with (model.path / file).open("wb") as stream:
            stream.write(struct.pack("<Q", len(header)) + header)
            start = stream.tell()
            for row in [0, 1, *(n for part in (1, 3, 5) for n in range(rows * part // 8, rows * part // 8 + 32))]:
                stream.seek(start + row * width * 2)
                stream.write(torch.randn(64).bfloat16().view(torch.int16).numpy().tobytes())
            stream.truncate(start + size)
    weight_map = {"model.embed_tokens.weight": "model-1.safetensors", "lm_head.weight": "model-2.safetensors"}
    model.write("model.safetensors.index.json", {"weight_map": weight_map}).edit(
        "config.json", tie_word_embeddings=False
    )
    results = run_checks(model, "generate.*", generate="always", device="cpu", require=["generate"])
    assert [check for check, result in results.items() if result.failed] == ["generate.rows", "generate.required"]
    assert "no trained embedding row for <|im_end|>." in text_of(results["generate.rows"])
    assert "do not fit on cpu" in results["generate.stops"].reason


def test_rows_of_a_hub_model_are_read_without_the_file(tmp_path, monkeypatch):
    folder = open_folder(parse_source(SMOLLM, tmp_path))
    folder.repo.download("model.safetensors")
    local = StoredTensors(folder).embeddings.rows([2, 900])
    monkeypatch.setattr(hub.HubRepo, "cached", lambda *_: None)
    assert (StoredTensors(folder).embeddings.rows([2, 900]) == local).all()


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_running_out_of_memory_is_a_clear_skip(make, monkeypatch, error):
    def exhaust(*_, **__):
        raise error

    monkeypatch.setattr("transformers.LlamaForCausalLM.generate", exhaust)
    assert "ran out of memory" in run_check(healthy_weights(make("smollm")), "generate.stops").reason


def test_a_load_error_is_that_of_the_class_that_fits(make):
    model = healthy_weights(make("smollm")).edit("config.json", hidden_act="nonesuch")
    assert "nonesuch" in run_check(model, "generate.stops").reason
