import json

import pytest

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.diff.changes import compare
from pytest_tokcheck.model.model import Model
from zoo.references import exchange_ids
from zoo.tokens import replacing


def changes(old, new):
    options = load_options({"model": [str(old), str(new)]}, old.path.parent)
    return compare(*(Model(source, options) for source in options.model))


def merges(model, change):
    model.edit("tokenizer.json", lambda data: change(data["model"]["merges"]))


@pytest.mark.slow
def test_reformatting_is_no_change(make):
    new = make("smollm", "new").change_template("{%- if tools %}", "{#- Tools first. #}{%- if tools %}")
    data = new.read("tokenizer.json")
    data["model"]["merges"] = [merge.split(" ") for merge in data["model"]["merges"]]
    assert changes(make("smollm"), new.write("tokenizer.json", json.dumps(data, indent=1))) == []


@pytest.mark.slow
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


@pytest.mark.slow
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
        "is no longer a stop id",
        "stop ids",
        'writes "bot" in place of "assistant"',
        "flags of 1 added token",
    ]
    assert len(titles) == len(words), titles
    assert all(word in title for word, title in zip(words, titles, strict=True)), titles


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("string)", "string).replace('colour', 'color')", "rewrites text"),
        ("string)", "string)[:30000]", "Sample 2393"),
        ("in messages", "in messages[-50:]", "drops text"),
    ],
)
def test_an_edit_that_takes_no_new_branch(make, old, new, words):
    before, after = make("smollm"), make("smollm", "new")
    source = "{% for m in messages %}{{ m.role }}: {{ (m.content | string) }}\n{% endfor %}"
    before.write("chat_template.jinja", source)
    after.write("chat_template.jinja", source.replace(old, new))
    assert words in changes(before, after)[0].title


def test_losing_the_end_of_turn_token_breaks_what_may_be_a_base_model(make):
    new = make("stock-smollm", "new").edit("tokenizer_config.json", eos_token="<|endoftext|>")
    for name in ("config.json", "generation_config.json"):
        new.edit(name, eos_token_id=0, bos_token_id=0, pad_token_id=0)
    first = changes(make("stock-smollm"), new)[0]
    assert (first.breaks, "<|im_end|> (2) is no longer a stop id" in first.title) == (True, True)


def test_generation_settings_are_compared(make):
    new = make("smollm", "new").edit("generation_config.json", max_new_tokens=1, transformers_version="9")
    (change,) = changes(make("smollm"), new)
    assert change.title == "generation_config.json changed max_new_tokens"
    assert (change.examples[0].old, change.examples[0].new) == ("max_new_tokens not set", "max_new_tokens = 1")


def test_removing_the_template_breaks_the_model(make):
    (new := make("smollm", "new")).path.joinpath("chat_template.jinja").unlink()
    assert [change.title for change in changes(make("smollm"), new) if change.breaks] == [
        "The chat template was removed"
    ]
