"""Faults that show only against a reference: the base model, or a snapshot."""

import shutil

from support.running import run_checks
from zoo import fault
from zoo.tokens import replacing, wrap_with


def derived(model):
    """Keep the folder as it is now as the base."""
    shutil.copytree(model.path, model.path.parent / "base")
    return {"base": model.path.parent / "base"}


def exchange_ids(model, first, second):
    def exchange(data):
        vocabulary = data["model"]["vocab"]
        a, b = (next(token for token, n in vocabulary.items() if n == wanted) for wanted in (first, second))
        vocabulary[a], vocabulary[b] = second, first

    model.edit("tokenizer.json", exchange)


@fault("base.vocabulary", "fail", "2 ids of the base", "30000-30001")
def ids_exchanged(model):
    options = derived(model)
    exchange_ids(model, 30000, 30001)
    return options


@fault("base.ids", "fail", "Ordinary text gets different ids", "pre_tokenizer")
def split_pattern_changed(model):
    options = derived(model)
    steps = [{"type": "Punctuation", "behavior": "Isolated"}, model.read("tokenizer.json")["pre_tokenizer"]]
    model.edit("tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    return options


@fault("base.ids", "warn", "normalizer")
def rare_text_normalized(model):
    options = derived(model)
    model.edit("tokenizer.json", normalizer={"type": "NFC"})
    return options


@fault("base.ids", "fail", "BOS or EOS was lost or added")
def bos_lost(model):
    wrap_with(model, [model.spare])
    options = derived(model)
    model.edit("tokenizer.json", post_processor=None)
    return options


@fault("base.lost", "fail", "The base has a chat template")
def template_lost(model):
    options = derived(model)
    model.remove("chat_template.jinja")
    return options


@fault("base.lost", "fail", "The base stops on", "still uses it")
def stop_id_lost(model):
    options = derived(model)
    model.edit("generation_config.json", eos_token_id=model.id_of(model.spare))
    return options


@fault("base.lost", "fail", "special in the base")
def special_flag_lost(model):
    options = derived(model)
    model.set_flags(model.opener, special=False)
    return options


@fault("base.format", "warn", "functions")
def format_changed(model):
    options = derived(model)
    model.change_template("OPENtools", "OPENfunctions")
    return options


def _after_recording(check, change, *says):
    def put_in(model):
        run_checks(model, check, snapshot_update=True)
        change(model)

    put_in.__name__ = "changed_since_recording"
    fault(check, "fail", *says)(put_in)


def _normalizing(old, new):
    return lambda model: model.edit("tokenizer.json", normalizer=replacing(old, new))


_after_recording("snapshot.texts", _normalizing("fox", "cat"), "The quick brown fox")
_after_recording("snapshot.chats", lambda model: model.change_template("<think>", "<ponder>"), "<ponder>")
_after_recording("snapshot.streams", lambda model: model.set_flags(model.end_of_turn, special=False), "The end.")
_after_recording("snapshot.stops", lambda model: model.add_token("END", special=True), "never stops")
_after_recording(
    "snapshot.special", lambda model: model.edit("config.json", eos_token_id=1), "eos_token_id in config.json"
)
_after_recording("snapshot.vocabulary", lambda model: exchange_ids(model, 30000, 30001), "29952")
_after_recording("snapshot.encoding", _normalizing("ᚠ", "f"), "U+1680")


@fault("base.ids", "warn", "merges", families=("smollm", "gpt2"))
def one_merge_lost(model):
    options = derived(model)
    model.edit("tokenizer.json", lambda data: data["model"]["merges"].pop(30000))
    return options
