"""The kinds of fault that checks declare, and one fault of a kind with its evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatch
from typing import Any, Literal

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.results import LEVELS, Edit, Level, slug

Effect = Literal["", "refuses", "drops", "garbles", "crashes"]


@dataclass(frozen=True, eq=False)
class Kind:
    """Call it with the evidence, and with a value for each {field} of its texts, to get a fault."""

    checks: tuple[str, ...]
    level: Level  # at worst
    # Users accept findings by this, so it never changes, and a failure does not share it with a warning.
    key: str
    summary: str
    cause: str = ""  # These two stand here unless they depend on what was found.
    fix: str = ""
    # The kinds, as CHECK/KEY, under which the same cause may have been reported already.
    same_as: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()  # If it harms only these, it is a note unless one is in use.
    effect: Effect = ""  # on the request, for the table of what a template takes
    needs: str = ""  # the feature of a template without which it is a note
    urgent: bool = False  # a note that says what the run rests on, or that a common way of calling goes wrong
    family: str = ""  # Warnings of one family have one cause.

    def __call__(self, *, level: Level = "fail", fix: str | Edit = "", **given: Any) -> "Fault":
        """`level` can only lower the kind's."""
        own = {name: given.pop(name) for name in _OF_A_FAULT & given.keys()}
        if isinstance(fix, Edit):
            own["edits"] = (fix,)
        defaults: dict[str, Any] = {"same_as": self.same_as, "runtimes": self.runtimes, "needs": self.needs}
        return Fault(self, given, max(self.level, level, key=LEVELS.index), fix=str(fix), **defaults | own)

    def is_of(self, check_id: str) -> bool:
        return any(fnmatch(check_id, pattern) for pattern in self.checks)


@dataclass(frozen=True)
class Fault:
    """What a check has found. The engine makes a finding of it, in the words that fit the model."""

    kind: Kind
    fields: Mapping[str, Any]
    level: Level
    cause: str = ""
    fix: str = ""
    edits: Sequence[Edit] = ()  # the fix as data, where there is one safe way to make it
    chat: Chat | None = None  # that shows it
    request: Mapping[str, Any] | None = None  # where that is not the chat's own
    input: str = ""
    expected: str = ""
    actual: str = ""
    # What to call input, expected and actual when printed. An empty label hides its row.
    labels: tuple[str, str, str] = ("input", "expected", "actual")
    file: str = ""
    line: int | None = None
    source: str = ""  # the text of that line, where the file's own line is not it
    same_as: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()
    only_when: str = ""  # the end of the summary: what it takes for the fault to show
    key_suffix: str = ""  # and of the key
    accepted_as: tuple[str, ...] = ()  # Stored settings accept it by any of these keys too,
    covers: tuple[str, ...] = ()  # and by all of these together.
    shape: str | None = None  # of the request, for the table of what a template takes
    # A law says these three.
    at: int | None = None  # in the prompt
    place: str = ""  # Faults of one kind in one place are one, whatever the request.
    needs: str = ""

    @property
    def key(self) -> str:
        return slug(f"{self.kind.key.format_map(self.fields)} {self.key_suffix}")

    def text(self, name: Literal["summary", "cause", "fix"]) -> str:
        declared: str = getattr(self.kind, name)
        return getattr(self, name, "") or declared.format_map(self.fields)


_OF_A_FAULT = {each.name for each in fields(Fault)} - {"kind", "fields", "level", "fix"}
KINDS: list[Kind] = []


class Kinds:
    """Declares the kinds of some checks. A check's id may hold a `*`."""

    def __init__(self, *checks: str) -> None:
        self._checks = checks

    def declare(self, level: Level, key: str, summary: str, cause: str = "", fix: str = "", **more: Any) -> Kind:
        KINDS.append(Kind(self._checks, level, key, summary, cause, fix, **more))
        return KINDS[-1]

    def fail(self, key: str, summary: str, cause: str = "", fix: str = "", **more: Any) -> Kind:
        return self.declare("fail", key, summary, cause, fix, **more)

    def warn(self, key: str, summary: str, cause: str = "", fix: str = "", **more: Any) -> Kind:
        return self.declare("warn", key, summary, cause, fix, **more)

    def note(self, key: str, summary: str, cause: str = "", fix: str = "", **more: Any) -> Kind:
        return self.declare("note", key, summary, cause, fix, **more)
