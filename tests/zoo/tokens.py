from zoo import fault, template_fault, with_code


def wrap_with(model, before=(), after=()):
    def special(token):
        return {"SpecialToken": {"id": token, "type_id": 0}}

    single = [*map(special, before), {"Sequence": {"id": "A", "type_id": 0}}, *map(special, after)]
    tokens = {token: {"id": token, "ids": [model.id_of(token)], "tokens": [token]} for token in (*before, *after)}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    model.edit(
        "tokenizer.json",
        post_processor={"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens},
    )


def replacing(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def bos_of(model):
    return model.read("tokenizer_config.json")["bos_token"]


@fault("tokens.round-trip", "fail", "normalizer (Lowercase)", families=("smollm", "mistral", "gpt2"))
def lowercase(model):
    model.edit("tokenizer.json", normalizer={"type": "Lowercase"})


@fault("tokens.round-trip", "fail", "the decoder")
def no_decoder(model):
    model.edit("tokenizer.json", decoder=None)


@fault("tokens.round-trip", "fail", "byte_fallback", families=("mistral", "mixtral"))
def byte_fallback_off(model):
    model.edit("tokenizer.json", lambda data: data["model"].update(byte_fallback=False))


@fault("tokens.round-trip", "fail", "pre_tokenizer")
def whitespace_split(model):
    steps = [{"type": "WhitespaceSplit"}, model.read("tokenizer.json")["pre_tokenizer"]]
    model.edit("tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})


@fault("tokens.round-trip", "warn", "look-alikes", "NFKC")
def nfkc(model):
    model.edit("tokenizer.json", normalizer={"type": "NFKC"})


@fault("tokens.code-points", "warn", "U+16A0", "normalizer (Replace)")
def one_rune_replaced(model):
    model.edit("tokenizer.json", normalizer=replacing("ᚠ", "f"))


@fault("tokens.clean-up", "warn", "x!= y")
def clean_up(model):
    model.edit("tokenizer_config.json", clean_up_tokenization_spaces=True)


@fault("tokens.markers", "fail", "single_word")
def single_word(model):
    model.set_flags(model.end_of_turn, single_word=True)


@fault("tokens.markers", "fail", "split_special_tokens")
def split_special_tokens(model):
    model.edit("tokenizer_config.json", split_special_tokens=True)


@fault("tokens.markers", "fail", "tokenizer.json does not list it")
def role_token_only_in_the_config(model):
    model.edit(
        "tokenizer.json",
        lambda d: d.update(added_tokens=[t for t in d["added_tokens"] if t["content"] != model.opener]),
    )


@fault("tokens.marker-whitespace", "warn", "rstrip")
def rstrip(model):
    model.set_flags(model.end_of_turn, rstrip=True)


@fault("tokens.special-flags", "fail", "is not hidden", '"special": true')
def end_of_turn_not_special(model):
    model.set_flags(model.end_of_turn, special=False)


@fault("tokens.special-flags", "warn", "<think>", '"special": false')
def think_tag_special(model):
    model.add_token("<think>", special=True)


@fault("tokens.special-flags", "fail", "Ordinary text vanishes")
def word_made_special(model):
    model.add_token("quick", special=True)


@fault("tokens.added", "warn", "Größe", families=("smollm", "gpt2"))
def added_word_with_an_accent(model):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    model.edit(
        "tokenizer.json",
        lambda d: d["added_tokens"].append({"id": len(d["model"]["vocab"]), "content": "Größenwahn", **flags}),
    )


template_fault(
    "template_doubles_bos", "tokens.double-bos", "fail", "{%- if tools %}", "{{- bos_token }}{%- if tools %}", "twice"
)


@fault("tokens.double-bos", "fail", "post_processor")
def post_processor_doubles_bos(model):
    wrap_with(model, [bos_of(model)] * 2)


@fault("tokens.missing-bos", "warn", "add_bos_token is true")
def flag_without_effect(model):
    model.edit("tokenizer.json", post_processor=None).edit("tokenizer_config.json", add_bos_token=True)


@fault("tokens.missing-bos", "warn", "a chat does not")
def chat_without_bos(model):
    wrap_with(model, [model.spare])
    model.edit("tokenizer_config.json", bos_token=model.spare)
    model.write("chat_template.jinja", (model.path / "chat_template.jinja").read_text().replace("{{- bos_token }}", ""))


@fault("tokens.extra-eos", "fail", "post_processor")
def post_processor_appends_eos(model):
    wrap_with(model, after=[model.end_of_turn])


@fault("tokens.extra-eos", "warn", '"add_eos_token": false')
def add_eos_token(model):
    model.edit("tokenizer_config.json", add_eos_token=True)


template_fault(
    "prompt_ends_in_eos",
    "tokens.extra-eos",
    "fail",
    "'OPENassistant\\n'",
    "'OPENassistant\\nCLOSE'",
    "The prompt ends in",
)


@fault("tokens.deterministic", "fail", "dropout of 0.1", '"dropout": null')
def dropout(model):
    model.edit("tokenizer.json", lambda data: data["model"].update(dropout=0.1))


@fault("tokens.pad", "warn", "is a special token of the template")
def opener_as_pad(model):
    model.edit("tokenizer_config.json", pad_token=model.opener)


@fault("tokens.pad", "note", "also the EOS token")
def eos_as_pad(model):
    model.edit("tokenizer_config.json", pad_token=model.end_of_turn)


@fault("tokens.control-text", "note", "sends the special token's id 2")
def as_shipped(model):
    pass


def _without_merges_of(data, token):
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in data["model"]["merges"])
    data["model"]["merges"] = [pair for pair in pairs if token not in (*pair, "".join(pair))]


@fault("tokens.vocabulary", "warn", "no token: 30000")
def gap_in_the_vocabulary(model):
    def remove(data):
        token = next(token for token, n in data["model"]["vocab"].items() if n == 30000)
        del data["model"]["vocab"][token]
        _without_merges_of(data, token)

    model.edit("tokenizer.json", remove)


@fault("tokens.vocabulary", "warn", "two tokens: 20001")
def two_tokens_with_one_id(model):
    model.edit("tokenizer.json", lambda data: data["model"]["vocab"].update(zzqq=20001))


@fault("tokens.vocabulary", "fail", "the id 4,000,000,000")
def absurd_id(model):
    model.edit("tokenizer.json", lambda data: data["model"]["vocab"].update(zzqq=4_000_000_000))


@fault("tokens.merges", "fail", "merges are incomplete", families=("smollm", "mistral", "gpt2"))
def merges_cut_short(model):
    model.edit("tokenizer.json", lambda data: data["model"].update(merges=data["model"]["merges"][:10_000]))


@fault("tokens.user-code", "fail", "has no generation prompt")
def encode_chat_without_the_header(model):
    return with_code(model, "def encode_chat(t, messages): return t.apply_chat_template(messages, return_dict=False)")


@fault("tokens.user-code", "fail", "returns a BatchEncoding")
def encode_chat_returns_a_mapping(model):
    return with_code(model, "def encode_chat(t, messages): return t.apply_chat_template(messages, return_dict=True)")


@fault("tokens.merges", "fail", "out of order")
def merges_reversed(model):
    model.edit("tokenizer.json", lambda data: data["model"]["merges"].reverse())


@fault("tokens.missing-bos", "fail", "bos_token is", '"bos_token": ')
def eos_as_bos(model):
    wrap_with(model, [bos_of(model)])
    model.change_template("{%- if tools %}", "{{- bos_token }}{%- if tools %}")
    model.edit("tokenizer_config.json", bos_token=model.end_of_turn)


@fault("tokens.special-flags", "warn", "by tokenizer.json alone")
def end_of_turn_not_special_in_the_file(model):
    model.edit("tokenizer.json", lambda data: data["added_tokens"][2].update(special=False))


@fault("tokens.special-flags", "warn", "<output>, </output> are hidden")
def tags_of_the_answer_special(model):
    model.add_token("<output>", special=True), model.add_token("</output>", special=True)


@fault("tokens.added", "fail", "corrupt ordinary text", "as a byte", families=("smollm",))
def added_letter(model):
    model.add_token("ü")


@fault("tokens.added", "fail", "corrupt ordinary text", "gains a space", families=("mistral",))
def added_punctuation(model):
    prefix = [{"type": "Prepend", "prepend": "\u2581"}, replacing(" ", "\u2581")]
    model.edit("tokenizer.json", normalizer={"type": "Sequence", "normalizers": prefix}, pre_tokenizer=None)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    comma = {"id": model.id_of(","), "content": ",", **flags}
    model.edit("tokenizer.json", lambda data: data["added_tokens"].append(comma))


@fault("tokens.added", "warn", "cuts other words apart: informa", "single_word")
def added_word_inside_others(model):
    model.add_token("informa")
