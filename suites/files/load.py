"""Whether the folder loads at all."""

from collections.abc import Iterator

from pytest_tokcheck.errors import Unusable
from pytest_tokcheck.model import Model
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding
from pytest_tokcheck.run import Run


@check("files.load")
def load(model: Model, run: Run) -> Iterator[Finding]:
    """The files are there, are whole, and give a tokenizer that encodes text.

    transformers 5 loads a folder without a vocabulary, and encodes every text as nothing. When this check fails, all
    the others skip.

    Example: a clone made without Git LFS has a three-line pointer in place of tokenizer.json.

    Fix: restore the file that the finding names.
    """
    run.cases += 1
    try:
        model.require_intact()
    except Unusable as damage:
        file = damage.file if damage.file != model.source.label and "." in damage.file else ""
        cause = f"{f'Without {file}, the' if file else 'The'} model cannot be loaded, so nothing else was checked."
        yield Finding("fail", f"{damage}.", cause=cause, fix=damage.fix, file=file)
        return
    if not model.is_bare_template:
        model.loaded  # noqa: B018 (skips, with the reason, if only the raw files could be read)
