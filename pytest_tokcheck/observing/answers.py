"""Ask the weights a few short questions, once, and keep two signs of whether they end a reply.

One is how their own replies end. The other is what they do after a finished answer that is fed to them. Neither is
enough alone: a healthy model can run past any short limit, and can dislike stopping after one particular answer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.questions import EXCHANGES, Exchange
from pytest_tokcheck.core.display import common_length
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.tags import between

_CONTINUATION = 12  # tokens: enough to spell a special token out


@dataclass(frozen=True)
class Attempt:
    exchange: Exchange
    generated: list[int]  # greedy, up to and with a stop id
    sampled: list[int]  # under the nightly profile
    continued: list[int]  # greedy, after the finished answer
    after_answer: Any  # the probability of each id there

    def chance(self, ids: tuple[int, ...] | list[int]) -> float:
        return float(sum(self.after_answer[n] for n in set(ids) if 0 <= n < len(self.after_answer)))

    def rank(self, token_id: int) -> int:
        return int((self.after_answer > self.chance([token_id])).sum()) + 1


@dataclass(frozen=True)
class Answers:
    attempts: list[Attempt]
    limit: int


def answers_of(model: Model, progress: Callable[[str], None]) -> Answers:
    return model.once(_run, progress)


def require_replies(model: Model) -> None:
    if model.kind != "seq2seq" and not model.chat.exists:
        raise Inapplicable("a base model is not meant to end its text")


def _run(model: Model, progress: Callable[[str], None]) -> Answers:
    require_replies(model)
    options, stop_ids = model.options, model.stops.ids
    model.chat.prompt_ids("Hi")  # skips if the template is broken
    cases = [(exchange, *fed) for exchange in EXCHANGES if (fed := _prompt_and_answer(model, exchange))]
    if not cases:
        raise Skip("the template renders none of the questions")
    weights = model.weights.load(progress)
    if max(n for _, prompt, finished in cases for n in (*prompt, *finished)) >= weights.rows:
        raise Skip("the prompts hold ids beyond the embeddings: see files.embeddings")
    limit = options.by_profile(24, 48, 128)
    attempts: list[Attempt] = []
    # A prompt with tools is long, and would pad all the others.
    for group in filter(
        None, ([case for case in cases if (case[0].kind == "tool-call") == tools] for tools in (False, True))
    ):
        exchanges, prompts, finished = zip(*group, strict=True)
        progress(f"generating {len(prompts)} replies of up to {limit} tokens")
        generated = weights.generate(prompts, limit, stop_ids)
        sampled = (
            weights.generate(prompts, limit, stop_ids, options.seed)
            if options.profile == "nightly"
            else [[]] * len(prompts)
        )
        continued, chances = weights.continue_after(prompts, finished, _CONTINUATION, stop_ids)
        attempts += map(Attempt, exchanges, generated, sampled, continued, chances)
    return Answers(attempts, limit)


def _prompt_and_answer(model: Model, exchange: Exchange) -> tuple[list[int], list[int]] | None:
    """The prompt's ids, and those of the text as far as the place where the end-of-turn token belongs.

    For a causal model that text includes the prompt. None if the model has no such chat.
    """
    view = model.tokenizer.view
    if model.kind == "seq2seq":
        answer = view.wrapping[0] + view.encode(exchange.last_words)
        return (view.encode(exchange.question, special=True), answer) if exchange.kind == "plain" else None
    template, tools = model.chat.renderer, examples.TOOLS[:1] if exchange.kind == "tool-call" else None
    prompt = template.attempt(Chat(exchange.messages, tools=tools))
    text = template.attempt(Chat((*exchange.messages, exchange.reply), add_generation_prompt=False, tools=tools)) or ""
    ending = model.chat.turns.tool_call() if tools else model.chat.ending
    if prompt is None or ending is None or (tools and "tide_table" not in prompt):
        return None
    end = text.rfind(exchange.last_words, common_length(prompt, text) - len(exchange.last_words)) + len(
        exchange.last_words
    )
    form = model.chat.format
    leaves_it_out = len(form.think_tag.findall(between(text, exchange.question) or "")) < 2
    if form.think_tags and not tools and form.is_inside_reasoning(form.prompt_tail) and leaves_it_out:
        # The prompt opens a reasoning block that the template leaves out of a finished reply.
        closing = form.think_tags[1]
        return view.encode(prompt), view.encode(f"{prompt}That is simple.\n{closing}\n\n{exchange.last_words}")
    if end < len(exchange.last_words):
        return None if tools else (view.encode(prompt), view.encode(prompt + exchange.last_words))
    if ending.spelling and ending.spelling in text[end:]:
        end = text.index(ending.spelling, end)
    elif tools:
        end = len(text)
    return view.encode(prompt), view.encode(text[:end])
