"""Whether the rows of some tokens, in the embeddings and the head, were ever trained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.files.adapter import saved_rows
from pytest_tokcheck.files.tensors import Tensor
from pytest_tokcheck.model.model import Model

# As shares of an ordinary row's length. Rounding to 16 bits moves a row by less than _SAME.
_ZERO, _SAME, _NEAR_MEAN = 1e-3, 5e-3, 0.25


@dataclass(frozen=True)
class UntrainedRow:
    token_id: int
    table: Tensor
    problem: str  # for a sentence: "it <problem>"


def sample_ids(rows: int) -> list[int]:
    """A few blocks across a table, since each block costs one request for a Hub model."""
    return sorted({n for part in (1, 3, 5, 7) for n in range(rows * part // 8, min(rows, rows * part // 8 + 32))})


def untrained_rows(model: Model, ids: Sequence[int], *, near_mean: bool = False) -> Iterator[UntrainedRow]:
    """The head counts only for an end-of-turn token: the model need not write the other special tokens.

    A trained row can lie near the mean too, so that sign serves only to explain a fault that was seen otherwise.
    """
    tensors = model.weights.tensors
    tables = [(tensors.embeddings, ids), (tensors.head, [n for n in ids if n in model.stops.end_of_turn_ids])]
    if model.files.is_adapter:
        saved = saved_rows(model.files.folder)
        if not tensors.head and saved[0].trainable:  # PEFT shares trainable rows with a tied head
            tables.pop()
        tables = [
            (own.table or table, [n for n in wanted if not own.changes(n)])
            for (table, wanted), own in zip(tables, saved, strict=False)
        ]
    if tables[0][0] is None:
        raise Skip("the embedding table has a name that is not known")
    for table, wanted in tables:
        if table and (wanted := [n for n in wanted if n < table.shape[0]]):
            yield from _judge(model, table, wanted, near_mean)


def _judge(model: Model, table: Tensor, ids: list[int], near_mean: bool) -> Iterator[UntrainedRow]:
    import numpy
    from numpy.linalg import norm

    view, size = model.tokenizer.view, table.shape[0]
    unused = [n for n in view.added if n < size and n not in (*model.chat.control_ids, *model.stops.ids, *ids)]
    spare = list(dict.fromkeys([*unused[:8], *unused[-8:], *range(max(view.size, size - 2), size), *ids]))
    ordinary, others = table.rows(sample_ids(min(size, view.size))), table.rows(spare)
    length, mean = numpy.median(norm(ordinary, axis=1)), ordinary.mean(axis=0)
    spread = numpy.median(norm(ordinary - mean, axis=1))
    for token_id in ids if spread > 0 else ():
        row = others[spare.index(token_id)]
        twins = [
            n
            for n, other in zip(spare, others, strict=True)
            if n != token_id and norm(row - other) <= _SAME * norm(row)
        ]
        if not numpy.isfinite(row).all():
            yield UntrainedRow(token_id, table, "holds NaN or infinity")
        elif norm(row) < _ZERO * length:
            yield UntrainedRow(token_id, table, "is zero")
        elif twins:
            yield UntrainedRow(token_id, table, f"is a copy of that of {view.name_of(twins[0])}")
        elif near_mean and norm(row - mean) < _NEAR_MEAN * spread:
            yield UntrainedRow(token_id, table, "is the average of the others")
