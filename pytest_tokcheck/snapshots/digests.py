"""Snapshots that cover the whole tokenizer, as a digest for each block of ids, merges, code points and mixed text."""

import re
from collections.abc import Callable
from functools import partial
from itertools import filterfalse, product
from typing import Any
from zlib import crc32

from pytest_tokcheck.core.display import piece, quote
from pytest_tokcheck.inputs.texts import CONTRACTIONS
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.snapshots.checksums import checksum, located
from pytest_tokcheck.snapshots.document import Section, digest, digest_ids
from pytest_tokcheck.snapshots.topic import BadInput, Topic, has_tokenizer, in_each_view, only_input
from pytest_tokcheck.tokenizing.views import View, steps

_MOST_BLOCKS = 1100
_is_surrogate = range(0xD800, 0xE000).__contains__
_REWRITES = "strings that the normalizer or the decoder replaces"
_MOST_REWRITES = 100
_SUMMED_BLOCK = re.compile(r"(?:(\S+): )?ids (\d+)-(\d+) ([0-9a-f]{16})")
# One of each class that split patterns tell apart, and the pieces that their special cases name.
_MIX = (
    "a",
    "B",
    "the",
    "É",
    "1",
    "23",
    " ",
    "  ",
    "\n",
    "\r",
    "\t",
    ".",
    "/",
    "'",
    "'s",
    "'LL",
    "_",
    "中",
    "\u0301",
    "\xa0",
)


def _block_size(items: int) -> int:
    size = 64
    while items > size * _MOST_BLOCKS:
        size *= 2
    return size


def _size_in(section: Section) -> int:
    size: int = only_input(section, block=int)["block"]
    if size < 16:
        raise BadInput(section.title)
    return size


def _tokens(size: int, summed: Callable[[list[str]], str], view: View) -> list[str]:
    tokens = [token or "" for token in view.tokens]
    starts = range(0, len(tokens), size)
    return [f"ids {n}-{min(n + size, len(tokens)) - 1} {summed(tokens[n : n + size])}" for n in starts]


def _last_tokens(size: int, view: View) -> list[str]:
    """A vocabulary grows at its end, so there each token has a line. special.snap has the added ones."""
    last = next((n for n in reversed(range(view.size)) if n not in view.added and view.tokens[n] is not None), 0)
    first = last // size * size
    return [view.show([n]) for n in range(first, last + 1) if n not in view.added]


def _changed_tokens(model: Model, went: list[str], came: list[str]) -> list[str]:
    def sums(lines: list[str]) -> dict[tuple[str, str, str], str]:
        return {(m[1], m[2], m[3]): m[4] for line in lines if (m := _SUMMED_BLOCK.fullmatch(line))}

    recorded, found = sums(went), []
    for name, first, last in (block for block in sums(came) if block in recorded):
        view = next((each for each in model.tokenizer.views if each.name == name), model.tokenizer.view)
        tokens = [token or "" for token in view.tokens[int(first) : int(last) + 1]]
        found += [view.show([int(first) + n]) for n in located(tokens, recorded[name, first, last])]
    return list(dict.fromkeys(found))


def _decoding(size: int, view: View) -> list[str]:
    """What a decoder does to each token, in far larger blocks: a change to it touches many."""
    starts = range(0, view.size, size * 32)
    blocks = [[n for n in range(start, min(start + size * 32, view.size)) if n not in view.added] for start in starts]
    return [f"from id {start} {digest([text])}" for start, text in zip(starts, view.decode_all(blocks), strict=True)]


def _merges(model: Model, size: int) -> list[str]:
    """A block ends after a merge whose checksum says so. So a lost merge changes one line, not all that follow."""
    spec = model.tokenizer.algorithm_spec
    if isinstance(spec.get("vocab"), list):
        scores = [f"{score:.6g}" for _, score in spec["vocab"]]
        return [f"scores from id {n} {digest(scores[n : n + size])}" for n in range(0, len(scores), size)]
    merges = model.tokenizer.merges
    ends = [n for n, checksum in enumerate(map(crc32, map(str.encode, merges)), start=1) if not checksum % size]
    blocks = [merges[start:end] for start, end in zip([0, *ends], [*ends, len(merges)], strict=True) if start < end]
    return [f"{len(block)} merges from {quote(block[0])[:32].rstrip()} {digest(block)}" for block in blocks]


