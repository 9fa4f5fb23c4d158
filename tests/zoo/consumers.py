"""Faults that only a model's real consumers show."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.gguf_export import write_gguf
from support.running import run_checks
from zoo import fault
from zoo.files import as_embedder
from zoo.templates import take_images
from zoo.weights import edit_weights, healthy_weights

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}


def other_python():
    if "TOKCHECK_OTHER_PYTHON" not in os.environ:
        pytest.skip("set TOKCHECK_OTHER_PYTHON to a Python with transformers 4.57")
    return {"against": [f"python:{os.environ['TOKCHECK_OTHER_PYTHON']}"]}


def padded(model):
    return model.edit("tokenizer_config.json", pad_token={"smollm": "<|endoftext|>", "mistral": "<unk>"}[model.family])


def as_classifier(model):
    name = model.read("config.json")["architectures"][0].replace("CausalLM", "SequenceClassification")
    names = dict(enumerate(("bad", "fair", "good")))
    labels = {"id2label": names, "label2id": {name: n for n, name in names.items()}}
    padded(model).edit("config.json", architectures=[name], pad_token_id=0, **labels)
    return model.edit("tokenizer_config.json", padding_side="right").remove(
        "generation_config.json", "chat_template.jinja"
    )


def as_llava(model):
    text, placeholder = model.read("config.json"), {"smollm": "<|endoftext|>", "mistral": "<unk>"}[model.family]
    vision = {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14, **TOWER}
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "image_token_id": 0}
    take_images(model).write("config.json", {**config, "text_config": text, "vision_config": vision})
    model.edit("tokenizer_config.json", pad_token=model.end_of_turn)
    sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    model.write("preprocessor_config.json", {"image_processor_type": "CLIPImageProcessor", **sizes})
    counts = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    return model.write(
        "processor_config.json", {"processor_class": "LlavaProcessor", "image_token": placeholder, **counts}
    )


def as_lora(model, name=lambda name: name, up=0.5, **settings):
    base = shutil.copytree(healthy_weights(model).path, model.path.with_name(f"{model.path.name}-base"))
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
    model.remove("config.json", "model.safetensors")
    model.write("adapter_config.json", config | {"base_model_name_or_path": str(base)} | settings)
    stem = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    tensors = {name(f"{stem}A.weight"): torch.ones(4, 64), name(f"{stem}B.weight"): torch.full((64, 4), up)}
    save_file(tensors, model.path / "adapter_model.safetensors")
    return model


def with_gguf(model, **stated):
    """Beside the folder's own files. Its metadata may say otherwise than its tensors."""
    config = healthy_weights(model).read("config.json")
    write_gguf(model.edit("config.json", **stated).path, model.path / "m.gguf")
    return model.write("config.json", config)


def renamed(model, change):
    tensors = load_file(healthy_weights(model).path / "model.safetensors")
    save_file({change(name): tensor for name, tensor in tensors.items()}, model.path / "model.safetensors")


@fault("dryrun.class", "fail", "cannot build", "hidden_act")
def unknown_activation(model):
    model.edit("config.json", hidden_act="swiglu")


@fault("dryrun.class", "fail", "has no model_type")
def no_model_type(model):
    model.edit("config.json", lambda config: config.pop("model_type"))


@fault("dryrun.class", "warn", "names the class FSDP", '"architectures": ["')
def wrapper_in_architectures(model):
    model.edit("config.json", architectures=["FSDP" + model.read("config.json")["architectures"][0]])


@fault("dryrun.batch", "fail", "generate() raises", "temperature in generation_config.json is 0")
def samples_at_zero(model):
    model.edit("generation_config.json", do_sample=True, temperature=0.0)


@fault("dryrun.batch", "warn", "raises on a padded batch", '"pad_token_id": 0')
def classifier_without_pad_id(model):
    as_classifier(model).edit("config.json", pad_token_id=None)


@fault("dryrun.batch", "fail", "another result in a padded batch", '"pad_token_id": 0')
def classifier_with_another_pad_id(model):
    as_classifier(model).edit("config.json", pad_token_id=2)


@fault("dryrun.stops", "fail", "goes on after the end of a", "generation_config.json")
def stop_id_where_nothing_reads_it(model):
    model.write("generation_config.json", {"text_config": {"eos_token_id": 2}})


@fault("dryrun.tensors", "fail", "random numbers", '"_orig_mod."')
def saved_compiled(model):
    renamed(model, lambda name: f"_orig_mod.{name}")


@fault("dryrun.tensors", "fail", "another shape", '"intermediate_size": 32')
def config_of_another_size(model):
    healthy_weights(model).edit("config.json", intermediate_size=128)


@fault("dryrun.tensors", "fail", "finds no tensor", '"num_hidden_layers": 1')
def layers_pruned(model):
    healthy_weights(model).edit("config.json", num_hidden_layers=2)


@fault("dryrun.tensors", "warn", "no place for 1 tensor", "v_head")
def value_head_left_in(model):
    edit_weights(healthy_weights(model), lambda tensors: tensors.update({"v_head.summary.weight": torch.ones(1, 64)}))


@fault("dryrun.tensors", "fail", "no tensor is quantized")
def quantization_left_after_merging(model):
    healthy_weights(model).edit("config.json", quantization_config={"quant_method": "bitsandbytes"})


