"""`tokcheck fix --for-clients`"""

import json
import shutil

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from pytest_tokcheck.backends import llama_server
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import HABITS, loop_with
from pytest_tokcheck.conversations.examples import assistant, call, parts, system, user
from pytest_tokcheck.conversations.grammar import ChatSpec, build
from pytest_tokcheck.conversations.shapes import SHAPES
from pytest_tokcheck.prompts.routes import with_parsed_arguments
from pytest_tokcheck.renderers.llama_cpp import LlamaCppJinja
from pytest_tokcheck.renderers.minijinja import Minijinja
from pytest_tokcheck.repair.candidates import Candidate
from pytest_tokcheck.repair.prelude import STEPS, with_prelude
from pytest_tokcheck.repair.proof import Proof, Trial
from pytest_tokcheck.template.jinja import Template, TemplateFile
from support import servers
from support.agents import TEMPLATE, as_agent, script_a_call
from support.gguf_export import write_gguf
from support.models import CHATML
from support.running import run_checks, run_command, text_of

ONE_SYSTEM = """{%- for message in messages %}
    {%- if message.role not in ['user', 'assistant', 'tool'] and (message.role != 'system' or not loop.first) %}
        {{- raise_exception('Only the first message may hold instructions.') }}
    {%- endif %}
{%- endfor %}
"""


def steps(*blocks):
    return [step for step in STEPS if step.block in blocks]


def template(source):
    return Template(TemplateFile("chat.jinja", {"default": source}), {}, {})


def fix(folder, *arguments):
    (folder / "tokcheck.toml").write_text('profile = "quick"')
    return run_command(folder, "fix", *arguments, "--for-clients", env={"PATH": ""})


def names_the_repair(model):
    return any("--for-clients" in text_of(each) for each in run_checks(model, "template.*", profile="quick").values())


@pytest.mark.slow
def test_each_copy_in_a_folder_is_repaired_once(make):
    model, source = make("smollm"), ONE_SYSTEM + CHATML
    model.write("chat_template.jinja", source).edit("tokenizer_config.json", chat_template=source)
    assert names_the_repair(model)
    plain = [system("Be brief."), user("Hi"), user("Well?"), assistant("Hello.")]
    before = AutoTokenizer.from_pretrained(model.path).apply_chat_template(plain)

    run = fix(model.path, ".", "--write")
    assert (run.status, "no format for tool calls" in run.output) == (0, True), run.output
    repaired = (model.path / "chat_template.jinja").read_text()
    assert repaired == model.read("tokenizer_config.json")["chat_template"]
    assert repaired.endswith((model.path / "chat_template.jinja.orig").read_text())
    tokenizer = AutoTokenizer.from_pretrained(model.path)
    assert tokenizer.apply_chat_template(plain) == before
    sent = [{"role": "developer", "content": parts("A", "B")}, system("C"), user(parts("D")), system("E")]
    assert tokenizer.apply_chat_template(sent, tokenize=False) == (
        "<|im_start|>system\nA\nB\n\nC<|im_end|>\n<|im_start|>user\nD<|im_end|>\n<|im_start|>user\nE<|im_end|>\n"
    )
    assert not names_the_repair(model)
    named = fix(model.path, ".", "--client=claude-code")
    assert (named.status, "the tool loop of claude-code" in named.output) == (1, True), named.output
    again = fix(model.path, ".", "--write")
    assert (again.status, "nothing to repair" in again.output) == (0, True), again.output
    assert (model.path / "chat_template.jinja").read_text() == repaired


@pytest.mark.parametrize("repair", ["--for-clients", "--assistant-mask"])
def test_a_byte_order_mark_is_not_buried_in_the_file(make, repair):
    model = make("smollm").write("chat_template.jinja", "\ufeff" + CHATML)
    run = run_command(model.path, "fix", ".", repair, "--write")
    assert (run.status, "chat_template.jinja starts with a byte-order mark" in run.output) == (1, True), run.output
    assert (model.path / "chat_template.jinja").read_text() == "\ufeff" + CHATML


