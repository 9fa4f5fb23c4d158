"""Every code point, in batches."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache

from pytest_tokcheck.core.display import count, quote, ranges, runs
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.engine.kit import Cost, Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.tokenizing.round_trip import blame, classify, is_harmed
from pytest_tokcheck.tokenizing.views import RAW, View

_BLOCK = 256


@cache
def _code_points(profile: str) -> str:
    """quick: the first plane and the emoji. standard: all that are assigned, but for the private planes."""
    spans = {"quick": [range(0x3400), range(0xFB00, 0x10000), range(0x1F300, 0x1FB00)]}.get(profile)
    spans = spans or ([range(0x110000)] if profile == "nightly" else [range(0x32000), range(0xE0000, 0xE0200)])
    left_out = ("Cs",) if profile == "nightly" else ("Cs", "Cn")
    return "".join(char for span in spans for char in map(chr, span) if unicodedata.category(char) not in left_out)


def _changed(view: View, cases: list[str]) -> list[str]:
    decoded = view.decode_all(view.encode_all(cases))
    return [case for case, back in zip(cases, decoded, strict=True) if classify(view, case, back) == "lost"]


def _lost_in(view: View, blocks: list[str]) -> Iterator[str]:
    """Each character between brackets, a block at a time. Only where the brackets do not survive, one by one."""
    bracketed = [f"({')('.join(block[1:-1])})" for block in blocks]
    for block, back in zip(blocks, view.decode_all(view.encode_all(bracketed)), strict=True):
        chars, parts = block[1:-1], back.strip(" ")[1:-1].split(")(")
        if len(parts) == len(chars) and "(" not in chars:
            pairs = ((f"({char})", f"({part})") for char, part in zip(chars, parts, strict=True) if char != part)
            yield from (case for case, got in pairs if classify(view, case, got) == "lost")
        else:
            yield from _changed(view, [f"({char})" for char in chars])


LOST = Kinds("tokens.code-points").warn("lost-by-{step}", "{some_are} lost or changed: {characters}.")


@check("tokens.code-points", Need.TOKENIZER, cost=Cost.HEAVY)
def code_points(model: Model, run: Run) -> Iterator[Fault]:
    """Every character survives encoding and decoding, in both views.

    `standard` tries every assigned code point outside the private planes, and `nightly` all 1.1 million. A tokenizer
    that was not built to spell any text, such as BERT's or T5's, is skipped. The loss of control characters that no
    text holds is a note.

    Example: SmolLM2 has no token for six control characters, and drops them without a trace.

    Fix: remove the step that changes them. A missing byte token needs a new vocabulary, so filter the input.
    """
    if not model.tokenizer.view.covers_bytes:
        raise Inapplicable("the tokenizer is lossy by design")
    if any(is_harmed(view, text) for view in model.tokenizer.views for text in texts.ORDINARY):
        raise Skip("ordinary text is lost already: see tokens.round-trip and files.views")
    characters = run.batch(_code_points(run.options.profile))
    blocks = [f"({characters[start : start + _BLOCK]})" for start in range(0, len(characters), _BLOCK)]
    for view in reversed(model.tokenizer.distinct_views):
        # A character that Python's Unicode tables do not know yet may be composed, rightly, by the library's.
        composes = "NFC" in view.step_types("normalizer")
        lost = [case for case in _lost_in(view, _changed(view, blocks)) if not (composes and _is_unknown(view, case))]
        by_cause: dict[str, list[str]] = {}
        for first, last in runs(ord(case[1]) for case in lost):
            cases = [f"({chr(point)})" for point in range(first, last + 1)]
            by_cause.setdefault(blame(view, cases[0]), []).extend(cases)
        for part, cases in by_cause.items():
            yield LOST(
                level="note" if all(_is_unused_control(case[1]) for case in cases) else "warn",
                same_as=("tokens.added/garbled",) if part.startswith("the added token") else (),
                step=re.split("[(,]", part)[0].removeprefix("the ").partition(" token ")[0],
                some_are=count(len(cases), "character", "is", "are"),
                characters=ranges((ord(case[1]) for case in cases), "U+{:04X}"),
                input=quote(cases[0]),
                expected=quote(cases[0]),
                actual=quote(view.decode(view.encode(cases[0]))),
                labels=("", "text", "decoded"),
                cause=f"In {view.name}, {part} changes it. The model never sees these characters.",
                fix="replace them before encoding; or, if the tokenizer once kept them, restore it",
                file=RAW if model.tokenizer.raw else "",
            )


def _is_unused_control(char: str) -> bool:
    """Neither text nor a terminal's output holds it."""
    return unicodedata.category(char) == "Cc" and char not in "\t\n\r\x1b"


def _is_unknown(view: View, case: str) -> bool:
    return unicodedata.category(case[1]) == "Cn" and view.backend.normalizer.normalize_str(case) != case
