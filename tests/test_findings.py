"""One finding never hides another, one cause is reported once, and a finding leads to its proof."""

import json
import re

import pytest

from pytest_tokcheck.template.sandbox import Program
from support.models import CHATML
from support.running import run_check, run_checks, run_command
from zoo import with_code

WITHOUT_DEVELOPER = CHATML.replace("in messages", "in messages if message.role != 'developer'")
WITHOUT_SYSTEM_TOO = CHATML.replace("in messages", "in messages if message.role not in ('developer', 'system')")


def keys(results, levels=("fail", "warn")):
    return [f.key for result in results.values() for f in result.open_findings if f.level in levels]


def test_a_pasted_key_accepts_one_finding_and_no_other(make):
    model = make("smollm").edit("config.json", bos_token_id=500)
    command = ("check", ".", "-k", "config-ids", "--strict")
    (line,) = re.findall(r'(?m)^".*" = .*', run_command(model.path, *command).output)
    model.write("tokcheck.toml", f"[accept]\n{line}")
    assert run_command(model.path, *command).status == 0
    run = run_command(model.edit("generation_config.json", eos_token_id=[2, 600]).path, *command)
    assert run.status == 1
    assert re.findall(r"(?m)^(?:FAIL|WARN) \S+", run.output) == [
        "FAIL files.config-ids",
        "WARN files.config-ids/config-bos-token-id",
    ]
    run = run_command(model.edit("config.json", bos_token_id=1).path, *command)
    assert "files.config-ids/config-bos-token-id no longer occurs" in run.output


def test_a_dropped_system_message_is_not_accepted_with_the_developer_role(tmp_path):
    (tmp_path / "t.jinja").write_text(WITHOUT_SYSTEM_TOO)
    result = run_check(tmp_path / "t.jinja", "template.messages", accept={"template.messages/developer-dropped": "no"})
    failures = [finding.key for finding in result.open_findings if finding.level == "fail"]
    assert (result.outcome, failures) == ("fail", ["template.messages/system-dropped"])


def test_accepting_a_whole_check_lists_what_that_hides(tmp_path):
    (tmp_path / "t.jinja").write_text(WITHOUT_SYSTEM_TOO)
    (tmp_path / "tokcheck.toml").write_text('accept = { "template.messages" = "No developer role." }')
    run = run_command(tmp_path, "check", "t.jinja", "-k", "messages", "--report=r.md")
    assert run.status == 0
    assert "FAIL template.messages/system-dropped" in run.output
    assert '"template.messages/system-dropped" = "No developer role."' in run.output
    assert "template.messages/system-dropped" in (tmp_path / "r.md").read_text()


@pytest.mark.slow
def test_two_faults_of_one_check_are_two_findings(make):
    model = make("smollm").edit("generation_config.json", suppress_tokens=[2], min_new_tokens=99)
    model.write("special_tokens_map.json", {"pad_token": "<|endoftext|>"}).write("merges.txt", "a b\nc d")
    code = """
from pytest_tokcheck import reference
def truncate(chunks, stops):
    text = "".join(chunks)
    if "(" in str(stops):
        raise ValueError
    return [text]
"""
    found = keys(run_checks(model, profile="quick", **with_code(model, code)))
    assert {
        "files.agreement/pad-token",
        "files.agreement/merges",
        "stop.suppressed/suppress-tokens",
        "stop.suppressed/min-new-tokens",
        "stop.user-code/raises",
        "stop.user-code/misses-the-stop-string",
    } <= set(found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("put_in", "first", "second"),
    [
        (lambda m: m.edit("generation_config.json", eos_token_id=500), "files.config-ids", "stop.turn-end"),
        (lambda m: m.edit("generation_config.json", eos_token_id=0), "stop.turn-end", "base.lost"),
        (lambda m: m.set_flags(m.end_of_turn, special=False), "tokens.special-flags", "base.lost"),
        (lambda m: m.remove("chat_template.jinja"), "template.renders", "base.lost"),
    ],
)
def test_a_cause_that_two_checks_see_is_reported_once(make, put_in, first, second):
    base, model = make("smollm", "base"), put_in(make("smollm"))
    assert run_check(model, second, base=base.path).outcome == "fail"
    results = run_checks(model, profile="quick", base=base.path)
    assert [check for check, result in results.items() if result.failed] == [first]
    assert f"for the cause that {first}/" in results[second].reason


@pytest.mark.slow
def test_a_finding_gives_its_line_and_a_request_that_replays(make, tmp_path):
    model = make("smollm").write("generation_config.json", '{\n "bos_token_id": 1,\n "eos_token_id": 0\n}')
    assert run_check(model, "stop.turn-end").findings[0].line == 3
    model.write("chat_template.jinja", WITHOUT_SYSTEM_TOO)
    request = run_check(model, "template.messages").findings[0].request
    (tmp_path / "request.json").write_text(json.dumps(request))
    assert 'whose role is "system"' in run_command(tmp_path, "show", "model", "--chat=request.json").output
    model.write("chat_template.jinja", "{{ bos_token }}\n\n{{ messages[0].content + 1 }}")
    assert run_check(model, "template.renders").findings[0].line == 3


def test_constant_text_is_blamed_on_its_own_line():
    source = "{%- for m in messages %}\n{{- m.content }}\n{%- endfor %}\n{{- 'END' }}"
    assert Program(source).line_that_writes({"messages": [{"content": "abc"}]}, 4) == 4
