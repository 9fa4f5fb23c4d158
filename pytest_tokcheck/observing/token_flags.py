"""An added token's flags can stand in three files. A fix has to change them all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from pytest_tokcheck.core.display import listing, quote
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.tokenizing.views import RAW

Path = tuple[str | int, ...]


def token_entries(model: Model) -> Iterator[tuple[str, Path, dict[str, Any]]]:
    """The file, place and content of every object that describes a token."""
    for file in (RAW, TOKENIZER_CONFIG, "special_tokens_map.json"):
        for key, value in model.files.tokenizer_folder.json(file).items():
            if key == "model" or not isinstance(value, dict | list):
                continue
            children = value.items() if isinstance(value, dict) else enumerate(value)
            for path, entry in [((key,), value), *(((key, name), child) for name, child in children)]:
                if isinstance(entry, dict) and isinstance(entry.get("content"), str) and "type" not in entry:
                    yield file, path, entry


def flag_edits(model: Model, tokens: Collection[str], flags: Mapping[str, bool]) -> tuple[Edit, ...]:
    return tuple(
        Edit(file, (*path, flag), value)
        for file, path, entry in token_entries(model)
        for flag, value in flags.items()
        if entry["content"] in tokens and entry.get(flag, value) != value
    )


def describe_edits(edits: Sequence[Edit]) -> str:
    if not edits:
        return f"list the token with the right flags under added_tokens_decoder in {TOKENIZER_CONFIG}"
    settings = dict.fromkeys(f'"{edit.path[-1]}": {quote(edit.value)}' for edit in edits)
    return (
        f"in {' and '.join(dict.fromkeys(edit.file for edit in edits))}, set {listing(settings)} for each token named"
    )
