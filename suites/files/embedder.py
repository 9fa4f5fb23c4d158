"""An embedding model's pooling and limits, from the files of sentence-transformers."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Edit, Level
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG, Field
from pytest_tokcheck.files.embedder import Embedder
from pytest_tokcheck.tokenizing.views import RAW, View

from .configs import has_absolute_positions

_ENDS = (("bos", "cls", "before"), ("eos", "lasttoken", "after"))


def _embedder(model: Model) -> Embedder:
    if not model.files.embedder:
        raise Inapplicable("the model is not an embedder of sentence-transformers")
    return model.files.embedder


POOLING = Kinds("files.pooling")
NO_POOLING_FILE = POOLING.warn("no-pooling-file", "{name} is missing.")
FLAG_DISAGREES = POOLING.warn("{role}-flag", "add_{role}_token is {flag}, but {view} adds {token}.")
POOLED_MISSING = POOLING.fail("{mode}-missing", "The model pools the token {side} the text, and encoding adds none.")


@check("files.pooling", Need.TOKENIZER)
def pooling(model: Model, run: Run) -> Iterator[Fault]:
    """The token that an embedder pools is there, and `add_bos_token` and `add_eos_token` say what encoding does.

    Without its CLS or EOS token, the vector is that of the text's first or last word. Nothing raises, and search gets
    worse.

    Example: `add_eos_token` is true, and transformers 5 follows tokenizer.json, whose post-processor adds no EOS.

    Fix: make the post-processor and the flags add what the model was trained with.
    """
    embedder, declared = _embedder(model), model.config.read(TOKENIZER_CONFIG)
    if embedder.lacks_pooling_file:
        file, cause = embedder.pooling_file, "modules.json names it, so sentence-transformers cannot load the model."
        fix = "copy its folder from the model that this came from"
        yield NO_POOLING_FILE(name=file, cause=cause, fix=fix, file="modules.json")
    for view in run.each(model.tokenizer.views):
        for (role, mode, place), added in zip(_ENDS, view.wrapping, strict=True):
            flag = declared.get(f"add_{role}_token")
            if isinstance(flag, bool) and flag != bool(added) and view.algorithm != "WordPiece":
                kind = FLAG_DISAGREES
                cause = "transformers 5 ignores the flag, and follows the post_processor. llama.cpp follows the flag."
            elif mode in embedder.modes and not added:
                kind = POOLED_MISSING
                cause = f"{embedder.pooling_file} pools it, and the post_processor of {view.name} does not add it."
            else:
                continue
            level: Level = "fail" if mode == "cls" and view.algorithm == "WordPiece" else "warn"
            if kind is POOLED_MISSING and mode == "lasttoken" and model.chat.exists:
                level = "note"  # With a template, the caller may append the token.
            yield kind(
                role=role,
                flag=quote(flag),
                view=RAW if model.tokenizer.raw else view.name,
                token=role.upper() if added else f"no {role.upper()}",
                mode=mode,
                side=place,
                level=level,
                input=quote("Hello"),
                actual=view.show(view.encode("Hello", special=True)),
                labels=("input", "", view.name),
                cause=cause + " So the vector is that of a word of the text." * (mode in embedder.modes and not added),
                fix=(
                    f"find out whether the model was trained with a special token {place} the text, and make "
                    f"the post_processor of {RAW} and add_{role}_token in {TOKENIZER_CONFIG} both say so"
                ),
                file=RAW if model.tokenizer.raw else TOKENIZER_CONFIG,
            )


LIMITS = Kinds("files.embedder-limits")
BEYOND_POSITIONS = LIMITS.fail("beyond-positions", "max_seq_length is {limit}, and the model has {most} positions.")
CUTS_ELSEWHERE = LIMITS.warn(
    "truncation-differs", "tokenizer.json cuts texts at {stored} tokens, and sentence-transformers at {limit}."
)
NO_PAD = LIMITS.fail("no-pad", "The tokenizer has no pad token.")
OTHER_PAD = LIMITS.warn("pad-id-differs", "tokenizer.json pads with {stored}, and the pad token is {token}.")
PADS_LEFT = LIMITS.warn("left-padding", "The tokenizer pads on the left, so a text's vector depends on its batch.")


@check("files.embedder-limits", Need.TOKENIZER)
def limits(model: Model, run: Run) -> Iterator[Fault]:
    """An embedder's length limits and padding agree, so that every runtime gives a text the same vector.

    sentence-transformers cuts at `max_seq_length`. Runtimes that read only tokenizer.json cut and pad as that says.

    Example: all-MiniLM-L6-v2 has a `max_seq_length` of 256, and its tokenizer.json cuts at 128.

    Fix: give `truncation` in tokenizer.json the length of `max_seq_length`, and keep that within the model's positions.
    """
    limit, raw = run.one(_embedder(model)).limit, model.tokenizer.raw
    context = model.config.number("max_position_embeddings", "n_positions")
    if limit and context and has_absolute_positions(model, context) and limit.value > (most := _usable(model, context)):
        yield BEYOND_POSITIONS(
            limit=f"{limit.value:,}",
            most=f"{most:,}",
            cause=f"A longer text than {context} allows crashes the model.",
            fix=limit.set(most),
        )
        limit = replace(limit, value=most)
    if limit and raw and raw.truncation and (stored := raw.truncation["max_length"]) != limit.value:
        edits = [Edit(RAW, ("truncation", "max_length"), limit.value)]
        edits += [Edit(RAW, ("padding", "strategy"), "BatchLongest")] * bool(raw.padding and raw.padding["length"])
        yield CUTS_ELSEWHERE(
            stored=f"{stored:,}",
            limit=f"{limit.value:,}",
            expected=f"{limit.value:,}, from {limit}",
            actual=f"{stored:,}, from truncation in {RAW}",
            cause="A runtime that reads the file itself gives a long text a different vector.",
            fix="; ".join(map(str, edits)),
            file=RAW,
            edits=tuple(edits),
        )
    if _embedder(model).pads:
        yield from _padding(model, raw, context)


def _usable(model: Model, context: Field) -> int:
    """RoBERTa and its kin count positions from after their pad id, so that 514 rows hold 512."""
    return int(
        context.value - 2 if model.tokenizer.special_id("pad_token") == 1 and context.value % 64 == 2 else context.value
    )


def _padding(model: Model, raw: View | None, context: Field | None) -> Iterator[Fault]:
    pad, declared = model.tokenizer.special_id("pad_token"), model.config.read(TOKENIZER_CONFIG)
    if pad is None:
        cause = "sentence-transformers pads every batch, so encode() raises."
        fix = f'in {TOKENIZER_CONFIG}, set "pad_token" to a special token'
        yield NO_PAD(cause=cause, fix=fix, file=TOKENIZER_CONFIG)
    elif raw and raw.padding and raw.padding["pad_id"] != pad:
        edits = (Edit(RAW, ("padding", "pad_id"), pad), Edit(RAW, ("padding", "pad_token"), raw.token(pad)))
        yield OTHER_PAD(
            stored=raw.name_of(raw.padding["pad_id"]),
            token=raw.name_of(pad),
            cause="A model that finds its padding by id then reads it as text.",
            fix="; ".join(map(str, edits)),
            file=RAW,
            edits=edits,
        )
    is_bert = model.tokenizer.view.algorithm == "WordPiece"  # Others skip the padding when they count positions.
    if declared.get("padding_side") == "left" and is_bert and context and has_absolute_positions(model, context):
        edit = Edit(TOKENIZER_CONFIG, ("padding_side",), "right")
        yield PADS_LEFT(
            cause="The model counts positions from the start of the row, and padding shifts them.", fix=edit
        )
