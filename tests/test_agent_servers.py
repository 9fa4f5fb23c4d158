"""Agent requests on real vLLM, SGLang, llama.cpp and Ollama, on loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from pytest_tokcheck.tokenizing.token_table import as_tiktoken
from pytest_tokcheck.tokenizing.views import View
from support import servers
from support.agents import as_agent, recite, script_a_call
from support.conversions import differences_from
from support.gguf_export import write_gguf
from support.models import CHATML_IN_GO
from support.running import run_check, run_checks, text_of

pytestmark = pytest.mark.slow

THOUGHT = "Let me see.\n</think>\n\n"
CHECKS = ["endpoint.[alst]*", "endpoint.ch*", "endpoint.e*", "endpoint.r[ae]*"]  # test_routes.py has the others.
HERMES = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")


def outcomes(model, url, kind="openai", **options):
    results = run_checks(model, CHECKS, endpoint=f"{kind}={url}", **options)
    odd = {check.removeprefix("endpoint."): r.outcome for check, r in results.items() if r.outcome != "pass"}
    return odd, "\n".join(map(text_of, results.values()))


def test_vllm_with_a_model_that_thinks(make, tmp_path):
    model, replies = as_agent(make("smollm")), recite(tmp_path, start=f"<think>\n{THOUGHT}")
    with servers.vllm(model.path, replies, *HERMES, "--reasoning-parser", "qwen3") as url:
        assert (found := outcomes(model, url))[0] == {}, found[1]
        recite(tmp_path, start=THOUGHT)
        assert (found := outcomes(model, url, template_arguments={"opens": True}))[0] == {}, found[1]
        recite(tmp_path, start=f"<think>\n{THOUGHT}", call="No.<|im_end|>")  # It declines, and is made to call.
        assert run_check(model, "endpoint.tool-calls", endpoint=f"openai={url}").outcome == "pass"
        recite(tmp_path, start="Hmm, " * 600 + THOUGHT)
        odd, said = outcomes(model, url, template_arguments={"opens": True})
        assert (set(odd.values()), "still reasoning" in said, "stop id" in said) == ({"skip"}, True, False), said


@pytest.mark.exhaustive
def test_vllm_with_a_plain_model(make, tmp_path):
    model = make("stock-smollm")
    with servers.vllm(model.path, recite(tmp_path)) as url:
        assert (found := outcomes(model, url))[0] == {"reasoning": "skip", "tool-calls": "skip"}, found[1]
        # The same server, for a model whose template takes tools.
        odd, said = outcomes(make("smollm", "other"), url)
        assert (odd["tool-calls"], "--enable-auto-tool-choice" in said) == ("warn", True), said


def test_vllm_with_the_wrong_tool_parser_and_none_for_reasoning(make, tmp_path):
    model, replies = as_agent(make("smollm")), recite(tmp_path, start=f"<think>\n{THOUGHT}")
    with servers.vllm(model.path, replies, *HERMES[:2], "pythonic") as url:
        odd, said = outcomes(model, url)
    assert odd == {"tool-calls": "fail", "reasoning": "warn"}, said
    assert all(
        words in said for words in ("leaves a tool call in the content", "--tool-call-parser", "--reasoning-parser")
    )


@pytest.mark.exhaustive
def test_vllm_with_gpt_oss(corpus, tmp_path):
    folder = shutil.copytree(corpus / "models" / "gpt-oss-20b", tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [200002, 199999, 200012]}')
    header = "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.tide_table <|constrain|>json<|message|>{"harbour":"Tromsø"}<|call|>'
    replies = recite(tmp_path, start=header, call=call, middle="<|channel|>final<|message|>", end="<|return|>")
    (tmp_path / "o200k_base.tiktoken").write_text(
        as_tiktoken(View("", Tokenizer.from_file(str(folder / "tokenizer.json"))))
    )
    with servers.vllm(folder, replies, *HERMES[:2], "openai", "--hf-overrides", '{"quantization_config": null}') as url:
        odd, said = outcomes(folder, url, home=tmp_path)
    assert odd == {}, said


@pytest.mark.exhaustive
def test_vllm_that_only_renders(make, tmp_path):
    model = as_agent(make("smollm"))
    with servers.vllm(model.path, recite(tmp_path), *HERMES, command=("launch", "render")) as url:
        odd, said = outcomes(model, url)
    assert (set(odd.values()), odd.keys() & {"answers", "chat-prompt", "raw-prompt", "agent-prompt"}) == (
        {"skip"},
        set(),
    ), said


@pytest.mark.parametrize(
    ("flags", "faults"),
    [
        (("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"), {}),
        pytest.param((), {"tool-calls": "fail", "reasoning": "warn"}, marks=pytest.mark.exhaustive),
    ],
    ids=["healthy", "without parsers"],
)
def test_sglang(make, flags, faults):
    model = script_a_call(as_agent(make("smollm"), reveals=True))
    with servers.sglang(model.path, *flags) as url:
        odd, said = outcomes(model, url)
        assert faults or differences_from(model, url, "sglang") == []
    assert odd == faults, said


@pytest.mark.parametrize(
    ("flags", "check", "outcome", "words"),
    [
        (("--no-jinja",), "tool-calls", "warn", "--jinja"),
        (("--chat-template", "chatml"), "agent-prompt", "fail", "without --chat-template"),
        (("--reasoning-format", "none"), "reasoning", "warn", "--reasoning-format deepseek"),
        (("--chat-template", "llama3"), "chat-prompt", "fail", "a different chat template"),
    ],
)
def test_llama_cpp_with_a_flag_that_breaks_agents(make, tmp_path, flags, check, outcome, words):
    model = script_a_call(as_agent(make("smollm")))
    with servers.llama_cpp(write_gguf(model.path, tmp_path / "m.gguf"), *flags) as url:
        odd, said = outcomes(model, url, "llamacpp")
    assert (odd.get(check), words in said) == (outcome, True), said


def test_a_healthy_llama_cpp_gets_the_templates_arguments(make, tmp_path):
    model = script_a_call(as_agent(make("smollm")))
    model.change_template("{%- if tools %}", "{{- greeting }}{%- if tools %}")
    with servers.llama_cpp(write_gguf(model.path, tmp_path / "m.gguf")) as url:
        odd, said = outcomes(model, url, "llamacpp", template_arguments={"greeting": "Ahoy"})
    assert odd.keys() <= {"limit"}, said


@pytest.mark.parametrize("kind", ["ollama", "openai"])
def test_ollama_with_a_plain_modelfile_and_a_short_context(make, tmp_path, kind):
    model = script_a_call(as_agent(make("smollm")))
    gguf = write_gguf(model.path, tmp_path / "m.gguf")
    go = f'TEMPLATE """{CHATML_IN_GO}"""'
    with servers.ollama(gguf, go, "PARAMETER num_ctx 1024", name="team/agent") as url:
        odd, said = outcomes(model, url, kind)
    assert [check for check, outcome in odd.items() if outcome == "fail"] == ["long-prompt"], said
    assert all(words in said for words in ("cuts a prompt to 1,024 tokens", "num_ctx", "TEMPLATE that writes .Tools"))


FORMATS = """import sys
sys.path += {paths!r}
from pytest_tokcheck.cli import tokcheck
for folder in sys.argv[1:]:
    tokcheck(["formats", folder, "--profile=quick"], standalone_mode=False)
