"""Other implementations of a model's tokenizer: one small adapter for each, behind the interface of `peer.py`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pytest_tokcheck.backends.sentencepiece import is_tiktoken
from pytest_tokcheck.config.values import Python
from pytest_tokcheck.core.errors import Skip, Unusable, first_line
from pytest_tokcheck.files.folder import MISTRAL_FILES, Folder, inspect_file
from pytest_tokcheck.files.modelfile import modelfile_in
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.peers.folder import OtherFolder, open_tokenizer_file
from pytest_tokcheck.peers.gguf import Gguf
from pytest_tokcheck.peers.interpreter import Interpreter
from pytest_tokcheck.peers.keras import Keras
from pytest_tokcheck.peers.mistral import MistralCommon
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.peers.sentencepiece import SentencePiece
from pytest_tokcheck.tokenizing.views import RAW


@dataclass
class Peers:
    opened: list[Peer] = field(default_factory=list)
    damaged: list[tuple[Unusable, bool]] = field(default_factory=list)  # and whether it has to be checked
    skipped: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # by name: why one that has to be checked is not


class _Candidate(NamedTuple):
    name: str
    is_required: bool  # The user named it, or it is a GGUF file of the folder.
    open: Callable[[], Peer | None]  # None for one that is like an earlier one


class _Ollama(Peer):
    """What a Modelfile makes of the GGUF file that is the model."""

    name = "the Modelfile"

    def __init__(self, model: Model) -> None:
        self.stop_ids = list(model.stops.ids)
        self.modelfile = modelfile_in(model.files.folder.root)


def peers_of(model: Model) -> Peers:
    return model.once(_open_all)


def _open_all(model: Model) -> Peers:
    peers = Peers()
    for name, is_required, open_peer in _candidates(model):
        try:
            peers.opened += filter(None, [open_peer()])
        except Skip as skip:
            peers.skipped.append(str(skip))
            if is_required:
                peers.left_out[name] = str(skip)
        except Unusable as damage:
            peers.damaged.append((damage, is_required))
        except Exception as error:
            problem = f"cannot be read ({first_line(error)})"
            peers.damaged.append((Unusable(name, problem, "restore it, or export it again"), is_required))
    return peers


def _candidates(model: Model) -> Iterator[_Candidate]:
    folder = model.files.tokenizer_folder
    given = [target for target in model.options.against if isinstance(target, Path)]
    if model.files.gguf and (folder.root / "Modelfile").is_file():
        yield _Candidate("Modelfile", False, partial(_Ollama, model))
    for name in () if model.tokenizer.is_table else folder.matching(*MISTRAL_FILES) or folder.matching("*.model"):
        if folder.root / name not in given:
            yield _Candidate(name, False, partial(_open_file, folder.root / name, own=True))
    seen: list[dict[str, Any]] = []
    for name in () if model.files.gguf else folder.ggufs:
        if folder.root / name not in given:
            yield _Candidate(name, True, partial(_open_new_gguf, folder, name, seen))
    for target in model.options.against:
        if isinstance(target, Python):
            yield _Candidate(f"python:{target.path}", True, partial(Interpreter, target.path, model))
        elif isinstance(target, str):
            yield _Candidate(f"keras:{target}", True, partial(Keras, target))
        elif target.is_dir():
            yield _Candidate(target.name, True, partial(OtherFolder, target, model))
        else:
            yield _Candidate(target.name, True, partial(_open_file, target, own=False))


def _open_new_gguf(folder: Folder, name: str, seen: list[dict[str, Any]]) -> Peer | None:
    """The quantizations of one model mostly hold the same tokenizer."""
    file = folder.gguf(name)
    tokenizer = {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    if tokenizer in seen:
        return None
    seen.append(tokenizer)
    return Gguf(file, folder.root)


def _open_file(path: Path, *, own: bool) -> Peer:
    inspect_file(path, path.name)
    if path.suffix.lower() == ".gguf":
        return Gguf(Folder(path.parent, [path.name]).gguf(path.name), path.parent)
    if path.name == RAW:
        return open_tokenizer_file(path)
    if path.suffix == ".json" or ".model.v" in path.name:
        return MistralCommon(path, own=own)
    if is_tiktoken(path):
        raise Skip(f"{path.name} is a tiktoken file, which does not hold its split pattern")
    return SentencePiece(path, own=own)
