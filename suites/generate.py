"""Do the weights end a reply, on a stop id, with no marker left in the text?"""

from collections.abc import Iterator
from statistics import median

from pytest_tokcheck.display import excerpt, listing, quote
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.trial import Attempt, trial_of
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding
from pytest_tokcheck.run import Run

# The median probability of stopping after a finished answer. Healthy weights are far above, and broken ones far below.
_WILLING = 0.02


@check("generate.stops")
def stops(model: Model, run: Run) -> Iterator[Finding]:
    """The weights end a reply on a stop id.

    Two signs count, over several short questions: whether greedy replies end, and how likely a stop id is after a
    finished answer. Either is enough to pass, because a healthy model can be long-winded.

    Example: a fine-tune whose training rows had no terminator answers, and then invents further turns.

    Fix: end every training reply in the terminator's id, keep its label, and train again.
    """
    trial = trial_of(model, run.front.progress)
    attempts, stop_ids, view = list(run.each(trial.attempts)), model.stop_ids.ids, model.view
    ended = [attempt for attempt in attempts if attempt.generated[-1] in stop_ids]
    chance = median(attempt.chance(stop_ids) for attempt in attempts)
    if chance >= _WILLING or 2 * len(ended) >= len(attempts):
        return
    example = next(attempt for attempt in attempts if attempt not in ended)
    odds = [f"{view.name_of(n)}: rank {example.rank(n):,}, probability {example.chance([n]):.2g}" for n in stop_ids]
    yield Finding(
        "warn" if model.copies and model.may_be_base else "fail",
        f"The weights do not stop: {len(ended)} of {len(attempts)} replies ended within {trial.limit} tokens.",
        input=quote(example.question),
        expected=f"after a finished answer, {listing(odds, 3) or 'there is no stop id'}",
        actual=excerpt(view.decode(example.generated), width=200),
        labels=("question", "stop id", "reply"),
        cause=f"After a finished answer, a stop id has a median probability of {chance:.2g}.",
        fix="end every training reply in the terminator's id, keep its label, and train again",
    )


@check("generate.leaks")
def leaks(model: Model, run: Run) -> Iterator[Finding]:
    """No marker shows in a generated reply.

    A marker that the weights spell out in ordinary tokens is neither hidden nor a stop id.

    Example: a fine-tune writes "</s>" as text, and goes on.

    Fix: train on rows in which the marker is one id. Until then, add the marker as a stop string.
    """
    attempts = list(run.each(trial_of(model, run.front.progress).attempts))
    view = model.view
    markers = [view.piece(n) for n in (*model.terminators, *model.stop_ids.ids) if n in view.added]
    for marker in dict.fromkeys(markers):
        if example := next((attempt for attempt in attempts if marker in _visible(model, attempt)), None):
            text = _visible(model, example)
            yield Finding(
                "fail",
                f"The weights write {marker} as text.",
                input=quote(example.question),
                actual=excerpt(text, text.index(marker)),
                labels=("question", "", "reply"),
                cause="It is not the marker's id, so it is not hidden and does not stop generation.",
                fix=f"train on rows in which {marker} is one id; until then, add it as a stop string",
            )


def _visible(model: Model, attempt: Attempt) -> str:
    return model.view.decode([n for n in attempt.generated if n not in model.view.added])
