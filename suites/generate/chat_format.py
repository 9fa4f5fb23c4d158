"""Whether the weights were trained with the chat format that they are shipped with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from math import exp
from statistics import median

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.inputs.formats import WITH_TOKENS, Frame
from pytest_tokcheck.observing.format_scores import (
    OF_THE_BASE,
    PLAIN,
    Score,
    frame_of,
    other_frames,
    scores,
    short_exchanges,
    spoilt,
)
from pytest_tokcheck.training.columns import BadRow
from pytest_tokcheck.training.forms import Messages, read_row
from pytest_tokcheck.training.readers import DataRows

# In nats, at the median. benchmarks/formats.py calibrates them.
_EXPECTED = -1.0  # a whole header that the weights expect
_LEARNED = -0.4  # and one that they were surely trained on
_CLEAR = 3.0
_SLIGHT = 1.0

FORMAT = Kinds("generate.format")
OTHER = FORMAT.fail("other-format", "The weights were trained with another chat format than the template writes.")
PERHAPS_OTHER = FORMAT.warn("perhaps-other-format", "The weights may have been trained with another chat format.")
FITS = FORMAT.note("fits", "The weights fit the chat format: {figures}.", urgent=True)


@check("generate.format", Need.GENERATIVE, Need.PLAIN_CHAT, Need.WEIGHTS)
def chat_format(model: Model, run: Run) -> Iterator[Fault]:
    """The weights were trained with the chat format that the template writes.

    Short exchanges are scored in that format, in a spoilt copy of it, and in the formats of the base, of the folder's
    other templates and of common trainers. With `--tokcheck-data`, they come from your rows. It fails if the weights
    expect another format's header and not this one's, and answer better in it, and warns if only one of those holds. If
    no signal tells the formats apart, it skips, and says so.

    Example: a fine-tune was trained on Alpaca's prompts, and is shipped with its base's ChatML template.

    Fix: ship the template of the training.
    """
    if model.kind != "causal":
        raise Inapplicable("only a causal model continues its prompt")
    end = model.chat.ending.spelling or model.tokenizer.special_tokens.get("eos_token")
    if not (own := frame_of(model.chat.renderer, "the template's format", end)):
        raise Skip("the template does not write a question and its reply as they are")
    weights, others = model.weights.load(run.front.progress), other_frames(model, own)
    pairs = run.batch(rows if len(rows := short_exchanges(model, _chats(model))) > 3 else PLAIN)
    # One exchange picks the rivals, and all of them judge between those.
    firsts = [each[0] for each in scores(model, weights, [own, *others], pairs[:1])]
    of_others = list(zip(others, firsts[1:], strict=True))
    # Pretraining shows a model several formats, and a fine-tune one.
    known = [frame for frame, score in of_others if score.header > -_CLEAR - _SLIGHT]
    best = [max(of_others, key=lambda each: getattr(each[1], signal))[0] for signal in ("header", "reply")]
    rivals = list(dict.fromkeys(best if known else best[1:]))
    is_settled = firsts[0].header > _LEARNED and not known and firsts[0].reply > max(each.reply for each in firsts[1:])
    pairs = pairs[:2] if is_settled else pairs
    ours, *theirs = scores(model, weights, [own, *rivals], pairs)

    @cache
    def lead_on_spoilt() -> float:
        """Most verdicts do without this pass through the weights."""
        return _gain(ours, scores(model, weights, [spoilt(own)], pairs)[0], "reply")

    for frame, rival in zip(rivals, theirs, strict=True):
        knows_only_it = known == [frame] and not _is_inherited(model, frame)
        if not is_settled and (kind := _verdict(ours, rival, lead_on_spoilt, knows_only_it=knows_only_it)):
            yield _fault(kind, model, ours, frame, rival)
            return
    header = _median(ours, "header")
    if header >= _EXPECTED:
        yield FITS(figures=f"they give its header a probability of {exp(header):.0%}")
        return
    lead = min(lead_on_spoilt(), *(_gain(ours, other, "reply") for other in theirs))
    figures = f"its header has {header:.1f} nats, and its replies lead other formats' by {lead:.1f}"
    if lead < _CLEAR:
        earlier = "".join(f"; they know {frame.name}, perhaps from an earlier training" for frame in known[:1])
        raise Skip(f"the weights cannot tell which format they were trained with: {figures}{earlier}")
    yield FITS(figures=figures)


def _is_inherited(model: Model, frame: Frame) -> bool:
    """A format with tokens of its own, or the base's, may have been learned in an earlier training."""
    return frame.name == OF_THE_BASE or any(frame.name == each.name for each in WITH_TOKENS)


