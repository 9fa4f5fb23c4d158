import json

import pytest

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.review.changes import compare
from zoo.references import exchange_ids
from zoo.tokens import replacing


def changes(old, new):
    options = load_options({"model": [str(old), str(new)]}, old.path.parent)
    return compare(*(Model(source, options) for source in options.model))


def merges(model, change):
    model.edit("tokenizer.json", lambda data: change(data["model"]["merges"]))


def test_reformatting_is_no_change(make):
    new = make("smollm", "new").change_template("{%- if tools %}", "{#- Tools first. #}{%- if tools %}")
    data = new.read("tokenizer.json")
    data["model"]["merges"] = [merge.split(" ") for merge in data["model"]["merges"]]
    assert changes(make("smollm"), new.write("tokenizer.json", json.dumps(data, indent=1))) == []


@pytest.mark.parametrize(
    ("edit", "title", "shortest"),
    [
        (lambda m: m.edit("tokenizer.json", normalizer=replacing("ᚠ", "f")), "The normalizer changed", '"ᚠ"'),
        (lambda m: m.edit("tokenizer.json", normalizer={"type": "Lowercase"}), "The normalizer changed", '"B"'),
        (
            lambda m: m.edit("tokenizer.json", lambda d: d["pre_tokenizer"]["pretokenizers"].pop(0)),
            "split pattern",
            '"  1"',
        ),
        (lambda m: merges(m, lambda all: all.remove("Ġqu ick")), "1 merge removed", '" quick"'),
        (lambda m: merges(m, lambda all: all.append(all.pop(all.index("h e")))), "1 merge moved", None),
    ],
)
def test_the_shortest_text_shows_the_change(make, edit, title, shortest):
    new = make("smollm", "new")
    edit(new)
    first = changes(make("smollm"), new)[0]
    assert title in first.title
    assert first.examples[0].old != first.examples[0].new
    assert first.examples[0].input == shortest if shortest else len(first.examples[0].input) <= 6


def test_the_most_harmful_change_comes_first(make):
    new = (
        make("mistral", "new")
        .change_template("OPENassistant", "OPENbot")
        .edit("generation_config.json", eos_token_id=5)
    )
    exchange_ids(new, 30000, 30001)
    new.add_token("<new>")
    new.set_flags("[INST]", special=False)
    titles = [change.title for change in changes(make("mistral"), new)]
    words = [
        "2 tokens renumbered",
        "1 token added without an embedding row",
        "stop ids",
        'writes "bot" in place of "assistant"',
        "flags of 1 added token",
    ]
    assert len(titles) == len(words), titles
    assert all(word in title for word, title in zip(words, titles, strict=True)), titles
