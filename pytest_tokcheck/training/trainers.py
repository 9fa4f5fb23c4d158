"""The rows that a real trainer feeds its model: its prepared data set, through its collator."""

import copy
import re
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any

from pytest_tokcheck.backends.private import collator_of
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.training.columns import KNOWN_COLUMNS, MASKS, SAMPLED
from pytest_tokcheck.training.forms import IGNORED, Trouble
from pytest_tokcheck.training.row import Row

CUT_INTO_MEDIA = "max_length cuts into the tokens of an image or a sound, and the collator raises"
_FED = ("input_ids", "labels", "attention_mask", "position_ids")
_MEDIA = re.compile("pixel|image|audio|features")
_REPLACED = frozenset(
    ("KL_completion_ids", *_FED, *MASKS, "seq_lengths", "prompt_ids", "chosen_ids", "rejected_ids")
) - set(SAMPLED)


@dataclass(frozen=True)
class Sampler:
    """Stands in for a trainer that samples its replies. It has no batches before it runs."""

    train_dataset: Any
    args: Any
    processing_class: Any
    model: Any = None


class TrainerRows:
    def __init__(self, trainer: Any, name: str, given: int | None = None) -> None:
        """`given` is the number of rows before preparation, where that is known."""
        self.name, self.fraction = name, 0.0
        self._trainer, self._rows, settings = trainer, trainer.train_dataset, trainer.args
        self.samples = isinstance(trainer, Sampler) or hasattr(trainer, "reward_funcs")
        self.limit: int | None = getattr(settings, "max_length", None)
        packs = getattr(settings, "packing", False)
        self.are_whole = not packs or getattr(settings, "packing_strategy", "bfd") in ("bfd", "ffd")
        self.keeps_start = getattr(settings, "truncation_mode", "keep_start") == "keep_start"
        self.total = len(self._rows) if isinstance(self._rows, Sized) else None
        self.given = None if packs else given or _before_filtering(trainer)
        self.embedding_rows = _embedding_rows(trainer.model)

    def __iter__(self) -> Iterator[Row]:
        if self.samples:
            yield from (Row(None, value) for value in copy.copy(self._rows))
            return
        collate, size = collator_of(self._trainer), self._trainer.args.per_device_train_batch_size
        rows = self._rows
        examples = (
            map(rows.__getitem__, range(self.total))
            if self.total is not None and hasattr(rows, "__getitem__")
            else iter(copy.copy(rows))
        )
        done = 0
        while batch := list(islice(examples, size)):
            done += len(batch)
            self.fraction = done / self.total if self.total else 0
            try:
                fed = collate(copy.deepcopy(batch) if not hasattr(rows, "features") else [dict(each) for each in batch])
            except Exception as error:
                reason = CUT_INTO_MEDIA if self._takes_uncut(batch) else "the collator raises on its batch"
                yield from (Row(None, None, f"{reason} ({first_line(error)})") for _ in batch)
            else:
                values = _rows_of(fed, batch)
                # A model replaces the placeholders of images and sound before it looks ids up.
                table = None if any(_MEDIA.search(key) for key in fed) else self.embedding_rows
                for value, given in zip(values, batch if len(values) == len(batch) else repeat(None), strict=False):
                    yield Row(None, value, troubles=(*_of_table(value, table), *self._of_lost_mask(given, value)))

    @cached_property
    def _uncut_collator(self) -> Any:
        return collator_of(self._trainer, max_length=None)

    def _takes_uncut(self, batch: list[Any]) -> bool:
        """Whether the collator raised only because max_length cut into an image or a sound."""
        with suppress(Exception):
            return bool(self.limit) and any(map(_MEDIA.search, self._uncut_collator(copy.deepcopy(batch))))
        return False

    def _of_lost_mask(self, given: Any, fed: dict[str, Any]) -> Iterator[Trouble]:
        if not isinstance(given, Mapping) or "labels" not in fed or "input_ids" not in given:
            return
        length = len(given["input_ids"])
        real = sum(map(bool, _plain(given["attention_mask"]))) if "attention_mask" in given else length
        seen = fed.get("attention_mask") or repeat(1)
        trained = sum(label != IGNORED and bool(bit) for label, bit in zip(fed["labels"], seen, strict=False))
        wants_prompts = getattr(self._trainer.args, "completion_only_loss", None) is False
        for key in ("labels", *MASKS):
            cells = _plain(given.get(key))
            if isinstance(cells, list) and len(cells) == length and not (wants_prompts and key == "completion_mask"):
                meant = length - cells.count(IGNORED if key == "labels" else 0)
                # A collator may add a label or two, as for an EOS that it appends.
                if trained - meant > max(2, (real - meant) / 2):
                    yield "mask-lost", f"{key} has a loss on {meant} of {real} tokens, and the batch on {trained}"


