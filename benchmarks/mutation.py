"""How many small edits of a tokenizer or a template do the snapshots catch?

    python benchmarks/mutation.py --seed 1

Set TOKCHECK_CORPUS to edit vendors' templates too. docs/snapshots.md has the method and the figures.
"""

# ruff: noqa: E402
import argparse
import gc
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds importing it
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

import mutation_oracle as oracle
import mutation_templates as templates
import mutation_tokenizers as tokenizers

from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.engine.runner import Runner
from support.models import CHATML, FULL_TEMPLATE, INST_TEMPLATE, ModelFolder, Shelf

# The cheap ones come first, because the first failure settles an edit. No family has weights.
TOPICS = ("special", "vocabulary", "texts", "chats", "streams", "stops", "encoding")
COLUMNS = ("edits", "invalid", "changed", "caught", "unproven", "formatting", "flagged")


@dataclass
class Tally:
    rows: dict[str, Counter[str]] = field(default_factory=dict)
    survivors: list[str] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def edit(self, row: str, label: str, model: Path, difference: Callable[[], str | None]) -> None:
        counts = self.rows.setdefault(row, Counter())
        counts["edits"] += 1
        try:
            evidence = difference()
        except oracle.Invalid:
            counts["invalid"] += 1
            return
        failed = self._first_failure(label, model)
        counts["changed"] += bool(evidence)
        counts["caught" if evidence else "unproven"] += bool(failed)
        if evidence and not failed:
            self.survivors.append(f"{label}\n      differs on {evidence[:200]}")

    def formatting(self, row: str, label: str, model: Path, difference: Callable[[], str | None]) -> None:
        if evidence := difference():
            print(f"left out, as it changes behaviour: {label}, on {evidence[:80]}", file=sys.stderr)
            return
        counts = self.rows.setdefault(row, Counter())
        counts["formatting"] += 1
        if failed := self._first_failure(label, model):
            counts["flagged"] += 1
            self.alarms.append(f"{label}: {failed}")

    def _first_failure(self, label: str, model: Path) -> str | None:
        for check_id, outcome in snapshot_checks(model):
            if outcome == "fail":
                return check_id
            if outcome == "error":  # A check that breaks has caught nothing.
                self.errors.append(f"{label}: {check_id}")
        return None

    def report(self) -> str:
        total = sum(self.rows.values(), Counter())
        lines = [f"{'':26}" + "".join(f"{column:>11}" for column in COLUMNS)]
        for name, counts in (*self.rows.items(), ("all", total)):
            lines.append(f"{name:26}" + "".join(f"{counts[column]:11}" for column in COLUMNS))
        lines += [
            "",
            "invalid: the edited files do not load. unproven: a check failed, and the comparison saw no change.",
            f"Caught {total['caught']} of {total['changed']} changes of behaviour:"
            f" {total['caught'] / max(total['changed'], 1):.1%} (target: 98%).",
            f"Flagged {total['flagged']} of {total['formatting']} formatting-only edits (target: 0).",
        ]
        for title, items in (("Survivors", self.survivors), ("False alarms", self.alarms), ("Errors", self.errors)):
            lines += ["", f"{title}:", *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines)


def snapshot_checks(model: Path, *, record: bool = False) -> Iterator[tuple[str, str]]:
    options = load_options({"model": [str(model)], "snapshot-update": record}, model.parent)
    runner = Runner(options)
    for topic in TOPICS:
        try:
            outcome = runner.run(options.model[0], f"snapshot.{topic}", Front()).outcome
        except KeyboardInterrupt:
            raise
        except BaseException:  # A panic in Rust is no Exception.
            outcome = "error"
        yield f"snapshot.{topic}", outcome


def record(model: Path) -> None:
    outcomes = dict(snapshot_checks(model, record=True))
    if "pass" not in outcomes.values() or {"fail", "error"} & set(outcomes.values()):
        raise SystemExit(f"{model.name} cannot be recorded: {outcomes}")


def try_family(family: str, root: Path, seed: int, edits: int, tally: Tally) -> None:
    original = tokenizers.build(family, Shelf(root), root / "originals" / family)
    path = root / "edited" / family

    def fresh() -> ModelFolder:
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(original.path, path)
        return ModelFolder(path, original.family)

    record(fresh().path)
    before = oracle.Tokenizer(original.path)
    rng = Random(f"{seed} {family}")
    row = tokenizers.FAMILIES[family]
    for edit in tokenizers.edits(fresh, rng, edits):
        tally.edit(row, f"{family}: {edit.label}", path, lambda edit=edit: before.difference(path, edit.texts))
    for label, reformat in tokenizers.FORMATTING.items():
        if reformat(fresh(), rng):
            tally.formatting(row, f"{family}: {label}", path, lambda: before.difference(path, ()))


def try_template(name: str, source: str, root: Path, seed: int, edits: int, tally: Tally) -> None:
    path = root / "edited" / f"{name}.jinja"
    path.parent.mkdir(exist_ok=True)
    try:
        before = oracle.Template(source)
    except oracle.Invalid:
        print(f"left out, as it renders no chat: {name}", file=sys.stderr)
        return
    path.write_bytes(source.encode())
    record(path)
    rng = Random(f"{seed} {name}")
    for label, edited in templates.edits(source, rng, edits):
        path.write_bytes(edited.encode())
        tally.edit("templates", f"{name}: {label}", path, lambda edited=edited: before.difference(edited))
    for label in rng.sample(sorted(templates.FORMATTING), 2):
        if (edited := templates.FORMATTING[label](source, rng)) != source:
            path.write_bytes(edited.encode())
            tally.formatting("templates", f"{name}: {label}", path, lambda edited=edited: before.difference(edited))


def choose_templates(seed: int, most: int) -> dict[str, str]:
    full = ModelFolder(Path(), "smollm").marked(FULL_TEMPLATE)
    corpus = os.environ.get("TOKCHECK_CORPUS")
    files = sorted(Path(corpus, "templates").glob("*.jinja")) if corpus else []
    chosen = Random(seed).sample(files, min(most, len(files)))
    return {"full": full, "chatml": CHATML, "inst": INST_TEMPLATE} | {f.stem: f.read_text("utf-8") for f in chosen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tokenizer-edits", type=int, default=30, help="for each family")
    parser.add_argument("--template-edits", type=int, default=400, help="in all")
    parser.add_argument("--templates", type=int, default=37, help="how many to draw from the corpus")
    arguments = parser.parse_args()
    started, tally = time.perf_counter(), Tally()
    gc.freeze()  # Collections need not walk through transformers.
    with tempfile.TemporaryDirectory() as folder:
        for family in tokenizers.FAMILIES if arguments.tokenizer_edits else ():
            print(f"{time.perf_counter() - started:4.0f} s  {family}", file=sys.stderr)
            try_family(family, Path(folder), arguments.seed, arguments.tokenizer_edits, tally)
        sources = choose_templates(arguments.seed, arguments.templates) if arguments.template_edits else {}
        print(f"{time.perf_counter() - started:4.0f} s  {len(sources)} templates", file=sys.stderr)
        for name, source in sources.items():
            edits = -(-arguments.template_edits // len(sources))
            try_template(name, source, Path(folder), arguments.seed, edits, tally)
    print(tally.report())
    print(f"\nSeed {arguments.seed}, {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
