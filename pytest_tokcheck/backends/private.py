"""Every use of what another library does not promise. tests/test_private.py tells when one of them changes."""

import copy
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def turn_word_cache_off(backend: Any) -> None:
    """The threads of `tokenizers` keep a model's cached words for ever, some megabytes for each model."""
    if resize := getattr(backend.model, "_resize_cache", None):
        resize(0)


def spec_of(part: Any) -> Any:
    """The JSON of a tokenizer's normalizer, pre-tokenizer, post-processor or decoder."""
    return None if part is None else json.loads(part.__getstate__())


def is_same_model(first: Any, second: Any) -> bool:
    """Whether two tokenizers have the same vocabulary, merges and settings of their algorithm."""
    return bool(first.model.__getstate__() == second.model.__getstate__())


def normalizer_from(spec: dict[str, Any]) -> Any:
    from tokenizers import normalizers

    normalizer = normalizers.Sequence([])
    normalizer.__setstate__(json.dumps({"type": "Sequence", "normalizers": [spec]}).encode())
    return normalizer


def reset_backend(backend: Any, saved: str) -> None:
    """Load the result of `to_str()` into a tokenizer that others hold a reference to."""
    backend.__setstate__(saved.encode())


def pass_over_conftest(plugin_manager: Any, folder: Path) -> None:
    """At its start, pytest imports the conftest.py of each folder named test*, unless it has been there before."""
    plugin_manager._dirpath2confmods.setdefault(folder, [])


def hub_cache_folder(repo_id: str) -> Path:
    """huggingface_hub can list only the whole cache, which takes seconds."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"


def jinja_arguments(function: Callable[..., Any]) -> int:
    """How many arguments of its own Jinja puts before those of a filter."""
    return int(hasattr(function, "jinja_pass_arg"))


def syrupy_session(config: Any) -> Any:
    """None if syrupy is turned off."""
    return getattr(config, "_syrupy", None)


def keyword_expression(text: str) -> Callable[[Callable[[str], bool]], bool]:
    """pytest's parser of `-k`. Raises ValueError. The result takes a test of one word."""
    from _pytest.mark.expression import Expression

    try:
        expression: Any = Expression.compile(text)
    except Exception as error:  # Its class differs between versions.
        raise ValueError(getattr(error, "msg", None) or str(error)) from None
    return lambda matches: bool(expression.evaluate(lambda word, **_: matches(word)))


def modeling_source(model_type: str) -> str | None:
    """The text of transformers' module for a type of model. Importing it would need torch."""
    name, spec = model_type.replace("-", "_"), find_spec("transformers")
    assert spec and spec.origin
    path = Path(spec.origin).parent / "models" / name / f"modeling_{name}.py"
    return path.read_text(encoding="utf-8") if name.isidentifier() and os.path.isfile(path) else None  # noqa: PTH113


def tokenizer_of_gguf(architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
    """As tokenizer.json would have it. The public way to this, `gguf_file=`, needs torch and a known architecture."""
    try:
        from transformers.integrations.gguf.gguf_tokenizer_mapping import convert_gguf_tokenizer
    except ImportError:  # Older versions go by the architecture alone.
        from transformers.integrations.ggml import convert_gguf_tokenizer

        architecture = {"gpt2": "gpt2", "llama": "llama"}.get(fields["tokenizer_type"], architecture)
    return dict(json.loads(convert_gguf_tokenizer(architecture, fields)[0].to_str()))


def collator_of(trainer: Any, **settings: Any) -> Any:
    """A copy of the trainer's collator, which is given only the columns that it would get in training."""
    twin = copy.copy(trainer)  # The method stores the model's signature on the trainer.
    collator = copy.deepcopy(trainer.data_collator)
    for name, value in settings.items():
        setattr(collator, name, value)
    return twin._get_collator_with_removed_columns(collator, description=None)


def dispatch_mode(handle: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which each operation of torch goes through `handle(operation, args, kwargs)`."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # That would import the compiler, which takes a second.

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if torch.is_inference_mode_enabled():  # Operations such as linear() then come whole.
                with self:
                    if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                        return result
            return handle(func, args, kwargs or {})

    return Mode()


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    from torch.utils._pytree import tree_map

    return tree_map(change, tree)


def without_initial_weights() -> Any:
    try:
        from transformers.initialization import no_init_weights
    except ImportError:  # transformers 4
        from transformers.modeling_utils import no_init_weights
    return no_init_weights()


def built_from_config(model_class: Any, config: Any) -> Any:
    """The Auto classes' from_config() for any class."""
    import torch

    return model_class._from_config(config, dtype=torch.float32)


def classes_by_task() -> dict[str, dict[str, Any]]:
    """The names of the classes that each Auto class picks, by model_type."""
    from transformers.models.auto import modeling_auto

    tables = {name: table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")}
    return {name.removesuffix("_MAPPING_NAMES"): table for name, table in tables.items() if name.startswith("MODEL")}


def processor_classes(config: Any) -> list[Any]:
    """Those of the model's image processor or feature extractor that can run here."""
    from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

    found = IMAGE_PROCESSOR_MAPPING.get(type(config), None) or FEATURE_EXTRACTOR_MAPPING.get(type(config), None)
    classes = found.values() if isinstance(found, dict) else found if isinstance(found, tuple) else [found]
    return [each for each in classes if each and not getattr(each, "is_dummy", False)]


@contextmanager
def without_video_processor() -> Iterator[None]:
    """A processor loads its part for videos even for images, and that part needs torchvision."""
    from unittest.mock import patch

    from transformers import processing_utils
    from transformers.utils import is_torchvision_available

    parts, mixin = getattr(processing_utils, "MODALITY_TO_AUTOPROCESSOR_MAPPING", None), processing_utils.ProcessorMixin
    if is_torchvision_available() or parts is None:
        yield
        return
    check, part_for = mixin.check_argument_for_proper_class, type(parts).__getitem__
    absent = SimpleNamespace(from_pretrained=lambda *_, **__: None)
    with (
        patch.object(type(parts), "__getitem__", lambda me, key: absent if "video" in key else part_for(me, key)),
        patch.object(mixin, "check_argument_for_proper_class", lambda me, name, part: part and check(me, name, part)),
    ):
        yield


def keep_from_rewriting(*packages: str) -> None:
    """pytest compiles each module of a package that has a plugin anew, for the sake of its asserts."""
    for finder in sys.meta_path:
        getattr(finder, "_must_rewrite", set()).difference_update(packages)
