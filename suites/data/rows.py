"""Can each row be used at all?"""

import re
from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.display import count, listing
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.training.audit import audit_of

from .meanings import finding


@check("data.rows", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def rows(model: Model, run: Run) -> Iterator[Finding]:
    """Every shard is there, and every row can be read, has a known form, and is accepted by the template.

    A trainer crashes on such a row, often hours in. The audit goes on past it.

    Example: line 48,113 of a JSON Lines file is cut off in the middle.

    Fix: correct or remove the rows that the finding lists.
    """
    audit = audit_of(model, run.front)
    run.batch(range(audit.rows))
    if audit.refusal:
        yield Finding(
            "fail",
            f"The trainer of {audit.name} cannot take its rows.",
            key="refused",
            cause=f"{audit.refusal[0].upper()}{audit.refusal[1:]}.",
            fix="in the model's folder, run: tokcheck fix . --assistant-mask"
            if re.search(r"\{% generation|generation (marker|keyword)", audit.refusal)
            else "audit the rows by themselves, with --tokcheck-data and no trainer",
            file=audit.name,
        )
    elif not audit.rows:
        all_dropped = audit.trainer and audit.trainer.given
        yield Finding(
            "fail",
            f"{audit.name} has no rows.",
            key="no-rows",
            cause=f"Preparation dropped all, since none has a label within max_length={audit.norms.limit}."
            if all_dropped
            else "The file is empty.",
            fix="raise max_length" if all_dropped else "export it again",
            file=audit.name,
        )
    elif audit.has_more:
        yield Finding(
            "note",
            f"Only the first {count(audit.rows, 'row')} of {audit.name} were audited.",
            key="stream",
            cause="max-rows says so.",
            fix="to audit all, leave max-rows out",
        )
    if run.options.data and (missing := run.options.data.missing):
        yield Finding(
            "fail",
            f"{run.options.data.name} lacks {listing(missing, 3)}.",
            key="missing-shard",
            cause="Its state.json, or the numbering of the other shards, says that there are more rows.",
            fix="restore the shard, or save the data set again",
        )
    if audit.trainer and "no-embedding" in audit.troubles:
        yield finding(
            audit,
            audit.troubles["no-embedding"],
            "no-embedding",
            "fail",
            "are fed with an id that has no embedding",
            f"The model's table has {audit.trainer.embedding_rows:,} rows, so the training step raises. "
            "A token, such as a pad token, was added to the tokenizer alone.",
            "call model.resize_token_embeddings(len(tokenizer)) before you build the trainer",
        )
    for reason, tally in audit.broken.items():
        fix = (
            'write "" in place of a null or missing content'
            if "attribute 'content'" in tally.example
            else "correct or remove these rows"
        )
        cause = f"In {audit.name}, {tally.places[0]} cannot be used, because {reason}."
        yield finding(
            audit, tally, re.sub(r"\d+|,.*", "", reason)[:60], "fail", f"cannot be used: {reason}", cause, fix
        )
