"""Open a folder's tokenizer both ways, and say which file is at fault when that fails."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from pytest_tokcheck.backends.loader import load_tokenizer, transformers_version
from pytest_tokcheck.backends.sentencepiece import control_pieces, is_tiktoken
from pytest_tokcheck.core.errors import Skip, Unusable, first_line
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.files.config import GENAI, TOKENIZER_CONFIG
from pytest_tokcheck.files.folder import CONFIGS, VOCABULARIES, Folder, inspect_file
from pytest_tokcheck.tokenizing.views import RAW, View

REMOTE_CODE = "the tokenizer needs the model's own code: if you trust it, pass --tokcheck-trust-remote-code"
# The loader's own error would not name these keys.
_TYPES: tuple[tuple[str, str, Any, str], ...] = (
    (TOKENIZER_CONFIG, "model_max_length", int | float, "number"),
    (TOKENIZER_CONFIG, "tokenizer_class", str, "string"),
    (TOKENIZER_CONFIG, "added_tokens_decoder", dict, "object"),
    ("config.json", "model_type", str, "string"),
)


def inspect_folder(folder: Folder) -> None:
    """Raise Unusable for the first damaged file that a loader will read."""
    for name in (*CONFIGS, GENAI):
        folder.json(name)
    for name, key, kind, wanted in _TYPES:
        if not isinstance(value := folder.json(name).get(key), kind | None):
            raise Unusable(name, f"has {repr(value)[:60]} as {key}, which is no {wanted}", "write it as one")
    for name in [RAW] if RAW in folder else folder.matching(*VOCABULARIES, "merges.txt"):
        inspect_file(folder.root / name, name)


def open_raw(folder: Folder) -> View | None:
    if RAW not in folder:
        return None
    from tokenizers import Tokenizer

    try:
        return View(RAW, Tokenizer.from_file(str(folder.root / RAW)))
    except BaseException as error:  # A panic in Rust is no Exception.
        if isinstance(error, KeyboardInterrupt):
            raise
        folder.json(RAW)  # names damaged JSON better than the library does
        problem = (
            f"is JSON, but no tokenizer that the tokenizers library can read: {first_line(error).partition(': ')[2]}"
        )
        raise Unusable(RAW, problem, "restore the file, or correct the part that the message names") from None


def open_saved(path: Path, original: Path, raw: View) -> View | None:
    """A saved copy of `raw`'s file. If its vocabulary and merges are the same bytes, they are not parsed again."""
    from tokenizers import Tokenizer

    with suppress(msgspec.DecodeError, KeyError, OSError):
        old, new = (msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw]) for file in (original, path))
        if old["model"] == new["model"]:
            empty = msgspec.Raw(b'{"type": "BPE", "vocab": {}, "merges": []}')
            shell = Tokenizer.from_buffer(msgspec.json.encode({**new, "model": empty}))
            backend = Tokenizer(raw.backend.model)
            for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
                setattr(backend, stage, getattr(shell, stage))
            backend.add_tokens([token for _, token in sorted(shell.get_added_tokens_decoder().items())])
            return View(RAW, backend)
    return open_raw(Folder(path.parent, [RAW]))


def open_loaded(folder: Folder, *, trust_remote_code: bool) -> Any:
    vocabularies = folder.matching(*VOCABULARIES)
    if vocabularies and vocabularies == folder.matching("*.model.v*") and TOKENIZER_CONFIG not in folder:
        return _open_versioned(folder, vocabularies[-1])

    def load(skip_config: bool) -> Any:
        return load_tokenizer(*folder.location, trust_remote_code=trust_remote_code, skip_config=skip_config)

    try:
        return load(skip_config=False)
    except Exception as error:
        failure = first_line(error)
    culprit = TOKENIZER_CONFIG
    if "config.json" in folder:
        try:
            tokenizer = load(skip_config=True)
        except Exception:
            pass
        else:
            if "auto_map" in folder.json("config.json"):
                return tokenizer  # Only the model's config wants its own code.
            culprit = "config.json"
    if _wants_own_code(folder) and not trust_remote_code:
        raise Skip(REMOTE_CODE)
    if RAW not in folder and (ranks := [name for name in vocabularies if is_tiktoken(folder.root / name)]):
        problem = (
            f"names a class that cannot read {ranks[0]}, and there is no {RAW}, so AutoTokenizer "
            f"(transformers {transformers_version()}) raises"
        )
        fix = f"restore the tokenizer_class and auto_map of the model that this came from, or copy its {RAW}"
        raise Unusable(TOKENIZER_CONFIG, problem, fix)
    if RAW not in folder and culprit != "config.json":
        culprit = _vocabulary_at_fault(folder) or culprit
    raise Unusable(
        culprit,
        f"stops AutoTokenizer (transformers {transformers_version()}) from loading the folder: {failure}",
        "correct what the message names, or restore the tokenizer's files from the model that they came from",
    )


def _open_versioned(folder: Folder, name: str) -> Any:
    """Mistral's own format. transformers reads it once it has the usual name, and its control tokens are declared."""
    try:
        flags = {"special": True, "normalized": False}
        added = {n: {"content": text, **flags} for n, text in control_pieces(folder.root / name).items()}
    except RuntimeError as error:
        raise Unusable(name, f"is not a SentencePiece model ({first_line(error)[:80]})", "download it again") from None
    with scratch_folder() as scratch:
        shutil.copyfile(folder.root / name, scratch / "tokenizer.model")
        config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
        (scratch / TOKENIZER_CONFIG).write_text(json.dumps({**config, "added_tokens_decoder": added}))
        return load_tokenizer(str(scratch), None, trust_remote_code=False)


def no_vocabulary(problem: str) -> Unusable:
    fix = "copy tokenizer.json (or tokenizer.model, or vocab.json with merges.txt) from the model that this came from"
    return Unusable("The folder", problem, fix)


def _vocabulary_at_fault(folder: Folder) -> str | None:
    names = folder.matching(*VOCABULARIES)
    if not names:
        raise no_vocabulary("has no vocabulary file, such as tokenizer.json")
    for name in names:
        if name.endswith(".json"):
            folder.json(name)
    return names[0]


def _wants_own_code(folder: Folder) -> bool:
    return "auto_map" in folder.json(TOKENIZER_CONFIG) or "AutoTokenizer" in str(
        folder.json("config.json").get("auto_map")
    )
