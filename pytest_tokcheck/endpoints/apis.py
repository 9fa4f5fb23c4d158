"""The three APIs of agent clients: the body of a request, and what its reply says, whole or streamed."""

import json
from collections.abc import Sequence
from typing import Any

from pytest_tokcheck.conversations import anthropic, responses
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.requests import Api
from pytest_tokcheck.conversations.values import texts_in
from pytest_tokcheck.endpoints.protocol import Completion, Request, cut_stream
from pytest_tokcheck.endpoints.wire import flaws_of

_MODES = ("auto", "none", "required")


def body_of(api: Api, request: Request) -> dict[str, Any]:
    """Without the model, and without a vendor's own fields but that for a template's arguments."""
    write = {"chat": _for_chat, "messages": _for_messages, "responses": _for_responses}[api]
    body = {**write(request), "temperature": 0, "stream": request.stream, **json.loads(request.more)}
    if isinstance(request.prompt, Chat) and request.prompt.arguments:
        body["chat_template_kwargs"] = dict(request.prompt.arguments)
    return {key: value for key, value in body.items() if value is not None}


def _for_chat(request: Request) -> dict[str, Any]:
    named = {"type": "function", "function": {"name": request.choice}}
    return {
        **({"prompt": request.prompt} if request.messages is None else request.chat_body),
        "tool_choice": request.choice if request.choice in (None, *_MODES) else named,
        "reasoning_effort": request.effort,
        "max_tokens": request.limit,
        "stop": [request.stop] if request.stop else None,
    }


def _for_messages(request: Request) -> dict[str, Any]:
    assert isinstance(request.prompt, Chat)
    mode = {"type": "any" if request.choice == "required" else request.choice}
    return {
        **anthropic.write(request.prompt),
        "tool_choice": request.choice
        and (mode if request.choice in _MODES else {"type": "tool", "name": request.choice}),
        "thinking": {"type": "disabled"} if request.effort == "none" else None,
        "output_config": {"effort": request.effort} if request.effort not in (None, "none") else None,
        "max_tokens": request.limit,
        "stop_sequences": [request.stop] if request.stop else None,
    }


def _for_responses(request: Request) -> dict[str, Any]:
    assert isinstance(request.prompt, Chat)
    named = {"type": "function", "name": request.choice}
    return {
        **responses.write(request.prompt),
        "tool_choice": request.choice if request.choice in (None, *_MODES) else named,
        "reasoning": request.effort and {"effort": request.effort},
        "max_output_tokens": request.limit,
        "store": False,
    }


def completion_of(api: Api, events: Sequence[Any], *, stream: bool) -> Completion:
    """Raises ServerError for a cut stream, and LookupError or TypeError for a reply in another protocol."""
    completion = {"chat": _of_chat, "messages": _of_messages, "responses": _of_responses}[api](list(events), stream)
    completion.flaws = [] if completion.at_limit else flaws_of(api, events, completion.parsed, stream=stream)
    return completion


def _of_chat(events: list[Any], stream: bool) -> Completion:
    completion, reason = Completion(), None
    for event in events:
        choice, usage = (event["choices"] or [{}])[0], event.get("usage") or {}
        holder = choice.get("delta") or choice.get("message") or {}
        completion.chunks.append(holder.get("content") or choice.get("text") or "")
        completion.deltas += [holder] * bool(holder)
        reason = choice.get("finish_reason") or reason
        completion.prompt_ids = event.get("prompt_token_ids") or choice.get("prompt_token_ids") or completion.prompt_ids
        completion.prompt_text = event.get("prompt_text") or completion.prompt_text
        completion.prompt_count = usage.get("prompt_tokens") or completion.prompt_count
        completion.count = usage.get("completion_tokens") or completion.count
        completion.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", completion.cached)
        if choice.get("token_ids"):
            completion.ids = [*(completion.ids or ()), *choice["token_ids"]]
    if stream and reason is None:
        raise cut_stream()
    completion.reason, completion.claims_calls = reason, reason == "tool_calls"
    completion.at_limit = None if reason is None else reason == "length"
    return completion


def _of_messages(events: list[Any], stream: bool) -> Completion:
    if stream:
        ends = [event for event in events if event["type"] == "message_delta"]
        if not ends:
            raise cut_stream()
        usage = {**events[0]["message"].get("usage", {}), **(ends[-1].get("usage") or {})}
        blocks, reason = anthropic.blocks_of_stream(events), ends[-1]["delta"].get("stop_reason")
    else:
        usage, blocks, reason = events[0].get("usage") or {}, events[0]["content"], events[0].get("stop_reason")
    completion = _of_message(anthropic.read_reply(blocks or [], []))
    if stream:
        completion.chunks = [text for event in events if (text := event.get("delta", {}).get("text"))]
    # The API counts apart the tokens that it reads from its cache, and those that it writes to it.
    parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    completion.prompt_count = sum(usage.get(part) or 0 for part in parts) or None
    completion.count, completion.cached = usage.get("output_tokens"), usage.get("cache_read_input_tokens")
    completion.reason, completion.claims_calls = reason, reason == "tool_use"
    completion.at_limit = None if reason is None else reason == "max_tokens"
    return completion


def _of_responses(events: list[Any], stream: bool) -> Completion:
    ends = [event["response"] for event in events if event.get("type") in ("response.completed", "response.incomplete")]
    if stream and not ends:
        raise cut_stream()
    whole = ends[-1] if stream else events[0]
    items, usage = whole["output"] or [], whole.get("usage") or {}
    if stream:
        completion = _of_deltas(events)
    else:
        messages = responses.read_items(items, [])
        completion = Completion(["".join(each["content"] for each in messages)], deltas=list(map(_as_delta, messages)))
    completion.items, completion.id, completion.reason = items, whole.get("id"), whole.get("status")
    completion.prompt_count, completion.count = usage.get("input_tokens"), usage.get("output_tokens")
    completion.cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
    shown = (whole.get("input_messages") or [{}])[0].get("message")
    completion.prompt_text = shown if isinstance(shown, str) else None
    completion.at_limit = completion.reason == "incomplete"
    completion.claims_calls = any(item["type"] == "function_call" for item in items)
    return completion


def _of_deltas(events: list[Any]) -> Completion:
    """As clients read such a stream: texts from the deltas, and each call from the item that ends it."""
    completion = Completion()
    for event in events:
        if event["type"] == "response.output_text.delta":
            completion.chunks.append(event["delta"])
            completion.deltas.append({"content": event["delta"]})
        elif event["type"] in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            completion.deltas.append({"reasoning": event["delta"]})
        elif event["type"] == "response.output_item.done" and event["item"]["type"] == "function_call":
            completion.deltas += map(_as_delta, responses.read_items([event["item"]], []))
    return completion


def _of_message(message: Message) -> Completion:
    delta = _as_delta(message)
    return Completion([delta["content"]], deltas=[delta])


def _as_delta(message: Message) -> Message:
    return {**message, "content": "".join(texts_in(message.get("content")))}
