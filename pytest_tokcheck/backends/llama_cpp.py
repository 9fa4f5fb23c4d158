"""Ids from llama.cpp, and what its loader says of a file."""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_tokcheck.core.errors import Skip, first_line

PROGRAM = "llama-tokenize"
LOADER = "llama-fit-params"


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


def can_load() -> bool:
    return shutil.which(LOADER) is not None


def loading_error(path: Path) -> str | None:
    """That program loads a model without reading or allocating its tensors."""
    command = [LOADER, "--model", str(path), "--ctx-size", "256", "--verbose"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=False)
    except (subprocess.SubprocessError, OSError) as error:
        raise Skip(f"{LOADER} does not run ({first_line(error)})") from None
    log = done.stderr.decode(errors="replace")
    said = re.search(r"error loading model[^:\n]*: (.+)|(GGML_ASSERT.+)|gguf_init_from_file\w*: (.+)", log)
    if done.returncode and not said:
        raise Skip(f"{LOADER} ends with the status {done.returncode}, and does not say why")
    return " ".join(said[said.lastindex or 0].split())[:300] if said and done.returncode else None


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
