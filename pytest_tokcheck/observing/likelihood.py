"""Put a question that the files cannot settle to the weights: which of two ways to write a text do they expect?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.model.model import Model

_CLEAR = 1.0  # nats
_LEAST_TEXTS = 4


@dataclass(frozen=True)
class Preference:
    is_for_first: bool
    wins: int
    texts: int
    margin: float

    def __str__(self) -> str:
        return f"likelier on {self.wins} of {self.texts} texts, by {self.margin:.1f} nats at the median"


def preference(
    model: Model,
    pairs: Sequence[tuple[list[int], list[int]]],
    progress: Callable[[str], None],
    *,
    last: Sequence[int] = (),
) -> Preference | None:
    """None without weights, or without a clear answer. `last`: for each pair, how many ids at its end are scored."""
    if len(pairs) < _LEAST_TEXTS or model.kind != "causal":
        return None
    try:
        scored = model.weights.load(progress).score([ids for pair in pairs for ids in pair])
    except Skip:
        return None
    totals = [sum(each.logs[-last[n // 2] if last else 0 :]) for n, each in enumerate(scored)]
    gains = [first - second for first, second in zip(totals[::2], totals[1::2], strict=True)]
    is_for_first = median(gains) > 0
    wins = sum((gain > 0) == is_for_first for gain in gains)
    is_clear = abs(median(gains)) >= _CLEAR and wins * 8 >= len(gains) * 7
    return Preference(is_for_first, wins, len(gains), abs(median(gains))) if is_clear else None
