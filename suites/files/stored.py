"""What a trainer or a newer library leaves in the files when it saves them."""

from collections.abc import Iterator

from pytest_tokcheck.backends.loader import has_tokenizer_class, quiet, transformers_version
from pytest_tokcheck.comparison import differences
from pytest_tokcheck.core.display import excerpt, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip, first_line
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.engine.kit import Cost, Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.tokenizing.loading import open_loaded, open_saved
from pytest_tokcheck.tokenizing.views import RAW, LoadedView, contrast_ids

_ONLY_IN_VERSION_5 = ("TokenizersBackend", "PythonBackend", "SentencePieceBackend", "MistralCommonBackend")


STORED = Kinds("files.stored-limits")
CUTS = STORED.warn("truncation", "tokenizer.json cuts every text to {limit} tokens.")
PADS = STORED.warn("padding", "tokenizer.json pads {what}.")


@check("files.stored-limits", Need.GENERATIVE, Need.TOKENIZER)
def stored_limits(model: Model, run: Run) -> Iterator[Fault]:
    """A generative model's tokenizer.json stores no truncation and no padding.

    `save_pretrained` keeps whatever the last call used. AutoTokenizer hides it; every runtime that reads the file
    itself obeys it. So this warns. Embedding models set both on purpose: see files.embedder-limits.

    Example: after training with `max_length=512`, a server silently cuts every prompt to 512 tokens.

    Fix: set `truncation` and `padding` to null in tokenizer.json.
    """
    raw = model.tokenizer.raw
    if raw is None:
        raise Inapplicable(f"the folder has no {RAW}")
    run.batch((raw.truncation, raw.padding))
    if raw.truncation:
        limit = raw.truncation["max_length"]
        edit = Edit(RAW, ("truncation",), None)
        yield CUTS(
            limit=f"{limit:,}",
            input=f"a text of {limit + 1:,} tokens",
            expected=f"{limit + 1:,} ids",
            actual=f"{limit:,} ids: {quote(raw.truncation)}",
            cause="A truncation setting was saved into the file. AutoTokenizer hides it, and other runtimes obey it.",
            fix=edit,
        )
    if raw.padding:
        edit = Edit(RAW, ("padding",), None)
        raw.backend.enable_padding(**raw.padding)
        try:
            padded = raw.encode_all(["Hi", texts.ENGLISH[1]])[0]
        finally:
            raw.backend.no_padding()
        yield PADS(
            what="every text" if raw.padding["length"] else "each batch",
            input='"Hi", in a batch with a longer text',
            expected=raw.show(raw.encode("Hi")),
            actual=f"{len(padded):,} ids: {raw.show_near(padded, width=4)}",
            cause="A padding setting was saved into the file. AutoTokenizer hides it, and other runtimes obey it.",
            fix=edit,
        )


PORTABLE = Kinds("files.portable")
VERSION_5_CLASS = PORTABLE.warn(
    "version-5-class", "transformers 4 cannot load this folder: it has no class {name}.", runtimes=("transformers-4",)
)
UNKNOWN_CLASS = PORTABLE.warn("unknown-class", "transformers has no class {name}.")
LISTED_EXTRAS = PORTABLE.warn(
    "extra-special-tokens",
    "transformers 4 cannot load this folder: extra_special_tokens is a list.",
    runtimes=("transformers-4",),
)


@check("files.portable")
def portable(model: Model, run: Run) -> Iterator[Fault]:
    """tokenizer_config.json holds nothing that only transformers 5 can read.

    Many servers and converters still bundle transformers 4, which then cannot load the folder at all.

    Example: transformers 5 saves `"tokenizer_class": "TokenizersBackend"`.

    Fix: name the class `PreTrainedTokenizerFast`, and move a list of `extra_special_tokens` to
    `additional_special_tokens`.
    """
    if model.files.gguf or not model.config.has(TOKENIZER_CONFIG):
        raise Inapplicable(f"the folder has no {TOKENIZER_CONFIG}")
    config = model.config.read(TOKENIZER_CONFIG)
    if (name := run.one(config.get("tokenizer_class"))) in _ONLY_IN_VERSION_5:
        edit = Edit(TOKENIZER_CONFIG, ("tokenizer_class",), "PreTrainedTokenizerFast")
        yield VERSION_5_CLASS(
            name=name,
            input=f'"tokenizer_class": "{name}"',
            actual=f"ValueError: Tokenizer class {name} does not exist",
            labels=("input", "", "transformers 4"),
            cause="That name came with transformers 5, which also knows the older one.",
            fix=str(edit),
            file=edit.file,
            edits=(edit,) if model.tokenizer.raw else (),
        )
    elif (
        isinstance(name, str)
        and "auto_map" not in config | model.config.read("config.json")
        and not has_tokenizer_class(name)
    ):
        yield UNKNOWN_CLASS(
            name=name,
            input=f'"tokenizer_class": {quote(name)}',
            cause="transformers 5 falls back to a general class. transformers 4 cannot load the folder.",
            fix=f"in {TOKENIZER_CONFIG}, correct the name, or write PreTrainedTokenizerFast",
            file=TOKENIZER_CONFIG,
        )
    if isinstance(extra := run.one(config.get("extra_special_tokens")), list):
        edits = (
            Edit(TOKENIZER_CONFIG, ("extra_special_tokens",), {}),
            Edit(
                TOKENIZER_CONFIG,
                ("additional_special_tokens",),
                [*(config.get("additional_special_tokens") or ()), *extra],
            ),
        )
        yield LISTED_EXTRAS(
            input=f'"extra_special_tokens": {quote(extra)[:80]}',
            actual="AttributeError: 'list' object has no attribute 'keys'",
            labels=("input", "", "transformers 4"),
            cause="transformers 4 wants an object there, and the list under another name.",
            fix=f'in {TOKENIZER_CONFIG}, rename "extra_special_tokens" to "additional_special_tokens"',
            file=TOKENIZER_CONFIG,
            edits=edits,
        )


