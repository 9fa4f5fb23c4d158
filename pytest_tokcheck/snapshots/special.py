"""Snapshots of the special tokens and the settings around them, in full."""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Skip, is_a_failure
from pytest_tokcheck.core.secrets import without_secrets
from pytest_tokcheck.files.config import GENERATION, TEXT_SECTIONS, TOKENIZER_CONFIG
from pytest_tokcheck.files.modelfile import modelfile_in
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.model.stops import Stops
from pytest_tokcheck.snapshots.document import Section
from pytest_tokcheck.snapshots.topic import BadInput, Topic, has_tokenizer, in_each_view
from pytest_tokcheck.tokenizing.gguf_view import GgufView
from pytest_tokcheck.tokenizing.views import FLAGS, AddedToken, View

_ID_KEYS = ("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id")


def _roles(model: Model) -> list[str]:
    return [
        f"{role} {model.tokenizer.special_id(role)} {quote(text)}"
        for role, text in sorted(model.tokenizer.special_tokens.items())
    ]


def _added(view: View) -> list[str]:
    """A numbered series, such as Llama's 250 reserved tokens, takes one line."""

    def flags(token: AddedToken) -> str:
        return " ".join(flag for flag in FLAGS if getattr(token, flag)) or "plain"

    def series(entry: tuple[int, AddedToken]) -> tuple[int, str, str]:
        return entry[1].id - entry[0], re.sub(r"[0-9]+", "0", entry[1].text), flags(entry[1])

    lines = []
    for _, group in groupby(enumerate(view.added.values()), series):
        first, *rest = (token for _, token in group)
        last = f" to {rest[-1].id} {quote(rest[-1].text)}" if rest else ""
        lines.append(without_secrets(f"{first.id} {quote(first.text)}{last} {flags(first)}"))
    return lines


def _wrapping(view: View) -> list[str]:
    lines = [f"one text {view.show(view.encode('a', special=True))}"]
    if view.backend and not isinstance(view, GgufView):
        try:
            pair = view.backend.encode("a", "b")
        except BaseException as error:  # The library panics if the template for pairs names an unknown token.
            if not is_a_failure(error):
                raise
            return [*lines, "a pair raises"]
        lines.append(f"a pair {view.show(pair.ids)}")
        # Only an encoder reads the type ids, and only an encoder's class sets them alike in every version.
        lines += [f"its type ids {pair.type_ids}"] if view.algorithm == "WordPiece" else []
    return lines


def _stored(model: Model) -> list[str]:
    view = model.tokenizer.raw or model.tokenizer.view
    stored = {"truncation": view.truncation, "padding": view.padding, "dropout": view.dropout}
    return [f"{name} {quote(dict(sorted(v.items())) if isinstance(v, dict) else v)}" for name, v in stored.items()]


def _settings(model: Model) -> list[str]:
    if gguf := model.files.gguf:
        lines = [f"tokenizer.ggml.{key} {quote(gguf.value(key))}" for key in ("model", "pre", "add_space_prefix")]
        if modelfile := modelfile_in(model.files.folder.root):
            lines += [f"Modelfile stop {quote(stop)}" for stop in modelfile.stop_strings]
            lines += [f"Modelfile template {quote(modelfile.template)}"]
        return lines
    declared = model.config.read(TOKENIZER_CONFIG)
    values: dict[str, Any] = {"clean_up_tokenization_spaces": bool(declared.get("clean_up_tokenization_spaces"))}
    for name, default in (("padding_side", "right"), ("truncation_side", "right"), ("model_max_length", None)):
        try:
            values[name] = getattr(model.tokenizer.loaded.tokenizer, name)
        except Skip:
            values[name] = declared.get(name, default)
    if not isinstance(values["model_max_length"], int) or values["model_max_length"] > 10**12:
        values["model_max_length"] = None
    # transformers 4 obeys these two where 5 does not, so a flag counts when it contradicts the tokenizer.
    for name, added in zip(("add_bos_token", "add_eos_token"), model.tokenizer.view.wrapping, strict=True):
        if declared.get(name) not in (None, bool(added)):
            values[name] = declared[name]
    return [f"{name} {quote(value)}" for name, value in values.items()]


def _config_ids(model: Model) -> list[str]:
    of_generate = Stops(model.config, model.tokenizer, model.chat)
    lines = [f"generation stops on {model.tokenizer.view.show(sorted(set(of_generate.ids)))}"]
    for file in (GENERATION, "config.json"):
        lines += [
            f"{field}: {model.tokenizer.view.show(sorted(set(field.ids)))}"
            for field in model.config.fields(file, *_ID_KEYS)
            if set(field.path[:-1]) <= set(TEXT_SECTIONS) and len(field.path) < 3  # as the first release recorded
        ]
    return lines + [f"stop string {quote(stop)}" for stop in sorted(model.config.stop_strings)]


def _for_runtimes(model: Model) -> list[str]:
    lines = []
    if field := model.config.genai_stop_ids:
        lines.append(f"{field}: {model.tokenizer.view.show(sorted(set(field.ids)))}")
    if names := model.config.read(TOKENIZER_CONFIG).get("model_input_names"):
        lines.append(f"model_input_names {quote(names)}")
    return lines


def _longest_word(view: View) -> list[str]:
    limit = view.backend and getattr(view.backend.model, "max_input_chars_per_word", None)
    return [f"a word of more than {limit} characters is unknown"] if limit else []


_SECTIONS: dict[str, Callable[[Model], list[str]]] = {
    "stop ids and other ids in the configs": _config_ids,
    "roles": _roles,
    "what encoding adds": lambda model: in_each_view(model.tokenizer.views, _wrapping),
    "stored in the tokenizer": _stored,
    "settings": _settings,
    "what other readers are told": _for_runtimes,
    "the longest word": lambda model: in_each_view(model.tokenizer.views, _longest_word),
    "added tokens": lambda model: in_each_view(model.tokenizer.views, _added),
}


def _observe(model: Model, sections: list[Section]) -> list[Section]:
    for section in sections:
        if section.title not in _SECTIONS:
            raise BadInput(section.title)
    return [Section(section.title, [], _SECTIONS[section.title](model)) for section in sections]


SPECIAL = Topic(
    "special", "A special token or setting", has_tokenizer, lambda _: list(map(Section, _SECTIONS)), _observe
)