def _chats(model: Model) -> Iterator[Chat]:
    for row in DataRows(model.options.data) if model.options.data else ():
        with suppress(BadRow):
            example = read_row(row.value, has_template=True).examples[0]
            yield example.chat if isinstance(example, Messages) else Chat([])


def _median(found: Sequence[Score], signal: str) -> float:
    return float(median(getattr(each, signal) for each in found))


def _gains(first: Sequence[Score], second: Sequence[Score], signal: str) -> list[float]:
    return [getattr(ours, signal) - getattr(theirs, signal) for ours, theirs in zip(first, second, strict=True)]


def _gain(first: Sequence[Score], second: Sequence[Score], signal: str) -> float:
    return median(_gains(first, second, signal))


def _gain_on_the_likelier_half(first: Sequence[Score], second: Sequence[Score]) -> float:
    """A reply that the weights would give in neither format scores low in both, and by chance far apart."""
    pairs = sorted(zip(first, second, strict=True), key=lambda pair: -max(each.reply for each in pair))
    return median(ours.reply - theirs.reply for ours, theirs in pairs[: (len(pairs) + 1) // 2])


def _verdict(
    ours: list[Score], rival: list[Score], lead_on_spoilt: Callable[[], float], *, knows_only_it: bool
) -> Kind | None:
    """Weights that were trained on replies alone do not expect their own header, so the replies have a say too."""
    gains = _gains(rival, ours, "reply")
    gain, share = median(gains), sum(each > 0 for each in gains) / len(gains)
    if not knows_only_it:
        gain = min(gain, _gain_on_the_likelier_half(rival, ours))
    header, own_header = _median(rival, "header"), _median(ours, "header")
    if header > _EXPECTED and own_header < -_CLEAR and share >= 3 / 4 and gain > _SLIGHT:
        return OTHER if knows_only_it or gain > _CLEAR else PERHAPS_OTHER
    if knows_only_it and header > _LEARNED and gain > -_SLIGHT and own_header < -_CLEAR:
        return PERHAPS_OTHER
    if share < 7 / 8:
        return None
    if knows_only_it and header > _LEARNED:
        return PERHAPS_OTHER if gain > _SLIGHT else None
    return PERHAPS_OTHER if gain > _CLEAR and gain > lead_on_spoilt() else None


def _fault(kind: Kind, model: Model, ours: list[Score], frame: Frame, rival: list[Score]) -> Fault:
    gains = _gains(rival, ours, "reply")
    gain, wins = median(gains), sum(each > 0 for each in gains)
    view, example = model.tokenizer.view, ours[0]
    at, sample = example.first_surprise(), f"{frame.before}QUESTION{frame.header}ANSWER{frame.end}"
    return kind(
        input=f"... {quote(view.decode(example.ids[max(0, at - 8) : at]))}",
        expected=view.show([example.scored.likeliest[at - 1]]),
        actual=f"{view.show([example.ids[at]])}, at {example.scored.logs[at - 1]:.1f} nats",
        labels=("after", "they expect", "the template has"),
        cause=(
            f"In {frame.name}, replies are likelier on {wins} of {len(gains)} exchanges, by a median {gain:.1f} nats. "
            f"Its header has {_median(rival, 'header'):.1f} nats, and the template's {_median(ours, 'header'):.1f}."
        ),
        fix="ship the template of the training"
        + f"; it is like {quote(sample)}" * (_median(rival, "header") > _EXPECTED),
        file=model.chat.renderer.file,
    )