RELOAD = Kinds("files.reload")
CANNOT_SAVE = RELOAD.warn("cannot-save", "The tokenizer cannot be saved.")
SAVING_CHANGES = RELOAD.warn(
    "changes-ids",
    "Saving with transformers {version} changes what tokenizer.json does.",
    same_as=tuple(
        f"files.agreement/{key}" for key in ("used-ids", "used-token-missing", "unused-token-missing", "flags-{id}")
    ),
)
LOST_IN_SAVING = RELOAD.fail(
    "ordinary-text-changes", "The tokenizer gives different ids after it is saved and loaded again."
)
RARE_LOST_IN_SAVING = RELOAD.warn("rare-text-changes", LOST_IN_SAVING.summary)


@check("files.reload", Need.TOKENIZER, cost=Cost.SLOW)
def reload(model: Model, run: Run) -> Iterator[Fault]:
    """Loading the tokenizer and saving it gives a tokenizer.json that behaves as the original does.

    Every trainer does this, so each fine-tune inherits the saved file. The order of keys and the format of merges may
    change. A difference that files.views reports is not reported again. A tokenizer in memory is compared
    with what AutoTokenizer loads after a save. The `quick` profile skips this check.

    Example: the loader adds a token that only tokenizer_config.json names, and the saved file splits text around it.

    Fix: make the original files agree, or copy them into a fine-tune in place of the saved ones.
    """
    loaded, raw = model.tokenizer.loaded, model.tokenizer.raw
    if raw is None or loaded.backend is None:
        raise Inapplicable(f"the folder has no {RAW}")
    if model.source.objects:
        yield from _lost_in_saving(model, run)
        return
    raw.require_sane_ids()
    try:
        with scratch_folder() as scratch, quiet():
            loaded.tokenizer.save_pretrained(scratch)
            saved = open_saved(scratch / RAW, model.files.tokenizer_folder.root / RAW, raw)
    except Skip:
        raise
    except Exception as error:
        cause = f"save_pretrained, or reading what it wrote, raises {first_line(error)}"
        yield CANNOT_SAVE(cause=cause, fix=f"correct that value in {TOKENIZER_CONFIG}")
        return
    assert saved
    if any(loaded.encode(text, special=True) != raw.encode(text, special=True) for text in texts.ALL):
        raise Skip("the loader already differs from the file: see files.views")
    added = [f"a{token.text} b" for token in (*loaded.added.values(), *raw.added.values())]
    cases = run.batch(list(dict.fromkeys((*texts.ALL, *added))))
    for text, before, after in differences(cases, [raw.encode_all], saved.encode_all)[:1]:
        expected, actual = contrast_ids(raw, before, saved, after)
        yield SAVING_CHANGES(
            version=transformers_version(),
            input=excerpt(text),
            expected=expected,
            actual=actual,
            labels=("input", "original", "saved"),
            cause=f"The loader adds to the file what {TOKENIZER_CONFIG} says, and save_pretrained writes the sum.",
            fix=f"make {RAW} and {TOKENIZER_CONFIG} list the same added tokens, with the same flags",
            file=RAW,
        )


def _lost_in_saving(model: Model, run: Run) -> Iterator[Fault]:
    now = model.tokenizer.loaded
    later = LoadedView(open_loaded(model.files.folder, trust_remote_code=False))
    for text in run.each((*texts.ALL, model.chat.sample_text)):
        if (before := now.encode(text, special=True)) != (after := later.encode(text, special=True)):
            expected, actual = contrast_ids(now, before, later, after)
            yield (LOST_IN_SAVING if text in texts.ORDINARY else RARE_LOST_IN_SAVING)(
                input=excerpt(text),
                expected=expected,
                actual=actual,
                labels=("input", "in memory", "loaded again"),
                cause=f"It loads as a {type(later.tokenizer).__name__}, without what was changed in memory.",
                fix=(
                    "save it as PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer), "
                    "with its special tokens and its chat template"
                ),
                file=TOKENIZER_CONFIG,
            )
            return
