"""Which agent clients work: one account for the template and for a server."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import CLIENTS, FOR_CLIENTS, RECORDINGS, Habit, Recording
from pytest_tokcheck.conversations.values import Value, in_plain_words, values_of
from pytest_tokcheck.engine.kit import Fault, Kinds, Run

CLIENT = Kinds("template.clients", "endpoint.clients")
WORKS = CLIENT.note("works", "Works on {where}: {clients}.")
BLOCKED = CLIENT.note("{habit}", "Does not work for {clients}: {where} {problem}.")
NEED_A_REPAIR = CLIENT.note(
    "need-a-repair",
    "Does not work for {clients}: {where} does not take {shapes}.",
    fix=f"{FOR_CLIENTS}. To see each fault, pass --tokcheck-client NAME",
)
BROKEN = CLIENT.fail("{client}-{habit}", "{clients} does not work: {where} {problem}.")
LOG_BROKEN = CLIENT.fail("{log}-{what}", "Request {number} of {log} does not work: {where} {problem}.")
WITH_TOOLS = "use a template that writes tools, calls and results"
_WHAT = {"system": "instructions", "developer": "instructions", "user": "a user's message", "tool": "a tool's result"}


@dataclass(frozen=True)
class Obstacle:
    recording: Recording
    habit: str  # its name
    problem: str  # continues "the template ..."
    fix: str
    evidence: dict[str, Any]
    rewritable: str = ""  # what is sent, if a repair of the template can rewrite it


def needed_values(chat: Chat) -> dict[str, str]:
    """By their sentinels, the values without which a loop of tool calls cannot work, and what to call each."""

    def what(value: Value) -> str | None:
        if value.kind == "text":
            return _WHAT.get(chat.messages[value.message]["role"])
        is_first_tool = value.kind == "description" and not value.item
        return "a tool call" if value.kind == "argument" else "the tools" if is_first_tool else None

    return {value.mark: name for value in values_of(chat) if value.mark.startswith("zq") and (name := what(value))}


def described(habit: Habit | None, problem: str) -> str:
    """`problem` is a verb that takes the habit, or a phrase that is whole."""
    verb, _, error = problem.partition(": ")
    what = habit.phrase if habit else "a loop of tool calls"
    said = f"{verb} {what}" if verb in ("refuses", "garbles") else f"{verb} in a chat with {what}" if habit else verb
    return f"{said} ({textwrap.shorten(error, 90, placeholder=' ...')})" if error else said


def account(
    run: Run, where: str, obstacles_of: Callable[[Recording], Sequence[Obstacle] | None], *, may_fail: bool = True
) -> Iterator[Fault]:
    """`obstacles_of` gives None for a recording that cannot be tried. Equal first obstacles share a line."""
    tried = {each: found for each in RECORDINGS if (found := obstacles_of(each)) is not None}
    run.batch(tried)
    for recording, found in tried.items():
        for each in found if recording.client in run.options.client and may_fail else ():
            named = {"client": recording.client, "clients": str(recording), "habit": each.habit}
            yield BROKEN(where=where, problem=each.problem, fix=each.fix, **named, **each.evidence)  # type: ignore[arg-type]
    if working := [each for each, found in tried.items() if not found]:
        yield WORKS(clients=_names(working, list(tried), "every"), where=where)
    firsts: dict[str, list[Obstacle]] = {}
    for found in filter(None, tried.values()):
        firsts.setdefault(found[0].habit, []).append(found[0])
    if len(alike := [habit for habit, found in firsts.items() if found[0].rewritable]) > 1:
        shapes = "; ".join(firsts[habit][0].rewritable for habit in alike)
        blocked = [each.recording for habit in alike for each in firsts.pop(habit)]
        yield NEED_A_REPAIR(clients=_names(blocked, list(tried), "any"), where=where, shapes=shapes)
    for habit, (first, *others) in firsts.items():
        clients = _names([each.recording for each in (first, *others)], list(tried), "any")
        yield BLOCKED(habit=habit, clients=clients, where=where, problem=first.problem, fix=first.fix, **first.evidence)


def _names(some: list[Recording], tried: list[Recording], word_for_all: str) -> str:
    """A client's routes are named only where they differ."""
    if len(some) == len(tried) and {each.client for each in some} == set(CLIENTS):
        return f"{word_for_all} known client"
    names = []
    for client in dict.fromkeys(each.client for each in some):
        own, every = ([each.api for each in group if each.client == client] for group in (some, tried))
        names.append(client if own == every else f"{client} ({', '.join(own)})")
    return ", ".join(names)


def shown(chat: Chat) -> dict[str, Any]:
    return {"input": str(in_plain_words(chat)), "labels": ("chat", "", "")}