def _observe_vocabulary(model: Model, sections: list[Section]) -> list[Section]:
    views = model.tokenizer.distinct_views

    def lines(section: Section) -> list[str]:
        size = _size_in(section)
        observers: dict[str, Callable[[], list[str]]] = {
            "tokens": lambda: in_each_view(views, partial(_tokens, size, digest)),  # of format 1
            "all tokens": lambda: in_each_view(views, partial(_tokens, size, checksum)),
            "the last tokens": lambda: in_each_view(views, partial(_last_tokens, size)),
            "decoded tokens": lambda: in_each_view(views, partial(_decoding, size)),
            "merges or scores": lambda: _merges(model, size),
        }
        if section.title not in observers:
            raise BadInput(section.title)
        return observers[section.title]()

    return [Section(section.title, section.inputs, lines(section)) for section in sections]


def _vocabulary_inputs(model: Model) -> list[Section]:
    size = _block_size(model.tokenizer.view.size)
    sizes = {"the last tokens": 64, "all tokens": size, "decoded tokens": size, "merges or scores": size * 2}
    return [Section(title, [{"block": block}]) for title, block in sizes.items()]


def _digests(labels: list[str], texts: list[str], view: View) -> list[str]:
    return [f"{label} {digest_ids(ids)}" for label, ids in zip(labels, view.encode_all(texts), strict=True)]


def _code_point_blocks(section: Section) -> dict[str, str]:
    span = only_input(section, first=int, last=int, block=int)
    size = _size_in(section)
    if not 0 <= span["first"] <= span["last"] <= 0x10FFFF:
        raise BadInput(section.title)
    blocks = (range(n, min(n + size, span["last"] + 1)) for n in range(span["first"], span["last"] + 1, size))
    # The spaces keep one unknown character from swallowing its neighbours.
    return {f"U+{b[0]:04X}-{b[-1]:04X}": " ".join(map(chr, filterfalse(_is_surrogate, b))) for b in blocks}


def _mixed_blocks(section: Section) -> dict[str, str]:
    case = only_input(section, parts=list, length=int)
    parts: list[Any] = case["parts"]
    if not all(isinstance(part, str) for part in parts) or not 0 < case["length"] < 5 or len(parts) > 64:
        raise BadInput(section.title)
    rest = ["".join(mix) for mix in product(parts, repeat=case["length"] - 1)]
    return {f"from {piece(part)}": "".join(part + mix for mix in rest) for part in parts}


def _rewrites(view: View) -> list[str]:
    """No fixed input can hold every string that a rule may name, so the rules name the inputs here."""

    def named(stage: str) -> list[str]:
        patterns = (step.get("pattern", {}) for step in steps(view.spec(stage)))
        return sorted({pattern["String"] for pattern in patterns if pattern.get("String")})

    # A space and its stand-in are in every other input, and each version of transformers has its own way with them.
    lines = [
        f"normalizer {quote(text)} to {quote(result)}"
        for text in named("normalizer")
        if text not in " \u2581" and (result := view.backend.normalizer.normalize_str(text)) != text
    ]
    lines += [
        f"decoder {quote(text)} to {quote(result)}"
        for text in named("decoder")
        if text not in " \u2581" and (result := view.backend.decoder.decode([text])) != text
    ]
    rest = lines[_MOST_REWRITES:]
    return lines[:_MOST_REWRITES] + ([f"{len(rest)} more {digest(rest)}"] if rest else [])


def _observe_encoding(model: Model, sections: list[Section]) -> list[Section]:
    observed = []
    views = model.tokenizer.distinct_views if model.tokenizer.raw else model.tokenizer.encoders
    for section in sections:
        if section.title == _REWRITES:
            observed.append(Section(_REWRITES, [], in_each_view(model.tokenizer.views, _rewrites)))
            continue
        blocks = _code_point_blocks(section) if section.title.startswith("code points") else _mixed_blocks(section)
        lines = in_each_view(views, partial(_digests, list(blocks), list(blocks.values())))
        observed.append(Section(section.title, section.inputs, lines))
    return observed


def _encoding_inputs(model: Model) -> list[Section]:
    return [
        Section("mixes of letters, digits, spaces and signs", [{"parts": list(_MIX), "length": 3}]),
        Section(_REWRITES),
        Section("contractions", [{"parts": list(CONTRACTIONS), "length": 1}]),
        Section("code points of planes 0 and 1", [{"first": 0, "last": 0x1FFFF, "block": 128}]),
        Section("code points of plane 14", [{"first": 0xE0000, "last": 0xE01FF, "block": 128}]),
    ]


VOCABULARY = Topic(
    "vocabulary", "The vocabulary", has_tokenizer, _vocabulary_inputs, _observe_vocabulary, explain=_changed_tokens
)
ENCODING = Topic("encoding", "The encoding of some characters", has_tokenizer, _encoding_inputs, _observe_encoding)
