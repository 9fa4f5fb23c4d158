import numpy
from safetensors.numpy import save_file

from support.models import MISTRAL_DATA
from zoo import fault

EVERY = ("smollm", "mistral", "bert", "t5")
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 2104556\n"


@fault("files.load", "fail", "tokenizer.json is a Git LFS pointer", "git lfs pull", families=EVERY)
def lfs_pointer(model):
    model.write("tokenizer.json", LFS)


@fault("files.load", "fail", "tokenizer.json is cut short")
def half_downloaded(model):
    model.write("tokenizer.json", (model.path / "tokenizer.json").read_bytes()[:500_000])


@fault("files.load", "fail", "no vocabulary file", families=("smollm", "mistral", "gpt2"))
def no_vocabulary(model):
    model.remove("tokenizer.json", "vocab.json", "merges.txt")


@fault("files.load", "fail", "generation_config.json is not valid JSON", "line 2")
def trailing_comma(model):
    model.write("generation_config.json", '{"eos_token_id": 2,\n}')


@fault("files.load", "fail", "tokenizer_config.json starts with a byte-order mark")
def byte_order_mark(model):
    model.write("tokenizer_config.json", b"\xef\xbb\xbf" + (model.path / "tokenizer_config.json").read_bytes())


@fault("files.load", "fail", "chat_template.jinja is UTF-16")
def saved_as_utf_16(model):
    model.write("chat_template.jinja", "{{ messages }}".encode("utf-16"))


@fault("files.load", "fail", "tokenizer.json", "out of vocabulary")
def merge_of_unknown_tokens(model):
    model.edit("tokenizer.json", lambda data: data["model"].update(merges=["qqqq zzzz"]))


@fault(
    "files.views", "warn", "Digits", '"tokenizer_class": "PreTrainedTokenizerFast"', families=("stock-smollm", "gpt2")
)
def class_drops_a_step(model):
    digits = {"type": "Digits", "individual_digits": True}
    model.edit(
        "tokenizer.json",
        lambda d: d.update(pre_tokenizer={"type": "Sequence", "pretokenizers": [digits, d["pre_tokenizer"]]}),
    )


@fault("files.views", "fail", "loses text", "rebuilds the tokenizer")
def class_of_another_family(model):
    model.remove("config.json")
    model.edit(
        "tokenizer_config.json", tokenizer_class="GPT2Tokenizer" if model.family == "mistral" else "GemmaTokenizer"
    )


@fault("files.reload", "warn", "<extra>", "save_pretrained")
def token_only_in_the_config(model):
    model.edit("tokenizer_config.json", additional_special_tokens=["<extra>"])


@fault("files.portable", "warn", "TokenizersBackend")
def class_of_version_5(model):
    model.edit("tokenizer_config.json", tokenizer_class="TokenizersBackend")


@fault("files.portable", "warn", "additional_special_tokens")
def list_of_extra_tokens(model):
    model.edit("tokenizer_config.json", extra_special_tokens=[model.opener])


@fault("files.config-ids", "fail", "eos_token_id in generation_config.json", "an ordinary token", '"eos_token_id": 2')
def ordinary_token_as_stop_id(model):
    model.edit("generation_config.json", eos_token_id=[2, 1500])


@fault("files.config-ids", "fail", "not a number")
def stop_id_as_text(model):
    model.edit("generation_config.json", eos_token_id="2")


@fault("files.config-ids", "warn", "text_config.bos_token_id in config.json", "not an id of this vocabulary")
def stale_id_in_the_text_config(model):
    model.edit("config.json", text_config={"bos_token_id": 128000})


@fault("files.embeddings", "fail", "<pad!>", "pad_token uses it", "resize_token_embeddings")
def pad_token_without_a_row(model):
    model.add_token("<pad!>", special=True)
    model.edit("tokenizer_config.json", pad_token="<pad!>")


@fault("files.embeddings", "warn", "model.embed_tokens.weight in model.safetensors")
def config_resized_and_weights_not(model):
    rows = model.add_token("<unused!>")
    model.edit("config.json", vocab_size=rows + 1)
    save_file({"model.embed_tokens.weight": numpy.ones((rows, 2), "float32")}, model.path / "model.safetensors")


@fault("files.stored-limits", "warn", "512 tokens", '"truncation": null', families=("smollm", "mistral", "t5"))
def stored_truncation(model):
    model.edit(
        "tokenizer.json", truncation={"direction": "Right", "max_length": 512, "strategy": "LongestFirst", "stride": 0}
    )


@fault("files.stored-limits", "warn", "64 ids", '"padding": null')
def stored_padding(model):
    padding = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_to_multiple_of": None}
    model.edit("tokenizer.json", padding={**padding, "pad_id": 2, "pad_type_id": 0, "pad_token": model.end_of_turn})


