"""The laws and the comparison on what is no Jinja template, and the runtimes that decide a finding's level."""

import shutil

import pytest

from support.models import CHATML, MISTRAL_V3
from support.running import problems, run_check, run_checks, run_command, run_pytest, text_of
from zoo import with_code
from zoo.templates import RENDER_CHAT

ENCODER = 'def encode_messages(messages):\n    return [m["role"] in ("user", "assistant") for m in messages]\n'


def keys(results, *levels):
    return {each.key for result in results.values() for each in result.findings if each.level in levels}


@pytest.fixture
def without_template(make):
    return make("smollm").remove("chat_template.jinja").write("encoding/encoding_v4.py", ENCODER)


def test_a_model_whose_code_builds_its_prompts_does_not_look_checked(without_template):
    [finding] = run_check(without_template, "template.renders").findings
    assert (finding.level, finding.key) == ("warn", "template.renders/built-in-code")
    assert "encoding/encoding_v4.py" in finding.summary
    assert "render_chat" in finding.fix


def test_render_chat_stands_in_for_the_template(without_template):
    options = with_code(without_template, without_template.marked(RENDER_CHAT))
    results = run_checks(without_template, ("template.*", "stop.t*", "stop.every-turn"), **options)
    assert not problems(results, ("fail", "warn", "error"))
    ran = {check for check, result in results.items() if result.outcome == "pass"}
    assert {"template.messages", "template.tool-calls", "template.user-code", "stop.turn-end"} <= ran


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ('request["messages"]:', 'request["messages"][-2:]:', "template.messages/user-dropped-second-question"),
        (
            'call["function"]["arguments"]',
            'json.dumps(call["function"]["arguments"])',
            "template.tool-calls/arguments-e",
        ),
        ('message.get("tool_calls") or []', 'message["tool_calls"]', "template.renders/crashes-on-a-plain-chat"),
    ],
)
def test_the_laws_find_a_fault_of_render_chat(without_template, old, new, key):
    assert old in RENDER_CHAT
    options = with_code(without_template, without_template.marked(RENDER_CHAT.replace(old, new)))
    assert any(each.startswith(key) for each in keys(run_checks(without_template, "template.*", **options), "fail"))


def test_a_crash_of_render_chat_quotes_its_line(without_template):
    code = without_template.marked(RENDER_CHAT.replace('message.get("content") or ""', 'message["content"]'))
    findings = run_check(without_template, "template.null-content", **with_code(without_template, code)).findings
    assert findings[0].source.startswith(f"serving.py:{findings[0].line} | ")
    assert "text += " in findings[0].source


def test_beside_a_template_both_meet_the_laws(make):
    model = make("smollm")
    code = model.marked(
        RENDER_CHAT.replace('in request["messages"]:', 'in [m for m in request["messages"] if m["role"] != "tool"]:')
    )
    found = keys(run_checks(model, "template.*", **with_code(model, code)), "fail")
    assert found == {"template.tool-calls/result-dropped-in-render-chat", "template.user-code/differs"}


def test_a_function_that_builds_only_prompts_is_not_blamed_for_finished_chats(without_template):
    code = without_template.marked(RENDER_CHAT.replace('request.get("add_generation_prompt", True)', "True"))
    results = run_checks(without_template, "template.*", **with_code(without_template, code))
    assert not problems(results, ("fail", "warn", "error"))


@pytest.mark.slow
def test_mistral_common_meets_the_laws(make):
    model = make("mistral")
    shutil.copy(MISTRAL_V3, model.path / "tokenizer.model.v3")
    results = run_checks(model, "template.*")
    assert not problems(results, ("fail", "warn", "error"))
    assert any(key.endswith("-in-mistral-common") for key in keys(results, "note"))
    assert not any("mistral" in key for key in keys(run_checks(model, "template.*", runtime=["transformers"]), "note"))


def test_what_only_minijinja_gets_wrong_waits_for_tgi(make):
    model = make("smollm").change_template("{{- content + ", "{{- content.expandtabs(0) + ")
    assert run_check(model, "parity.minijinja").outcome == "pass"
    assert keys(run_checks(model, "parity.minijinja", runtime=["tgi"]), "warn") >= {"parity.minijinja/crashes"}


