"""The audit on real trainers, and what the audit of a file says of them."""

import itertools
import json
import pickle
from importlib.metadata import PackageNotFoundError

import pytest
import torch
import yaml
from datasets import Dataset
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from pytest_tokcheck import check_trainer
from pytest_tokcheck.backends import trl_version
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.training.norms import TRL_LENGTH
from support.running import problems, run_checks, run_command, text_of
from support.scripted import ids_of
from zoo.data import CHAT, rendered, replies_only, write_rows
from zoo.weights import healthy_weights

QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "per_device_train_batch_size": 2}
CHATS = [{"messages": CHAT}, {"messages": CHAT[:2]}, {"messages": CHAT[2:]}]
COMPLETIONS = [{"prompt": CHAT[:3], "completion": CHAT[3:]}, {"prompt": CHAT[:1], "completion": CHAT[1:2]}]
PAIRS = [{"prompt": CHAT[:n], "chosen": CHAT[1:2], "rejected": CHAT[3:]} for n in (1, 3)]


@pytest.fixture(params=["smollm", "mistral"])
def model(make, request):
    model = healthy_weights(make(request.param))
    return model.edit("tokenizer_config.json", pad_token=model.end_of_turn)


def sft(model, rows, **settings):
    config = SFTConfig(str(model.path / "out"), **QUIET, **settings)
    return SFTTrainer(str(model), config, train_dataset=Dataset.from_list(rows))


def dpo(model, rows, **settings):
    config = DPOConfig(str(model.path / "out"), **QUIET, **settings)
    return DPOTrainer(str(model), args=config, train_dataset=Dataset.from_list(rows))


def plain(model, rows, collator):
    tokenizer, weights = AutoTokenizer.from_pretrained(model.path), AutoModelForCausalLM.from_pretrained(model.path)
    config = TrainingArguments(str(model.path / "out"), **QUIET)
    return Trainer(weights, config, collator(tokenizer), rows, processing_class=tokenizer)


def found(trainer, tmp_path):
    check_trainer(trainer, report=[tmp_path / "r.json"])
    checks = json.loads((tmp_path / "r.json").read_text())["models"][0]["checks"]
    assert [check for check in checks if check["outcome"] == "error"] == []
    assert any(check["id"] == "data.terminator" and check["cases"] for check in checks)
    findings = (each for check in checks for each in check["findings"] if each["level"] != "note")
    return {each["key"].rpartition("/")[2]: each for each in findings}


def said_of_the_file(model, rows):
    results = run_checks(model, "data.*", **write_rows(model, rows))
    return {each.key.rpartition("/")[2] for result in results.values() for each in result.findings}


@pytest.mark.slow
def test_sound_trainers_pass(model, tmp_path):
    assert run_command(model.path, "fix", ".", "--assistant-mask", "--write").status == 0
    encoded = [replies_only(model, rendered(model))] * 3
    trainers = {
        "chats": sft(model, CHATS),
        "completions": sft(model, COMPLETIONS),
        "replies": sft(model, CHATS, assistant_only_loss=True),
        "packed": sft(model, CHATS * 3, packing=True, max_length=200),
        "packed replies": sft(model, CHATS * 3, packing=True, assistant_only_loss=True, max_length=200),
        "wrapped": sft(model, CHATS * 3, packing=True, packing_strategy="wrapped", max_length=37),
        "packed and padded": sft(model, CHATS * 3, packing=True, max_length=200, pad_to_multiple_of=64),
        "without padding": sft(model, COMPLETIONS, padding_free=True, max_length=None),
        "encoded": sft(model, encoded),
        "preferences": dpo(model, PAIRS),
        "transformers": plain(model, encoded, DataCollatorForSeq2Seq),
        "flattened": plain(model, encoded, lambda _: DataCollatorWithFlattening()),
    }
    assert {name: found(trainer, tmp_path) for name, trainer in trainers.items()} == {name: {} for name in trainers}


def test_a_collator_that_masks_the_end_token_as_padding(model, tmp_path):
    rows = [{"input_ids": ids_of(model, rendered(model))}] * 2
    trainer = plain(model, rows, lambda tokenizer: DataCollatorForLanguageModeling(tokenizer, mlm=False))
    finding = found(trainer, tmp_path)["masked"]
    assert (finding["level"], "pad" in finding["cause"], "[-100] 2 " in finding["actual"]) == ("fail", True, True)


def test_a_max_length_that_cuts_the_end_token_off(model, tmp_path):
    length = len(ids_of(model, rendered(model))) - 4
    finding = found(sft(model, CHATS[:1] * 2, max_length=length), tmp_path)["cut"]
    assert (finding["level"], f"max_length={length}" in finding["cause"]) == ("fail", True)


