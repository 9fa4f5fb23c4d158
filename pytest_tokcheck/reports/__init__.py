"""Results in, text out."""

import json
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pytest_tokcheck.errors import UsageError
from pytest_tokcheck.results import Result
from pytest_tokcheck.storage import write_atomically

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

    def note_stale(self, accepted: list[str]) -> None:
        """An acceptance is stale when its check ran, and had nothing to accept on any model."""
        for check_id in accepted:
            outcomes = {r.outcome for results in self.models.values() for r in results if r.id == check_id}
            if "pass" in outcomes and "accepted" not in outcomes:
                self.stale_acceptances.append(check_id)

    def to_json(self) -> str:
        models = [{"model": m, "checks": [r.to_dict() for r in results]} for m, results in self.models.items()]
        document = {"format": FORMAT, "versions": self.versions, "profile": self.profile, "seed": self.seed}
        return json.dumps({**document, "stale_acceptances": self.stale_acceptances, "models": models}, indent=1) + "\n"


def write_report(report: Report, path: Path) -> None:
    try:
        write_atomically(path, report.to_json())
    except OSError as error:
        raise UsageError(f"the report {path} cannot be written: {error.strerror}") from None
