"""How a text differs after encoding and decoding, and which part of the tokenizer changed it."""

import unicodedata
from typing import Literal

from pytest_tokcheck.backends.private import normalizer_from
from pytest_tokcheck.tokenizing.views import View, steps

# From harmless to harmful.
RoundTrip = Literal["none", "convention", "added-space", "folded", "lost"]


def round_trip_of(view: View, text: str) -> RoundTrip:
    return classify(view, text, view.decode(view.encode(text)))


def is_harmed(view: View, text: str) -> bool:
    return round_trip_of(view, text) == "lost"


def classify(view: View, text: str, back: str) -> RoundTrip:
    """A convention is NFC, or SentencePiece's handling of a leading space and of U+2581. Folding is NFKC."""
    if back == text:
        return "none"
    if not view.byte_level:
        text, back = text.replace("\u2581", " "), back.replace("\u2581", " ")
    forms: tuple[tuple[Literal["NFC", "NFKC"], RoundTrip], ...] = (("NFC", "convention"), ("NFKC", "folded"))
    for form, kind in forms:
        given, got = unicodedata.normalize(form, text), unicodedata.normalize(form, back)
        if got == given or (" " + got == given and not view.byte_level):
            return kind
        if got == " " + given:
            return "added-space" if kind == "convention" else kind
    return "lost"


def blame(view: View, text: str) -> str:
    """The first part of the pipeline that loses some of the text."""
    backend = view.backend
    if backend is None:
        return "its Python class"
    for step in steps(view.spec("normalizer")):
        changed = normalizer_from(step).normalize_str(text)
        if classify(view, text, changed) in ("folded", "lost"):
            return f"the normalizer ({step['type']})"
    normalized = backend.normalizer.normalize_str(text) if backend.normalizer else text
    whole = [(normalized, (0, len(normalized)))]
    parts = backend.pre_tokenizer.pre_tokenize_str(normalized) if backend.pre_tokenizer else whole
    words = [word for word, _ in parts]
    pre_tokenizer = f"the pre_tokenizer ({', '.join(view.step_types('pre_tokenizer')) or 'none'})"
    if len({place for _, span in parts for place in range(*span)}) < len(normalized):
        return pre_tokenizer
    ids = view.encode(text)
    if matched := [n for n in ids if n in view.added and view.added[n].text in text]:
        return f"the added token {view.name_of(matched[0])}"
    tokens = [view.token(n) or "" for n in ids]
    if not set("".join(words)) <= set("".join(tokens)) and not any(token.startswith("<0x") for token in tokens):
        if view.byte_level and "ByteLevel" not in pre_tokenizer:
            return f"{pre_tokenizer}, which lacks the ByteLevel step that the vocabulary needs,"
        fallback_off = view.id_of("<0xF0>") is not None and not getattr(backend.model, "byte_fallback", True)
        return "the model, whose byte_fallback is off," if fallback_off else "a gap in the vocabulary"
    if (
        any(step.get("add_prefix_space") for step in steps(view.spec("pre_tokenizer")))
        and view.decode(ids) == " " + text
    ):
        return "the pre_tokenizer (add_prefix_space)"
    return f"the decoder ({', '.join(view.step_types('decoder')) or 'none'})"
