"""Gathers the results of a run as they come, and makes its report at any time."""

from collections.abc import Collection, Mapping, Sequence

from pytest_tokcheck.backends.hub import HubRepo
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.display import count
from pytest_tokcheck.core.results import Result
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import all_checks
from pytest_tokcheck.engine.requests import unmet_requests
from pytest_tokcheck.reports.report import Report
from pytest_tokcheck.reports.results import Origin


def origin_of(repo: HubRepo | None) -> Origin | None:
    return Origin(repo.commit, repo.fallback) if repo else None


class Tally:
    def __init__(self, options: Options, named: Collection[str] = ()) -> None:
        """`named` are the checks that the user has asked for by their ids."""
        self._named = named
        self._options = options
        self._results: dict[Source, dict[str, Result]] = {source: {} for source in options.model}
        self._origins: dict[str, Origin] = {}
        self.planned: Mapping[Source, Sequence[str]] = {}

    def add(self, source: Source, result: Result, origin: Origin | None = None) -> None:
        self._results[source][result.id] = result
        if origin:
            self._origins[source.label] = origin

    def has(self, source: Source, check_id: str) -> bool:
        return check_id in self._results[source]

    def unmet_requests(self, *, others_ran: bool = False) -> list[tuple[Source, Result]]:
        """Of a run that has ended, and would be green."""
        results = [result for each in self._results.values() for result in each.values()]
        if any(result.failed for result in results):
            return []
        first = next((source for source, each in self._results.items() if each), self._options.model[0])
        return [(first, each) for each in unmet_requests(self._options, results, self._named, others_ran=others_ran)]

    def report(self, stopped: str | None = None) -> Report:
        """`stopped` says why the run ended early, where that is known."""
        options, order = self._options, {check_id: n for n, check_id in enumerate(all_checks())}
        models = {
            source.label: sorted(results.values(), key=lambda result: (order.get(result.id, len(order)), result.id))
            for source, results in self._results.items()
        }
        done = [self.has(source, check_id) for source, ids in self.planned.items() for check_id in ids]
        if not all(done):
            stopped = f"{stopped or 'the run stopped'} after {sum(done)} of {count(len(done), 'check')}"
        results = [result for each in models.values() for result in each]
        return Report(
            models,
            options.profile,
            options.seed,
            stale_acceptances=[] if stopped else [key for key in options.accept if _is_stale(key, results)],
            whole_acceptances=[key for key in options.accept if "/" not in key],
            unused_baselines=self._unused_baselines(results),
            origins=self._origins,
            incomplete=stopped and f"{stopped}.",
        )

    def _unused_baselines(self, results: list[Result]) -> list[str]:
        checks = all_checks()
        compared = any(Need.SNAPSHOTS in checks[result.id].needs for result in results if result.id in checks)
        return self._options.unused_baselines() if compared and not self._options.model[0].objects else []


def _is_stale(key: str, results: list[Result]) -> bool:
    """Its check ran, and had nothing for it to accept on any model."""
    own = [result for result in results if result.id == key.partition("/")[0]]
    findings = [finding for result in own for finding in result.findings]
    # A note counts, since it may be a warning under another runtime.
    found = {name for finding in findings for name in (finding.key, *finding.accepted_as, *finding.covers)}
    found |= {key.partition("/")[0] for finding in findings if finding.level != "note"}
    return key not in found and any(result.outcome not in ("skip", "error") for result in own)
