"""What the config files and the model card say. Nothing here loads a library."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from pytest_tokcheck.backends.private import modeling_source
from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.files.folder import POOLING, Folder

SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
GENERATION = "generation_config.json"
GENAI = "genai_config.json"  # of ONNX Runtime GenAI
TOKENIZER_CONFIG = "tokenizer_config.json"
# Where a multimodal model keeps its language model's config.
TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
# And where a wrapper keeps that of an inner model, which may have such a section again.
_INNER_SECTIONS = (*TEXT_SECTIONS, "thinker_config", "vlm_config", "lm_config", "language_model_config")
_OWN_GENERATION = re.compile(r"^    def (generate|\w*chat|generate_\w+)\(", re.MULTILINE)

_PASSES_STOPS = re.compile(r"eos_token_id|stopping_criteria|stop_(words|strings|token)|terminators")
Kind = Literal["causal", "seq2seq", "encoder", "unknown"]


@dataclass(frozen=True)
class Field:
    """A value, and its place in a JSON file."""

    file: str
    path: tuple[str, ...]
    value: Any
    holder: str = ""  # the GGUF whose metadata stands in for that file

    def __str__(self) -> str:
        return f"{'.'.join(self.path)} in {self.holder or self.file}"

    @property
    def ids(self) -> list[int]:
        return [item for item in (self.value if isinstance(self.value, list) else [self.value]) if type(item) is int]

    def set(self, value: Any) -> Edit:
        return Edit(self.file, self.path, value)


def token_text(value: Any) -> str | None:
    """A config names a token by a string, or by an object with flags."""
    content = value.get("content") if isinstance(value, dict) else value
    return content if isinstance(content, str) else None


def _sections(section: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    yield path, section
    for name in _INNER_SECTIONS:
        if isinstance(section.get(name), dict):
            yield from _sections(section[name], (*path, name))


class Config:
    def __init__(self, own: Folder, tokenizer_folder: Folder, of_weights: Folder) -> None:
        """`of_weights` is an adapter's base, and any other model's own folder."""
        self._own = own
        self._tokenizer_folder = tokenizer_folder
        self._of_weights = of_weights

    def has(self, file: str) -> bool:
        return file in self._home(file)

    def read(self, file: str) -> dict[str, Any]:
        return self._home(file).json(file)

    def _home(self, file: str) -> Folder:
        return self._of_weights if file in ("config.json", GENERATION) else self._tokenizer_folder

    def fields(self, file: str, *keys: str) -> list[Field]:
        """Each place where the file sets one of the keys: at the top, then in a multimodal model's text section."""
        return [
            Field(file, (*path, key), section[key], self._own.gguf_name)
            for path, section in _sections(self.read(file))
            for key in keys
            if section.get(key) is not None
        ]

    def number(self, *keys: str) -> Field | None:
        """A size from config.json, where the text section wins."""
        found = [field for field in self.fields("config.json", *keys) if type(field.value) is int]
        return max(found, key=lambda field: len(field.path), default=None)

    @property
    def genai_stop_ids(self) -> Field | None:
        if GENAI not in self._own:
            return None
        section = self._own.json(GENAI).get("model")
        return Field(
            GENAI, ("model", "eos_token_id"), section.get("eos_token_id") if isinstance(section, dict) else None
        )

    @property
    def is_only_for_genai(self) -> bool:
        """An ONNX export keeps its source's config.json, which no runtime then takes stop ids from."""
        if self.genai_stop_ids is None or self._own.matching("*.safetensors", "pytorch_model*.bin"):
            return False
        return bool(self._own.matching("*.onnx")) or not self.has(GENERATION)

    @property
    def has_ids_of_its_own(self) -> bool:
        """Whether the configs' ids are no tokens that the model reads: they are a CTC head's, or an audio codec's."""
        config = self.read("config.json")
        return "ForCTC" in str(config.get("architectures")) or {"audio_encoder", "decoder"} <= config.keys()

    @lazy
    def own_generation(self) -> str | None:
        """For a sentence: the code that generates in a way of its own. It is read, not run."""
        return self._own_code_with(_OWN_GENERATION)

    @lazy
    def own_stops(self) -> str | None:
        """The same, if that code may pass stop ids to generate()."""
        return self._own_code_with(_OWN_GENERATION, _PASSES_STOPS)

    def _own_code_with(self, *signs: re.Pattern[str]) -> str | None:
        config, folder = self.read("config.json"), self._of_weights
        if source := modeling_source(str(config.get("model_type"))):
            for name in map(str, config.get("architectures") or ()):
                body = re.search(rf"^class {re.escape(name)}\(.*?(?=^[^\s)]|\Z)", source, re.MULTILINE | re.DOTALL)
                if body and "\n    def generate(" in body[0]:
                    return f"the generate() of {name}"
            # Most load a plain model with transformers' class. A wrapper's weights may fit only its own code.
            if not any(name in config for name in _INNER_SECTIONS):
                return None
        classes = config["auto_map"] if isinstance(config.get("auto_map"), dict) else {}
        files = {f"{str(name).partition('.')[0]}.py" for auto, name in classes.items() if "Model" in auto}
        return "the model's own code" if any(_may_have(folder, file, signs) for file in files) else None

    @lazy
    def declared_special_tokens(self) -> dict[str, str]:
        """The special tokens that the files name. transformers ignores the map beside an added_tokens_decoder."""
        config, legacy = self.read(TOKENIZER_CONFIG), self.read("special_tokens_map.json")
        merged = {**legacy, **config} if "added_tokens_decoder" in config else {**config, **legacy}
        if isinstance(merged.get("extra_special_tokens"), dict):
            merged |= merged["extra_special_tokens"]
        return {key: text for key, value in merged.items() if key.endswith("_token") and (text := token_text(value))}

    @lazy
    def stop_strings(self) -> list[str]:
        value = self.read(GENERATION).get("stop_strings")
        return [stop for stop in (value if isinstance(value, list) else [value]) if isinstance(stop, str) and stop]

    @lazy
    def declared_kind(self) -> Kind:
        config = self.read("config.json")
        task = self._own.json("adapter_config.json").get("task_type")
        architectures = str(config.get("architectures") or "")
        if config.get("is_encoder_decoder") or task == "SEQ_2_SEQ_LM":
            return "seq2seq"
        # sentence-transformers makes an embedding model of any architecture.
        if self._own.matching("modules.json", "sentence_*_config.json", POOLING) or task not in (None, "CAUSAL_LM"):
            return "encoder"
        if read_card(self._own).get("pipeline_tag") in ("feature-extraction", "sentence-similarity"):
            return "encoder"
        if task or re.search("CausalLM|LMHead|Generation", architectures):
            return "causal"
        if self.has(GENERATION) and not re.search("Classification|MaskedLM", architectures):
            return "seq2seq" if "decoder_start_token_id" in self.read(GENERATION) else "causal"
        return "encoder" if architectures and "auto_map" not in config else "unknown"


def _may_have(folder: Folder, file: str, signs: tuple[re.Pattern[str], ...]) -> bool:
    """Code that cannot be had may do anything."""
    try:
        if folder.repo and file in folder:
            folder.repo.download(file)
        code = folder.text(file) if file in folder else None
    except Unusable:
        return True
    return code is None or all(sign.search(code) for sign in signs)


def read_card(folder: Folder) -> dict[str, Any]:
    """The front matter of README.md. A card that does not parse says nothing."""
    import frontmatter
    import yaml

    try:
        return dict(frontmatter.parse(folder.text("README.md"))[0]) if "README.md" in folder else {}
    except (Unusable, yaml.YAMLError, ValueError, RecursionError):
        return {}


@cache
def rotary_defaults() -> dict[str, int]:
    """The rope_theta of each model_type that has one in transformers 4.57. A test holds it to that version."""
    return dict(json.loads(files(__package__).joinpath("rope_in_transformers_4.json").read_text()))
