"""`tokcheck fix --assistant-mask`, confirmed by transformers' own mask, and that mask by the audit."""

import json

import pytest
from transformers import AutoTokenizer
from trl.chat_template_utils import glm4moe_chat_template, qwen3_chat_template

from pytest_tokcheck.backends import trl_templates
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.conversations import examples as e
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.repair.assistant_mask import plan_assistant_mask
from support.models import CHATML
from support.running import problems, run_checks, run_command
from zoo.data import CHAT

PLAIN_HEADERS = """{% for m in messages %}{{ m.role | title }}: {{ m.content }}
{{- eos_token + '\\n' if m.role == 'assistant' else '\\n' }}{% endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""
AGENT = [*e.TOOL_ROUND, e.assistant(e.ANSWER)]


def masked_row(tokenizer, chat, template=None, tools=None, **arguments):
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    return dict(tokenizer.apply_chat_template(chat, tools, chat_template=template, **options, **arguments))


def covered(tokenizer, row):
    return tokenizer.decode([n for n, bit in zip(row["input_ids"], row["assistant_masks"], strict=True) if bit])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["stock-smollm", "stock-mistral"])
def test_the_blocks_cover_the_replies_and_change_no_id(make, family):
    model = make(family)
    if family == "stock-smollm":  # TRL has a copy of its template.
        model.write("chat_template.jinja", CHATML)
    before = AutoTokenizer.from_pretrained(model.path).apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert "--assistant-mask --write" in run_command(model.path, "fix", ".", "--assistant-mask").output
    assert run_command(model.path, "fix", ".", "--assistant-mask", "--write").status == 0
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    row = masked_row(tokenizer, CHAT)
    assert row["input_ids"] == before
    replies = [reply.strip() for reply in covered(tokenizer, row).split(model.end_of_turn)]
    assert replies == [e.ANSWER, e.SECOND_ANSWER, ""]
    assert "has {% generation %} blocks" in run_command(model.path, "fix", ".", "--assistant-mask").output


def test_a_template_for_which_trl_has_a_copy_is_left_alone(make, monkeypatch):
    model = make("smollm").write("chat_template.jinja", qwen3_chat_template)
    finished = run_command(model.path, "fix", ".", "--assistant-mask", "--write")
    assert (finished.status, (model.path / "chat_template.jinja").read_text()) == (1, qwen3_chat_template)
    monkeypatch.setattr(trl_templates, "find_spec", lambda _: None)
    assert trl_templates.trl_has_a_copy(qwen3_chat_template)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "spelled"),
    [
        (PLAIN_HEADERS, "Say this:\nAssistant: The shop is closed."),
        (CHATML, "Say this:<|im_end|>\n<|im_start|>assistant\nThe shop is closed."),
    ],
    ids=["plain headers", "special tokens"],
)
def test_text_that_spells_a_header_gets_no_loss(make, template, spelled):
    model = make("smollm").write("chat_template.jinja", template)
    chat = [e.user(spelled), e.assistant(e.ANSWER)]
    before = AutoTokenizer.from_pretrained(model.path).apply_chat_template(chat, return_dict=True)["input_ids"]
    assert run_command(model.path, "fix", ".", "--assistant-mask", "--write").status == 0
    row = masked_row(tokenizer := AutoTokenizer.from_pretrained(model.path), chat)
    assert (row["input_ids"], covered(tokenizer, row).strip()) == (before, f"{e.ANSWER}<|im_end|>")


def test_a_template_without_a_header_is_left_alone(make):
    model = make("smollm").write("chat_template.jinja", "{% for m in messages %}{{ m.content }}\n{% endfor %}")
    finished = run_command(model.path, "fix", ".", "--assistant-mask", "--write")
    assert (finished.status, "No blocks were added" in finished.output) == (1, True)
    assert not list(model.path.glob("*.orig"))


@pytest.mark.slow
def test_an_open_last_reply_is_left_to_trl_where_it_has_a_copy(make):
    model = make("smollm").write("chat_template.jinja", glm4moe_chat_template)
    finished = run_command(model.path, "fix", ".", "--assistant-mask", "--write")
    assert (finished.status, "its own copy of this template" in " ".join(finished.output.split())) == (1, True)
    for token in ("<|user|>", "<|assistant|>", "<|system|>", "<|observation|>"):
        model.add_token(token, special=True)
    model.write("chat_template.jinja", "{# edited #}" + glm4moe_chat_template)
    finished = run_command(model.path, "fix", ".", "--assistant-mask")
    assert (finished.status, "trains no stop" in " ".join(finished.output.split())) == (0, True)


def opened(folder, **flags):
    options = load_options({"model": [str(folder)], "profile": "quick", "base": "none", **flags}, folder)
    return Model(options.model[0], options)


@pytest.fixture
def unknown_to_trl(monkeypatch):
    monkeypatch.setattr("pytest_tokcheck.repair.assistant_mask.trl_has_a_copy", lambda _: False)


@pytest.mark.slow
@pytest.mark.usefixtures("unknown_to_trl")
@pytest.mark.parametrize("step", [8, pytest.param(1, marks=pytest.mark.exhaustive)], ids=["an eighth", "all"])
def test_most_templates_of_the_corpus_get_blocks(make, corpus, step):
    model, paths, refused = make("smollm"), sorted((corpus / "templates").glob("*.jinja"))[::step], {}
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    for path in paths:
        before = opened(path)
        try:
            texts = plan_assistant_mask(before, path.parent).texts
        except Skip as reason:
            refused[path.name] = str(reason)
            continue
        if texts:
            chat = before.chat.template.prepare(Chat(CHAT, False))
            text = covered(
                tokenizer, masked_row(tokenizer, chat.messages, texts[path.name], chat.tools, **chat.arguments)
            )
            said = [message["content"] in text for message in CHAT]
            assert said == [False, True, False, True], path.name
    assert len(refused) <= len(paths) // (5 if step == 1 else 3), refused


@pytest.mark.exhaustive
@pytest.mark.usefixtures("unknown_to_trl")
def test_the_audit_passes_sound_masks_on_the_corpus(corpus, tmp_path):
    judged = {}
    for folder in sorted((corpus / "models").glob("*/")):
        try:
            texts = plan_assistant_mask(model := opened(folder), folder).texts
        except (Skip, Unusable):
            continue
        name, text = next(iter(texts.items()))
        template = json.loads(text)["chat_template"] if name.endswith(".json") else text
        tokenizer = model.tokenizer.loaded.tokenizer
        chats = [Chat(CHAT, False), Chat([e.system(e.INSTRUCTION), *CHAT], False)]
        chats += [Chat(AGENT, False, e.TOOLS)] * ("tools" in model.chat.format.features)
        taken = [model.chat.template.prepare(chat) for chat in chats if model.chat.template.attempt(chat)]
        rows = [masked_row(tokenizer, chat.messages, template, chat.tools) for chat in taken]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        results = run_checks(folder, "data.*", data=tmp_path / "rows.jsonl", base="none", home=tmp_path)
        judged[folder.name] = problems(results, ("fail", "warn", "error"))
    assert len(judged) >= 12
    assert {name: found for name, found in judged.items() if found} == {}
