"""Shapes that a template's own syntax tree suggests: its switches, its roles, and the phrases that it looks for."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from jinja2 import nodes

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.shapes import Shape
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.results import Level, short_digest, slug
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.template.syntax import MOST_NAMES, Syntax, name_of, unique

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_TESTS = (nodes.If, nodes.CondExpr, nodes.Not, nodes.And, nodes.Or, nodes.Test, nodes.Compare, nodes.Operand)
_SWITCH = re.compile("think|reasoning$|^(enable|keep|use|add)_")
_PASSES_ON = (nodes.Assign, nodes.Keyword)


def derived_shapes(template: Renderer, syntax: Syntax, arguments: list[str]) -> list[Shape]:
    return [*_switches(template, syntax, arguments), *_phrases(template), *_roles(template)]


def _switches(template: Renderer, syntax: Syntax, arguments: list[str]) -> Iterator[Shape]:
    """Each value that an argument is compared with; and true and false, for one that is only ever tested."""
    # A name that is searched holds a text or a collection, and not one of the values that are looked for.
    searched = {name_of(test.expr) for test in syntax.tree.find_all(nodes.Operand) if test.op in ("in", "notin")}
    own = {name for name in syntax.assigned if not re.search("think|reason|tool|^(enable|keep|use|add)_", name)}
    names = [name for name in arguments if name not in (*searched, *own, "continue_final_message")]
    for name in names[:MOST_NAMES]:
        values = [value for value in syntax.compared.get(name, ()) if isinstance(value, str | bool) and value != ""]
        if not values and _is_only_tested(syntax.tree, name):
            plain = (Chat(examples.ONE_TURN, arguments={name: value}) for value in (True, False))
            is_text = any(re.search("True|False", template.attempt(chat) or "True") for chat in plain)
            values = [] if is_text and not _SWITCH.search(name) else [True, False]
        for value in unique(values):
            edit = partial(_with_argument, name, value)
            turns = "U SUAU UA UCT UCTAU"
            # What other arguments are meant to do is not known, so what they change is a note.
            most: Level = "warn" if _SWITCH.search(name) or "reason" in name else "note"
            said = f"{name}={quote(value)}"
            yield Shape(slug(f"{name} {value}"), said, None, most, turns=turns, dimension="argument", edit=edit)


def _is_only_tested(tree: nodes.Template, name: str) -> bool:
    parents = [
        parent
        for parent in (tree, *tree.find_all(nodes.Node))
        for child in parent.iter_child_nodes()
        if isinstance(child, nodes.Name) and child.name == name and child.ctx == "load"
    ]
    passed = [parent for parent in parents if isinstance(parent, _PASSES_ON)]
    renamed = any(not isinstance(parent, nodes.Assign) or name_of(parent.target) != name for parent in passed)
    defaults = [parent for parent in parents if isinstance(parent, nodes.Filter) and parent.name in ("default", "d")]
    tested = [parent for parent in parents if isinstance(parent, _TESTS)]
    is_switch = not renamed or bool(_SWITCH.search(name))
    return is_switch and len(passed) + len(defaults) + len(tested) == len(parents) and not name.endswith("tools")


def _with_argument(name: str, value: Any, chat: Chat) -> Chat:
    return replace(chat, arguments={**chat.arguments, name: value})


def _phrases(template: Renderer) -> Iterator[Shape]:
    for phrase in template.source.phrases:
        if not phrase.isidentifier():  # Those are keys, not text.
            name, edit = f"phrase-{short_digest(phrase)}", partial(_with_phrase, phrase)
            said = f"{quote(phrase)[:40]} inside a question or a result"
            yield Shape(name, said, most="note", turns="SUAU UCT", dimension="phrase", edit=edit)


def _with_phrase(phrase: str, chat: Chat) -> Chat:
    messages = [
        {**message, "content": f"{message['content']} {phrase} Zq{800 + n}x Goes On."}
        if message["role"] in ("user", "tool") and isinstance(message.get("content"), str)
        else message
        for n, message in enumerate(chat.messages)
    ]
    return replace(chat, messages=messages)


def _roles(template: Renderer) -> Iterator[Shape]:
    """Each in the first place where the template writes it."""
    for role in (role for role in template.source.roles if role not in _KNOWN_ROLES):
        places = [("UCT", -1), ("SU", 0), ("UAU", 1), ("UAU", 2)]
        examples_by_turns = {
            "UCT": examples.TOOL_ROUND,
            "SU": (examples.system(examples.INSTRUCTION), *examples.ONE_TURN),
        }
        for turns, at in places:
            chat = _with_role(role, at, Chat(examples_by_turns.get(turns, examples.TWO_TURNS), tools=examples.TOOLS))
            if chat.messages[at]["content"] in (template.attempt(chat) or ""):
                edit = partial(_with_role, role, at)
                said = f"the role {quote(role)}"
                yield Shape(slug(f"role {role}"), said, most="note", turns=turns, dimension="role", edit=edit)
                break


def _with_role(role: str, at: int, chat: Chat) -> Chat:
    messages = list(chat.messages)
    if at < len(messages):
        messages[at] = {**messages[at], "role": role}
    return replace(chat, messages=messages)
