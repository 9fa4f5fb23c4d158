"""Ask the weights a few short questions, once, and keep both signs of whether they end a reply.

Neither sign is enough alone: a healthy model can run past any short limit, and can dislike stopping after one answer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from pytest_tokcheck.errors import Skip
from pytest_tokcheck.inputs import chats
from pytest_tokcheck.inputs.chats import Chat
from pytest_tokcheck.inputs.questions import QUESTIONS
from pytest_tokcheck.model import Model


@dataclass(frozen=True)
class Attempt:
    question: str
    prompt: list[int]
    generated: list[int]  # greedy, up to and with a stop id
    answer: list[int]  # a finished answer, which the model was fed
    after_answer: Any  # the probability of each id after that

    def chance(self, ids: tuple[int, ...] | list[int]) -> float:
        return float(sum(self.after_answer[n] for n in set(ids) if 0 <= n < len(self.after_answer)))

    def rank(self, token_id: int) -> int:
        return int((self.after_answer > self.chance([token_id])).sum()) + 1


@dataclass(frozen=True)
class Trial:
    attempts: list[Attempt]
    limit: int


_trials: "WeakKeyDictionary[Model, Trial]" = WeakKeyDictionary()


def trial_of(model: Model, progress: Callable[[str], None]) -> Trial:
    if model not in _trials:
        _trials[model] = _run(model, progress)
    return _trials[model]


def require_replies(model: Model) -> None:
    model.weights  # noqa: B018
    if model.kind != "seq2seq" and not model.copies:
        raise Skip("a base model is not meant to end its text")


def _run(model: Model, progress: Callable[[str], None]) -> Trial:
    require_replies(model)
    limit = model.options.by_profile(24, 48, 192)
    prompts = [model.prompt_ids(question) for question in QUESTIONS]
    fed = [_finished(model, question, answer) for question, answer in QUESTIONS.items()]
    weights = model.weights.load(progress)
    progress(f"generating {len(prompts)} replies of up to {limit} tokens")
    generated = weights.generate(prompts, limit, model.stop_ids.ids)
    chances = weights.next_token(*zip(*fed, strict=True))
    rows = zip(QUESTIONS, prompts, generated, (answer for _, answer in fed), chances, strict=True)
    return Trial([Attempt(*row) for row in rows], limit)


def _finished(model: Model, question: str, answer: str) -> tuple[list[int], list[int]]:
    """The ids of a prompt and of its answer, as far as the place where the terminator belongs."""
    view, prompt = model.view, model.prompt_ids(question)
    if model.kind == "seq2seq":
        return prompt, view.wrapping[0] + view.encode(answer)
    text = model.template.attempt(Chat([chats.user(question), chats.assistant(answer)], prompt=False)) or ""
    if answer not in text:
        return prompt, view.encode(answer)
    end = text.rindex(answer) + len(answer)
    closing = model.ending.spelling
    if closing and closing in text[end:]:
        end = text.index(closing, end)
    ids = view.encode(text[:end])
    return ids[: len(prompt) - 1], ids[len(prompt) - 1 :]
