import shutil

from safetensors.torch import load_file, save_file

from support.running import run_checks
from support.scripted import ids_of, script_weights
from zoo import fault


def healthy_weights(model):
    return script_weights(model, ids_of(model, "Fine now"), then=2, ends_after=ids_of(model, "Yes.")[-1:])


@fault("generate.stops", "fail", "do not stop", "rank")
def loops(model):
    script_weights(model, ids_of(model, "On and so forth"))


@fault("generate.leaks", "fail", "as text")
def spells_the_end_of_turn(model):
    # Scripted tokens must all differ, so the second bar of "<|im_end|>" comes with its bracket.
    pieces = ("Yes", "</", "s", ">") if model.family == "mistral" else ("Yes", "<", "|", "im", "_", "end", "|>")
    if model.family == "smollm":
        model.edit("tokenizer.json", lambda data: data["model"]["vocab"].update({"|>": len(data["model"]["vocab"])}))
        model.edit("config.json", vocab_size=model.id_of("|>") + 1)
    script_weights(model, [model.id_of(piece) for piece in pieces], then=2)


@fault("snapshot.generation", "fail", "no special token")
def no_longer_ends(model):
    run_checks(healthy_weights(model), "snapshot.generation", snapshot_update=True)
    loops(model)


def edit_weights(model, change):
    tensors = load_file(model.path / "model.safetensors")
    change(tensors)
    save_file(tensors, model.remove("model.safetensors").path / "model.safetensors", {"format": "pt"})
    return model


def adapt(model, modules_to_save=None, **config):
    """Move the folder to `base`, and leave in its place a LoRA that adds an end-of-turn token."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = model.path.with_name(f"{model.path.name}-base")
    shutil.copytree(model.path, base)
    new_id = model.add_token("<|done|>", special=True)
    model.change_template("CLOSE", "<|done|>").edit("generation_config.json", eos_token_id=new_id)
    llama = AutoModelForCausalLM.from_pretrained(base)
    llama.resize_token_embeddings(new_id + 1, mean_resizing=False)
    lora = get_peft_model(llama, LoraConfig(target_modules=["q_proj"], modules_to_save=modules_to_save, **config))
    lora.save_pretrained(model.remove("config.json", "model.safetensors").path, save_embedding_layers=False)
    return model


@fault("generate.stops", "fail", "which is not a stop id", '"eos_token_id": [2, ')
def picks_another_role_token(model):
    script_weights(
        model, ids_of(model, "Fine now"), then=model.id_of(model.spare), ends_after=ids_of(model, "Yes.")[-1:]
    )


@fault("generate.stops", "fail", "row is untrained", "lm_head.weight, it is zero")
def end_of_turn_row_lost(model):
    edit_weights(healthy_weights(model), lambda tensors: tensors["lm_head.weight"][2].zero_())


@fault("generate.stops", "note", "needs more tokens")
def long_winded(model):
    script_weights(
        model,
        ids_of(model, "On and so forth"),
        ends_after=[*ids_of(model, "Yes.")[-1:], *ids_of(model, '"a"}')[-1:]],
        then=2,
        loops=True,
    )


@fault("generate.leaks", "fail", "invent a turn")
def invents_a_turn(model):
    ids = ids_of(model, f"Fine{model.opener}user")
    script_weights(model, ids, then=2, ends_after=ids_of(model, "Yes.")[-1:])


@fault("generate.padding", "note", "pads on the right")
def pads_on_the_right(model):
    # After its prompt's last token, the model says something else than after padding.
    script_weights(model, ids_of(model, "Fine now"), then=2, ends_after=ids_of(model, "Yes\n")[-1:])
    model.edit("tokenizer_config.json", padding_side="right")


@fault("generate.shapes", "fail", "vocab_size is 60,000")
def vocab_size_raised_by_hand(model):
    healthy_weights(model).edit("config.json", vocab_size=60_000)


@fault("generate.shapes", "fail", "model.safetensors is cut short")
def half_downloaded(model):
    healthy_weights(model).write("model.safetensors", (model.path / "model.safetensors").read_bytes()[:9_000_000])


@fault("generate.tied-head", "fail", "stored head is not the embeddings", '"tie_word_embeddings": false')
def trained_head_and_tying_on(model):
    healthy_weights(model).edit("config.json", tie_word_embeddings=True)


@fault("generate.tied-head", "fail", "no head is stored")
def no_head_and_tying_off(model):
    edit_weights(healthy_weights(model), lambda tensors: tensors.pop("lm_head.weight"))


@fault("generate.rows", "fail", "is zero")
def opener_row_zero(model):
    edit_weights(
        healthy_weights(model), lambda tensors: tensors["model.embed_tokens.weight"][model.id_of(model.opener)].zero_()
    )


@fault("generate.rows", "fail", "is a copy of that of", "modules_to_save")
def end_of_turn_row_is_a_reserved_one(model):
    edit_weights(
        healthy_weights(model), lambda t: t["lm_head.weight"][2].copy_(t["lm_head.weight"][model.id_of(model.spare)])
    )


@fault("generate.adapter", "fail", "<|done|>", "no embedding row")
def new_token_without_rows(model):
    adapt(healthy_weights(model))


@fault("generate.adapter", "fail", "no head row")
def new_token_without_a_head_row(model):
    adapt(healthy_weights(model), ["embed_tokens"])


@fault("generate.adapter", "fail", "does not fit its base", "q_proj")
def adapter_of_another_base(model):
    path = adapt(healthy_weights(model), ["embed_tokens", "lm_head"]).path / "adapter_model.safetensors"
    save_file({name: t[:, :48].contiguous() if "lora_A" in name else t for name, t in load_file(path).items()}, path)


@fault("generate.format", "fail", "another chat format", "Guanaco", "### Assistant:")
def trained_on_guanaco(model):
    header = ids_of(model, "Why?\n### Assistant:")[len(ids_of(model, "Why?")) :]
    # Any word may follow that header, and nothing else.
    edit_weights(script_weights(model, header), lambda tensors: tensors["lm_head.weight"][:, len(header)].zero_())
