"""Whether the folder loads at all."""

from collections.abc import Iterator

from pytest_tokcheck.backends.hub import OFFLINE
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.errors import Unusable
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run


@check("files.load", loads=True)
def load(model: Model, run: Run) -> Iterator[Finding]:
    """The files are there, are whole, and give a tokenizer that encodes text.

    transformers 5 loads a folder without a vocabulary, and encodes every text as nothing. When this check fails, all
    the others skip, so no setting accepts its failure. It warns when the Hub does not answer and a cached commit stands
    in, unless `HF_HUB_OFFLINE` is set.

    Example: a clone made without Git LFS has a three-line pointer in place of tokenizer.json.

    Fix: restore the file that the finding names.
    """
    try:
        run.one(model).require_intact()
    except Unusable as damage:
        file = damage.file if damage.file != model.source.label and "." in damage.file else ""
        cause = f"{f'Without {file}, the' if file else 'The'} model cannot be loaded, so nothing else was checked."
        yield Finding("fail", f"{damage}.", key="unusable", cause=cause, fix=damage.fix, file=file, line=damage.line)
        return
    if (repo := model.files.repo) and repo.fallback not in (None, OFFLINE):
        yield Finding(
            "warn",
            f"The cache's commit {repo.commit[:12]} was checked, because {repo.fallback}.",
            key="cached-commit",
            cause="The model may have changed on the Hub since it was cached.",
            fix=f"run again when the Hub answers; to check this commit on purpose, name {repo.id}@{repo.commit}",
        )
    if not model.files.is_bare_template:
        model.tokenizer.loaded  # noqa: B018 (skips, with the reason, if only the raw files could be read)
