"""A check speaks of a folder with its own configs. Here its findings are fitted to the models that are none."""

import re
from dataclasses import replace

from pytest_tokcheck.checkpoint.config import GENERATION
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.results import Edit, Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import Check

_IN_A_CONFIG = re.compile(
    r"\b(generation_config|tokenizer_config|config|tokenizer)\.json|transformers' reading of the GGUF"
)


def fitted(finding: Finding, check: Check, model: Model) -> Finding:
    if check.loads:
        return finding
    stop_edit = next((edit for edit in finding.edits if edit.path[-1] == "eos_token_id"), None)
    if gguf := model.files.gguf:
        return _for_a_gguf(finding, gguf.name, stop_edit, model)
    if stop_edit and (code := model.config.own_stops):
        fix = f"find out which stop ids {code} passes, and give other runtimes the same; it may be: {finding.fix}"
        return _in_doubt(replace(finding, fix=fix), f"But {code} may pass stop ids of its own.")
    of_the_files = check.needs & {Need.TOKENS, Need.VOCABULARY} and Need.SNAPSHOTS not in check.needs
    if of_the_files and finding.level != "note" and model.tokenizer.is_table:
        doubt = "The tokenizer's own code may decide otherwise: if you trust it, pass --tokcheck-trust-remote-code."
        return _in_doubt(finding, doubt)
    if model.files.is_adapter and any(edit.file in (GENERATION, "config.json") for edit in finding.edits):
        return _for_an_adapter(finding)
    return finding


def _in_doubt(finding: Finding, why: str) -> Finding:
    doubted = replace(finding, cause=f"{finding.cause}\n{why}", edits=())
    return replace(doubted, level="warn", key=f"{finding.key} in doubt") if finding.level == "fail" else doubted


def _for_an_adapter(finding: Finding) -> Finding:
    edit = finding.edits[0]
    merged = f"merge the adapter, and then {edit}"
    on_servers = " (in vLLM and SGLang: stop_token_ids)" * (edit.path[-1] == "eos_token_id")
    is_argument = edit.file == GENERATION or on_servers
    return replace(
        finding,
        cause=f"{finding.cause}\nPEFT and the servers read the base's {edit.file}, and ignore one beside the adapter.",
        fix=f"pass {edit.path[-1]}={edit.value} to generate(){on_servers}; or {merged}" if is_argument else merged,
        file="adapter_config.json",
        edits=(),
    )


def _for_a_gguf(finding: Finding, name: str, stop_edit: Edit | None, model: Model) -> Finding:
    def retold(text: str) -> str:
        return _IN_A_CONFIG.sub(lambda _: name, text)

    fix = finding.fix
    if stop_edit and isinstance(stop_edit.value, list) and (new := set(stop_edit.value) - set(model.stops.ids)):
        fix = f"run: gguf-new-metadata {name} mended.gguf --special-token-by-id eot {min(new)}"
    elif _IN_A_CONFIG.search(fix):
        fix = f"mend the folder that it was made from ({fix}), and convert it again"
    elif fix.startswith(f"in {name}, "):
        fix = f"in its template, {fix.removeprefix(f'in {name}, ')}; gguf-new-metadata --chat-template-file stores it"
    return replace(
        finding,
        summary=retold(finding.summary),
        cause=retold(finding.cause),
        expected=retold(finding.expected),
        actual=retold(finding.actual),
        fix=fix,
        file=retold(finding.file),
        line=None if finding.file == name else finding.line,
        edits=(),
    )
