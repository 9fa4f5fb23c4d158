"""Thousands of short random texts, for comparisons that go in batches."""

import random
import re

from pytest_tokcheck.inputs import texts

_WORDS = sorted({part for text in texts.ALL for part in re.findall(r"\w{1,14}|\W", text)})
_SPACES = (" ", " ", " ", "  ", "\n", "\n\n", "\t", "\r\n", "    ", "")


def mixes(number: int, seed: int) -> list[str]:
    chance = random.Random(seed)
    drawn = (
        "".join(chance.choice(_SPACES if n % 2 else _WORDS) for n in range(start, start + chance.randint(1, 6)))
        for start in chance.choices((0, 0, 0, 1), k=number)
    )
    return [text for text in dict.fromkeys(drawn) if text]
