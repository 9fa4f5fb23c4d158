"""How the weights score short exchanges in a chat format.

There are two signals. Weights that were trained on whole sequences expect the format's header. Any chat model expects a
reply after its header, and its end-of-turn token after that.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from pytest_tokcheck.backends.torch_model import Scored, TorchModel
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.questions import EXCHANGES
from pytest_tokcheck.core.display import common_length
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.inputs.formats import BOS, EOS, IN_TEXT, WITH_TOKENS, Frame
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.template.jinja import Template

Pair = tuple[str, str]  # a question and its answer
PLAIN = [(each.question, each.last_words) for each in EXCHANGES if each.kind == "plain"]
OF_THE_BASE = "the base's format"
_MOST_TOKENS = 96  # of a question or an answer of the user's
_MOST_ROWS = 200  # that are searched for short exchanges


@dataclass(frozen=True)
class Score:
    """Log-probabilities, in nats."""

    header: float
    reply: float  # with its end-of-turn token
    ids: list[int]
    scored: Scored
    places: tuple[int, ...]  # of the header's ids, the reply's first and its end

    def first_surprise(self) -> int:
        """The place of the first of those ids that the weights do not expect, or else of the least likely."""
        return next((at for at in self.places if self._log(at) < -4), min(self.places, key=self._log))

    def _log(self, at: int) -> float:
        return self.scored.logs[at - 1]


class _Laid(NamedTuple):
    ids: list[int]
    header: int
    reply: int
    end: int


def scores(model: Model, weights: TorchModel, frames: Sequence[Frame], pairs: Sequence[Pair]) -> list[list[Score]]:
    """For each frame, those of each pair. All go through the weights together."""
    laid = [_laid_out(model, frame, *pair) for frame in frames for pair in pairs]
    found = []
    for (ids, header, reply, end), scored in zip(laid, weights.score([each.ids for each in laid]), strict=True):
        # The question could go on, so the header's first token says little.
        of_header, of_reply = sum(scored.logs[header : reply - 1]), sum(scored.logs[reply - 1 :])
        found.append(Score(of_header, of_reply, ids, scored, (*range(header + 1, reply + 1), min(end, len(ids) - 1))))
    return [found[at : at + len(pairs)] for at in range(0, len(found), len(pairs))]


def _laid_out(model: Model, frame: Frame, question: str, answer: str) -> _Laid:
    asked = frame.before + question
    texts = (asked, asked + frame.header, asked + frame.header + answer, asked + frame.header + answer + frame.end)
    *starts, ids = map(model.tokenizer.view.encode, texts)
    return _Laid(ids, *(max(1, common_length(start, ids)) for start in starts))


def frame_of(renderer: Renderer, name: str, end: str | None = None) -> Frame | None:
    """With the header of a finished reply, which is what training rows hold."""
    text = renderer.attempt(Chat.of(examples.ANSWERED)) or ""
    before, asks, rest = text.partition(examples.QUESTION)
    header, answers, after = rest.partition(examples.ANSWER)
    after = after[: after.index(end) + len(end)] if end and end in after else end or after.rstrip()
    return Frame(name, before, header, after) if asks and answers and header else None


def spoilt(frame: Frame) -> Frame:
    """The header in other words and without its last separator, but of the same kind."""
    header = frame.header.rstrip()
    header = header[:-1] if header.endswith(":") or header == frame.header else header
    return frame._replace(name=f"{frame.name}, spoilt", header=f"{header.swapcase()} ")


def other_frames(model: Model, own: Frame) -> list[Frame]:
    """First those of the folder's other templates and of its base."""
    view, tokens = model.tokenizer.view, model.tokenizer.special_tokens
    bos, eos = "".join(map(view.piece, view.wrapping[0])), tokens.get("eos_token", "")
    known = [frame for frame in WITH_TOKENS if view.id_of(frame.end) is not None]
    known += [frame for frame in IN_TEXT if frame.end == EOS or view.id_of(frame.end) is None]
    filled = (Frame(name, *(text.replace(BOS, bos).replace(EOS, eos) for text in texts)) for name, *texts in known)
    distinct = {_loosely(own): own}
    for frame in (*_of_other_templates(model), *filled):
        distinct.setdefault(_loosely(frame), frame)
    return [frame for frame in distinct.values() if frame is not own and frame.end]


def _loosely(frame: Frame) -> str:
    return frame.header.replace(" ", "")


def _of_other_templates(model: Model) -> Iterator[Frame]:
    renderers: list[tuple[Renderer, str]] = []
    if model.chat.has_template:
        own = model.chat.template
        renderers += [
            (Template(file, own.tokens, own.arguments), f"the format of {file.file}")
            for file in model.files.templates[1:]
        ]
    with suppress(Skip):
        renderers.append((model.base.chat.renderer, OF_THE_BASE))
    yield from filter(None, (frame_of(renderer, name) for renderer, name in renderers))


def short_exchanges(model: Model, chats: Iterator[Chat]) -> list[Pair]:
    """The first of each chat, cut to a length that takes little time."""
    view, pairs = model.tokenizer.view, []
    for chat in islice(chats, _MOST_ROWS):
        turns = [(each["role"], each.get("content")) for each in chat.messages if each["role"] != "system"][:2]
        if [role for role, _ in turns] == ["user", "assistant"] and all(
            text and isinstance(text, str) for _, text in turns
        ):
            pair = (str(turns[0][1]).strip(), str(turns[1][1]).strip())
            pairs += [pair] * all(0 < len(view.encode(text)) <= _MOST_TOKENS for text in pair)
    return list(dict.fromkeys(pairs))[: len(PLAIN)]
