"""Writes a Llama folder that has SmolLM2's tokenizer as GGUF. The llama.cpp package ships no converter."""

import json
from pathlib import Path

import gguf
from safetensors import safe_open


def write_gguf(
    folder: Path,
    target: Path,
    *,
    weights: bool = True,
    pre: str = "smollm",
    bos: bool | None = False,
    eos: bool | None = None,
) -> Path:
    """Without `weights` the file holds only the settings and the vocabulary, and no server can load it."""
    config = _read(folder / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    writer.add_tokenizer_pre(pre)
    if bos is not None:
        writer.add_add_bos_token(bos)
    if eos is not None:
        writer.add_add_eos_token(eos)
    if weights:
        _add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _add_shape(writer, config):
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_head_size(config))
    # transformers 5 moved the base into rope_parameters.
    writer.add_rope_freq_base(float((config.get("rope_parameters") or config)["rope_theta"]))


def _add_tokenizer(writer, folder, config):
    data, settings = _read(folder / "tokenizer.json"), _read(folder / "tokenizer_config.json")
    kinds = gguf.TokenType
    entries = {index: (text, kinds.NORMAL) for text, index in data["model"]["vocab"].items()}
    for token in data["added_tokens"]:
        entries[token["id"]] = (token["content"], kinds.CONTROL if token["special"] else kinds.USER_DEFINED)
    size = max(config["vocab_size"], max(entries) + 1)
    rows = [entries.get(index, (f"[PAD{index}]", kinds.UNUSED)) for index in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in data["model"]["merges"]])

    ids = {text: index for index, (text, _) in entries.items()}
    for role in ("bos", "eos", "pad"):
        if token := settings.get(f"{role}_token"):
            getattr(writer, f"add_{role}_token_id")(ids[token if isinstance(token, str) else token["content"]])

    file = folder / "chat_template.jinja"
    if template := file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template"):
        named = {path.stem: path.read_text(encoding="utf-8") for path in folder.glob("additional_chat_templates/*")}
        writer.add_chat_template(
            [{"name": name, "template": text} for name, text in {"default": template, **named}.items()]
        )


def _add_weights(writer, folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    # Through torch, because numpy has no bfloat16.
    with safe_open(folder / "model.safetensors", "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (not a dict)
            values = tensors.get_tensor(name).float().numpy()
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # transformers rotates a head's two halves against each other; llama.cpp rotates neighbouring rows.
                halves = values.reshape(-1, 2, _head_size(config) // 2, values.shape[1])
                values = halves.transpose(0, 2, 1, 3).reshape(values.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)
