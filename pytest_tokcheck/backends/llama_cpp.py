"""Ids from llama.cpp, through its `llama-tokenize`."""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_tokcheck.core.errors import Skip, first_line

PROGRAM = "llama-tokenize"


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


class LlamaCpp:
    """Each call starts a process that reads the vocabulary, so texts go in batches. Raises Skip."""

    def __init__(self, path: Path, separators: Mapping[int, str]) -> None:
        """`separators` are special tokens, by id."""
        self._path = path
        self._separators = separators

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """llama.cpp encodes each stretch between two special tokens as a text of its own."""
        whole = "".join(texts)
        for separator_id, separator in [(n, text) for n, text in self._separators.items() if text not in whole][:3]:
            parts: list[list[int]] = [[]]
            for token_id in self.encode("".join(text + separator for text in texts)):
                parts.append([]) if token_id == separator_id else parts[-1].append(token_id)
            if len(parts) == len(texts) + 1:  # Else some text encodes as the separator, such as <unk>.
                return parts[:-1]
        if len(texts) < 2:
            return [self.encode(text) for text in texts]
        if not self._separators and len(texts) > 200:
            raise Skip(f"{self._path.name} has no special token by which {PROGRAM} could take many texts at once")
        return self.encode_all(texts[: len(texts) // 2]) + self.encode_all(texts[len(texts) // 2 :])

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        command = [PROGRAM, "--model", str(self._path), "--stdin", "--ids", "--no-escape"]
        command += [] if special else ["--no-bos"]
        try:
            done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120, check=True)
            return list(json.loads(done.stdout.splitlines()[-1]))
        except subprocess.CalledProcessError as error:
            said = re.search(r"error loading model[^:\n]*: (.+)", error.stderr.decode(errors="replace"))
            why = said[1] if said else f"exit status {error.returncode}"
        except (subprocess.SubprocessError, OSError, ValueError, IndexError) as error:
            why = first_line(error)
        raise Skip(f"{PROGRAM} cannot tokenize with {self._path.name} ({why[:200]})")
