"""Hand a padded batch from the real tokenizer to the model's class, for its own task."""

import inspect
from collections.abc import Sequence
from typing import Any

from pytest_tokcheck.consumers.controls import Configs
from pytest_tokcheck.consumers.model_class import write_configs
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.files.config import GENERATION, TOKENIZER_CONFIG

TEXTS = ("Good soup.", "The train to Oslo was late again today.")
PAIR = ("Is it cold?", "It is mild.")
# With these, a reply could not end within the few tokens of a dry run.
_SHORT = {"max_length": None, "min_length": 0, "min_new_tokens": None, "stop_strings": None, "max_time": None}


def encoded(tokenizer: Any, configs: Configs, texts: Sequence[Any]) -> dict[str, Any]:
    """As `tokenizer(texts, padding=True)`. Without a pad token, callers pad with EOS."""
    import torch

    settings = configs.get(TOKENIZER_CONFIG, {})
    rows = [dict(tokenizer(*([text] if isinstance(text, str) else text))) for text in texts]
    width = max(len(row["input_ids"]) for row in rows)
    pad = next((n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id) if n is not None), 0)
    is_left = settings.get("padding_side", tokenizer.padding_side) == "left"

    def padded(name: str, values: list[int]) -> list[int]:
        filling = [pad if name == "input_ids" else 0] * (width - len(values))
        return filling + values if is_left else values + filling

    names = [name for name in rows[0] if name == "input_ids" or name in settings.get("model_input_names", rows[0])]
    return {name: torch.tensor([padded(name, row[name]) for row in rows]) for name in names}


def require_text_input(native: Any) -> None:
    """Others get their inputs from a processor."""
    parameters = inspect.signature(native.forward).parameters.values()
    required = {
        each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    }
    takes_ids = any(each.name == "input_ids" for each in parameters)
    if native.main_input_name != "input_ids" or not takes_ids or required - {"input_ids"}:
        raise Inapplicable(f"{type(native).__name__} does not take text alone")


def generates(native: Any) -> bool:
    return bool(native.can_generate())


def generation_config(native: Any, configs: Configs) -> Any:
    """As from_pretrained() resolves it."""
    from transformers import GenerationConfig

    if GENERATION not in configs:
        return GenerationConfig.from_model_config(native.config)
    with scratch_folder() as scratch:
        write_configs({GENERATION: configs[GENERATION]}, scratch)
        return GenerationConfig.from_pretrained(scratch)


def generate(native: Any, configs: Configs, inputs: dict[str, Any], tokens: int = 2, **more: Any) -> Any:
    native.generation_config = generation_config(native, configs)
    settings = {name: value for name, value in _SHORT.items() if getattr(native.generation_config, name, None)}
    settings.pop("max_length", None)
    output = native.generate(**inputs, **settings, max_new_tokens=tokens, **more)
    return getattr(output, "sequences", output)


def stops_on(native: Any, configs: Configs, inputs: dict[str, Any], ids: Sequence[int]) -> bool:
    """Whether generate() ends by itself once the model has written these."""
    import torch

    steps: list[None] = []

    def force(_: Any, scores: Any) -> Any:
        forced = torch.full_like(scores, -torch.inf)
        forced[:, ids[min(len(steps), len(ids) - 1)]] = 0
        steps.append(None)
        return forced

    generate(native, configs, inputs, len(ids) + 1, logits_processor=[force], num_beams=1, num_return_sequences=1)
    return len(steps) <= len(ids)


def outputs(native: Any, inputs: dict[str, Any]) -> Any:
    """For the first text, without its padding. None for a task whose output has another form."""
    output = native(**inputs)
    values = next((output[key] for key in ("logits", "start_logits", "last_hidden_state") if key in output), None)
    if values is None or len(values) != len(inputs["input_ids"]):
        return None
    is_for_each_token = values.shape[:2] == inputs["input_ids"].shape and ("logits" not in output or values.ndim == 3)
    if is_for_each_token and "attention_mask" in inputs:
        return values[0][inputs["attention_mask"][0].bool()]
    return values[0][:1] if is_for_each_token else values[0]


def are_alike(first: Any, second: Any) -> bool:
    import torch

    return first is None or (first.shape == second.shape and torch.allclose(first, second, rtol=1e-3, atol=1e-3))