def test_dropped_rows_are_counted(model, tmp_path):
    long = {"prompt": [{"role": "user", "content": "On. " * 300}], "completion": CHAT[1:2]}
    assert found(sft(model, [*COMPLETIONS, long], max_length=200), tmp_path)["dropped-rows"]["summary"] == (
        "Preparation dropped 1 of 3 rows."
    )


def test_a_reply_that_is_preferred_to_itself(model, tmp_path):
    assert list(found(dpo(model, [*PAIRS, PAIRS[0] | {"rejected": CHAT[1:2]}]), tmp_path)) == ["same-sides"]


def test_the_trainer_is_left_as_it_was(model):
    trainer = sft(model, CHATS)

    def state():
        parts = (trainer.data_collator, trainer.state, list(trainer.train_dataset), torch.get_rng_state().tolist())
        backend = trainer.processing_class.backend_tokenizer
        return pickle.dumps(parts), {key: id(value) for key, value in vars(trainer).items()}, backend.to_str()

    before = state()
    check_trainer(trainer)
    assert state() == before


@pytest.mark.slow
def test_what_the_audit_of_a_file_says_of_trl_is_true(model, tmp_path):
    text = rendered(model).rstrip() + "\n"
    sharegpt = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello."}]}
    assert sft(model, CHATS).args.max_length == TRL_LENGTH
    for row, of_the_file, of_the_trainer in [
        ({"text": text}, "trainer-second-end", {"end-twice"}),
        ({"prompt": "The sky is ", "completion": "blue."}, "seam", {"seam"}),
        ({"messages": CHAT, "rationale": "Since it is so."}, "unread", {"unread"}),
        (sharegpt, "sharegpt", {"role"}),
    ]:
        assert of_the_file in said_of_the_file(model, [row])
        assert of_the_trainer <= set(found(sft(model, [row]), tmp_path))

    beside = {"prompt": "Hi", "messages": CHAT}
    assert "prompt-column" in said_of_the_file(model, [beside])
    with pytest.raises(KeyError, match="completion"):
        sft(model, [beside])

    pair = {"prompt": "The sky is", "completion": " blue."}
    assert "trainer-ends" in said_of_the_file(model, [pair])
    assert sft(model, [pair]).train_dataset[0]["labels"][-1] == 2
    starts_twice = sft(model, [{"text": text}]).train_dataset[0]["input_ids"][:2] == [1, 1]
    assert ("trainer-bos" in said_of_the_file(model, [{"text": text}])) == starts_twice


@pytest.mark.parametrize(("release", "is_doubled"), [("1.20.0", True), ("1.21.0", False), (None, True)])
def test_a_second_bos_goes_by_the_installed_trl(make, monkeypatch, release, is_doubled):
    def version(name):
        if release is None:
            raise PackageNotFoundError(name)
        return release

    monkeypatch.setattr(trl_version, "version", version)
    model = healthy_weights(make("mistral"))
    prompt = rendered(model).rpartition(CHAT[3]["content"])[0]
    of_texts = run_checks(model, "data.*", **write_rows(model, [{"text": rendered(model)}]))
    of_prompts = audited_by_config(model, {"num_generations": 2}, [{"prompt": prompt}])
    for result in (of_texts["data.format"], of_prompts["data.format"]):
        assert [each.key for each in result.findings] == ["data.format/trainer-bos"] * is_doubled


def test_trl_appends_the_eos_where_the_template_has_another_end(make):
    model = healthy_weights(make("smollm")).edit("tokenizer_config.json", eos_token="<|endoftext|>")
    prompt, _, reply = rendered(model).rpartition(CHAT[3]["content"])
    row = {"prompt": prompt, "completion": CHAT[3]["content"]}
    assert "trainer-other-end" in said_of_the_file(model, [row])
    assert sft(model, [row]).train_dataset[0]["labels"][-1] == 0 != ids_of(model, reply)[0]


@pytest.mark.slow
def test_a_yaml_config_needs_no_weights(make, tmp_path):
    model = make("smollm")
    rows = write_rows(model, CHATS)["data"]
    config = {"model_name_or_path": str(model), "datasets": [{"path": "json", "data_files": str(rows)}], "bf16": True}

    def run(**settings):
        (tmp_path / "sft.yaml").write_text(yaml.safe_dump(config | settings))
        return run_command(tmp_path, "check", "--trainer", "sft.yaml", "-k", "data.")

    assert run(packing=True, max_length=256).status == 0
    assert "max_length=20 " in " ".join(run(max_length=20).output.split())
    model.write("chat_template.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}")
    assert "--assistant-mask" in run(assistant_only_loss=True).output


