"""From the audit's counts to faults."""

from collections.abc import Iterator, Mapping
from typing import Any

from pytest_tokcheck.core.display import count
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Run
from pytest_tokcheck.training.audit import Audit, audit_of
from pytest_tokcheck.training.counts import Tally


class RowKinds(Kinds):
    """Each key is also the audit's name for the trouble, and each summary says what the rows do."""

    def __init__(self, check_id: str) -> None:
        super().__init__(check_id)
        self._kinds: list[Kind] = []

    def declare(self, level: Level, key: str, summary: str, cause: str = "", fix: str = "", **more: Any) -> Kind:
        self._kinds.append(super().declare(level, key, f"{{some}} of {{rows}} {summary}.", cause, fix, **more))
        return self._kinds[-1]

    def found_in(self, audit: Audit, levels: Mapping[str, Level] = {}, **fields: Any) -> Iterator[Fault]:
        for kind in self._kinds:
            if tally := audit.troubles.get(kind.key):
                yield in_rows(kind, audit, tally, level=levels.get(kind.key, "fail"), **fields)


def usable(model: Model, run: Run) -> Audit:
    audit = audit_of(model, run.front)
    if not audit.usable:
        raise Skip("no row can be used: see data.rows")
    run.batch(range(audit.usable))
    return audit


def in_rows(kind: Kind, audit: Audit, tally: Tally, **fields: Any) -> Fault:
    more = f" and {tally.count - len(tally.places):,} more" if tally.count > len(tally.places) else ""
    first = tally.places[0]
    return kind(
        some=f"{tally.count:,}",
        rows=count(audit.rows, "row"),
        input=", ".join(map(str, tally.places)) + more,
        actual=tally.example,
        labels=("rows", "", f"row {first.row}"),
        file=first.file or audit.name,
        line=first.line,
        **fields,
    )
