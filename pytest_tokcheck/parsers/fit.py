"""Which of a server's parsers give a model's own replies back."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_tokcheck.core.display import common_length, listing, quote
from pytest_tokcheck.core.errors import first_line
from pytest_tokcheck.observing.generated import Generated
from pytest_tokcheck.parsers.servers import Choice, Parsers
from pytest_tokcheck.replies.message import difference

_MOST_MISSES = 3
_MANY = 5
_WHEN = {
    0: "in a whole reply",
    1: "when streaming",
    _MANY: "when a delta holds several tokens, as in speculative decoding",
}
_ANY_NAME = 2  # characters that two names may share by chance


@dataclass(frozen=True)
class _Miss:
    reply: Generated
    harm: str
    got: str
    is_ordinary: bool


@dataclass(frozen=True)
class _Fit:
    name: str
    misses: list[_Miss]

    @property
    def ordinary(self) -> int:
        return sum(miss.is_ordinary for miss in self.misses)


def describe_fit(parsers: Parsers, replies: Sequence[Generated], kin: str) -> Iterator[str]:
    """Lines for a terminal. Tool parsers are tried behind a reasoning parser that fits, as in the server.

    Of the parsers that fit, the one whose name is most like `kin` comes first.
    """
    texts = [reply for reply in replies if not reply.written.reply.calls]
    best = None
    if thinking := [reply for reply in texts if reply.written.reply.reasoning]:
        choices = {name: Choice(None, name) for name in parsers.reasoning_parsers}
        fits = _fits(parsers, choices, thinking[0], texts, kin)
        yield from _lines(parsers, "--reasoning-parser", "reasoning", fits)
        best = fits[0].name if fits else None
    if calling := [reply for reply in replies if reply.written.reply.calls]:
        choices = {name: Choice(name, best) for name in parsers.tool_parsers}
        tried = [reply for reply in replies if best or not reply.written.reply.reasoning]
        fits = _fits(parsers, choices, calling[0], tried, kin)
        yield from _lines(parsers, parsers.tool_flag, "tool calls", fits)


def _fits(
    parsers: Parsers, choices: dict[str, Choice], simplest: Generated, replies: Sequence[Generated], kin: str
) -> list[_Fit]:
    """Of those that read the simplest reply at all, and of the one that the model's name suggests, best first."""
    near = [name for name, choice in choices.items() if len(list(_misses(parsers, choice, [simplest]))) < 2]
    named = max(choices, key=lambda name: (_likeness(name, kin), -len(name)))
    near += [named] * (named not in near and _likeness(named, kin) > _ANY_NAME)
    fits = (_Fit(name, list(_misses(parsers, choices[name], replies))) for name in near)
    return sorted(fits, key=lambda fit: (fit.ordinary, -_likeness(fit.name, kin), len(fit.misses), len(fit.name)))


def _likeness(name: str, kin: str) -> int:
    return max(_ANY_NAME, common_length(*(re.sub(r"[\W_]", "", each.lower()) for each in (name, kin))))


def _misses(parsers: Parsers, choice: Choice, replies: Iterable[Generated]) -> Iterator[_Miss]:
    for reply in replies:
        found = [miss for step in (0, 1) if (miss := _miss(parsers, choice, reply, step))]
        yield from found or filter(None, [_miss(parsers, choice, reply, _MANY)])


def _miss(parsers: Parsers, choice: Choice, reply: Generated, step: int) -> _Miss | None:
    """`step` is the number of tokens in a delta, or 0 for a whole reply."""
    is_ordinary = reply.is_ordinary and step != _MANY
    try:
        got = parsers.parse(choice, reply, step=step)
    except Exception as error:
        return _Miss(reply, f"raises {_WHEN[step]}", first_line(error), is_ordinary)
    right = reply.written.reply
    # The reasoning parser has been judged alone.
    harm = difference(right, replace(got, reasoning=right.reasoning) if choice.tool else got)
    return _Miss(reply, f"{harm} {_WHEN[step]}", str(got), is_ordinary) if harm else None


def _lines(parsers: Parsers, flag: str, what: str, fits: list[_Fit]) -> Iterator[str]:
    if good := [fit.name for fit in fits if not fit.ordinary]:
        yield f"{parsers.name} reads its {what} with: {flag} {good[0]}" + f" (or {listing(good[1:], 40)})" * bool(
            good[1:]
        )
    else:
        yield f"No parser of {parsers.name} reads all its ordinary {what}."
    groups: dict[tuple[str, str], tuple[_Miss, list[str]]] = {}
    for fit in (fit for fit in fits if fit.misses):
        miss = min(fit.misses, key=lambda miss: (not miss.is_ordinary, len(miss.reply.written.text)))
        groups.setdefault((miss.harm, miss.reply.written.text), (miss, []))[1].append(fit.name)
    for miss, names in list(groups.values())[:_MOST_MISSES]:
        yield f"  {listing(names)}: {miss.harm}{'' if miss.reply.is_ordinary else ', on a rare reply'}."
        yield f"      the model writes   {quote(miss.reply.written.text)[:240]}"
        yield f"      parsed             {miss.got[:240]}"
