"""Anthropic's messages API, to and from the OpenAI chat form in which all conversations are held."""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.values import functions_of, parsed_arguments, reasoning_of, texts_in

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_OWN_FIELDS = ("system", "thinking", "output_config", "stop_sequences", "anthropic_version")


def is_request(body: Mapping[str, Any]) -> bool:
    """A body that has none of this API's own forms means the same in OpenAI's."""
    lists: list[list[Any]] = [body[key] if isinstance(body.get(key), list) else [] for key in ("messages", "tools")]
    messages, tools = lists
    contents = [each.get("content") for each in messages if isinstance(each, dict)]
    blocks = [block for each in contents if isinstance(each, list) for block in each if isinstance(block, dict)]
    has_own_block = any(block.get("type") in _OWN_BLOCKS or "source" in block for block in blocks)
    has_own_tool = any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)
    has_openais = any(isinstance(each, dict) and ("tool_calls" in each or "tool_call_id" in each) for each in messages)
    has_openais |= any(isinstance(tool, dict) and "function" in tool for tool in tools)
    return not has_openais and (has_own_block or has_own_tool or any(map(body.get, _OWN_FIELDS)))


def read(body: Mapping[str, Any], unread: list[str]) -> dict[str, Any]:
    """Adds to `unread` what the chat form has no place for. Raises LookupError or TypeError for a broken body."""
    messages = [{"role": "system", "content": _content(body["system"], unread)}] if body.get("system") else []
    for message in body["messages"]:
        messages += _read_message(message, unread)
    tools = [tool for tool in body.get("tools") or () if "input_schema" in tool]
    unread += [f"the server's tool {tool['name']}" for tool in body.get("tools") or () if tool not in tools]
    arguments = {"enable_thinking": body["thinking"]["type"] != "disabled"} if body.get("thinking") else {}
    return {
        "messages": messages,
        "tools": list(map(_read_tool, tools)) or None,
        "chat_template_kwargs": arguments | (body.get("chat_template_kwargs") or {}),
        "reasoning_effort": (body.get("output_config") or {}).get("effort"),
        # The reply goes on where a last assistant message ends.
        "continue_final_message": messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
    }


def _read_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    described = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": {**described, "parameters": tool["input_schema"]}}


def _read_message(message: Mapping[str, Any], unread: list[str]) -> Iterator[Message]:
    role, blocks = message["role"], message["content"]
    if isinstance(blocks, str):
        yield {"role": role, "content": blocks}
    elif role == "assistant":
        yield read_reply(blocks, unread)
    else:
        for is_result, group in groupby(blocks, lambda block: block["type"] == "tool_result"):
            if not is_result:
                yield {"role": role, "content": _content(list(group), unread)}
                continue
            for block in group:
                content = _content(block.get("content") or "", unread)
                yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}


def read_reply(blocks: list[Any], unread: list[str]) -> Message:
    rest = [block for block in blocks if block["type"] not in ("thinking", "tool_use")]
    message: Message = {"role": "assistant", "content": _content(rest, unread)}
    if thoughts := [block["thinking"] for block in blocks if block["type"] == "thinking"]:
        message["reasoning_content"] = "".join(thoughts)
    calls = [
        {"id": block["id"], "type": "function", "function": {"name": block["name"], "arguments": block["input"]}}
        for block in blocks
        if block["type"] == "tool_use"
    ]
    return message | ({"tool_calls": calls} if calls else {})


def _content(blocks: Any, unread: list[str]) -> Any:
    """Servers hand a template one text as a string."""
    if isinstance(blocks, str):
        return blocks
    parts = []
    for block in blocks:
        if block["type"] == "text":
            parts.append({"type": "text", "text": block["text"]})
        elif block["type"] == "image":
            parts.append({"type": "image"})
        else:
            unread.append(f"a {block['type']} block")
    return parts if parts[1:] or (parts and parts[0]["type"] != "text") else parts[0]["text"] if parts else ""


def write(chat: Chat) -> dict[str, Any]:
    """As clients do: leading instructions are system blocks, and results share a message with the text behind them."""
    leading = next((n for n, each in enumerate(chat.messages) if each["role"] not in ("system", "developer")), 0)
    system = [block for message in chat.messages[:leading] for block in _text_blocks(message)]
    messages: list[Message] = []
    for before, message in zip([{"role": ""}, *chat.messages[leading:]], chat.messages[leading:], strict=False):
        role = {"tool": "user", "developer": "system"}.get(message["role"], message["role"])
        if before["role"] == "tool" and role == "user":
            messages[-1]["content"] += _blocks(message)
        else:
            messages.append({"role": role, "content": _blocks(message)})
    tools = list(map(_write_tool, functions_of(chat.tools)))
    return ({"system": system} if system else {}) | {"messages": messages} | ({"tools": tools} if tools else {})


def _write_tool(function: Mapping[str, Any]) -> dict[str, Any]:
    described = {key: function[key] for key in ("name", "description") if function.get(key) is not None}
    return {**described, "input_schema": function.get("parameters") or {"type": "object"}}


def _text_blocks(message: Message) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text} for text in texts_in(message.get("content")) if text]


def _blocks(message: Message) -> list[dict[str, Any]]:
    if message["role"] == "tool":
        content = message["content"] if isinstance(message.get("content"), str) else _text_blocks(message)
        return [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": content}]
    thought = reasoning_of(message)
    blocks: list[dict[str, Any]] = [{"type": "thinking", "thinking": thought, "signature": ""}] if thought else []
    blocks += _text_blocks(message)
    for call in message.get("tool_calls") or ():
        given = parsed_arguments(call["function"].get("arguments"))
        given = given if isinstance(given, dict) else {}
        blocks.append({"type": "tool_use", "id": call.get("id"), "name": call["function"]["name"], "input": given})
    return blocks


def blocks_of_stream(events: list[Any]) -> list[dict[str, Any]]:
    """Adds the deltas up as the SDK does. A cut call keeps its JSON text as its input."""
    blocks: dict[int, dict[str, Any]] = {}
    inputs: dict[int, str] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event["type"] == "content_block_delta" and event["index"] in blocks:
            delta, block = event["delta"], blocks[event["index"]]
            for key in delta.keys() & {"text", "thinking"}:
                block[key] = (block.get(key) or "") + delta[key]
            if delta.get("partial_json"):
                inputs[event["index"]] = inputs.get(event["index"], "") + delta["partial_json"]
    for index, block in blocks.items():
        if block["type"] == "tool_use":
            block["input"] = parsed_arguments(inputs.get(index) or json.dumps(block.get("input") or {}))
    return list(blocks.values())
