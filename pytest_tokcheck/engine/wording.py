"""From a fault to its finding. The model says how sure the fault is, whom it harms, and where its fix goes."""

import re
from contextlib import suppress
from dataclasses import dataclass

from pytest_tokcheck.core.display import printable
from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.core.results import Edit, Finding, Level
from pytest_tokcheck.core.secrets import without_secrets
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import Check
from pytest_tokcheck.faults import Fault
from pytest_tokcheck.files.config import GENERATION, TOKENIZER_CONFIG
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.tokenizing.views import RAW

_CONFIGS = ("config.json", GENERATION, TOKENIZER_CONFIG, RAW)


@dataclass(frozen=True)
class _Remedy:
    fix: str
    file: str
    edits: tuple[Edit, ...] = ()
    remark: str = ""  # follows the cause
    is_in_doubt: bool = False


def finding_of(fault: Fault, check: Check, model: Model) -> Finding:
    assert fault.kind.is_of(check.id), f"{check.id} does not declare the kind {fault.kind.key}"
    remedy, level, key = _remedy(fault, check, model), _level(fault, model), f"{check.id}/{fault.key}"
    if remedy.is_in_doubt and level == "fail":
        level, key = "warn", f"{key}-in-doubt"
    summary = fault.text("summary")
    if fault.only_when:
        summary = f"{summary.removesuffix('.')}, {fault.only_when}."
    request = fault.request or (model.chat.renderer.request(fault.chat) if fault.chat else None)
    line, source = _line(fault, remedy, model, shows_a_chat=bool(request))
    return Finding(
        level,
        safe(summary).replace("\n", "\\n"),
        key=key,
        kind=f"{check.id}/{fault.kind.key}",
        cause=safe(re.sub("^the ", "The ", f"{fault.text('cause')}\n{remedy.remark}".strip())),
        fix=safe(remedy.fix),
        input=safe(fault.input or str(fault.chat or "")),
        expected=safe(fault.expected),
        actual=safe(fault.actual),
        labels=fault.labels,
        file=remedy.file,
        line=line,
        source=safe(source),
        request=request,
        edits=remedy.edits,
        shape=fault.shape,
        effect=(fault.kind.effect or None) if fault.shape else None,
        urgent=fault.kind.urgent,
        same_as=fault.same_as,
        accepted_as=tuple(f"{check.id}/{each}" for each in fault.accepted_as),
        covers=tuple(f"{check.id}/{each}" for each in fault.covers),
    )


def safe(text: str) -> str:
    return printable(without_secrets(text))


def _level(fault: Fault, model: Model) -> Level:
    if fault.level == "warn" and fault.runtimes and model.runtimes.isdisjoint(fault.runtimes):
        return "note"
    return fault.level


def _remedy(fault: Fault, check: Check, model: Model) -> _Remedy:
    edits = tuple(fault.edits)
    plain = _Remedy(fault.text("fix"), fault.file or next((edit.file for edit in edits), ""), edits)
    if check.loads:
        return plain
    stop_edit = next((edit for edit in edits if edit.path[-1] == "eos_token_id"), None)
    if gguf := model.files.gguf:
        return _in_a_gguf(plain, gguf.name, stop_edit, model, is_of_template=check.suite != "dryrun")
    if stop_edit and (code := model.config.own_stops):
        fix = f"find out which stop ids {code} passes, and give other runtimes the same; it may be: {plain.fix}"
        return _Remedy(fix, plain.file, remark=f"But {code} may pass stop ids of its own.", is_in_doubt=True)
    of_the_files = check.needs & {Need.TOKENS, Need.VOCABULARY} and Need.SNAPSHOTS not in check.needs
    if of_the_files and fault.level != "note" and model.tokenizer.is_table:
        doubt = "The tokenizer's own code may decide otherwise: if you trust it, pass --tokcheck-trust-remote-code."
        return _Remedy(plain.fix, plain.file, remark=doubt, is_in_doubt=True)
    if model.files.is_adapter and any(edit.file in (GENERATION, "config.json") for edit in edits):
        return _for_an_adapter(edits[0])
    return plain


def _for_an_adapter(edit: Edit) -> _Remedy:
    fix = f"merge the adapter, and then {edit}"
    if edit.path[-1] == "eos_token_id":
        fix = f"pass eos_token_id={edit.value} to generate() (in vLLM and SGLang: stop_token_ids); or {fix}"
    elif edit.file == GENERATION:
        fix = f"pass {edit.path[-1]}={edit.value} to generate(); or {fix}"
    remark = f"PEFT and the servers read the base's {edit.file}, and ignore one beside the adapter."
    return _Remedy(fix, "adapter_config.json", remark=remark)


def _in_a_gguf(plain: _Remedy, name: str, stop_edit: Edit | None, model: Model, *, is_of_template: bool) -> _Remedy:
    if stop_edit and isinstance(stop_edit.value, list) and (new := set(stop_edit.value) - set(model.stops.ids)):
        return _Remedy(f"run: gguf-new-metadata {name} mended.gguf --special-token-by-id eot {min(new)}", name)
    if plain.file in _CONFIGS:
        return _Remedy(f"mend the folder that it was made from ({plain.fix}), and convert it again", name)
    if plain.file == name and is_of_template:
        return _Remedy(f"{plain.fix}; gguf-new-metadata --chat-template-file stores a template", name)
    return _Remedy(plain.fix, plain.file)


def _line(fault: Fault, remedy: _Remedy, model: Model, *, shows_a_chat: bool) -> tuple[int | None, str]:
    """Its number in the file, and its text behind its place."""
    edited = [edit.path for edit in remedy.edits if edit.file == remedy.file]
    if fault.line or not (edited or shows_a_chat):
        return fault.line, fault.source
    with suppress(Skip, Unusable):
        if found := model.files.line_in_json(remedy.file, edited[0] if edited else ["chat_template"]):
            number, text = found
            # A template's line in a config is the whole template.
            return number, fault.source or (f"{remedy.file}:{number} | {text}" if edited and len(text) < 160 else "")
    return None, fault.source
