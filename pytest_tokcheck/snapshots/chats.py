"""Snapshots of rendered chats, chosen to take every branch of the template that can be reached."""

import re
from functools import partial
from typing import Any

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.views import View
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.snapshots.document import Section, digest, digest_ids
from pytest_tokcheck.snapshots.texts import token_lines
from pytest_tokcheck.snapshots.topic import BadInput, Topic, in_each_view
from pytest_tokcheck.template.coverage import Coverage
from pytest_tokcheck.template.sandbox import Refused, RenderError

_UNREACHED = "text in branches that these chats do not take"
_WITH_PIECES = ("one question", "a finished reply")
_MOST_TEXT = 110_000  # bytes of rendered text in a file; after that, a chat's text is a digest


def _own_chats(model: Model) -> dict[str, Chat]:
    def title(chat: Chat) -> str:
        more = [quote(value) for value in (chat.tools, chat.arguments) if value]
        return f"your chat {digest([quote(chat.messages), *more])[:6]}"

    return {title(chat): chat for chat in model.options.chats}


def _section(title: str, chat: Chat, pieces: bool) -> Section:
    options: dict[str, Any] = {"add_generation_prompt": chat.add_generation_prompt}
    options |= {} if chat.tools is None else {"tools": list(chat.tools)}
    options |= {"arguments": dict(chat.arguments)} if chat.arguments else {}
    return Section(title, [*chat.messages, options | ({"pieces": True} if pieces else {})])


def _chat_of(section: Section) -> Chat:
    if len(section.inputs) < 2 or not all(isinstance(value, dict) for value in section.inputs):
        raise BadInput(section.title)
    *messages, options = section.inputs
    tools, arguments = options.get("tools"), options.get("arguments", {})
    if "add_generation_prompt" not in options or not isinstance(arguments, dict) or not isinstance(tools, list | None):
        raise BadInput(section.title)
    return Chat(messages, options["add_generation_prompt"], tools, arguments)


def _inputs(model: Model) -> list[Section]:
    own = [_section(title, chat, True) for title, chat in _own_chats(model).items()]
    explored = model.chat.explored[0]
    return [
        *own,
        *(_section(title, chat, title in _WITH_PIECES) for title, chat in explored.items()),
        Section(_UNREACHED),
    ]


def _ids(text: str, pieces: bool, view: View) -> list[str]:
    ids = view.encode(text)
    return token_lines(view, ids) if pieces else [f"{len(ids)} ids, digest {digest_ids(ids)}"]


def _observe(model: Model, sections: list[Section]) -> list[Section]:
    coverage = Coverage(model.chat.template)
    try:
        views = model.tokenizer.encoders
    except Skip:
        views = []
    if model.files.gguf and views:
        chats = (_chat_of(section) for section in sections if section.title != _UNREACHED)
        views[0].expect([text for text in map(coverage.render, chats) if isinstance(text, str)])
    observed, room = [], _MOST_TEXT
    for section in sections:
        if section.title == _UNREACHED:
            # The net under the chats: a word that changes here is seen, though no chat shows it.
            lines = [quote(branch.literals) for branch in coverage.unreached() if branch.literals]
        elif isinstance(text := coverage.render(_chat_of(section)), RenderError):
            # A crash's message depends on the version of Python.
            lines = [f"refused: {quote(text.message)}" if isinstance(text, Refused) else "the template crashes"]
        else:
            pieces = "pieces" in section.inputs[-1]
            lines = [quote(line) for line in re.findall(r"[^\n]*\n|[^\n]+", text)]
            room -= 0 if pieces else sum(len(line.encode()) + 1 for line in lines)
            lines = lines if room > 0 or pieces else [f"{len(text)} characters, digest {digest([text])}"]
            lines += in_each_view(views, partial(_ids, text, pieces)) if views else []
        observed.append(Section(section.title, section.inputs, lines))
    return observed


CHATS = Topic(
    "chats",
    "A rendered chat",
    lambda model: model.chat.template,
    _inputs,
    _observe,
    lambda model: list(_own_chats(model)),
)
