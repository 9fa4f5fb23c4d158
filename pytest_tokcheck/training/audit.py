"""One pass over a data file: render and encode each row as a trainer would, and count what goes wrong."""

import itertools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import excerpt, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.front import Front
from pytest_tokcheck.template.sandbox import RenderError
from pytest_tokcheck.training.chat_rows import ChatRules
from pytest_tokcheck.training.forms import BadRow, Ids, Text, read_form
from pytest_tokcheck.training.id_rows import IGNORED, judge_ids
from pytest_tokcheck.training.norms import Norms, Trouble
from pytest_tokcheck.training.readers import Row, RowFile
from pytest_tokcheck.training.text_rows import judge_text

_BATCH_ROWS, _BATCH_LENGTH = 512, 2**20
_MOST_PLACES = 5
_MOST_BROKEN_KINDS = 8


@dataclass
class Tally:
    example: str  # from the first row
    count: int = 0
    last: int = 0
    places: list[tuple[int, int | None]] = field(default_factory=list)  # row, line


@dataclass
class Audit:
    norms: Norms
    rows: int = 0
    usable: int = 0
    with_labels: int = 0
    troubles: dict[str, Tally] = field(default_factory=dict)
    broken: dict[str, Tally] = field(default_factory=dict)  # by the reason

    def note(self, table: dict[str, Tally], trouble: Trouble, number: int, line: int | None) -> None:
        tally = table.setdefault(trouble[0], Tally(trouble[1]))
        if tally.last != number:
            tally.count, tally.last = tally.count + 1, number
            tally.places += [(number, line)][: _MOST_PLACES - len(tally.places)]

    def note_broken(self, reason: str, number: int, row: Row) -> None:
        kind, _, detail = reason.partition(" (")
        if kind not in self.broken and len(self.broken) >= _MOST_BROKEN_KINDS:
            kind, detail = "of other faults", reason + ")"
        shown = "" if row.value is None else excerpt(row.value) if isinstance(row.value, str) else repr(row.value)[:120]
        self.note(self.broken, (kind, f"{shown} ({detail}" if detail else shown), number, row.line)


_Prepared = tuple[int, int | None, Chat | Text | Ids, Any]  # row, line, its form, and its text or its ids


def audit_of(model: Model, front: Front) -> Audit:
    return model.once(_run, front)


def _run(model: Model, front: Front) -> Audit:
    assert model.options.data
    audit, file = Audit(Norms(model)), RowFile(model.options.data)
    chat_rules = ChatRules(model, audit.norms)
    rows = enumerate(file, start=1)
    # The tokenizer works on one batch, outside the interpreter's lock, while the next is read and rendered.
    with ThreadPoolExecutor(1) as pool:
        waiting: tuple[list[_Prepared], Future[list[Any]]] | None = None
        while (batch := _prepare(model, audit, rows)) or waiting:
            submitted = (batch, pool.submit(_tokenize, model, batch)) if batch else None
            if waiting:
                _judge(audit, chat_rules, waiting[0], waiting[1].result())
            waiting = submitted
            front.advance(f"auditing {file.path.name}", file.fraction if waiting else 1)
    return audit


def _prepare(model: Model, audit: Audit, rows: Iterable[tuple[int, Row]]) -> list[_Prepared]:
    batch: list[_Prepared] = []
    length, has_template = 0, audit.norms.is_chat
    for number, row in rows:
        audit.rows = number
        try:
            if row.problem:
                raise BadRow(row.problem)
            form = read_form(row.value, has_template=has_template)
            content = _content(model, form)
        except BadRow as bad:
            audit.note_broken(str(bad), number, row)
            continue
        batch.append((number, row.line, form, content))
        length += len(content)
        if len(batch) >= _BATCH_ROWS or length >= _BATCH_LENGTH:
            break
    return batch


def _content(model: Model, form: Chat | Text | Ids) -> str | list[int]:
    if isinstance(form, Ids):
        return _unpadded(model, form)
    if isinstance(form, Text):
        text = form.text
    elif not model.chat.exists:
        raise Skip("the rows are chats, and the model has no template: pass --tokcheck-template FILE")
    else:
        try:
            text = model.chat.template.render_as_is(form)
        except RenderError as error:
            raise BadRow(f"the template raises on it ({error})") from None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"it is not UTF-8, or holds half of a character (at {quote(text[max(0, error.start - 8) : error.end])})"
        ) from None
    return text


def _unpadded(model: Model, row: Ids) -> list[int]:
    ids = row.ids
    if min(ids) < 0 or max(ids) >= model.tokenizer.view.size:
        raise BadRow(f"it holds an id that this vocabulary lacks ({min(ids) if min(ids) < 0 else max(ids)})")
    if row.attention_mask:
        return list(itertools.compress(ids, row.attention_mask))
    pad, start = model.tokenizer.special_id("pad_token"), 0
    while (
        start < len(ids) - 1
        and ids[start] == pad != model.tokenizer.special_id("bos_token")
        and (not row.labels or row.labels[start : start + 1] == [IGNORED])
    ):
        start += 1
    return ids[start:]


def _tokenize(model: Model, batch: list[_Prepared]) -> list[Any]:
    """The ids of each text, and the text of each row of ids."""
    encoded = iter(model.tokenizer.view.encode_all([content for *_, content in batch if isinstance(content, str)]))
    decoded = iter(model.tokenizer.view.decode_all([content for *_, content in batch if not isinstance(content, str)]))
    return [next(encoded if isinstance(content, str) else decoded) for *_, content in batch]


def _judge(audit: Audit, chat_rules: ChatRules, batch: list[_Prepared], outputs: list[Any]) -> None:
    audit.usable += len(batch)
    for (number, line, form, content), output in zip(batch, outputs, strict=True):
        if isinstance(form, Chat):
            troubles = chat_rules.judge(form, content, output)
        elif isinstance(form, Text):
            troubles = judge_text(audit.norms, form, output)
        else:
            troubles = judge_ids(audit.norms, form, content, output)
            audit.with_labels += form.labels is not None
        for trouble in troubles:
            audit.note(audit.troubles, trouble, number, line)
