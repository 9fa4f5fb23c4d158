"""Build the trainer that a TRL YAML config describes, around a tiny stand-in for the weights."""

import dataclasses
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy
from pathlib import Path
from typing import Any

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.config.data import Data, TrainerConfig
from pytest_tokcheck.consumers.processor import processor_of
from pytest_tokcheck.core.display import listing
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.training.columns import BadRow
from pytest_tokcheck.training.readers import format_suffix
from pytest_tokcheck.training.trainers import Sampler

# Those that decide the batches. The others need a GPU, write files, or reach out.
_OF_THE_DATA = (
    *("max_length", "truncation_mode", "packing", "packing_strategy", "padding_free", "pad_to_multiple_of"),
    *("assistant_only_loss", "completion_only_loss", "dataset_text_field", "dataset_kwargs", "shuffle_dataset"),
    *("eos_token", "pad_token", "chat_template_path", "per_device_train_batch_size", "remove_unused_columns", "seed"),
)
# Each with the columns that it takes.
_KINDS: dict[str, set[str]] = {
    "SFT": {"text", "messages", "conversations", "completion", "input_ids"},
    "DPO": {"chosen"},
    "KTO": {"label"},
    "GRPO": set(),
    "RLOO": set(),
}
_OTHERS = ("RewardConfig", "DistillationConfig")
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
            kind = _kind_of(config, columns)
            try:
                trainer = _build(config, model, rows, kind, columns, str(scratch))
            except BadRow:
                raise
            except Exception as error:
                raise BadRow(f"TRL refuses them with these settings ({_deepest(error)})") from None
        yield trainer, getattr(rows, "num_rows", None)


def _kind_of(config: TrainerConfig, columns: set[str]) -> str:
    """By the settings that only some trainers have, then by the file's name. A config with neither may be any's."""
    import trl

    classes = {
        name.removesuffix("Config"): getattr(trl, name, None) for name in (*map("{}Config".format, _KINDS), *_OTHERS)
    }
    known = {kind: {field.name for field in dataclasses.fields(each)} for kind, each in classes.items() if each}
    telling = sorted(key for key in config.fields if 0 < sum(key in names for names in known.values()) < len(known))
    fitting = [kind for kind, names in known.items() if names.issuperset(telling)]
    if not fitting:
        owners = {key: [kind for kind, names in known.items() if key in names] for key in telling}
        said = (
            f"{key}, which only {listing(owners[key])} takes"
            for key in sorted(telling, key=lambda key: len(owners[key]))[:2]
        )
        raise BadRow(f"it has {', and '.join(said)}")
    if not set(fitting) & set(_KINDS):
        raise BadRow(f"it is a config of TRL's {fitting[0]} trainer, and only {listing(_KINDS)} can be audited")
    fitting = [kind for kind in _KINDS if kind in fitting]
    named = [kind for kind in fitting if kind.lower() in re.split("[^a-z]+", config.path.stem.lower())]
    if len(fitting) == 1 or len(named) == 1:
        return (named or fitting)[0]
    # Each of these trainers raises on the others' columns, so only one can be meant.
    taking = [kind for kind in fitting if columns & _KINDS[kind]]
    if len(taking) > 1:
        raise BadRow(
            f"its rows fit {' and '.join(taking)}, and no setting tells which is meant (add packing: false, or beta: 1)"
        )
    return (taking or fitting)[0]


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
    if any(entry.get("fraction") is not None for entry in mixture):
        parts = _in_their_shares(parts, mixture)
    if len({type(part) for part in parts}) > 1:
        parts = [part.to_iterable_dataset() if isinstance(part, datasets.Dataset) else part for part in parts]
    return datasets.concatenate_datasets(parts) if parts[1:] else parts[0]


def _in_their_shares(parts: list[Any], mixture: list[dict[str, Any]]) -> list[Any]:
    """TRL takes the first rows of each, for the largest mixture in which no row comes twice."""
    if any(entry.get("fraction") is None for entry in mixture):
        raise ValueError("fraction must be set for all of the data sets, or for none")
    sizes = [
        getattr(part, "num_rows", None) or _stated_size(part, entry) for part, entry in zip(parts, mixture, strict=True)
    ]
    shares = [float(entry["fraction"]) for entry in mixture]
    total = min(size / share for size, share in zip(sizes, shares, strict=True) if share > 0)
    return [part.take(round(share * total)) for part, share in zip(parts, shares, strict=True)]


def _stated_size(stream: Any, entry: dict[str, Any]) -> int:
    split = (stream.info.splits or {}).get(entry.get("split", "train"))
    return int(split.num_examples) if split and split.num_examples else sum(1 for _ in stream)


def _processing_class(model: Model, tokenizer: Any, columns: set[str]) -> Any:
    if columns.isdisjoint(("image", "images")) or not model.chat.media:
        return tokenizer  # data.content reports a column that nothing reads.
    try:
        processor = processor_of(model)
        return processor.load(processor.configs)
    except Exception as error:
        raise BadRow(f"they hold images, and the model's processor cannot be loaded ({first_line(error)})") from None


def _build(config: TrainerConfig, model: Model, rows: Any, kind: str, columns: set[str], scratch: str) -> Any:
    import transformers
    import trl

    tokenizer = deepcopy(model.tokenizer.loaded.tokenizer)
    if model.chat.has_template:
        sources = dict(model.chat.template.sources)
        tokenizer.chat_template = sources if len(sources) > 1 else next(iter(sources.values()))
    if kind in ("GRPO", "RLOO"):
        return Sampler(rows, None, tokenizer)
    config_class, trainer_class = getattr(trl, f"{kind}Config"), getattr(trl, f"{kind}Trainer")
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
    more = {"ref_model": deepcopy(weights)} if kind != "SFT" else {}
    processing_class = _processing_class(model, tokenizer, columns)
    return trainer_class(weights, args=settings, train_dataset=rows, processing_class=processing_class, **more)
