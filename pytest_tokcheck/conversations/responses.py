"""OpenAI's responses API, to and from the OpenAI chat form in which all conversations are held."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.values import reasoning_of, texts_in

_TEXTS = ("input_text", "output_text", "text")


def is_request(body: Mapping[str, Any]) -> bool:
    return "messages" not in body and isinstance(body.get("input"), str | list)


def read(body: Mapping[str, Any], unread: list[str]) -> dict[str, Any]:
    """Adds to `unread` what the chat form has no place for. Raises LookupError or TypeError for a broken body."""
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    unread += ["the earlier turns that previous_response_id names"] * bool(body.get("previous_response_id"))
    return {
        "messages": messages + read_items(items, unread),
        "tools": list(_read_tools(body.get("tools") or (), unread)) or None,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
    }


def _read_tools(tools: Iterable[Any], unread: list[str]) -> Iterator[dict[str, Any]]:
    for tool in tools:
        if tool["type"] == "namespace":
            yield from _read_tools(tool["tools"], unread)
        elif tool["type"] == "function":
            function = {key: tool[key] for key in ("name", "description", "parameters") if key in tool}
            yield {"type": "function", "function": function}
        else:
            unread.append(f"the {tool['type']} tool {tool.get('name', '')}".rstrip())


def read_items(items: Iterable[Any], unread: list[str]) -> list[Message]:
    """The reasoning, the text and the calls of one turn are items of their own, in that order."""
    messages: list[Message] = []

    def reply(*later: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, later)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kind = item.get("type", "message")
        if kind == "reasoning":
            thought = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
            unread += ["encrypted reasoning"] * bool(item.get("encrypted_content") and not thought)
            if thought:
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif kind == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            reply().setdefault("tool_calls", []).append(
                {"id": item["call_id"], "type": "function", "function": function}
            )
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"], unread)}
            )
        elif kind != "message":
            unread.append(f"a {kind} item")
        elif item["role"] == "assistant":
            reply("content")["content"] = "".join(texts_in(_content(item["content"], unread)))
        else:
            messages.append({"role": item["role"], "content": _content(item["content"], unread)})
    return messages


def _content(parts: Any, unread: list[str]) -> Any:
    if isinstance(parts, str):
        return parts
    unread += [f"an {part['type']} part" for part in parts if part["type"] not in (*_TEXTS, "input_image")]
    kept = [part for part in parts if part["type"] in (*_TEXTS, "input_image")]
    return [{"type": "text", "text": part["text"]} if part["type"] in _TEXTS else {"type": "image"} for part in kept]


def write(chat: Chat) -> dict[str, Any]:
    items = [item for number, message in enumerate(chat.messages) for item in _items(message, number)]
    tools = [
        {"type": "function", "strict": None, **each["function"]} if "function" in each else each
        for each in chat.tools or ()
    ]
    return {"input": items} | ({"tools": tools} if tools else {})


def _items(message: Message, number: int) -> Iterator[dict[str, Any]]:
    role, content = message["role"], message.get("content")
    parts = [{"type": "input_text", "text": text} for text in texts_in(content)]
    if role == "tool":
        output = content if isinstance(content, str) else parts
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": output}
    elif role != "assistant":
        yield {"type": "message", "role": role, "content": content if isinstance(content, str) else parts}
    else:  # A client sends the items of a reply back as they came.
        yield from message.get("output") or _items_of_a_reply(message, number)


def _items_of_a_reply(message: Message, number: int) -> Iterator[dict[str, Any]]:
    if thought := reasoning_of(message):
        content = [{"type": "reasoning_text", "text": thought}]
        yield {"type": "reasoning", "id": f"rs_{number}", "summary": [], "content": content}
    if said := [{"type": "output_text", "text": t, "annotations": []} for t in texts_in(message.get("content")) if t]:
        yield {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": said}
    for call in message.get("tool_calls") or ():
        name, given = call["function"]["name"], call["function"].get("arguments")
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        yield {"type": "function_call", "call_id": call.get("id"), "name": name, "arguments": text}
