"""Turn a reply's bytes into JSON values, whether it is one value, JSON lines or server-sent events."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import httpx
from httpx_sse import EventSource

from pytest_tokcheck.endpoints.protocol import (
    MAX_REPLY_BYTES,
    Breakdown,
    InvalidBytes,
    Rejected,
    ServerError,
    cut_stream,
)

_VALUE = re.compile(r"\S")
_DONE = "[DONE]"


def gather(parts: Iterable[bytes]) -> bytes:
    """Parts can end inside a line or a character, so nothing is decoded until all have come."""
    body = bytearray()
    for part in parts:
        body += part
        if len(body) > MAX_REPLY_BYTES:
            raise ServerError(
                Breakdown.SENDS_MORE_THAN_THE_LIMIT_OF_8_MIB,
                "check that it obeys the token limit",
                figure=MAX_REPLY_BYTES >> 20,
            )
    return bytes(body)


def decode(data: bytes, status: int = 200) -> str:
    """A U+FFFD of our own making would be taken for the server's."""
    try:
        return data.decode(errors="strict" if status < 300 else "replace")
    except UnicodeDecodeError as error:
        raise cut_stream() if error.reason == "unexpected end of data" else InvalidBytes(error) from None


def parse(text: str, status: int = 200) -> list[Any]:
    """Raises Rejected for an error, which can come under status 200 and in the middle of a stream."""
    if status >= 400:
        raise Rejected(status, " ".join(text.split())[:400])
    try:
        values = [json.loads(text)]
    except (ValueError, RecursionError):
        values = _events(text)
    for value in values:
        if isinstance(value, dict) and (value.get("error") or value.get("object") == "error"):
            raise Rejected(status, json.dumps(value, ensure_ascii=False)[:400])
    if not values:
        raise cut_stream()
    return values


def _events(text: str) -> list[Any]:
    is_sse = re.search(r"(?:^|[\r\n])data:", text)
    payloads = _data_of_events(text) if is_sse else [text]
    return [value for payload in payloads for value in _values(payload, is_last=payload is payloads[-1])]


def _data_of_events(text: str) -> list[str]:
    """Some servers end the last event without its blank line, and mix bare JSON lines in for an error."""
    text = re.sub(r"(?m)^(?=\{)", "data:", text.removeprefix("\ufeff"))
    response = httpx.Response(200, headers={"content-type": "text/event-stream"}, text=f"{text}\n\n")
    return [event.data for event in EventSource(response).iter_sse() if event.data]


def _values(payload: str, *, is_last: bool) -> Iterator[Any]:
    """More than one, from JSON lines or from a server that puts no blank line between its events."""
    at = 0
    while start := _VALUE.search(payload, at):
        if payload.startswith(_DONE, start.start()):
            at = start.start() + len(_DONE)
            continue
        try:
            value, at = json.JSONDecoder().raw_decode(payload, start.start())
        except (ValueError, RecursionError):
            rest = payload[start.start() :]
            if is_last and rest.startswith("{") and not rest.rstrip().endswith("}"):
                raise cut_stream() from None
            advice = "check the kind and the URL of the endpoint"
            raise ServerError(Breakdown.DOES_NOT_ANSWER_IN_JSON, advice, rest.partition("\n")[0][:200]) from None
        yield value
