"""What is wrong with a row of messages."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.values import REASONING_FIELDS, THINK_TAG, functions_of, parsed_arguments
from pytest_tokcheck.core.display import excerpt, quote
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.tags import PYTHON_PARTS, squeezed
from pytest_tokcheck.training.columns import KNOWN_COLUMNS, Cells
from pytest_tokcheck.training.forms import Trouble
from pytest_tokcheck.training.norms import END_OF_TURN_TEXT, Norms

_CONTENT_COLUMN = re.compile(r"reason|think|thought|cot\b|rationale|system|context|document|passage|function|tool")
_MEDIA_COLUMNS = {"image": "image", "images": "image", "audio": "audio", "audios": "audio", "videos": "video"}


class ChatRules:
    def __init__(self, model: Model, norms: Norms) -> None:
        self._norms = norms
        self._view = view = model.tokenizer.view
        self._media = model.chat.media
        self._placeholders = model.chat.format.placeholders if norms.is_chat else {}
        self._role_tokens = frozenset(model.chat.control_ids)
        quoted = re.findall(r"""['"](\w+)['"]""", str(model.chat.template.sources)) if norms.is_chat else ()
        self._roles = {"system", "user", "assistant", "tool", "developer", *quoted}
        self._special = {*(t.text for t in view.added.values() if t.special), *map(view.piece, norms.ends)} - {""}
        self._starts = re.compile("|".join(map(re.escape, {text[:2] for text in self._special})) or "(?!)")
        self._lengths = sorted({len(text) for text in self._special})

    def judge(self, chat: Chat, text: str, ids: list[int]) -> Iterator[Trouble]:
        """`text` is the rendered chat, and `ids` its encoding."""
        norms = self._norms
        yield from self.judge_content(chat, text)
        if chat.messages[-1]["role"] == "assistant":
            if norms.closes_last_reply and norms.ends and self._role_tokens.isdisjoint(ids[-12:]):
                yield "template-end", norms.show_end(ids)
            elif norms.leaves_last_reply_open(text):
                yield "open-end", norms.show_end(ids)
        elif not any(message["role"] == "assistant" for message in chat.messages):
            yield "no-reply", str(chat)
        yield from norms.of_length(len(ids))

    def judge_content(self, chat: Chat, text: str) -> Iterator[Trouble]:
        """Whether all of the chat is in the text that is trained on."""
        for message in chat.messages:
            yield from self._of_message(chat, message, text)
            if message["role"] == "assistant":
                yield from _of_reasoning(message, text)
            if isinstance(message.get("content"), list):
                yield from self._of_media(message["content"], text)
        for function in functions_of(chat.tools):
            if "name" in function and str(function["name"]) not in text:
                yield "dropped", f"the tool {function['name']}"
            elif padded := _padded_names(function):
                yield from _written_as_null(padded[0], text)

    def judge_columns(self, cells: Cells, text: str) -> Iterator[Trouble]:
        for name, cell in cells.items():
            if name in _MEDIA_COLUMNS:
                if cell and not any(_MEDIA_COLUMNS[name] in kind for kind in self._media):
                    yield "unread", f"{name}: the model takes no {_MEDIA_COLUMNS[name]}"
            elif isinstance(cell, str) and (name not in KNOWN_COLUMNS or name in ("system", "context", "input")):
                if cell.count(" ") > 1 and not _is_written(cell.strip(), text):
                    yield "unread" if _CONTENT_COLUMN.search(name) else "metadata", f"{name}: {excerpt(cell)}"
            elif name in ("functions", "documents") and cell:
                yield "unread", f"{name}: {excerpt(str(cell))}"

    def _of_media(self, parts: list[Any], text: str) -> Iterator[Trouble]:
        for part in parts:
            kind = (
                re.match(r"(?:input_)?(image|audio|video)", str(part.get("type"))) if isinstance(part, dict) else None
            )
            if kind and not any(kind[1] in name and mark in text for name, mark in self._placeholders.items()):
                yield "dropped", f"a part of the type {part['type']}"

    def _of_message(self, chat: Chat, message: Message, text: str) -> Iterator[Trouble]:
        content, is_reply = _text_of(message.get("content")), message["role"] == "assistant"
        if message["role"] not in self._roles:
            yield "role", quote(message["role"])
        elif isinstance(message.get("content"), list) and PYTHON_PARTS in text:
            yield "python-value", excerpt(text, text.index(PYTHON_PARTS))
        elif content.strip() not in text and not _is_written(THINK_TAG.split(content)[-1].strip(), text):
            yield "dropped", f"{message['role']}: {excerpt(content)}"
        if role_token := self._control_text(content):
            yield "control-text", excerpt(content, content.index(role_token))
        elif is_reply and content.rstrip().endswith(">") and (found := END_OF_TURN_TEXT.search(content)):
            yield "as-text", f"{excerpt(content, len(content))} ends in {self._view.show(self._view.encode(found[1]))}"
        if calls := message.get("tool_calls"):
            yield from _of_calls(calls, text)
            yield from _of_padded_arguments(calls, chat.tools, text)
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
    """Some templates write a tool's result as a JSON string, and decoded ids are normalized."""
    if content in text or any(json.dumps(content, ensure_ascii=plain)[1:-1] in text for plain in (False, True)):
        return True
    return squeezed(unicodedata.normalize("NFKC", content)) in squeezed(unicodedata.normalize("NFKC", text))


def _of_reasoning(message: Message, text: str) -> Iterator[Trouble]:
    content = message.get("content")
    inline = THINK_TAG.split(content)[:-1] if isinstance(content, str) else []
    for thought in (*inline, *map(message.get, REASONING_FIELDS)) if inline or len(message) > 2 else ():
        if isinstance(thought, str) and not _is_written(thought.strip(), text):
            yield "reasoning", excerpt(thought.strip())


def _padded_names(function: Any) -> list[str]:
    """No schema has null for a parameter."""
    schema = function.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return [name for name, value in properties.items() if value is None] if isinstance(properties, dict) else []


def _text_of(content: Any) -> str:
    """For content in parts, the longest text."""
    if isinstance(content, list):
        return max((str(part.get("text") or "") for part in content if isinstance(part, dict)), key=len, default="")
    return content if isinstance(content, str) else ""


def _of_calls(calls: Any, text: str) -> Iterator[Trouble]:
    for function in functions_of(calls):
        arguments = function.get("arguments")
        if isinstance(arguments, str) and '"' in arguments and quote(arguments)[:40] in text:
            yield "string-arguments", excerpt(text, text.index(quote(arguments)[:40]))
        elif str(function.get("name")) not in text:
            yield "dropped", f"the call of {function.get('name')}"


def _of_padded_arguments(calls: Any, tools: Any, text: str) -> Iterator[Trouble]:
    """A tool may take null for a parameter that it declares."""
    for call in functions_of(calls):
        arguments = parsed_arguments(call.get("arguments"))
        nulls = [key for key, value in arguments.items() if value is None] if isinstance(arguments, dict) else []
        declared = (
            json.dumps([tool for tool in functions_of(tools) if tool.get("name") == call.get("name")]) if nulls else ""
        )
        for key in (key for key in nulls if f"{json.dumps(key)}: {{" not in declared):
            yield from _written_as_null(key, text)


def _written_as_null(key: str, text: str) -> Iterator[Trouble]:
    if found := re.search(rf"{re.escape(key)}\b.{{1,30}}?\b(null|None)\b", text, re.DOTALL):
        yield "padded-nulls", excerpt(text, found.start())
