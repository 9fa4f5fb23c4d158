"""Every way in which a request can vary, as data. grammar.py builds a chat from any choice of these."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.results import Level


@dataclass(frozen=True, eq=False)
class Shape:
    name: str  # in the keys of findings, so it never changes
    phrase: str  # for a sentence: "a chat with <phrase>"
    value: Any = None
    # The worst level of a fault that needs this shape: fail if it is ordinary, warn if a known client sends it or
    # training needs it, and else note.
    most: Level = "warn"
    needs: str = ""  # the feature of a template without which such a fault is a note
    implies: str = ""  # the name of a simpler shape that this one holds
    instead: str = ""  # what to send to a template that does not take it
    # It only spells a request differently, which must render as it does without it.
    is_spelling: bool = False
    turns: str = ""  # the orders of turns in which it is tried alone, with spaces between
    dimension: str = ""  # A request has at most one shape of each.
    edit: Callable[[Chat], Chat] | None = None  # for a shape that the grammar does not know


def _dimension(name: str, *shapes: Shape, **shared: Any) -> list[Shape]:
    """`shared` stands in for what a shape leaves empty."""
    return [
        replace(shape, dimension=name, **{key: value for key, value in shared.items() if not getattr(shape, key)})
        for shape in shapes
    ]


# An order of turns is a string: System, Developer, User, Assistant, a reply with Calls, and their Tool results.
_ONE_SYSTEM = "put all instructions into one leading system message"
_JOIN = "join them into one message"
_ORDERS = (
    Shape("system", "a system message", "^S", "fail", instead="put the instructions into the first user message"),
    Shape("reply", "a reply", "A", "fail"),
    Shape("last-reply", "a reply as its last message", "[AC]$", "fail"),
    Shape("second-question", "a second question", "U.*[AT].*U", "fail", implies="reply"),
    Shape("third-question", "a third question", "(U.*[AT].*){2}U", "fail", implies="second-question"),
    Shape("long-chat", "many turns", ".{13}", "fail", implies="third-question"),
    Shape("call", "a tool call", "C", "fail", "calls", instead="write the call into the reply's text"),
    Shape("result", "a tool result", "T", "fail", "calls", "call", "send the result as a user message"),
    Shape("reply-after-result", "a reply after a tool result", "TA", "fail", "calls", "result"),
    Shape("second-round", "a second round of tool calls", "C.*C", "fail", "calls", "result"),
    Shape("late-system", "a system message that is not the first", ".S", instead=_ONE_SYSTEM),
    Shape("developer", "a developer message", "D", needs="developer", instead="send it as a system message"),
    Shape("no-user", "no user message", "^[^U]*$", "note", instead="add a user message"),
    Shape(
        "reply-first",
        "a reply before the first user message",
        "^[SD]*[AC]",
        "note",
        instead="start with a user message",
    ),
    Shape("two-questions", "two user messages in a row", "U[SD]*U", instead=_JOIN),
    Shape("two-replies", "two replies in a row", "A[SD]*[AC]", "note", instead=_JOIN),
    Shape("question-after-result", "a user message right after a tool result", "T[SD]*U", "warn", "calls", "result"),
    Shape("unanswered-call", "a tool call that gets no result", "C[^T]", "note", "calls", "call"),
)


def _content(role: str, whose: str, turns: str) -> list[Shape]:
    needs, text = "calls" if role == "result" else "", "send a string"
    empty: Level = "warn" if role == "result" else "note"  # A command may print nothing.
    return _dimension(
        f"{role} content",
        Shape(f"{role}-part", f"{whose} given as a list of parts", 1, needs="parts", instead=text, is_spelling=True),
        Shape(f"{role}-parts", f"{whose} in several parts", 3, needs="parts", implies=f"{role}-part", instead=text),
        Shape(f"{role}-empty", f"{whose} that is empty", "", empty, needs, instead="leave the message out"),
        Shape(f"{role}-null", f"{whose} whose content is null", None, "note", needs, instead=text),
        Shape(f"{role}-absent", f"{whose} without content", ..., "note", needs, instead=text),
        turns=turns,
    )


_CODE = "if x != y:\n    return [1, 2]\n\n\tdone"
_REASONING_TURNS = "UA UAU UAUA UC UCT UCTA UCTCT UCTAU"
_CALL_TURNS = "UC UCT UCTAU"
_VARIATIONS = (
    *_dimension(
        "text",
        Shape("markup", "markup and quotes in its texts", ' <b>a & "b"</b>, it\'s {{ x }} %s {0} \\n _a_ *b*', "fail"),
        Shape("lines", "code and blank lines in its texts", f"\n{_CODE}\n\n\nEnd.", "fail"),
        Shape("non-ascii", "texts beyond ASCII", " Größe, 你好, 🦜.", "fail"),
        Shape("odd-characters", "control characters in its texts", "\r\n a\xa0b\u200b\u2028\x1b e\u0301."),
        Shape("padded", "whitespace around its texts", " \n"),
        turns="SUAU UA UCT",
    ),
    *_content("user", "a user message", "U SUAU"),
    *_content("system", "a system message", "SU SUAU"),
    *_content("reply", "a reply", "UA UAU"),
    *_content("result", "a tool result", "UCT UCTA"),
    Shape(
        "result-json", "a tool result that is JSON", "json", "fail", "calls", turns="UCT", dimension="result content"
    ),
    *_dimension(
        "tools",
        Shape("tools", "tools", 1, "fail", instead="describe the tools in the system message", turns="U SU UAU SUA"),
        Shape("many-tools", "several tools", 3, "fail", implies="tools", turns="U SUAU"),
        Shape("no-description", "a tool without a description", "description", implies="tools", instead="add one"),
        Shape(
            "no-parameters", "a tool without parameters", "parameters", "note", implies="tools", instead="add a schema"
        ),
        Shape("no-properties", "a tool whose parameters have no properties", "properties", "note", implies="tools"),
        Shape("no-required", "a tool without required parameters", "required", implies="tools"),
        Shape("empty-tools", "an empty list of tools", 0, "note", instead="leave tools out", is_spelling=True),
        needs="tools",
        turns="U",
    ),
    *_dimension(
        "schema",
        Shape("typed-parameters", "number, boolean and array parameters", "types", "fail"),
        Shape("enum", "an enum in a tool's schema", "enum"),
        Shape("number-enum", "an enum of numbers in a tool's schema", "number enum"),
        Shape("nested-schema", "an object inside a tool's schema", "nested"),
        Shape("object-items", "an array of objects in a tool's schema", "object items"),
        *(Shape(word, f"{word} in a tool's schema", word) for word in ("default", "anyOf", "$ref")),
        *(Shape(word, f"{word} in a tool's schema", word, "note") for word in ("const", "oneOf")),
        Shape("type-list", "a list of types in a tool's schema", "type list", "note"),
        Shape("untyped", "a parameter without a type", "untyped", "note"),
        Shape("undescribed", "a parameter without a description", "undescribed"),
        Shape("no-items", "an array parameter without items", "no items", "note"),
        Shape("free-object", "an object parameter without properties", "free object", "note"),
        Shape("keyword-name", "a parameter that is named type, description, items or the like", "keyword names"),
        needs="tools",
        implies="tools",
        instead="simplify the schema",
        turns="U",
    ),
    *_dimension(
        "calls",
        Shape("two-calls", "two parallel tool calls", 2, "fail", implies="call", instead="send one call in each reply"),
        Shape("three-calls", "three parallel tool calls", 3, "fail", implies="two-calls", instead="send fewer at once"),
        Shape("same-tool", "two parallel calls of one tool", "same", "fail", implies="two-calls"),
        Shape("results-reversed", "tool results out of order", "reversed", "note", implies="two-calls", turns="UCT"),
        Shape(
            "no-calls", "tool_calls: [] in a reply", 0, "note", instead="leave it out", is_spelling=True, turns="UA UAU"
        ),
        needs="calls",
        turns=f"{_CALL_TURNS} UCTCT",
    ),
    *_dimension(
        "beside",
        Shape(
            "text-and-call", "text beside a tool call", "text", "fail", instead="send the text as a reply of its own"
        ),
        Shape("parts-and-call", "parts beside a tool call", "parts", needs="parts", implies="text-and-call"),
        Shape("null-content", "null content beside a tool call", None, is_spelling=True),
        Shape("absent-content", "no content beside a tool call", ..., is_spelling=True),
        needs="calls",
        implies="call",
        instead="send an empty string",
        turns=f"{_CALL_TURNS} UCTCT",
    ),
    *_dimension(
        "arguments",
        Shape("no-arguments", "a tool call without arguments", "none", "fail"),
        Shape("number-arguments", "numbers as arguments", "numbers", "fail"),
        Shape("boolean-arguments", "booleans as arguments", "booleans"),
        Shape("null-argument", "null as an argument", "null"),
        Shape("empty-arguments", "zero, an empty string and an empty list as arguments", "falsy"),
        Shape("list-argument", "a list as an argument", "list"),
        Shape("nested-argument", "an object as an argument", "nested"),
        Shape(
            "quoted-argument", "quotes, backslashes and line breaks in an argument", ' say "a\\b", it\'s & <c>\n  end'
        ),
        Shape("non-ascii-argument", "an argument beyond ASCII", " Tromsø 你好"),
        needs="calls",
        implies="call",
        turns="UC UCT",
    ),
    *_dimension(
        "spelling of calls",
        Shape("text-arguments", "arguments as JSON text", "text", "note", instead="pass json.loads(arguments)"),
        Shape("long-ids", "OpenAI's long call ids", "long ids", instead="use ids of nine letters and digits"),
        Shape("no-ids", "tool calls without ids", "no ids", "note", instead="give each call and its result an id"),
        Shape("unnamed-result", "a tool result without a name", "unnamed", instead="give the result the tool's name"),
        Shape("bare-result", "a tool result without a name or a call id", "bare", "note", implies="unnamed-result"),
        needs="calls",
        implies="call",
        instead="give the result the tool's name and the call's id",
        turns="UCT",
    ),
    *_dimension(
        "reasoning",
        Shape("reasoning", "reasoning_content", "reasoning_content", instead="leave the reasoning out"),
        Shape("thinking-field", "reasoning in a field named thinking", "thinking", implies="reasoning", turns="UA"),
        Shape("reasoning-field", "reasoning in a field named reasoning", "reasoning", implies="reasoning", turns="UA"),
        Shape("null-reasoning", "null reasoning", None, "note", is_spelling=True),
        Shape("empty-reasoning", "empty reasoning", "", "note"),
        Shape("inline-reasoning", "reasoning in tags inside the content", "inline", needs="reasoning tags"),
        Shape(
            "lone-closing-tag",
            "reasoning that has only its closing tag",
            "lone",
            needs="reasoning tags",
            implies="inline-reasoning",
        ),
        needs="reasoning",
        instead="send it as reasoning_content",
        turns=_REASONING_TURNS,
    ),
    *_dimension(
        "media",
        Shape("image", "an image", ["image", "text"], "fail", "image"),
        Shape("images", "several images", ["image", "image", "image", "text"], "fail", "image", "image"),
        Shape("image-between", "an image between texts", ["text", "image", "text"], "fail", "image", "image"),
        Shape("image-alone", "an image without text", ["image"], "fail", "image", "image"),
        Shape("image-result", "an image in a tool result", ["text", "image"], "note", "image", turns="UCT"),
        Shape(
            "image-url", "an image_url part", ["image_url", "text"], needs="image_url", instead='send "type": "image"'
        ),
        Shape("audio", "audio", ["audio", "text"], "fail", "audio"),
        Shape("audios", "several audio clips", ["audio", "text", "audio"], "fail", "audio", "audio"),
        Shape("input-audio", "an input_audio part", ["input_audio", "text"], needs="input_audio"),
        Shape("video", "a video", ["video", "text"], "fail", "video"),
        instead="write its placeholder into the text",
        turns="U SU UAU",
    ),
    *_dimension(
        "where",
        Shape("first-only", "that in the first of its messages only", 0, "fail"),
        Shape("last-only", "that in the last of its messages only", -1, "fail"),
    ),
    *_dimension(
        "switch",
        Shape("no-prompt", "add_generation_prompt=False", False, turns="U UCT"),
        Shape("prompt-after-reply", "a generation prompt after a reply", True, "note", turns="UA UCTA"),
    ),
)
# Too large to combine with the others.
LONG_TEXT = Shape("long-text", "long texts", " And on it goes." * 2500, "fail", turns="SUAU UCT", dimension="text")

ORDERS = {shape.name: shape for shape in _ORDERS}
VARIATIONS = {shape.name: shape for shape in (*_VARIATIONS, LONG_TEXT)}
SHAPES = ORDERS | VARIATIONS


@cache
def order_shapes(turns: str) -> frozenset[Shape]:
    return frozenset(shape for shape in _ORDERS if re.search(shape.value, turns))


@cache
def implied_by(name: str) -> frozenset[Shape]:
    """The shape of this name, and all that it holds."""
    return frozenset((SHAPES[name], *implied_by(SHAPES[name].implies))) if name else frozenset()