@fault("files.agreement", "fail", "added_tokens_decoder in tokenizer_config.json", "loads as")
def ids_exchanged_in_the_config(model):
    def exchange(config):
        table = config["added_tokens_decoder"]
        table["1"], table["2"] = table["2"], table["1"]

    model.edit("tokenizer_config.json", exchange)


@fault("files.agreement", "warn", "added_tokens in tokenizer.json", "<late>", "without a gap")
def gap_before_an_added_token(model):
    model.add_token("<late>")
    model.edit("tokenizer.json", lambda data: data["added_tokens"][-1].update(id=data["added_tokens"][-1]["id"] + 5))


@fault("files.agreement", "fail", "post_processor")
def post_processor_with_a_stale_id(model):
    bos = model.read("tokenizer_config.json")["bos_token"]
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    tokens = {bos: {"id": bos, "ids": [1000], "tokens": [bos]}}
    model.edit(
        "tokenizer.json",
        post_processor={"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens},
    )


@fault("files.agreement", "fail", "tokenizer.json lacks <|im_edn|>")
def misspelt_eos_token(model):
    model.edit("tokenizer_config.json", eos_token="<|im_edn|>")


@fault("files.agreement", "warn", "tokenizer.model disagrees", families=("mistral", "t5"))
def sentencepiece_file_of_another_model(model):
    model.remove("spiece.model").write("tokenizer.model", (MISTRAL_DATA / "tokenizer.model.v1").read_bytes())


@fault("files.agreement", "warn", "merges.txt", families=("stock-smollm", "gpt2"))
def spare_merges_cut_short(model):
    model.write("merges.txt", "\n".join((model.path / "merges.txt").read_text().split("\n")[:9000]))


@fault("files.agreement", "warn", "two different tokens as eos_token")
def stale_special_tokens_map(model):
    model.write("special_tokens_map.json", {"eos_token": model.spare})


@fault("files.template-copies", "warn", "chat_template.jinja wins", "tokenizer_config.json")
def stale_template_copy(model):
    model.edit("tokenizer_config.json", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")


@fault("files.max-length", "warn", "512, far below")
def training_length_saved(model):
    model.edit("tokenizer_config.json", model_max_length=512)


@fault("files.max-length", "warn", "4,096, above", families=("gpt2", "bert"))
def longer_than_the_positions(model):
    model.edit("tokenizer_config.json", model_max_length=4096)


@fault("files.portable", "warn", "no class FooTokenizer")
def unknown_class(model):
    model.edit("tokenizer_config.json", tokenizer_class="FooTokenizer")


def as_embedder(model, pooling="mean_tokens", limit=256):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    model.write("modules.json", modules).write("sentence_bert_config.json", {"max_seq_length": limit})
    model.write("1_Pooling/config.json", {"word_embedding_dimension": 64, **modes})
    if model.family == "mistral":
        model.edit("tokenizer_config.json", pad_token="<unk>")
    return model.remove("chat_template.jinja", "generation_config.json")


@fault("files.pooling", "warn", "add_eos_token is true, but tokenizer.json adds no EOS", "a word of the text")
def embedder_loses_its_eos(model):
    as_embedder(model, "lasttoken").edit("tokenizer_config.json", add_eos_token=True)


@fault("files.pooling", "warn", "pools the token after the text")
def last_token_pooled_without_eos(model):
    as_embedder(model, "lasttoken")


@fault("files.pooling", "fail", "pools the token before the text", families=("bert",))
def cls_pooled_without_cls(model):
    as_embedder(model, "cls_token").edit("tokenizer.json", post_processor=None)


@fault("files.pooling", "warn", "1_Pooling/config.json is missing", families=("bert",))
def pooling_folder_not_uploaded(model):
    as_embedder(model).remove("1_Pooling/config.json")


@fault("files.embedder-limits", "fail", "the model has 512 positions", families=("bert",))
def embedder_longer_than_its_positions(model):
    as_embedder(model, limit=1024)


@fault("files.embedder-limits", "warn", "cuts texts at 512 tokens, and sentence-transformers at 256", families=EVERY)
def embedder_with_two_limits(model):
    stored_truncation(as_embedder(model))


@fault("files.embedder-limits", "warn", "pads on the left", families=("bert",))
def embedder_pads_on_the_left(model):
    as_embedder(model).edit("tokenizer_config.json", padding_side="left")


@fault("files.embedder-limits", "fail", "no pad token", families=("gpt2",))
def embedder_without_a_pad_token(model):
    as_embedder(model)


@fault("files.embedder-limits", "warn", "pads with", families=("mistral",))
def embedder_pads_with_another_token(model):
    stored_padding(as_embedder(model))
