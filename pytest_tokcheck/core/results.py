"""What a check finds, and how it ends."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass
from hashlib import sha256
from typing import Any, Literal

import msgspec

Level = Literal["fail", "warn", "note"]
Outcome = Literal["pass", "warn", "fail", "skip", "accepted", "error"]
LEVELS: tuple[Level, ...] = ("fail", "warn", "note")  # the worst first
OUTCOMES: tuple[Outcome, ...] = ("error", "fail", "warn", "accepted", "pass", "skip")  # the worst first

RECORDED_AND_NOW = ("section", "recorded", "now")  # the labels of a changed snapshot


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
    key: str  # by which users accept it
    kind: str = ""  # the declared key, before its fields were filled in
    cause: str
    fix: str
    input: str = ""
    expected: str = ""
    actual: str = ""
    file: str = ""
    line: int | None = None
    source: str = ""  # the line at fault, behind its place
    request: Mapping[str, Any] | None = None  # an OpenAI request body that shows the fault
    # What to call input, expected and actual when printed. An empty label hides its row.
    labels: tuple[str, str, str] = ("input", "expected", "actual")
    # The fix as data, where there is one safe way to make it.
    edits: tuple[Edit, ...] = ()
    # For the table of what a template does with each shape of request.
    shape: str | None = None
    effect: str | None = None  # refuses, drops, garbles or crashes
    urgent: bool = False  # for a note: it is printed even without -v
    inherited: bool = False
    accepted: str | None = None  # the reason that the settings give
    same_as: tuple[str, ...] = ()  # the kinds or keys under which its cause may have been reported already
    accepted_as: tuple[str, ...] = ()  # Stored settings accept it by any of these keys too,
    covers: tuple[str, ...] = ()  # and by all of these together.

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
    applies: bool = True  # False for a skip where the model has nothing for the check to judge
    option: str | None = None  # for a skip: the one that would give the check its input

    @property
    def failed(self) -> bool:
        return self.outcome in ("fail", "error")

    @property
    def ran(self) -> bool:
        """A check also skips when an earlier one has reported its cause."""
        return self.outcome != "skip" or self.cases > 0

    @property
    def open_findings(self) -> list[Finding]:
        """Those that the settings do not accept. A stored report may mark only the check as accepted."""
        hidden = ("fail", "warn") if self.outcome == "accepted" else ()
        return [finding for finding in self.findings if not finding.accepted and finding.level not in hidden]

    @property
    def accepted_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding not in self.open_findings]

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        for finding in data["findings"]:
            del finding["same_as"]
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Result":
        """Raises ValueError. Later releases may add fields, and earlier ones wrote no key."""
        texts = ("key", "summary", "cause", "fix", "input", "expected", "actual", "file")
        findings = [{**each, **{name: each.get(name) or "" for name in texts}} for each in data.get("findings", ())]
        return msgspec.convert({**data, "findings": findings}, cls)


def worst(findings: Iterable[Finding]) -> Outcome:
    levels = {finding.level for finding in findings}
    return "fail" if "fail" in levels else "warn" if "warn" in levels else "pass"


def slug(words: str) -> str:
    return re.sub("[^a-z0-9]+", "-", words.lower()).strip("-")


def short_digest(text: str) -> str:
    """Stands in a key for a text that has no words."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:6]
