"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import pytest

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.engine.runner import Runner
from support.models import SMOLLM
from support.running import run_command, run_pytest
from zoo.weights import healthy_weights

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    return [
        block for page in pages for block in re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", page.read_text("utf-8"))
    ]


@pytest.mark.slow
def test_the_python_examples(tmp_path):
    (tmp_path / "test_examples.py").write_text("\n".join(blocks("python", [ROOT / "docs/api.md"])), encoding="utf-8")
    run = run_pytest(tmp_path, f"--tokcheck-model={SMOLLM}", "-k", "test_examples", "--snapshot-update")
    assert (run.status, "2 passed" in run.output) == (0, True), run.output


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_the_gate_before_push_to_hub(make, tmp_path, monkeypatch, is_sound):
    model = healthy_weights(make("smollm", "my-fine-tune"))
    if not is_sound:
        model.edit("generation_config.json", eos_token_id=0)
    pushed = []
    for owner in ("PreTrainedModel", "PreTrainedTokenizerBase"):
        monkeypatch.setattr(f"transformers.{owner}.push_to_hub", lambda _, repo: pushed.append(repo))
    monkeypatch.chdir(tmp_path)
    with nullcontext() if is_sound else pytest.raises(AssertionError, match=r"FAIL \w+\.[\w-]+ "):
        exec(blocks("python", [ROOT / "docs/python.md"])[0], {})
    assert len(pushed) == 2 * is_sound


@pytest.mark.parametrize("settings", blocks("toml"), ids=lambda block: block.split()[0])
def test_the_settings_examples(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("MY_KEY", "key")
    (tmp_path / "tokcheck.toml").write_text(settings, encoding="utf-8")
    options = load_options({"model": ["."], "trust-settings": True}, tmp_path)
    Runner(options).validate()
    assert options != load_options({"model": ["."]}, tmp_path.parent)


def test_the_console_example(tmp_path):
    (example,) = blocks("console")
    command, _, output = example.partition("\n")
    assert run_command(tmp_path, *shlex.split(command)[2:]).output == output


@pytest.mark.slow
def test_the_guide_to_a_model_repo_and_the_readmes_warning(make):
    model = make("stock-smollm")
    warning = re.search(r"(?s)WARN files.views[^\n]*\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[1]
    assert warning in run_pytest(model.path, "--tokcheck-model=.", "-k", "views").output
    for step in blocks("sh", [ROOT / "docs/guide-model-repo.md"]):
        program, *arguments = shlex.split(step)
        assert (run_pytest if program == "pytest" else run_command)(model.path, *arguments).status == 0
    assert "7 snapshots passed" in run_pytest(model.path).output


def test_the_readmes_finding(make, tmp_path):
    make("smollm", "my-model").change_template(
        "add_generation_prompt", "add_generation_prompt and messages[-1].role != 'tool'"
    )
    shown = re.search(r"(?s)FAIL template.*?```", (ROOT / "README.md").read_text("utf-8"))[0].removesuffix("```")
    output = run_command(tmp_path, "check", "./my-model", "-k", "generation-prompt", "--profile=quick").output
    assert [part for part in shown.split('... "') if part not in output] == []


def test_links():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8"))
    ]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
