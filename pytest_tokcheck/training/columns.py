"""The columns that trainers read, and the values in their cells."""

import ast
import json
import re
from typing import Any

MAIN_COLUMNS = (
    *("messages", "conversations", "instruction", "output", "prompt", "completion"),
    *("chosen", "rejected", "text", "input_ids"),
)
MASKS = ("assistant_masks", "completion_mask", "loss_mask", "response_mask")
SAMPLED = ("completion_ids", "response_ids", "sampled_ids")
KNOWN_COLUMNS = frozenset(
    (
        *(*MAIN_COLUMNS, *MASKS, *SAMPLED),
        *("conversation", "input", "response", "system", "tools", "context", "history", "chat_template_kwargs"),
        *("labels", "attention_mask", "position_ids", "seq_lengths", "prompt_ids", "chosen_ids", "rejected_ids"),
    )
)
Cells = dict[str, Any]


class BadRow(Exception):
    pass


def column_name(name: str) -> str:
    plain = name.strip().strip("\"'\ufeff").strip().lower().replace(" ", "_").replace("-", "_")
    return re.sub("^(prompt|chosen|rejected|completion)_input_ids$", r"\1_ids", plain)  # as older TRL names them


def is_list(cell: Any) -> bool:
    return isinstance(cell, list) or bool(isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["']""", cell))


def string(row: Cells, key: str) -> str:
    cell = row.get(key, "")
    if isinstance(cell, list | dict):
        raise BadRow(f"its {key} is a {type(cell).__name__}, and no string")
    return str(cell)


def parsed(row: Cells, key: str) -> Any:
    """In a CSV cell a list is JSON, or Python's way of writing it if pandas saved the file."""
    cell = row.get(key)
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell or "null")
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if re.match(r"\[\s*\d+\s+\d|\[\{'.*?\}\s+\{'", cell, re.DOTALL):
                raise BadRow(
                    f"its {key} is a printed NumPy array, without commas, as Dataset.to_csv writes it: use to_json"
                ) from None
            raise BadRow(f"its {key} is a string, and not valid JSON") from None


def listed(row: Cells, key: str) -> list[Any]:
    cell = parsed(row, key)
    if not isinstance(cell, list):
        raise BadRow(f"its {key} is a {type(cell).__name__}, and no list")
    return cell


def numbers(row: Cells, key: str) -> list[int] | None:
    if not row.get(key):
        return None
    cell = listed(row, key)
    if not set(map(type, cell)) <= ({int, bool, float} if "mask" in key else {int}):
        raise BadRow(f"its {key} is no list of whole numbers")
    return cell or None
