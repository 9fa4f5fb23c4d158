"""The ways in which a run, or one check, cannot go on."""

from pytest_tokcheck.core.display import printable
from pytest_tokcheck.core.secrets import without_secrets


class UsageError(ValueError):
    """A bad option or setting, or no such model: exit status 4."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class Skip(Exception):
    """A check cannot run. The message says why, and how to turn it on."""


class Unasked(Skip):
    """The check is for something that the user has not named."""

    def __init__(self, what: str, option: str) -> None:
        super().__init__(f"{what}: pass {option}")
        self.option = option.split()[0]


class Inapplicable(Skip):
    """The model has nothing for this check to judge, so there is nothing to turn on."""


class Unusable(Exception):
    """The model's files cannot be had or read."""

    def __init__(self, file: str, problem: str, fix: str, line: int | None = None) -> None:
        super().__init__(f"{file} {problem}")
        self.file = file
        self.fix = fix
        self.line = line

    def as_usage_error(self) -> UsageError:
        return UsageError(printable(f"{self}. {self.fix[0].upper()}{self.fix[1:]}"))


class NotFound(Unusable):
    """No such folder, or the Hub does not hand the model out."""


class RenderError(Exception):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(f"line {line}: {message}" if line else message)
        self.message = message
        self.line = line


class Refused(RenderError):
    """The renderer raised on purpose."""


class Broken(RenderError):
    """The renderer does not parse, or crashed."""


class Runaway(Broken):
    """The renderer passed a limit on time or size."""


def is_a_failure(error: BaseException) -> bool:
    """A panic of Rust code is no Exception. Nor is an interruption, which is no failure."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def first_line(error: BaseException) -> str:
    """Describe another library's exception in one line."""
    lines = without_secrets(str(error)).strip().splitlines()
    said = " ".join(line.strip() for line in lines[: 2 if lines and lines[0].endswith(":") else 1])
    return f"{type(error).__name__}: {said[:300]}" if said else type(error).__name__


def backtracking_in(error: BaseException) -> Unusable | None:
    """The tokenizers library panics when its regex engine gives up, wherever a text is encoded."""
    if "retry-limit-in-" not in str(error):
        return None
    fix = "restore the pattern under pre_tokenizer or normalizer, or remove its nested repeats, such as (a+)+"
    return Unusable("tokenizer.json", "has a pattern that backtracks without end, so encoding some texts crashes", fix)