PARTS_BUT_IN_THE_FIRST = """{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string or (loop.first and m.role in ['system', 'developer']) %}{{ m.content }}
{%- else %}{{ m.content | map(attribute='text') | join }}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.mark.slow
def test_parts_are_joined_only_in_the_place_where_the_template_garbles_them(tmp_path):
    (path := tmp_path / "chat.jinja").write_text(PARTS_BUT_IN_THE_FIRST)
    run = fix(tmp_path, "chat.jinja", "--write")
    assert run.status == 0, run.output
    old, new = template(PARTS_BUT_IN_THE_FIRST), template(path.read_text())
    for role in ("system", "developer"):
        in_parts = {"role": role, "content": parts("A", "B")}
        assert new.render_as_is(Chat([in_parts, user("Hi")])).startswith(f"<|im_start|>{role}\nA\nB<|im_end|>")
        second = Chat([system("Be brief."), in_parts, user("Hi")])
        assert new.render_as_is(second) == old.render_as_is(second)


@pytest.mark.slow
def test_an_old_fault_that_is_named_after_another_shape_stops_no_repair(corpus, tmp_path):
    shutil.copy(corpus / "templates" / "gemma-4-e2b-it.jinja", tmp_path)
    run = fix(tmp_path, "gemma-4-e2b-it.jinja", "--write")
    assert (run.status, "Not mended" in run.output) == (0, False), run.output


@pytest.mark.slow
def test_a_client_gets_only_what_it_needs_and_what_cannot_be_mended_is_said(tmp_path):
    no_refs = "{%- if '$ref' in tools | string %}{{ raise_exception('No references.') }}{% endif %}\n"
    source = (no_refs + ONE_SYSTEM + TEMPLATE).replace("\n", "\r\n").encode()
    (tmp_path / "chat.jinja").write_bytes(source)
    run = fix(tmp_path, "chat.jinja", "--client=pydantic-ai", "--write")
    assert (run.status, "Not mended in chat.jinja: $ref" in run.output) == (1, True), run.output
    prelude = (tmp_path / "chat.jinja").read_bytes().removesuffix(source)
    assert (b"joins system messages" in prelude, b"late instructions" in prelude) == (True, False)
    assert prelude.count(b"\n") == prelude.count(b"\r\n")


@pytest.mark.slow
def test_a_loop_that_llama_cpp_refused_goes_through(make, tmp_path):
    model = script_a_call(as_agent(make("smollm")).write("chat_template.jinja", ONE_SYSTEM + TEMPLATE))
    (folder := tmp_path / "served").mkdir()
    gguf = write_gguf(model.path, folder / "m.gguf")

    def statuses(*flags):
        schema = {"type": "object", "properties": {"harbour": {"type": "string"}, "days_ahead": {"type": "integer"}}}
        tools = [
            {"type": "function", "function": {"name": "tide_table", "description": "Tides.", "parameters": schema}}
        ]
        messages = [system(parts("Be brief.", "Be kind.")), user(parts("Tides?")), system("Today is Monday.")]
        with servers.llama_cpp(gguf, *flags) as url:
            for _ in range(3):
                body = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 40}
                answer = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=60)
                yield answer.status_code
                if answer.is_error:
                    return
                reply = answer.json()["choices"][0]["message"]
                messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "4 m"}]

    assert list(statuses()) in ([400], [500])
    (folder / "tokcheck.toml").write_text('profile = "quick"')
    run = run_command(folder, "fix", "m.gguf", "--for-clients", "--client=claude-code", "--write")
    assert (run.status, "minijinja, llama.cpp" in run.output) == (0, True), run.output
    assert list(statuses(*run.output.partition("llama-server with:")[2].split())) == [200] * 3


ALL_OF_A_MESSAGE = """{%- for m in messages %}[{{ m.role }}|{{ m.content }}|{{ m.name }}|{{ m.tool_call_id }}
{%- for call in m.tool_calls or [] %}|{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}]{%- endfor %}"""


@pytest.mark.parametrize("engine", [Minijinja, LlamaCppJinja])
def test_a_prelude_means_the_same_in_each_engine(engine):
    if engine is LlamaCppJinja and not llama_server.is_installed():
        pytest.skip("llama-server is not installed")
    blocks = (
        "flatten",
        "empty",
        "join",
        "late_user",
        "close_loop",
        "keep_system",
        "short_ids",
        "name_results",
    )
    ours = Candidate(template(ALL_OF_A_MESSAGE), steps(*blocks, "describe_tools", "read_arguments"))
    habits = ("two-systems", "two-questions", "late-system", "user-parts", "null-content", "long-ids")
    parallel = build(ChatSpec.of("SUCTU", [SHAPES["tools"], SHAPES["two-calls"], SHAPES["unnamed-result"]]))
    other = engine(ours)
    for chat in (with_parsed_arguments(loop_with(HABITS[name] for name in habits)), parallel):
        assert other.render_as_is(chat) == ours.render_as_is(chat) != template(ALL_OF_A_MESSAGE).render_as_is(chat)


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
_JSON = st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)
_READER = with_prelude("{{ messages[0].tool_calls[0].function.arguments | tojson }}", steps("read_arguments"))


def _read(text):
    messages = [assistant("", tool_calls=[call("look", text)])]
    return json.loads(render_jinja_template([messages], chat_template=_READER)[0][0])


@settings(deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.text(), _JSON, max_size=4), st.booleans(), st.sampled_from([None, 1]))
def test_arguments_in_json_text_are_read_as_json_reads_them(arguments, ensure_ascii, indent):
    assert repr(_read(json.dumps(arguments, ensure_ascii=ensure_ascii, indent=indent))) == repr(arguments)


@pytest.mark.parametrize("text", ['{"a": "b', '{"a": 1', "{'a': 1}", '{"a": 1}}', '{"a"}', "[1]", '{"a": 1} {}', "x"])
def test_other_text_stays_text(text):
    assert _read(text) == text


def test_the_proof_finds_each_kind_of_harm():
    def harm(source, turns, *blocks):
        old = template(source)
        found = Proof(old, [Trial(build(ChatSpec.of(turns, [])))]).harm(Candidate(old, steps(*blocks)))
        return found and found.what

    assert harm(CHATML, "UU", "join") == "change a prompt that works"
    assert harm(ONE_SYSTEM + CHATML, "SUS", "late_user") is None
    drops = (
        "{% for m in messages if m.role != 'system' %}{{ raise_exception('') if m.role == (loop.previtem or {}).role }}"
    )
    assert harm(drops + "{{ m.content }}{% endfor %}", "US", "late_user") == "refuse a request that renders"


def test_servers_read_the_same_from_the_source():
    assert Candidate(template(CHATML), STEPS).source.traits == template(CHATML).source.traits
    assert Candidate(template(f"\n{CHATML}"), steps("empty")).render(Chat([user("Hi")])).startswith("\n<|im_start|>")
