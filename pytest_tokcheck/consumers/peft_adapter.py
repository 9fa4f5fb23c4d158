"""What PEFT would make of an adapter's tensors, on a base without weights."""

import re
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.consumers.controls import Change, Configs
from pytest_tokcheck.consumers.loading import Misfit, Shape, Stored
from pytest_tokcheck.consumers.model_class import (
    ModelClass,
    class_for,
    class_named,
    hollow_model,
    resolved,
    write_configs,
)
from pytest_tokcheck.core.scratch import scratch_folder

ADAPTER_CONFIG = "adapter_config.json"
_TASKS = {
    "CAUSAL_LM": ("MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_CAUSAL_LM"),
    "SEQ_2_SEQ_LM": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",),
    "SEQ_CLS": ("MODEL_FOR_SEQUENCE_CLASSIFICATION",),
    "TOKEN_CLS": ("MODEL_FOR_TOKEN_CLASSIFICATION",),
    "QUESTION_ANS": ("MODEL_FOR_QUESTION_ANSWERING",),
    "FEATURE_EXTRACTION": ("MODEL",),
}
_SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): .*?Size\(\[([\d, ]*)\]\).*?Size\(\[([\d, ]*)\]\)")
_TABLE = re.compile(r"(embed_tokens|wte|word_embeddings|embed_in|lm_head|embed_out)(\.base_layer)?\.weight$")
_CLASSIFIER = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")


def base_classes(base: ModelClass, settings: dict[str, Any]) -> list[Any]:
    """Those with which its users would load the base, the likeliest first."""
    config, mapping, task = base.native.config, settings.get("auto_mapping"), str(settings.get("task_type"))
    classes = [class_named(mapping.get("base_model_class"))] if isinstance(mapping, dict) else []
    classes += [class_for(config, each) for each in _TASKS.get(task, ())]
    if task in ("CAUSAL_LM", "SEQ_2_SEQ_LM") or not any(classes):
        classes.append(type(base.native))
    return list(dict.fromkeys(filter(None, classes)))


def adapter_misfit(model_class: Any, configs: Configs, stored: Stored) -> Misfit:
    import torch
    from peft import PeftModel

    from pytest_tokcheck.backends import hollow

    shapes = {name: shape for name, shape in stored.shapes.items() if shape is not None}
    native, reports, load = _base(model_class, configs, shapes), [], PeftModel.load_adapter
    # These would read the base's values, or a file that the settings name.
    settings = configs[ADAPTER_CONFIG] | {"base_model_name_or_path": None}
    settings |= {"init_lora_weights": True} if "init_lora_weights" in settings else {}
    with (
        scratch_folder() as scratch,
        patch.object(PeftModel, "load_adapter", lambda *args, **kwargs: reports.append(load(*args, **kwargs))),
    ):
        write_configs({ADAPTER_CONFIG: settings}, scratch)
        torch.save({name: hollow.tensor(shape) for name, shape in shapes.items()}, scratch / "adapter_model.bin")
        try:
            with quiet(), hollow.building():
                PeftModel.from_pretrained(native, scratch, torch_device="cpu")
        except KeyError as error:  # for a module that is to be saved whole
            if not str(error.args[0]).endswith((".weight", ".bias")):
                raise
            return Misfit([str(error.args[0])], [], {})
        except RuntimeError as error:
            if not (found := _SIZE_MISMATCH.findall(str(error))):
                raise
            return Misfit([], [], {_stored_name(name): (_shape(a), _shape(b)) for name, a, b in found})
    missing, ignored = reports[0].missing_keys, reports[0].unexpected_keys
    return Misfit(sorted(map(_stored_name, missing)), sorted(map(_stored_name, ignored)), {})


def _base(model_class: Any, configs: Configs, shapes: dict[str, Shape]) -> Any:
    """Its caller resizes the embeddings, and gives the number of labels."""
    config = resolved(configs)
    config = config if model_class.config_class is type(config) else config.get_text_config()
    config.name_or_path = ""
    for name, shape in shapes.items():
        if _TABLE.search(name) and len(shape) == 2 and shape[0]:
            config.get_text_config().vocab_size = shape[0]
        elif _CLASSIFIER.search(name) and shape:
            config.num_labels = shape[0]
    return hollow_model(model_class, config)


def _stored_name(name: str) -> str:
    return re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name, count=1)


def _shape(text: str) -> Shape:
    return tuple(map(int, re.findall(r"\d+", text)))


def likely_changes(found: Misfit, stored: Stored) -> Iterator[Change]:
    """Settings under which PEFT might make the stored tensors."""
    downs = {name.partition(".lora_A")[0]: shape for name, shape in stored.shapes.items() if ".lora_A" in name}
    for rank in {shape[0] for shape in downs.values() if shape and shape[0]} if found.mismatched else ():
        yield Change(ADAPTER_CONFIG, ("r",), rank)
    if downs:
        yield Change(ADAPTER_CONFIG, ("target_modules",), sorted({name.rpartition(".")[2] for name in downs}))
    yield Change(ADAPTER_CONFIG, ("use_dora",), any("magnitude" in name for name in stored.shapes))
    whole = (name.split(".") for name in stored.shapes if "lora_" not in name and ".base_layer." not in name)
    yield Change(ADAPTER_CONFIG, ("modules_to_save",), sorted({parts[-2] for parts in whole if parts[1:]}) or None)
