"""Read JSON reports, and merge them."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pytest_tokcheck.core.errors import Unusable, UsageError, first_line
from pytest_tokcheck.core.results import OUTCOMES, Result
from pytest_tokcheck.core.storage import read_user_file
from pytest_tokcheck.reports.report import Report
from pytest_tokcheck.reports.results import FORMAT, Origin

_LISTS = ("stale_acceptances", "whole_acceptances", "unused_baselines")


def read_report(path: Path) -> Report:
    text = read_user_file(path)
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise Unusable(str(path), f"has format {data['format']}, and this release reads {FORMAT}", "upgrade it")
        models = {str(each["model"]): list(map(Result.from_dict, each["checks"])) for each in data["models"]}
        origins = {str(each["model"]): msgspec.convert(each, Origin) for each in data["models"] if each.get("commit")}
        extras = {key: data[key] for key in ("profile", "seed", "incomplete") if key in data}
        extras |= {key: list(map(str, data.get(key) or ())) for key in _LISTS}
        return Report(models, versions=dict(data["versions"]), origins=origins, **extras)
    except Unusable as error:
        raise error.as_usage_error() from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is not a JSON report of pytest-tokcheck ({first_line(error)}).") from None


def merge(reports: Sequence[Report]) -> Report:
    """Where two runs have the same check of the same model, the worse outcome stands, and a skip gives way."""
    models: dict[str, dict[str, Result]] = {}
    for report in reports:
        for model, own in report.models.items():
            kept = models.setdefault(model, {})
            for result in own:
                kept[result.id] = min(kept.get(result.id, result), result, key=lambda r: OUTCOMES.index(r.outcome))

    def joined(values: list[object]) -> str:
        return ", ".join(dict.fromkeys(map(str, values)))

    names = dict.fromkeys(name for report in reports for name in report.versions)
    results = [result for kept in models.values() for result in kept.values()]
    accepted = {name for result in results for f in result.accepted_findings for name in (result.id, f.key)}
    stale, whole, unused = ([set(getattr(report, name)) for report in reports] for name in _LISTS)
    return Report(
        {model: list(kept.values()) for model, kept in models.items()},
        joined([report.profile for report in reports]),
        reports[0].seed,
        {name: joined([r.versions[name] for r in reports if name in r.versions]) for name in names},
        sorted(set.union(*stale) - accepted),
        sorted(set.union(*whole)),
        sorted(set.intersection(*unused)),
        {model: origin for report in reports for model, origin in report.origins.items()},
        " ".join(dict.fromkeys(report.incomplete for report in reports if report.incomplete)) or None,
    )
