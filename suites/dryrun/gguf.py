"""A GGUF file's tensors against its metadata, and llama.cpp's own loader."""

import math
import re
from collections.abc import Iterator

from pytest_tokcheck.backends import llama_cpp
from pytest_tokcheck.backends.gguf_file import GgufFile
from pytest_tokcheck.backends.gguf_header import EMBEDDINGS
from pytest_tokcheck.backends.gguf_remote import as_whole_file
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import rotary_defaults

_KNOWN = ("files.load/refused", "files.embeddings/used-id")
GGUF = Kinds("dryrun.gguf")
MISSHAPEN = GGUF.fail(
    "{key}",
    "In {name}, {stated}, and the tensors have {real}.",
    "llama.cpp sizes each tensor by the metadata, and refuses the file.",
    same_as=_KNOWN,
)
REFUSED = GGUF.fail(
    "refused",
    "llama.cpp cannot load {name}.",
    "Its loader says: {said}.",
    "correct what the message names in the folder that the file was made from, and convert it again",
    same_as=_KNOWN,
)
NO_ROTARY_BASE = GGUF.warn(
    "rope-base-missing",
    "{name} has no {key}, so llama.cpp takes 10,000.",
    "A model with a context of {context} tokens mostly has a larger base, and writes noise in long texts without it.",
    "convert the model again with a current llama.cpp, from a config.json that states rope_theta",
)
OTHER_ROTARY_BASE = GGUF.warn(
    "rope-base-differs",
    "{name} has a rotary base of {theirs:,.0f}, and {field} is {ours:,.0f}.",
    "The file was converted from another config, or its converter did not find the setting.",
    "convert the model again from this config",
)
_DEFAULT_BASE = 10_000
_SHORT_CONTEXT = 8192


@check("dryrun.gguf", Need.DRY_RUN, Need.TENSORS)
def gguf(model: Model, run: Run) -> Iterator[Fault]:
    """The tensors of a GGUF file have the shapes that its metadata gives, and llama.cpp loads it.

    llama.cpp is asked where `llama-fit-params` is on `PATH`. It reads no tensor, so nothing is downloaded.

    Example: tokens are added to the vocabulary, and `token_embd.weight` keeps its old number of rows.

    Fix: correct the config that the file was converted from, and convert it again.
    """
    folder = model.files.folder
    every = [model.files.gguf] if model.files.gguf else map(folder.gguf, folder.ggufs)
    files = [file for file in every if file.header.tensors]
    if not files:
        raise Inapplicable("the model has no GGUF file with tensors")
    for file in run.each(files):
        yield from _rotary_base(model, file)
        if faults := list(_misshapen(file)):
            yield faults[0]
        elif llama_cpp.can_load() and not (folder.repo and file.metadata.get("split.count", 0) > 1):
            with as_whole_file(file.path) as path:
                said = llama_cpp.loading_error(path)
            if said and re.search("unknown (model architecture|pre-tokenizer)|invalid ggml type", said):
                raise Skip(f"this llama.cpp may be too old for {file.name}: {said}")
            if said:
                yield REFUSED(name=file.name, said=said, file=file.name)


def _rotary_base(model: Model, file: GgufFile) -> Iterator[Fault]:
    key = f"{file.architecture}.rope.freq_base"
    base, context = file.metadata.get(key), file.metadata.get(f"{file.architecture}.context_length")
    stated = model.config.fields("config.json", "rope_theta") if not model.files.gguf else []
    if stated and isinstance(ours := stated[0].value, int | float) and isinstance(base, float | None):
        if not math.isclose(ours, theirs := base or _DEFAULT_BASE, rel_tol=1e-3):
            yield OTHER_ROTARY_BASE(name=file.name, theirs=theirs, field=stated[0], ours=ours, file=file.name)
    elif base is None and type(context) is int and context > _SHORT_CONTEXT and _rotates(file):
        yield NO_ROTARY_BASE(name=file.name, key=key, context=f"{context:,}", file=file.name)


def _rotates(file: GgufFile) -> bool:
    """Not if it stretches a short context by scaling, which keeps the base."""
    is_scaled = any(".rope.scal" in key for key in file.metadata)
    return file.architecture in rotary_defaults() and not is_scaled


def _misshapen(file: GgufFile) -> Iterator[Fault]:
    tensors, start = file.header.tensors, f"{file.architecture}."
    stated = {key.removeprefix(start): n for key, n in file.metadata.items() if type(n) is int and n}

    def size(name: str, axis: int) -> int | None:
        return tensors[name].shape[axis] if name in tensors and len(tensors[name].shape) == 2 else None

    if file.rows and file.rows != len(file.tokens):
        fix = "give vocab_size, the tokenizer and the embeddings one size, and convert the model again"
        said, real = f"the vocabulary has {len(file.tokens):,} tokens", f"{file.rows:,} rows in {EMBEDDINGS}"
        yield MISSHAPEN(key="vocabulary", name=file.name, stated=said, real=real, fix=fix, file=file.name)
    found = {"embedding_length": size(EMBEDDINGS, 0)}
    blocks = {int(match[1]) for name in tensors if (match := re.match(r"blk\.(\d+)\.", name))}
    if blocks and stated.get("split.count", 1) == 1 and "nextn_predict_layers" not in stated:
        found["block_count"] = max(blocks) + 1
    if "blk.0.ffn_gate.weight" in tensors and "expert_count" not in stated and size("blk.0.ffn_up.weight", 1):
        found["feed_forward_length"] = size("blk.0.ffn_down.weight", 0)
    heads, queries, keys = stated.get("attention.head_count"), *(size(f"blk.0.attn_{x}.weight", 1) for x in "qk")
    width = stated.get("attention.key_length") or (stated.get("embedding_length", 0) // heads if heads else 0)
    if heads and keys and queries == heads * width and keys % width == 0:
        found["attention.head_count_kv"] = keys // width
    for key, number in found.items():
        if number and stated.get(key, number) != number:
            fix = f"if the tensors are right, run: gguf-set-metadata {file.name} {start}{key} {number}"
            said = f"{start}{key} is {stated[key]:,}"
            yield MISSHAPEN(key=key, name=file.name, stated=said, real=f"{number:,}", fix=fix, file=file.name)
