"""Settings as their readers see them: transformers of either version, the servers, ONNX Runtime GenAI and MLX."""

import difflib
from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.backends.loader import generation_settings
from pytest_tokcheck.core.display import listing, quote
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import GENAI, GENERATION, Field, rotary_defaults
from pytest_tokcheck.files.tensors import StoredTensors

CONFIG = "config.json"
# What the servers' APIs call these.
_OTHER_NAMES = {"max_tokens": "max_new_tokens", "repeat_penalty": "repetition_penalty", "stop": "stop_strings"}
_OTHER_NAMES |= {"stop_token_ids": "eos_token_id", "stop_sequences": "stop_strings", "temp": "temperature"}

NAMES = Kinds("files.setting-names")
ONLY_NEW_NAME = NAMES.warn(
    "rope-parameters",
    "The rotary settings stand only in rope_parameters, which transformers 4 does not read.",
    "It takes its default without a word, as do runtimes that are built on it, and the model's output gets worse.",
)
TWO_VALUES = NAMES.warn(
    "rope-twice",
    "config.json gives the rotary settings twice, with different values.",
    "transformers 4 reads only {old}, and runtimes that know rope_parameters prefer that.",
    "in config.json, give {old} and rope_parameters the same values",
)
UNREAD = NAMES.warn("unread-{name}", "Nothing reads {name} in generation_config.json.")
NOT_SAMPLING = NAMES.warn(
    "sampling-off",
    "generation_config.json sets {names}, and does not turn do_sample on.",
    "transformers decodes greedily and ignores them, while servers sample. Some versions refuse to save such a model.",
    f'in {GENERATION}, set "do_sample": true; or, for greedy decoding, remove them',
)
NO_CACHE = NAMES.warn(
    "cache-off",
    "{field} is false, so generate() computes the whole text again for each token.",
    "Trainers turn it off for gradient checkpointing, and it was saved that way.",
)
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 50, "min_p": None, "typical_p": 1}


@check("files.setting-names")
def setting_names(model: Model, run: Run) -> Iterator[Fault]:
    """No setting stands only under a name that its readers do not know, or is left as only training wants it.

    The rotary settings are checked for the model types that transformers 4.57 has, and against its defaults.

    Example: transformers 5 saves `rope_theta` inside `rope_parameters`, and transformers 4 falls back to 10,000.

    Fix: give the setting under the name that the finding shows, too.
    """
    if model.files.gguf or model.files.is_adapter or not (model.config.has(CONFIG) or model.config.has(GENERATION)):
        raise Inapplicable("the model has no configs of its own")
    run.one(model)
    for field in model.config.fields(CONFIG, "rope_parameters"):
        section = model.config.read(CONFIG)
        for key in field.path[:-1]:
            section = section[key]
        yield from _rope(field, section) if isinstance(field.value, dict) else ()
    stated = model.config.read(GENERATION)
    known = generation_settings() if stated else frozenset()
    for name in sorted(stated.keys() - known):
        meant = _OTHER_NAMES.get(name) or next(iter(difflib.get_close_matches(name, known, 1, 0.88)), None)
        if meant and meant not in stated and stated[name] is not None and not model.config.own_generation:
            cause = f"transformers and the servers know it as {meant}, and ignore a name that they do not know."
            fix = f'in {GENERATION}, rename "{name}" to "{meant}"'
            yield UNREAD(name=name, cause=cause, fix=fix, file=GENERATION)
    cache = model.config.fields(GENERATION if model.config.has(GENERATION) else CONFIG, "use_cache")
    if cache and cache[0].value is False and model.kind == "causal" and not model.source.objects:
        yield NO_CACHE(field=cache[0], fix=cache[0].set(True))
    sampling = [name for name, neutral in _SAMPLING.items() if stated.get(name) not in (None, neutral)]
    if sampling and not stated.get("do_sample") and not model.config.own_generation:
        yield NOT_SAMPLING(names=listing(sampling), file=GENERATION)


def _rope(field: Field, section: dict[str, Any]) -> Iterator[Fault]:
    if (default := rotary_defaults().get(str(section.get("model_type")))) is None:
        return
    rope = field.value.get("full_attention") or field.value
    if not isinstance(rope, dict):
        return
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    base = "rotary_emb_base" if "neox" in section["model_type"] else "rope_theta"
    wanted = {base: rope.get("rope_theta", default), "rope_scaling": scaling if _scales(scaling) else None}
    older = {base: section.get(base, default), "rope_scaling": section.get("rope_scaling")}
    stated = older["rope_scaling"] if _scales(older["rope_scaling"]) else None
    is_alike = {base: wanted[base] == older[base], "rope_scaling": _factor(stated) == _factor(wanted["rope_scaling"])}
    differing = [name for name in wanted if not is_alike[name]]
    evidence: dict[str, Any] = {
        "expected": listing(f"{name} {quote(wanted[name])}" for name in differing),
        "actual": listing(f"{name} {quote(older[name])}" for name in differing),
        "labels": ("", "rope_parameters", "transformers 4"),
        "file": CONFIG,
    }
    if twice := [name for name in differing if section.get(name) is not None]:
        yield TWO_VALUES(old=" and ".join(twice), **evidence)
    elif differing:
        edits = tuple(Edit(CONFIG, (*field.path[:-1], name), wanted[name]) for name in differing)
        yield ONLY_NEW_NAME(fix="; ".join(map(str, edits)), edits=edits, **evidence)


