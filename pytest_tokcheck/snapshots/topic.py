"""A topic is one snapshot file: which inputs to record, and how to observe a model on recorded inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_tokcheck.comparison import Difference, differences, one_by_one
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.snapshots.document import Section, changed_lines
from pytest_tokcheck.tokenizing.views import LOADED, RAW, View


class BadInput(Exception):
    """A recorded input is not of the form that its topic writes."""


@dataclass(frozen=True)
class Topic:
    name: str
    subject: str  # for a sentence: "<subject> changed"
    applies: Callable[[Model], object]  # raises Skip for a model that has nothing to record here
    inputs: Callable[[Model], list[Section]]  # sections without lines
    observe: Callable[[Model, list[Section]], list[Section]]
    # The titles that the settings ask for, which a baseline ought to have.
    wanted: Callable[[Model], list[str]] = lambda _: []
    fold: Callable[[list[Section]], list[Section]] = lambda sections: sections  # for writing the file
    # What more can be said of a section's changed lines, from those that were recorded and those of now.
    explain: Callable[[Model, list[str], list[str]], list[str]] = lambda *_: []

    def changes(self, recorded: list[Section], model: Model) -> list[Difference[Section, list[str]]]:
        """Each section whose lines the model no longer gives."""

        def observed(sections: Sequence[Section]) -> list[list[str]]:
            return [section.lines for section in self.observe(model, list(sections))]

        return differences(recorded, [one_by_one(lambda section: section.lines)], observed)


def has_tokenizer(model: Model) -> object:
    return model.tokenizer.encoders


def in_each_view(views: Sequence[View], lines_of: Callable[[View], list[str]]) -> list[str]:
    """Lines on which the views agree stand once. The others stand for each view, behind its name."""
    answers = [lines_of(view) for view in views]
    shared = set(answers[0]).intersection(*answers[1:])
    lines = []
    for view, answer in zip(views, answers, strict=True):
        lines += [
            line if line in shared else f"{view.name}: {line}"
            for line in answer
            if view is views[0] or line not in shared
        ]
    return lines


def changed_in_views(old: list[str], new: list[str]) -> tuple[list[str], list[str]]:
    """The lines that went and came. Where the views have parted or met, the one that is as it was is left out."""

    def of_view(lines: list[str], name: str, other: str) -> list[str]:
        return [line.removeprefix(f"{name}: ") for line in lines if not line.startswith(f"{other}: ")]

    if not any(line.startswith((f"{LOADED}: ", f"{RAW}: ")) for line in (*old, *new)):
        return changed_lines(old, new)
    changes = {}
    for name, other in ((LOADED, RAW), (RAW, LOADED)):
        before, after = (dict.fromkeys(of_view(lines, name, other)) for lines in (old, new))
        changes[name] = [line for line in before if line not in after], [line for line in after if line not in before]
    if changes[LOADED] == changes[RAW]:
        return changes[RAW] if any(changes[RAW]) else changed_lines(old, new)
    went, came = ([f"{name}: {line}" for name, sides in changes.items() for line in sides[n]] for n in (0, 1))
    return went, came


def only_input(section: Section, **types: type) -> dict[str, Any]:
    """A section's one input: an object with these keys and types."""
    value = section.inputs[0] if len(section.inputs) == 1 else None
    if not isinstance(value, dict) or not all(isinstance(value.get(key), kind) for key, kind in types.items()):
        raise BadInput(section.title)
    return value
