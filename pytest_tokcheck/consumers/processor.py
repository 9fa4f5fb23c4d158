"""The real processor, and what the model's class makes of its output."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.backends.private import processor_classes, without_video_processor
from pytest_tokcheck.consumers import batches
from pytest_tokcheck.consumers.controls import Configs, error_of
from pytest_tokcheck.consumers.model_class import model_class_of, running, write_configs
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.model.model import Model

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
QUESTION = "What is this?"
_INPUTS = {"image": {"pixel_values"}, "audio": {"input_features", "input_values"}}


@dataclass(frozen=True)
class Request:
    title: str
    medium: str
    chats: tuple[tuple[Any, ...], ...]  # in each, the sizes: width and height, or seconds


REQUESTS = (
    Request("one image of 320x240", "image", (((320, 240),),)),
    Request("one image of 1200x200", "image", (((1200, 200),),)),
    Request("two images in one message", "image", (((600, 100), (90, 500)),)),
    Request("a batch of two chats with images", "image", (((500, 100),), ((64, 400),))),
    Request("one clip of 1 second", "audio", ((1.0,),)),
    Request("two clips in one message", "audio", ((0.5, 4.3),)),
    Request("a batch of two chats with clips", "audio", ((7.0,), (2.0,))),
)


@dataclass
class Outcome:
    prompt: str = ""
    is_placed: bool = True  # False if the template writes nothing for the media
    tokens: int | None = None
    placeholders: int | None = None
    features: int | None = None
    error: Exception | None = None

    @property
    def is_miscounted(self) -> bool:
        return None not in (self.placeholders, self.features) and self.placeholders != self.features

    @property
    def is_sound(self) -> bool:
        return self.is_placed and not self.error and (self.placeholders != 0 or not self.features)


class Processor:
    def __init__(self, model: Model) -> None:
        self._model = model
        if not model.chat.media and not model.files.folder.matching(PREPROCESSOR, PROCESSOR):
            raise Inapplicable("the model takes only text")
        self.model_class = model_class_of(model)
        native = self.model_class.native
        inner = getattr(native, "thinker", native)
        taken = inspect.signature(inner.forward).parameters.keys()
        self.media = [medium for medium, names in _INPUTS.items() if names & taken]
        if not self.media:
            raise Inapplicable(f"{self.model_class.name} takes no images and no audio")
        if "image" in self.media:
            need("PIL", "generate")
        folder = model.files.folder
        if model.files.is_adapter and not folder.matching(PREPROCESSOR, PROCESSOR):
            folder = model.files.base.folder
        self._folder = folder
        own = {name: folder.json(name) for name in folder.matching(PROCESSOR, PREPROCESSOR)}
        self.configs: Configs = {**self.model_class.configs, **own}
        self.has_files = PREPROCESSOR in own or any(isinstance(part, dict) for part in own.get(PROCESSOR, {}).values())

    @property
    def requests(self) -> list[Request]:
        return [request for request in REQUESTS if request.medium in self.media]

    def load(self, configs: Configs) -> Any:
        from transformers import AutoProcessor

        with self._folder.scratch_copy() as scratch, quiet(), without_video_processor():
            write_configs(configs, scratch)
            if not self.has_files:
                self._default_part().save_pretrained(scratch)
            processor = AutoProcessor.from_pretrained(scratch, trust_remote_code=False, local_files_only=True)
        if not hasattr(processor, "tokenizer"):
            raise Skip(f"transformers has no processor for {self.model_class.name}")
        if self._model.options.template:
            processor.chat_template = self._model.files.templates[0].sources["default"]
        return processor

    def _default_part(self) -> Any:
        """What a caller gets who builds the image processor by hand, for the size that config.json gives."""
        config = self.model_class.native.config
        if not (classes := processor_classes(config)):
            raise Skip(f"{PREPROCESSOR} is missing, and transformers has no default for it")
        part, side = classes[0](), getattr(getattr(config, "vision_config", None), "image_size", None)
        if isinstance(side, int) and dict(getattr(part, "size", None) or {}).get("height"):
            return classes[0](size={"height": side, "width": side})
        return part

    @lazy
    def loaded(self) -> Any:
        """Raises what loading raises."""
        return self.load(self.configs)

    def inputs(self, processor: Any, request: Request, outcome: Outcome) -> dict[str, Any]:
        """Notes in `outcome` what it learns on the way."""
        prompts = [_prompt(processor, request.medium, len(sizes), outcome) for sizes in request.chats]
        outcome.prompt = prompts[0]
        items = [[_item(processor, request.medium, size) for size in sizes] for sizes in request.chats]
        flat = [item for chat in items for item in chat]
        media = {"images": items if len(flat) > 1 else flat} if request.medium == "image" else {"audio": flat}
        has_prompt = request.medium == "image" or _placeholder(processor, "audio") or processor.chat_template
        text = {"text": prompts, "padding": True} if has_prompt else {}
        with quiet():
            inputs = dict(processor(**text, **media, return_tensors="pt"))
        if "input_ids" in inputs:
            outcome.tokens = inputs["input_ids"].shape[1]
            if (token := _placeholder_id(self.model_class.native.config, request.medium)) is not None:
                outcome.placeholders = int((inputs["input_ids"] == token).sum())
        return inputs

    def attempt(self, request: Request) -> Outcome:
        outcome, inputs = Outcome(), dict[str, Any]()
        outcome.error = error_of(lambda: inputs.update(self.inputs(self.loaded, request, outcome)))
        if not outcome.error:
            fed = self.model_class.attempt(lambda native, configs: _feed(native, configs, inputs, request, outcome))
            outcome.error = fed if isinstance(fed, Exception) else None
        return outcome

    def passes(self, configs: Configs, request: Request) -> bool:
        """For a control of the processor's files."""
        outcome, native = Outcome(), self.model_class.native
        inputs = self.inputs(self.load(configs), request, outcome)
        with running(native):
            _feed(native, configs, inputs, request, outcome)
        return outcome.is_sound and not outcome.is_miscounted

    def unset_arguments(self) -> dict[str, Any]:
        """Those of the processor's class that its files leave at their defaults."""
        parameters = inspect.signature(type(self.loaded).__init__).parameters.values()
        stated = self.configs.get(PROCESSOR, {})
        return {
            each.name: each.default for each in parameters if each.name not in stated and each.default is not each.empty
        }


