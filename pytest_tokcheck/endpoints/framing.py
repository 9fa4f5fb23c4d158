"""Turn a reply's bytes into JSON values, whether it is one value, JSON lines or server-sent events."""

import json
from collections.abc import Iterable
from typing import Any

from pytest_tokcheck.endpoints.protocol import MAX_REPLY_BYTES, InvalidBytes, Rejected, ServerError, cut_stream


def gather(parts: Iterable[bytes]) -> bytes:
    """Parts can end inside a line or a character, so nothing is decoded until all have come."""
    body = bytearray()
    for part in parts:
        body += part
        if len(body) > MAX_REPLY_BYTES:
            raise ServerError(
                f"sends more than the limit of {MAX_REPLY_BYTES >> 20} MiB", "check that it obeys the token limit"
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
    values = []
    # Not splitlines(), which also splits at characters that JSON may hold unescaped.
    *lines, unfinished = text.split("\n")
    for line in (*lines, unfinished):
        payload = line.removeprefix("data:").strip(" \r")
        if not payload or payload == "[DONE]" or line.startswith((":", "event:", "id:", "retry:")):
            continue
        try:
            values.append(json.loads(payload))
        except (ValueError, RecursionError):
            if line is unfinished and payload.startswith("{"):
                raise cut_stream() from None
            raise ServerError(
                "does not answer in JSON", "check the kind and the URL of the endpoint", payload[:200]
            ) from None
    return values
