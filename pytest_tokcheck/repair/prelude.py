"""Jinja that stands before a vendor's template, and rewrites a request into one that the template takes.

It must mean the same in jinja2, minijinja and llama.cpp, and change nothing that servers read from a template's source.
So it has no loop over content, no word for a medium, and no quoted name of the developer role. llama.cpp also watches
what a template reads, and converts less for one that reads more: only the proof shows what comes of that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jinja2

# The prelude is itself written by a template, with other brackets.
_WRITER = jinja2.Environment(
    "<%",
    "%>",
    "<<",
    ">>",
    "<#",
    "#>",
    trim_blocks=True,
    lstrip_blocks=True,
    loader=jinja2.PackageLoader(__package__, ""),
)


class Step(NamedTuple):
    block: str  # of prelude.jinja
    does: str
    value: str = ""  # mostly the condition on which it acts. A block gets those of all its steps.


_WHOSE = {
    "system": "system messages",
    "user": "user messages",
    "assistant": "replies",
    "tool": "tool results",
    "developer": "developer messages",
}
_TOOLS = "tools is defined and tools"
# A template may take a shape in some places, often by accident, and there its prompt must stay. So the narrow forms.
_LATE = {
    "": "",
    ", right after a reply": "previous == 'assistant'",
    ", in a chat with tools": _TOOLS,
    ", in a chat that opens with instructions": "messages[0].role in 'system developer'.split()",
    ", where the roles do not alternate": "not tokcheck.alternates",
}
# Where either of two steps would do, the later is left out.
STEPS = (
    *(Step("flatten", f"joins the text parts of {whose}", role) for role, whose in _WHOSE.items()),
    Step("flatten", "joins the text parts beside a call", "message.tool_calls"),
    *(Step("wrap", f"gives {whose} as a list of parts", role) for role, whose in _WHOSE.items()),
    Step("empty", "gives a reply without content an empty string", "content is undefined or content is none"),
    Step("empty", "gives a reply with an empty list of parts an empty string", "not content"),
    Step("opening_text", "joins the text parts of the opening instructions"),
    Step("opening_text", "joins the text parts of instructions that are the first message", "loop.first"),
    Step("opening_system", "takes an opening developer message for a system message"),
    Step("join", "joins system messages that follow each other", "system"),
    Step(
        "join", "joins system messages that follow each other, in a chat with tools", f"role == 'system' and {_TOOLS}"
    ),
    Step("late_system", "takes a late developer message for a system message"),
    *(Step("late_user", f"takes late instructions for a user message{where}", when) for where, when in _LATE.items()),
    Step("join", "joins user messages that follow each other", "user"),
    Step("close_loop", "puts an empty reply between a tool result and a user message"),
    Step("keep_system", "keeps the system message in a tool loop, in the last user message"),
    Step("opening_user", "takes the opening instructions for a user message", "content"),
    Step("opening_user", "takes an opening system message for a user message", "content and role == 'system'"),
    Step("short_ids", "cuts call ids to nine characters"),
    Step("name_results", "gives a tool result its tool's name"),
    Step("text_to_reasoning", "moves the text beside a call into its reasoning"),
    Step("describe_tools", "gives a tool without a description an empty one"),
    Step("bare_tools", "takes each tool's function out of its wrapper"),
    Step("write_arguments", "writes arguments as JSON text"),
    Step("read_arguments", "reads arguments that come as JSON text"),
)


def effort_step(sent: str, taken: str) -> Step:
    return Step("effort", f'takes the reasoning effort "{sent}" for "{taken}"', f"{sent} {taken}")


def with_prelude(source: str, steps: Sequence[Step]) -> str:
    if not steps:
        return source
    blocks: dict[str, list[str]] = {}
    for step in steps:
        blocks.setdefault(step.block, []).append(step.value)
    summary = "\n".join(f"    - {step.does}" for step in steps)
    text = _WRITER.get_template("prelude.jinja").render(
        blocks, summary=summary, change=_change, any_of=_any_of, when=_when
    )
    # The last tag takes the line break behind it along, unless the template's own whitespace would go with it.
    return text + ('{{- "" }}' if source[:1].isspace() else "{#- The template itself: -#}\n") + source


def _any_of(conditions: Sequence[str]) -> str:
    """A role stands for the test of it. vLLM takes a template that quotes the developer role to know it."""
    roles = [each for each in conditions if each in _WHOSE]
    tests = [f"role in ' {' '.join(roles)}'.split()" if "developer" in roles else f"role in {roles}"] * bool(roles)
    return " or ".join([*tests, *(each for each in conditions if each not in roles)])


def _when(conditions: Sequence[str], statement: str) -> str:
    return statement if "" in conditions else f"{{%- if {_any_of(conditions)} %}}{statement}{{%- endif %}}"


def _change(target: str, *keys: str) -> str:
    """Sets each key to the variable of its name. llama.cpp has no dict(), and jinja2 cannot set a key."""
    copied = f"{{%- set {target} = dict({target}, {', '.join(f'{key}={key}' for key in keys)}) %}}"
    in_place = "".join(f"{{%- set {target}.{key} = {key} %}}" for key in keys)
    return f"{{%- if dict is defined %}}{copied}\n{{%- else %}}{in_place}{{%- endif %}}"
