import shutil

from support.models import MISTRAL_DATA, ModelFolder
from zoo import fault, template_fault
from zoo.references import exchange_ids
from zoo.tokens import wrap_with


def _exported(name, check, level, change, *says):
    """A copy of the folder with a fault, as the other form."""

    def put_in(model):
        other = ModelFolder(shutil.copytree(model.path, model.path.with_name("export")), model.family)
        change(other)
        return {"against": [str(other)]}

    put_in.__name__ = name
    fault(check, level, *says)(put_in)


def _drops_blank_lines(model):
    steps = [
        {"type": "Split", "pattern": {"String": "\n\n"}, "behavior": "Removed", "invert": False},
        model.read("tokenizer.json")["pre_tokenizer"],
    ]
    model.edit("tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})


def _forgets_the_opener(model):
    model.edit(
        "tokenizer.json",
        lambda d: d.update(added_tokens=[t for t in d["added_tokens"] if t["content"] != model.opener]),
    )


_exported("cut_short", "parity.reads", "fail", lambda m: m.write("tokenizer.json", "{"), "export/ cannot be loaded")
_exported("ids_exchanged", "parity.vocabulary", "fail", lambda m: exchange_ids(m, 30000, 30001), "30000-30001")
_exported(
    "merge_lost",
    "parity.vocabulary",
    "warn",
    lambda m: m.edit("tokenizer.json", lambda d: d["model"]["merges"].pop(900)),
    "rank 900",
)
_exported(
    "end_of_turn_plain", "parity.vocabulary", "fail", lambda m: m.set_flags(m.end_of_turn, special=False), "as special"
)
_exported("other_bos", "parity.ends", "fail", lambda m: wrap_with(m, [m.spare]), "BOS rule")
_exported(
    "stop_id_lost",
    "parity.ends",
    "fail",
    lambda m: m.edit("generation_config.json", eos_token_id=m.id_of(m.spare)),
    "lacks the stop id",
)
_exported(
    "blank_lines_lost", "parity.ids", "fail", _drops_blank_lines, "line breaks", '"\\n\\n"', "export/ stands alone"
)
_exported("role_token_as_text", "parity.markers", "fail", _forgets_the_opener, "out as text")
_exported(
    "end_of_turn_strips",
    "parity.markers",
    "fail",
    lambda m: m.set_flags(m.end_of_turn, rstrip=True),
    "beside a special token",
)
_exported(
    "stops_on_a_word",
    "parity.ends",
    "fail",
    lambda m: m.edit("generation_config.json", eos_token_id=[m.id_of(m.end_of_turn), 5000]),
    "ordinary text",
)
_exported(
    "header_always",
    "parity.chats",
    "warn",
    lambda m: m.change_template("if add_generation_prompt", "if true"),
    "a finished reply",
)
_exported("template_cut", "parity.chats", "fail", lambda m: m.write("chat_template.jinja", "{% if"), "template raises")
_exported("no_decoder", "parity.decoding", "fail", lambda m: m.edit("tokenizer.json", decoder=None), "decoder differs")
_exported("no_template", "parity.chats", "fail", lambda m: m.remove("chat_template.jinja"), "no chat template")
_exported(
    "tools_renamed",
    "parity.chats",
    "warn",
    lambda m: m.change_template("OPENtools", "OPENfunctions"),
    "tool definitions",
)

template_fault(
    "relies_on_trimming",
    "parity.minijinja",
    "warn",
    "{%- if add_generation_prompt %}\n    {{-",
    "{% if add_generation_prompt %}\n{{",
    "trim_blocks",
)
template_fault(
    "python_method",
    "parity.minijinja",
    "warn",
    "{{- content + ",
    "{{- content.expandtabs() + ",
    "cannot render",
    "expandtabs",
)


@fault("parity.chats", "fail", "mistral-common", families=("stock-mistral", "tekken"))
def extra_space_in_the_template(model):
    model.write(
        "chat_template.jinja", "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    )


@fault("parity.chats", "fail", "mistral-common", families=("stock-mistral",))
def extra_space_in_a_template_that_refuses_system_messages(model):
    refusal = "{{ raise_exception('no') if messages[0].role == 'system' }}"
    extra_space_in_the_template(model)
    model.write("chat_template.jinja", refusal + (model.path / "chat_template.jinja").read_text())


@fault("parity.ids", "fail", "plain words", families=("mistral", "t5"))
def sentencepiece_file_of_another_model(model):
    return {"against": [str(shutil.copyfile(MISTRAL_DATA / "tokenizer.model.v1", model.path.with_name("other.model")))]}


@fault("parity.minijinja", "warn", "spelt exactly", "does not read chat_template.jinja")
def as_shipped(model):
    pass


template_fault(
    "tojson_argument", "parity.minijinja", "warn", "tool | tojson", "tool | tojson(ensure_ascii=False)", "but indent"
)
template_fault(
    "string_method",
    "parity.minijinja",
    "note",
    "{{- content + ",
    "{{- content.strip() + ",
    "methods: strip",
    "llama.cpp",
)
