"""What the weights write."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import median

from pytest_tokcheck.conversations.values import THINK_TAG
from pytest_tokcheck.core.display import excerpt, listing, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Edit, Level
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.model.lineage import may_be_base
from pytest_tokcheck.model.turns import is_control
from pytest_tokcheck.observing.answers import Answers, Attempt, answers_of
from pytest_tokcheck.observing.embedding_rows import untrained_rows

# The median probability of stopping after a finished answer. SmolLM2-135M's is about 0.5.
_WILLING = 0.1
_RETRAIN = (
    "end every training reply in the end-of-turn token's id, keep its label, and train again; "
    "--tokcheck-data audits the rows"
)


STOPS = Kinds("generate.stops")
RUNS_ON = STOPS.fail("{reply}-runs-on", "The weights do not stop: {some} {reply} replies ended within {limit} tokens.")
MAY_RUN_ON = STOPS.warn("{reply}-may-run-on", RUNS_ON.summary)
ENDS = STOPS.note("ends", "The weights stop: {figures}.", urgent=True)
LONG_WINDED = STOPS.note(
    "needs-more-tokens", "No reply ended within {limit} tokens: the model {why}, and stops after a finished answer."
)


@check("generate.stops", Need.GENERATIVE, Need.WEIGHTS)
def stops(model: Model, run: Run) -> Iterator[Fault]:
    """The weights end a reply on a stop id: a plain one, one in a longer chat, and a tool call.

    Two signs count: whether greedy replies end, and how likely a stop id is after a finished answer. Either is enough,
    because a healthy model can be long-winded, or reason first. The finding tells the causes apart: the model picks a
    special token that is not a stop id, the end-of-turn token's embedding row is untrained, or the model never learned
    it.

    Example: a fine-tune whose end-of-turn tokens were masked out of the labels answers, and then invents further turns.

    Fix: add the special token that the model picks to the stop ids; or train again, with the end-of-turn token in the
    labels.
    """
    answers = answers_of(model, run.front.progress)
    run.batch(answers.attempts)
    ended = sum(_ends(model, attempt.generated) for attempt in answers.attempts)
    figures = f"{ended} of {len(answers.attempts)} replies ended within {answers.limit} tokens"
    yield from list(_not_ending(model, answers)) or [ENDS(figures=figures)]


def _not_ending(model: Model, answers: Answers) -> Iterator[Fault]:
    for kind in ("plain", "multi-turn", "tool-call"):
        attempts = [attempt for attempt in answers.attempts if attempt.exchange.kind == kind]
        ended = sum(_ends(model, attempt.generated) for attempt in attempts)
        if not attempts or 2 * ended >= len(attempts):
            continue
        if _is_willing(model, attempts):
            if not ended and kind == "plain":
                yield _needs_more_tokens(model, answers, attempts)
            continue
        if any(_spelled(model, attempt) for attempt in attempts):
            raise Skip("the weights spell the end-of-turn token out: see generate.leaks")
        reasoning = all(_is_reasoning(model, attempt) for attempt in attempts)
        certain = kind != "tool-call" and 4 * ended <= len(attempts) and not reasoning
        level: Level = "fail" if certain and not (model.chat.exists and may_be_base(model)) else "warn"
        yield _never_stops(model, answers, attempts, level, f"{ended} of {len(attempts)}")
        if kind == "plain":
            return  # Weights that end no plain reply end no other.


def _ends(model: Model, ids: Sequence[int]) -> bool:
    text = model.tokenizer.view.decode(ids)
    return bool(ids) and (ids[-1] in model.stops.ids or any(stop in text for stop in model.config.stop_strings))


def _is_willing(model: Model, attempts: list[Attempt]) -> bool:
    at_once = [
        a
        for a in attempts
        if _ends(model, a.continued[:2])
        or model.tokenizer.view.decode(a.continued).lstrip().startswith(tuple(model.config.stop_strings))
    ]
    return median(attempt.chance(model.stops.ids) for attempt in attempts) >= _WILLING or 3 * len(at_once) >= len(
        attempts
    )


def _is_reasoning(model: Model, attempt: Attempt) -> bool:
    """Whether the limit cut a reply inside its reasoning block."""
    text = model.tokenizer.view.decode(attempt.generated)
    if model.chat.exists and model.chat.format.think_tags:
        return model.chat.format.is_inside_reasoning(model.chat.format.prompt_tail + text)
    return any("/" not in tag for tag in THINK_TAG.findall(text)[-1:])


def _odds(model: Model, attempt: Attempt, ids: Sequence[int]) -> str:
    name_of = model.tokenizer.view.name_of
    odds = (f"{name_of(n)}: rank {attempt.rank(n):,}, probability {attempt.chance([n]):.2g}" for n in ids)
    return listing(odds, 3) or "there is none"


def _around(model: Model, attempt: Attempt) -> str:
    continued = model.tokenizer.view.decode(attempt.continued)
    return f"{quote(attempt.exchange.last_words)}, then {excerpt(continued, width=120)}"


def _needs_more_tokens(model: Model, answers: Answers, attempts: list[Attempt]) -> Fault:
    why = "reasons before it answers" if _is_reasoning(model, attempts[0]) else "is long-winded"
    return LONG_WINDED(
        limit=answers.limit,
        why=why,
        actual=_odds(model, max(attempts, key=lambda attempt: attempt.chance(model.stops.ids)), model.stops.ids),
        labels=("", "", "stop id"),
        cause="It only needs more tokens.",
        fix="give it more tokens, with a generous max_new_tokens",
    )


def _never_stops(model: Model, answers: Answers, attempts: list[Attempt], level: Level, replies: str) -> Fault:
    view, stop_ids = model.tokenizer.view, model.stops.ids
    example = next(attempt for attempt in attempts if not _ends(model, attempt.generated))
    firsts = [attempt.continued[0] for attempt in attempts]
    picked = max(firsts, key=firsts.count)
    opener = picked in model.chat.control_ids and picked not in model.stops.end_of_turn_ids
    edits: tuple[Edit, ...] = ()
    same_as: tuple[str, ...] = ("generate.adapter/used-token-without-{part}", "generate.tied-head/head-missing")
    sure = median(attempt.chance([picked]) for attempt in attempts) >= _WILLING
    if sure and is_control(view, picked) and not opener and picked not in stop_ids:
        example = next(attempt for attempt in attempts if attempt.continued[0] == picked)
        edits = (model.stops.set([*stop_ids, picked]),)
        cause = (
            f"They end a reply with {view.name_of(picked)} (probability {example.chance([picked]):.2g}), "
            f"which is not a stop id."
        )
        fix = str(edits[0])
    elif reason := _row_trouble(model):
        same_as += ("generate.rows/everyday-token", "generate.rows/rare-token")
        cause, fix = (
            f"The end-of-turn token's embedding row is untrained: {reason}.",
            "train the embeddings and the head too (modules_to_save), with the end-of-turn token in the labels",
        )
    else:
        chance = median(attempt.chance(stop_ids) for attempt in attempts)
        invents = (
            " They go straight on to invent the next turn."
            if opener or any(_invents_turn(model, a.continued) for a in attempts)
            else ""
        )
        cause, fix = (
            f"They never learned to: after a finished answer, "
            f"the median probability of a stop id is {chance:.2g}.{invents}",
            _RETRAIN,
        )
    return (RUNS_ON if level == "fail" else MAY_RUN_ON)(
        reply=example.exchange.kind,
        some=replies,
        limit=answers.limit,
        same_as=same_as,
        input=f"{quote(example.exchange.question)} gives {excerpt(view.decode(example.generated), width=160)}",
        expected=_odds(model, example, stop_ids),
        actual=_around(model, example),
        labels=("reply", "stop id", "after an answer"),
        cause=cause,
        fix=fix,
        edits=edits,
    )


def _row_trouble(model: Model) -> str | None:
    with suppress(Skip):
        for row in untrained_rows(model, model.stops.end_of_turn_ids, near_mean=True):
            return f"in {row.table.name}, it {row.problem}"
    return None


def _invents_turn(model: Model, ids: Sequence[int]) -> bool:
    if not model.chat.exists or model.kind == "seq2seq":
        return False
    gap = model.chat.format.before_question
    header = gap.rpartition(model.chat.ending.spelling or "\0")[2].strip()
    return bool(header) and header in model.tokenizer.view.decode(ids)


def _spelled(model: Model, attempt: Attempt, outputs: Sequence[Sequence[int]] = ()) -> tuple[str, str] | None:
    """A special token that the model writes in ordinary tokens, and the text around it."""
    view = model.tokenizer.view
    role_tokens = [
        view.piece(n)
        for n in (*model.stops.end_of_turn_ids, *model.stops.ids, model.tokenizer.special_id("eos_token"))
        if n in view.added
    ]
    if (
        model.chat.exists
        and model.kind != "seq2seq"
        and model.chat.ending.kind == "text"
        and not model.config.stop_strings
    ):
        role_tokens.append(model.chat.ending.spelling)
    for ids in outputs or (attempt.generated, attempt.continued):
        text = (attempt.exchange.last_words if ids is attempt.continued else "") + view.decode(
            [n for n in ids if n not in view.added]
        )
        if role_token := next((role_token for role_token in role_tokens if role_token in text), None):
            return role_token, excerpt(text, text.index(role_token))
    return None


LEAKS = Kinds("generate.leaks")
SPELLED = LEAKS.fail("end-token-as-text", "The weights write {token} as text.")
SPELLED_WHEN_SAMPLED = LEAKS.warn("end-token-as-text-when-sampled", "The weights write {token} as text, when sampled.")
INVENTS_TURNS = LEAKS.fail("invents-turns", "The weights invent a turn of the user's in {some} replies.")
INVENTS_A_TURN = LEAKS.warn("invents-a-turn", INVENTS_TURNS.summary)


@check("generate.leaks", Need.GENERATIVE, Need.WEIGHTS)
def leaks(model: Model, run: Run) -> Iterator[Fault]:
    """A reply holds no end-of-turn token as text, and no invented turn.

    A special token that the weights spell out in ordinary tokens is neither hidden nor a stop id. Under `nightly`,
    sampled replies are read too, and what shows only there warns.

    Example: a fine-tune writes "</s>" as text, and goes on with a question of its own.

    Fix: train on rows in which the special token is one id. Until then, add the special token as a stop string.
    """
    attempts = list(run.each(answers_of(model, run.front.progress).attempts))
    for kind in (SPELLED, SPELLED_WHEN_SAMPLED):
        for attempt in attempts:
            if found := _spelled(model, attempt, () if kind is SPELLED else [attempt.sampled]):
                role_token, text = found
                yield kind(
                    token=role_token,
                    input=quote(attempt.exchange.question),
                    expected=_odds(model, attempt, model.stops.ids),
                    actual=text,
                    labels=("question", "stop id", "reply"),
                    cause=(
                        "They spell the special token out in ordinary tokens, as training rows had it. "
                        "That is not hidden, and does not stop."
                    ),
                    fix=(
                        f"train on rows in which {role_token} is one id, which --tokcheck-data audits; until then, "
                        f"add it as a stop string"
                    ),
                )
                return
    inventing = [a for a in attempts if _invents_turn(model, _before_end_of_turn(model, a.generated))]
    sampled = [a for a in attempts if _invents_turn(model, _before_end_of_turn(model, a.sampled))]
    if (inventing or sampled) and _is_willing(model, attempts):  # else generate.stops reports it
        example = (inventing or sampled)[0]
        certain = len(inventing) > 1 and not may_be_base(model)
        yield (INVENTS_TURNS if certain else INVENTS_A_TURN)(
            some=f"{len(inventing or sampled)} of {len(attempts)}",
            input=quote(example.exchange.question),
            expected=_odds(model, example, model.stops.ids),
            actual=excerpt(model.tokenizer.view.decode(example.generated if inventing else example.sampled), width=200),
            labels=("question", "stop id", "reply"),
            cause="They write the next header without the end-of-turn token before it.",
            fix=_RETRAIN,
        )


def _before_end_of_turn(model: Model, ids: list[int]) -> list[int]:
    return ids[: next((n for n, token_id in enumerate(ids) if token_id in model.stops.end_of_turn_ids), len(ids))]


PADS_RIGHT = Kinds("generate.padding").note(
    "right-side", "The tokenizer pads on the right, which changes what a batch generates.", urgent=True
)


@check("generate.padding", Need.GENERATIVE, Need.WEIGHTS)
def padding(model: Model, run: Run) -> Iterator[Fault]:
    """Says whether a batch, padded as the tokenizer pads it, generates what its prompts do alone.

    A causal model must be padded on the left to generate, and most tokenizers pad on the right, for training. This is a
    note: the model is fine.

    Example: in a batch, every reply but that of the longest prompt is garbled or empty.

    Fix: pass `padding_side="left"` when generating.
    """
    weights = model.weights.load(run.front.progress)
    questions = (
        "The capital of France is",
        "Here is a much longer prompt, which makes the short one need a lot of padding:",
    )
    prompts = list(map(model.chat.prompt_ids, run.each(questions)))
    if max(map(max, prompts)) >= weights.rows:
        raise Skip("the prompts hold ids beyond the embeddings: see files.embeddings")
    left = model.tokenizer.loaded.tokenizer.padding_side == "left"
    alone = weights.generate(prompts[:1], 5, model.stops.ids)[0]
    batched = weights.generate(prompts, 5, model.stops.ids, pad_left=left)[0]
    if batched != alone and not left and model.kind != "seq2seq":
        yield PADS_RIGHT(
            input=quote(questions[0]),
            expected=quote(model.tokenizer.view.decode(alone)),
            actual=quote(model.tokenizer.view.decode(batched)),
            labels=("", "alone", "in a batch"),
            cause="A causal model continues from the last position, which is then padding.",
            fix='when generating in batches, pass padding_side="left"',
        )