def _scales(scaling: Any) -> bool:
    is_object = isinstance(scaling, dict)
    return is_object and (
        scaling.get("rope_type", scaling.get("type", "default")) != "default" or "mrope_section" in scaling
    )


def _factor(scaling: Any) -> Any:
    return scaling and (scaling.get("factor"), scaling.get("mrope_section"))


_GENAI_NUMBERS = ("bos_token_id", "pad_token_id", "sep_token_id", "vocab_size", "context_length")
_GENAI_SHAPE = {
    "num_hidden_layers": ("num_hidden_layers", "n_layer"),
    "num_key_value_heads": ("num_key_value_heads",),
    "head_size": ("head_dim",),
    "hidden_size": ("hidden_size", "n_embd"),
}

EXPORTS = Kinds("files.exports")
GENAI_DIFFERS = EXPORTS.fail(
    "genai-{name}", "{ours} is {value}, and {theirs}.", "ONNX Runtime GenAI builds its inputs by its own config."
)
GENAI_FILE = EXPORTS.fail(
    "genai-file",
    f"{GENAI} names {{name}}, which is not there.",
    "ONNX Runtime GenAI cannot load the model.",
    f"in {GENAI}, set that filename to one of: {{present}}",
)
MLX_DIFFERS = EXPORTS.fail(
    "mlx-quantization",
    "The tensors are not quantized as config.json tells MLX.",
    "MLX builds its layers by the quantization in config.json, so loading raises.",
    'in config.json, give "quantization" the bits and the group_size of the conversion',
)


@check("files.exports", Need.TENSORS)
def exports(model: Model, run: Run) -> Iterator[Fault]:
    """The configs of ONNX Runtime GenAI and of MLX agree with the model that they describe.

    Neither runtime is run. Their rules are taken from their sources.

    Example: `search.max_length` in genai_config.json is above `context_length`, so each generation raises.

    Fix: correct the value that the finding names, or export the model again.
    """
    folder = model.files.folder
    if GENAI in folder:
        yield from _genai(model, run.one(folder.json(GENAI)))
    if isinstance(quantization := folder.json(CONFIG).get("quantization"), dict):
        yield from _mlx(StoredTensors(folder), quantization, run)


def _section(holder: dict[str, Any], name: str) -> dict[str, Any]:
    return holder[name] if isinstance(holder.get(name), dict) else {}


def _genai(model: Model, config: dict[str, Any]) -> Iterator[Fault]:
    def differs(path: tuple[str, ...], value: Any, right: Any, theirs: str, **more: Any) -> Fault:
        fix = str(Edit(GENAI, path, right))
        ours = f"{'.'.join(path)} in {GENAI}"
        return GENAI_DIFFERS(name=path[-1], ours=ours, value=quote(value), theirs=theirs, fix=fix, file=GENAI, **more)

    own, search = _section(config, "model"), _section(config, "search")
    decoder = _section(own, "decoder")
    for name in (name for name in _GENAI_NUMBERS if type(own.get(name, 0)) not in (int, float)):
        right = own[name][0] if isinstance(own[name], list) and own[name] else "a number"
        cause = "ONNX Runtime GenAI cannot parse the file."
        yield differs(("model", name), own[name], right, "must be one number", cause=cause)
    for name, keys in _GENAI_SHAPE.items():
        # Hybrid models count only their layers with attention.
        is_hybrid = name == "num_hidden_layers" and model.config.fields(CONFIG, "layer_types")
        if (right := model.config.number(*keys)) and decoder.get(name, right.value) != right.value and not is_hybrid:
            yield differs(("model", "decoder", name), decoder[name], right.value, f"{right} is {right.value}")
    if (rows := model.config.number("vocab_size")) and own.get("vocab_size", rows.value) != rows.value:
        yield differs(("model", "vocab_size"), own["vocab_size"], rows.value, f"{rows} is {rows.value}")
    context, longest = own.get("context_length"), search.get("max_length")
    if type(context) is int and type(longest) is int and longest > context:
        cause = "ONNX Runtime GenAI raises when it makes a generator."
        yield differs(("search", "max_length"), longest, context, f"context_length is {context}", cause=cause)
    present = model.files.folder.matching("*.onnx")
    for part in (each for each in own.values() if isinstance(each, dict) and present):
        if isinstance(file := part.get("filename"), str) and file and "/" not in file and file not in present:
            yield GENAI_FILE(name=file, present=listing(present), file=GENAI)


def _mlx(tensors: StoredTensors, quantization: dict[str, Any], run: Run) -> Iterator[Fault]:
    """A row is packed into 32-bit words, and has one scale for each group."""
    for module in run.each(name.removesuffix(".scales") for name in tensors.names if name.endswith(".scales")):
        own = quantization[module] if isinstance(quantization.get(module), dict) else quantization
        weight, scales = tensors.get(f"{module}.weight"), tensors.get(f"{module}.scales")
        bits, group = own.get("bits"), own.get("group_size")
        # Some models name a module otherwise in the config than in the files, and so set it apart.
        is_mixed = own is quantization and any(isinstance(each, dict) for each in quantization.values())
        if not (weight and scales and type(bits) is int and type(group) is int) or is_mixed:
            continue
        if weight.shape[-1] * 32 != scales.shape[-1] * group * bits:
            yield MLX_DIFFERS(
                input=module,
                expected=f"{bits} bits, in groups of {group}",
                actual=f"weight {list(weight.shape)}, scales {list(scales.shape)}",
                labels=("module", CONFIG, "stored"),
                file=CONFIG,
            )
            return
