"""The three APIs, held to the types of their official SDKs; the clients' table; and logs."""

import json

import pytest
from pydantic import TypeAdapter

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import RECORDINGS, loop_with
from pytest_tokcheck.conversations.requests import api_of, read_request
from pytest_tokcheck.conversations.values import values_of
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.endpoints.apis import body_of, completion_of
from pytest_tokcheck.endpoints.protocol import Request
from pytest_tokcheck.replies.message import Call, Parsed
from support.models import CHATML
from support.running import run_check, run_checks, run_command, text_of
from support.standins import Engine, serve

anthropic, openai = map(pytest.importorskip, ("anthropic", "openai"))
TYPES = {
    "chat": openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming,
    "messages": anthropic.types.message_create_params.MessageCreateParamsNonStreaming,
    "responses": openai.types.responses.response_create_params.ResponseCreateParamsNonStreaming,
}
REPLY = Parsed("Yes.", "Hm.", (Call("look", {"a": 1}),))


def _exhausted(value):
    """pydantic validates an Iterable only while it is read."""
    if isinstance(value, dict):
        return {key: _exhausted(each) for key, each in value.items()}
    return list(map(_exhausted, value)) if hasattr(value, "__iter__") and not isinstance(value, str) else value


@pytest.mark.slow
@pytest.mark.parametrize("api", TYPES)
def test_each_clients_request_fits_the_sdk_and_reads_back_whole(api):
    adapter = TypeAdapter(TYPES[api])
    for recording in (each for each in RECORDINGS if each.api == api):
        chat = loop_with(recording.habits)
        body = body_of(api, Request(Chat(chat.messages, tools=chat.tools), 9, choice="auto")) | {"model": "m"}
        _exhausted(adapter.validate_python(body))
        assert api_of(body) == api
        assert [each.mark for each in values_of(read_request(body))] == [each.mark for each in values_of(chat)]


def test_a_stream_of_messages_adds_up_as_in_the_sdk():
    from anthropic.lib.streaming._messages import accumulate_event

    start = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": []}
    blocks = [
        ({"type": "thinking", "thinking": "", "signature": ""}, "thinking_delta", "thinking", ["H", "m."]),
        ({"type": "text", "text": ""}, "text_delta", "text", ["Ye", "s."]),
        (
            {"type": "tool_use", "id": "c", "name": "look", "input": {}},
            "input_json_delta",
            "partial_json",
            ['{"a"', ": 1}"],
        ),
    ]
    events = [{"type": "message_start", "message": start | {"usage": {"input_tokens": 5, "output_tokens": 0}}}]
    for index, (block, kind, key, pieces) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": {"type": kind, key: p}} for p in pieces]
    events.append({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 6}})
    message, buffers = None, {"json_bufs": {}} if "json_bufs" in accumulate_event.__code__.co_varnames else {}
    for event in events:
        message = accumulate_event(event=event, current_snapshot=message, **buffers)
    ours, theirs = (
        completion_of("messages", events, stream=True),
        completion_of("messages", [message.to_dict()], stream=False),
    )
    assert (ours.parsed, ours.claims_calls, ours.count) == (theirs.parsed, True, theirs.count) == (REPLY, True, 6)


def test_a_reply_of_the_responses_api():
    items = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": []},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": '{"a": 1}'},
    ]
    items[1]["content"] = [{"type": "output_text", "text": "Yes.", "annotations": []}]
    typed = TypeAdapter(list[openai.types.responses.ResponseOutputItem]).validate_python(items)
    whole = {"status": "incomplete", "output": [item.to_dict() for item in typed]}
    reply = completion_of("responses", [whole], stream=False)
    assert (reply.parsed, reply.at_limit) == (REPLY, True)


def show(model, tmp_path, *bodies):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    return run_command(tmp_path, "show", model.path, "--chat", "log.jsonl")


@pytest.mark.parametrize("api", TYPES)
def test_show_reads_each_api(make, tmp_path, api):
    chat = Chat([examples.system(examples.INSTRUCTION), *examples.TOOL_ROUND], tools=examples.TOOLS)
    run = show(make("smollm"), tmp_path, body_of(api, Request(chat, 9)))
    assert [word for word in ("Wexford", "Fremantle", "Ebbing", "ferry_times") if word not in run.output] == []


def test_show_says_what_it_did_not_read_and_refuses_a_broken_body(make, tmp_path):
    model = make("smollm")
    run = show(model, tmp_path, {"input": "Hi", "previous_response_id": "r", "tools": [{"type": "web_search"}]})
    assert "the earlier turns that previous_response_id names, the web_search tool" in run.output
    run = show(model, tmp_path, {"system": "Be kind.", "messages": [{"role": "user", "content": [{"type": "text"}]}]})
    assert (run.status, "log.jsonl" in run.output, "/v1/messages" in run.output) == (4, True, True)


def test_interleaved_conversations_give_no_false_miss(make, tmp_path):
    first, second = examples.TWO_TURNS, examples.history(2)
    chats = [first[:1], second[:1], first, second, [examples.system("New."), *second, *examples.TWO_TURNS[1:]]]
    run = show(make("smollm"), tmp_path, *({"messages": list(chat)} for chat in chats))
    assert "In conversation 1, the prefix cache misses nothing" in run.output
    assert "It begins with all of request 2" in run.output
    assert (run.output.count("It leaves"), "It leaves request 4" in run.output, "That costs" in run.output) == (
        1,
        True,
        True,
    )


def test_a_client_that_is_named_fails_and_the_others_are_a_note(make):
    refusal = "{%- if reasoning_effort == 'high' %}{{ raise_exception('Too high') }}{% endif %}"
    model = make("smollm").change_template("{%- if tools %}", refusal + "{%- if tools %}")
    result = run_check(model, "template.clients")
    assert (
        result.outcome,
        "Does not work for claude-code, litellm: the template refuses the reasoning effort" in text_of(result),
    ) == ("pass", True)
    assert run_check(model, "template.clients", client=["pi"]).outcome == "pass"
    assert run_check(model, "template.clients", client=["litellm"]).outcome == "fail"


def test_a_log_as_a_client(make, tmp_path):
    model = make("smollm").change_template("{%- for message in messages %}", "{%- for message in messages[-1:] %}")
    (tmp_path / "log.json").write_text(json.dumps({"instructions": "Be kind.", "input": "Hi"}))
    result = run_check(model, "template.clients", client=[str(tmp_path / "log.json")])
    assert "Request 1 of log.json does not work: the template drops instructions" in text_of(result)
    with pytest.raises(UsageError, match="none of these clients"):
        run_checks(model, client=["codx"])


def test_a_server_is_not_blamed_for_a_template_without_tools(make):
    model = make("smollm").write("chat_template.jinja", CHATML)
    result = run_check(model, "endpoint.clients", client=["litellm"], **serve(Engine(model), "openai"))
    fixes = {finding.fix for finding in result.findings if finding.level == "fail"}
    assert fixes == {"use a template that writes tools, calls and results: the model's own does not"}
