"""Compare two renderers on the generated chats."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_tokcheck.comparison import differences, one_by_one
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.values import in_plain_words
from pytest_tokcheck.core.display import contrast
from pytest_tokcheck.core.errors import RenderError
from pytest_tokcheck.core.results import LEVELS
from pytest_tokcheck.engine.kit import Fault, Kind, Run
from pytest_tokcheck.prompts.cases import Cases
from pytest_tokcheck.prompts.renderer import Renderer


def other_prompt(
    kind: Kind, cases: Cases, other: Renderer, run: Run, prompt_of: Callable[[Chat], str] | None = None, **more: Any
) -> Iterator[Fault]:
    """For the most ordinary chat that the first renders, and the other renders differently or crashes on."""
    first = cases.format.renderer

    def theirs(chat: Chat) -> str | None:
        try:
            return (prompt_of or other.render)(chat)
        except RenderError as error:
            # Code that builds only prompts refuses the rest, which says nothing about a chat's format.
            is_a_prompt = chat.add_generation_prompt and chat.messages[-1]["role"] != "assistant"
            return f"(it raises: {error})" if is_a_prompt or other.finishes_chats else first.attempt(chat)

    for case in run.each(case for case in cases.singles if case.route == "transformers" and not case.error):
        if theirs(case.chat) == case.text:
            continue
        for chat, ours, others in differences(
            [in_plain_words(case.chat), case.chat], [one_by_one(first.attempt)], one_by_one(theirs)
        )[:1]:
            expected, actual = contrast(ours or "", others or "")
            level = max(cases.level_of(case.shapes), more.pop("level", "fail"), key=LEVELS.index)
            shapes = " and ".join(sorted(shape.phrase for shape in case.shapes if shape.most != "fail"))
            evidence: dict[str, Any] = {
                "chat": chat,
                "expected": expected,
                "actual": actual,
                "labels": ("chat", first.name, other.name),
            }
            yield kind(level=level, only_when=f"in a chat with {shapes}" if shapes else "", **evidence | more)
            return
