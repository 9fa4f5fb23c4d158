"""An Ollama Modelfile, beside a GGUF file."""

import re
from dataclasses import dataclass
from pathlib import Path

from pytest_tokcheck.core.errors import Unusable, UsageError
from pytest_tokcheck.core.storage import read_user_file

# As Ollama reads it: a quoted value goes on until a line ends in its closing quotes. The last form takes all the rest.
_INSTRUCTION = re.compile(
    r"""\s*(?:\#[^\n]*|((?:PARAMETER|MESSAGE)[ \t]+\w+|[A-Z]+)[ \t]+"""
    r'''(?:"""(.*?)"""[ \t]*$|"(?!"")(.*?)"[ \t]*$|([^\n]*))|([^\n]+))''',
    re.IGNORECASE | re.MULTILINE | re.DOTALL,
)
_ACTION = re.compile(r"\{\{(?:(?!\}\}).)*\.Role\s*-?\}\}")


@dataclass(frozen=True)
class Modelfile:
    stop_strings: list[str]
    template: str | None  # in Go's syntax. None where Ollama chooses one, or has a renderer build the prompt.

    def can_write(self, text: str) -> bool:
        return any(text in _ACTION.sub(role, self.template or "") for role in ("user", "assistant"))


def read_modelfile(path: Path) -> str:
    try:
        return read_user_file(path).replace("\r\n", "\n").replace("\r", "\n")
    except UsageError:
        raise Unusable(path.name, "cannot be read as UTF-8", "save it as UTF-8") from None


def instructions_in(text: str) -> list[tuple[str, str]]:
    """Each with its name in lower case. A line that is none has the name "other"."""
    instructions = []
    for name, in_triple_quotes, in_quotes, bare, other in _INSTRUCTION.findall(text):
        if name:
            kind, *rest = name.split()
            instructions.append((" ".join([kind.lower(), *rest]), in_triple_quotes or in_quotes or bare.strip()))
        elif other.strip():
            instructions.append(("other", other.strip()))
    return instructions


def modelfile_in(folder: Path) -> Modelfile | None:
    if not (folder / "Modelfile").is_file():
        return None
    lines = instructions_in(read_modelfile(folder / "Modelfile"))
    last = dict(lines)
    stops = [value for name, value in lines if name == "parameter stop"]
    return Modelfile(stops, None if "renderer" in last else last.get("template"))
