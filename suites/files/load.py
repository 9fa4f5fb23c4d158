"""Whether the folder loads at all."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_tokcheck.backends.gguf_file import GgufFile
from pytest_tokcheck.backends.hub import OFFLINE
from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Run, check
from pytest_tokcheck.tokenizing.gguf_view import LLAMA_CPP

LOAD = Kinds("files.load")
UNUSABLE = LOAD.fail("unusable", "{damage}.")
NOTHING_TO_CHECK = LOAD.fail("nothing-to-check", "Nothing can be checked: {problem}.")
CACHED = LOAD.warn("cached-commit", "The cache's commit {commit} was checked, because {reason}.")
REFUSED = LOAD.warn("refused", "{refusal}.")
NO_SPLIT_PATTERN = LOAD.warn("no-split-pattern", "{gguf} names no split pattern.")
WHOSE_IDS = LOAD.note("whose-ids", "The ids that are shown and recorded come from {reader}.", urgent=True)


@check("files.load", loads=True)
def load(model: Model, run: Run) -> Iterator[Fault]:
    """The files are there, are whole, and give a tokenizer that encodes text.

    transformers 5 loads a folder without a vocabulary, and encodes every text as nothing. When this check fails, all
    the others skip, so no setting accepts its failure. It warns when the Hub does not answer and a cached commit stands
    in, unless `HF_HUB_OFFLINE` is set. It also fails when nothing can be read without the model's own code or its base.

    Example: a clone made without Git LFS has a three-line pointer in place of tokenizer.json.

    Fix: restore the file that the finding names.
    """
    try:
        run.one(model).require_intact()
    except Unusable as damage:
        file = damage.file if damage.file != model.source.label and "." in damage.file else ""
        cause = f"{f'Without {file}, the' if file else 'The'} model cannot be loaded, so nothing else was checked."
        yield UNUSABLE(damage=damage, cause=cause, fix=damage.fix, file=file, line=damage.line)
        return
    if (repo := model.files.repo) and repo.fallback not in (None, OFFLINE):
        yield CACHED(
            commit=repo.commit[:12],
            reason=repo.fallback,
            cause="The model may have changed on the Hub since it was cached.",
            fix=f"run again when the Hub answers; to check this commit on purpose, name {repo.id}@{repo.commit}",
        )
    if gguf := model.files.gguf:
        yield from _of_a_gguf(model, gguf)
    elif not model.files.is_bare_template:
        yield from _nothing_to_check(model)
        model.tokenizer.loaded  # noqa: B018 (skips, with the reason, if only the files could be read)


def _nothing_to_check(model: Model) -> Iterator[Fault]:
    try:
        model.tokenizer.views  # noqa: B018
    except Skip as skip:
        with suppress(Skip):
            if model.chat.exists:
                return
        problem, _, fix = str(skip).rpartition(": ")
        cause = "The folder has neither a vocabulary in a known form nor a chat template."
        yield NOTHING_TO_CHECK(problem=problem, cause=cause, fix=fix)


def _of_a_gguf(model: Model, gguf: GgufFile) -> Iterator[Fault]:
    again = "convert the model again with a current llama.cpp"
    if gguf.refusal:
        cause = "The file is faulty, or this build of llama.cpp is too old for it."
        yield REFUSED(refusal=gguf.refusal, cause=cause, fix=f"upgrade llama.cpp, or {again}")
    elif gguf.value("model") == "gpt2" and gguf.value("pre") in (None, "", "default"):
        cause = "Without its name in tokenizer.ggml.pre, llama.cpp splits digits and contractions by a default pattern."
        yield NO_SPLIT_PATTERN(gguf=gguf.name, cause=cause, fix=again)
    with suppress(Skip):
        whose = model.tokenizer.encoders[0].name
        yield WHOSE_IDS(
            reader=whose,
            cause="A GGUF file holds tokens, and only names the way in which text is split.",
            fix=(
                "to compare them with the original's, check its folder with this file as --tokcheck-against"
                if whose == LLAMA_CPP
                else "for llama.cpp's own ids, which can differ, put its llama-tokenize on PATH"
            ),
        )
