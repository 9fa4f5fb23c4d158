"""Snapshots fail on a small change of behaviour, say where it is, and ignore everything else."""

import json
import re

import pytest
from transformers import AutoTokenizer

from pytest_tokcheck.snapshots.checksums import checksum, located
from pytest_tokcheck.snapshots.document import FORMAT, changed_lines, dump, header, parse
from pytest_tokcheck.snapshots.topic import changed_in_views
from support.models import CHATML
from support.running import problems, run_check, run_checks, text_of


def record(model, topic="*", **flags):
    results = run_checks(model, f"snapshot.{topic}", snapshot_update=True, generate="never", **flags)
    assert not problems(results)


def recorded(home):
    return {file.name: file.read_bytes() for file in home.glob("snapshots/*/*.snap")}


def failure(model, topic):
    result = run_check(model, f"snapshot.{topic}")
    assert result.outcome == "fail"
    return text_of(result)


@pytest.fixture
def template(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(CHATML)
    return path


@pytest.fixture
def baseline(template, tmp_path):
    record(template, "chats")
    (path,) = tmp_path.glob("snapshots/*/chats.snap")
    return path


def test_two_rare_ids_swapped(make):
    def swap(data):
        vocab = data["model"]["vocab"]
        a, b = (token for token, n in vocab.items() if n in (40001, 47000))
        vocab[a], vocab[b] = vocab[b], vocab[a]

    model = make("smollm")
    record(model, "vocabulary")
    said = failure(model.edit("tokenizer.json", swap), "vocabulary")
    assert "ids 40000-40063" in said
    assert re.search(r'the tokens that differ: 40001 ".+", 47000 "', said)


def test_two_ids_swapped_inside_a_block_are_located():
    tokens = list("abcdefgh")
    assert located(list("abfdecgh"), checksum(tokens)) == [2, 5]
    assert located(list("xbcdefgy"), checksum(tokens)) == []


def test_a_split_pattern_that_loses_its_case_insensitive_contractions(make):
    def split_by(contractions):
        pattern = contractions + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
        return model.edit("tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": [split, level]})

    model = make("smollm")
    record(split_by("(?i:'s|'t|'re|'ve|'m|'ll|'d)"), "encoding")
    assert "contractions" in failure(split_by("(?:'s|'t|'re|'ve|'m|'ll|'d)"), "encoding")


def test_a_view_that_is_as_it_was_is_not_shown():
    old = ["AutoTokenizer: 1 a", "2 b", "tokenizer.json: 1 c"]
    assert changed_in_views(old, ["1 a", "2 b"]) == (["tokenizer.json: 1 c"], ["tokenizer.json: 1 a"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "word", "times"),
    [("qwen2.5-7b-instruct", "helpful", 1), ("qwen2.5-7b-instruct", "helpful", -1), ("gpt-oss-20b", "ChatGPT", -1)],
)
def test_one_word_of_a_default_system_prompt_changes_few_lines(corpus, template, tmp_path, name, word, times):
    source, files = AutoTokenizer.from_pretrained(corpus / "models" / name).chat_template, []
    for text in (source, source.replace(word, "kind", times)):
        template.write_text(text)
        record(corpus / "models" / name, "chats", template=template, home=tmp_path)
        files.append(recorded(tmp_path)["chats.snap"].decode().split("\n"))
    assert 0 < sum(map(len, changed_lines(*files))) <= 12
    assert "## an agent loop, finished" in files[0]


def test_one_merge_lost(make):
    model = make("smollm")
    record(model, "vocabulary")
    model.edit("tokenizer.json", lambda data: data["model"]["merges"].pop(45000))
    (finding,) = run_check(model, "snapshot.vocabulary").findings
    assert finding.input == "merges or scores"
    assert finding.expected.count(" merges from ") == 1


def test_one_code_point_normalized(make):
    model = make("smollm")
    record(model, "encoding")
    rules = [{"type": "Replace", "pattern": {"String": old}, "content": "x"} for old in ("\u2c65", "\U00020bb7")]
    said = failure(model.edit("tokenizer.json", normalizer={"type": "Sequence", "normalizers": rules}), "encoding")
    assert "U+2C00-2C7F" in said
    assert 'normalizer "\U00020bb7" to "x"' in said  # beyond the planes that are swept


def test_the_longest_word_changed(make):
    model = make("bert")
    record(model, "special")
    model.edit("tokenizer.json", lambda data: data["model"].update(max_input_chars_per_word=99))
    assert "more than 99 characters" in failure(model, "special")


