"""Which chats to try: each shape alone, each pair of shapes, and random ones; and smaller ones for a failure."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count, product
from random import Random

from pytest_tokcheck.conversations.grammar import ChatSpec
from pytest_tokcheck.conversations.shapes import LONG_TEXT, VARIATIONS, Shape, order_shapes

ORDINARY_TURNS = (
    *["U", "SU", "UA", "UAU", "SUA", "SUAU", "UAUA", "SUAUA", "UAUAU", "SUAUAU"],
    *[
        "UC",
        "UCT",
        "SUCT",
        "UCTA",
        "UAUC",
        "UAUCT",
        "UCTAU",
        "UCTC",
        "UCTCT",
        "UCTCTA",
        "UCTCTCT",
        "SUCTAU",
        "UCTAUA",
        "UCTAUCT",
        "UCTCTAU",
        "UCTAUCTAU",
    ],
)
RARE_TURNS = [
    "DU",
    "SSU",
    "UASU",
    "USU",
    "UAS",
    "S",
    "AU",
    "SAU",
    "UU",
    "UAUU",
    "UUA",
    "UAA",
    "UAAU",
    "UAAA",
    "SDU",
    "UADU",
    "UACT",
    "UCTU",
    "UCTUA",
    "UCU",
    "UCTSU",
    "UCTAA",
    "UCTACT",
]
_OPENINGS = ("", "S", "SS", "D", "A")
_PLAIN_BODIES = ("UA", "UAUA", "UUA", "UAA", "UAS")
_AGENT_BODIES = ("UCT", "UCTCT", "UCTA", "UAUCT", "UCTAUCT", "UACT", "UCTCTA", "UCTAUCTA")
_ABOUT_CALLS = ("calls", "beside", "arguments", "spelling of calls", "result content")
_TOOLS = VARIATIONS["tools"]

Usable = Callable[[Shape], bool]


def offering_tools(spec: ChatSpec) -> ChatSpec:
    """A chat with calls offers its tools."""
    has_tools = any(shape.dimension in ("tools", "schema") for shape in spec.chosen)
    return spec if has_tools or "C" not in spec.turns else ChatSpec(spec.turns, spec.chosen | {_TOOLS})


def singles(more: Sequence[Shape], long_turns: int) -> Iterator[ChatSpec]:
    """Each order of turns, and each shape in the orders in which it matters."""
    long = ("S" + "UA" * long_turns + "U", "U" + "CT" * (long_turns // 3))
    yield from map(ChatSpec, (*ORDINARY_TURNS, *long, *RARE_TURNS))
    for shape in (*VARIATIONS.values(), *more):
        yield from (ChatSpec.of(turns, [shape]) for turns in shape.turns.split())


def _columns(shapes: Sequence[Shape], usable: Usable, *, agent: bool) -> list[Sequence[Shape | None]]:
    by_dimension: dict[str, list[Shape | None]] = {}
    for shape in shapes:
        if usable(shape) and shape is not LONG_TEXT and (agent or shape.dimension not in _ABOUT_CALLS):
            by_dimension.setdefault(shape.dimension, [None]).append(shape)
    return list(by_dimension.values())


def pairs(more: Sequence[Shape], usable: Usable) -> Iterator[ChatSpec]:
    """Each value of each dimension with each value of each other, in plain chats and in agent loops.

    For a prime p, the p * p rows (a + k * b) mod p hold every pair of values in any two columns k. A value beyond a
    column's last stands for its default, so most rows have only a few shapes, and one fault seldom covers another.
    """
    for bodies, endings in ((_PLAIN_BODIES, ("U", "")), (_AGENT_BODIES, ("", "U", "C", "UC"))):
        openings = [opening for opening in _OPENINGS if all(map(usable, order_shapes(f"{opening}U")))]
        orders = [[b for b in bodies if all(map(usable, order_shapes(b)))], openings, endings]
        if not all(orders):
            continue
        columns = _columns([*VARIATIONS.values(), *more], usable, agent=bodies is _AGENT_BODIES)
        least = max(len(orders) + len(columns), *map(len, columns), len(bodies))
        prime = next(n for n in count(least) if all(n % d for d in range(2, n)))
        for a, b in product(range(prime), repeat=2):
            body, opening, ending = (part[(a + k * b) % prime % len(part)] for k, part in enumerate(orders))
            places = (((a + k * b) % prime, column) for k, column in enumerate(columns, start=len(orders)))
            chosen = [shape for place, column in places if place < len(column) and (shape := column[place])]
            turns = opening + body + ending
            yield ChatSpec.of(turns if all(map(usable, order_shapes(turns))) else opening + body, chosen)


def drawn(more: Sequence[Shape], usable: Usable, seed: int) -> Iterator[ChatSpec]:
    """Without end. Most turns follow each other as they usually do."""
    chance = Random(seed)
    follows = {
        "": "UUUUSSSDA",
        "S": "UUUUUUUUSD",
        "D": "U",
        "U": "AAAACCCCUS",
        "A": "UUUUUUUUAC",
        "C": "T",
        "T": "AAACCCU",
    }
    columns = {agent: _columns([*VARIATIONS.values(), *more], usable, agent=agent) for agent in (False, True)}
    while True:
        turns = ""
        for _ in range(chance.randint(2, 9)):
            longer = turns + chance.choice(follows[turns[-1:]])
            turns = longer if all(usable(s) or s.name == "no-user" for s in order_shapes(longer)) else turns
        own = columns["C" in turns]
        picked = (chance.choice(column) for column in chance.sample(own, min(len(own), chance.randint(1, 5))))
        yield ChatSpec.of(turns if "U" in turns else "U", filter(None, picked))


def smaller(spec: ChatSpec) -> Iterator[ChatSpec]:
    """With fewer shapes, simpler ones or fewer turns, and never with a shape that it did not have."""
    # The rarer shapes go first, so that a fault is put down to an ordinary request where one shows it.
    for shape in sorted(spec.chosen, key=lambda shape: (shape.most == "fail", shape.name)):
        rest = spec.chosen - {shape}
        yield ChatSpec(spec.turns, rest)
        if (simpler := VARIATIONS.get(shape.implies)) and all(s.dimension != simpler.dimension for s in rest):
            yield ChatSpec(spec.turns, rest | {simpler})
    yield from (ChatSpec(turns, spec.chosen) for turns in _shorter(spec.turns, order_shapes(spec.turns)))


def _shorter(turns: str, allowed: Collection[Shape]) -> Iterator[str]:
    sizes = sorted({len(turns) // 4 * 2, len(turns) // 8 * 2, 4, 3, 2, 1} - {0}, reverse=True)
    cuts = (turns[:at] + turns[at + size :] for size in sizes for at in range(len(turns) - size, -1, -1))
    simpler = (turns.replace(old, new, 1) for old, new in (("CT", "A"), ("CTA", "A"), ("D", "S")))
    for cut in dict.fromkeys((*cuts, *simpler)):
        is_valid = cut and cut != turns and not re.search("(?<!C)T", cut)
        if is_valid and all(shape in allowed or shape.most == "fail" for shape in order_shapes(cut)):
            yield cut
