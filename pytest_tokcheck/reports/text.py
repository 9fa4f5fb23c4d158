"""Plain text for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from pytest_tokcheck.display import count, listing, printable
from pytest_tokcheck.registry import all_checks
from pytest_tokcheck.reports import Report
from pytest_tokcheck.results import Finding, Outcome, Result

_MOST_EXAMPLES = 4
_WORDS: dict[Outcome, str] = {
    "fail": "failed",
    "error": "broke",
    "warn": "warned",
    "accepted": "accepted",
    "pass": "passed",
    "skip": "skipped",
}


def describe(model: str, result: Result) -> str:
    """Everything that a failed or warning check has to say."""
    model = printable(model)
    worst_first = [f for level in ("fail", "warn") for f in result.findings if f.level == level]
    alike = groupby(worst_first, lambda f: (f.summary, f.cause, f.fix))
    blocks = [_findings(model, result, list(group)) for _, group in alike]
    if result.outcome == "error":
        blocks.append(
            f"ERROR {result.id}  {model}\nThe check itself broke, so this says nothing about the model.\n"
            f"{result.reason}\nPlease report it as a bug of pytest-tokcheck."
        )
    more = f"\nMore: tokcheck explain {result.id}" if result.id in all_checks() else ""
    return "\n\n".join(blocks) + more


def _findings(model: str, result: Result, alike: list[Finding]) -> str:
    """Findings that differ only in their evidence share one block."""
    finding = alike[0]
    remarks = "  (inherited from the base)" if finding.inherited else ""
    remarks += f"  ({result.reason})" if finding.level == "warn" and result.outcome == "fail" and result.reason else ""
    lines = [f"{finding.level.upper()} {result.id}  {model}{remarks}", finding.summary, ""]
    for shown in alike[:_MOST_EXAMPLES]:
        if rows := _evidence(shown, "  "):
            lines += [*rows, ""]
    return "\n".join([*lines, finding.cause, f"Fix: {finding.fix}"])


def _evidence(finding: Finding, indent: str) -> list[str]:
    width = max((len(label) for label, _ in finding.evidence()), default=0) + 3
    return [
        f"{indent}{'' if number else label:{width}}{line}"
        for label, text in finding.evidence()
        for number, line in enumerate(text.split("\n"))
    ]


def sections(report: Report) -> Iterator[tuple[str, str]]:
    """The title and text of each part of the summary, which follows the failures."""
    everything = [(model, result) for model, results in report.models.items() for result in results]
    parts = {
        "warnings": "\n\n".join(describe(model, result) for model, result in everything if result.outcome == "warn"),
        "accepted": "\n".join(_acceptances(report, everything)),
        "how to use this model": "\n".join(line for m, results in report.models.items() for line in _notes(m, results)),
        "not checked": "\n".join(skips(report)),
        "verdict": "\n".join(f"{printable(model)}: {tally(results)}" for model, results in report.models.items())
        + f"\nprofile {report.profile}, seed {report.seed}, transformers {report.versions.get('transformers')}",
    }
    return ((f"tokcheck: {title}", text) for title, text in parts.items() if text)


def tally(results: list[Result]) -> str:
    outcomes = Counter(result.outcome for result in results)
    return ", ".join(f"{outcomes[o]} {word}" for o, word in _WORDS.items() if o in outcomes) or "no check was selected"


def _acceptances(report: Report, everything: list[tuple[str, Result]]) -> Iterator[str]:
    for model, result in everything:
        if result.outcome == "accepted":
            summary = next(finding.summary for finding in result.findings if finding.level != "note")
            yield f"{result.id}  {printable(model)}: {summary}\n  Reason: {result.reason}"
    for check_id in report.stale_acceptances:
        yield f'{check_id} passes, so its acceptance no longer applies: remove it from "accept" in the settings.'


def _notes(model: str, results: list[Result]) -> Iterator[str]:
    notes = [(result.id, finding) for result in results for finding in result.findings if finding.level == "note"]
    if notes:
        yield printable(model)
    for check_id, note in notes:
        yield f"- {note.summary} ({check_id})"
        yield from _evidence(note, "    ")
        yield f"  {note.fix[:1].upper()}{note.fix[1:]}"


def skips(report: Report) -> Iterator[str]:
    models_by_line: dict[str, list[str]] = defaultdict(list)
    for model, results in report.models.items():
        by_reason: dict[str | None, list[str]] = defaultdict(list)
        for result in results:
            if result.outcome == "skip":
                by_reason[result.reason].append(result.id)
        for reason, ids in by_reason.items():
            suites = listing(dict.fromkeys(check_id.partition(".")[0] for check_id in ids), 11)
            what = ", ".join(ids) if len(ids) <= 3 else f"{count(len(ids), 'check')} of {suites}"
            models_by_line[f"{what}: {reason}"].append(printable(model))
    for line, models in models_by_line.items():
        yield line + ("" if len(models) == len(report.models) else f"  [{listing(models, 3)}]")