def test_an_acceptance_is_not_stale_under_another_runtime(make, tmp_path):
    make("smollm").edit("tokenizer_config.json", tokenizer_class="TokenizersBackend")
    (tmp_path / "tokcheck.toml").write_text('[accept]\n"files.portable/version-5-class" = "We use 5."\n')
    finished = run_command(tmp_path, "check", "model", "-k", "files.portable")
    assert finished.status == 0
    assert "no longer" not in finished.output


def test_a_law_whose_fact_is_unknown_skips_and_says_so(make):
    guard = "{% if messages[-1].role == 'tool' %}{{ raise_exception('No results.') }}{% endif %}{%- if tools %}"
    result = run_check(make("smollm").change_template("{%- if tools %}", guard), "template.tool-calls")
    assert result.outcome == "skip"
    assert "the format's results could not be learned" in result.reason


def test_a_tag_that_an_instruction_quotes_is_no_block(make):
    said = "{% if tools %}Put each call into <tool_call> tags, and close it.{% endif %}"
    model = make("smollm").change_template("{{- content + 'CLOSE' }}", "{{- content }}" + said + "CLOSE")
    assert not problems(run_checks(model, "template.tool*"), ("fail", "warn"))


SCHEMA_LOOP = """{{- tool.function.name ~ " " ~ tool.function.description }}
{%- for name, p in tool.function.parameters.properties.items() %} {{ name }} {{ p.description }}{% endfor %}"""


@pytest.mark.slow
def test_what_one_loop_drops_is_one_warning_and_its_old_keys_accept_it(make, tmp_path):
    model = make("smollm").change_template("{{- tool | tojson + '\\n' }}", SCHEMA_LOOP)
    [merged] = [each for each in run_check(model, "template.tools").findings if each.covers]
    assert {"template.tools/schema-dropped-enum", "template.tools/required-dropped"} <= set(merged.covers)

    def is_accepted(accepted):
        (tmp_path / "tokcheck.toml").write_text("[accept]\n" + "".join(f'"{key}" = "Known."\n' for key in accepted))
        return all(each.accepted for each in run_check(model, "template.tools").findings if each.covers)

    assert is_accepted(merged.covers)
    assert is_accepted([merged.key])
    assert not is_accepted(merged.covers[1:])


def test_a_lost_message_is_shown_in_plain_words_where_it_belongs(make):
    template = "Once upon a time. " * 30 + CHATML.replace("in messages", "in messages if message.role != 'system'")
    result = run_check(make("smollm").write("chat_template.jinja", template), "template.messages")
    assert "Zq" not in text_of(result)
    assert result.findings[0].expected == '"Be brief."'
    assert "Is it cold in Oslo?" in result.findings[0].actual


@pytest.mark.slow
def test_missing_baselines_are_one_failure_and_so_is_one_edit(make, tmp_path):
    model = make("smollm")
    assert len(keys(run_checks(model, "snapshot.*", strict=True), "fail")) == 1
    run_checks(model, "snapshot.*", snapshot_update=True)
    model.change_template("OPENassistant", "OPENbot")
    assert len(keys(run_checks(model, "snapshot.*"), "fail")) == 1


@pytest.mark.slow
def test_the_output_is_short_and_its_verdict_counts_what_it_prints(corpus, tmp_path):
    finished = run_pytest(tmp_path, f"--tokcheck-model={corpus}/models/qwen3-4b", env={"COLUMNS": "80"})
    assert len(finished.output.splitlines()) <= 30, finished.output
    output = run_command(tmp_path, "check", corpus / "templates/gpt-oss-20b.jinja").output
    assert f": {output.count('WARN ')} warned" in output
    assert output.count("WARN ") <= 5
    assert "refuses reasoning_content" not in output


@pytest.mark.slow
def test_new_spellings_are_learned_without_a_tokenizer(corpus, tmp_path):
    for name, end in (("minimax-m3", "[e~["), ("cohere2-moe", "<|END_OF_TURN_TOKEN|>")):
        assert f'A reply ends with "{end}"' in run_command(tmp_path, "formats", corpus / f"recent/{name}.jinja").output
    found = keys(run_checks(corpus / "recent/gigachat-3.1.jinja", "template.*", home=tmp_path), "fail", "warn")
    assert found == {"template.tool-calls/call-dropped-two-calls", "template.tools/schema-dropped-in-several-shapes"}
