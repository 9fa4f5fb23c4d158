"""What a check finds, and how it ends."""

import json
from collections.abc import Iterable
from dataclasses import KW_ONLY, asdict, dataclass, fields
from typing import Any, Literal

Level = Literal["fail", "warn", "note"]
Outcome = Literal["pass", "warn", "fail", "skip", "accepted", "error"]
OUTCOMES: tuple[Outcome, ...] = ("error", "fail", "warn", "accepted", "pass", "skip")  # the worst first


@dataclass(frozen=True)
class Edit:
    """Set one value in a JSON file of the model."""

    file: str
    path: tuple[str | int, ...]
    value: Any

    def __str__(self) -> str:
        *parents, key = self.path
        where = f" under {'.'.join(map(str, parents))}" if parents else ""
        return f'in {self.file}{where}, set "{key}": {json.dumps(self.value, ensure_ascii=False)}'


@dataclass(frozen=True)
class Finding:
    level: Level
    summary: str
    _: KW_ONLY
    cause: str
    fix: str
    input: str = ""
    expected: str = ""
    actual: str = ""
    file: str = ""
    # What to call input, expected and actual when printed. An empty label hides its row.
    labels: tuple[str, str, str] = ("input", "expected", "actual")
    # The fix as data, where there is one safe way to make it.
    edits: tuple[Edit, ...] = ()
    inherited: bool = False

    def evidence(self) -> list[tuple[str, str]]:
        rows = zip(self.labels, (self.input, self.expected, self.actual), strict=True)
        return [(label, text) for label, text in rows if label and text]


@dataclass(frozen=True)
class Result:
    id: str
    outcome: Outcome
    reason: str | None = None
    cases: int = 0
    seconds: float = 0.0
    findings: tuple[Finding, ...] = ()

    @property
    def failed(self) -> bool:
        return self.outcome in ("fail", "error")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Result":
        findings = tuple(_finding(item) for item in data.get("findings", ()))
        if (
            data["outcome"] not in OUTCOMES
            or not isinstance(data["id"], str)
            or not isinstance(data.get("reason") or "", str)
        ):
            raise ValueError(f"the check {data['id']!r} has no known outcome")
        return cls(**{**_known(cls, data), "findings": findings})


def worst(findings: Iterable[Finding]) -> Outcome:
    levels = {finding.level for finding in findings}
    return "fail" if "fail" in levels else "warn" if "warn" in levels else "pass"


def _finding(data: dict[str, Any]) -> Finding:
    values = _known(Finding, data)
    values |= {
        key: str(data.get(key) or "") for key in ("summary", "cause", "fix", "input", "expected", "actual", "file")
    }
    if "labels" in values:
        first, second, third = map(str, values["labels"])
        values["labels"] = (first, second, third)
    values["edits"] = tuple(Edit(e["file"], tuple(e["path"]), e["value"]) for e in data.get("edits", ()))
    return Finding(**values)


def _known(kind: type[Finding] | type[Result], data: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add fields."""
    return {field.name: data[field.name] for field in fields(kind) if field.name in data}
