"""Whether a trainer's model can learn the special tokens that its rows teach."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.observing.embedding_rows import UntrainedRow, untrained_rows


def frozen_untrained_rows(model: Model) -> Iterator[UntrainedRow]:
    """Of the template's tokens, for a trainer in memory."""
    weights = model.source.objects.weights if model.source.objects else None
    if weights is None or not model.chat.exists:
        return
    ids = list(dict.fromkeys((*model.stops.end_of_turn_ids, *model.chat.control_ids)))
    with suppress(Skip):
        for row in untrained_rows(model, ids, near_mean=True):
            is_head = row.table.name.startswith("lm_head")
            table = weights.get_output_embeddings() if is_head else weights.get_input_embeddings()
            if not _is_trained(table) and _is_new(model, row):
                yield row


def _is_trained(table: Any) -> bool:
    return any(parameter.requires_grad for parameter in table.parameters())


def _is_new(model: Model, row: UntrainedRow) -> bool:
    """A trained row can lie near the mean too. One that resizing made stands behind all ordinary tokens."""
    added = model.tokenizer.view.added
    return "average" not in row.problem or all(n in added for n in range(row.token_id, model.tokenizer.view.size))
