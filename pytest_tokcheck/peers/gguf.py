"""A GGUF file's metadata, with ids from llama.cpp where it is installed, and an Ollama Modelfile beside it."""

import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Skip, Unusable, first_line
from pytest_tokcheck.core.storage import read_user_file
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.template.renderer import Template, TemplateFile

_UNKNOWN, _CONTROL = 2, 3  # of llama.cpp's token types
_PROGRAM = "llama-tokenize"


class Gguf(Peer):
    has_chats = True

    def __init__(self, path: Path) -> None:
        need("gguf", "gguf")
        from gguf import GGUFReader

        self.name, self._path = path.name, path
        reader = GGUFReader(path)  # It maps the file, and reads no tensor.

        def value(key: str) -> Any:
            field = reader.get_field(f"tokenizer.{key}")
            return field and field.contents()

        if not (tokens := value("ggml.tokens")):
            raise Unusable(path.name, "holds no tokenizer", "give the model's own file, or its first shard")
        self.tokens = dict(enumerate(tokens))
        self.merges = value("ggml.merges") or None
        self.hidden = frozenset(
            n for n, kind in enumerate(value("ggml.token_type") or ()) if kind in (_UNKNOWN, _CONTROL)
        )
        bos, eos = value("ggml.bos_token_id"), value("ggml.eos_token_id")
        # Without a flag, llama.cpp decides by the kind of vocabulary.
        adds_bos, adds_eos = value("ggml.add_bos_token"), value("ggml.add_eos_token")
        self.prefix = None if adds_bos is None or bos is None else [bos] * adds_bos
        self.suffix = None if adds_eos is None or eos is None else [eos] * adds_eos
        self.stop_ids = [n for n in (eos, value("ggml.eot_token_id"), value("ggml.eom_token_id")) if n is not None]
        self._source = value("chat_template")
        self._separator = next((n for n in (bos, eos, *sorted(self.hidden)) if n in self.hidden), None)
        if not shutil.which(_PROGRAM) or self._separator is None:
            self.encodes = f"ids from {path.name} need llama.cpp's {_PROGRAM} on PATH"
        else:
            self._probe()
        if value("ggml.model") == "gpt2":
            named = value("ggml.pre")
            self.split_advice = f"correct its tokenizer.ggml.pre, which is {quote(named) if named else 'missing'}"
        if (modelfile := path.with_name("Modelfile")).is_file():
            lines = re.findall(r'(?im)^\s*PARAMETER\s+stop\s+("""[\s\S]*?"""|"[^"]*"|.+)', read_user_file(modelfile))
            self.stop_strings = [line.strip().strip('"') for line in lines]

    def _probe(self) -> None:
        try:
            bare = self._run("Hello")
            wrapped = self._run("Hello", special=True) if self.prefix is None else []
        except Skip as skip:
            self.encodes = self.refusal = str(skip)
            return
        if bare and bare[0] in wrapped:
            self.prefix = wrapped[: wrapped.index(bare[0])]

    def template(self, like: Template) -> Template | None:
        return (
            Template(TemplateFile(self.name, {"default": self._source}), like.tokens, like.arguments)
            if self._source
            else None
        )

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """One process for all texts. llama.cpp encodes each stretch between two special tokens as a text of its own."""
        assert self.tokens and self._separator is not None
        separator = self.tokens[self._separator]
        joined: list[list[int]] = [[]]
        for token_id in self._run("".join(text + separator for text in texts if separator not in text)):
            joined.append([]) if token_id == self._separator else joined[-1].append(token_id)
        if len(joined) != sum(separator not in text for text in texts) + 1:
            return [self._run(text) for text in texts[:200]]  # Some text encodes as the separator, such as <unk>.
        rest = iter(joined)
        return [self._run(text) if separator in text else next(rest) for text in texts]

    def _run(self, text: str, *, special: bool = False) -> list[int]:
        command = [
            _PROGRAM,
            "--model",
            str(self._path),
            "--stdin",
            "--ids",
            "--no-escape",
            *["--no-bos"] * (not special),
        ]
        try:
            done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120, check=True)
            return list(json.loads(done.stdout.splitlines()[-1]))
        except subprocess.CalledProcessError as error:
            said = re.search(r"error loading model[^:\n]*: (.+)", error.stderr.decode(errors="replace"))
            why = said[1] if said else f"exit status {error.returncode}"
        except (subprocess.SubprocessError, OSError, ValueError, IndexError) as error:
            why = first_line(error)
        raise Skip(f"{_PROGRAM} cannot tokenize with {self.name} ({why[:200]})")
