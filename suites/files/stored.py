"""What a trainer or a newer library leaves in the files when it saves them."""

from collections.abc import Iterator

from pytest_tokcheck.backends.loader import has_tokenizer_class, quiet, transformers_version
from pytest_tokcheck.checkpoint.config import TOKENIZER_CONFIG
from pytest_tokcheck.checkpoint.loading import open_loaded, open_saved
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.views import RAW, LoadedView, contrast_ids
from pytest_tokcheck.core.display import excerpt, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip, first_line
from pytest_tokcheck.core.results import Edit, Finding
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.engine.needs import Cost, Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.inputs import texts

_ONLY_IN_VERSION_5 = ("TokenizersBackend", "PythonBackend", "SentencePieceBackend", "MistralCommonBackend")


@check("files.stored-limits", Need.GENERATIVE, Need.TOKENIZER)
def stored_limits(model: Model, run: Run) -> Iterator[Finding]:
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
        yield Finding(
            "warn",
            f"{RAW} cuts every text to {limit:,} tokens.",
            key="truncation",
            input=f"a text of {limit + 1:,} tokens",
            expected=f"{limit + 1:,} ids",
            actual=f"{limit:,} ids: {quote(raw.truncation)}",
            cause="A truncation setting was saved into the file. AutoTokenizer hides it, and other runtimes obey it.",
            fix=str(edit),
            file=RAW,
            edits=(edit,),
        )
    if raw.padding:
        edit = Edit(RAW, ("padding",), None)
        raw.backend.enable_padding(**raw.padding)
        try:
            padded = raw.encode_all(["Hi", texts.ENGLISH[1]])[0]
        finally:
            raw.backend.no_padding()
        yield Finding(
            "warn",
            f"{RAW} pads {'every text' if raw.padding['length'] else 'each batch'}.",
            key="padding",
            input='"Hi", in a batch with a longer text',
            expected=raw.show(raw.encode("Hi")),
            actual=f"{len(padded):,} ids: {raw.show_near(padded, width=4)}",
            cause="A padding setting was saved into the file. AutoTokenizer hides it, and other runtimes obey it.",
            fix=str(edit),
            file=RAW,
            edits=(edit,),
        )


@check("files.portable")
def portable(model: Model, run: Run) -> Iterator[Finding]:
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
        yield Finding(
            "warn",
            f"transformers 4 cannot load this folder: it has no class {name}.",
            key="version-5-class",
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
        yield Finding(
            "warn",
            f"transformers has no class {name}.",
            key="unknown-class",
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
        yield Finding(
            "warn",
            "transformers 4 cannot load this folder: extra_special_tokens is a list.",
            key="extra-special-tokens",
            input=f'"extra_special_tokens": {quote(extra)[:80]}',
            actual="AttributeError: 'list' object has no attribute 'keys'",
            labels=("input", "", "transformers 4"),
            cause="transformers 4 wants an object there, and the list under another name.",
            fix=f'in {TOKENIZER_CONFIG}, rename "extra_special_tokens" to "additional_special_tokens"',
            file=TOKENIZER_CONFIG,
            edits=edits,
        )


@check("files.reload", Need.TOKENIZER, cost=Cost.SLOW)
def reload(model: Model, run: Run) -> Iterator[Finding]:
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
        yield Finding(
            "warn",
            "The tokenizer cannot be saved.",
            key="cannot-save",
            cause=cause,
            fix=f"correct that value in {TOKENIZER_CONFIG}",
        )
        return
    assert saved
    if any(loaded.encode(text, special=True) != raw.encode(text, special=True) for text in texts.ALL):
        raise Skip("the loader already differs from the file: see files.views")
    added = [f"a{token.text} b" for token in (*loaded.added.values(), *raw.added.values())]
    cases = list(run.each(dict.fromkeys((*texts.ALL, *added))))
    for text, before, after in zip(cases, raw.encode_all(cases), saved.encode_all(cases), strict=True):
        if before != after:
            expected, actual = contrast_ids(raw, before, saved, after)
            yield Finding(
                "warn",
                f"Saving with transformers {transformers_version()} changes what {RAW} does.",
                key="changes-ids",
                same_as=("files.agreement/used-", "files.agreement/unused-token", "files.agreement/flags"),
                input=excerpt(text),
                expected=expected,
                actual=actual,
                labels=("input", "original", "saved"),
                cause=f"The loader adds to the file what {TOKENIZER_CONFIG} says, and save_pretrained writes the sum.",
                fix=f"make {RAW} and {TOKENIZER_CONFIG} list the same added tokens, with the same flags",
                file=RAW,
            )
            return


def _lost_in_saving(model: Model, run: Run) -> Iterator[Finding]:
    now = model.tokenizer.loaded
    later = LoadedView(open_loaded(model.files.folder, trust_remote_code=False))
    for text in run.each((*texts.ALL, model.chat.sample_text)):
        if (before := now.encode(text, special=True)) != (after := later.encode(text, special=True)):
            expected, actual = contrast_ids(now, before, later, after)
            yield Finding(
                "fail" if text in texts.ORDINARY else "warn",
                "The tokenizer gives different ids after it is saved and loaded again.",
                key=f"{'ordinary' if text in texts.ORDINARY else 'rare'} text changes",
                input=excerpt(text),
                expected=expected,
                actual=actual,
                labels=("input", "in memory", "loaded again"),
                cause=f"It loads as a {type(later.tokenizer).__name__}, without what was changed in memory.",
                fix="save it as PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer), "
                "with its special tokens and its chat template",
                file=TOKENIZER_CONFIG,
            )
            return
