"""What happens to a request before the template sees it, on each route.

The rules are those of transformers 5.27 (`apply_chat_template`), vLLM 0.35 (`renderers/chat_utils/chat_message.py`,
`renderers/hf.py`) and SGLang 1.0 (`serving_chat.py`, `jinja_template_utils.py`), less their cases for single models.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.requests import without_nulls
from pytest_tokcheck.conversations.values import REASONING_FIELDS, parsed_arguments

# transformers 4 converts nothing.
Route = Literal["transformers", "vllm", "sglang", "transformers-4"]
ROUTES: tuple[Route, ...] = get_args(Route)
SERVERS: tuple[Route, ...] = ("vllm", "sglang")
ROUTE_NAMES = {"transformers": "transformers 5", "vllm": "vLLM", "sglang": "SGLang", "transformers-4": "transformers 4"}
_SHARED_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "tools", "reasoning_content")
_FIELDS = {"vllm": (*_SHARED_FIELDS, "reasoning"), "sglang": (*_SHARED_FIELDS, "phase")}
_THINKING_SWITCHES = {"vllm": ("enable_thinking",), "sglang": ("thinking", "enable_thinking")}
_MEDIA = {
    "image_url": "image",
    "input_image": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "video_url": "video",
}


@dataclass(frozen=True)
class Traits:
    """What servers read from a template's source."""

    parts_in_vllm: bool = False
    parts_in_sglang: bool = False
    names_developer: bool = False


def convert(chat: Chat, route: Route, traits: Traits) -> Chat:
    if route == "transformers-4":
        return chat
    messages, tools = list(chat.messages), chat.tools
    if route in SERVERS:
        messages = [_for_server(message, route, traits) for message in messages]
        tools = [_tool_for_server(tool, route) for tool in tools or ()] or None
    if route == "vllm" and not traits.names_developer and any(m["role"] == "developer" for m in messages):
        messages = _with_one_system_message(messages)
    return Chat(
        list(map(_for_transformers, messages)), chat.add_generation_prompt, tools, chat.arguments, chat.continues
    )


def as_received(chat: Chat, route: Route) -> Chat:
    """What a server makes of a client's request before its conversions. The generated chats leave this out."""
    if route not in SERVERS:
        return chat
    messages = [{key: value for key, value in each.items() if key in _FIELDS[route]} for each in chat.messages]
    last, arguments = messages[-1], dict(chat.arguments)
    is_plain_reply = last["role"] == "assistant" and isinstance(last.get("content"), str) and not chat.continues
    if route == "sglang" and is_plain_reply and last.get("reasoning_content") is None:
        messages[-1] = {"role": "user", "content": last["content"]}
    if (effort := arguments.get("reasoning_effort")) is not None:
        arguments = {**dict.fromkeys(_THINKING_SWITCHES[route], effort != "none"), **arguments}
    return replace(
        chat,
        messages=messages,
        arguments=arguments,
        add_generation_prompt=chat.add_generation_prompt or messages[-1] is not last,
    )


def with_parsed_arguments(chat: Chat) -> Chat:
    """As every server hands them to a template."""

    def parsed(message: Message) -> Message:
        calls = message.get("tool_calls")
        return (
            {**message, "tool_calls": list(map(_with_parsed_arguments, calls))} if isinstance(calls, list) else message
        )

    return replace(chat, messages=list(map(parsed, chat.messages)))


def _for_transformers(message: Message) -> Message:
    message = dict(without_nulls(message))
    if len(message) > 2 or "content" not in message:
        for name in REASONING_FIELDS:
            if name in message:
                return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _for_server(message: Message, route: Route, traits: Traits) -> Message:
    content = message.get("content")
    if route == "vllm":
        parts = content if isinstance(content, list) else [] if content is None else [{"type": "text", "text": content}]
        content = _parts(parts, "\n", keep=traits.parts_in_vllm, role=message["role"])
    elif isinstance(content, list):
        content = _parts(content, " ", keep=traits.parts_in_sglang, role=message["role"])
    converted = {**message, "content": "" if content is None else content}
    if isinstance(calls := message.get("tool_calls"), list):
        converted["tool_calls"] = list(map(_with_parsed_arguments, calls)) or (None if route == "vllm" else [])
    if route == "vllm" and message.get("reasoning_content") is not None:
        converted.setdefault("reasoning", message["reasoning_content"])
    return converted


def _parts(parts: list[Any], separator: str, *, keep: bool, role: str) -> Any:
    parts = [part if isinstance(part, dict) else {"type": "text", "text": part} for part in parts]
    parts = [{**part, "type": "text"} if part.get("type") in ("input_text", "output_text") else part for part in parts]
    texts = [str(part.get("text", "")) for part in parts if part.get("type") == "text"]
    if not keep or (role == "tool" and len(texts) == len(parts)):
        return separator.join(filter(None, texts))
    return [{"type": _MEDIA[kind]} if (kind := str(part.get("type"))) in _MEDIA else part for part in parts]


def _with_parsed_arguments(call: Any) -> Any:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    arguments = parsed_arguments(function.get("arguments"))
    return {**call, "function": {**function, "arguments": arguments if isinstance(arguments, dict) else {}}}


def _tool_for_server(tool: Any, route: Route) -> Any:
    """Both keep the fields that they know, with null for what the request left out. vLLM has its own order."""
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        return tool
    known = ["name", "description", "parameters"]
    known += [key for key in ("strict", "defer_loading") if function.get(key) is not None]
    order = known if route == "vllm" else [key for key in (*function, *known) if key in known]
    return {"type": "function", "function": {key: function.get(key) for key in order}}


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    def text(content: Any) -> str:
        return content if isinstance(content, str) else _parts(content, "\n", keep=False, role="system")

    others = [message for message in messages if message["role"] not in ("system", "developer")]
    given = [message for message in messages if message["role"] in ("system", "developer")]
    if len(given) == 1 and messages[0] is given[0]:
        return [{**given[0], "role": "system"}, *others]
    return [{"role": "system", "content": "\n\n".join(filter(None, (text(m["content"]) for m in given)))}, *others]
