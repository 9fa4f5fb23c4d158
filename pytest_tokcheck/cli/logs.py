"""A log of requests, for `tokcheck show --chat`: its conversations, and why a prefix cache misses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pytest_tokcheck.cli.common import say
from pytest_tokcheck.cli.prompts import Prompt, remarks_on
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.values import reasoning_of, texts_in
from pytest_tokcheck.core.display import common_length, contrast, count, printable

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model


@dataclass(frozen=True)
class _Entry:
    number: int
    prompt: Prompt
    ids: list[int]
    turns: list[Any]
    conversation: int


def show_log(model: "Model", prompts: list[Prompt]) -> None:
    """A prefix cache serves a request as far as it begins with an earlier one."""
    view = None if model.files.is_bare_template else model.tokenizer.encoders[0]
    unit = "token" if view else "character"
    if view:
        view.expect([prompt.text for prompt in prompts])
    latest: dict[int, _Entry] = {}  # of each conversation
    costs: dict[int, int] = {}
    for number, prompt in enumerate(prompts, start=1):
        if prompt.error:
            say(f"Request {number}: the template does not render it: {prompt.error}", "red")
            continue
        ids, turns = view.encode(prompt.text) if view else list(map(ord, prompt.text)), _turns(prompt.chat)
        before = _predecessor(turns, list(latest.values()))
        entry = _Entry(number, prompt, ids, turns, before.conversation if before else len(latest) + 1)
        costs[entry.conversation] = costs.get(entry.conversation, 0) + _show(entry, before, list(latest.values()), unit)
        latest[entry.conversation] = entry
        for loss in (*prompt.losses, *remarks_on(prompt)):
            say(f"  {loss}", "dim")
    say()
    for conversation, cost in costs.items():
        said = f"the prefix cache misses {count(cost, unit)}" if cost else "the prefix cache misses nothing"
        say(f"In conversation {conversation}, {said}.", "yellow" if cost else "green")


def _turns(chat: Chat) -> list[Any]:
    """What tells a conversation apart. Clients change its instructions, and drop its reasoning."""
    turns = (message for message in chat.messages if message["role"] not in ("system", "developer"))
    return [(each["role"], "".join(texts_in(each.get("content"))), each.get("tool_call_id")) for each in turns]


def _predecessor(turns: list[Any], latest: Sequence[_Entry]) -> _Entry | None:
    """It has the most turns in common. An equal first question alone makes no conversation of two that then part."""

    def shared(entry: _Entry) -> int:
        length = common_length(entry.turns, turns)
        return length if length > 1 or length == len(entry.turns) else 0

    best = max(latest, key=lambda entry: (shared(entry), entry.number), default=None)
    return best if best and shared(best) else None


def _show(entry: _Entry, before: _Entry | None, others: Sequence[_Entry], unit: str) -> int:
    """Returns how much of what the request before it had computed is computed again."""
    line = f"Request {entry.number}: {count(len(entry.ids), unit)}."
    if before is None:
        say(f"{line} It opens conversation {entry.conversation}.")
        return 0
    if (shared := common_length(before.ids, entry.ids)) == len(before.ids):
        say(f"{line} It begins with all of request {before.number}.", "green")
        return 0
    cached = max(common_length(other.ids, entry.ids) for other in others)
    cost = max(0, min(len(before.ids), len(entry.ids)) - cached)
    say(f"{line} It leaves request {before.number} at {unit} {shared + 1} of {len(before.ids)}.", "yellow")
    for label, text in zip((before.number, entry.number), contrast(before.prompt.text, entry.prompt.text), strict=True):
        say(printable(f"  request {label}   {text}"))
    say(f"  {_why(before.prompt, entry.prompt)} That costs {count(cost, unit)}.")
    return cost


def _why(earlier: Prompt, later: Prompt) -> str:
    first, second = earlier.chat, later.chat
    changed = common_length(list(first.messages), list(second.messages))
    if changed < min(len(first.messages), len(second.messages)):
        return f"The client {_change(first.messages[changed], second.messages[changed])} message {changed + 1}."
    if first.tools != second.tools:
        is_reordered = sorted(map(str, first.tools or ())) == sorted(map(str, second.tools or ()))
        return f"The client changed {'the order of ' * is_reordered}the tools."
    if first.arguments != second.arguments:
        return "The client changed the reasoning effort, or another argument of the template."
    if changed < len(first.messages):
        return "The client went back to an earlier message."
    if later.text.startswith(earlier.text):
        return "The text goes on, and its last tokens merge with what follows."
    if any(
        thought in earlier.text and thought not in later.text
        for thought in filter(None, map(reasoning_of, first.messages))
    ):
        return "The template removes earlier reasoning."
    return "The template writes the earlier turns, or its generation prompt, otherwise once more follows."


def _change(before: Message, after: Message) -> str:
    if before["role"] in ("system", "developer"):
        return "changed the instructions in"
    return "dropped the reasoning of" if reasoning_of(before) and not reasoning_of(after) else "changed"