@pytest.mark.slow
def test_a_prompt_holds_the_date_of_its_row(model, tmp_path):
    dated = "{% set messages = [{'role': 'system', 'content': strftime_now('Today is %d %b %Y, a %A.')}] + messages %}"
    model.write("chat_template.jinja", dated + (model.path / "chat_template.jinja").read_text())
    assert found(sft(model, COMPLETIONS), tmp_path) == found(dpo(model, PAIRS), tmp_path) == {}
    ids = ids_of(model, rendered(model))
    other_prompt = {"prompt": CHAT[2:3], "completion": CHAT[3:], "input_ids": ids}
    assert "seam" in said_of_the_file(model, [other_prompt])


@pytest.mark.slow
def test_rows_that_were_rendered_with_a_generation_prompt(make, tmp_path):
    model = healthy_weights(make("smollm"))
    text = AutoTokenizer.from_pretrained(model.path).apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    assert "prompt-at-end" in said_of_the_file(model, [{"text": text}])
    assert list(found(sft(model, [{"text": text}]), tmp_path)) == ["prompt-at-end"]


@pytest.mark.slow
def test_a_max_length_between_two_replies(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    first, whole = (len(tokenizer.apply_chat_template(chat, return_dict=False)) for chat in (CHAT[:2], CHAT))
    for length, keys in ((first, ["turns-cut"]), (first + 5, ["turns-cut"]), (whole, [])):
        assert list(found(sft(model, CHATS[:1], max_length=length), tmp_path)) == keys


@pytest.mark.slow
def test_a_loss_mask_that_the_trainer_throws_away(model, tmp_path):
    row = replies_only(model, rendered(model))
    masked = {"input_ids": row["input_ids"], "completion_mask": [int(label != -100) for label in row["labels"]]}
    overwritten = plain(model, [row] * 2, lambda tokenizer: DataCollatorForLanguageModeling(tokenizer, mlm=False))
    assert "mask-lost" in found(overwritten, tmp_path)
    assert list(found(sft(model, [masked]), tmp_path)) == ["mask-lost"]
    for choice in (True, False):
        assert found(sft(model, [masked], completion_only_loss=choice), tmp_path) == {}


@pytest.mark.slow
def test_a_pad_token_without_an_embedding(model, tmp_path):
    row = replies_only(model, rendered(model))
    trainer = plain(model, [row] * 2, lambda tokenizer: DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=97))
    trainer.model.resize_token_embeddings(len(trainer.processing_class))
    trainer.processing_class.add_special_tokens({"pad_token": "[NEW]"})
    assert "resize_token_embeddings" in found(trainer, tmp_path)["no-embedding"]["fix"]
    trainer.model.resize_token_embeddings(len(trainer.processing_class))
    assert found(trainer, tmp_path) == {}


@pytest.mark.slow
def test_a_text_that_lost_its_answer(make, tmp_path):
    model = healthy_weights(make("mistral")).remove("chat_template.jinja")
    rows = [{"text": f"### Instruction:\nName a tide.\n\n### Response:\n{answer}"} for answer in ("", "Neap.")]
    assert "empty-reply" in said_of_the_file(model, rows)
    assert found(sft(model, rows), tmp_path)["empty-reply"]["summary"] == "1 of 2 rows have an empty reply."


@pytest.mark.slow
def test_a_template_that_leaves_the_last_reply_open(make, tmp_path):
    model = healthy_weights(make("smollm"))
    turns = (
        "{% for m in messages %}{{ '<|im_end|>' if m.role == 'user' else '<|im_start|>' }}{{ m.content }}{% endfor %}"
    )
    model.write("chat_template.jinja", turns + "{{ '<|im_start|>' if add_generation_prompt }}")
    assert "open-end" in said_of_the_file(model, CHATS)
    assert list(found(sft(model, CHATS), tmp_path)) == ["open-end"]
    assert found(sft(model, [{"text": rendered(model) + "<|im_end|>"}]), tmp_path) == {}


