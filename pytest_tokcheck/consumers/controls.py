"""A control shows that a dry run's fault lies in the files: with one value changed, the same run passes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.core.results import Edit

Configs = Mapping[str, dict[str, Any]]  # by file name
ABSENT: Any = object()
_MOST_TRIES = 60


@dataclass(frozen=True)
class Change:
    file: str
    path: tuple[str, ...]
    value: Any = ABSENT
    is_the_fix: bool = False  # Otherwise it shows which value is at fault, and another may be the right one.

    def __str__(self) -> str:
        if self.value is ABSENT:
            return f'in {self.file}, correct or remove "{self.name}"'
        return str(Edit(self.file, self.path, self.value))

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def edits(self) -> tuple[Edit, ...]:
        return (Edit(self.file, self.path, self.value),) if self.is_the_fix else ()

    def applied_to(self, configs: Configs) -> Configs:
        section = changed = deepcopy(configs.get(self.file, {}))
        for key in self.path[:-1]:
            section = section.setdefault(key, {})
        if self.value is ABSENT:
            del section[self.path[-1]]
        else:
            section[self.path[-1]] = self.value
        return {**configs, self.file: changed}

    def blame(self, configs: Configs) -> str:
        """A sentence."""
        now = dict(values_in(configs.get(self.file, {}))).get(self.path, ABSENT)
        said = "is not set" if now is ABSENT else f"is {quote(now)[:80]}"
        control = "Without it" if self.value is ABSENT else f"With {quote(self.value)[:80]}"
        return f"{self.name} in {self.file} {said}. {control}, the same run passes."


def values_in(section: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """An inner value comes before the section that holds it."""
    for key, value in section.items():
        if isinstance(value, dict) and len(value) < 200 and len(path) < 4:
            yield from values_in(value, (*path, key))
        yield (*path, key), value


def removals(configs: Configs, *files: str, said: object = "") -> list[Change]:
    changes = [Change(file, path) for file in files for path, _ in values_in(configs.get(file, {}))]
    changes = [each for each in changes if each.path[-1] not in ("model_type", "architectures")]
    changes = [each for each in changes if not each.path[-1].endswith("_config") and "label" not in str(each.path[:-1])]
    return by_mention(changes, said)


def by_mention(changes: list[Change], said: object) -> list[Change]:
    """In the order in which an error names their keys, and then the others."""
    return sorted(changes, key=lambda each: len(str(said).partition(each.path[-1])[0]))


def error_of(trial: Callable[..., object], *arguments: Any) -> Exception | None:
    """Raises Skip if the trial needs what this machine lacks."""
    try:
        trial(*arguments)
    except Skip:
        raise
    except Exception as error:
        if isinstance(error, ImportError | MemoryError) or "cuda" in str(error).lower():
            raise Skip(f"the dry run needs what is not here: {first_line(error)}") from None
        return error.with_traceback(None)
    return None


def control(configs: Configs, changes: Iterable[Change], passes: Callable[[Configs], object]) -> Change | None:
    """The first change under which `passes` gives a true value, and does not raise."""
    for change in islice(changes, _MOST_TRIES):
        try:
            if passes(change.applied_to(configs)):
                return change
        except Exception:
            continue
    return None
