"""One model under test, as a few lazy parts. A part that the model does not have raises Skip."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pytest_tokcheck.backends.loader import transformers_version
from pytest_tokcheck.config.options import Options
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.errors import Inapplicable, Skip, Unusable
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.files.config import Config, Kind
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.files.tensors import ADAPTER_FILE
from pytest_tokcheck.model.chat import ModelChat
from pytest_tokcheck.model.in_memory import WeightsInMemory
from pytest_tokcheck.model.stops import Stops
from pytest_tokcheck.model.weights import Weights
from pytest_tokcheck.tokenizing.loading import inspect_folder
from pytest_tokcheck.tokenizing.tokenizer import Tokenizer

_T = TypeVar("_T")


class Model:
    def __init__(self, source: Source, options: Options, files: Files | None = None) -> None:
        self.source = source
        self.options = options
        self.files = files or Files(source, options)
        self.tokenizer = Tokenizer(self.files)
        self.chat = ModelChat(self.files, self.tokenizer)
        self._derived: dict[Callable[..., Any], Any] = {}

    @property
    def config(self) -> Config:
        return self.files.config

    @lazy
    def runtimes(self) -> frozenset[str]:
        """Where the model will run."""
        found = set(self.options.runtime or ("transformers", "vllm"))
        if self.options.endpoint:
            found.add(self.options.endpoint[0])
        with suppress(Unusable):
            if self.files.gguf or self.files.given.ggufs:
                found.add("llamacpp")
            if "Modelfile" in self.files.given:
                found.add("ollama")
        if "transformers" in found and transformers_version().startswith("4."):
            found.add("transformers-4")
        return frozenset(found)

    @lazy
    def stops(self) -> Stops:
        """Those of the runtime that the folder is for."""
        field = self.config.genai_stop_ids if self.config.is_only_for_genai else None
        return Stops(self.config, self.tokenizer, self.chat, field)

    @lazy
    def stops_of_each_runtime(self) -> list[Stops]:
        field = None if self.config.is_only_for_genai else self.config.genai_stop_ids
        return [self.stops, Stops(self.config, self.tokenizer, self.chat, field)] if field else [self.stops]

    @lazy
    def weights(self) -> Weights:
        if self.source.objects and self.source.objects.weights is not None:
            return WeightsInMemory(self.files, self.tokenizer, self.source.objects.weights)
        return Weights(self.files, self.tokenizer)

    @lazy
    def base(self) -> "Model":
        """The model that this one derives from."""
        files = self.files.base
        return Model(files.source, files.options, files)

    @lazy
    def kind(self) -> Kind:
        if (declared := self.config.declared_kind) != "unknown":
            return declared
        if self.files.templates or self.source.served:
            return "causal"
        is_encoder = self.tokenizer.view.algorithm == "WordPiece" or "cls_token" in self.tokenizer.special_tokens
        return "encoder" if is_encoder else "unknown"

    @lazy
    def embedding_rows(self) -> tuple[int, str]:
        """How many there are, and what says so."""
        if self.files.is_adapter and ADAPTER_FILE in self.files.folder:
            raise Inapplicable("an adapter may bring embedding rows of its own: see generate.adapter")
        with suppress(Skip):
            if table := self.weights.tensors.embeddings:
                return table.shape[0], f"{table.name} in {table.file}"
        if declared := self.config.number("vocab_size"):
            return declared.value, str(declared)
        raise Skip("neither weights nor config.json give the size of the embedding table")

    def require_intact(self) -> None:
        """Raise Unusable if a file is damaged or the tokenizer does not load."""
        self.once(_inspect)

    def once(self, derive: Callable[..., _T], *arguments: Any) -> _T:
        """`derive(model, *arguments)`, kept for as long as the model is: what several checks share."""
        if derive not in self._derived:
            self._derived[derive] = derive(self, *arguments)
        value: _T = self._derived[derive]
        return value

    def take_over(self, twin: "Model") -> None:
        """Keep what a model with the same fingerprint has loaded and rendered, and let its weights go."""
        self.tokenizer, self.chat = twin.tokenizer, twin.chat
        twin.close()

    def close(self) -> None:
        if "weights" in vars(self):
            self.weights.close()


def _inspect(model: Model) -> None:
    with suppress(Skip):
        inspect_folder(model.files.folder)
        model.files.templates  # noqa: B018 (before the loader, whose error would not name the file)
        model.tokenizer.require_vocabulary()
        model.chat.renderers  # noqa: B018 (Each may read a file of its own.)
