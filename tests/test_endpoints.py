"""Each protocol against its stand-in, the incidents that showed only on a server, and the client's manners."""

import json
import random
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.examples import ONE_TURN, TOOLS
from pytest_tokcheck.endpoints import framing
from pytest_tokcheck.endpoints.protocol import MAX_REQUESTS, Request, ServerError
from pytest_tokcheck.endpoints.session import Server, asking
from pytest_tokcheck.model.model import Model
from support.running import problems, run_check, run_checks, run_command, text_of
from support.standins import PROTOCOLS, REPLY, Engine, event_of, listen, openai, serve

KEY = "sk-a/secret+of/the=test=="


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "sagemaker"),
    [(name, wrapped) for name in PROTOCOLS for wrapped in (False, True) if not (wrapped and "triton" in name)],
)
def test_a_healthy_server_does_not_fail(make, protocol, sagemaker):
    model = make("stock-mistral")
    engine = Engine(model)
    results = run_checks(model, "endpoint.*", **serve(engine, protocol, sagemaker=sagemaker))
    assert not problems(results)
    skipped = {check for check, result in results.items() if result.outcome == "skip"}
    skipped -= {"endpoint.tool-calls", "endpoint.reasoning", "endpoint.clients"}  # Its template has neither.
    skipped -= set() if protocol == "openai" else {"endpoint.routes", "endpoint.route-replies"}
    of_prompts = {f"endpoint.{kind}-prompt" for kind in ("chat", "raw", "agent", "long")}
    if protocol in ("djl-legacy", "triton-llm-api"):
        assert skipped == of_prompts | ({"endpoint.stop-strings"} if protocol == "djl-legacy" else set())
    else:
        assert not skipped
        assert "a second BOS" in text_of(results["endpoint.raw-prompt"])
    assert engine.replies < MAX_REQUESTS * 0.2


@pytest.mark.slow
@pytest.mark.parametrize("old", [False, True], ids=["count in the stream", "count in an error"])
def test_incident_1_tgi_behind_sagemaker(make, old):
    model = make("stock-mistral")
    (finding,) = run_check(
        model, "endpoint.raw-prompt", **serve(Engine(model, old=old), "tgi", sagemaker=True)
    ).findings
    assert (finding.level, finding.summary) == ("warn", "The raw route adds a second BOS, <s> (1): 8 tokens against 7.")
    assert "without its BOS" in finding.fix
    healthy = serve(Engine(model, old=old, raw_adds_bos=False), "tgi", sagemaker=True)
    assert run_check(model, "endpoint.raw-prompt", **healthy).outcome == "pass"


def test_incident_1_show_the_servers_tokens(make):
    model = make("stock-mistral").write("chat.json", [{"role": "user", "content": "Beef from Brazil"}])
    run = run_command(
        model.path, "show", ".", "--chat", "chat.json", "--endpoint", serve(Engine(model), "tgi")["endpoint"]
    )
    assert "The server's chat route: 7 tokens" in run.output
    assert 'raw route: 8 tokens, the same except\n  at token 2, where it adds:\n  1 "<s>"*' in run.output
    assert "That differs, from token 2 on: +1 tokens" in run.output


def test_incident_2_djl_lines_without_spaces(make):
    model = make("stock-mistral")
    engine = Engine(model, decodes_alone=True, reply=lambda _: "Daenerys is the Khaleesi")
    (finding,) = run_check(model, "endpoint.stream", **serve(engine, "djl-legacy")).findings
    assert (finding.level, finding.actual) == ("fail", '"DaenerysistheKhaleesi"')
    assert "loses spaces" in finding.summary
    engine.faults["decodes_alone"] = False
    assert run_check(model, "endpoint.stream", **serve(engine, "djl-legacy")).outcome == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_server_that_varies_raises_no_alarm(make, seed):
    model, words, chance = make("smollm"), REPLY.split(), random.Random(seed)
    engine = Engine(model, reply=lambda _: " ".join(words[:3] + chance.sample(words, chance.randint(2, 9))))
    assert not problems(run_checks(model, "endpoint.*", **serve(engine, "openai")), ("fail", "warn", "error"))


