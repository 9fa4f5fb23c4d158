"""The chats that snapshots record: a fixed set, and more that its syntax tree suggests."""

from collections.abc import Iterator
from typing import Any

from jinja2 import nodes

from pytest_tokcheck.conversations import examples as c
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.template.syntax import (
    MOST_NAMES,
    compared_in,
    constants_in,
    fields_in,
    is_collection,
    phrases_in,
    sieves_in,
    unique,
)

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
_SPACED = c.reasoned(f"\n {c.SECOND_ANSWER} \n", f"\n {c.THOUGHT} \n")
_AGENT_LOOP = (
    _SYSTEM,
    *_THOUGHTFUL_ROUND,
    {**_THOUGHT, **c.calling(c.FERRY_CALL, c.call("ferry_times", {"jetty": "Hillarys"}, 3), content="One moment.")},
    c.result_of(c.FERRY_CALL, c.FERRY_RESULT),
    c.result_of(c.call("ferry_times", {}, 3), '{"error": "No crossing today"}'),
)
_NEXT_TASK = (_THOUGHT, _FOLLOW_UP, {**_THOUGHT, **c.calling(c.call("tide_table", {"harbour": "Albany"}, 4))})
# These seldom take a new branch. They tell apart the halves of a condition such as `a and b`.
COMBINED = {
    "reasoning before a tool result": Chat(_THOUGHTFUL_ROUND, tools=_ONE_TOOL),
    "reasoning in a round of calls, then a question": Chat((*_THOUGHTFUL_ROUND, _THOUGHT, _FOLLOW_UP), tools=_ONE_TOOL),
    "an agent loop, in its second round": Chat(_AGENT_LOOP, tools=c.TOOLS),
    "an agent loop, finished": Chat((*_AGENT_LOOP, _THOUGHT), add_generation_prompt=False, tools=c.TOOLS),
    "an agent loop, on its next task": Chat(
        (*_AGENT_LOOP, *_NEXT_TASK, c.result_of(c.call("tide_table", {}, 4), f" {c.TIDE_RESULT}\n")), tools=c.TOOLS
    ),
    "whitespace around think tags": Chat(
        (*c.ONE_TURN, c.assistant(f"\n<think>\n\n {c.THOUGHT} \n\n</think>\n\n {c.ANSWER} \n"), _FOLLOW_UP, _SPACED),
        add_generation_prompt=False,
    ),
    "a picture that has only a type": Chat([c.user([{"type": "image"}, *c.parts(c.QUESTION)])]),
}

_SAMPLE = "Sample"
_MOST_CONSTANTS, _LARGEST = 8, 2048
_DOCUMENTS = [{"doc_id": n, "title": f"Title {n}", "text": f"Text {n}."} for n in (1, 2)]
_BASES: tuple[str, ...] = (
    "one question",
    "a system message",
    "reasoning in the last reply",
    "reasoning in an earlier reply",
)
_BASES += ("a tool result", "tools and a system message", "a tool call")


def argument_chats(tree: nodes.Template, variables: list[str]) -> Iterator[tuple[str, list[tuple[Chat, Chat]]]]:
    """For each value of each of the template's own arguments: chats without it and with it."""
    compared = compared_in(tree)
    named = [value for values in compared.values() for value in values]
    named += [value for sieve in sieves_in(tree) for argument in sieve.args[1:] for value in constants_in(argument)]
    words = unique(value for value in named if isinstance(value, str))
    for name in [*variables[:MOST_NAMES], "documents"]:
        generic: list[Any] = [_DOCUMENTS] if name == "documents" else [True, False, _SAMPLE]
        if is_collection(tree, name) and name != "documents":
            generic += [words, list(c.TOOLS), dict.fromkeys(words, True)]
        for value in unique([*compared.get(name, ()), *generic]):
            pairs = [(FIXED[base], _with(FIXED[base], {name: value})) for base in _BASES]
            yield f"{name} = {quote(value)[:40]}", pairs


