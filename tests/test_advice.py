"""Follow a finding's advice to the letter, and ask the real libraries whether it helped."""

import ast
import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertModel

from support.models import CHATML
from support.running import run_check
from support.scripted import ids_of, script_weights
from zoo import all_faults, files, tokens
from zoo.weights import adapt, healthy_weights

CHAT = [{"role": "user", "content": "Hi"}]
LONG = "x != y, and so on. " * 100
_EDIT = re.compile(r'in (\S+\.json)(?: under (\S+))?, set "(\w+)": ')


def follow(model, finding):
    """By the words of its fix where they spell an edit out, and else by its edits."""
    spelt = [
        (
            found[1],
            [*(found[2].split(".") if found[2] else ()), found[3]],
            json.JSONDecoder().raw_decode(finding.fix, found.end())[0],
        )
        for found in _EDIT.finditer(finding.fix)
    ]
    edits = [(edit.file, list(edit.path), edit.value) for edit in finding.edits]
    assert spelt or edits
    for file, (*parents, key), value in edits if len(edits) > len(spelt) else spelt:
        data = section = model.read(file)
        for parent in parents:
            section = section[parent]
        section[key] = value
        model.write(file, data)


def wrongs(model):
    """What transformers and tokenizers get wrong with the folder."""
    tokenizer, raw = AutoTokenizer.from_pretrained(model.path), Tokenizer.from_file(str(model.path / "tokenizer.json"))
    weights = AutoModelForCausalLM.from_pretrained(model.path)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    try:
        reply = weights.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :].tolist()
    except (TypeError, ValueError):
        reply = []
    rights = {
        "the reply": reply[-1:] == [2] and raw.decode(reply[:-1]).strip() == "Fine now",
        "the end is hidden": raw.decode([2]) == "",
        "the end is one id": raw.encode(f"word{model.end_of_turn}", add_special_tokens=False).ids.count(2) == 1,
        "the prompt stays open": 2 not in tokenizer.encode("Hi"),
        "both give the same ids": all(raw.encode(text).ids == tokenizer.encode(text) for text in (LONG, *["Hi"] * 200)),
        "long texts are kept": len(tokenizer.encode(LONG, truncation=True)) > 512,
        "text comes back": tokenizer.decode(tokenizer.encode("a quick x"), skip_special_tokens=True) == "a quick x",
        "it starts with BOS": prompt[0] == 1,
    }
    return [name for name, is_right in rights.items() if not is_right]


FOLLOWED = (
    "end_of_turn_is_no_stop_id",
    "empty_generation_config",
    "only_config_json_and_it_lacks_it",
    "stop_id_as_text",
    "end_of_turn_suppressed",
    "least_length",
    "stored_truncation",
    "stored_padding",
    "dropout",
    "training_length_saved",
    "class_of_another_family",
    "end_of_turn_not_special",
    "single_word",
    "post_processor_appends_eos",
    "eos_as_bos",
)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [each for each in all_faults() if each.name in FOLLOWED], ids=lambda each: each.name)
def test_an_edit_mends_what_the_libraries_do(make, fault):
    model = healthy_weights(make("mistral"))
    config = model.read("config.json")
    fault.put_in(model)
    if not (model.path / "config.json").exists():
        model.write("config.json", config)
    assert wrongs(model)
    follow(model, run_check(model, fault.check).findings[0])
    assert wrongs(model) == []


def reply_of(weights, tokenizer, /, **options):
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    return weights.generate(**prompt, max_new_tokens=12, **options)[0, prompt["input_ids"].shape[1] :].tolist()


