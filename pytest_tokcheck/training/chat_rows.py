"""What is wrong with a row of messages."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.leaves import THINK_TAG
from pytest_tokcheck.core.display import excerpt, quote
from pytest_tokcheck.template.markup import PYTHON_PARTS
from pytest_tokcheck.training.norms import END_MARKER, Norms, Trouble


class ChatRules:
    def __init__(self, model: Model, norms: Norms) -> None:
        self._norms = norms
        self._view = view = model.tokenizer.view
        self._markers = frozenset(model.chat.control_ids)
        quoted = re.findall(r"""['"](\w+)['"]""", str(model.chat.template.sources)) if norms.is_chat else ()
        self._roles = {"system", "user", "assistant", "tool", "developer", *quoted}
        self._special = {*(t.text for t in view.added.values() if t.special), *map(view.piece, norms.ends)} - {""}
        self._starts = re.compile("|".join(map(re.escape, {text[:2] for text in self._special})) or "(?!)")
        self._lengths = sorted({len(text) for text in self._special})

    def judge(self, chat: Chat, text: str, ids: list[int]) -> Iterator[Trouble]:
        """`text` is the rendered chat, and `ids` its encoding."""
        norms = self._norms
        for message in chat.messages:
            yield from self._of_message(chat, message, text)
        for function in _functions(chat.tools):
            if "name" in function and str(function["name"]) not in text:
                yield "dropped", f"the tool {function['name']}"
        if chat.messages[-1]["role"] == "assistant":
            if norms.closes_last_reply and norms.ends and self._markers.isdisjoint(ids[-12:]):
                yield "template-end", norms.show_end(ids)
        elif not any(message["role"] == "assistant" for message in chat.messages):
            yield "no-reply", str(chat)
        yield from norms.of_length(len(ids))

    def _of_message(self, chat: Chat, message: Message, text: str) -> Iterator[Trouble]:
        content, is_reply = _text_of(message.get("content")), message["role"] == "assistant"
        if message["role"] not in self._roles:
            yield "role", quote(message["role"])
        elif isinstance(message.get("content"), list) and PYTHON_PARTS in text:
            yield "python-value", excerpt(text, text.index(PYTHON_PARTS))
        elif content.strip() not in text and not _is_written(THINK_TAG.split(content)[-1].strip(), text):
            yield "dropped", f"{message['role']}: {excerpt(content)}"
        if marker := self._control_text(content):
            yield "control-text", excerpt(content, content.index(marker))
        elif is_reply and content.rstrip().endswith(">") and (found := END_MARKER.search(content)):
            yield "as-text", f"{excerpt(content, len(content))} ends in {self._view.show(self._view.encode(found[1]))}"
        if calls := message.get("tool_calls"):
            yield from _of_calls(calls, text)
        elif is_reply and not content.strip():
            yield "empty-reply", str(chat)

    def _control_text(self, content: str) -> str | None:
        """One search for each of a few beginnings, since a vocabulary can have thousands of special tokens."""
        for start in self._starts.finditer(content):
            for length in self._lengths:
                if (text := content[start.start() : start.start() + length]) in self._special:
                    return text
        return None


def _is_written(content: str, text: str) -> bool:
    """Some templates write a tool's result as a JSON string."""
    return content in text or json.dumps(content, ensure_ascii=False)[1:-1] in text or json.dumps(content)[1:-1] in text


def _text_of(content: Any) -> str:
    """For content in parts, the longest text."""
    if isinstance(content, list):
        return max((str(part.get("text") or "") for part in content if isinstance(part, dict)), key=len, default="")
    return content if isinstance(content, str) else ""


def _functions(entries: Any) -> Iterator[dict[str, Any]]:
    """Of tools or calls, with their wrapper or without."""
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and isinstance(function := entry.get("function", entry), dict):
            yield function


def _of_calls(calls: Any, text: str) -> Iterator[Trouble]:
    for function in _functions(calls):
        arguments = function.get("arguments")
        if isinstance(arguments, str) and '"' in arguments and quote(arguments)[:40] in text:
            yield "string-arguments", excerpt(text, text.index(quote(arguments)[:40]))
        elif str(function.get("name")) not in text:
            yield "dropped", f"the call of {function.get('name')}"
