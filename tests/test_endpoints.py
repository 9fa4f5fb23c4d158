"""Each protocol against its stand-in, the incidents that showed only on a server, and the client's manners."""

import json
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_tokcheck.endpoints import framing
from pytest_tokcheck.endpoints.protocol import MAX_REQUESTS, ServerError
from support.running import problems, run_check, run_checks, run_command, text_of
from support.standins import PROTOCOLS, REPLY, Engine, listen, serve, vllm

KEY = "sk-a-secret-of-the-test"


@pytest.mark.parametrize("sagemaker", [False, True], ids=["direct", "sagemaker"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_healthy_server_does_not_fail(make, protocol, sagemaker):
    model = make("stock-mistral")
    engine = Engine(model)
    results = run_checks(model, "endpoint.*", **serve(engine, protocol, sagemaker=sagemaker))
    assert not problems(results)
    skipped = {check for check, result in results.items() if result.outcome == "skip"}
    if protocol == "djl-legacy":
        assert skipped == {"endpoint.chat-prompt", "endpoint.raw-prompt", "endpoint.stop-strings"}
    else:
        assert not skipped
        assert "a second BOS" in text_of(results["endpoint.raw-prompt"])
    assert engine.replies < MAX_REQUESTS * 0.6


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
    assert 'The server\'s raw route: 8 tokens\n  1 "<s>"* | 1 "<s>"* | 3 "[INST]"*' in run.output
    assert "That differs, from token 2 on: +1 tokens" in run.output


def test_incident_2_djl_lines_without_spaces(make):
    model = make("stock-mistral")
    engine = Engine(model, decodes_alone=True, reply=lambda _: "Daenerys is the Khaleesi")
    (finding,) = run_check(model, "endpoint.stream", **serve(engine, "djl-legacy")).findings
    assert (finding.level, finding.actual) == ("fail", '"DaenerysistheKhaleesi"')
    assert "loses spaces" in finding.summary
    engine.faults["decodes_alone"] = False
    assert run_check(model, "endpoint.stream", **serve(engine, "djl-legacy")).outcome == "pass"


@pytest.mark.parametrize("seed", range(6))
def test_a_server_that_varies_raises_no_alarm(make, seed):
    model, words, chance = make("smollm"), REPLY.split(), random.Random(seed)
    engine = Engine(
        model, vendor="other", reply=lambda _: " ".join(words[:3] + chance.sample(words, chance.randint(2, 9)))
    )
    assert not problems(run_checks(model, "endpoint.*", **serve(engine, "vllm")), ("fail", "warn", "error"))


def _cut(handler, answer):
    body = answer.body()
    handler.reply(200, {}, body[: body.index(b"}\n") + 2] if answer.framing == "sse" else body)


def _trickle(handler, _):
    handler.send_response(200)
    handler.end_headers()
    for _ in range(100):
        handler.wfile.write(b": keep-alive\n\n")
        time.sleep(0.05)


BREAKDOWNS = {
    "refuses the key": lambda handler, _: handler.reply(401, {}, handler.headers["Authorization"].encode()),
    "answers with an error": lambda handler, _: handler.reply(500, {}, str(handler.headers).encode()),
    "stalls": _trickle,
    "cuts its stream": _cut,
    "more than the limit of 8 MiB": lambda handler, _: handler.reply(200, {}, b" " * 9 * 2**20),
    "does not answer in JSON": lambda handler, _: handler.reply(200, {}, b"<html>Welcome</html>"),
    "another protocol": lambda handler, _: handler.reply(200, {}, b'{"generated_text": "Hi"}'),
    "redirects": lambda handler, _: handler.reply(307, {"Location": "http://127.0.0.1:9/"}, b""),
    "is busy": lambda handler, _: handler.reply(429, {"Retry-After": "3600"}, b"{}"),
}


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
            lambda handler, body: BREAKDOWNS[words](handler, vllm(engine, handler.path.partition("?")[0], body))
        )
    results = run_checks(model, "*endpoint*", endpoint=f"openai={url}/v1?token={KEY}")
    assert [check for check, result in results.items() if result.outcome != "skip"] == ["endpoint.answers"]
    assert words in results["endpoint.answers"].findings[0].summary
    assert KEY not in json.dumps([result.to_dict() for result in results.values()])


def test_retry_after_is_honoured(make, monkeypatch):
    model, waits, statuses = make("smollm"), [], [503, 429]
    engine = Engine(model)
    monkeypatch.setattr("pytest_tokcheck.endpoints.http.time.sleep", waits.append)

    def respond(handler, body):
        handler.reply(statuses.pop() if statuses else 200, {"Retry-After": 7}, vllm(engine, handler.path, body).body())

    assert run_check(model, "endpoint.answers", endpoint=f"openai={listen(respond)}").outcome == "pass"
    assert waits == [7, 7]


@settings(derandomize=True, database=None)
@given(
    st.lists(st.text(), min_size=1),
    st.sampled_from(["{}\n", "data: {}\r\n\r\n", ": c\ndata:{}\n\n"]),
    st.integers(1, 9),
)
def test_framing_survives_any_text_and_any_cut(texts, form, size):
    body = "".join(form.format(json.dumps({"t": text}, ensure_ascii=False)) for text in texts).encode()
    parts = (body[start : start + size] for start in range(0, len(body), size))
    assert [value["t"] for value in framing.parse(framing.gather(parts).decode())] == texts


@settings(derandomize=True, database=None)
@given(st.text('{}[]":,\n dat1e'))
def test_framing_raises_only_its_own_error(text):
    try:
        assert framing.parse(text)
    except ServerError as error:
        assert error.fix