def suggested_chats(tree: nodes.Template) -> Iterator[tuple[str, Chat]]:
    """Chats that use the roles, fields, part types and phrases that the template looks for."""
    compared = compared_in(tree)
    for role in unique(v for name, values in compared.items() if "role" in name for v in values if isinstance(v, str)):
        message = {**c.TOOL_ROUND[-1], "role": role}
        yield f"the role {quote(role)} first", Chat(({"role": role, "content": c.INSTRUCTION}, *c.ONE_TURN))
        yield f"the role {quote(role)} later", Chat((*c.ANSWERED, message, _FOLLOW_UP))
        yield f"the role {quote(role)} after a call", Chat((*c.CALLED, message), tools=_ONE_TOOL)
    for kind in unique(v for name, values in compared.items() if "type" in name for v in values if isinstance(v, str)):
        content: Any = [{"type": kind, kind: _SAMPLE, "text": _SAMPLE}, *c.parts(c.QUESTION)]
        yield from _in_each_role(f"a part of type {quote(kind)}", {"content": content})
        yield from _in_a_schema(f"type {quote(kind)}", {"type": kind})
    for phrase in phrases_in(tree):
        yield from _in_each_role(f"the phrase {quote(phrase)[:40]}", {"content": f"{phrase}{_SAMPLE}{phrase}"})
    for field in fields_in(tree):
        for value in (_SAMPLE, True, [{"type": "string"}, {"type": "integer"}]):
            yield from _in_each_role(f"{field} = {quote(value)}", {field: value})
            yield from _in_a_schema(f"{field} = {quote(value)}", {field: value})
    for content in ({"depth": 3}, c.parts(c.TIDE_RESULT), [c.TIDE_RESULT], None):
        yield from _in_each_role(f"content = {quote(content)}", {"content": content})
    for label, made in _odd_calls().items():
        yield label, Chat((*c.ONE_TURN, c.calling(made, made)), add_generation_prompt=False, tools=_ONE_TOOL)
    yield "a tool without its wrapper", Chat(c.ONE_TURN, tools=[c.FERRIES["function"]])
    yield "a type that is a list", next(_in_a_schema("", {"type": ["string", "null"]}))[1]


def chats_between(old: nodes.Template, new: nodes.Template) -> Iterator[tuple[str, Chat]]:
    """For edits that take no new branch: the words and numbers that only one version has, and large inputs."""
    for phrase in sorted(set(phrases_in(old)) ^ set(phrases_in(new))):
        yield from _in_each_role(f"the phrase {quote(phrase)[:40]}", {"content": f"{phrase}{_SAMPLE}{phrase}"})
    constants = _words_and_numbers(old) ^ _words_and_numbers(new)
    for word in sorted(value for value in constants if isinstance(value, str) and value.strip())[:_MOST_CONSTANTS]:
        yield from _holding(word)
    yield "a history of 100 turns", Chat((_SYSTEM, *c.history(100)))
    yield from _in_each_role("a long text", {"content": " ".join(f"{_SAMPLE} {n}." for n in range(4000))})
    for size in sorted(value for value in constants if type(value) is int and value <= _LARGEST)[:_MOST_CONSTANTS]:
        yield from _larger_than(size)


def _words_and_numbers(tree: nodes.Template) -> set[str | int]:
    values = (node.value for node in tree.find_all(nodes.Const))
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return {abs(item) if isinstance(item, int) else item for item in items if isinstance(item, str | int)}


def _holding(word: str) -> Iterator[tuple[str, Chat]]:
    label = f"the word {quote(word)[:40]}"
    yield from _in_each_role(label, {"content": f"{_SAMPLE} {word} {_SAMPLE}"})
    yield from _in_each_role(f"{label} alone", {"content": word})
    tool = {**c.FERRIES, "function": {**c.FERRIES["function"], "name": word}}
    made = c.call(word, {word: word})
    yield f"{label}, as a tool", Chat((*c.ONE_TURN, c.calling(made), c.result_of(made, _SAMPLE)), tools=[tool, c.TIDES])


def _larger_than(size: int) -> Iterator[tuple[str, Chat]]:
    yield f"over {size:,} messages", Chat((_SYSTEM, *c.history(size // 2 + 2)))
    yield from _in_each_role(f"over {size:,} characters", {"content": _SAMPLE * (size // len(_SAMPLE) + 2)})
    tools = [{**c.BARE_TOOL, "function": {**c.BARE_TOOL["function"], "name": f"bell_{n}"}} for n in range(size + 1)]
    yield f"over {size:,} tools", Chat(c.ONE_TURN, tools=tools)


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
