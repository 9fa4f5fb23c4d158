"""Try stop strings that lie inside, across and at the edge of a reply's tokens, and say what the server did."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.endpoints.protocol import Request
from pytest_tokcheck.endpoints.session import Server
from pytest_tokcheck.observing.streams import Reply
from pytest_tokcheck.tokenizing.views import View

FORCED = "alpha beta🦜 gamma END tail, Größe  你好 and more"
QUESTION = f"Repeat this line exactly: {FORCED}"
LIMIT = 64
ENDS_INSIDE = "that ends inside a token"

Verdict = Literal["removed", "kept", "kept with its token", "missed", "partly leaked", "cut too early", "unclear"]


@dataclass(frozen=True)
class StopAttempt:
    place: str
    request: Request
    expected: str
    text: str
    verdict: Verdict


def reference(server: Server) -> tuple[Request, str]:
    """A request, and its reply without any stop string. A chat route may hold a reasoning model's text back."""
    for prompt in server.prompts(QUESTION):
        request = Request(prompt, LIMIT, force=FORCED if server.endpoint.stops_when_forced else None)
        # A stop string could end the reasoning, where it does not show.
        if len((reply := server.ask(request)).text.split()) >= 3 and not reply.parsed.reasoning:
            return request, reply.text
    raise Skip("the server's reply is too short to stop in")


def _stops(view: View, text: str) -> Iterator[tuple[str, str, int]]:
    """The place, the stop string, and where the token that completes it ends."""
    pieces = [chunk for chunk in Reply(view, view.encode("Say"), view.encode(text)).chunks() if chunk]
    pieces[0] = pieces[0][len("".join(pieces)) - len(text) :]  # SentencePiece adds a space
    ends = list(accumulate(map(len, pieces)))
    found: dict[str, tuple[str, int]] = {}
    for before, piece, end in zip(pieces, pieces[1:-1], ends[1:], strict=False):
        if len(piece) < 4 or piece[0] != " " or not (piece[1:].isascii() and piece[1:].isalpha()):
            continue
        # Each stop string, and how far before the token's end it ends.
        cases = {"that is a whole token": (piece, 0), "that starts inside a token": (piece[1:], 0)}
        cases |= {"across two tokens": (before[-2:] + piece, 0), ENDS_INSIDE: (piece[:-1], 1)}
        for place, (stop, short) in cases.items():
            if stop.isascii() and text.find(stop) + len(stop) == end - short:
                found.setdefault(place, (stop, end))
    return ((place, *case) for place, case in found.items())


def try_stops(server: Server, view: View) -> list[StopAttempt]:
    if not server.endpoint.takes_stops:
        raise Inapplicable("this server takes no stop strings in a request")
    request, whole = reference(server)
    attempts = []
    for place, stop, token_end in _stops(view, whole):
        for stream in (False, True):
            asked = replace(request, stop=stop, stream=stream)
            text, expected = server.ask(asked).text, whole.partition(stop)[0]
            verdict = _verdict(text, expected, stop, whole[len(expected) + len(stop) : token_end])
            if verdict == "cut too early" and server.ask(request, repeat=1).text != whole:
                verdict = "unclear"  # The server is not deterministic.
            attempts.append(StopAttempt(place, asked, expected, text, verdict))
    if all(attempt.verdict == "unclear" for attempt in attempts):
        raise Skip("the server's replies vary too much, or hold no plain word, to place a stop string in")
    return attempts


def _verdict(text: str, expected: str, stop: str, rest_of_token: str) -> Verdict:
    if stop in text:
        extra = text.partition(stop)[2]
        if extra and len(extra.split()) <= 1 and not extra[0].isspace() and not text.startswith(expected):
            return "unclear"  # Another reply, in which it may be the rest of a token.
        return "kept" if not extra else "kept with its token" if extra == rest_of_token else "missed"
    if text.strip() == expected.strip():
        return "removed"
    if text.startswith(expected) and stop.startswith(text.removeprefix(expected)):
        return "partly leaked"
    return "cut too early" if expected.startswith(text) else "unclear"
