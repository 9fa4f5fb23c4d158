"""What `tokcheck diff` found, and whether the change is safe to merge."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from pytest_tokcheck.core.display import count
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.reports.results import FORMAT, as_lists, installed_versions

Verdict = Literal["unsafe", "changed", "safe"]
VERDICTS: dict[Verdict, str] = {  # the worst first
    "unsafe": "not safe to merge",
    "changed": "safe only if these changes are meant",
    "safe": "safe to merge",
}


@dataclass(frozen=True)
class Example:
    input: str
    old: str
    new: str


@dataclass(frozen=True)
class Change:
    title: str
    examples: list[Example] = field(default_factory=list)
    breaks: bool = False  # the model, with any weights that were trained before it
    lines: list[Example] = field(default_factory=list)  # the edits of a template or of code
    explains: tuple[str, ...] = ()  # the keys and files whose change it describes


@dataclass
class ModelComparison:
    old: str  # empty for a new model
    new: str  # empty for one that has left the settings
    changes: list[Change] = field(default_factory=list)
    new_findings: list[Finding] = field(default_factory=list)  # failures first
    fixed_findings: list[Finding] = field(default_factory=list)
    old_failures: int = 0
    old_warnings: int = 0
    remarks: list[str] = field(default_factory=list)
    problem: str | None = None  # why one side cannot be read

    @property
    def new_failures(self) -> list[Finding]:
        return [finding for finding in self.new_findings if finding.level == "fail"]

    @property
    def verdict(self) -> Verdict:
        if self.new_failures or any(change.breaks for change in self.changes):
            return "unsafe"
        return "changed" if self.changes or self.new_findings or self.problem else "safe"

    def headline(self) -> Iterator[str]:
        """Sentences that give the reason for the verdict."""
        if self.problem:
            yield self.problem
        counted = {
            "change": len(self.changes),
            "new failure": len(self.new_failures),
            "new warning": len(self.new_findings) - len(self.new_failures),
            "fixed finding": len(self.fixed_findings),
        }
        said = ", ".join(count(number, noun) for noun, number in counted.items() if number)
        if not (self.changes or self.problem or self.new_findings or self.fixed_findings):
            yield f"{self.old} and {self.new} behave alike."
        if not (self.old and self.new):
            yield f"{self.old or self.new}: {said}."
        elif said:
            yield f"From {self.old} to {'this folder' if self.new == '.' else self.new}: {said}."
        if self.new_failures:
            yield f"What fails: {self.new_failures[0].summary}"
        elif self.verdict == "unsafe":
            yield "The first change breaks the model."
        elif self.new_findings:
            yield f"The first new warning: {self.new_findings[0].summary}"
        elif self.changes and self.new:
            yield "No check fails because of it."

    def carried_over(self) -> str:
        counted = [count(n, noun) for n, noun in ((self.old_failures, "failure"), (self.old_warnings, "warning")) if n]
        return f"Both sides have {' and '.join(counted)}." if counted else ""


@dataclass
class Comparison:
    models: list[ModelComparison]

    @property
    def verdict(self) -> Verdict:
        return min((model.verdict for model in self.models), key=list(VERDICTS).index)

    @property
    def worst_first(self) -> list[ModelComparison]:
        return sorted(self.models, key=lambda model: list(VERDICTS).index(model.verdict))

    def to_dict(self) -> dict[str, Any]:
        models = [{"verdict": model.verdict, **asdict(model)} for model in self.models]
        for finding in (each for model in models for each in (*model["new_findings"], *model["fixed_findings"])):
            del finding["same_as"]
        for change in (each for model in models for each in model["changes"]):
            del change["explains"]
        head = {"format": FORMAT, "versions": installed_versions(), "verdict": self.verdict}
        return {**head, "comparisons": as_lists(models)}
