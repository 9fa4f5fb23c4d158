"""Chats that reach as much of a template as possible: a fixed set, and more that its syntax tree suggests."""

from collections.abc import Iterator
from typing import Any

from jinja2 import nodes

from pytest_tokcheck.conversations import examples as c
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import quote

_SYSTEM = c.system(c.INSTRUCTION)
_THOUGHT = c.reasoned(c.ANSWER, c.THOUGHT)
_INLINE_THOUGHT = c.assistant(f"<think>\n{c.THOUGHT}\n</think>\n\n{c.ANSWER}")
_FOLLOW_UP, _SECOND_ANSWER = c.user(c.FOLLOW_UP), c.assistant(c.SECOND_ANSWER)
_PADDED = [c.system(" Be\n\nbrief. \n"), c.user('\n <b>Größe</b> & "🦜"\t '), c.assistant("\n\n Yes. \n"), c.user(" ")]
_NESTED = c.call(
    "plan_voyage", {"speed": 4.5, "night": True, "ports": ["Ås", "Bø"], "boat": {"hull": 'a\n"b"'}, "x": None}
)
_IN_PARTS = [
    c.system(c.parts(c.INSTRUCTION)),
    c.user(c.parts("One. ", " Two.")),
    c.assistant(c.parts(c.ANSWER, "More.")),
]
_ONE_TOOL = (c.FERRIES,)

FIXED = {
    "one question": Chat(c.ONE_TURN),
    "one question, closed": Chat(c.ONE_TURN, add_generation_prompt=False),
    "a system message": Chat((_SYSTEM, *c.ONE_TURN)),
    "a finished reply": Chat(c.ANSWERED, add_generation_prompt=False),
    "a second question": Chat(c.TWO_TURNS),
    "a finished chat with a system message": Chat((_SYSTEM, *c.TWO_TURNS, _SECOND_ANSWER), add_generation_prompt=False),
    "a longer history": Chat((_SYSTEM, *c.history(4))),
    "a prompt after a reply": Chat(c.ANSWERED),
    "whitespace and markup": Chat(_PADDED),
    "whitespace around a last reply": Chat(_PADDED[1:3], add_generation_prompt=False),
    "empty messages": Chat([c.system(""), c.user(""), c.assistant(""), c.user("")]),
    "a system message alone": Chat([_SYSTEM]),
    "a late system message": Chat((*c.ANSWERED, _SYSTEM, _FOLLOW_UP)),
    "two system messages": Chat((_SYSTEM, c.system("Be brief."), *c.ONE_TURN)),
    "two user messages": Chat((*c.ONE_TURN, _FOLLOW_UP)),
    "two replies": Chat((*c.ANSWERED, _SECOND_ANSWER), add_generation_prompt=False),
    "the assistant first": Chat((c.assistant(c.ANSWER), _FOLLOW_UP)),
    "a developer message": Chat(({"role": "developer", "content": c.INSTRUCTION}, *c.ONE_TURN)),
    "an unknown role": Chat((*c.ONE_TURN, {"role": "narrator", "content": c.ANSWER})),
    "content in parts": Chat(_IN_PARTS, add_generation_prompt=False),
    "user content in parts": Chat(_IN_PARTS[1:2]),
    "reasoning in the last reply": Chat((*c.ONE_TURN, _THOUGHT), add_generation_prompt=False),
    "reasoning in an earlier reply": Chat((*c.ONE_TURN, _THOUGHT, _FOLLOW_UP)),
    "think tags in the last reply": Chat((*c.ONE_TURN, _INLINE_THOUGHT), add_generation_prompt=False),
    "think tags in an earlier reply": Chat((*c.ONE_TURN, _INLINE_THOUGHT, _FOLLOW_UP)),
    "tools": Chat(c.ONE_TURN, tools=c.TOOLS),
    "tools and a system message": Chat((_SYSTEM, *c.TWO_TURNS), tools=_ONE_TOOL),
    "an empty list of tools": Chat(c.ONE_TURN, tools=()),
    "intricate tools": Chat(
        (*c.ONE_TURN, c.calling(_NESTED)), add_generation_prompt=False, tools=(c.INTRICATE, c.BARE_TOOL)
    ),
    "a tool call": Chat(c.CALLED, add_generation_prompt=False, tools=_ONE_TOOL),
    "a tool result": Chat(c.TOOL_ROUND, tools=_ONE_TOOL),
    "parallel calls": Chat(c.PARALLEL_ROUND, tools=_ONE_TOOL),
    "two rounds of calls, then a reply and a question": Chat(
        (*c.TOOL_ROUND, c.calling(c.FERRY_CALL), c.PARALLEL_ROUND[-1], c.assistant(c.ANSWER), _FOLLOW_UP),
        tools=_ONE_TOOL,
    ),
    "text beside a call": Chat(
        (*c.ONE_TURN, c.calling(c.TIDE_CALL, c.FERRY_CALL, content=c.ANSWER)),
        add_generation_prompt=False,
        tools=_ONE_TOOL,
    ),
    "a call with null content": Chat(
        (*c.ONE_TURN, c.calling(c.TIDE_CALL, c.FERRY_CALL, content=None), *c.PARALLEL_ROUND[2:], c.assistant(c.ANSWER)),
        add_generation_prompt=False,
        tools=_ONE_TOOL,
    ),
}

