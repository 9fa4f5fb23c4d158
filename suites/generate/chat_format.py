"""Whether the weights were trained with the chat format that they are shipped with."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import median

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.inputs.formats import Frame
from pytest_tokcheck.observing.format_scores import (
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
_EXPECTED = -1.0  # a whole header that the weights have learned
_CLEAR = 3.0
_SLIGHT = 1.0
_RIVALS = 2

FORMAT = Kinds("generate.format")
OTHER = FORMAT.fail("other-format", "The weights were trained with another chat format than the template writes.")
PERHAPS_OTHER = FORMAT.warn("perhaps-other-format", "The weights answer better in another chat format.")
FITS = FORMAT.note("fits", "The weights fit the chat format: {figures}.")


@check("generate.format", Need.GENERATIVE, Need.PLAIN_CHAT, Need.WEIGHTS)
def chat_format(model: Model, run: Run) -> Iterator[Fault]:
    """The weights were trained with the chat format that the template writes.

    Short exchanges are scored in that format, in a spoilt copy of it, and in the formats of the base, of the folder's
    other templates and of common trainers. With `--tokcheck-data`, they come from your rows. It fails if the weights
    expect another format's header and not this one's, and warns if they only answer better in another. If no signal
    tells the formats apart, it skips, and says so.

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
    ranked = sorted(zip(others, firsts[1:], strict=True), key=lambda each: -(each[1].reply + max(each[1].header, -6)))
    rivals = [frame for frame, score in ranked[:_RIVALS] if score.reply > firsts[0].reply - _CLEAR]
    ours, worse, *theirs = scores(model, weights, [own, spoilt(own), *rivals], pairs if rivals else pairs[:3])
    for frame, rival in sorted(zip(rivals, theirs, strict=True), key=lambda each: -_median(each[1], "header")):
        if fault := _against(model, ours, worse, frame, rival):
            yield fault
            return
    gains = {signal: _gain(ours, worse, signal) for signal in ("header", "reply")}
    figures = f"its header has {_median(ours, 'header'):.1f} nats, and a spoilt one costs a reply {gains['reply']:.1f}"
    if gains["reply"] < _SLIGHT and _median(ours, "header") < _EXPECTED:
        raise Skip(f"the weights cannot tell which format they were trained with: {figures}")
    yield FITS(figures=figures)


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


def _against(model: Model, ours: list[Score], worse: list[Score], frame: Frame, rival: list[Score]) -> Fault | None:
    """Weights keep the headers of an earlier training, so a header alone proves nothing: the replies must agree."""
    gains = _gains(rival, ours, "reply")
    gain, wins = median(gains), sum(each > 0 for each in gains)
    knows_header = _median(rival, "header") > _EXPECTED
    if wins * 4 < len(gains) * 3:
        return None
    if knows_header and _median(ours, "header") < -_CLEAR and gain > _SLIGHT / 2:
        kind = OTHER
    elif wins * 8 >= len(gains) * 7 and gain > (_SLIGHT if knows_header else max(_CLEAR, _gain(ours, worse, "reply"))):
        kind = PERHAPS_OTHER
    else:
        return None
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
        fix=f"ship the template of the training; it is like {quote(sample)}",
        file=model.chat.renderer.file,
    )
