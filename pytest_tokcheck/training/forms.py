"""The forms that a fine-tuning row takes, each brought to one of three: a chat, a text, or ids."""

import ast
import json
from dataclasses import dataclass
from typing import Any

from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.examples import assistant, system, user
from pytest_tokcheck.conversations.requests import BadRequest, read_request, without_nulls
from pytest_tokcheck.core.display import listing

MAIN_COLUMNS = ("messages", "conversations", "instruction", "output", "prompt", "completion", "text", "input_ids")
_OTHER_COLUMNS = ("conversation", "input", "response", "system", "tools", "labels", "attention_mask")
KNOWN_COLUMNS = frozenset((*MAIN_COLUMNS, *_OTHER_COLUMNS, "context", "history", "chat_template_kwargs"))
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "chatgpt": "assistant", "observation": "tool"}


class BadRow(Exception):
    pass


@dataclass(slots=True)
class Text:
    text: str
    is_pair: bool = False  # a prompt and its completion, joined
    has_empty_reply: bool = False


@dataclass(slots=True)
class Ids:
    ids: list[int]
    labels: list[int] | None
    attention_mask: list[int] | None


def column_name(name: str) -> str:
    return name.strip().strip("\"'\ufeff").strip().lower().replace(" ", "_").replace("-", "_")


def read_form(value: Any, *, has_template: bool) -> Chat | Text | Ids:
    if isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise BadRow(f"it is a {type(value).__name__}, and no object")
    row = {
        key if key in KNOWN_COLUMNS else column_name(key): cell
        for key, cell in value.items()
        if cell is not None and cell == cell
    }  # pandas writes NaN for an empty cell
    # The most processed form wins, since that is the one which a trainer takes.
    if row.get("input_ids"):
        return _ids(row)
    for key in ("messages", "conversations", "conversation"):
        if row.get(key):
            return _chat(_listed(row, key), row)
    answer = next((key for key in ("completion", "output", "response") if key in row), None)
    if "prompt" in row and answer:
        if _is_list(row["prompt"]) and _is_list(row[answer]):
            return _chat(_listed(row, "prompt") + _listed(row, answer), row)
        return Text(_string(row, "prompt") + _string(row, answer), True, not _string(row, answer).strip())
    if row.get("text"):
        return Text(_string(row, "text"))
    if "instruction" in row and answer:
        question = "\n\n".join(filter(None, (_string(row, key) for key in ("instruction", "input", "context"))))
        if not has_template:
            return Text(f"{question}\n\n{_string(row, answer)}", is_pair=True)
        return _chat([*_history(row), user(question), assistant(_string(row, answer))], row)
    known = [key for key in map(column_name, value) if key in KNOWN_COLUMNS]
    raise BadRow(
        f"its {listing(known)} is empty, or lacks its partner"
        if known
        else f"it has none of the known columns, but {listing(value) or 'none'}"
    )


def _history(row: dict[str, Any]) -> list[Message]:
    pairs = _listed(row, "history") if row.get("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("its history is no list of pairs")
    return [message for question, answer in pairs for message in (user(question), assistant(answer))]


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.startswith(('[{"', "[{'")))


def _string(row: dict[str, Any], key: str) -> str:
    cell = row.get(key, "")
    if isinstance(cell, list | dict):
        raise BadRow(f"its {key} is a {type(cell).__name__}, and no string")
    return str(cell)


def _parsed(row: dict[str, Any], key: str) -> Any:
    """In a CSV cell a list is JSON, or Python's way of writing it if pandas saved the file."""
    cell = row.get(key)
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell or "null")
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"its {key} is a string, and not valid JSON") from None


def _listed(row: dict[str, Any], key: str) -> list[Any]:
    cell = _parsed(row, key)
    if not isinstance(cell, list):
        raise BadRow(f"its {key} is a {type(cell).__name__}, and no list")
    return cell


def _ids(row: dict[str, Any]) -> Ids:
    ids, labels, mask = (
        _listed(row, key) if row.get(key) else None for key in ("input_ids", "labels", "attention_mask")
    )
    for key, cell in (("input_ids", ids), ("labels", labels)):
        if cell is not None and set(map(type, cell)) != {int}:
            raise BadRow(f"its {key} is no list of whole numbers")
    assert ids
    return Ids(ids, labels, mask if mask and len(mask) == len(ids) else None)


def _chat(entries: list[Any], row: dict[str, Any]) -> Chat:
    body = {key: _parsed(row, key) or None for key in ("tools", "chat_template_kwargs")}
    try:
        # Parquet gives every message all fields, as null.
        chat = read_request(body | {"messages": [_renamed(without_nulls(entry)) for entry in entries]})
    except BadRequest as error:
        raise BadRow(str(error)) from None
    opening = [system(_string(row, "system"))] if row.get("system") and chat.messages[0]["role"] != "system" else []
    return Chat([*opening, *chat.messages], False, chat.tools, chat.arguments)


def _renamed(entry: Any) -> Any:
    """ShareGPT has names of its own."""
    if not isinstance(entry, dict) or "from" not in entry or "role" in entry:
        return entry
    message = dict(entry)
    role = str(message.pop("from")).lower()
    return message | {"role": _ROLES.get(role, role), **({"content": message.pop("value")} if "value" in entry else {})}
