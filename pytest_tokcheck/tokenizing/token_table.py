"""The tokens of a tokenizer whose code is not run. Their ids are its own; how it splits ordinary text is not known."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_tokcheck.backends.sentencepiece import control_pieces, is_tiktoken, read_pieces
from pytest_tokcheck.core.errors import Unusable, first_line
from pytest_tokcheck.files.config import TOKENIZER_CONFIG, token_text
from pytest_tokcheck.files.folder import Folder
from pytest_tokcheck.tokenizing.views import BYTE_OF, FLAGS, MAX_IDS, View, byte_level_spelling


def table_spec(tokens: Sequence[str], *, byte_level: bool) -> dict[str, Any]:
    """A tokenizer.json that spells a text in the fewest of these tokens."""
    step: dict[str, Any] = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False}
    if byte_level:
        step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[token, -1.0] for token in tokens], "byte_fallback": True}
    decoder = step if byte_level else {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, step]}
    return {"version": "1.0", "pre_tokenizer": step, "decoder": decoder, "model": model}


def with_added_tokens(spec: dict[str, Any], tokens: Sequence[str], special: Mapping[int, bool]) -> dict[str, Any]:
    """The library gives an added token the id that the vocabulary has for its text, so that is put there too."""
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, dict):
        spelling = {n: token for token, n in vocabulary.items()}
        for n in special:
            vocabulary.pop(spelling.get(n), None)
        vocabulary |= {tokens[n]: n for n in special}
        gone = {spelling[n] for n in special if spelling.get(n, tokens[n]) != tokens[n]}
        spec["model"]["merges"] = [pair for pair in spec["model"]["merges"] if gone.isdisjoint((*pair, "".join(pair)))]
    flags = dict.fromkeys(FLAGS, False)
    added = [flags | {"id": n, "content": tokens[n], "special": flag} for n, flag in special.items() if tokens[n]]
    return spec | {"added_tokens": added, "post_processor": None}


def open_table(folder: Folder) -> View | None:
    """None if no file holds a vocabulary in a form that is known."""
    from tokenizers import Tokenizer

    for name in folder.matching("*.tiktoken", "*.model", "vocab*.json", "vocab*.txt"):
        try:
            table, special = _read(folder, name)
        except (RuntimeError, ValueError, TypeError) as error:
            if name.endswith(".tiktoken"):
                raise Unusable(name, f"is no tiktoken file ({first_line(error)[:80]})", "download it again") from None
            continue  # The model's code may read a format of its own.
        byte_level = "\u0120" in table.values()
        for token_id, text, is_special in _declared(folder):
            table[token_id], special[token_id] = text, is_special
        if table and max(table) < MAX_IDS:
            tokens = [table.get(n, f"<|unnamed_{n}|>") for n in range(max(table) + 1)]
            spec = with_added_tokens(table_spec(tokens, byte_level=byte_level), tokens, dict(sorted(special.items())))
            return View(name, Tokenizer.from_str(json.dumps(spec)))
    return None


def _read(folder: Folder, name: str) -> tuple[dict[int, str], dict[int, bool]]:
    path = folder.root / name
    if name.endswith(".json"):
        return {int(n): token for token, n in folder.json(name).items()}, {}
    if name.endswith(".txt"):
        return dict(enumerate(folder.text(name).removesuffix("\n").split("\n"))), {}
    if name.endswith(".tiktoken") or is_tiktoken(path):
        rows = (line.split() for line in folder.text(name).splitlines() if line)
        return {int(n): byte_level_spelling(base64.b64decode(token)) for token, n in rows}, {}
    return dict(enumerate(read_pieces(path))), dict.fromkeys(control_pieces(path), True)


def _declared(folder: Folder) -> list[tuple[int, str, bool]]:
    older = [(n, text, True) for text, n in folder.json("added_tokens.json").items() if type(n) is int and n >= 0]
    return older + [
        (int(key), text, isinstance(entry, dict) and bool(entry.get("special")))
        for key, entry in (folder.json(TOKENIZER_CONFIG).get("added_tokens_decoder") or {}).items()
        if key.isdecimal() and (text := token_text(entry))
    ]


def as_tiktoken(view: View) -> str:
    """The ordinary tokens of a byte-level vocabulary."""
    ranks = ((n, token) for n, token in enumerate(view.tokens) if token and n not in view.added)
    return "".join(f"{base64.b64encode(bytes(map(BYTE_OF.__getitem__, token))).decode()} {n}\n" for n, token in ranks)
