"""Compare two versions of a model: their behaviour, and what the checks find in each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import listing, printable
from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.results import LEVELS, Finding, Result
from pytest_tokcheck.diff.changes import compare
from pytest_tokcheck.diff.chat_changes import ChatChanges
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import all_checks
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.files.model_files import with_all_parts
from pytest_tokcheck.reports.comparison import Change, ModelComparison

# A git revision has no weights, and only one side can be served.
_LEFT_OUT = {Need.WEIGHTS, Need.TENSORS, Need.ENDPOINT, Need.DATA, Need.USER_CODE, Need.SNAPSHOTS}


@dataclass(frozen=True)
class Version:
    source: Source
    options: Options
    is_recorded: bool = False  # whether the snapshots of the working tree are meant to be of it
    left_out: frozenset[Path] = frozenset()  # files beside it that are no part of the change
    hint: str = ""  # for when it cannot be read


class _Side:
    def __init__(self, version: Version) -> None:
        self.source, self.is_recorded = version.source, version.is_recorded
        options = with_all_parts(replace(version.options, model=(self.source,), generate="never", strict=False))
        self.runner = Runner(options)
        checks = [check.id for check in all_checks().values() if not check.needs & _LEFT_OUT]
        # By the check and the part of the model. The first part comes last, so that it stays loaded.
        self.results = {
            (check_id, source.part): self.runner.run(source, check_id, Front())
            for source in reversed(options.model)
            for check_id in checks
        }
        self.model = self.runner.model(self.source)
        self.problem = None
        try:
            self.model.require_intact()
        except Unusable as error:
            said = str(error.as_usage_error()).removeprefix(f"{self.source.label}: ")
            self.problem = said if said.startswith(self.source.label) else f"{self.source.label}: {said}"
            if error.file == "The folder":
                self.problem = f"{self.source.label}: {error}. For a model in a subfolder, write FOLDER@REVISION FOLDER"
            self.problem = f"{self.problem.rstrip('.')}. {version.hint}".rstrip()

    def run(self, check_id: str) -> Result:
        return self.runner.run(self.source, check_id, Front())

    def findings(self, *, with_accepted: bool) -> dict[tuple[str, str], Finding]:
        """By the key and the part of the model."""
        found = [
            (finding, part)
            for (_, part), result in self.results.items()
            for finding in (result.findings if with_accepted else result.open_findings)
            if finding.level != "note"
        ]
        found.sort(key=lambda pair: LEVELS.index(pair[0].level))
        return {(key, part): each for each, part in found for key in each.covers or [each.key]}


def review(
    old: Version | None, new: Version | None, requests: Sequence[Chat] = (), own_files: frozenset[Path] = frozenset()
) -> ModelComparison:
    """`own_files` are the user's inputs to the comparison, which may lie in a model's folder."""
    if old is None or new is None:
        return _one_sided(old, new)
    before, after = _Side(old), _Side(new)
    known, now = before.findings(with_accepted=True), after.findings(with_accepted=False)
    ran = {check_id for (check_id, _), result in after.results.items() if result.outcome not in ("skip", "error")}
    gone = known.keys() - after.findings(with_accepted=True).keys()
    problem = after.problem or (
        before.problem and f"The old side cannot be read, so only findings are compared. {before.problem}"
    )
    result = ModelComparison(
        printable(old.source.label),
        printable(new.source.label),
        new_findings=_once(finding for key, finding in now.items() if key not in known),
        fixed_findings=_once(each for key, each in known.items() if key in gone and key[0].partition("/")[0] in ran),
        old_failures=sum(finding.level == "fail" for key, finding in now.items() if key in known),
        old_warnings=len(_once(each for key, each in now.items() if key in known and each.level == "warn")),
        problem=problem and printable(f"{problem.rstrip('.')}."),
    )
    if broken := [check_id for (check_id, _), each in after.results.items() if each.outcome == "error"]:
        result.remarks.append(f"These checks broke, and say nothing about the change: {listing(broken)}.")
    if not problem:
        chats = ChatChanges(before.model, after.model, requests)
        result.changes = compare(before.model, after.model, chats, old.left_out | new.left_out | own_files)
        result.remarks += [chats.of_the_requests()] if requests else []
        result.remarks += _of_the_snapshots(after)
    return result


def _once(findings: Iterable[Finding]) -> list[Finding]:
    """One that has merged others stands under each of their keys."""
    return list({id(finding): finding for finding in findings}.values())


def _one_sided(old: Version | None, new: Version | None) -> ModelComparison:
    version = old or new
    assert version
    label = printable(version.source.label)
    if old:
        return ModelComparison(label, "", [Change("The settings no longer list it, so it is not checked")])
    side = _Side(version)
    findings = _once(side.findings(with_accepted=False).values())
    return ModelComparison("", label, [Change("The model is new")], findings, remarks=_of_the_snapshots(side))


def _of_the_snapshots(side: _Side) -> list[str]:
    options = side.runner.options
    if not side.is_recorded or not options.snapshot_folder(side.source).is_dir():
        return []
    checks = (c.id for c in all_checks().values() if c.needs & _LEFT_OUT == {Need.SNAPSHOTS})
    if any(side.run(check_id).failed for check_id in checks):
        return ["The snapshots do not match: if the change is meant, run pytest --snapshot-update and commit them."]
    return []
