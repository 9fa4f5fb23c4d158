"""Jinja that stands before a vendor's template, and rewrites a request into one that the template takes.

It must mean the same in jinja2, minijinja and llama.cpp, and change nothing that servers read from a template's source.
So it has no loop over content, no word for a medium, and no quoted name of the developer role.
"""

import json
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
    value: str = ""  # A block gets those of all its steps.


_WHOSE = {
    "system": "system messages",
    "user": "user messages",
    "assistant": "replies",
    "tool": "tool results",
    "developer": "developer messages",
}
# Where either of two steps would do, the later is left out.
STEPS = (
    *(Step("flatten", f"joins the text parts of {whose}", role) for role, whose in _WHOSE.items()),
    *(Step("wrap", f"gives {whose} as a list of parts", role) for role, whose in _WHOSE.items()),
    Step("empty", "gives a reply without content an empty string"),
    Step("opening", "joins the text parts of the opening instructions", "text"),
    Step("opening", "takes an opening developer message for a system message", "system"),
    Step("join", "joins system messages that follow each other", "system system"),
    Step("late", "takes a late developer message for a system message", "system"),
    Step("late", "takes late instructions for a user message", "user"),
    Step("late", "takes late instructions for a user message, where the roles do not alternate", "out of turn"),
    Step("join", "joins user messages that follow each other", "user user"),
    Step("close_loop", "puts an empty reply between a tool result and a user message"),
    Step("keep_system", "keeps the system message in a tool loop, in the last user message"),
    Step("opening", "takes the opening instructions for a user message", "user"),
    Step("short_ids", "cuts call ids to nine characters"),
    Step("name_results", "gives a tool result its tool's name"),
    Step("one_call", "makes parallel calls one after the other"),
    Step("text_to_reasoning", "moves the text beside a call into its reasoning"),
    Step("describe_tools", "gives a tool without a description an empty one"),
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
    text = _WRITER.get_template("prelude.jinja").render(blocks, summary=summary, change=_change, listed=_listed)
    # The last tag takes the line break behind it along, unless the template's own whitespace would go with it.
    return text + ('{{- "" }}' if source[:1].isspace() else "{#- The template itself: -#}\n") + source


def _listed(values: Sequence[str]) -> str:
    """vLLM takes a template that quotes the developer role to know it."""
    if "developer" in values:
        return f"' {' '.join(values)}'.split()"
    return json.dumps(values).replace('"', "'")


def _change(target: str, *keys: str) -> str:
    """Sets each key to the variable of its name. llama.cpp has no dict(), and jinja2 cannot set a key."""
    copied = f"{{%- set {target} = dict({target}, {', '.join(f'{key}={key}' for key in keys)}) %}}"
    in_place = "".join(f"{{%- set {target}.{key} = {key} %}}" for key in keys)
    return f"{{%- if dict is defined %}}{copied}\n{{%- else %}}{in_place}{{%- endif %}}"
