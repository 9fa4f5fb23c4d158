"""Results in, text out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version

from pytest_tokcheck.options import Options
from pytest_tokcheck.results import Finding, Level, Result

_LIBRARIES = ("pytest-tokcheck", "transformers", "tokenizers", "jinja2", "torch")


def installed_versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return versions


@dataclass
class Report:
    models: dict[str, list[Result]]  # by the model as it was typed, in the order given
    profile: str = "standard"
    seed: int = 0
    versions: dict[str, str] = field(default_factory=installed_versions)
    stale_acceptances: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(result.failed for results in self.models.values() for result in results)

    @classmethod
    def of_run(cls, models: dict[str, list[Result]], options: Options) -> "Report":
        """An acceptance is stale when its check ran, and had nothing to accept on any model."""
        report = cls(models, options.profile, options.seed)
        for check_id in options.accept:
            outcomes = {r.outcome for results in models.values() for r in results if r.id == check_id}
            if "pass" in outcomes and "accepted" not in outcomes:
                report.stale_acceptances.append(check_id)
        return report

    def findings(self, *levels: Level) -> Iterator[tuple[str, Result, Finding]]:
        """The findings of these levels that were not accepted, with their model and result."""
        for model, results in self.models.items():
            for result in results:
                if result.outcome != "accepted":
                    yield from ((model, result, finding) for finding in result.findings if finding.level in levels)
