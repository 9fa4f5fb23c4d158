"""Folders as people publish them: the verdict, its cause, and what `tokcheck fix` does to them."""

import json
import shutil
from contextlib import suppress

import pytest

from pytest_tokcheck.conversations.examples import TWO_TURNS
from pytest_tokcheck.inputs import texts
from support.running import problems, run_checks, run_command, text_of

pytestmark = pytest.mark.slow

# The checks that fail, and words that the findings hold.
WILD = {
    "blip-vqa": ([], ["the generate() of BlipForQuestionAnswering may pass another id"]),
    "deepseek-coder-instruct": (["tokens.added"], ['"Grüße"', "by tokenizer.json alone"]),
    "ft-cogni-lora": ([], ["cuts every text to 512"]),
    "ft-gratefulgpt": (["template.renders"], ["no chat template", "cuts every text to 512"]),
    "ft-phi3-meter-lora": ([], []),
    "ft-reflection-llama-3.1": ([], ["<thinking>, </thinking>, <output>"]),
    "ft-yi1.5-slerp": (["tokens.added", "stop.turn-end"], ["f(a, b)", "<|im_end|> (7)"]),
    "glm-4-9b-chat": ([], ["--tokcheck-trust-remote-code"]),
    "internvl3": ([], ["<|im_end|> (151645), which does not stop"]),
    "molmo-7b-d": (["stop.turn-end"], ["No config holds a stop id", "<|endoftext|> (151643) or <|im_end|>"]),
    "opus-mt-en-mg": ([], []),
    "phi-3-small": (["files.load"], ["cannot read cl100k_base.tiktoken"]),
    "qwen2-audio": ([], []),
    "qwen2-vl": ([], []),
    "qwen2.5-omni": ([], []),
}
NEVER_EDITED = ("blip-vqa", "ft-phi3-meter-lora", "molmo-7b-d")
MENDED = ("llama-3-8b-instruct--launch", "gpt-oss-20b")
PARTS = 6  # so that the workers share the folders, and CI can take half


@pytest.mark.parametrize("name", WILD)
def test_the_verdict_and_its_cause(corpus, tmp_path, name):
    index = {entry["name"]: entry for entry in json.loads((corpus / "wild" / "index.json").read_text())}
    failing, words = WILD[name]
    assert (index.keys(), bool(index[name]["must_fail"])) == (WILD.keys(), bool(failing))
    results = run_checks(corpus / "wild" / name, home=tmp_path, base="none")
    assert [check for check, result in results.items() if result.failed] == failing, problems(results)
    assert sum(result.outcome == "pass" for result in results.values()) > 4 or failing == ["files.load"]
    said = "\n".join(map(text_of, results.values()))
    assert [each for each in words if each not in said] == []


def as_transformers_has_it(folder):
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    seen = {}
    with suppress(Exception):
        seen["config"] = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config().bos_token_id
    with suppress(Exception):
        generation = GenerationConfig.from_pretrained(folder)
        seen["start"] = generation.bos_token_id, generation.decoder_start_token_id
    with suppress(Exception):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        seen["ids"] = tokenizer(list(texts.ORDINARY))["input_ids"]
        seen["texts"] = tokenizer.batch_decode(seen["ids"], clean_up_tokenization_spaces=False)
        seen["chat"] = tokenizer.apply_chat_template(list(TWO_TURNS), return_dict=False)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("part", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n % 2 == 0)) for n in range(PARTS)])
def test_no_fix_does_harm(corpus, tmp_path, part):
    folders = sorted(path for kind in ("models", "wild") for path in (corpus / kind).iterdir() if path.is_dir())
    for folder in folders[part::PARTS]:
        copy = shutil.copytree(folder, tmp_path / folder.name)
        run = run_command(tmp_path, "fix", folder.name, "--write", "--base", "none")
        assert run.status in ((0,) if folder.name in MENDED else (0, 1)), run.output
        if list(copy.glob("*.orig")):
            assert folder.name not in NEVER_EDITED
            assert as_transformers_has_it(copy).items() >= as_transformers_has_it(folder).items(), run.output
        shutil.rmtree(copy)


def test_diff_shows_the_chats_that_another_class_changes(corpus, tmp_path):
    old = corpus / "wild" / "ft-phi3-meter-lora"
    config = shutil.copytree(old, tmp_path / "new") / "tokenizer_config.json"
    config.write_text(config.read_text().replace('"LlamaTokenizer"', '"PreTrainedTokenizerFast"'))
    assert "chats get different ids from AutoTokenizer" in run_command(tmp_path, "diff", old, "new").output
