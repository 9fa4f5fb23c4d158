"""Plain text for a terminal."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from pytest_tokcheck.core.display import count, listing, printable, quote
from pytest_tokcheck.core.results import Finding, Outcome, Result
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import all_checks
from pytest_tokcheck.reports.results import RunResults

_MOST_EXAMPLES = 4
_MOST_NOTES = 2
_MOST_WARNING_LINES = 22  # With more, the summary would not fit a screen.
_WORST_EFFECT_FIRST = (None, "drops", "garbles", "crashes", "refuses")  # None: it takes no special request.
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
    blocks = [_block(model, result, alike) for alike in _alike(result)]
    if result.outcome == "error":
        blocks.append(
            f"ERROR {result.id}  {model}\nThe check itself broke, so this says nothing about the model.\n"
            f"{result.reason}\nPlease report it as a bug of pytest-tokcheck."
        )
    more = f"\nMore: tokcheck explain {result.id}" if result.id in all_checks() else ""
    return "\n\n".join(blocks) + more


def failures(report: RunResults) -> str:
    return "\n\n".join(describe(model, result) for model, result in report.results() if result.failed)


def summary(report: RunResults, *, verbose: bool = False) -> str:
    return "\n\n".join(f"== {title} ==\n{text}" for title, text in sections(report, verbose=verbose))


def _alike(result: Result) -> list[list[Finding]]:
    """The failures and warnings. Those that differ only in their evidence are one."""
    worst_first = [each for level in ("fail", "warn") for each in result.open_findings if each.level == level]
    return [list(group) for _, group in groupby(worst_first, lambda each: (each.summary, each.cause, each.fix))]


def _heading(model: str, result: Result, finding: Finding) -> str:
    heading = f"{finding.level.upper()} {result.id}  {model}"
    if finding.inherited:
        heading += "  (inherited from the base)"
    if finding.level == "warn" and result.outcome == "fail" and result.reason:
        heading += f"  ({result.reason})"
    return heading


def _block(model: str, result: Result, alike: list[Finding]) -> str:
    finding = alike[0]
    lines = [_heading(model, result, finding), finding.summary, ""]
    for shown in alike[:_MOST_EXAMPLES]:
        if rows := _evidence(shown, "  "):
            lines += [*rows, ""]
    return "\n".join([*lines, finding.cause, f"Fix: {finding.fix}"])


def _evidence(finding: Finding, indent: str) -> list[str]:
    width = max((len(label) for label, _ in finding.evidence()), default=0) + 3
    rows = [
        f"{indent}{'' if number else label:{width}}{line}"
        for label, text in finding.evidence()
        for number, line in enumerate(text.split("\n"))
    ]
    return [*rows, indent + finding.source] if finding.source else rows


def sections(report: RunResults, *, verbose: bool = False) -> Iterator[tuple[str, str]]:
    """The title and text of each part of the summary, which follows the failures."""
    notes, hidden = _notes_of_all(report, verbose)
    more = f" (-v shows {count(hidden, 'more note')})" if hidden else ""
    parts = {
        "warnings": _warnings(report, verbose),
        "accepted": "\n".join(_acceptances(report)),
        "to accept a failure, put its line under [accept] in the settings": "\n".join(_failures_to_accept(report)),
        "agent clients": "\n".join(_clients(report)),
        f"how to use this model{more}": "\n".join(notes),
        "not checked": "\n".join(skips(report, brief=not verbose)),
        "does not apply": "\n".join(skips(report, applies=False)) if verbose else "",
        "verdict": "\n".join(_verdict(report)),
    }
    return ((title, text) for title, text in parts.items() if text)


def _verdict(report: RunResults) -> list[str]:
    lines = [f"{printable(model)}: {tally(results)}" for model, results in report.models.items()]
    run = f"profile {report.profile}, seed {report.seed}, transformers {report.versions.get('transformers')}"
    lines = [f"{lines[0]} ({run})"] if len(lines) == 1 else [*lines, run]
    return [*lines, *map(printable, report.remarks())]


def _warnings(report: RunResults, verbose: bool) -> str:
    """The most harmful first. Models that have the very same warning share it."""
    shared: dict[str, tuple[Result, list[Finding], list[str]]] = {}
    for model, result in report.results():
        for alike in _alike(result) if result.outcome == "warn" else ():
            shared.setdefault(_block("", result, alike), (result, alike, []))[2].append(printable(model))
    whole, brief = [], []
    for result, alike, models in sorted(shared.values(), key=lambda each: _WORST_EFFECT_FIRST.index(each[1][0].effect)):
        finding, named = alike[0], listing(models, len(models) if verbose else 3)
        first = f"{_heading(named, result, finding)}: {finding.summary}"
        evidence = [row for shown in alike[:_MOST_EXAMPLES] for row in _evidence(shown, "  ")]
        accept = [f"{_to_paste(each)}  # under [accept] in the settings, to accept it" for each in alike if each.key]
        whole.append("\n".join([first, *evidence, finding.cause, f"Fix: {finding.fix}", *accept]))
        source = [f"  {finding.source}"] if finding.source else []
        brief += [first, *source, f"  Fix: {finding.fix}", *(_to_paste(each) for each in alike if each.key)]
    if verbose or "\n\n".join(whole).count("\n") < _MOST_WARNING_LINES:
        return "\n\n".join(whole)
    hint = "To accept one, put its last line under [accept] in the settings. -v shows the evidence and the causes."
    return "\n".join([*brief, hint])


def _to_paste(finding: Finding) -> str:
    return f'"{finding.key}" = "your reason"'


def tally(results: list[Result]) -> str:
    """It counts each failure and warning that is printed, and the other checks."""
    counts: Counter[Outcome] = Counter(result.outcome for result in results if result.outcome not in ("fail", "warn"))
    for result in (result for result in results if result.outcome in ("fail", "warn")):
        is_strict = result.failed and all(finding.level != "fail" for finding in result.open_findings)
        printed: list[Outcome] = ["fail" if is_strict or each[0].level == "fail" else "warn" for each in _alike(result)]
        counts.update(printed or [result.outcome])
    return (
        ", ".join(f"{counts[outcome]} {word}" for outcome, word in _WORDS.items() if counts[outcome]) or "no check ran"
    )


def _acceptances(report: RunResults) -> Iterator[str]:
    for model, result in report.results():
        accepted = result.accepted_findings
        for finding in accepted:
            yield f"{finding.level.upper()} {finding.key or result.id}  {printable(model)}: {finding.summary}"
            yield f"  Reason: {finding.accepted or result.reason}"
        if accepted and result.id in report.whole_acceptances:
            yield f'  "{result.id}" accepts the whole check, so it hides new findings too. In its place, write:'
            yield from (f"  {quote(finding.key)} = {quote(finding.accepted)}" for finding in accepted)


def _failures_to_accept(report: RunResults) -> Iterator[str]:
    """A changed snapshot is recorded, not accepted, and a model that does not load was not checked."""
    checks = all_checks()
    summaries: dict[str, str] = {}
    for _, result, finding in (*report.open_findings("fail"), *report.open_findings("warn")):
        check = checks.get(result.id)
        if not (check and finding.key and result.failed) or Need.SNAPSHOTS in check.needs:
            continue
        if not (check.loads and finding.level == "fail"):
            summaries.setdefault(_to_paste(finding), finding.summary)
    for line, said in summaries.items():
        yield f"{line}  # {textwrap.shorten(said, 72, placeholder=' ...')}"


def _is_of_clients(check_id: str) -> bool:
    return check_id.endswith(".clients")


def _clients(report: RunResults) -> Iterator[str]:
    """Models with the same lines share them."""
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for model, results in report.models.items():
        notes = [
            each for result in results if _is_of_clients(result.id) for each in result.findings if each.level == "note"
        ]
        lines = (note.summary if note.key.endswith("/works") else f"{note.summary} Fix: {note.fix}." for note in notes)
        alike[tuple(lines)].append(printable(model))
    for said, models in alike.items():
        yield from [listing(models, 3), *said] if said and len(report.models) > 1 else said


def _notes_of_all(report: RunResults, verbose: bool) -> tuple[list[str], int]:
    """The lines, and how many notes they leave out."""
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    hidden = set()
    for model, results in report.models.items():
        notes = [(result.id, each) for result in results for each in result.findings if each.level == "note"]
        notes = [(check_id, note) for check_id, note in notes if not _is_of_clients(check_id)]
        shown = notes if verbose else _most_useful(notes)
        hidden |= {note.summary for _, note in notes} - {note.summary for _, note in shown}
        alike[tuple(dict.fromkeys(_note(*each, verbose) for each in shown))].append(printable(model))
    lines: list[str] = []
    for said, models in alike.items():
        lines += [listing(models, 3), *said] if said and len(report.models) > 1 else said
    if verbose and any(finding.shape for _, _, finding in report.open_findings("note")):
        lines.append("For every shape of request, run: tokcheck formats MODEL")
    return lines, len(hidden)


def _most_useful(notes: list[tuple[str, Finding]]) -> list[tuple[str, Finding]]:
    """Of each check one. First what the run rests on, then a common way of calling the model that goes wrong."""

    def rank(note: Finding) -> int:
        if note.urgent:
            return 0
        return 1 if note.effect == "drops" else 2 if note.actual and not note.shape else 3

    firsts = [min(group, key=lambda each: rank(each[1])) for _, group in groupby(notes, lambda each: each[0])]
    ranked = sorted(firsts, key=lambda each: rank(each[1]))
    return ranked[: max(_MOST_NOTES, sum(note.urgent for _, note in ranked))]


def _note(check_id: str, note: Finding, verbose: bool) -> str:
    if note.shape:
        return f"- The chat template {note.effect}{' on' if note.effect == 'crashes' else ''} {note.shape}: {note.fix}."
    advice = f"{note.fix[:1].upper()}{note.fix[1:]}."
    if verbose:
        return "\n".join(
            [f"- {note.summary} ({check_id})", *_evidence(note, "    "), *[f"  {advice}"] * bool(note.fix)]
        )
    return f"- {note.summary} {advice}" if note.fix else f"- {note.summary}"


def skips(report: RunResults, *, applies: bool = True, brief: bool = False) -> Iterator[str]:
    """`brief`: the checks that only wait for an option share one line."""
    unasked = {result.id: result.option for _, result in report.results() if brief and result.option}
    models_by_line: dict[str, list[str]] = defaultdict(list)
    for model, results in report.models.items():
        by_reason: dict[str | None, list[str]] = defaultdict(list)
        for result in results:
            if result.outcome == "skip" and result.applies == applies and not (brief and result.option):
                by_reason[result.reason].append(result.id)
        for reason, ids in by_reason.items():
            suites = listing(dict.fromkeys(check_id.partition(".")[0] for check_id in ids), 11)
            what = ", ".join(ids) if len(ids) <= 3 else f"{count(len(ids), 'check')} of {suites}"
            models_by_line[f"{what}: {reason}"].append(printable(model))
    for line, models in models_by_line.items():
        yield line + ("" if len(models) == len(report.models) else f"  [{listing(models, 3)}]")
    if unasked:
        yield f"{count(len(unasked), 'check')}: pass {' or '.join(dict.fromkeys(unasked.values()))}"
