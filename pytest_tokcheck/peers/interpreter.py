"""The same folder, as the libraries of another Python load it."""

import inspect
import json
import os
import subprocess
import weakref
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pytest_tokcheck.backends import other_python
from pytest_tokcheck.backends.loader import transformers_version
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Broken, Refused, Skip, Unusable
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.template.sandbox import FROZEN_TIME

# With -c, the current folder comes first on the path, and the user may not trust it.
_PRELUDE = "import sys; sys.path[:] = filter(None, sys.path); exec(sys.argv[1])"


class _Raised(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(f"{kind}: {message.strip().partition(chr(10))[0][:300]}")
        self.kind = kind


class Interpreter(Peer):
    split_advice = "name the tokenizer class that both versions read alike, such as PreTrainedTokenizerFast"

    def __init__(self, python: Path, model: Model) -> None:
        if model.files.gguf or model.files.is_bare_template:
            raise Skip("another Python is compared on a folder of transformers")
        self._python, self._model, trust = python, model, model.options.trust_remote_code
        ours = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        self._process = subprocess.Popen(
            [python, "-c", _PRELUDE, inspect.getsource(other_python)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=ours | ({} if trust else {"HF_HUB_OFFLINE": "1"}),
            text=True,
        )
        weakref.finalize(self, _end, self._process)
        try:
            self.version = self.ask("version", trust)
        except _Raised as error:
            raise Skip(f"{python} cannot import transformers ({error})") from None
        self.name = f"transformers {self.version}" + " (the other)" * (self.version == transformers_version())
        try:
            facts = self.ask("load", str(model.files.tokenizer_folder.root.absolute()), trust)
        except _Raised as error:
            fix = "correct what the message names, or keep to one version of transformers"
            raise Unusable(self.name, f"cannot load the tokenizer ({error})", fix) from None
        self.tokens, self.hidden = dict(facts["tokens"]), frozenset(facts["hidden"])
        self.prefix, self.suffix = facts["prefix"], facts["suffix"]
        self.stop_ids = list(model.stops.ids)  # parity.configs compares how each version reads them.
        self.has_chats, self._has_template = model.chat.has_template, facts["has_template"]

    def ask(self, name: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps([name, arguments], default=str), file=self._process.stdin, flush=True)
            answer = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            raise Skip(f"{self._python} ended without an answer: it must be a Python that has transformers") from None
        if "error" in answer:
            raise _Raised(answer["error"], answer["message"])
        return answer["value"]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.ask("encode", list(texts)))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.ask("decode", list(ids)))

    def renderer(self, like: Renderer) -> Renderer | None:
        template = self._model.files.templates[0].sources["default"] if self._model.options.template else None
        return _Prompts(self, like, template) if self._has_template or template else None


class _Prompts(Renderer):
    def __init__(self, peer: Interpreter, like: Renderer, template: str | None) -> None:
        self._peer, self._like, self._template = peer, like, template
        self.name, self.file, self.tokens, self.arguments = peer.name, like.file, like.tokens, like.arguments

    def prepare(self, chat: Chat, route: Any = "transformers", *, adapt: bool = True) -> Chat:
        """That version makes its own conversions."""
        return self._like.prepare(chat, "transformers-4", adapt=adapt)

    def render_as_is(self, chat: Chat, *, now: datetime | None = None) -> str:
        options = {"chat_template": self._template, **self.arguments, **chat.arguments, "tools": chat.tools}
        options |= {"add_generation_prompt": chat.add_generation_prompt, "continue_final_message": chat.continues}
        try:
            return str(self._peer.ask("render", list(chat.messages), options, (now or FROZEN_TIME).isoformat()))
        except _Raised as error:
            raise (Refused if error.kind == "TemplateError" else Broken)(str(error)) from None


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()