@pytest.mark.slow
def test_a_stream_is_read_to_its_end_or_to_max_rows(make):
    model = healthy_weights(make("smollm"))
    sound = replies_only(model, rendered(model))

    def stream(length):
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                for number in itertools.islice(itertools.count(1), length):
                    yield sound | {"input_ids": [10**6, *sound["input_ids"][1:]]} if number == 10_021 else sound

        tokenizer, weights = AutoTokenizer.from_pretrained(model.path), AutoModelForCausalLM.from_pretrained(model.path)
        config = TrainingArguments(str(model.path / "out"), max_steps=1, **QUIET)
        return Trainer(weights, config, train_dataset=Stream(), processing_class=tokenizer)

    assert "row 10021" in str(check_trainer(stream(10_050), select="data.rows"))
    assert not check_trainer(stream(None), select="data.rows", max_rows=50).failed


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("packing: false\neos_token: '<|endoftext|>'", "<|im_end|>"),
        ("max_length: 512", "no setting tells which is meant"),
    ],
)
def test_the_config_says_which_trainer_it_is_for(make, settings, words):
    model = make("smollm")
    row = {"text": rendered(model).replace("<|im_end|>", ""), "chosen": "Yes.", "rejected": "No."}
    config = model.write("run.yaml", settings).path / "run.yaml"
    assert words in problems(run_checks(model, "data.*", trainer=config, **write_rows(model, [row] * 2)))


def audited_by_config(model, settings, rows=None):
    config = model.write("run.yaml", yaml.safe_dump(settings)).path / "run.yaml"
    return run_checks(model, "data.*", trainer=config, **(write_rows(model, rows) if rows else {}))


@pytest.mark.slow
def test_kto_and_grpo_are_told_by_their_settings(make):
    model = make("smollm")
    rows = [COMPLETIONS[1] | {"label": label} for label in (True, False)]
    assert not problems(audited_by_config(model, {"desirable_weight": 1.0}, rows), ("fail", "warn", "error"))
    assert "max_length=12" in problems(audited_by_config(model, {"desirable_weight": 1.0, "max_length": 12}, rows))
    prompts = [{"prompt": CHAT[:1], "completion": "for the reward"}, {"prompt": [{"role": "User", "content": "Hi"}]}]
    results = audited_by_config(model, {"num_generations": 2}, prompts)
    assert "only the prompts" in text_of(results["data.rows"])
    assert "User" in text_of(results["data.content"])


def test_the_configs_revision_is_the_one_checked(tmp_path):
    (tmp_path / "sft.yaml").write_text("model_name_or_path: org/model\nmodel_revision: step-100")
    (source,) = load_options({"trainer": "sft.yaml"}, tmp_path).model
    assert (source.repo, source.revision) == ("org/model", "step-100")


@pytest.mark.slow
def test_rows_with_images_go_through_the_processor(tmp_path):
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What colour is it?"}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "It is red."}]}
    row = {"messages": [question, answer], "images": [Image.new("RGB", (32, 32), "red")]}
    Dataset.from_list([row] * 2).to_parquet(tmp_path / "rows.parquet")

    def audited(settings):
        (tmp_path / "sft.yaml").write_text(settings)
        given = {"trainer": "sft.yaml", "data": "rows.parquet", "base": "none"}
        return run_checks("HuggingFaceTB/SmolVLM-256M-Instruct", "data.*", home=tmp_path, **given)

    sound = audited("max_length: null")
    assert not problems(sound, ("fail", "warn", "error"))
    assert sound["data.terminator"].outcome == "pass"
    # The text alone is far shorter. The image's tokens are not.
    assert "max_length cuts into the tokens of an image" in problems(audited("max_length: 256"))


def test_a_mixture_is_audited_in_its_fractions(make):
    model, entries = make("smollm"), []
    for name, fraction in (("a", 0.75), ("b", 0.25)):
        model.write(f"{name}.jsonl", "\n".join([json.dumps(CHATS[0])] * 6))
        entries.append({"path": "json", "data_files": f"{name}.jsonl", "fraction": fraction})
    assert "The 8 rows" in text_of(audited_by_config(model, {"datasets": entries, "packing": False})["data.rows"])


@pytest.mark.slow
def test_a_new_end_token_under_a_lora_cannot_be_learned(make, tmp_path):
    from peft import LoraConfig

    model = healthy_weights(make("smollm"))
    new_id = model.add_token("<|done|>", special=True)
    model.change_template("CLOSE", "<|done|>").edit("tokenizer_config.json", eos_token="<|done|>")

    def trainer(saved):
        weights = AutoModelForCausalLM.from_pretrained(model.path)
        weights.resize_token_embeddings(new_id + 1)
        lora = LoraConfig(target_modules=["q_proj"], modules_to_save=saved)
        config = SFTConfig(str(model.path / "out"), **QUIET)
        return SFTTrainer(weights, config, train_dataset=Dataset.from_list(CHATS), peft_config=lora)

    assert "<|done|>" in found(trainer(None), tmp_path)["frozen-row"]["summary"]
    assert found(trainer(["embed_tokens", "lm_head"]), tmp_path) == {}
