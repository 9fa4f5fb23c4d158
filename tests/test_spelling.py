"""Spelling means nothing: with other names for its special tokens and role headers, a model gets the same findings."""

import sys
from pathlib import Path
from random import Random

import pytest

from support import renaming
from support.running import run_checks

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))
from mutation_templates import edits

MODELS = ("llama-3.2-3b-instruct", "mistral-7b-instruct-v0.3", "deepseek-v3.1", "gpt-oss-20b")
MORE_MODELS = ("gemma-3-4b-it", "glm-4.5", "phi-4", "phi-3-mini-128k-instruct", "minicpm4-8b", "qwen3-4b")
QWEN_FAULTS = {
    "template.thinking/unbalanced-reply": (r"'\n</think>\n\n' + content", r"'\n\n' + content"),
    "template.tool-calls/tool-call-open": (r"'}\n</tool_call>'", "'}'"),
    "template.tool-calls/tool-response-open": (r"'\n</tool_response>'", "''"),
    "template.generation-prompt/missing": (r"'<|im_start|>assistant\n'", r"'<|im_start|>user\n'"),
}


class Twins:
    def __init__(self, folder, home, style):
        self.files, self.template = renaming.load(folder)
        self._names, self._home = renaming.new_names(self.files, self.template, style), home
        assert self._names

    def findings(self, template):
        """Of the original, and of the renamed copy."""
        original = renaming.save(self._home / "original", self.files, template, {}, roles=False)
        renamed = renaming.save(self._home / "renamed", self.files, template, self._names, roles=True)
        return _findings(original), _findings(renamed)


def _without_shapes(finding):
    """A key may quote a token, and one that begins with a bracket may change the smallest chat by closing a list."""
    return finding.key if "{block}" in finding.kind or "{part}" in finding.kind else finding.kind


def _findings(folder):
    results = run_checks(folder, ("template.*", "stop.*", "tokens.[dem]*", "tokens.special-flags"), profile="quick")
    assert [result.reason for result in results.values() if result.outcome == "error"] == []
    return {
        (each.level, _without_shapes(each))
        for result in results.values()
        for each in result.findings
        if each.level != "note"
    }


@pytest.mark.slow
@pytest.mark.parametrize("style", ["signs", pytest.param("tags", marks=pytest.mark.exhaustive)])
def test_faults_in_blocks_and_headers_are_found_under_any_name(corpus, tmp_path, style):
    twins = Twins(corpus / "models/qwen3-4b", tmp_path, style)
    healthy, renamed = twins.findings(twins.template)
    assert renamed == healthy
    broken = twins.template
    for old, new in QWEN_FAULTS.values():
        assert old in broken
        broken = broken.replace(old, new)
    original, renamed = twins.findings(broken)
    assert renamed == original
    assert [key for key in QWEN_FAULTS if not any(found.startswith(key) for _, found in renamed)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "style", "mutants"),
    [
        *((name, "brackets", 1) for name in MODELS[:2]),
        *(
            pytest.param(name, style, 8, marks=pytest.mark.exhaustive)
            for name, style in zip((*MODELS, *MORE_MODELS), [*renaming.STYLES] * 4, strict=False)
        ),
    ],
)
def test_a_renamed_model_gets_the_same_findings(corpus, tmp_path, name, style, mutants):
    twins, differing = Twins(corpus / "models" / name, tmp_path, style), {}
    for what, template in [("healthy", twins.template), *edits(twins.template, Random(1), mutants)]:
        original, renamed = twins.findings(template)
        if original != renamed:
            differing[what] = {"lost": original - renamed, "new": renamed - original}
    if name == "deepseek-v3.1" and all(not each["new"] for each in differing.values()) and "healthy" not in differing:
        pytest.xfail("a mutant that never writes a block's opening tag shows the pair only by its spelling")
    assert differing == {}
