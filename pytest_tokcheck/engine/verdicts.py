"""From what a check found to its outcome: a cause counts once, the settings accept findings, and strict runs fail."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.core.display import listing, printable
from pytest_tokcheck.core.results import LEVELS, Finding, Result, worst
from pytest_tokcheck.engine.registry import Check


def judge(check: Check, result: Result, earlier: Iterable[Result], options: Options) -> Result:
    """`earlier` are the results of the same model so far."""
    if result.outcome not in ("fail", "warn"):
        return result
    # What was accepted is one symptom, and says nothing of the others.
    reported = [finding for each in earlier for finding in each.findings if not finding.accepted]
    result = _without_known_causes(result, reported)
    if result.outcome != "skip":
        result = _with_acceptances(check, result, options)
    if result.outcome == "warn" and options.strict:
        return replace(result, outcome="fail", reason="a warning fails a strict run")
    return result


def _without_known_causes(result: Result, reported: Sequence[Finding]) -> Result:
    twins = [
        (finding, next((f for f in (*reported, *result.findings[:n]) if _has_cause(finding, f)), None))
        for n, finding in enumerate(result.findings)
    ]
    new = tuple(finding for finding, twin in twins if twin is None)
    if worst(new) != "pass":
        return replace(result, outcome=worst(new), findings=new)
    said = (f"{finding.summary.rstrip('.')}, for the cause that {twin.key} reports" for finding, twin in twins if twin)
    return replace(result, outcome="skip", reason=listing(said, 2), findings=new)


def _has_cause(finding: Finding, reported: Finding) -> bool:
    """A failure never gives way to a warning."""
    if finding.level == "note" or LEVELS.index(reported.level) > LEVELS.index(finding.level):
        return False
    if finding.shape and (finding.shape, finding.effect) == (reported.shape, reported.effect):
        return True
    if reported.kind in finding.same_as or reported.key in finding.same_as:
        return True
    return bool(finding.edits) and _fix(finding) == _fix(reported)


def _fix(finding: Finding) -> set[tuple[object, ...]]:
    """One stop id is the same as a list of it, and their order means nothing."""
    return {
        (edit.file, edit.path, json.dumps(item))
        for edit in finding.edits
        for item in (edit.value if isinstance(edit.value, list) and edit.value else [edit.value])
    }


def _with_acceptances(check: Check, result: Result, options: Options) -> Result:
    def reason_for(finding: Finding) -> str | None:
        if finding.level == "note" or (check.loads and finding.level == "fail"):  # Nothing else was checked then.
            return None
        reason = next(filter(None, map(options.accept.get, (finding.key, *finding.accepted_as, check.id))), None)
        if not reason and finding.covers and all(map(options.accept.get, finding.covers)):
            reason = " ".join(dict.fromkeys(options.accept[key] for key in finding.covers))
        return reason and printable(reason)

    findings = tuple(replace(finding, accepted=reason_for(finding)) for finding in result.findings)
    outcome = worst(finding for finding in findings if not finding.accepted)
    if outcome != "pass":
        return replace(result, outcome=outcome, findings=findings)
    reasons = dict.fromkeys(finding.accepted for finding in findings if finding.accepted)
    return replace(result, outcome="accepted", reason=" ".join(reasons), findings=findings)
