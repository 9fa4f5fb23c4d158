"""Our Jinja environment writes what transformers' does, and stops a template that runs away."""

from dataclasses import replace
from datetime import datetime
from itertools import islice

import pytest
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from pytest_tokcheck.conversations import specs
from pytest_tokcheck.conversations.grammar import ChatSpec, build
from pytest_tokcheck.core.errors import RenderError
from pytest_tokcheck.template import jinja, limits
from pytest_tokcheck.template.exploration import FIXED
from pytest_tokcheck.template.jinja import Template, TemplateFile
from pytest_tokcheck.template.sandbox import Program
from support.models import FULL_TEMPLATE, INST_TEMPLATE
from support.running import run_checks


def assert_same_as_transformers(source):
    program = Program(source)
    extra = {"bos_token": "<s>", "eos_token": "</s>"}
    for title, chat in FIXED.items():
        given = {"tools": chat.tools and list(chat.tools), "add_generation_prompt": chat.add_generation_prompt, **extra}
        try:
            ours = program.render({"messages": list(chat.messages), "documents": None, **given}, now=datetime.now())
        except RenderError:
            ours = None
        try:
            theirs = render_jinja_template([list(chat.messages)], chat_template=source, **given)[0][0]
        except Exception:
            theirs = None
        assert ours == theirs, title


@pytest.mark.parametrize("source", [FULL_TEMPLATE, INST_TEMPLATE], ids=["full", "inst"])
def test_our_templates(source):
    assert_same_as_transformers(source)


@pytest.mark.slow
def test_corpus_templates(corpus):
    for path in (corpus / "templates").glob("*.jinja"):
        assert_same_as_transformers(path.read_text(encoding="utf-8"))


def assert_same_route(tokenizer, source, singles):
    template = Template(TemplateFile("t.jinja", {"default": source}), {"bos_token": "<s>", "eos_token": "</s>"}, {})
    drawn = islice(specs.drawn([], lambda _: True, seed=0), 40)
    for chat in map(build, (*singles, *drawn)):
        for continues in (False, True) if chat.messages[-1]["role"] == "assistant" else (False,):
            asks = chat.add_generation_prompt and not continues
            try:
                given = template.prepare(replace(chat, add_generation_prompt=asks, continues=continues), adapt=False)
                ours = template.render_as_is(given, now=datetime.now())
            except RenderError:
                ours = None
            flags = {"add_generation_prompt": asks, "continue_final_message": continues, "tokenize": False}
            try:
                theirs = tokenizer.apply_chat_template(chat.messages, chat.tools, chat_template=source, **flags)
            except Exception:
                theirs = None
            assert ours == theirs, f"{chat}, continued: {continues}"


@pytest.fixture
def tokenizer(make):
    if transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 converts nothing")
    return transformers.AutoTokenizer.from_pretrained(make("mistral").path)


def test_generated_conversations_take_the_route_of_apply_chat_template(tokenizer):
    for source in ("{{ messages | tojson(sort_keys=true) }}{{ tools | tojson }}", FULL_TEMPLATE, INST_TEMPLATE):
        assert_same_route(tokenizer, source, specs.singles([], 3))


@pytest.mark.slow
def test_so_they_do_on_the_corpus_templates(tokenizer, corpus):
    for path in (corpus / "templates").glob("*.jinja"):
        if "%H" not in (source := path.read_text(encoding="utf-8")):
            assert_same_route(tokenizer, source, map(ChatSpec, specs.ORDINARY_TURNS))


DOUBLING = "{% set n = namespace(s='ab') %}{% for i in range(99) %}{% set n.s = WITH %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
        "{{ 'x' * 10 ** 10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x'.center(10 ** 10) }}",
        "{{ 'x' | center(10000000000) }}",
        "{{ '%9999999999s' % 'x' }}",
        "{{ '{:>9999999999}'.format('x') }}",
        "{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}",
        DOUBLING.replace("WITH", "n.s + n.s"),
        DOUBLING.replace("WITH", "n.s ~ n.s"),
        DOUBLING.replace("WITH", "n.s.replace('a', n.s)"),
        DOUBLING.replace("WITH", "[n.s, n.s] | join"),
        DOUBLING.replace("WITH", "[n.s, n.s]") + "{{ n.s }}",
        DOUBLING.replace("WITH", "(n.s, n.s)") + "{{ n.s | tojson }}",
        DOUBLING.replace("WITH", "dict(a=n.s, b=n.s)") + "{{ n.s }}",
        "{{ '%*s' % (10 ** 10, 'x') }}",
        "{{ '{:{}}'.format('x', 10 ** 10) }}",
        "{% set r = range(99999) | list %}{{ r | select('in', r) | list }}",
        "{{ ([[1] * 100] * 99999) | sum(start=[]) | length }}",
        "{{ " + "9" * 5000 + " }}",
    ],
    ids=lambda source: source[-60:],
)
def test_a_runaway_is_one_failure_and_the_run_goes_on(tmp_path, monkeypatch, source):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.2)
    (tmp_path / "t.jinja").write_text(source)
    results = run_checks(tmp_path / "t.jinja")
    assert [check for check, result in results.items() if result.failed] == ["template.renders"]
    cause = results["template.renders"].findings[0].cause
    assert "limit" in cause.lower() or "recurses" in cause


def test_a_template_that_crawls_on_every_chat_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(jinja, "_SLOW", 0)
    monkeypatch.setattr(jinja, "MAX_SLOW_SECONDS", 0.01)
    (tmp_path / "t.jinja").write_text("{% for i in range(20000) %}{% endfor %}" + INST_TEMPLATE)
    results = run_checks(tmp_path / "t.jinja")
    assert [check for check, result in results.items() if result.failed] == ["template.renders"]
    assert "slow on short chats" in results["template.renders"].findings[0].cause
