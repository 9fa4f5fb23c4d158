"""Real servers on loopback. Each skips if it is not installed; .ci/programs installs them."""

import pytest

from pytest_tokcheck.engine.registry import all_checks
from support import servers
from support.agents import OF_ROUTES
from support.gguf_export import write_gguf
from support.running import problems, run_checks, text_of
from support.scripted import ids_of, script_weights

# tests/test_routes.py has the others.
BEFORE_ROUTES = [each for each in all_checks() if each.startswith("endpoint.") and each not in OF_ROUTES]
FOR_AGENTS = ("endpoint.tool-calls", "endpoint.reasoning")  # SmolLM2 has neither.


@pytest.fixture
def scripted(make):
    model = make("stock-smollm")
    return script_weights(model, ids_of(model, "alpha beta🦜 gamma END tail"), then=2)


def outcomes(results):
    return {
        check.removeprefix("endpoint."): r.outcome
        for check, r in results.items()
        if r.outcome != "pass" and check not in FOR_AGENTS
    }


@pytest.mark.parametrize("kind", ["llamacpp", "openai"])
def test_llama_cpp_only_loses_text_at_the_limit(scripted, tmp_path, kind):
    with servers.llama_cpp(write_gguf(scripted.path, tmp_path / "m.gguf")) as url:
        results = run_checks(scripted, BEFORE_ROUTES, endpoint=f"{kind}={url}")
    assert outcomes(results) == {"limit": "warn"}, problems(results)
    assert "agrees with tokenizer.json, and transformers does not" in text_of(results["endpoint.chat-prompt"])


def test_llama_cpp_that_adds_bos(scripted, tmp_path):
    override = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")
    with servers.llama_cpp(write_gguf(scripted.path, tmp_path / "m.gguf"), *override) as url:
        results = run_checks(scripted, "endpoint.*-prompt", endpoint=f"llamacpp={url}")
    assert outcomes(results) == {"raw-prompt": "warn"}
    assert '1 "<|im_start|>" | 1 "<|im_start|>"' in text_of(results["endpoint.raw-prompt"])


@pytest.mark.slow
def test_llama_cpp_with_real_weights_does_not_fail_and_meets_its_snapshot(make, tmp_path):
    model = make("stock-smollm").with_weights()
    with servers.llama_cpp(write_gguf(model.path, tmp_path / "m.gguf")) as url:
        run_checks(model, "snapshot.endpoint", endpoint=f"llamacpp={url}", snapshot_update=True)
        results = run_checks(model, [*BEFORE_ROUTES, "snapshot.endpoint"], endpoint=f"llamacpp={url}")
    assert outcomes(results) == {"limit": "warn"}, problems(results)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ollama", "openai"])
def test_ollama_loses_the_default_system_message(scripted, tmp_path, kind):
    with servers.ollama(write_gguf(scripted.path, tmp_path / "m.gguf")) as url:
        results = run_checks(scripted, BEFORE_ROUTES, endpoint=f"{kind}={url}")
    assert [check for check, result in results.items() if result.failed] == ["endpoint.chat-prompt"], problems(results)
    assert "loses the default system prompt" in text_of(results["endpoint.chat-prompt"])


@pytest.mark.slow
def test_transformers_serve_keeps_the_stop_string(scripted):
    with servers.transformers_serve(scripted.path) as url:
        results = run_checks(scripted, BEFORE_ROUTES, endpoint=f"openai={url}/v1")
    assert outcomes(results) == {"stop-strings": "fail", "answers": "warn"}, problems(
        results, ("fail", "warn", "error")
    )
    assert "keeps the rest of the token" in text_of(results["endpoint.stop-strings"])


@pytest.mark.slow
def test_incident_5_triton_misses_stop_words_and_breaks_an_emoji(make):
    model = make("stock-smollm")
    with servers.triton(model.path, healthy=False) as url:
        results = run_checks(model, BEFORE_ROUTES, endpoint=f"triton={url}")
    usual = {"chat-prompt": "skip", "agent-prompt": "skip", "answers": "warn"}  # It has one fixed reply.
    assert outcomes(results) == usual | {"stop-strings": "fail", "stream": "fail"}
    assert "misses a stop string that starts inside a token" in text_of(results["endpoint.stop-strings"])
    assert "\ufffd" * 3 in text_of(results["endpoint.stream"])
    with servers.triton(model.path, healthy=True) as url:
        assert outcomes(run_checks(model, BEFORE_ROUTES, endpoint=f"triton={url}")) == usual
