"""Other implementations of a model's tokenizer: one small adapter for each, behind the interface of `peer.py`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pytest_tokcheck.backends.sentencepiece import is_tiktoken
from pytest_tokcheck.checkpoint.folder import MISTRAL_FILES, inspect_file
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.views import RAW
from pytest_tokcheck.core.errors import Skip, Unusable, first_line
from pytest_tokcheck.peers.folder import OtherFolder, open_tokenizer_file
from pytest_tokcheck.peers.gguf import Gguf
from pytest_tokcheck.peers.keras import Keras
from pytest_tokcheck.peers.mistral import MistralCommon
from pytest_tokcheck.peers.modelfile import modelfile_in
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.peers.sentencepiece import SentencePiece


@dataclass
class Peers:
    opened: list[Peer] = field(default_factory=list)
    damaged: list[tuple[Unusable, bool]] = field(default_factory=list)  # and whether the user asked for it
    skipped: list[str] = field(default_factory=list)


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
    for name, asked, open_peer in _candidates(model):
        try:
            peers.opened.append(open_peer())
        except Skip as skip:
            peers.skipped.append(str(skip))
        except Unusable as damage:
            peers.damaged.append((damage, asked))
        except Exception as error:
            problem = f"cannot be read ({first_line(error)})"
            peers.damaged.append((Unusable(name, problem, "restore it, or export it again"), asked))
    return peers


def _candidates(model: Model) -> Iterator[tuple[str, bool, Callable[[], Peer]]]:
    folder = model.files.tokenizer_folder
    versioned = folder.matching(*MISTRAL_FILES)
    # A Hub model's GGUF files are large, and are not fetched.
    ggufs = [] if folder.repo or model.files.gguf else folder.ggufs
    own = [*(versioned or folder.matching("*.model")), *ggufs[:1]] if not model.tokenizer.is_table else ggufs[:1]
    if model.files.gguf and (folder.root / "Modelfile").is_file():
        yield "Modelfile", False, partial(_Ollama, model)
    given = [target for target in model.options.against if isinstance(target, Path)]
    for path in (folder.root / name for name in own):
        if path not in given:
            yield path.name, False, partial(_open_file, path, own=True)
    for target in model.options.against:
        if isinstance(target, str):
            yield f"keras:{target}", True, partial(Keras, target)
        elif target.is_dir():
            yield target.name, True, partial(OtherFolder, target, model)
        else:
            yield target.name, True, partial(_open_file, target, own=False)


def _open_file(path: Path, *, own: bool) -> Peer:
    try:
        inspect_file(path, path.name)
    except Unusable as stand_in:
        if own and path.suffix == ".gguf":  # a clone without its large files
            raise Skip(str(stand_in)) from None
        raise
    if path.suffix.lower() == ".gguf":
        return Gguf(path)
    if path.name == RAW:
        return open_tokenizer_file(path)
    if path.suffix == ".json" or ".model.v" in path.name:
        return MistralCommon(path, own=own)
    if is_tiktoken(path):
        raise Skip(f"{path.name} is a tiktoken file, which does not hold its split pattern")
    return SentencePiece(path, own=own)
