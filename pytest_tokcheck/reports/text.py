"""Plain text for a terminal."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from pytest_tokcheck.core.display import count, listing, printable, quote
from pytest_tokcheck.core.results import Finding, Outcome, Result
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import all_checks
from pytest_tokcheck.reports.report import Report

_MOST_EXAMPLES = 4
_MOST_SHAPES = 2
_MOST_NOTES = 4
_MOST_WARNING_LINES = 22  # With more, the summary would not fit a screen.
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
    worst_first = [f for level in ("fail", "warn") for f in result.open_findings if f.level == level]
    alike = groupby(worst_first, lambda f: (f.summary, f.cause, f.fix))
    blocks = [_findings(model, result, list(group)) for _, group in alike]
    if result.outcome == "error":
        blocks.append(
            f"ERROR {result.id}  {model}\nThe check itself broke, so this says nothing about the model.\n"
            f"{result.reason}\nPlease report it as a bug of pytest-tokcheck."
        )
    more = f"\nMore: tokcheck explain {result.id}" if result.id in all_checks() else ""
    return "\n\n".join(blocks) + more


def failures(report: Report) -> str:
    return "\n\n".join(describe(model, result) for model, result in report.results() if result.failed)


def summary(report: Report, *, verbose: bool = False) -> str:
    return "\n\n".join(f"== {title} ==\n{text}" for title, text in sections(report, verbose=verbose))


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


def sections(report: Report, *, verbose: bool = False) -> Iterator[tuple[str, str]]:
    """The title and text of each part of the summary, which follows the failures."""
    parts = {
        "warnings": _warnings(report, verbose),
        "accepted": "\n".join(_acceptances(report)),
        "to accept a finding, put its line under [accept] in the settings": "\n".join(_lines_to_paste(report)),
        "how to use this model": "\n".join(_notes_of_all(report, verbose)),
        "not checked": "\n".join(skips(report)),
        "does not apply": "\n".join(skips(report, applies=False)) if verbose else "",
        "verdict": "\n".join(
            [
                *(f"{printable(model)}: {tally(results)}" for model, results in report.models.items()),
                *map(printable, report.remarks()),
                f"profile {report.profile}, seed {report.seed}, transformers {report.versions.get('transformers')}",
            ]
        ),
    }
    return ((title, text) for title, text in parts.items() if text)


def _warnings(report: Report, verbose: bool) -> str:
    """Models that have the very same warning share its block."""
    alike: dict[str, tuple[Result, list[str]]] = {}
    for model, result in report.results():
        if result.outcome == "warn":
            alike.setdefault(describe("", result), (result, []))[1].append(model)
    blocks = [(listing(models, len(models) if verbose else 3), result) for result, models in alike.values()]
    whole = "\n\n".join(describe(*block) for block in blocks)
    if verbose or whole.count("\n") < _MOST_WARNING_LINES:
        return whole
    brief = (
        f"WARN {result.id}  {printable(models)}: {finding.summary}\n  Fix: {finding.fix}"
        for models, result in blocks
        for finding in result.open_findings
        if finding.level == "warn"
    )
    return "\n".join([*dict.fromkeys(brief), "For the evidence and the cause of each, run again with -v."])


def tally(results: list[Result]) -> str:
    outcomes = Counter(result.outcome for result in results)
    return ", ".join(f"{outcomes[o]} {word}" for o, word in _WORDS.items() if o in outcomes) or "no check ran"


def _acceptances(report: Report) -> Iterator[str]:
    for model, result in report.results():
        accepted = result.accepted_findings
        for finding in accepted:
            yield f"{finding.level.upper()} {finding.key or result.id}  {printable(model)}: {finding.summary}"
            yield f"  Reason: {finding.accepted or result.reason}"
        if accepted and result.id in report.whole_acceptances:
            yield f'  "{result.id}" accepts the whole check, so it hides new findings too. In its place, write:'
            yield from (f"  {quote(finding.key)} = {quote(finding.accepted)}" for finding in accepted)


def _lines_to_paste(report: Report) -> Iterator[str]:
    """A changed snapshot is recorded, not accepted, and a model that does not load was not checked."""
    checks = all_checks()
    summaries: dict[str, str] = {}
    for _, result, finding in (*report.open_findings("fail"), *report.open_findings("warn")):
        check = checks.get(result.id)
        if (
            check
            and finding.key
            and Need.SNAPSHOTS not in check.needs
            and not (check.loads and finding.level == "fail")
        ):
            summaries.setdefault(finding.key, finding.summary)
    for key, said in summaries.items():
        yield f'"{key}" = "your reason"  # {textwrap.shorten(said, 72, placeholder=" ...")}'


def _notes_of_all(report: Report, verbose: bool) -> Iterator[str]:
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for model, results in report.models.items():
        alike[tuple(_notes(results, verbose))].append(printable(model))
    for lines, models in alike.items():
        yield from [listing(models, 3)] if lines and len(report.models) > 1 else []
        yield from (f"{line} {models[0]}" if line.endswith("tokcheck formats") else line for line in lines)


def _notes(results: list[Result], verbose: bool) -> Iterator[str]:
    notes = [(result.id, finding) for result in results for finding in result.findings if finding.level == "note"]
    rows = {note.shape: (note.effect, note.fix) for _, note in notes if note.shape}
    worst_first = sorted(rows.items(), key=lambda row: (row[1][0] != "drops", len(row[0])))
    for shape, (effect, fix) in worst_first[: None if verbose else _MOST_SHAPES]:
        yield f"- The chat template {effect}{' on' * (effect == 'crashes')} {shape}: {fix}."
    others = shown = [entry for entry in notes if not entry[1].shape]
    if not verbose:  # One of each check, and first those that show what goes wrong.
        firsts = (next(group) for _, group in groupby(others, lambda entry: entry[0]))
        shown = sorted(firsts, key=lambda entry: not entry[1].actual)[:_MOST_NOTES]
    for check_id, note in shown:
        advice = f"{note.fix[:1].upper()}{note.fix[1:]}."
        if verbose:
            yield from (f"- {note.summary} ({check_id})", *_evidence(note, "    "), f"  {advice}")
        else:
            yield f"- {note.summary} {advice}"
    more = [f"-v shows {count(len(others) - len(shown), 'more note')}."] * (len(others) > len(shown))
    if more or rows:
        yield " ".join([*more, *["For every shape of request, run: tokcheck formats"] * bool(rows)])


def skips(report: Report, *, applies: bool = True) -> Iterator[str]:
    models_by_line: dict[str, list[str]] = defaultdict(list)
    for model, results in report.models.items():
        by_reason: dict[str | None, list[str]] = defaultdict(list)
        for result in results:
            if result.outcome == "skip" and result.applies == applies:
                by_reason[result.reason].append(result.id)
        for reason, ids in by_reason.items():
            suites = listing(dict.fromkeys(check_id.partition(".")[0] for check_id in ids), 11)
            what = ", ".join(ids) if len(ids) <= 3 else f"{count(len(ids), 'check')} of {suites}"
            models_by_line[f"{what}: {reason}"].append(printable(model))
    for line, models in models_by_line.items():
        yield line + ("" if len(models) == len(report.models) else f"  [{listing(models, 3)}]")
