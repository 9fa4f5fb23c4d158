"""Whether text survives encoding and decoding."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from pytest_tokcheck.backends.loader import quiet
from pytest_tokcheck.core.display import contrast, excerpt, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.tokenizing.round_trip import blame, is_harmed, round_trip_of
from pytest_tokcheck.tokenizing.views import RAW, View, contrast_ids

ROUND_TRIP = Kinds("tokens.round-trip")
ORDINARY_LOST = ROUND_TRIP.fail("ordinary-text-lost", "Decoding does not give the text back.")
SOME_LOST = ROUND_TRIP.warn("some-text-lost", ORDINARY_LOST.summary)
RARE_LOST = ROUND_TRIP.warn("rare-text-lost", ORDINARY_LOST.summary)
BY_DESIGN = ROUND_TRIP.note("lossy-by-design", ORDINARY_LOST.summary)
SPACE_IN_CHATS = ROUND_TRIP.fail("added-space-in-chats", "Text gains a leading space.")
ADDED_SPACE = ROUND_TRIP.warn("added-space", SPACE_IN_CHATS.summary)
FOLDED = ROUND_TRIP.warn("folded", "Some characters are replaced by look-alikes.")


@check("tokens.round-trip", Need.TOKENIZER, Need.RANDOM_INPUTS)
def round_trip(model: Model, run: Run) -> Iterator[Fault]:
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
                yield _fault(model, view, _kind_of_loss(model, view, ordinary[0]), ordinary[0])
            return
        breaks_chats = view.byte_level and model.chat.exists
        for change, kind in (("added-space", SPACE_IN_CHATS if breaks_chats else ADDED_SPACE), ("folded", FOLDED)):
            if text := next((text for text in texts.ALL if round_trip_of(view, text) == change), None):
                yield _fault(model, view, kind, text, by_design=model.kind != "causal")

        def harmed_in_context(text: str, view: View = view) -> bool:
            """A character that is lost even alone is left to tokens.code-points, which lists them all."""
            return is_harmed(view, text) and not any(is_harmed(view, f"({char})") for char in text)

        text = next(filter(harmed_in_context, run.each(texts.RARE)), None)
        text = text or run.search_texts(harmed_in_context, search.draw_text_or_spaces)
        if text:
            yield _fault(model, view, RARE_LOST, text, by_design=model.kind != "causal")


def _kind_of_loss(model: Model, view: View, text: str) -> Kind:
    if model.kind in ("encoder", "seq2seq"):
        # Case and spacing may go by design. Plain English words may not.
        plain = texts.ENGLISH[1]
        kept = "".join(view.decode(view.encode(plain)).lower().split()) == "".join(plain.lower().split())
        return SOME_LOST if view.byte_level or not kept else BY_DESIGN
    by_design = not view.covers_bytes and (view.algorithm != "BPE" or text in texts.WORLD)
    return SOME_LOST if by_design or text not in texts.ORDINARY else ORDINARY_LOST


def _fault(model: Model, view: View, kind: Kind, text: str, *, by_design: bool = False) -> Fault:
    level, change = "note" if by_design else kind.level, round_trip_of(view, text)
    if level != "note" and len(text) > 12:
        text = texts.shortened(
            text, lambda shorter: round_trip_of(view, shorter) == change and shorter == shorter.strip()
        )
    expected, actual = contrast(text, view.decode(view.encode(text)))
    part = blame(view, text)
    return kind(
        level=level,
        same_as=("tokens.added/corrupt-text",) * part.startswith("the added token"),
        input=excerpt(text),
        expected=expected,
        actual=actual,
        labels=("", "text", "decoded"),
        cause=f"In {view.name}, {part} changes it.",
        fix=(
            "keep the original text: this tokenizer is lossy by design"
            if level == "note"
            else "unless the model was trained this way, restore that part from the original tokenizer"
        ),
        file=RAW if model.tokenizer.raw else "",
    )


CLEAN_UP = Kinds("tokens.clean-up").warn("removes-spaces", "{decoding} removes spaces before punctuation.")


@check("tokens.clean-up", Need.TOKENIZER)
def clean_up(model: Model, run: Run) -> Iterator[Fault]:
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
        yield CLEAN_UP(
            decoding="Decoding" if now else "Under transformers 4, decoding",
            runtimes=() if now else ("transformers-4",),
            input=quote(text),
            expected=quote(text),
            actual=quote(tokenizer.clean_up_tokenization(text)),
            labels=("", "text", "decoded"),
            cause=(
                f"clean_up_tokenization_spaces is true in {TOKENIZER_CONFIG}. It changes code, "
                f"and makes streamed text differ from the whole reply."
            ),
            fix=edit,
        )


STEADY = Kinds("tokens.deterministic")
DROPOUT = STEADY.fail("dropout", "The same text gives different ids from call to call.")
BATCH_DIFFERS = STEADY.fail("batch-differs", "A text gives different ids in a batch than alone.")


@check("tokens.deterministic", Need.TOKENIZER)
def deterministic(model: Model, run: Run) -> Iterator[Fault]:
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
            yield DROPOUT(
                input=quote(text),
                expected=first,
                actual=second,
                labels=("input", "without dropout", "with it"),
                cause=f"BPE dropout of {view.dropout:.2g} is left on in {RAW}.",
                fix=edit,
            )
    with suppress(Skip):
        view = model.tokenizer.loaded
        batch = view.tokenizer(list(texts.ORDINARY), add_special_tokens=False)["input_ids"]
        for text, ids in run.each(zip(texts.ORDINARY, batch, strict=True)):
            if (alone := view.encode(text)) != ids:
                expected, actual = contrast_ids(view, alone, view, ids)
                yield BATCH_DIFFERS(
                    input=quote(text),
                    expected=expected,
                    actual=actual,
                    labels=("input", "alone", "in a batch"),
                    cause=f"The class {type(view.tokenizer).__name__} samples, or keeps state between texts.",
                    fix=f"in {TOKENIZER_CONFIG}, turn sampling off (sp_model_kwargs)",
                    file=TOKENIZER_CONFIG,
                )
                return
