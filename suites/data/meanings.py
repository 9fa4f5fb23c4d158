"""From the audit's counts to findings."""

from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.display import count
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.training.audit import Audit, Tally, audit_of

# For each kind of trouble: its level, what the rows do, the cause, and the fix.
Meanings = dict[str, tuple[Level, str, str, str]]


def usable(model: Model, run: Run) -> Audit:
    audit = audit_of(model, run.front)
    if not audit.usable:
        raise Skip("no row can be used: see data.rows")
    run.batch(range(audit.usable))
    return audit


def findings(audit: Audit, meanings: Meanings) -> Iterator[Finding]:
    return (finding(audit, audit.troubles[kind], kind, *meanings[kind]) for kind in meanings if kind in audit.troubles)


def finding(audit: Audit, tally: Tally, key: str, level: Level, what: str, cause: str, fix: str) -> Finding:
    more = f" and {tally.count - len(tally.places):,} more" if tally.count > len(tally.places) else ""
    first = tally.places[0]
    return Finding(
        level,
        f"{tally.count:,} of {count(audit.rows, 'row')} {what}.",
        key=key,
        input=", ".join(map(str, tally.places)) + more,
        actual=tally.example,
        labels=("rows", "", f"row {first.row}"),
        cause=cause,
        fix=fix,
        file=first.file or audit.name,
        line=first.line,
    )