def test_an_adapter_stops_when_it_is_passed_the_ids_and_not_by_its_own_config(make):
    model = make("smollm").edit("generation_config.json", eos_token_id=0)
    adapt(healthy_weights(model), ["embed_tokens", "lm_head"]).change_template("<|done|>", "CLOSE")
    model.edit("generation_config.json", eos_token_id=2)
    weights, tokenizer = AutoPeftModelForCausalLM.from_pretrained(model.path), AutoTokenizer.from_pretrained(model.path)
    assert len(reply_of(weights, tokenizer)) == 12
    (finding,) = run_check(model, "stop.turn-end").findings
    assert (finding.level, finding.edits) == ("fail", ())
    ids = ast.literal_eval(re.match(r"pass eos_token_id=(\[.*?\]) to generate", finding.fix)[1])
    assert reply_of(weights, tokenizer, eos_token_id=ids) == [*ids_of(model, "Fine now"), 2]


def test_a_stop_string_ends_a_reply_in_a_foreign_format(make):
    model = make("mistral").write("chat_template.jinja", CHATML.replace("<|im_end|>", "</turn>"))
    script_weights(model, [model.id_of(piece) for piece in ("Yes", "</", "turn", ">")])
    (finding,) = run_check(model, "stop.plain-text").findings
    follow(model, finding)
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    assert "tokenizer=" in finding.fix
    assert len(reply_of(AutoModelForCausalLM.from_pretrained(model.path), tokenizer, tokenizer=tokenizer)) == 4


def test_renaming_a_harmful_added_token_keeps_the_later_ids(make):
    model = make("smollm")
    model.add_token("ñ")
    later = model.add_token("<|later|>", special=True)
    assert "rename each to an unused name such as <|unused_1|>" in run_check(model, "tokens.added").findings[0].fix
    for file in ("tokenizer.json", "tokenizer_config.json"):
        model.write(file, (model.path / file).read_text().replace('"content": "ñ"', '"content": "<|unused_1|>"'))
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    assert (tokenizer.decode(tokenizer.encode("Mañana")), tokenizer.encode("<|later|>")) == ("Mañana", [later])


def test_single_word_gives_other_words_their_tokens_back(make):
    model = make("smollm")
    sound = ids_of(model, " information")
    tokens.added_word_inside_others(model)
    assert '"single_word": true' in run_check(model, "tokens.added").findings[0].fix
    assert (
        AutoTokenizer.from_pretrained(model.set_flags("informa", single_word=True).path).encode(" information") == sound
    )


def test_restoring_what_transformers_5_saved_keeps_the_added_tokens(make):
    base, model = make("stock-smollm", "base"), make("stock-smollm")
    tokenizer = AutoTokenizer.from_pretrained(base.path)
    tokenizer.add_tokens(["<|new|>"], special_tokens=True)
    tokenizer.save_pretrained(model.path)
    (finding,) = run_check(model, "base.ids", base=base.path).findings
    parts = re.findall(r"normalizer|pre_tokenizer|post_processor|decoder", finding.fix)
    model.edit("tokenizer.json", **{part: base.read("tokenizer.json")[part] for part in parts})
    assert ids_of(model, "a  12<|new|>") == [*ids_of(base, "a  12"), 49152]


@pytest.mark.slow
@pytest.mark.parametrize(
    "put_in",
    [files.embedder_longer_than_its_positions, files.embedder_with_two_limits, files.embedder_pads_on_the_left],
)
def test_an_embedder_then_gives_one_vector_everywhere(make, put_in):
    from sentence_transformers import SentenceTransformer

    def agrees():
        embedder, raw = SentenceTransformer(str(model)), Tokenizer.from_file(str(model.path / "tokenizer.json"))
        try:
            alone, batch = embedder.encode(["Hi"]), embedder.encode(["Hi", LONG])
        except (RuntimeError, IndexError):
            return False
        return abs(alone[0] - batch[0]).max() < 1e-4 and (raw.truncation or {}).get("max_length") in (
            None,
            embedder.max_seq_length,
        )

    model = make("bert")
    BertModel(BertConfig(hidden_size=64, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(model.path)
    put_in(model)
    assert not agrees()
    follow(model, run_check(model, "files.embedder-limits").findings[0])
    assert agrees()
