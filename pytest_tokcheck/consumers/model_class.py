"""The model's own class, as transformers builds it from the configs."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from pytest_tokcheck.backends.loader import quiet, transformers_version
from pytest_tokcheck.backends.private import built_from_config, classes_by_task
from pytest_tokcheck.consumers.controls import Configs, error_of
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.files.config import GENERATION, TOKENIZER_CONFIG
from pytest_tokcheck.model.model import Model

CONFIG = "config.json"
EMBEDDER_SETTINGS = "config_sentence_transformers.json"
_T = TypeVar("_T")
_TASKS = {
    "causal": ("MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_CAUSAL_LM"),
    "seq2seq": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL_FOR_SPEECH_SEQ_2_SEQ"),
}


def write_configs(configs: Configs, folder: Path) -> None:
    for name, content in configs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def resolved(configs: Configs) -> Any:
    from transformers import AutoConfig

    with scratch_folder() as scratch, quiet():
        write_configs({CONFIG: configs[CONFIG]}, scratch)
        return AutoConfig.from_pretrained(scratch, trust_remote_code=False)


def class_named(name: object) -> Any:
    """None if transformers has no model of that name."""
    import transformers

    found = getattr(transformers, name, None) if isinstance(name, str) and name[:1].isupper() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def class_for(config: Any, *tasks: str) -> Any:
    """What the first of these Auto classes picks that has any."""
    names = (classes_by_task().get(task, {}).get(config.model_type) for task in tasks)
    name = next(filter(None, names), None)
    return class_named(name[0] if isinstance(name, tuple) else name)


def hollow_model(model_class: Any, config: Any) -> Any:
    from pytest_tokcheck.backends import hollow

    with quiet(), hollow.building():
        native = built_from_config(model_class, config)
    return hollow.empty_out(native)


def shapes_of(native: Any) -> dict[str, Any]:
    return {name: parameter.shape for name, parameter in native.named_parameters(remove_duplicate=False)}


@contextmanager
def running(native: Any, *, whole: bool = False) -> Iterator[None]:
    from pytest_tokcheck.backends import hollow

    with quiet(), nullcontext() if whole else hollow.without_repeated_layers(native), hollow.running():
        yield


class ModelClass:
    def __init__(self, model: Model) -> None:
        self._model = model
        if model.files.gguf or model.files.is_bare_template:
            raise Inapplicable("the model is not a folder of transformers")
        if not model.config.has(CONFIG):
            if model.files.is_adapter:
                model.files.base  # noqa: B018 (It says why there is none.)
            raise Skip(f"the folder has no {CONFIG}")
        names = (CONFIG, GENERATION, TOKENIZER_CONFIG)
        self.configs: Configs = {name: model.config.read(name) for name in names if model.config.has(name)}
        listed = self.configs[CONFIG].get("architectures")
        self.declared = listed[0] if isinstance(listed, list) and listed else None
        # sentence-transformers loads the model without a head, whatever it was saved with.
        kind = model.files.given.json(EMBEDDER_SETTINGS).get("model_type")
        self.is_bare = bool(model.files.embedder) and kind in (None, "SentenceTransformer")
        self.has_own_code = "auto_map" in self.configs[CONFIG]
        if self.has_own_code and not (class_named(self.declared) and self.is_of_a_known_type):
            raise Skip("the model's class is its own code, which a dry run does not run")

    @property
    def is_of_a_known_type(self) -> bool:
        from transformers import CONFIG_MAPPING

        model_type = self.configs[CONFIG].get("model_type")
        return isinstance(model_type, str) and model_type in CONFIG_MAPPING

    def require_known_type(self) -> None:
        if not self.is_of_a_known_type:
            model_type = self.configs[CONFIG].get("model_type")
            raise Skip(f"transformers {transformers_version()} has no model_type {model_type!r}: upgrade it")

    def pick(self, config: Any) -> Any:
        """The class that the Auto class of the model's task picks."""
        named = class_named(self.declared)
        if self.is_bare and "EncoderModel" not in str(self.declared) and (bare := class_for(config, "MODEL")):
            return bare
        if named and named.config_class is type(config):
            return named
        tasks = [task for task, table in classes_by_task().items() if named and self.declared in table.values()]
        tasks.sort(key=lambda task: "PRETRAINING" in task)
        if picked := class_for(config, *tasks, *_TASKS.get(self._model.kind, ()), "MODEL"):
            return picked
        raise Skip(f"transformers has no class for the model_type {config.model_type!r}")

    def build(self, configs: Configs) -> Any:
        config = resolved(configs)
        return hollow_model(self.pick(config), config)

    @lazy
    def _built(self) -> list[Any]:
        self.require_known_type()
        built: list[Any] = []
        error = error_of(lambda: built.append(self.build(self.configs)))
        return [error] if error else built

    @property
    def error(self) -> Exception | None:
        """What building it raises."""
        return self._built[0] if isinstance(self._built[0], Exception) else None

    @property
    def native(self) -> Any:
        if self.error:
            raise Skip("transformers cannot build the model's class: see dryrun.class")
        return self._built[0]

    @property
    def name(self) -> str:
        return type(self.native).__name__

    def trial(self, run: Callable[[Any, Configs], _T]) -> Callable[[Configs], _T]:
        """For a control. A change to a parameter's shape would make another model, which proves nothing."""

        def with_changed(configs: Configs) -> _T:
            native = self.native if configs[CONFIG] is self.configs[CONFIG] else self.build(configs)
            if shapes_of(native) != shapes_of(self.native):
                raise ValueError("another model")
            with running(native, whole=True):
                return run(native, configs)

        return with_changed

    def attempt(self, run: Callable[[Any, Configs], _T]) -> _T | Exception:
        """With the model's own configs. An error counts only if it stays when every layer runs."""
        results: list[_T] = []

        def once(whole: bool) -> None:
            with running(self.native, whole=whole):
                results.append(run(self.native, self.configs))

        error = error_of(once, False) and error_of(once, True)
        return error or results[0]


def model_class_of(model: Model) -> ModelClass:
    return model.once(ModelClass)
