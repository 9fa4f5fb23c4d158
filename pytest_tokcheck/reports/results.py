"""The results of one run."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pytest_tokcheck.core.results import Finding, Level, Result

FORMAT = 1
_LIBRARIES = ("pytest-tokcheck", "transformers", "tokenizers", "jinja2", "torch")


def installed_versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return versions


@dataclass(frozen=True)
class Origin:
    """Which files of a Hub model were checked."""

    commit: str | None = None
    fallback: str | None = None  # why they are the cache's, and may be old

    def __str__(self) -> str:
        return f"commit {self.commit}" + (f", from the cache because {self.fallback}" if self.fallback else "")


@dataclass(repr=False)
class RunResults:
    models: dict[str, list[Result]]  # by the model as it was typed, in the order given
    profile: str = "standard"
    seed: int = 0
    versions: dict[str, str] = field(default_factory=installed_versions)
    stale_acceptances: list[str] = field(default_factory=list)
    whole_acceptances: list[str] = field(default_factory=list)  # the checks that the settings accept as a whole
    unused_baselines: list[str] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict)
    incomplete: str | None = None  # why the run did not end as planned

    @property
    def failed(self) -> bool:
        """Whether a check failed or broke."""
        return any(result.failed for _, result in self.results())

    @property
    def findings(self) -> list[Finding]:
        """All failures, warnings and notes, in the order of the checks."""
        return [finding for _, result in self.results() for finding in result.findings]

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        models = [
            {"model": model, **asdict(self.origins.get(model, Origin())), "checks": [r.to_dict() for r in results]}
            for model, results in self.models.items()
        ]
        names = ("versions", "profile", "seed", "stale_acceptances", "whole_acceptances", "unused_baselines")
        head = {"format": FORMAT, **({"incomplete": self.incomplete} if self.incomplete else {})}
        plain: dict[str, Any] = as_lists({**head, **{name: getattr(self, name) for name in names}, "models": models})
        return plain

    @property
    def verdict(self) -> str:
        if self.failed or self.incomplete:
            return " and ".join(["failed"] * self.failed + ["incomplete"] * bool(self.incomplete))
        return "nothing failed" if any(r.outcome != "skip" for _, r in self.results()) else "nothing was checked"

    def results(self) -> Iterator[tuple[str, Result]]:
        return ((model, result) for model, results in self.models.items() for result in results)

    def open_findings(self, level: Level) -> Iterator[tuple[str, Result, Finding]]:
        return ((m, r, finding) for m, r in self.results() for finding in r.open_findings if finding.level == level)

    def remarks(self) -> Iterator[str]:
        """What every format says about the run as a whole."""
        if self.incomplete:
            yield f"This report is incomplete: {self.incomplete}"
        yield from (f"{model} was checked at {origin}." for model, origin in self.origins.items())
        for name in self.unused_baselines:
            yield (
                f"No model of this run or of the settings uses the baseline snapshots/{name}. "
                f'If its model was renamed, set names = {{ "NEW" = "{name}" }}.'
            )
        for key in self.stale_acceptances:
            gone = "no longer occurs" if "/" in key else "passes"
            yield f'{key} {gone}, so its acceptance no longer applies: remove it from "accept" in the settings.'


def as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return list(map(as_lists, value)) if isinstance(value, list | tuple) else value
