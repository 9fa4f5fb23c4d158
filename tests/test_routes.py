"""The three routes for agents on real llama.cpp, Ollama and vLLM: their own faults, and those that a proxy puts in."""

import shlex
import subprocess

import pytest

from support import servers
from support.agents import CALL, IN_GO, OF_ROUTES, as_agent, recite, script_a_call
from support.conversions import differences_from
from support.gguf_export import write_gguf
from support.meddling import meddling
from support.running import problems, run_checks, run_command

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"


def keys(results):
    found = (finding for result in results.values() for finding in result.findings if finding.level != "note")
    assert not problems(results, ("error",))
    return {finding.key.partition("/")[2]: finding for finding in found}


def test_llama_cpp(make, tmp_path):
    model = script_a_call(as_agent(make("smollm")), pieces=2)
    with servers.llama_cpp(write_gguf(model.path, tmp_path / "m.gguf"), "-c", "4096") as url:
        found = keys(run_checks(model, OF_ROUTES, endpoint=url))
        assert found.keys() == {
            *("messages-reorders", "messages-glues-system", "messages-ignores-tool-choice-none"),
            *("responses-cut-reply-looks-whole", "responses-drops-custom-tools", "responses-drops-namespace-tools"),
            *("chat-refuses-its-own-cut-call", "chat-number-rounded-number-arguments"),
            *("chat-loses-reasoning-reasoning-field", "messages-stop-sequence-unannounced"),
        }
        command = shlex.split(found["chat-refuses-its-own-cut-call"].source)
        assert '"code":500' in subprocess.run([*command, "--noproxy", "*"], capture_output=True, text=True).stdout
        named = keys(run_checks(model, "endpoint.clients", endpoint=url, client=["codex", "pi"]))
        assert named.keys() == {"codex-namespace"}

        alone = run_command(tmp_path, "check", "--endpoint", url, "--profile=quick", "--report=report.json")
        outcomes = alone.outcomes()
        assert ("error" in outcomes.values(), outcomes["template.messages"]) == (False, "pass"), alone.output
        assert (outcomes["endpoint.routes"], "Works on the server" in alone.output) == ("warn", True)


def test_llama_cpp_with_a_template_that_its_jinja_cannot_render(make, tmp_path, corpus):
    model, template = script_a_call(as_agent(make("smollm"))), corpus / "templates" / "seed-oss.jinja"
    with servers.llama_cpp(write_gguf(model.path, tmp_path / "m.gguf"), "--chat-template-file", template) as url:
        assert "chat-refuses-ref" in keys(run_checks(model, "endpoint.routes", endpoint=url, template=template))


def test_ollama_with_the_modelfile_that_we_advise(make, tmp_path):
    model = script_a_call(as_agent(make("smollm")))
    lines = (f'TEMPLATE """{IN_GO}"""', "PARAMETER num_ctx 8192")
    with servers.ollama(write_gguf(model.path, tmp_path / "m.gguf"), *lines) as url:
        results = run_checks(model, ["endpoint.tool-calls", "endpoint.reasoning", "endpoint.long-prompt"], endpoint=url)
        assert {result.outcome for result in results.values()} == {"pass"}
        found = keys(run_checks(model, OF_ROUTES, endpoint=url))
    assert found.keys() == {
        *("responses-cut-reply-looks-whole", "responses-ignores-previous-response", "responses-loses-content"),
        *("responses-drops-namespace-tools", "chat-ignores-tool-choice-none", "messages-glues-system"),
        *("chat-loses-reasoning-reasoning", "chat-argument-changes-quoted-argument"),
        *("chat-loses-a-part-of-a-tool-s-schema-default", "messages-stop-sequence-unannounced"),
        *("responses-block-left-open", "responses-end-differs"),
    }
    assert "/v1/responses" in found["chat-loses-reasoning-reasoning"].summary
    assert "/v1/responses" in found["chat-ignores-tool-choice-none"].summary


def _choices(events):
    return [choice for event in events for choice in event["choices"]]


def _answer_as_reasoning(events, body):
    for choice in _choices(events) if body.get("reasoning_effort") == "none" else ():
        holder = choice.get("message") or choice["delta"]
        holder |= {"reasoning": holder.get("content") or holder.get("reasoning"), "content": None}
    return events


def _one_index(events, _):
    for choice in _choices(events):
        for call in choice.get("delta", {}).get("tool_calls") or ():
            call["index"] = 0
    return events


def _always_stop(events, _):
    for choice in _choices(events):
        choice["finish_reason"] = "stop" if choice["finish_reason"] == "length" else choice["finish_reason"]
    return events


def _loses_a_delta(events, body):
    return [event for event in events if not body.get("stream") or "our" not in event.get("delta", {}).get("text", "")]


def _without(unwanted):
    def request(body):
        messages = [each for n, each in enumerate(body["messages"]) if not unwanted(n, each)]
        for each in (each for each in messages if isinstance(each["content"], list)):
            each["content"] = [block for block in each["content"] if not unwanted(0, block)]
        return body | {"messages": messages}

    return request


MEDDLED = {
    "chat-answer-as-reasoning": (CHAT, {"reply": _answer_as_reasoning}),
    "chat-calls-share-an-index": (CHAT, {"reply": _one_index}),
    "chat-cut-reply-looks-whole": (CHAT, {"reply": _always_stop}),
    "messages-streams-other-text": ("/v1/messages", {"reply": _loses_a_delta}),
    "messages-loses-a-system-message-late-system": (
        "/v1/messages",
        {"request": _without(lambda _, each: each.get("role") == "system")},
    ),
    "messages-loses-reasoning-reasoning": (
        "/v1/messages",
        {"request": _without(lambda _, each: each.get("type") == "thinking")},
    ),
    "responses-drops-namespace-tools": (
        "/v1/responses",
        {"request": lambda body: body | {"tools": [t for t in body.get("tools", ()) if t["type"] != "namespace"]}},
    ),
}


def test_vllm(make, tmp_path):
    model = as_agent(make("smollm"), reveals=True)
    call = f"<tool_call>{CALL}</tool_call>"
    replies = recite(tmp_path, start="<think>\nLet me see.\n</think>\n\n", both=f"I will look.{call}\n{call}<|im_end|>")
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
    with servers.vllm(model.path, replies, *flags) as url:
        own = keys(run_checks(model, OF_ROUTES, endpoint=url, client=["claude-code", "codex", "pydantic-ai"])).keys()
        assert own == {"messages-glues-system", "messages-stream-adds-blank-text"}
        for key, (path, fault) in MEDDLED.items():
            with meddling(url, path, **fault) as proxy:
                check = "endpoint.routes" if "request" in fault else "endpoint.route-replies"
                assert keys(run_checks(model, check, endpoint=f"openai={proxy}")).keys() - own == {key}
        for kind in ("anthropic", "responses"):
            results = run_checks(model, "endpoint.*", endpoint=f"{kind}={url}")
            assert (problems(results), results["endpoint.tool-calls"].outcome) == ("", "pass")
        alone = run_command(tmp_path, "check", "--endpoint", url, "--report=report.json")
        assert (alone.status, alone.outcomes()["endpoint.route-replies"]) == (0, "warn"), alone.output
        assert differences_from(model, url, "vllm") == []
