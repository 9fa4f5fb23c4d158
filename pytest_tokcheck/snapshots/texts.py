"""Snapshots of single texts: their ids, how they stream, and where a stop string cuts them."""

import json
from contextlib import suppress
from functools import partial

from pytest_tokcheck import reference
from pytest_tokcheck.core.display import piece, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.observing.streams import Replies, Reply
from pytest_tokcheck.snapshots.document import Section
from pytest_tokcheck.snapshots.topic import BadInput, Topic, has_tokenizer, in_each_view, only_input
from pytest_tokcheck.tokenizing.views import View

_IDS_PER_LINE = 16
_STREAMED = ("Daenerys is the Khaleesi", " a  b\n\nc", "Größe 🦜👍🏽 你好世界", "Is it so ? x != y")


def token_lines(view: View, ids: list[int]) -> list[str]:
    return [view.show(ids[start : start + _IDS_PER_LINE]) for start in range(0, max(len(ids), 1), _IDS_PER_LINE)]


def _text_of(section: Section) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(text := json.loads(section.title), str):
            text.encode()
            return text
    raise BadInput(section.title)


def _text_inputs(model: Model) -> list[Section]:
    role_tokens = dict.fromkeys(
        [*sorted(model.tokenizer.special_tokens.values()), *map(model.tokenizer.view.piece, model.chat.control_ids)]
    )
    around = [f"there.{role_token} a {role_token}\n{role_token}{role_token}b" for role_token in role_tokens]
    return [Section(quote(text)) for text in dict.fromkeys([*model.options.texts, *texts.ALL, *around])]


def _encoded(text: str, view: View) -> list[str]:
    ids = view.encode(text)
    back = view.decode(ids)
    return token_lines(view, ids) + ([] if back == text else [f"decodes to {quote(back)}"])


def _observe_texts(model: Model, sections: list[Section]) -> list[Section]:
    views = model.tokenizer.encoders
    views[0].expect([_text_of(section) for section in sections])
    return [Section(s.title, [], in_each_view(views, partial(_encoded, _text_of(s)))) for s in sections]


def _reply(view: View, text: str) -> Reply:
    return Reply(view, view.encode("Say"), view.encode(text))


def _stream_inputs(model: Model) -> list[Section]:
    ends = [f"The end.{model.tokenizer.view.piece(token_id)}" for token_id in model.stops.end_of_turn_ids]
    return [Section(quote(text)) for text in dict.fromkeys([*model.options.texts, *_STREAMED, *ends])]


def _streamed(text: str, view: View) -> list[str]:
    chunks = _reply(view, text).chunks()
    return [f"chunks {' | '.join(map(piece, chunks))}".rstrip(), f"joined {quote(''.join(chunks))}"]


def _observe_streams(model: Model, sections: list[Section]) -> list[Section]:
    return [
        Section(s.title, [], in_each_view(model.tokenizer.views, partial(_streamed, _text_of(s)))) for s in sections
    ]


def _stop_title(stop: str, place: str) -> str:
    return f"{quote(stop)} {place}"


def _stop_inputs(model: Model) -> list[Section]:
    stops = [*model.options.stop_strings, *model.config.stop_strings, "END", "\nUser:"]
    with suppress(Skip):
        stops += [model.chat.ending.spelling] if model.chat.ending.kind == "text" else []
    places = {"after a word": "Done{} more", "after a space": "Done. {}ING", "after blank lines": "Done.\n\n{}\nmore"}
    return [
        Section(_stop_title(stop, place), [{"text": form.format(stop), "stop": stop}])
        for stop in dict.fromkeys(stops)
        for place, form in places.items()
    ]


def _stopped(text: str, stop: str, view: View) -> list[str]:
    reply = _reply(view, text)
    lengths = range(1, len(reply.ids) + 1)
    length = next((length for length in lengths if stop in reply.text(length)), None)
    kept = "".join(reference.truncate(reply.chunks(), [stop]))
    return [f"{'stops after' if length else 'never stops in'} {view.show(reply.ids[:length])}", f"keeps {quote(kept)}"]


def _observe_stops(model: Model, sections: list[Section]) -> list[Section]:
    cases = [only_input(section, text=str, stop=str) for section in sections]
    return [
        Section(
            section.title,
            section.inputs,
            in_each_view(model.tokenizer.views, partial(_stopped, case["text"], case["stop"])),
        )
        for section, case in zip(sections, cases, strict=True)
    ]


TEXTS = Topic(
    "texts",
    "The ids of a text",
    has_tokenizer,
    _text_inputs,
    _observe_texts,
    lambda m: list(map(quote, m.options.texts)),
)
STREAMS = Topic("streams", "The stream of a text", Replies, _stream_inputs, _observe_streams)
STOPS = Topic(
    "stops",
    "The cut at a stop string",
    Replies,
    _stop_inputs,
    _observe_stops,
    lambda model: [_stop_title(stop, "after a word") for stop in model.options.stop_strings],
)
