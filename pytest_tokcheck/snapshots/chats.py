"""Snapshots of rendered chats, chosen to take every branch of the template that can be reached."""

import re
from functools import partial
from typing import Any

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Refused, RenderError, Skip
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.snapshots.document import Section, digest, digest_ids
from pytest_tokcheck.snapshots.passages import cut_into_lines, fold
from pytest_tokcheck.snapshots.texts import token_lines
from pytest_tokcheck.snapshots.topic import BadInput, Topic, in_each_view
from pytest_tokcheck.template.canonical import canonical
from pytest_tokcheck.template.coverage import Coverage
from pytest_tokcheck.tokenizing.views import View

_UNREACHED = "text in branches that these chats do not take"
ALL_IDS = "the ids of all these chats"
CODE = "the template's code, without its comments and the names of its variables"
_WITH_PIECES = "a second question"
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
        *(_section(title, chat, title == _WITH_PIECES) for title, chat in explored.items()),
        Section(ALL_IDS),
        Section(_UNREACHED),
        Section(CODE),
    ]


def _pieces(text: str, view: View) -> list[str]:
    """A line ends where the text has a break or an added token, so a changed word shifts no other line."""
    lines: list[list[int]] = [[]]
    for token_id in view.encode(text):
        is_break = view.piece(token_id).endswith("\n") or view.token(token_id) == "<0x0A>"
        if lines[-1] and lines[-1][-1] in view.added and not is_break and len(lines[-1]) > 3:
            lines.append([])
        lines[-1].append(token_id)
        lines += [[]] * is_break
    return [view.show(ids) for ids in lines if ids]


def _format_1_lines(text: str, pieces: bool, views: list[View]) -> tuple[list[str], list[str]]:
    """Whole lines, and the ids of each chat."""

    def ids_in(view: View) -> list[str]:
        ids = view.encode(text)
        return token_lines(view, ids) if pieces else [f"{len(ids)} ids, digest {digest_ids(ids)}"]

    return re.findall(r"[^\n]*\n|[^\n]+", text), in_each_view(views, ids_in) if views else []


def _all_ids(texts: list[str], views: list[View]) -> list[str]:
    digests = dict.fromkeys(digest(map(digest_ids, view.encode_all(texts))) for view in views)
    return [f"digest {' and '.join(digests)}"] if views else []


def _code(model: Model) -> list[str]:
    """An edit that acts only on an input that nobody recorded still changes this."""
    used, *copies = (
        {name: digest([canonical(source)]) for name, source in sorted(copy.sources.items())}
        for copy in model.files.templates
    )
    lines = [f"{quote(name)} {code}" for name, code in used.items()]
    for copy, codes in zip(model.files.templates[1:], copies, strict=True):
        lines += [f"{quote(name)} in {copy.file} {code}" for name, code in codes.items() if code != used.get(name)]
    return lines


def _observe(model: Model, sections: list[Section]) -> list[Section]:
    coverage = Coverage(model.chat.template)
    try:
        views = model.tokenizer.encoders
    except Skip:
        views = []
    is_format_1 = all(section.title != ALL_IDS for section in sections)
    rendered = [None if s.title in (_UNREACHED, ALL_IDS, CODE) else coverage.render(_chat_of(s)) for s in sections]
    texts = [text for text in rendered if isinstance(text, str)]
    if views:
        views[0].expect(texts)
    observed, room, seen = [], _MOST_TEXT, set[str]()
    for section, text in zip(sections, rendered, strict=True):
        if section.title == ALL_IDS:
            lines = _all_ids(texts, views)
        elif section.title == CODE:
            lines = _code(model)
        elif text is None:
            # The net under the chats: a word that changes here is seen, though no chat shows it.
            lines = [quote(branch.literals) for branch in coverage.unreached() if branch.literals]
        elif isinstance(text, RenderError):
            # A crash's message depends on the version of Python.
            lines = [f"refused: {quote(text.message)}" if isinstance(text, Refused) else "the template crashes"]
        else:
            pieces = "pieces" in section.inputs[-1]
            if is_format_1:
                cut, ids = _format_1_lines(text, pieces, views)
            else:
                cut = cut_into_lines(text, section.inputs)
                ids = in_each_view(views, partial(_pieces, text)) if pieces and views else []
            lines = list(map(quote, cut))
            room -= 0 if pieces else sum(len(line.encode()) + 1 for line in lines if line not in seen)
            seen.update(() if is_format_1 else lines)
            lines = (lines if room > 0 or pieces else [f"{len(text)} characters, digest {digest([text])}"]) + ids
        observed.append(Section(section.title, section.inputs, lines))
    return observed


CHATS = Topic(
    "chats",
    "A rendered chat",
    lambda model: model.chat.template,
    _inputs,
    _observe,
    lambda model: list(_own_chats(model)),
    fold,
)
