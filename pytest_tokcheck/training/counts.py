"""What an audit has counted, in a form that adds up over files and travels between machines."""

import json
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, cast

from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.training.forms import Trouble
from pytest_tokcheck.training.row import Row

_MOST_PLACES = 5
_MOST_BROKEN_KINDS = 8
_OTHER_FAULTS = "of other faults"


class Place(NamedTuple):
    row: int
    line: int | None
    file: str

    def __str__(self) -> str:
        within = ", ".join(filter(None, (self.file, f"line {self.line}" if self.line else "")))
        return f"row {self.row}" + (f" ({within})" if within else "")


@dataclass
class Tally:
    example: str  # from the first row
    count: int = 0
    last: int = 0
    places: list[Place] = field(default_factory=list)


@dataclass(kw_only=True)
class Counts:
    """Of some rows. Those of several files add up."""

    rows: int = 0
    usable: int = 0
    with_labels: int = 0
    pairs: int = 0
    tokens: Counter[str] = field(default_factory=Counter)  # by where they go
    troubles: dict[str, Tally] = field(default_factory=dict)
    broken: dict[str, Tally] = field(default_factory=dict)  # by the reason

    def note(self, table: dict[str, Tally], trouble: Trouble, number: int, row: Row) -> None:
        tally = table.setdefault(trouble[0], Tally(trouble[1]))
        if tally.last != number:
            tally.count, tally.last = tally.count + 1, number
            if len(tally.places) < _MOST_PLACES:
                tally.places.append(Place(number, row.line, row.file))

    def note_broken(self, reason: str, number: int, row: Row) -> None:
        kind, _, detail = reason.partition(" (")
        if kind not in self.broken and len(self.broken) >= _MOST_BROKEN_KINDS:
            kind, detail = _OTHER_FAULTS, reason + ")"
        shown = "" if row.value is None else excerpt(row.value) if isinstance(row.value, str) else repr(row.value)[:120]
        self.note(self.broken, (kind, f"{shown} ({detail}" if detail else shown), number, row)

    def add(self, later: "Counts") -> None:
        for ours, theirs in ((self.troubles, later.troubles), (self.broken, later.broken)):
            for kind, tally in theirs.items():
                is_full = ours is self.broken and kind not in ours and len(ours) >= _MOST_BROKEN_KINDS
                total = ours.setdefault(_OTHER_FAULTS if is_full else kind, Tally(tally.example))
                places = [place._replace(row=place.row + self.rows) for place in tally.places]
                total.count, total.places = total.count + tally.count, sorted([*total.places, *places])[:_MOST_PLACES]
        self.rows, self.usable = self.rows + later.rows, self.usable + later.usable
        self.with_labels, self.pairs = self.with_labels + later.with_labels, self.pairs + later.pairs
        self.tokens += later.tokens

    def to_json(self) -> str:
        """Without the fields of a subclass."""
        return json.dumps({each.name: getattr(self, each.name) for each in fields(Counts)}, default=vars)

    @staticmethod
    def from_json(text: str) -> "Counts":
        counts = Counts(**json.loads(text))
        counts.tokens = Counter(counts.tokens)
        for table in (counts.troubles, counts.broken):
            for kind, tally in cast(dict[str, Any], table).items():
                table[kind] = Tally(**tally | {"places": [Place(*place) for place in tally["places"]]})
        return counts