def _cut(handler, answer):
    body = answer.body()
    handler.reply(200, {}, body[: body.index(b"}\n") + 2] if answer.framing == "sse" else body)


def _trickle(handler, _):
    handler.send_response(200)
    handler.end_headers()
    for _ in range(100):
        handler.wfile.write(b": keep-alive\n\n")
        time.sleep(0.05)


def _dripping_headers(handler, _):
    for _ in range(100):
        handler.wfile.write(b"HTTP/1.1 102 Processing\r\n\r\n")
        time.sleep(0.05)


def _escaped(secret):
    """As PHP, Gson and a proxy that wraps another server's error write it."""
    inner = json.dumps({"error": secret}).replace("/", "\\/").replace("=", "\\u003D")
    return f"{inner} {json.dumps(inner)} {quote(secret, safe='')}".encode()


BREAKDOWNS = {
    "refuses the key": lambda handler, _: handler.reply(401, {}, handler.headers["Authorization"].encode()),
    "answers with an error": lambda handler, _: handler.reply(500, {}, str(handler.headers).encode()),
    "(status 400)": lambda handler, _: handler.reply(400, {}, _escaped(handler.headers["Authorization"])),
    "stalls": _trickle,
    "stalls: no": _dripping_headers,
    "invalid bytes": lambda handler, _: handler.reply(200, {}, b'{"choices": [{"text": "\xf0\x9f"}]}'),
    "cuts its stream": _cut,
    "more than the limit of 8 MiB": lambda handler, _: handler.reply(200, {}, b" " * 9 * 2**20),
    "does not answer in JSON": lambda handler, _: handler.reply(200, {}, b"<html>Welcome</html>"),
    "another protocol": lambda handler, _: handler.reply(200, {}, b'{"generated_text": "Hi"}'),
    "redirects": lambda handler, _: handler.reply(307, {"Location": "http://127.0.0.1:9/"}, b""),
    "is busy": lambda handler, _: handler.reply(429, {"Retry-After": "3600"}, b"{}"),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", [*BREAKDOWNS, "cannot be reached"])
def test_a_breakdown_is_one_finding_and_shows_no_secret(make, tmp_path, monkeypatch, words):
    model = make("smollm")
    engine = Engine(model)
    monkeypatch.setenv("TOKCHECK_API_KEY", KEY)
    (tmp_path / "tokcheck.toml").write_text(
        'endpoint-timeout = 1\nendpoint-headers = { x-team = "${TOKCHECK_API_KEY}" }'
    )
    url = "http://127.0.0.1:9"
    if words in BREAKDOWNS:
        url = listen(
            lambda handler, body: BREAKDOWNS[words](handler, openai(engine, handler.path.partition("?")[0], body))
        )
    results = run_checks(model, "*endpoint*", endpoint=f"openai={url}/v1?token={quote(KEY, safe='')}")
    assert [check for check, result in results.items() if result.outcome != "skip"] == ["endpoint.answers"]
    assert words in results["endpoint.answers"].findings[0].summary
    assert "secret" not in json.dumps([result.to_dict() for result in results.values()])


def test_a_proxy_is_not_given_a_loopback_servers_key(make, monkeypatch):
    model, seen = make("smollm"), []
    monkeypatch.setenv("HTTP_PROXY", listen(lambda handler, _: seen.append(handler.path)))
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert (run_check(model, "endpoint.answers", **serve(Engine(model), "openai")).outcome, seen) == ("pass", [])


@pytest.mark.parametrize("in_stream", [False, True])
def test_sagemakers_own_message_is_shown(make, monkeypatch, in_stream):
    model = make("smollm")
    engine, said = Engine(model), b'{"Message": "Kangaroos ate the endpoint."}'

    def respond(handler, body):
        if not in_stream:
            handler.reply(400, {"x-amzn-ErrorType": "ValidationError"}, said)
        elif handler.path.endswith("-stream"):
            handler.reply(
                200, {}, event_of(said, {":message-type": "exception", ":exception-type": "ModelStreamError"})
            )
        else:
            handler.reply(200, {}, openai(engine, "/invocations", body).body())

    monkeypatch.setenv("AWS_ENDPOINT_URL", listen(respond))
    assert "Kangaroos" in text_of(run_check(model, "endpoint.answers", endpoint="sagemaker-openai=mine"))


def test_show_compares_a_chat_with_tools_on_the_chat_route(make):
    model = make("smollm").write("chat.json", {"messages": list(ONE_TURN), "tools": list(TOOLS)})
    endpoint = serve(Engine(model, drops_tools=True), "tgi")["endpoint"]
    run = run_command(model.path, "show", ".", "--chat", "chat.json", "--endpoint", endpoint)
    assert "That differs, from token 2 on" in run.output.partition("raw route")[0]


def test_retry_after_is_honoured(make, monkeypatch):
    model, waits, statuses = make("smollm"), [], [503, 429]
    engine = Engine(model)
    monkeypatch.setattr("pytest_tokcheck.endpoints.http.time.sleep", waits.append)

    def respond(handler, body):
        handler.reply(
            statuses.pop() if statuses else 200, {"Retry-After": 7}, openai(engine, handler.path, body).body()
        )

    assert run_check(model, "endpoint.answers", endpoint=f"openai={listen(respond)}").outcome == "pass"
    assert waits == [7, 7]


@settings(derandomize=True, database=None)
@given(st.lists(st.text(), min_size=1), st.sampled_from(["{}\n", "data: {}\r\n\r\n", ": c\ndata:{}\n\n"]))
def test_framing_survives_any_text(texts, form):
    body = "".join(form.format(json.dumps({"t": text}, ensure_ascii=False)) for text in texts)
    assert [value["t"] for value in framing.parse(body)] == texts


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_a_stream_may_be_cut_anywhere_on_the_wire(make, size):
    texts = ["Größe ", "🦜\u2028", "data: \n\n"]
    choices = [*({"delta": {"content": text}} for text in texts), {"delta": {}, "finish_reason": "stop"}]
    events = "".join(f"data: {json.dumps({'choices': [c]}, ensure_ascii=False)}\r\n\r\n" for c in choices).encode()

    def respond(handler, _):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n")
        for part in (*(events[at : at + size] for at in range(0, len(events), size)), b""):
            handler.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))

    flags = {"model": [str(make("smollm"))], "endpoint": f"openai={listen(respond)}/v1", "endpoint-model": "m"}
    options = load_options(flags, Path.cwd())
    assert Server(Model(options.model[0], options)).ask(Request(Chat(ONE_TURN), 9, stream=True)).text == "".join(texts)


@settings(derandomize=True, database=None)
@given(st.text('{}[]":,\n dat1e'))
def test_framing_raises_only_its_own_error(text):
    try:
        assert framing.parse(text)
    except ServerError as error:
        assert error.fix


def test_a_key_that_is_streamed_in_pieces_is_hidden(make, monkeypatch):
    monkeypatch.setenv("TOKCHECK_API_KEY", KEY)
    deltas = [{"reasoning": f"My key is {KEY}"[at : at + 3], "content": KEY[at : at + 3]} for at in range(0, 60, 3)]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
    events = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices).encode()
    url = listen(lambda handler, _: handler.reply(200, {"Content-Type": "text/event-stream"}, events))
    flags = {"model": [str(make("smollm"))], "endpoint": f"openai={url}/v1", "endpoint-model": "m"}
    options = load_options(flags, Path.cwd())
    reply = Server(model := Model(options.model[0], options)).ask(Request(asking("Hi"), 8, stream=True))
    assert (reply.text, reply.parsed.reasoning, model.chat.exists) == ("(hidden)", "My key is (hidden)", True)