@pytest.mark.parametrize(
    ("condition", "where"),
    [("messages[0].role == 'referee'", 'the role "referee"'), ("messages | length > 99", "do not take")],
)
def test_one_word_changed_in_a_rare_branch(template, condition, where):
    source = CHATML + "{% if " + condition + " %}Blow the whistle.{% endif %}"
    template.write_text(source)
    record(template, "chats")
    template.write_text(source.replace("whistle", "horn"))
    said = failure(template, "chats")
    assert where in said
    assert "Blow the horn." in said


def test_a_switch_set_to_its_default_is_recorded(template):
    source = CHATML + "{% if thinking is defined and thinking %}<think>{% endif %}"
    template.write_text(source)
    record(template, "chats")
    template.write_text(source.replace(" and ", " or "))
    assert "thinking = false" in failure(template, "chats")


def test_harmless_edits_change_no_byte_and_the_size_is_bounded(make, tmp_path):
    model = make("smollm")
    record(model)
    before = recorded(tmp_path)
    assert len(before) == 7
    assert sum(map(len, before.values())) < 300_000

    data = model.read("tokenizer.json")
    merges = data["model"]["merges"]
    data["model"]["merges"] = [merge.split(" ") if isinstance(merge, str) else " ".join(merge) for merge in merges]
    model.write("tokenizer.json", json.dumps(data, indent=1, sort_keys=True).replace("\n", "\r\n"))
    source = (model.path / "chat_template.jinja").read_text()
    source = source.replace("for tool in", "for entry in").replace("tool | tojson", "entry | tojson")
    model.remove("chat_template.jinja").edit("tokenizer_config.json", chat_template="{# Version 2 #}\n" + source)
    model.edit("config.json", transformers_version="9.9.9")
    record(model)
    assert recorded(tmp_path) == before


@pytest.mark.slow
def test_recording_again_gives_the_same_bytes_under_each_profile(make, tmp_path):
    model = make("smollm")
    recordings = []
    for seed, profile in enumerate(("quick", "standard", "nightly")):
        record(model, profile=profile, seed=seed)
        recordings.append(recorded(tmp_path))
    assert recordings[0] == recordings[1] == recordings[2] != {}


def test_a_baseline_with_fewer_cases_still_passes(template, baseline):
    baseline.write_bytes(dump(parse(baseline.read_text("utf-8"), baseline.name)[:3]).encode())
    result = run_check(template, "snapshot.chats")
    assert (result.outcome, result.cases) == ("pass", 3)


def test_the_inputs_in_the_settings_are_recorded(make, tmp_path):
    model = make("smollm")
    settings = 'texts = ["Order 66b"]\nstop-strings = ["Over."]\nchats = [[{ role = "user", content = "Ahoy" }]]\n'
    (tmp_path / "tokcheck.toml").write_text(settings)
    for topic in ("texts", "chats", "st*"):
        record(model, topic)
    files = recorded(tmp_path)
    assert b'## "Order 66b"' in files["texts.snap"]
    assert b'## "Order 66b"' in files["streams.snap"]
    assert b'## "Over." after a word' in files["stops.snap"]
    assert b'"Ahoy<|im_end|>\\n"' in files["chats.snap"]

    (tmp_path / "tokcheck.toml").write_text(settings.replace("66b", "67c"))
    result = run_check(model, "snapshot.texts")
    assert result.outcome == "warn"
    assert "Order 67c" in text_of(result)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text.replace("\n## ", "\n<<<<<<< HEAD\n## ", 1), "merge-conflict markers"),
        (lambda text: text.replace(f"format {FORMAT}", f"format {FORMAT + 1}", 1), "upgrade pytest-tokcheck"),
        (lambda text: text[: text.index("> {") + 9], "not JSON, at line 4"),
        (lambda text: text.replace("\n> {", "\n{", 2), "cannot be replayed"),
        (lambda text: text.replace("\n\n## ", "\n@ lost\n\n## ", 2).replace("\n@ lost", "", 1), "names a passage"),
        (lambda text: header(), "cut short"),
        (lambda text: text[: text.index("im_start")], "cut short"),
        (lambda text: text[:10], "does not begin with"),
        (lambda text: "", "is empty"),
    ],
)
def test_a_damaged_baseline_is_named(template, baseline, damage, words):
    baseline.write_bytes(damage(baseline.read_text("utf-8")).encode())
    said = failure(template, "chats")
    assert words in said
    assert "chats.snap" in said


def test_crlf_line_ends_in_a_baseline_pass(template, baseline):
    baseline.write_bytes(baseline.read_bytes().replace(b"\n", b"\r\n"))
    assert run_check(template, "snapshot.chats").outcome == "pass"
