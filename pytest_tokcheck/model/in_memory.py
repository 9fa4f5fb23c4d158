"""A tokenizer and a model in memory. The checks see copies of them, and the small files that saving would write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_tokcheck.backends.devices import Placement
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.backends.torch_model import TorchModel
from pytest_tokcheck.config.sources import Objects, Source
from pytest_tokcheck.core.errors import Skip, UsageError, first_line
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.files.config import GENERATION
from pytest_tokcheck.files.model_files import Files
from pytest_tokcheck.files.tensors import Tensor, Tensors
from pytest_tokcheck.model.weights import Weights
from pytest_tokcheck.tokenizing.tokenizer import Tokenizer

_TYPES = {"torch.float64": "F64", "torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}


@contextmanager
def source_of(tokenizer: Any, weights: Any, trainer: Any = None) -> Iterator[Source]:
    if not all(hasattr(tokenizer, name) for name in ("save_pretrained", "apply_chat_template", "get_vocab")):
        kind = type(tokenizer).__name__
        raise UsageError(f"the model must be a folder, a Hub id or a transformers tokenizer, not a {kind}.")
    if weights is not None and not all(hasattr(weights, name) for name in ("config", "get_input_embeddings")):
        raise UsageError(f"weights must be a transformers or PEFT model, not a {type(weights).__name__}.")
    with scratch_folder() as scratch:
        try:
            with quiet():
                deepcopy(tokenizer).save_pretrained(scratch)
                if weights is not None:
                    _save_configs(weights, scratch)
        except Exception as error:
            raise UsageError(f"the objects cannot be saved, so they cannot be pushed: {first_line(error)}") from error
        label = f"{getattr(tokenizer, 'name_or_path', '') or type(tokenizer).__name__} (in memory)"
        yield Source(label, "model", scratch, objects=Objects(tokenizer, weights, trainer))


def _unwrapped(weights: Any) -> Any:
    return weights.get_base_model() if hasattr(weights, "get_base_model") else weights


def _save_configs(weights: Any, folder: Path) -> None:
    model = _unwrapped(weights)
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.to_json_file(folder / "config.json")
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / GENERATION)


@dataclass(frozen=True)
class _Parameter(Tensor):
    module: Any = field(repr=False)

    def rows(self, indexes: Sequence[int]) -> Any:
        weight = self.module.weight
        if self.dtype not in _TYPES.values() or weight.is_meta:
            raise Skip(f"{self.name} is quantized, or is not in memory")
        if any("lora_" in name for name, _ in self.module.named_parameters()):
            raise Skip(f"LoRA changes the rows of {self.name}")
        return weight.detach()[list(indexes)].cpu().double().numpy()


class _Parameters(Tensors):
    """Only the embeddings and the head. A tied head is not stored."""

    def __init__(self, model: Any) -> None:
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        tied = head is None or head.weight is embeddings.weight
        self._tables = {
            name: _Parameter("memory", name, tuple(m.weight.shape), _TYPES.get(str(m.weight.dtype), "other"), m)
            for name, m in {"embed_tokens.weight": embeddings, **({} if tied else {"lm_head.weight": head})}.items()
        }

    @property
    def names(self) -> list[str]:
        return list(self._tables)

    def get(self, name: str) -> Tensor | None:
        return self._tables.get(name)


class WeightsInMemory(Weights):
    def __init__(self, files: Files, tokenizer: Tokenizer, model: Any) -> None:
        super().__init__(files, tokenizer)
        self._model = model

    @lazy
    def tensors(self) -> Tensors:
        return _Parameters(self._model)

    def require_present(self) -> None:
        if not hasattr(self._model, "generate"):
            raise Skip(f"a {type(self._model).__name__} cannot generate")
        if any(parameter.is_meta for parameter in self._model.get_input_embeddings().parameters()):
            raise Skip("the weights are on the meta device, and hold no values")

    def _place(self) -> Placement:
        return Placement(str(self._model.get_input_embeddings().weight.device))

    def _load(self, progress: Callable[[str], None]) -> TorchModel:
        self.place()
        return TorchModel(self._model, self._files.config.declared_kind == "seq2seq")