"""
# The reasoning parser and the tool parser that each server's docs name.
DOCUMENTED = {
    "vllm": {
        "qwen3-4b": ("qwen3", "hermes"),
        "llama-3.2-3b-instruct": (None, "llama3_json"),
        "mistral-7b-instruct-v0.3": (None, "mistral"),
        "glm-4.5": ("glm45", "glm45"),
        "deepseek-v3.1": ("deepseek_v3", "deepseek_v31"),
        "gpt-oss-20b": ("openai_gptoss", "openai"),
    },
    "sglang": {"qwen3-4b": ("qwen3", "qwen"), "deepseek-v3.1": ("deepseek-v3", "deepseekv31")},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("server", DOCUMENTED)
def test_formats_names_the_parsers_of_the_servers_docs(corpus, tmp_path, server):
    programs, env = servers.environment_of(server, tmp_path)
    script = FORMATS.format(paths=[str(Path(__file__).parent.parent), *sys.path])
    command = [programs / "python", "-c", script, *(corpus / "models" / name for name in DOCUMENTED[server])]
    run = subprocess.run(command, env=os.environ | env, cwd=tmp_path, capture_output=True, text=True)
    fitting = [line.partition("-parser ")[2] for line in run.stdout.splitlines() if " reads its " in line]
    documented = [name for names in DOCUMENTED[server].values() for name in names if name]
    assert len(fitting) == len(documented), run.stdout + run.stderr
    assert [
        name for name, line in zip(documented, fitting, strict=True) if name not in re.findall(r"[\w-]+", line)
    ] == []
