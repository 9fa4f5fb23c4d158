"""Replies as this model would generate them, with their ids, for any parser to be tried on."""

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.model.turns import is_control
from pytest_tokcheck.replies import samples
from pytest_tokcheck.replies.message import difference
from pytest_tokcheck.replies.parser import read_back
from pytest_tokcheck.replies.writer import Written
from pytest_tokcheck.tokenizing.views import View


@dataclass(frozen=True)
class Generated:
    written: Written
    prompt_ids: list[int]
    ids: list[int]  # with the stop id
    is_ordinary: bool


def generated_replies(model: Model) -> list[Generated]:
    return model.once(_generate)


def _generate(model: Model) -> list[Generated]:
    chat, options = model.chat, model.options
    drawn = samples.drawn(options.by_profile(5, 40, 400), options.seed)
    found = [
        Generated(written, *_ids(model, written), is_ordinary)
        for is_ordinary, replies in ((True, samples.ORDINARY), (False, (*samples.RARE, *drawn)))
        for written in samples.written_by(chat.writer, replies, always_tools=bool(chat.reply_form.calls))
        if _is_unambiguous(model, written, is_ordinary=is_ordinary)
    ]
    if not found:
        raise Skip("the template writes no reply as it was given: see the template suite")
    return found


def _is_unambiguous(model: Model, written: Written, *, is_ordinary: bool) -> bool:
    """No parser is to blame where the template itself loses a value, as by not escaping it."""
    form = model.chat.reply_form
    if written.reply.calls and not form.calls:
        return is_ordinary and all(call.arguments in ({}, {"harbour": "Fremantle"}) for call in written.reply.calls)
    return difference(written.reply, read_back(form, written)) is None


def _ids(model: Model, written: Written) -> tuple[list[int], list[int]]:
    view = model.tokenizer.views[-1]
    prompt_ids, whole = view.encode(written.prompt), view.encode(written.prompt + written.text)
    ids = whole[len(prompt_ids) :] if whole[: len(prompt_ids)] == prompt_ids else view.encode(written.text)
    if not written.end:  # It stops on the next role's token.
        ending = model.chat.turns.tool_call() if written.reply.calls else model.chat.ending
        ids += [ending.end_of_turn] if ending and ending.kind == "next-role" and ending.end_of_turn is not None else []
    return prompt_ids, ids


def in_smallest_tokens(view: View, reply: Generated) -> list[int] | None:
    """The same text with a token for each character, but for the special tokens: a model may split it anywhere."""

    def parts(token_id: int) -> Iterator[int | None]:
        token = view.token(token_id) or ""
        keeps = is_control(view, token_id) or token.startswith("<0x")
        return iter([token_id]) if keeps or None in map(view.id_of, token) else map(view.id_of, token)

    ids = [n for token_id in reply.ids for n in parts(token_id) if n is not None]
    return ids if view.decode(reply.prompt_ids + ids) == view.decode(reply.prompt_ids + reply.ids) else None
