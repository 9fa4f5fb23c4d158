"""Where a reply breaks its API's own rules, so that a client's SDK raises on it or reads it wrongly."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any

from pytest_tokcheck.conversations import responses
from pytest_tokcheck.conversations.requests import Api
from pytest_tokcheck.conversations.values import parsed_arguments
from pytest_tokcheck.replies.message import Parsed


class Flaw(StrEnum):
    """Each continues "the server ...". The names are in the keys of findings."""

    ARGUMENTS_NOT_TEXT = "sends a call's arguments as an object, where the API has JSON text"
    INPUT_NOT_AN_OBJECT = "sends a call's input as text, where the API has an object"
    CALL_WITHOUT_ID = "sends a tool call without an id"
    CALL_WITHOUT_TYPE = "sends a tool call without its type"
    ARGUMENTS_EMPTY = "sends a tool call whose arguments are an empty text, which is no JSON"
    ID_REPEATED = "gives two tool calls the same id"
    DELTA_WITHOUT_INDEX = "streams a part of a tool call without its index"
    INDEX_SKIPPED = "does not number the calls or blocks of a stream from 0"
    DELTA_BEFORE_START = "streams a delta for a block or an item that it has not opened"
    DELTA_OF_ANOTHER_TYPE = "streams a delta into a block of another type"
    BLOCK_LEFT_OPEN = "ends a stream with a block or an item that it has not closed"
    END_DIFFERS = "ends a stream with another output than its deltas add up to"
    END_WITHOUT_START = "closes an item of a stream that it has not opened"
    NO_USAGE = "leaves out a count of tokens, by which clients track their context"


def flaws_of(api: Api, events: Sequence[Any], said: Parsed, *, stream: bool) -> list[Flaw]:
    """Of a reply that no limit has cut."""
    own = {"chat": _of_chat, "messages": _of_messages, "responses": _of_responses}[api]
    found, ids = list(own(events, said, stream)), [call.id for call in said.calls]
    found += [Flaw.CALL_WITHOUT_ID] if not all(ids) else [Flaw.ID_REPEATED] * (len(set(ids)) < len(ids))
    return list(dict.fromkeys(found))


def _of_chat(events: Sequence[Any], said: Parsed, stream: bool) -> Iterator[Flaw]:
    holders = (
        choice.get("delta") or choice.get("message") or {} for event in events for choice in event["choices"] or ()
    )
    parts = [part for holder in holders for part in holder.get("tool_calls") or ()]
    if any(not isinstance((part.get("function") or {}).get("arguments"), str | None) for part in parts):
        yield Flaw.ARGUMENTS_NOT_TEXT
    if sum(part.get("type") == "function" for part in parts) < len(said.calls):
        yield Flaw.CALL_WITHOUT_TYPE
    if said.calls and not any((part.get("function") or {}).get("arguments") for part in parts):
        yield Flaw.ARGUMENTS_EMPTY
    indexes = {part.get("index") for part in parts} if stream else set()
    if None in indexes:
        yield Flaw.DELTA_WITHOUT_INDEX
    elif indexes != set(range(len(indexes))):
        yield Flaw.INDEX_SKIPPED


_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "tool_use"}


def _of_messages(events: Sequence[Any], _: Parsed, stream: bool) -> Iterator[Flaw]:
    if not stream:
        if any(not isinstance(block.get("input", {}), dict) for block in events[0]["content"] or ()):
            yield Flaw.INPUT_NOT_AN_OBJECT
        yield from [Flaw.NO_USAGE] * (not events[0].get("usage"))
        return
    opened: dict[int, str] = {}
    started, usage = 0, events[0]["message"].get("usage") or {}
    yield from [Flaw.NO_USAGE] * (not any(count for name, count in usage.items() if "input_tokens" in name))
    for event in events:
        if event["type"] == "content_block_start":
            yield from [Flaw.INDEX_SKIPPED] * (event["index"] != started)
            opened[event["index"]], started = event["content_block"]["type"], started + 1
        elif event["type"] == "content_block_stop":
            opened.pop(event["index"], None)
        elif event["type"] == "content_block_delta" and event["index"] not in opened:
            yield Flaw.DELTA_BEFORE_START
        elif event["type"] == "content_block_delta" and event["delta"]["type"] in _DELTAS:
            yield from [Flaw.DELTA_OF_ANOTHER_TYPE] * (_DELTAS[event["delta"]["type"]] != opened[event["index"]])
        elif event["type"] == "message_delta" and not event.get("usage"):
            yield Flaw.NO_USAGE
    yield from [Flaw.BLOCK_LEFT_OPEN] * bool(opened)


def _of_responses(events: Sequence[Any], said: Parsed, stream: bool) -> Iterator[Flaw]:
    whole = events[-1].get("response", {}) if stream else events[0]
    calls = [item for item in whole.get("output") or () if item["type"] == "function_call"]
    if any(not isinstance(item["arguments"], str) for item in calls):
        yield Flaw.ARGUMENTS_NOT_TEXT
    if not stream or "output" not in whole:
        return
    opened = 0
    texts: dict[Any, str] = {}
    for event in events:
        opened += {"response.output_item.added": 1, "response.output_item.done": -1}.get(event["type"], 0)
        if opened < 0:
            yield Flaw.END_WITHOUT_START
            return
        if event["type"].endswith(".delta") and opened < 1:
            yield Flaw.DELTA_BEFORE_START
        if event["type"] == "response.function_call_arguments.delta":
            texts[event.get("item_id")] = texts.get(event.get("item_id"), "") + event["delta"]
    yield from [Flaw.BLOCK_LEFT_OPEN] * (opened > 0)
    final = Parsed.of_deltas(responses.read_items(whole["output"] or (), []))
    by_deltas = list(map(parsed_arguments, texts.values())) or [call.arguments for call in said.calls]
    has_other_ids = [call.id for call in final.calls] != [call.id for call in said.calls]
    if (
        has_other_ids
        or (final.content, final.calls) != (said.content, said.calls)
        or by_deltas != [call.arguments for call in said.calls]
    ):
        yield Flaw.END_DIFFERS
