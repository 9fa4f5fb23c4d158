"""Draw random inputs, and shrink one that goes wrong.

Hypothesis would reseed the generators of Python and NumPy, which other threads of the user's draw from.
"""

from collections.abc import Callable
from random import Random

from pytest_tokcheck.core import alphabet
from pytest_tokcheck.inputs.texts import shortened

Messages = list[dict[str, str]]
_KINDS = (alphabet.WORDS, alphabet.SPACES, alphabet.MARKED, alphabet.EMOJI, alphabet.CONTROLS)


def draw_text(chance: Random, most_parts: int = 16) -> str:
    return "".join(_draw_part(chance) for _ in range(chance.randint(1, most_parts)))


def draw_text_or_spaces(chance: Random) -> str:
    if chance.random() < 0.5:
        return draw_text(chance)
    return "".join(chance.choices(alphabet.SPACES, k=chance.randint(1, 8)))


def _draw_part(chance: Random) -> str:
    if chance.random() < 0.2:
        first, size = chance.choice(alphabet.BLOCKS)
        return chr(first + chance.randrange(size))
    return chance.choice(chance.choice(_KINDS))


def draw_chat(chance: Random) -> Messages:
    """It waits for a reply."""
    opening = ["system"] if chance.random() < 0.5 else []
    roles = [*opening, *["user", "assistant"] * chance.randint(0, 3), "user"]
    return [{"role": role, "content": _draw_message(chance)} for role in roles]


def _draw_message(chance: Random) -> str:
    text = draw_text(chance, 6)
    return text if text.strip() else f"{text}a"


def shortened_chat(messages: Messages, goes_wrong: Callable[[Messages], object]) -> Messages:
    while shorter := next(filter(goes_wrong, _with_fewer_turns(messages)), None):
        messages = shorter
    for number in range(len(messages)):
        messages = _with_shorter_text(messages, number, goes_wrong)
    return messages


def _with_fewer_turns(messages: Messages) -> list[Messages]:
    first = int(messages[0]["role"] == "system")
    fewer = [messages[:at] + messages[at + 2 :] for at in range(first, len(messages) - 2, 2)]
    return [messages[1:], *fewer] if first else fewer


def _with_shorter_text(messages: Messages, number: int, goes_wrong: Callable[[Messages], object]) -> Messages:
    def holding(text: str) -> Messages:
        return [*messages[:number], {**messages[number], "content": text}, *messages[number + 1 :]]

    return holding(shortened(messages[number]["content"], lambda text: text.strip() and goes_wrong(holding(text))))
