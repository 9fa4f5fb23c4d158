"""Observe two sides on the same inputs, and find the smallest input on which they differ.

Snapshots, `diff`, the base and other implementations are all compared in this way.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

_Input = TypeVar("_Input")
_Answer = TypeVar("_Answer")
# Answers a batch of inputs, since each call may cost a process.
Side = Callable[[Sequence[_Input]], Iterable[_Answer]]
_MOST_ROUNDS = 40


class Difference(NamedTuple, Generic[_Input, _Answer]):
    input: _Input
    ours: _Answer
    theirs: _Answer


def one_by_one(observe: Callable[[_Input], _Answer]) -> Side[_Input, _Answer]:
    return lambda inputs: map(observe, inputs)


def differences(
    inputs: Sequence[_Input], ours: Sequence[Side[_Input, _Answer]], theirs: Side[_Input, _Answer]
) -> list[Difference[_Input, _Answer]]:
    """A model may have several views. To match any of them is to match the model."""
    answers = zip(inputs, theirs(inputs), *(side(inputs) for side in ours), strict=True) if inputs else ()
    return [Difference(given, own[0], other) for given, other, *own in answers if other not in own]


def shortest(texts: Sequence[str], differing: Callable[[Sequence[str]], Iterable[str]]) -> list[str]:
    """Cut each text down for as long as it still differs. `differing` picks those of a batch that do."""
    current = list(texts)
    for _ in range(_MOST_ROUNDS):
        cuts = list(map(_cuts, current))
        wrong = set(differing(list(dict.fromkeys(cut for each in cuts for cut in each))))
        shorter = [next((cut for cut in each if cut in wrong), text) for text, each in zip(current, cuts, strict=True)]
        if shorter == current:
            break
        current = shorter
    return current


def _cuts(text: str) -> list[str]:
    """The shortest first. None gains a leading space, which is a difference of its own."""
    sizes = {len(text) // 2, len(text) // 4, len(text) // 16, 2, 1} - {0}
    sizes = {size for size in sizes if len(text) // size <= 64}
    cuts = (text[:at] + text[at + size :] for size in sorted(sizes, reverse=True) for at in range(0, len(text), size))
    return sorted((cut for cut in cuts if cut and (text[0] == " " or cut[0] != " ")), key=len)


class VocabularyChanges(NamedTuple):
    """Each is a list of ids with their tokens, by id."""

    moved: list[tuple[int, str]]  # with their old ids
    gone: list[tuple[int, str]]
    came: list[tuple[int, str]]


def vocabulary_changes(old: Mapping[str, int], new: Mapping[str, int]) -> VocabularyChanges:
    return VocabularyChanges(
        moved=sorted((n, token) for token, n in old.items() if new.get(token, n) != n),
        gone=sorted((n, token) for token, n in old.items() if token not in new),
        came=sorted((n, token) for token, n in new.items() if token not in old),
    )
