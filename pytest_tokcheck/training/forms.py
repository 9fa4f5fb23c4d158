"""The forms that a fine-tuning row takes, each brought to examples of three kinds: a chat, a text, or ids."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.conversations.examples import assistant, system, user
from pytest_tokcheck.conversations.requests import BadRequest, api_of, read_request, without_nulls
from pytest_tokcheck.core.display import excerpt, listing
from pytest_tokcheck.prompts.tags import TAG
from pytest_tokcheck.training.columns import (
    KNOWN_COLUMNS,
    MASKS,
    SAMPLED,
    BadRow,
    Cells,
    column_name,
    is_list,
    listed,
    numbers,
    parsed,
    string,
)

IGNORED = -100  # the label that the loss skips
SIDES = ("chosen", "rejected")
_CHATS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "chatgpt": "assistant", "observation": "tool"}

Trouble = tuple[str, str]  # its kind, and the evidence


@dataclass(slots=True)
class Messages:
    chat: Chat
    prompt: int = 0  # how many of them are the prompt of a prompt-completion row


@dataclass(slots=True)
class Text:
    text: str
    prompt: str | None = None  # its start, if it is a prompt and a completion, joined


@dataclass(slots=True)
class Ids:
    """One sequence. A packed row has several."""

    ids: list[int]
    labels: list[int] | None
    attention_mask: list[int] | None = None
    source: Messages | Text | None = None  # what the ids were made from
    sampled: list[int] | None = None


@dataclass(slots=True)
class Prompt:
    """Of a trainer that samples the reply."""

    given: Chat | str
    prompt = None


Example = Messages | Text | Ids | Prompt


@dataclass(slots=True)
class Reading:
    examples: list[Example]
    is_preference: bool = False  # The examples are then the chosen and the rejected one.
    cells: Cells = field(default_factory=dict)
    troubles: tuple[Trouble, ...] = ()  # of the columns themselves


def read_row(value: Any, *, has_template: bool, only_prompts: bool = False) -> Reading:
    """`only_prompts`: the trainer samples the replies itself."""
    if only_prompts:
        return _prompt_of(value)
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
    if row.get("input_ids") or (row.get("prompt_ids") and any(map(row.get, SAMPLED))):
        sequences = _sequences(row, has_template)
        return Reading([*sequences], cells=row, troubles=_of_positions(row, sequences))
    if "chosen_ids" in row and "rejected_ids" in row:
        return Reading([_side_in_ids(row, side, has_template) for side in SIDES], True, row)
    if "chosen" in row and "rejected" in row:
        return Reading([_side(row, side, has_template) for side in SIDES], True, row)
    if example := _unencoded(row, has_template):
        return _with_its_text(example, row) if len(row) > 1 or "messages" not in row else Reading([example])
    known = [key for key in map(column_name, value) if key in KNOWN_COLUMNS]
    raise BadRow(
        f"its {listing(known)} is empty, or lacks its partner"
        if known
        else f"it has none of the known columns, but {listing(value) or 'no column at all'}"
    )


def _prompt_of(row: Cells) -> Reading:
    if not row.get("prompt"):
        raise BadRow(f"it has no prompt, but {listing(row)}")
    if not isinstance(row["prompt"], list):
        return Reading([Prompt(string(row, "prompt"))])
    return Reading([Prompt(replace(_chat(row["prompt"], row).chat, add_generation_prompt=True))])


def _with_its_text(example: Messages | Text, row: Cells) -> Reading:
    """Some trainers take the chat, and others the text column that was rendered from it."""
    reading, text = Reading([example], cells=row), row.get("text")
    if not isinstance(example, Messages) or not (key := next((key for key in _CHATS if row.get(key)), None)):
        return reading
    said = example.chat.messages[-1].get("content")
    if isinstance(text, str) and isinstance(said, str) and said.strip() in text and TAG.search(text):
        reading.examples.append(Text(text))
    elif roles := [e["from"] for e in listed(row, key) if "role" not in e and str(e.get("from")).lower() in _ROLES]:
        reading.troubles += (("sharegpt", f"the roles {listing(dict.fromkeys(roles))}"),)
    if "prompt" in row and "completion" not in row and key == "messages":
        reading.troubles += (("prompt-column", f"prompt: {excerpt(str(row['prompt']))}"),)
    return reading


def _unencoded(row: Cells, has_template: bool) -> Messages | Text | None:
    for key in _CHATS:
        if row.get(key):
            return _chat(listed(row, key), row)
    answer = next((key for key in ("completion", "output", "response") if key in row), None)
    if "prompt" in row and answer:
        if is_list(row["prompt"]) and is_list(row[answer]):
            return _chat(listed(row, "prompt"), row, listed(row, answer))
        return Text(string(row, "prompt") + string(row, answer), string(row, "prompt"))
    if row.get("text"):
        return Text(string(row, "text"))
    if "instruction" in row and answer:
        return _instructed(row, answer, has_template)
    return None


def _instructed(row: Cells, answer: str, has_template: bool) -> Messages | Text:
    asked = (string(row, key) for key in ("instruction", "question", "input", "context"))
    question = "\n\n".join(filter(None, asked))
    if not has_template:
        return Text(f"{question}\n\n{string(row, answer)}", "")
    return _chat([*_history(row), user(question), assistant(string(row, answer))], row)


def _side(row: Cells, side: str, has_template: bool) -> Messages | Text:
    cell = row[side]
    before = next((listed(row, key) for key in ("prompt", *_CHATS) if is_list(row.get(key))), [])
    if isinstance(cell, dict) or (before and isinstance(cell, str) and not is_list(cell)):
        return _chat(before, row, [cell if isinstance(cell, dict) else assistant(cell)])
    if not is_list(cell):
        if "prompt" not in row and row.keys() & {"instruction", "question", "input"}:
            return _instructed(row, side, has_template)
        return Text(string(row, "prompt") + string(row, side), string(row, "prompt"))
    messages = listed(row, side) or [assistant("")]
    if is_list(row.get("prompt")):
        return _chat(before, row, messages)
    if len(messages) == 1 and (before or row.get("prompt")):
        return _chat(before or [user(string(row, "prompt"))], row, messages)
    return _chat(messages[:-1], row, messages[-1:])


def _side_in_ids(row: Cells, side: str, has_template: bool) -> Ids:
    prompt, reply = numbers(row, "prompt_ids") or [], numbers(row, f"{side}_ids") or []
    if not prompt + reply:
        raise BadRow(f"its prompt_ids and {side}_ids are empty")
    example = Ids(prompt + reply, [IGNORED] * len(prompt) + reply)
    with suppress(BadRow):
        example.source = _side(row, side, has_template) if side in row else None
    return example


def _history(row: Cells) -> list[Message]:
    pairs = listed(row, "history") if row.get("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("its history is no list of pairs")
    return [message for question, answer in pairs for message in (user(question), assistant(answer))]


def _sequences(row: Cells, has_template: bool) -> list[Ids]:
    sampled = next(filter(None, (numbers(row, key) for key in SAMPLED)), None)
    ids, labels = numbers(row, "input_ids"), numbers(row, "labels")
    if not ids:
        prompt = numbers(row, "prompt_ids") or []
        ids = prompt + (sampled or [])
        labels = labels or _masked(ids, [IGNORED] * len(prompt) + ids[len(prompt) :], row, sampled)
    if not ids:
        raise BadRow("its input_ids is empty")
    if not labels and any(map(row.get, MASKS)):
        labels = _masked(ids, ids, row, sampled)
    mask = numbers(row, "attention_mask")
    mask = mask if mask and len(mask) == len(ids) else None
    cuts = _boundaries(row, len(ids), mask) if not labels or len(labels) == len(ids) else []
    if len(cuts) > 2:
        if len(set(ids[cuts[-2] :])) == 1:  # TRL pads a packed row with a sequence of its own.
            cuts.pop()
        return [Ids(ids[a:b], labels and labels[a:b], mask and mask[a:b]) for a, b in pairwise(cuts)]
    example = Ids(ids, labels, mask, sampled=sampled)
    with suppress(BadRow):
        example.source = _unencoded(row, has_template)
    return [example]


def _of_positions(row: Cells, sequences: list[Ids]) -> tuple[Trouble, ...]:
    positions, at = row.get("position_ids"), len(sequences[0].ids)
    if sequences[1:] and isinstance(positions, list) and positions[at : at + 1] not in ([], positions[:1], [0]):
        return (("positions", f"the second sequence starts at position {positions[at]}"),)
    return ()


def _masked(ids: list[int], labels: list[int], row: Cells, sampled: list[int] | None) -> list[int]:
    for key in MASKS:
        if mask := numbers(row, key):
            # An RL trainer keeps the mask of the sampled part alone.
            if len(mask) < len(ids) and (len(mask) == len(sampled or ()) or key == "response_mask"):
                mask = [0] * (len(ids) - len(mask)) + mask
            if len(mask) != len(ids):
                raise BadRow(f"its {key} is not as long as its ids ({len(mask)} for {len(ids)})")
            labels = [label if bit else IGNORED for label, bit in zip(labels, mask, strict=True)]
    return labels


def _boundaries(row: Cells, length: int, mask: list[int] | None) -> list[int]:
    if lengths := numbers(row, "seq_lengths"):
        if min(lengths) < 1 or sum(lengths) not in (length, mask and sum(map(bool, mask))):
            raise BadRow(f"its seq_lengths do not add up to its ids ({sum(lengths)} for {length})")
        return [*(sum(lengths[:n]) for n in range(len(lengths))), length]
    if mask and max(mask) > 1:  # Some packers number the sequences in the attention mask.
        return [0, *(at for at in range(1, length) if 0 != mask[at] != mask[at - 1] != 0), length]
    positions = row.get("position_ids")
    if not isinstance(positions, list) or len(positions) != length:
        return []
    # Padding has the position 0 or 1, and starts nothing.
    starts = (at for at in range(1, length - 1) if positions[at : at + 2] == [0, 1] and (not mask or mask[at - 1]))
    return [0, *(at for at in starts if any(positions[:at])), length]


def _chat(entries: list[Any], row: Cells, completion: list[Any] | None = None) -> Messages:
    body = {key: parsed(row, key) or None for key in ("tools", "chat_template_kwargs") if key in row}
    if api_of(body | {"messages": entries}) != "chat":
        raise BadRow("it is in the form of Anthropic's API, which no trainer converts")
    try:
        # Parquet gives every message all fields, as null.
        chat = read_request(body | {"messages": [_renamed(without_nulls(e)) for e in (*entries, *(completion or ()))]})
    except BadRequest as error:
        raise BadRow(str(error)) from None
    opening = [system(string(row, "system"))] if row.get("system") and chat.messages[0]["role"] != "system" else []
    whole = Chat([*opening, *chat.messages], False, chat.tools, chat.arguments)
    return Messages(whole, len(opening) + len(entries) if completion else 0)


def _renamed(entry: Any) -> Any:
    """ShareGPT has names of its own."""
    if not isinstance(entry, dict) or "from" not in entry or "role" in entry:
        return entry
    message = dict(entry)
    role = str(message.pop("from")).lower()
    return message | {"role": _ROLES.get(role, role), **({"content": message.pop("value")} if "value" in entry else {})}