def _embedding_rows(model: Any) -> int | None:
    with suppress(AttributeError, NotImplementedError):
        return int(model.get_input_embeddings().num_embeddings)
    return None


def _of_table(fed: dict[str, Any], rows: int | None) -> Iterator[Trouble]:
    ids = (fed.get(key, ()) for key in ("input_ids", "prompt_ids", "chosen_ids", "rejected_ids"))
    if rows and (highest := max(chain(*ids), default=0)) >= rows:
        yield "no-embedding", f"the id {highest}"


def _before_filtering(trainer: Any) -> int | None:
    """TRL drops rows by a filter, which keeps them in the table. The user's own selection ends at TRL's first map."""
    table = getattr(trainer.train_dataset, "data", None)
    is_prepared = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    skips = (getattr(trainer.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    return (
        getattr(table, "num_rows", None)
        if is_prepared and not skips and getattr(trainer.args, "max_length", None)
        else None
    )


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _rows_of(fed: Any, batch: list[Any]) -> list[dict[str, Any]]:
    if not isinstance(fed, Mapping) or "input_ids" not in fed:
        raise Skip("the collator's batches have no input_ids")
    columns = {key: _plain(fed[key]) for key in (*_FED, "completion_mask") if fed.get(key) is not None}
    if getattr(fed.get("attention_mask"), "ndim", 2) != 2:
        del columns["attention_mask"]
    rows = [dict(zip(columns, cells, strict=False)) for cells in zip(*columns.values(), strict=False)]
    sources = [
        {key: _plain(cell) if key in KNOWN_COLUMNS else cell for key, cell in each.items() if key not in _REPLACED}
        if isinstance(each, Mapping)
        else {}
        for each in batch
    ]
    if len(rows) == 2 * len(batch) and "completion_mask" in columns:  # all chosen ones, then all rejected ones
        return [source | _pair(rows[n], rows[len(batch) + n]) for n, source in enumerate(sources)]
    if len(rows) == 1 < len(batch):
        rows = _unflattened(rows[0], batch)
    return [source | row for source, row in zip(sources, rows, strict=True)] if len(rows) == len(batch) else rows


def _pair(chosen: dict[str, Any], rejected: dict[str, Any]) -> dict[str, Any]:
    def part(row: dict[str, Any], in_completion: int) -> list[int]:
        cells = zip(row["input_ids"], row["attention_mask"], row["completion_mask"], strict=True)
        return [n for n, seen, bit in cells if seen and bit == in_completion]

    return {"prompt_ids": part(chosen, 0), "chosen_ids": part(chosen, 1), "rejected_ids": part(rejected, 1)}


def _unflattened(row: dict[str, Any], batch: list[Any]) -> list[dict[str, Any]]:
    """A collator without padding joins its batch into one row."""
    rows, start = [], 0
    for each in batch:
        stop = start + len(each.get("input_ids", ()))
        rows.append({key: cells[start:stop] for key, cells in row.items()})
        start = stop
    padding = row["input_ids"][start:]
    return rows if len(set(padding)) < 2 and all(each["input_ids"] for each in rows) else [row]
