"""Whether text survives encoding and decoding."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.checkpoint.config import TOKENIZER_CONFIG
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.round_trip import RoundTrip, blame, is_harmed, round_trip_of
from pytest_tokcheck.checkpoint.views import RAW, View, contrast_ids
from pytest_tokcheck.core.display import contrast, excerpt, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.results import Edit, Finding, Level
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.inputs import texts

_LOST = {"fail": "ordinary-text-lost", "warn": "some-text-lost", "note": "lossy-by-design"}


@check("tokens.round-trip", Need.TOKENIZER, Need.RANDOM_INPUTS)
def round_trip(model: Model, run: Run) -> Iterator[Finding]:
    """Decoding gives back the text that was encoded, in both views.

    A model cannot read or write what its tokenizer loses. Fixed prose and code come first, then random Unicode and
    whitespace. NFC, and SentencePiece's leading space, are conventions and pass. Encoders and T5 are lossy by design,
    and get a note.

    Example: a Lowercase normalizer is left in tokenizer.json, or `byte_fallback` is off and emoji become `<unk>`.

    Fix: restore the part of tokenizer.json that the finding names.
    """
    from pytest_tokcheck.inputs import search

    if model.config.has_ids_of_its_own:
        raise Inapplicable("a CTC head's decoding merges repeated letters, and an audio model writes no text")
    # The file comes first. What only the loader loses is the loader's fault, which files.views reports.
    for view in reversed(model.tokenizer.views):
        harmed = partial(is_harmed, view)
        ordinary = [text for text in run.each((*texts.ORDINARY, *run.options.texts)) if harmed(text)]
        garbled = [t.text for t in view.added.values() if not t.text.isascii()]  # tokens.added reports these
        ordinary = [text for text in ordinary if not any(word in text for word in garbled)]
        if ordinary:
            if view is model.tokenizer.views[-1]:
                level = _level(model, view, ordinary[0])
                yield _finding(model, view, level, ordinary[0], "lost", _LOST[level])
            return
        for kind in ("added-space", "folded"):
            if text := next((text for text in texts.ALL if round_trip_of(view, text) == kind), None):
                chat_breaks = kind == "added-space" and view.byte_level and model.chat.exists
                level = "note" if model.kind != "causal" else "fail" if chat_breaks else "warn"
                yield _finding(model, view, level, text, kind, f"{kind}{' in chats' * bool(chat_breaks)}")

        def harmed_in_context(text: str, view: View = view) -> bool:
            """A character that is lost even alone is left to tokens.code-points, which lists them all."""
            return is_harmed(view, text) and not any(is_harmed(view, f"({char})") for char in text)

        text = next(filter(harmed_in_context, run.each(texts.RARE)), None)
        text = text or run.search_texts(harmed_in_context, search.draw_text_or_spaces)
        if text:
            yield _finding(model, view, "warn" if model.kind == "causal" else "note", text, "lost", "rare-text-lost")


def _level(model: Model, view: View, text: str) -> Level:
    if model.kind in ("encoder", "seq2seq"):
        # Case and spacing may go by design. Plain English words may not.
        plain = texts.ENGLISH[1]
        kept = "".join(view.decode(view.encode(plain)).lower().split()) == "".join(plain.lower().split())
        return "warn" if view.byte_level or not kept else "note"
    by_design = not view.covers_bytes and (view.algorithm != "BPE" or text in texts.WORLD)
    return "warn" if by_design or text not in texts.ORDINARY else "fail"


def _finding(model: Model, view: View, level: Level, text: str, kind: RoundTrip, key: str) -> Finding:
    if level != "note" and len(text) > 12:
        text = texts.shortened(
            text, lambda shorter: round_trip_of(view, shorter) == kind and shorter == shorter.strip()
        )
    expected, actual = contrast(text, view.decode(view.encode(text)))
    part = blame(view, text)
    summary = {"added-space": "Text gains a leading space.", "folded": "Some characters are replaced by look-alikes."}
    return Finding(
        level,
        summary.get(kind, "Decoding does not give the text back."),
        key=key,
        same_as=("tokens.added/corrupt-text",) * part.startswith("the added token"),
        input=excerpt(text),
        expected=expected,
        actual=actual,
        labels=("", "text", "decoded"),
        cause=f"In {view.name}, {part} changes it.",
        fix="keep the original text: this tokenizer is lossy by design"
        if level == "note"
        else "unless the model was trained this way, restore that part from the original tokenizer",
        file=RAW if model.tokenizer.raw else "",
    )


@check("tokens.clean-up", Need.TOKENIZER)
def clean_up(model: Model, run: Run) -> Iterator[Finding]:
    """Decoding does not tidy spaces away.

    `clean_up_tokenization_spaces` was made for BERT. transformers 5 ignores it for BPE, and transformers 4 applies it.

    Example: under transformers 4, Llama 3's "x != y" decodes as "x!= y".

    Fix: set `clean_up_tokenization_spaces` to false in tokenizer_config.json.
    """
    if model.kind not in ("causal", "unknown"):
        raise Inapplicable("only a causal model writes code and tables")
    tokenizer, text = model.tokenizer.loaded.tokenizer, run.one("x != y")
    if model.config.read(TOKENIZER_CONFIG).get("clean_up_tokenization_spaces") and not is_harmed(
        model.tokenizer.view, text
    ):
        with quiet():
            now = tokenizer.decode(model.tokenizer.view.encode(text)).strip() != text
        edit = Edit(TOKENIZER_CONFIG, ("clean_up_tokenization_spaces",), False)
        yield Finding(
            "warn",
            f"{'Decoding' if now else 'Under transformers 4, decoding'} removes spaces before punctuation.",
            key="removes-spaces",
            input=quote(text),
            expected=quote(text),
            actual=quote(tokenizer.clean_up_tokenization(text)),
            labels=("", "text", "decoded"),
            cause=f"clean_up_tokenization_spaces is true in {TOKENIZER_CONFIG}. It changes code, "
            f"and makes streamed text differ from the whole reply.",
            fix=str(edit),
            file=edit.file,
            edits=(edit,),
        )


@check("tokens.deterministic", Need.TOKENIZER)
def deterministic(model: Model, run: Run) -> Iterator[Finding]:
    """The same text always gives the same ids, alone or in a batch.

    BPE dropout is a training aid that skips merges at random. Left on, it makes every prompt a different one.

    Example: tokenizer.json is saved with `"dropout": 0.1`.

    Fix: set `dropout` to null in tokenizer.json.
    """
    text = texts.ENGLISH[-1]
    for view in run.each(model.tokenizer.views):
        if view.dropout:
            view.backend.model.dropout = view.dropout
            try:
                samples = view.encode_all([text] * 200)
            finally:
                view.backend.model.dropout = None
            edit = Edit(RAW, ("model", "dropout"), None)
            steady = view.encode(text)
            first, second = contrast_ids(view, steady, view, next((ids for ids in samples if ids != steady), steady))
            yield Finding(
                "fail",
                "The same text gives different ids from call to call.",
                key="dropout",
                input=quote(text),
                expected=first,
                actual=second,
                labels=("input", "without dropout", "with it"),
                cause=f"BPE dropout of {view.dropout:.2g} is left on in {RAW}.",
                fix=str(edit),
                file=RAW,
                edits=(edit,),
            )
    with suppress(Skip):
        view = model.tokenizer.loaded
        batch = view.tokenizer(list(texts.ORDINARY), add_special_tokens=False)["input_ids"]
        for text, ids in run.each(zip(texts.ORDINARY, batch, strict=True)):
            if (alone := view.encode(text)) != ids:
                expected, actual = contrast_ids(view, alone, view, ids)
                yield Finding(
                    "fail",
                    "A text gives different ids in a batch than alone.",
                    key="batch-differs",
                    input=quote(text),
                    expected=expected,
                    actual=actual,
                    labels=("input", "alone", "in a batch"),
                    cause=f"The class {type(view.tokenizer).__name__} samples, or keeps state between texts.",
                    fix=f"in {TOKENIZER_CONFIG}, turn sampling off (sp_model_kwargs)",
                    file=TOKENIZER_CONFIG,
                )
                return
