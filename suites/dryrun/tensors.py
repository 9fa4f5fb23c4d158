"""The stored tensors against the parameters of the class that will load them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.backends.private import classes_by_task
from pytest_tokcheck.consumers import peft_adapter
from pytest_tokcheck.consumers.controls import Change, Configs, control, error_of, removals
from pytest_tokcheck.consumers.loading import Misfit, Stored, likely_changes, misfit, stored_in
from pytest_tokcheck.consumers.model_class import CONFIG, ModelClass, class_named, model_class_of
from pytest_tokcheck.consumers.peft_adapter import ADAPTER_CONFIG, adapter_misfit, base_classes
from pytest_tokcheck.core.display import count, listing, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip, first_line
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.tensors import StoredTensors

# Older versions stored these buffers, and servers read these scales.
_HARMLESS = re.compile(r"(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$|[._](k|v|kv|q|prob)_scale$")
_TABLES = re.compile(r"embed|lm_head|wte")

_SEEN_IN_THE_TABLES = {
    "vocab_size": ("generate.shapes/vocab-size",),
    "tie_word_embeddings": ("generate.tied-head/head-missing",),
}

TENSORS = Kinds("dryrun.tensors")
MISSING = TENSORS.fail("missing", "{loader} finds no tensor for {some}, and fills {them} with random numbers.")
MISMATCHED = TENSORS.fail("shapes", "{loader} raises: {some} another shape than config.json gives.")
DROPPED = TENSORS.fail("dropped", "{loader} leaves {some} of the model unloaded.")
IGNORED = TENSORS.warn("ignored", "{loader} has no place for {some}.")
NOT_QUANTIZED = TENSORS.fail("not-quantized", "config.json has a quantization_config, and no tensor is quantized.")
UNDECLARED = TENSORS.fail("quantization-undeclared", "The tensors are quantized, and config.json does not say so.")


@check("dryrun.tensors", Need.DRY_RUN, Need.TENSORS, Need.TORCH)
def tensors(model: Model, run: Run) -> Iterator[Fault]:
    """`from_pretrained()` finds a tensor of the right shape for each parameter, and a parameter for each tensor.

    Only the headers of the files are read. Of quantized weights, and of an index without its shards, only the names are
    compared.

    Example: a model is saved after `torch.compile`, so each name begins with `_orig_mod.`, and all weights are random.

    Fix: save the unwrapped model again, or correct the value of config.json that the finding names.
    """
    if model.files.is_adapter or model.source.objects:
        raise Inapplicable("the model is an adapter, or is loaded already")
    own = model_class_of(model)
    own.native  # noqa: B018
    need("accelerate", "generate")
    stored, config = stored_in(model.files.folder), own.configs[CONFIG]
    if stored.is_for_mlx or "quantization" in config:
        raise Inapplicable("the weights are MLX's, whose names and shapes transformers does not read")
    if own.declared and not class_named(own.declared) and not str(own.declared).lower().endswith(own.name.lower()):
        raise Skip(f"transformers has no class {own.declared}")
    declared = model.config.fields(CONFIG, "quantization_config", "compression_config")
    run.batch(stored.shapes)
    if stored.is_quantized and not declared and not model.files.folder.matching("*quant*.json"):
        cause = "Without a quantization_config, loaders take packed tensors for plain ones, or find none."
        yield UNDECLARED(cause=cause, fix=f"in {CONFIG}, restore the quantization_config of the export", file=CONFIG)
        return
    reports: list[Misfit] = []
    if error := error_of(lambda: reports.append(misfit(own, own.configs, stored))):
        raise Skip(f"from_pretrained() cannot be asked without the weights: {first_line(error)}")
    found = _without_harmless(reports[0])
    if found and own.has_own_code:
        raise Skip(f"the tensors do not fit transformers' {own.name}, and may fit the model's own code")
    if found and stored.is_quantized and not _lacks_whole_modules(found, stored):
        raise Skip("the quantized tensors have names that only their own loader reads")
    if found:
        yield _misfit(model, own, found, stored)
    elif declared and not stored.is_quantized and _promises_packed_tensors(declared[0].value):
        cause = "The weights were merged or converted to full precision, and loaders look for packed tensors."
        yield NOT_QUANTIZED(cause=cause, fix=f'in {CONFIG}, remove "{declared[0].path[-1]}"', file=CONFIG)


def _promises_packed_tensors(settings: Any) -> bool:
    is_dense = not isinstance(settings, dict) or settings.get("format") == "dense"
    return not is_dense and settings.get("quant_method") in ("gptq", "awq", "bitsandbytes", "fp8", "compressed-tensors")


def _without_harmless(found: Misfit) -> Misfit:
    return Misfit(found.missing, [name for name in found.ignored if not _HARMLESS.search(name)], found.mismatched)


def _lacks_whole_modules(found: Misfit, stored: Stored) -> bool:
    modules = {part for name in stored.shapes for part in re.findall(r"(?=\b(\w+\.\d+\.|lm_head\.))", name)}
    return any(
        (match := re.search(r"\w+\.\d+\.|lm_head\.", name)) and match[0] not in modules for name in found.missing
    )


def _misfit(model: Model, own: ModelClass, found: Misfit, stored: Stored) -> Fault:
    def fits(configs: Configs) -> bool:
        left = _without_harmless(misfit(own, configs, stored))
        return not (left.missing or left.mismatched or (left.ignored and left.ignored != kept))

    kept = found.ignored if found.missing or found.mismatched else []
    is_headless = own.native.base_model is own.native
    changes = [*likely_changes(own, found), *([] if is_headless else _other_classes(own))]
    change = control(own.configs, changes[:20], fits)
    more: dict[str, Any] = {"loader": own.name, "file": CONFIG}
    if change:
        fix = f"{change}; or, if the config is right, save the weights that belong to it"
        more |= {"cause": change.blame(own.configs).replace("the same run passes", "all tensors fit"), "fix": fix}
        more["same_as"] = _SEEN_IN_THE_TABLES.get(change.path[-1], ())
    if found.mismatched:
        default: dict[str, Any] = {
            "cause": "The config and the weights are not of one model.",
            "fix": "save both again, together",
        }
        return _mismatch(MISMATCHED, found, CONFIG, **default | more)
    if found.missing:
        default = {"cause": _why_missing(found), "fix": _how_to_save(found)}
        some, them = count(len(found.missing), "parameter"), "them" if found.missing[1:] else "it"
        return MISSING(some=some, them=them, **_names(found), **default | more)
    if change and change.path != ("architectures",):
        return DROPPED(some=count(len(found.ignored), "tensor"), **_names(found), **more)
    default = {"cause": "transformers drops them, and vLLM refuses a tensor that it does not know."}
    default["fix"] = "if they were trained to be used, load the model with the class that has them; else remove them"
    is_extra = is_headless or model.kind != "causal" or model.chat.media or _are_for_drafts(own, found.ignored)
    level: Level = "note" if is_extra else "warn"
    return IGNORED(some=count(len(found.ignored), "tensor"), level=level, **_names(found), **default | more)


def _are_for_drafts(own: ModelClass, names: list[str]) -> bool:
    """Servers use further layers to predict several tokens at once."""
    return bool(re.search("mtp|nextn", f"{names} {own.configs[CONFIG].keys()}"))


def _other_classes(own: ModelClass) -> list[Change]:
    names = (table.get(own.native.config.model_type) for table in classes_by_task().values())
    others = [name for name in dict.fromkeys(names) if isinstance(name, str) and name != own.name]
    # A class without a head fits all weights that lack one, and so explains nothing.
    return [Change(CONFIG, ("architectures",), [name]) for name in others if not name.endswith("Model")]


def _names(found: Misfit) -> dict[str, Any]:
    if renaming := found.renaming:
        return {"expected": renaming[1], "actual": renaming[0], "labels": ("", "wanted", "stored")}
    return {
        "expected": listing(found.missing, 3),
        "actual": listing(found.ignored, 3),
        "labels": ("", "missing", "unused"),
    }


def _mismatch(kind: Kind, found: Misfit, whose: str, **more: Any) -> Fault:
    name, (ours, theirs) = next(iter(found.mismatched.items()))
    if 0 in ours or len(ours) < len(theirs):
        more["cause"] = "The tensors are empty or flat: they were saved as shards, under DeepSpeed ZeRO-3 or FSDP."
        more["fix"] = "gather the full state dict before you save it"
    some = count(len(found.mismatched), "tensor", "has", "have")
    return kind(
        some=some,
        input=name,
        expected=str(list(theirs)),
        actual=str(list(ours)),
        labels=("tensor", whose, "stored"),
        **more,
    )


def _extra_part(stored: str, wanted: str) -> str:
    """For a sentence."""
    ours, theirs = stored.split("."), wanted.split(".")
    extra, lacking = list(ours), []
    for part in theirs:
        extra.remove(part) if part in extra else lacking.append(part)
    said = [f"have {quote('.'.join(extra) + '.')} too much"] * bool(extra)
    return " and ".join(said + [f"lack {quote('.'.join(lacking) + '.')}"] * bool(lacking))


def _why_missing(found: Misfit) -> str:
    if any(".lora_" in name for name in found.ignored) and not any(".lora_" in name for name in found.missing):
        return "The weights hold a LoRA that was never merged, under PEFT's names."
    if renaming := found.renaming:
        prefix = _extra_part(*renaming)
        return f"The names of the stored tensors {prefix}: they were saved from another wrapper or class."
    return "The files do not hold them: they were left out in saving, or the weights are those of another class."


def _how_to_save(found: Misfit) -> str:
    if any(".lora_" in name for name in found.ignored):
        return "call merge_and_unload(), and save the model again"
    return "rename the tensors, or save the unwrapped model again" if found.renaming else "save the whole model again"


ADAPTER = Kinds("dryrun.adapter")
UNAPPLIED = ADAPTER.fail("unapplied", "PEFT loads {some} of the adapter's {all}, and raises no error.")
INCOMPLETE = ADAPTER.fail("incomplete", "PEFT finds no tensor for {some} of the adapter.")
MISSHAPEN = ADAPTER.fail("shapes", "PEFT raises: {some} another shape than the base and adapter_config.json give.")
_SAVE_ALL = "save the adapter again, with each module that is trained whole in modules_to_save"
INERT = ADAPTER.fail("no-effect", "The adapter changes nothing.")
REFUSED = ADAPTER.fail("refused", "PEFT cannot put the adapter on its base.")


@check("dryrun.adapter", Need.DRY_RUN, Need.TENSORS, Need.TORCH)
def adapter(model: Model, run: Run) -> Iterator[Fault]:
    """PEFT puts each of an adapter's tensors into the base's class.

    PEFT raises no error for a tensor whose name matches no module, so the base answers as if it had not been trained.
    The same goes for a LoRA that is scaled to zero, or was saved untrained.

    Example: the adapter was trained on the bare decoder, so each of its names lacks one `model.`.

    Fix: rename the tensors, or correct the value of adapter_config.json that the finding names.
    """
    folder = model.files.folder
    if not model.files.is_adapter:
        raise Inapplicable("the model is not an adapter")
    need("peft", "generate")
    stored, base = stored_in(folder, adapter=True), model_class_of(model)
    configs = {**base.configs, ADAPTER_CONFIG: folder.json(ADAPTER_CONFIG)}
    if str(configs[ADAPTER_CONFIG].get("peft_type")).upper() == "XLORA":
        raise Skip("the adapter is made of other adapters, which a dry run does not fetch")

    def outcomes(configs: Configs) -> Iterator[Misfit | Exception]:
        for model_class in base_classes(base, configs[ADAPTER_CONFIG]):
            found: list[Misfit] = []
            yield error_of(lambda: found.append(adapter_misfit(model_class, configs, stored))) or found[0]  # noqa: B023

    def fits(configs: Configs) -> bool:
        return not all(outcomes(configs))

    run.batch(stored.shapes)
    tried = []
    for outcome in outcomes(configs):
        if not outcome:
            yield from _inert(model, configs[ADAPTER_CONFIG])
            return
        tried.append(outcome)
    if base.has_own_code:
        raise Skip(f"the adapter does not fit transformers' {base.name}, and may fit the base's own code")
    found = next((each for each in tried if isinstance(each, Misfit)), tried[0])
    is_an_error = isinstance(found, Exception)
    changes = list(peft_adapter.likely_changes(found if isinstance(found, Misfit) else Misfit([], [], {}), stored))
    changes += removals(configs, ADAPTER_CONFIG, said=found)[:5] if is_an_error else []
    more: dict[str, Any] = {"file": ADAPTER_CONFIG}
    if change := control(configs, changes, fits):
        more |= {"cause": change.blame(configs), "fix": str(change)}
    yield _unfit_adapter(found, stored, more)


def _inert(model: Model, settings: dict[str, Any]) -> Iterator[Fault]:
    """LoRA adds lora_alpha / r * B @ A to a weight, and B starts at zero."""
    if settings.get("lora_alpha") == 0 and not settings.get("alpha_pattern"):
        fix = f"in {ADAPTER_CONFIG}, set lora_alpha to the value of the training"
        yield INERT(cause="lora_alpha is 0, and scales every update to nothing.", fix=fix, file=ADAPTER_CONFIG)
        return
    with suppress(Skip):
        tensors = StoredTensors(model.files.folder, adapter=True)
        ups = [tensor for name in tensors.names if ".lora_B." in name and (tensor := tensors.get(name))]
        is_all = len(ups) * 2 == len(tensors.names) and all(len(each.shape) == 2 for each in ups)
        if ups and is_all and not any(each.rows(range(each.shape[0])).any() for each in ups):
            cause = "Each lora_B is zero, as it is before training."
            fix = "save the model that was trained, and check that its LoRA parameters got gradients"
            yield INERT(cause=cause, fix=fix, file=ups[0].file)


def _unfit_adapter(found: Misfit | Exception, stored: Stored, more: dict[str, Any]) -> Fault:
    other_base: dict[str, Any] = {"cause": "It was trained on another model."}
    other_base["fix"] = f"in {ADAPTER_CONFIG}, set base_model_name_or_path to the model that it was trained on"
    if isinstance(found, Exception):
        if "fix" not in more and not re.search("Target module|No modules were targeted|peft_type", str(found)):
            raise Skip(f"PEFT raises, and no change to the files shows that they are at fault: {first_line(found)}")
        return REFUSED(actual=first_line(found), labels=("", "", "error"), **other_base | more)
    if found.mismatched:
        return _mismatch(MISSHAPEN, found, "base", same_as=("generate.adapter/misfit",), **other_base | more)
    default = other_base
    if renaming := found.renaming:
        cause = f"The names of its tensors match no module: their prefixes {_extra_part(*renaming)}."
        default = {"cause": cause, "fix": "rename the tensors, or save the adapter again from the unwrapped model"}
    elif not found.ignored:
        default = {"cause": "The file does not hold them, so they stay untrained.", "fix": _SAVE_ALL}
    if not found.ignored:
        return INCOMPLETE(some=count(len(found.missing), "parameter"), **_names(found), **default | more)
    loaded = len(stored.shapes) - len(found.ignored)
    some, every = f"only {loaded:,}" if loaded > 0 else "none", count(len(stored.shapes), "tensor")
    is_only_tables = not found.missing and all(map(_TABLES.search, found.ignored))
    return UNAPPLIED(
        some=some, all=every, level="warn" if is_only_tables else "fail", **_names(found), **default | more
    )