_THOUGHTFUL_CALL = {**_THOUGHT, **c.CALLED[1]}
_THOUGHTFUL_ROUND = (*c.ONE_TURN, _THOUGHTFUL_CALL, c.TOOL_ROUND[-1])
# These seldom take a new branch. They tell apart the halves of a condition such as `a and b`.
COMBINED = {
    "reasoning before a tool result": Chat(_THOUGHTFUL_ROUND, tools=_ONE_TOOL),
    "reasoning in a round of calls, then a question": Chat((*_THOUGHTFUL_ROUND, _THOUGHT, _FOLLOW_UP), tools=_ONE_TOOL),
    "a picture that has only a type": Chat([c.user([{"type": "image"}, *c.parts(c.QUESTION)])]),
}

_SAMPLE = "Sample"
_DOCUMENTS = [{"doc_id": n, "title": f"Title {n}", "text": f"Text {n}."} for n in (1, 2)]
_BASES: tuple[str, ...] = (
    "one question",
    "a system message",
    "reasoning in the last reply",
    "reasoning in an earlier reply",
)
_BASES += ("a tool result", "tools and a system message", "a tool call")
_MOST_NAMES = 60  # of each kind, to bound the work on a huge template


def argument_chats(tree: nodes.Template, variables: list[str]) -> Iterator[tuple[str, list[tuple[Chat, Chat]]]]:
    """For each value of each of the template's own arguments: chats without it and with it."""
    compared = _compared(tree)
    named = [value for values in compared.values() for value in values]
    named += [value for sieve in _sieves(tree) for argument in sieve.args[1:] for value in _constants(argument)]
    words = _unique(value for value in named if isinstance(value, str))
    for name in [*variables[:_MOST_NAMES], "documents"]:
        generic: list[Any] = [_DOCUMENTS] if name == "documents" else [True, False, _SAMPLE]
        if _is_collection(tree, name) and name != "documents":
            generic += [words, list(c.TOOLS), dict.fromkeys(words, True)]
        for value in _unique([*compared.get(name, ()), *generic]):
            pairs = [(FIXED[base], _with(FIXED[base], {name: value})) for base in _BASES]
            yield f"{name} = {quote(value)[:40]}", pairs


def suggested_chats(tree: nodes.Template) -> Iterator[tuple[str, Chat]]:
    """Chats that use the roles, fields, part types and phrases that the template looks for."""
    compared = _compared(tree)
    for role in _unique(v for name, values in compared.items() if "role" in name for v in values if isinstance(v, str)):
        message = {**c.TOOL_ROUND[-1], "role": role}
        yield f"the role {quote(role)} first", Chat(({"role": role, "content": c.INSTRUCTION}, *c.ONE_TURN))
        yield f"the role {quote(role)} later", Chat((*c.ANSWERED, message, _FOLLOW_UP))
        yield f"the role {quote(role)} after a call", Chat((*c.CALLED, message), tools=_ONE_TOOL)
    for kind in _unique(v for name, values in compared.items() if "type" in name for v in values if isinstance(v, str)):
        content: Any = [{"type": kind, kind: _SAMPLE, "text": _SAMPLE}, *c.parts(c.QUESTION)]
        yield from _in_each_role(f"a part of type {quote(kind)}", {"content": content})
        yield from _in_a_schema(f"type {quote(kind)}", {"type": kind})
    for phrase in _phrases(tree):
        yield from _in_each_role(f"the phrase {quote(phrase)[:40]}", {"content": f"{phrase}{_SAMPLE}{phrase}"})
    for field in _fields(tree):
        for value in (_SAMPLE, True, [{"type": "string"}, {"type": "integer"}]):
            yield from _in_each_role(f"{field} = {quote(value)}", {field: value})
            yield from _in_a_schema(f"{field} = {quote(value)}", {field: value})
    for content in ({"depth": 3}, c.parts(c.TIDE_RESULT), [c.TIDE_RESULT], None):
        yield from _in_each_role(f"content = {quote(content)}", {"content": content})
    for label, made in _odd_calls().items():
        yield label, Chat((*c.ONE_TURN, c.calling(made, made)), add_generation_prompt=False, tools=_ONE_TOOL)
    yield "a tool without its wrapper", Chat(c.ONE_TURN, tools=[c.FERRIES["function"]])
    yield "a type that is a list", next(_in_a_schema("", {"type": ["string", "null"]}))[1]


def _odd_calls() -> dict[str, dict[str, Any]]:
    return {
        "arguments as a string": c.call("ferry_times", '{"jetty": "Rottnest"}'),
        "a call without arguments": c.call("ring_bell", {}),
        "a call without its wrapper": {"id": "call00001", **c.FERRY_CALL["function"]},
        "a call without an id": {"type": "function", "function": c.FERRY_CALL["function"]},
    }