def processor_of(model: Model) -> Processor:
    return model.once(Processor)


def _feed(native: Any, configs: Configs, inputs: dict[str, Any], request: Request, outcome: Outcome) -> Outcome:
    native = getattr(native, "thinker", native)
    # These take no text in one pass: their decoder needs a reply.
    has_decoder = native.config.is_encoder_decoder or hasattr(native, "text_decoder")
    with _counting_features(native, request.medium, outcome):
        batches.generate(native, configs, inputs, 1) if has_decoder and batches.generates(native) else native(**inputs)
    return outcome


def _placeholder(processor: Any, medium: str) -> str:
    names = (f"bo{medium[0]}_token", f"{medium}_token")
    return str(next(filter(None, (getattr(processor, name, None) for name in names)), ""))


def _placeholder_id(config: Any, medium: str) -> int | None:
    config = getattr(config, "thinker_config", config)
    values = (getattr(config, f"{medium}_token_{end}", None) for end in ("id", "index"))
    return next((value for value in values if isinstance(value, int)), None)


def _prompt(processor: Any, medium: str, count: int, outcome: Outcome) -> str:
    def render(content: Any) -> str:
        return str(processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True))

    by_hand = _placeholder(processor, medium) * count + QUESTION
    if not getattr(processor, "chat_template", None):
        return by_hand
    question = {"type": "text", "text": QUESTION}
    try:
        bare = render([question])
    except Exception:
        bare = ""
    if QUESTION not in bare or "'type'" in bare:  # With a template for strings, the caller writes the placeholders.
        try:
            return render(by_hand)
        except Exception:
            pass
    prompt = render([*[{"type": medium, medium: ""}] * count, question])
    outcome.is_placed &= prompt != bare or not _placeholder(processor, medium)
    return prompt


def _item(processor: Any, medium: str, size: Any) -> Any:
    import numpy

    if medium == "audio":
        rate = getattr(getattr(processor, "feature_extractor", None), "sampling_rate", 16_000)
        return numpy.sin(numpy.arange(int(size * rate), dtype="f4") / 9) / 4
    from PIL import Image

    return Image.new("RGB", size, (200, 90, 30))


@contextmanager
def _counting_features(native: Any, medium: str, outcome: Outcome) -> Iterator[None]:
    name, width = f"get_{medium}_features", getattr(native.config.get_text_config(), "hidden_size", None)

    def counted(real: Any) -> Any:
        def get_features(*args: Any, **kwargs: Any) -> Any:
            output = real(*args, **kwargs)
            outcome.features = _count(output, width)
            return output

        return get_features

    with ExitStack() as stack:
        for module in (each for each in native.modules() if hasattr(each, name)):
            stack.enter_context(patch.object(module, name, counted(getattr(module, name))))
        yield


def _count(output: Any, width: int | None) -> int | None:
    """Of the vectors that go into the text. None if the output has another form."""
    values = getattr(output, "pooler_output", output)
    parts: Sequence[Any] = values if isinstance(values, list | tuple) else [values]
    if not width or not all(getattr(part, "shape", ())[-1:] == (width,) for part in parts):
        return None
    return int(sum(part.numel() for part in parts) // width)
