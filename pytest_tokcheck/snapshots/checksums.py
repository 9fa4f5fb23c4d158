"""A checksum of a block of tokens that also tells which token changed, or which two were swapped."""

from collections.abc import Sequence
from itertools import accumulate, combinations
from zlib import crc32

_PRIME = 2**32 - 5


def _sums(tokens: Sequence[str]) -> tuple[list[int], int, int]:
    """Each token's CRC, their sum, and their sum weighted by the distance from the block's end."""
    values = list(map(crc32, map(str.encode, tokens)))
    return values, sum(values) % _PRIME, sum(accumulate(values)) % _PRIME


def checksum(tokens: Sequence[str]) -> str:
    return "{:08x}{:08x}".format(*_sums(tokens)[1:])


def located(tokens: Sequence[str], recorded: str) -> list[int]:
    """The places of the tokens that changed since the checksum was recorded. Empty if more changed."""
    values, plain, weighted = _sums(tokens)
    plain, weighted, places = plain - int(recorded[:8], 16), weighted - int(recorded[8:], 16), range(len(tokens))
    if plain:
        return [n for n in places if not ((len(tokens) - n) * plain - weighted) % _PRIME]
    pairs = combinations(places, 2)
    return next(([a, b] for a, b in pairs if not ((b - a) * (values[a] - values[b]) - weighted) % _PRIME), [])
