"""Can each row be used at all?"""

import re
from collections.abc import Iterator

from pytest_tokcheck.core.display import count, listing
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.training.audit import audit_of
from pytest_tokcheck.training.trainers import CUT_INTO_MEDIA

from .meanings import RowKinds, in_rows

ROWS = Kinds("data.rows")
REFUSED = ROWS.fail("refused", "The trainer of {data} cannot take its rows.")
NO_ROWS = ROWS.fail("no-rows", "{data} has no rows.")
MISSING_SHARD = ROWS.fail("missing-shard", "{data} lacks {shards}.")
NO_EMBEDDING = RowKinds("data.rows").fail(
    "no-embedding",
    "are fed with an id that has no embedding",
    "The model's table has {size} rows, so the training step raises. "
    "A token, such as a pad token, was added to the tokenizer alone.",
    "call model.resize_token_embeddings(len(tokenizer)) before you build the trainer",
)
UNUSABLE = RowKinds("data.rows").fail("{problem}", "cannot be used: {reason}")
TOKENS = ROWS.note("tokens", "The {rows} of {data} hold {tokens}: {shares}.", urgent=True)
SAMPLED = ROWS.note(
    "sampled",
    "The trainer samples its replies, so only the prompts of {data} were audited.",
    fix="to audit rollouts, save their prompt_ids and completion_ids, and give those as the data",
    urgent=True,
)
_PLACES = {
    "trained": "trained",
    "prompt": "prompt",
    "unmasked": "without a loss mask yet",
    "padding": "padding",
    "cut": "cut",
}
CUT_OFF = ROWS.note("stream", "Only the first {rows} of {data} were audited.", urgent=True)


@check("data.rows", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def rows(model: Model, run: Run) -> Iterator[Fault]:
    """Every shard is there, and every row can be read, has a known form, and is accepted by the template.

    A trainer crashes on such a row, often hours in. The audit goes on past it.

    Example: line 48,113 of a JSON Lines file is cut off in the middle.

    Fix: correct or remove the rows that the finding lists.
    """
    audit = audit_of(model, run.front)
    run.batch(range(audit.rows))
    if audit.trainer and audit.trainer.samples:
        yield SAMPLED(data=audit.name)
    elif total := audit.tokens.total():
        shares = [f"{audit.tokens[place] / total:.0%} {said}" for place, said in _PLACES.items() if audit.tokens[place]]
        trainer = audit.trainer
        dropped = trainer.given - trainer.total if trainer and trainer.given and trainer.total is not None else 0
        shares += [f"and {count(dropped, 'more row')} dropped"] * (dropped > 0)
        yield TOKENS(
            rows=count(audit.usable, "row"), data=audit.name, tokens=count(total, "token"), shares=", ".join(shares)
        )
    if audit.refusal:
        yield REFUSED(
            data=audit.name,
            cause=f"{audit.refusal[0].upper()}{audit.refusal[1:]}.",
            fix=(
                "in the model's folder, run: tokcheck fix . --assistant-mask"
                if re.search(r"\{% generation|generation (marker|keyword)", audit.refusal)
                else "audit the rows by themselves, with --tokcheck-data and no trainer"
            ),
            file=audit.name,
        )
    elif not audit.rows:
        all_dropped = audit.trainer and audit.trainer.given
        yield NO_ROWS(
            data=audit.name,
            cause=(
                f"Preparation dropped all, since none has a label within max_length={audit.norms.limit}."
                if all_dropped
                else "The file is empty."
            ),
            fix="raise max_length" if all_dropped else "export it again",
            file=audit.name,
        )
    elif audit.has_more:
        yield CUT_OFF(
            rows=count(audit.rows, "row"),
            data=audit.name,
            cause="max-rows says so.",
            fix="to audit all, leave max-rows out",
        )
    if run.options.data and (missing := run.options.data.missing):
        yield MISSING_SHARD(
            data=run.options.data.name,
            shards=listing(missing, 3),
            cause="Its state.json, or the numbering of the other shards, says that there are more rows.",
            fix="restore the shard, or save the data set again",
        )
    if audit.trainer and "no-embedding" in audit.troubles:
        yield in_rows(NO_EMBEDDING, audit, audit.troubles["no-embedding"], size=f"{audit.trainer.embedding_rows:,}")
    for reason, tally in audit.broken.items():
        fix = "correct or remove these rows"
        if reason == CUT_INTO_MEDIA:
            fix = "set max_length to null, or make the images smaller"
        elif "attribute 'content'" in tally.example:
            fix = 'write "" in place of a null or missing content'
        cause = f"In {audit.name}, {tally.places[0]} cannot be used, because {reason}."
        problem = re.sub(r"\d+|,.*", "", reason)[:60]
        yield in_rows(UNUSABLE, audit, tally, problem=problem, reason=reason, cause=cause, fix=fix)