@fault("dryrun.adapter", "fail", "loads none", 'lack "model."')
def trained_on_the_bare_decoder(model):
    as_lora(model, lambda name: name.replace("model.model.model", "model.model"))


@fault("dryrun.adapter", "fail", "another shape", '"r": 4')
def another_rank(model):
    as_lora(model, r=8)


@fault("dryrun.adapter", "fail", "finds no tensor", "score")
def classifier_head_unsaved(model):
    as_lora(model, task_type="SEQ_CLS")


@fault("dryrun.adapter", "fail", "changes nothing", "lora_B is zero")
def saved_untrained(model):
    as_lora(model, up=0.0)


@fault("dryrun.processor", "fail", "writes 15 image tokens", "16 image features", "processor_config.json")
def class_token_uncounted(model):
    as_llava(model).edit("processor_config.json", num_additional_image_tokens=0)


@fault("dryrun.processor", "fail", "processor's config", "is missing")
def processor_lost(model):
    as_llava(model).remove("preprocessor_config.json", "processor_config.json")
    model.write("model.safetensors.index.json", {"weight_map": {}})


@fault("snapshot.media", "fail", "placeholders: 16")
def fewer_image_tokens(model):
    run_checks(as_llava(model), "snapshot.media", snapshot_update=True)
    model.edit("processor_config.json", patch_size=28)


@fault("dryrun.embedder", "fail", "the same vector", "lasttoken", families=("mistral",))
def decoder_pooled_at_bos(model):
    as_embedder(model, "cls_token").edit("tokenizer_config.json", padding_side="right")


@fault("dryrun.embedder", "warn", "another vector in a padded batch", "padding_side", families=("bert",))
def padding_shifts_positions(model):
    as_embedder(model).edit("tokenizer_config.json", padding_side="left")


@fault("dryrun.embedder", "fail", "cannot load", "default_prompt_name", families=("bert",))
def unknown_default_prompt(model):
    as_embedder(model).write("config_sentence_transformers.json", {"prompts": {}, "default_prompt_name": "search"})


@fault("dryrun.gguf", "fail", "llama.block_count is 2", "gguf-set-metadata")
def one_block_too_many(model):
    with_gguf(model, num_hidden_layers=2)


@fault("files.setting-names", "warn", "only in rope_parameters", '"rope_theta": 500000')
def rotary_base_only_under_its_new_name(model):
    model.edit("config.json", lambda config: config.pop("rope_theta", None))
    model.edit("config.json", rope_parameters={"rope_type": "default", "rope_theta": 500000})


@fault("files.setting-names", "warn", "Nothing reads max_tokens", "max_new_tokens")
def name_of_another_api(model):
    model.edit("generation_config.json", max_tokens=512)


@fault("files.setting-names", "warn", "does not turn do_sample on")
def temperature_without_sampling(model):
    model.edit("generation_config.json", temperature=0.6)


@fault("parity.configs", "fail", "transformers 4.57", "rope_theta")
def version_4_takes_its_default(model):
    rotary_base_only_under_its_new_name(model)
    return other_python()


@fault("files.exports", "fail", "search.max_length", "context_length is 4096")
def longer_than_the_context(model):
    model.write("genai_config.json", {"model": {"context_length": 4096}, "search": {"max_length": 8192}})


@fault("files.exports", "fail", "tells MLX", "8 bits")
def other_bits_for_mlx(model):
    tensors = {"lm_head.weight": torch.zeros(4, 8, dtype=torch.int32), "lm_head.scales": torch.ones(4, 1)}
    save_file(tensors, model.edit("config.json", quantization={"bits": 8, "group_size": 64}).path / "model.safetensors")


@fault("files.labels", "warn", "disagree", '"good": 2')
def label_maps_of_two_runs(model):
    as_classifier(model).edit("config.json", label2id={"good": 0, "fair": 1, "bad": 2})


@fault("tokens.vocabulary", "warn", "no text can reach them")
def cased_vocabulary_lowered(model):
    model.edit("tokenizer.json", normalizer={"type": "Lowercase"})


def with_card(model, arguments=""):
    code = f'messages = [{{"role": "user", "content": prompt}}]\ntokenizer.apply_chat_template(messages, {arguments})'
    return model.write("README.md", f"# Use\n\n```python\n{code}\n```\n")


@fault("template.card", "warn", "passes enable_thinking", "no such variable")
def switch_of_the_base(model):
    with_card(model, "tokenize=False, enable_thinking=False")


@fault("template.tool-calls", "warn", 'credited to "unknown"', "tool_call_id")
def result_known_only_by_name(model):
    header = "{{- 'OPEN' + message.role + '\\n' }}"
    model.change_template(
        header, header + "{%- if message.role == 'tool' %}{{- message.name or 'unknown' }}: {% endif %}"
    )


@fault("parity.llama-cpp", "warn", "llama.cpp cannot render")
def filter_that_llama_cpp_lacks(model):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server")
    model.change_template("message.role + ", "message.role | center(1) + ")


@fault("files.setting-names", "warn", "use_cache in generation_config.json is false")
def cache_left_off_by_the_trainer(model):
    model.edit("generation_config.json", use_cache=False)