def _with(chat: Chat, arguments: dict[str, Any]) -> Chat:
    return Chat(chat.messages, chat.add_generation_prompt, chat.tools, arguments)


def _in_each_role(label: str, fields: dict[str, Any]) -> Iterator[tuple[str, Chat]]:
    yield f"{label}, from the user", Chat([{**c.ONE_TURN[0], **fields}])
    yield f"{label}, from the system", Chat([{**_SYSTEM, **fields}, *c.ONE_TURN])
    yield f"{label}, in the last reply", Chat([*c.ONE_TURN, {**c.ANSWERED[1], **fields}], add_generation_prompt=False)
    yield f"{label}, in an earlier reply", Chat([*c.ONE_TURN, {**c.ANSWERED[1], **fields}, _FOLLOW_UP])
    yield (
        f"{label}, beside a call",
        Chat([*c.ONE_TURN, {**c.CALLED[1], **fields}], add_generation_prompt=False, tools=_ONE_TOOL),
    )
    yield f"{label}, in a tool result", Chat([*c.CALLED, {**c.TOOL_ROUND[-1], **fields}], tools=_ONE_TOOL)


def _in_a_schema(label: str, fields: dict[str, Any]) -> Iterator[tuple[str, Chat]]:
    schema = {"type": "string", "description": _SAMPLE, **fields}
    function = c.BARE_TOOL["function"]
    for where, shape in (
        ("a parameter", schema),
        ("an item", {"type": "array", "description": _SAMPLE, "items": schema}),
    ):
        parameters = {"type": "object", "properties": {"tone": shape}, "required": []}
        tool = {"type": "function", "function": {**function, "parameters": parameters}}
        yield f"{label}, in {where}", Chat(c.ONE_TURN, tools=[tool])
    yield f"{label}, in a tool", Chat(c.ONE_TURN, tools=[{"type": "function", "function": {**function, **fields}}])


def _unique(values: Any) -> list[Any]:
    return list({quote(value): value for value in values}.values())[:_MOST_NAMES]


def _name(node: nodes.Node) -> str | None:
    """The last name of `a`, `a.b`, `a["b"]`, `a.get("b")` or `a | filter`."""
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.Getattr):
        return node.attr
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        return str(node.arg.value)
    if (
        isinstance(node, nodes.Call)
        and _name(node.node) == "get"
        and node.args
        and isinstance(node.args[0], nodes.Const)
    ):
        return str(node.args[0].value)
    return _name(node.node) if isinstance(node, nodes.Filter) and node.node else None


def _constants(node: nodes.Node) -> list[Any]:
    items = node.items if isinstance(node, nodes.List | nodes.Tuple) else [node]
    return [item.value for item in items if isinstance(item, nodes.Const) and item.value is not None]


def _compared(tree: nodes.Template) -> dict[str, list[Any]]:
    """The constants that each name is compared with."""
    found: dict[str, list[Any]] = {}
    for comparison in tree.find_all(nodes.Compare):
        left, right = comparison.expr, comparison.ops[0].expr
        for named, constant in ((left, right), (right, left)):
            if name := _name(named):
                found.setdefault(name, []).extend(_constants(constant))
    return found


def _sieves(tree: nodes.Template) -> Iterator[nodes.Filter]:
    """The filters that compare each item with a constant, as `reject("equalto", "python")` does."""
    return (node for node in tree.find_all(nodes.Filter) if node.name in ("select", "reject"))


def _is_collection(tree: nodes.Template, name: str) -> bool:
    looked_into = [loop.iter for loop in tree.find_all(nodes.For)]
    looked_into += [sieve.node for sieve in _sieves(tree) if sieve.node]
    looked_into += [operand.expr for operand in tree.find_all(nodes.Operand) if operand.op in ("in", "notin")]
    looked_into += [access.node for access in tree.find_all((nodes.Getattr, nodes.Getitem))]  # type: ignore[attr-defined]
    return any(_name(node) == name for node in looked_into)


def _phrases(tree: nodes.Template) -> list[str]:
    """Text that the template looks for inside a message."""
    sought = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
    for call in tree.find_all(nodes.Call):
        if _name(call.node) in ("startswith", "endswith", "split", "replace"):
            sought += call.args[:1]
    return _unique(value for node in sought for value in _constants(node) if isinstance(value, str) and value.strip())


def _fields(tree: nodes.Template) -> list[str]:
    """Keys that the template reads, other than those which the fixed chats have."""
    names = [
        _name(node) for node in tree.find_all((nodes.Getattr, nodes.Getitem, nodes.Call)) if not _is_plain_call(node)
    ]
    own = {target.attr for target in tree.find_all(nodes.NSRef)} | {"role", "content", "type", "function", "tool_calls"}
    own |= {*dir(str), *dir(dict), *dir(list), "first", "last", "index0", "length", "previtem", "nextitem"}
    return _unique(name for name in [*names, *_phrases(tree)] if name and name.isidentifier() and name not in own)


def _is_plain_call(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Call) and _name(node.node) != "get"
