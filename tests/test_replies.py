"""The reference parser, whose form of a reply comes from the template alone."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pytest_tokcheck import reference
from pytest_tokcheck.conversations.examples import ONE_TURN
from pytest_tokcheck.prompts.probe import probe
from pytest_tokcheck.replies import parser, samples
from pytest_tokcheck.replies.message import Call, Parsed, difference
from pytest_tokcheck.replies.writer import Writer
from pytest_tokcheck.template.jinja import Template, TemplateFile
from support.agents import TEMPLATE, as_agent
from support.models import CHATML
from support.running import problems, run_check, run_checks
from zoo import with_code
from zoo.parsers import IN_XML, with_tagged_calls

CALL = '<tool_call>\n{"name": "tide_table", "arguments": {"days": 3}}\n</tool_call>'


def writer_of(source):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return Writer(probe(Template(TemplateFile("t", {"default": source}), tokens, {})))


@pytest.fixture
def parse(make):
    tokenizer = AutoTokenizer.from_pretrained(as_agent(make("smollm")).path)

    def parse(text, tools=samples.TOOLS, **arguments):
        prompt = tokenizer.apply_chat_template(ONE_TURN, add_generation_prompt=True, return_dict=False, **arguments)
        return reference.parse_reply(tokenizer, prompt, iter(tokenizer.encode(text)), tools)

    return parse


def test_a_reply_is_an_openai_message(parse):
    message = parse(f"<think>\nHmm.\n</think>\n\nOne moment 🦜\n{CALL}\n{CALL}<|im_end|>")
    first, second = message.pop("tool_calls")
    assert message == {"role": "assistant", "reasoning_content": "Hmm.", "content": "One moment 🦜"}
    assert first["function"] == second["function"] == {"name": "tide_table", "arguments": '{"days": 3}'}
    assert (first["type"], len(first["id"]), first["id"] == second["id"]) == ("function", 9, False)
    assert parse(CALL)["content"] is None


def test_the_prompt_may_open_the_reasoning(parse):
    assert Parsed.of(parse("Hmm.</think>Yes.", opens=True)) == Parsed("Yes.", "Hmm.")
    assert Parsed.of(parse("Hmm, and", opens=True)) == Parsed("", "Hmm, and")


def test_what_is_no_whole_call_stays_content(parse):
    for text, tools in ((CALL[:45], samples.TOOLS), (CALL, None), ("a <tool", samples.TOOLS)):
        assert parse(text, tools) == {"role": "assistant", "content": text}


def test_a_stream_of_whitespace_does_not_hold_back_what_began_as_markup():
    chunks = iter(["<", *["\n"] * 5000])
    deltas = parser.parse(parser.derive(writer_of(TEMPLATE)), "", chunks, samples.TOOLS)
    assert next(deltas) == {"content": "<"}
    assert len(list(chunks)) > 4000


def test_it_does_not_guess_at_calls_that_the_template_never_writes(make):
    tokenizer = AutoTokenizer.from_pretrained(make("stock-smollm").path)
    assert reference.parse_reply(tokenizer, [], tokenizer.encode("Hi<|im_end|>"), None)["content"] == "Hi"
    with pytest.raises(ValueError, match="the template writes no tool call"):
        reference.parse_reply(tokenizer, [], [], samples.TOOLS)
    # Nothing marks this template's calls off from the text before them.
    model = make("smollm", "unmarked")
    with pytest.raises(ValueError, match="leaves a tool call in the content"):
        reference.parse_reply(AutoTokenizer.from_pretrained(model.path), [], [], samples.TOOLS)
    assert not problems(run_checks(model, "parse.*", **with_code(model, "from pytest_tokcheck.reference import *")))


@pytest.mark.parametrize("family", ["smollm", "mistral"])
def test_the_reference_passes_the_suite_in_xml(make, family):
    model = with_tagged_calls(make(family), IN_XML)
    results = run_checks(model, "parse.user*", **with_code(model, "from pytest_tokcheck.reference import *"))
    assert not problems(results, ("fail", "warn", "error", "skip"))
    assert results["parse.user-stream"].cases > 40


FORM = parser.derive(writer_of(TEMPLATE))
pieces = st.sampled_from(
    ["<think>", "</think>", "<", "tool_call>", CALL, CALL[:30], " ", "\n", "a", "{", '"', "<|im_end|>"]
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(pieces, max_size=8).map("".join), st.integers(1, 9))
def test_every_split_of_any_text_parses_alike(text, size):
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    whole, split = (Parsed.of_deltas(parser.parse(FORM, "", each, samples.TOOLS)) for each in ([text], chunks))
    assert whole == split


def test_text_is_sent_as_it_arrives():
    read = []
    chunks = (read.append(n) or "on and " for n in range(10**9))
    deltas = parser.parse(FORM, "", chunks, samples.TOOLS)
    assert ([next(deltas)["content"] for _ in range(2)], read) == (["on and", " on and"], [0, 1])


def test_harmony_as_its_models_write_it(corpus):
    form = parser.derive(writer_of((corpus / "templates" / "gpt-oss-20b.jinja").read_text()))
    text = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
    text += (
        '<|start|>assistant<|channel|>commentary to=functions.tide_table <|constrain|>json<|message|>{"days":3}<|call|>'
    )
    got = Parsed.of_deltas(parser.parse(form, "", text, samples.TOOLS))
    assert got == Parsed("Wait.", "Hmm.", (Call("tide_table", {"days": 3}),))


@pytest.mark.slow
def test_the_corpus_round_trips_or_is_refused(corpus):
    with_calls = [path for path in (corpus / "templates").glob("*.jinja") if "tool_calls" in path.read_text()]
    refused = []
    for path in with_calls:
        form = parser.derive(writer := writer_of(path.read_text()))
        if not form.calls:
            refused.append(path.stem)
            continue
        written = list(samples.written_by(writer, (*samples.ORDINARY, *samples.drawn(20, seed=1))))
        assert sum(bool(each.reply.calls) for each in written) > 8, path.stem
        for each, size in product(written, (1, 7, 10**6)):
            chunks = [each.text[at : at + size] for at in range(0, len(each.text), size)]
            parsed = Parsed.of_deltas(parser.parse(form, each.prompt, chunks, each.tools))
            assert difference(each.reply, parsed) is None, (path.stem, each.text, size)
    assert (len(with_calls), refused) == (63, ["kimi-k2-thinking"])


def test_text_may_stand_between_calls_and_the_last_may_be_cut(parse):
    message = parse(f"{CALL}\nAnd also:\n{CALL}\n{CALL[:30]}")
    assert (len(message["tool_calls"]), message["content"].split()[:3]) == (2, ["And", "also:", "<tool_call>"])


def test_a_prompt_that_closes_the_reasoning_does_not_open_it():
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.thinking %}<|PLAN|>{{ m.thinking }}<|DONE|>{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|><|PLAN|><|DONE|>{% endif %}"
    )
    form = parser.derive(writer_of(source))
    deltas = parser.parse(form, "<|assistant|><|PLAN|><|DONE|>", ["Four.<|end|>"], None)
    assert Parsed.of_deltas(deltas) == Parsed("Four.")


HEADER = "<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "mistral-7b-instruct-v0.3",
            '[TOOL_CALLS] [{"name": "tide_table", "arguments": {"harbour": "Oslo"}}]</s>',
            'call tide_table {"harbour": "Oslo"}',
        ),
        (
            "qwen3-4b",
            '<tool_call>\n{"arguments": {"harbour": "Oslo"}, "name": "tide_table"}\n</tool_call><|im_end|>',
            'call tide_table {"harbour": "Oslo"}',
        ),
        (
            "gpt-oss-20b",
            f"<|channel|>analysis<|message|>Hmm.{HEADER}commentary<|message|>I will look."
            f"{HEADER}analysis<|message|>So.{HEADER}final<|message|>A gale.<|return|>",
            r'reasoning "Hmm.\nSo."; content "I will look.\nA gale."',
        ),
    ],
)
def test_replies_that_a_model_writes_and_its_template_does_not(corpus, name, text, expected):
    tokenizer = AutoTokenizer.from_pretrained(corpus / "models" / name)
    prompt = reference.encode_chat(tokenizer, [{"role": "user", "content": "Hi"}])
    message = reference.parse_reply(tokenizer, prompt, tokenizer.encode(text, add_special_tokens=False), samples.TOOLS)
    assert (str(Parsed.of(message)), all(call["id"] for call in message.get("tool_calls", ()))) == (expected, True)


@pytest.mark.slow
def test_the_reference_keeps_its_own_laws_on_each_corpus_model(corpus, tmp_path):
    (tmp_path / "serving.py").write_text("from pytest_tokcheck.reference import *")
    options = {"code": tmp_path / "serving.py", "home": tmp_path, "profile": "quick", "base": "none"}
    found = {folder.name: problems(run_checks(folder, "*.user-*", **options)) for folder in corpus.glob("models/*/")}
    assert {name: text for name, text in found.items() if text}.keys() == {"broken-granite-emptied"}


def test_the_name_of_the_users_file_decides_no_level(make):
    model = make("smollm")
    source = (
        "def parse_reply(tokenizer, prompt_ids, ids, tools):\n"
        "    from pytest_tokcheck import reference\n"
        "    message = reference.parse_reply(tokenizer, prompt_ids, ids, tools)\n"
        "    return message if tokenizer.encode(tokenizer.decode(ids)) == ids else {'content': ''}\n"
    )
    model.write("chat_template.jinja", CHATML)
    for name in ("serving.py", "upstream.py"):
        assert run_check(model, "parse.user-code", code=model.write(name, source).path / name).outcome == "warn"
