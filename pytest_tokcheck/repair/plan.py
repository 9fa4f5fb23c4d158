"""Find the edits that mend a folder.

Each is tried on a copy, and kept if its finding goes, no new one comes,
and it does no harm.
"""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_tokcheck.config.options import RUNTIMES, Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.display import common_end_length, common_length, listing
from pytest_tokcheck.core.errors import Skip, UsageError
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.core.json_text import set_value
from pytest_tokcheck.core.results import Edit, Finding
from pytest_tokcheck.core.storage import write_atomically
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import all_checks
from pytest_tokcheck.engine.runner import Runner
from pytest_tokcheck.files.folder import Folder, open_folder
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.repair.harm import Behaviour, harm_of
from pytest_tokcheck.template.jinja import TemplateFile

_NOT_REPAIRED = {Need.DATA, Need.ENDPOINT, Need.OTHER_FORMS, Need.SNAPSHOTS}
_MOST_TRIES = 40

Problem = tuple[str, Finding]  # with its check id


@dataclass
class Plan:
    folder: Path
    texts: dict[str, str] = field(default_factory=dict)  # the new content of each file that changes
    mended: list[Problem] = field(default_factory=list)
    left: list[tuple[Problem, str]] = field(default_factory=list)  # with the reason, if an edit was tried

    def old_text(self, name: str) -> str:
        path = self.folder / name
        return path.read_bytes().decode() if path.exists() else ""

    def patch(self) -> str:
        """Its paths start at the current folder if the model lies in it, and else at the model's."""
        place = self.folder.relative_to(Path.cwd()) if self.folder.is_relative_to(Path.cwd()) else Path()
        patches = (_patch((place / name).as_posix(), self.old_text(name), text) for name, text in self.texts.items())
        return "".join(itertools.chain.from_iterable(patches))

    def write(self) -> list[Path]:
        """Returns the saved originals. All are saved before any file changes."""
        saved, written = [], []
        try:
            for name in self.texts:
                if (self.folder / name).exists():
                    endings = itertools.chain([".orig"], (f".orig{n}" for n in itertools.count(2)))
                    saved.append(next(p for end in endings if not (p := self.folder / (name + end)).exists()))
                    write_atomically(saved[-1], self.old_text(name), like=self.folder / name)
            for name, text in self.texts.items():
                write_atomically(self.folder / name, text)
                written.append(name)
        except OSError as error:
            for path in () if written else filter(Path.exists, saved):
                path.unlink()
            state = f"Only {listing(written)} changed, and each original is kept" if written else "No file changed"
            raise UsageError(f"{self.folder} cannot be written: {error.strerror}. {state}.") from None
        return saved


@dataclass(frozen=True)
class State:
    problems: dict[tuple[str, str], Finding]  # by check id and key
    skipped: set[str]
    errors: set[str]
    behaviour: Behaviour


def plan_repairs(source: Source, options: Options, front: Front) -> Plan:
    folder = open_folder(source)
    plan = Plan(folder.root)
    if (files := Files(source, options)).folder is not files.given:
        what = "a GGUF file cannot be edited" if files.gguf else f"run this on {files.folder.root}"
        raise UsageError(f"{source.label} holds no configs of its own: {what}.")
    options = replace(options, profile="quick", strict=False, require=(), code=None, generate="never")
    # A harmless edit may as well serve all runtimes. Those with a Jinja of their own add no edit, and much time.
    options = replace(options, runtime=options.runtime or tuple(sorted({*RUNTIMES} - {"llamacpp", "tgi"})))
    state = state_with(source, folder, plan.texts, options)
    rejected: dict[tuple[str, str], str] = {}
    for _ in range(_MOST_TRIES):
        waiting = [key for key, finding in state.problems.items() if key not in rejected and _can_edit(folder, finding)]
        if not waiting:
            break
        key = min(waiting, key=lambda key: state.problems[key].level != "fail")
        front.progress(f"trying the fix for {key[0]}")
        texts = _edited(plan, state.problems[key].edits)
        after = state_with(source, folder, texts, options)
        # A check that could not run before may now show what was there all along.
        new = sorted(check for check, _ in after.problems.keys() - state.problems.keys() if check not in state.skipped)
        new += after.errors - state.errors
        if key in after.problems or new:
            said = "".join([f": {f.summary}" for k, f in after.problems.items() if k not in state.problems][:1])
            rejected[key] = (
                f"on a copy, the edit {f'caused a new finding of {new[0]}{said}' if new else 'did not help'}"
            )
            continue
        if harm := harm_of(state.behaviour, after.behaviour, mends_a_failure=state.problems[key].level == "fail"):
            rejected[key] = f"on a copy, the edit {harm}"
            continue
        plan.mended += [(gone[0], finding) for gone, finding in state.problems.items() if gone not in after.problems]
        plan.texts, state = texts, after
    plan.left = [((key[0], finding), rejected.get(key, "")) for key, finding in state.problems.items()]
    return plan


def _can_edit(folder: Folder, finding: Finding) -> bool:
    """An adapter's borrowed files are its base's to mend. Only a missing generation config can be made anew."""
    may_create = "adapter_config.json" not in folder
    return bool(finding.edits) and all(
        edit.file in folder or (may_create and len(edit.path) == 1 and edit.file.endswith("_config.json"))
        for edit in finding.edits
    )


def _edited(plan: Plan, edits: Iterable[Edit]) -> dict[str, str]:
    texts = dict(plan.texts)
    for edit in edits:
        texts[edit.file] = set_value(texts.get(edit.file) or plan.old_text(edit.file) or "{}\n", edit.path, edit.value)
    return texts


def state_with(source: Source, folder: Folder, texts: dict[str, str], options: Options) -> State:
    with folder.scratch_copy() as copy:
        for name in folder.matching("*.safetensors", "*.bin", "*.onnx", "trainer_state.json"):
            (copy / name).symlink_to(folder.root / name)
        for name, text in texts.items():
            (copy / name).write_bytes(text.encode())
        return state_of(replace(source, path=copy), options)


def state_of(source: Source, options: Options) -> State:
    with closing(Runner(options)) as runner:
        checks = (check for check in all_checks().values() if not check.needs & _NOT_REPAIRED)
        results = [runner.run(source, check.id, Front()) for check in checks]
        behaviour = Behaviour(runner.model(source))
    found = {
        (result.id, finding.key): finding
        for result in results
        for finding in result.open_findings
        if finding.level != "note"
    }
    skipped, errors = ({result.id for result in results if result.outcome == kind} for kind in ("skip", "error"))
    return State(found, skipped, errors, behaviour)


def _patch(name: str, old: str, new: str) -> Iterator[str]:
    """A unified diff. The lines that both ends share are set aside first: tokenizer.json has a million."""
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    head = max(0, common_length(before, after) - 3)
    tail = max(0, common_end_length(before[head + 3 :], after[head + 3 :]) - 3)
    old_name = f"a/{name}" if old else "/dev/null"
    for line in difflib.unified_diff(
        before[head : len(before) - tail], after[head : len(after) - tail], old_name, f"b/{name}"
    ):
        if line.startswith("@@"):
            line = re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + head), line)
        yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"


def refuse_byte_order_mark(copies: Iterable[TemplateFile]) -> None:
    """Lines before a template would move the mark into the file, where saving it anew no longer removes it."""
    for copy in copies:
        if any(source.startswith("\ufeff") for source in copy.sources.values()):
            raise Skip(f"the template in {copy.file} starts with a byte-order mark. Remove that first")
