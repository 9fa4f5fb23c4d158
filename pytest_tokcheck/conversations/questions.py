"""Short exchanges, each with a reply after which there is nothing left to say."""

from dataclasses import dataclass
from typing import Literal

from pytest_tokcheck.conversations.chat import Message
from pytest_tokcheck.conversations.examples import assistant, call, calling, user


@dataclass(frozen=True)
class Exchange:
    kind: Literal["plain", "multi-turn", "tool-call"]
    messages: tuple[Message, ...]
    reply: Message
    last_words: str  # of the reply

    @property
    def question(self) -> str:
        return str(self.messages[-1]["content"])


_PLAIN = {
    "What is the capital of France?": "The capital of France is Paris.",
    "What is 2 + 2?": "2 + 2 equals 4.",
    "Hello!": "Hello! How can I help you today?",
    "Which planet is the largest? Answer in one sentence.": "Jupiter is the largest planet in our solar system.",
    "Translate to German: Thank you.": "Danke.",
    "How many days are in a week?": "There are seven days in a week.",
    "What is the opposite of hot?": "The opposite of hot is cold.",
    "Thanks, that is all. Goodbye!": "You're welcome! Have a great day!",
}
_EARLIER = (user("What is the capital of Spain?"), assistant("The capital of Spain is Madrid."))
_LATER = {"And of Italy?": "The capital of Italy is Rome.", "And of Japan?": "The capital of Japan is Tokyo."}

EXCHANGES = (
    *(Exchange("plain", (user(question),), assistant(answer), answer) for question, answer in _PLAIN.items()),
    *(
        Exchange("multi-turn", (*_EARLIER, user(question)), assistant(answer), answer)
        for question, answer in _LATER.items()
    ),
    *(
        Exchange(
            "tool-call", (user(f"Look up the tides at {port}."),), calling(call("tide_table", {"harbour": port})), port
        )
        for port in ("Dover", "Lisbon")
    ),
)
