"""Reports on disk: JSON in and out, and the other formats by their ending."""

import json
from collections.abc import Sequence
from pathlib import Path

from pytest_tokcheck.errors import Unusable, UsageError, first_line
from pytest_tokcheck.model.folder import SMALL_FILES
from pytest_tokcheck.reports import Report
from pytest_tokcheck.results import OUTCOMES, Result
from pytest_tokcheck.storage import read_user_file, write_atomically

FORMAT = 1


def to_json(report: Report) -> str:
    models = [{"model": m, "checks": [r.to_dict() for r in results]} for m, results in report.models.items()]
    document = {"format": FORMAT, "versions": report.versions, "profile": report.profile, "seed": report.seed}
    return json.dumps({**document, "stale_acceptances": report.stale_acceptances, "models": models}, indent=1) + "\n"


def write_report(report: Report, path: Path) -> None:
    from pytest_tokcheck.reports.html import to_html
    from pytest_tokcheck.reports.markdown import to_markdown

    render = {".json": to_json, ".md": to_markdown, ".html": to_html}.get(path.suffix.lower())
    if render is None:
        raise UsageError(f"the report {path} must end in .json, .md or .html.")
    if path.exists() and any(map(path.match, SMALL_FILES)):
        raise UsageError(f"the report would overwrite {path}. Give it another name.")
    try:
        write_atomically(path, render(report))
    except OSError as error:
        raise UsageError(f"the report {path} cannot be written: {error.strerror}") from None


def read_report(path: Path) -> Report:
    try:
        data = json.loads(read_user_file(path))
        if data["format"] > FORMAT:
            raise Unusable(str(path), f"has format {data['format']}, and this release reads {FORMAT}", "upgrade it")
        models = {
            str(model["model"]): [Result.from_dict(check) for check in model["checks"]] for model in data["models"]
        }
        extras = {key: data[key] for key in ("profile", "seed") if key in data}
        extras["stale_acceptances"] = list(map(str, data.get("stale_acceptances") or ()))
        return Report(models, versions=dict(data["versions"]), **extras)
    except Unusable as error:
        raise error.as_usage_error() from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is no JSON report of pytest-tokcheck ({first_line(error)}).") from None


def merge(reports: Sequence[Report]) -> Report:
    """Where two runs have the same check of the same model, the worse outcome stands, and a skip gives way."""
    models: dict[str, dict[str, Result]] = {}
    for report in reports:
        for model, results in report.models.items():
            kept = models.setdefault(model, {})
            for result in results:
                kept[result.id] = min(kept.get(result.id, result), result, key=lambda r: OUTCOMES.index(r.outcome))

    def joined(values: list[object]) -> str:
        return ", ".join(dict.fromkeys(map(str, values)))

    names = dict.fromkeys(name for report in reports for name in report.versions)
    accepted = {i for kept in models.values() for i, result in kept.items() if result.outcome == "accepted"}
    return Report(
        {model: list(kept.values()) for model, kept in models.items()},
        joined([report.profile for report in reports]),
        reports[0].seed,
        {name: joined([r.versions[name] for r in reports if name in r.versions]) for name in names},
        sorted({check for report in reports for check in report.stale_acceptances} - accepted),
    )
