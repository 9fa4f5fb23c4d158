"""Render and encode examples as a trainer would."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_end_length, common_length, quote
from pytest_tokcheck.core.errors import RenderError, Skip
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.template.sandbox import FROZEN_TIME
from pytest_tokcheck.training.columns import BadRow
from pytest_tokcheck.training.forms import IGNORED, Example, Ids, Messages, Prompt, Text

MAX_TEXT_LENGTH = 4 * 2**20  # characters. A tokenizer needs some hundred bytes of memory for each.
_OTHER_TIME = datetime(2031, 10, 27, 9, 41, 37)  # Each of its fields ends in another character than FROZEN_TIME's.
_ANCHOR = 8  # characters


@dataclass(slots=True)
class Encoded:
    """Until `tokenize` has run, it has either its text or its ids."""

    example: Example
    text: str = ""
    ids: list[int] = field(default_factory=list)  # without padding, and without what encoding adds
    labels: list[int] | None = None  # as long as the ids
    prompt: str = ""  # as the model gets it at inference
    prompt_ids: list[int] = field(default_factory=list)
    later_prompt: str = ""  # as on another day, if the template reads the clock


def prepare(model: Model, example: Example) -> Encoded:
    """Raises BadRow."""
    if isinstance(example, Prompt):
        return Encoded(
            example, _encodable(example.given if isinstance(example.given, str) else _rendered(model, example.given))
        )
    if not isinstance(example, Ids):
        text = example.text if isinstance(example, Text) else _rendered(model, example.chat)
        return Encoded(example, _encodable(text), prompt=_prompt(model, example) if example.prompt else "")
    encoded = _unpadded(model, example)
    if example.source and example.source.prompt and (model.chat.exists or isinstance(example.source, Text)):
        encoded.prompt = _encodable(_prompt(model, example.source))
        if model.chat.exists and model.chat.template.reads_clock:
            encoded.later_prompt = _prompt(model, example.source, _OTHER_TIME)
    return encoded


def tokenize(model: Model, batch: list[Encoded]) -> None:
    view = model.tokenizer.view
    texts = [each for each in batch if not isinstance(each.example, Ids)]
    numbered = [each for each in batch if isinstance(each.example, Ids)]
    for each, ids in zip(texts, view.encode_all([each.text for each in texts]), strict=True):
        each.ids = ids
    for each, text in zip(numbered, view.decode_all([each.ids for each in numbered]), strict=True):
        each.text = text
        if each.later_prompt:
            each.prompt = _with_the_date_of(text, each.prompt, each.later_prompt)
    prompted = [each for each in batch if each.prompt]
    for each, ids in zip(prompted, view.encode_all([each.prompt for each in prompted]), strict=True):
        each.prompt_ids = ids


def _with_the_date_of(row: str, prompt: str, later: str) -> str:
    """Ids hold the day on which they were rendered. Empty if that cannot be found in them."""
    if prompt == later:
        return prompt
    before = prompt[: common_length(prompt, later)]
    after = prompt[len(prompt) - common_end_length(prompt, later) :]
    start = row.find(before) + len(before)
    stop = row.find(after[:_ANCHOR], start)
    return before + row[start:stop] + after if before in row and after and stop >= 0 else ""


def _prompt(model: Model, example: Messages | Text, now: datetime = FROZEN_TIME) -> str:
    if isinstance(example, Text):
        return example.prompt or ""
    chat = example.chat
    return _rendered(model, replace(chat, messages=chat.messages[: example.prompt], add_generation_prompt=True), now)


def _rendered(model: Model, chat: Chat, now: datetime = FROZEN_TIME) -> str:
    if not model.chat.exists:
        raise Skip("the rows are chats, and the model has no template: pass --tokcheck-template FILE")
    template = model.chat.template
    try:
        has_fields = any(len(message) > 2 for message in chat.messages)
        return template.render_as_is(template.prepare(chat, adapt=False) if has_fields else chat, now=now)
    except RenderError as error:
        raise BadRow(f"the template raises on it ({error})") from None


def _encodable(text: str) -> str:
    if len(text) > MAX_TEXT_LENGTH:
        raise BadRow(f"its text is beyond the limit of {MAX_TEXT_LENGTH:,} characters ({len(text):,})")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = quote(text[max(0, error.start - 8) : error.end])
        raise BadRow(f"it is not UTF-8, or holds half of a character (at {near})") from None
    return text


def _unpadded(model: Model, row: Ids) -> Encoded:
    ids, labels = row.ids, row.labels if row.labels and len(row.labels) == len(row.ids) else None
    if min(ids) < 0 or max(ids) >= model.tokenizer.view.size:
        raise BadRow(f"it holds an id that this vocabulary lacks ({min(ids) if min(ids) < 0 else max(ids)})")
    if mask := row.attention_mask:
        if all(mask):
            return Encoded(row, ids=ids, labels=labels)
        if not any(mask):
            raise BadRow("its attention_mask is all zeros")
        seen, pad = [at for at, bit in enumerate(mask) if bit], model.tokenizer.special_id("pad_token")
        # Other tokens that the mask hides are a fault by themselves, and stay.
        kept = [
            at
            for at in range(seen[0], seen[-1] + 1)
            if mask[at] or ids[at] != pad or (mask[at - 1] and mask[at + 1] and pad in model.stops.ids)
        ]
        return Encoded(row, ids=[ids[at] for at in kept], labels=labels and [labels[at] for at in kept])
    pad, start = model.tokenizer.special_id("pad_token"), 0
    while (
        start < len(ids) - 1
        and ids[start] == pad != model.tokenizer.special_id("bos_token")
        and (not labels or labels[start] == IGNORED)
    ):
        start += 1
    return Encoded(row, ids=ids[start:], labels=labels and labels[start:])
