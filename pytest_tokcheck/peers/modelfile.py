"""An Ollama Modelfile, beside a GGUF file."""

import re
from dataclasses import dataclass
from pathlib import Path

from pytest_tokcheck.core.errors import Unusable, UsageError
from pytest_tokcheck.core.storage import read_user_file

# A quoted value may span lines.
_INSTRUCTION = re.compile(
    r'''^[ \t]*(PARAMETER[ \t]+\w+|\w+)[ \t]+(?:"""(.*?)"""|"(.*?)"[ \t]*$|([^\n]*))''', re.I | re.M | re.S
)
_ACTION = re.compile(r"\{\{(?:(?!\}\}).)*\.Role\s*-?\}\}")


@dataclass(frozen=True)
class Modelfile:
    stop_strings: list[str]
    template: str | None  # in Go's syntax. None where Ollama chooses one, or has a renderer build the prompt.

    def can_write(self, text: str) -> bool:
        return any(text in _ACTION.sub(role, self.template or "") for role in ("user", "assistant"))


def modelfile_in(folder: Path) -> Modelfile | None:
    if not (folder / "Modelfile").is_file():
        return None
    try:
        text = read_user_file(folder / "Modelfile").replace("\r\n", "\n").replace("\r", "\n")
    except UsageError:
        raise Unusable("Modelfile", "cannot be read as UTF-8", "save it as UTF-8") from None
    lines = [(" ".join(name.lower().split()), a or b or c.strip()) for name, a, b, c in _INSTRUCTION.findall(text)]
    last = dict(lines)
    stops = [value for name, value in lines if name == "parameter stop"]
    return Modelfile(stops, None if "renderer" in last else last.get("template"))
