"""Build the trainer that a TRL YAML config describes, around a tiny stand-in for the weights."""

import dataclasses
import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy
from pathlib import Path
from typing import Any

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.config.data import Data, TrainerConfig
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.training.columns import BadRow
from pytest_tokcheck.training.readers import format_suffix

# Those that decide the batches. The others need a GPU, write files, or reach out.
_OF_THE_DATA = (
    *("max_length", "truncation_mode", "packing", "packing_strategy", "padding_free", "pad_to_multiple_of"),
    *("assistant_only_loss", "completion_only_loss", "dataset_text_field", "dataset_kwargs", "shuffle_dataset"),
    *("eos_token", "pad_token", "chat_template_path", "per_device_train_batch_size", "remove_unused_columns", "seed"),
)
_BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".csv": "csv", ".tsv": "csv"}


@contextmanager
def trainer_of(config: TrainerConfig, model: Model) -> Iterator[tuple[Any, int | None]]:
    """The trainer, and the number of rows that it was given. Raises BadRow if TRL refuses them."""
    need("trl", "trl")
    with scratch_folder() as scratch:
        with quiet(), redirect_stderr(io.StringIO()):  # progress bars
            try:
                rows = _rows(config, model.options.data, str(scratch))
                columns = set(next(iter(rows)))
            except Skip:
                raise
            except Exception as error:
                raise BadRow(f"the datasets library cannot load them ({_deepest(error)})") from None
            is_preference = _is_for_preferences(config, columns)
            try:
                trainer = _build(config, model, rows, is_preference, str(scratch))
            except Exception as error:
                raise BadRow(f"TRL refuses them with these settings ({_deepest(error)})") from None
        yield trainer, getattr(rows, "num_rows", None)


def _is_for_preferences(config: TrainerConfig, columns: set[str]) -> bool:
    """By the settings that only one of the two trainers has. The columns decide only if they fit one alone."""
    import trl

    sft, dpo = ({field.name for field in dataclasses.fields(kind)} for kind in (trl.SFTConfig, trl.DPOConfig))
    only_sft, only_dpo = sorted((sft - dpo) & config.fields.keys()), sorted((dpo - sft) & config.fields.keys())
    if only_sft and only_dpo:
        raise BadRow(f"it has {only_sft[0]}, which only SFT takes, and {only_dpo[0]}, which only DPO takes")
    if only_sft or only_dpo:
        return bool(only_dpo)
    if "chosen" in columns and columns & {"text", "messages", "conversations", "completion", "input_ids"}:
        raise BadRow("its rows fit SFT and DPO, and no setting tells which is meant (add packing: false, or beta: 0.1)")
    return "chosen" in columns


def _deepest(error: BaseException) -> str:
    return first_line(error.__cause__ or error)


def _local(name: str, config: TrainerConfig) -> str:
    """TRL takes a path from the folder in which it is started, which is often the config's."""
    beside = config.path.parent / name
    return str(beside) if not Path(name).exists() and beside.exists() else name


def _rows(config: TrainerConfig, data: Data | None, cache: str) -> Any:
    import datasets

    fields, split = config.fields, config.fields.get("dataset_train_split", "train")
    if data and data.repo:
        return datasets.load_dataset(data.repo, data.config, split=data.split, streaming=True)
    if data:
        suffix = format_suffix(data.files[0])
        more = {"sep": "\t"} if suffix == ".tsv" else {}
        files = list(map(str, data.files))
        return datasets.load_dataset(
            _BUILDERS.get(suffix, "json"), data_files=files, split="train", cache_dir=cache, **more
        )
    mixture = fields.get("datasets") or [
        {"path": fields.get("dataset_name"), "name": fields.get("dataset_config"), "split": split}
    ]
    parts = []
    for entry in mixture:
        if not entry.get("path"):
            raise Skip(f"{config.path.name} has no dataset_name or datasets: pass --tokcheck-data FILE")
        path = _local(entry["path"], config)
        is_local = Path(path).exists() or path in ("json", "text", *_BUILDERS.values())
        given = {key: entry.get(key) for key in ("name", "data_dir", "data_files")}
        if isinstance(given["data_files"], str):
            given["data_files"] = _local(given["data_files"], config)
        # A data set from the Hub is streamed, and not downloaded whole.
        rows = datasets.load_dataset(
            path, split=entry.get("split", "train"), streaming=not is_local, cache_dir=cache, **given
        )
        parts.append(rows.select_columns(entry["columns"]) if entry.get("columns") else rows)
    if len({type(part) for part in parts}) > 1:
        parts = [part.to_iterable_dataset() if isinstance(part, datasets.Dataset) else part for part in parts]
    return datasets.concatenate_datasets(parts) if parts[1:] else parts[0]


def _build(config: TrainerConfig, model: Model, rows: Any, is_preference: bool, scratch: str) -> Any:
    import transformers
    import trl

    tokenizer = deepcopy(model.tokenizer.loaded.tokenizer)
    if model.chat.has_template:
        sources = dict(model.chat.template.sources)
        tokenizer.chat_template = sources if len(sources) > 1 else next(iter(sources.values()))
    config_class, trainer_class = (trl.DPOConfig, trl.DPOTrainer) if is_preference else (trl.SFTConfig, trl.SFTTrainer)
    known = {field.name for field in dataclasses.fields(config_class)}
    given = {key: value for key, value in config.fields.items() if key in _OF_THE_DATA and key in known}
    # TRL's own parser takes a number in quotes too.
    given |= {key: int(value) for key, value in given.items() if isinstance(value, str) and value.isdecimal()}
    if given.get("chat_template_path"):
        given["chat_template_path"] = _local(given["chat_template_path"], config)
    settings = config_class(scratch, use_cpu=True, bf16=False, report_to="none", max_steps=1, **given)
    shape = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    weights = transformers.LlamaForCausalLM(shape)
    more = {"ref_model": deepcopy(weights)} if is_preference else {}
    return trainer_class(weights, args=settings, train_dataset=rows, processing_class=tokenizer, **more)
