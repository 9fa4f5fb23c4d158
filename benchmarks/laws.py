"""Without snapshots, how many edits that make a template lose, repeat or garble a value, or crash, do the laws find?

    TOKCHECK_CORPUS=... python benchmarks/laws.py --seed 1

The oracle shares no code with the product: it renders chats of its own with transformers, and counts their values in
the prompt. docs/templates.md has the figures.
"""

# ruff: noqa: E402
import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds importing it
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")

from jinja2 import TemplateError
from mutation_templates import edits
from transformers.utils.chat_template_utils import render_jinja_template

import pytest_tokcheck

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
VALUES = (
    *("Answer in French.", "Is 3 < 4 & 5?", "Oui, c'est vrai.", "And in Bergen?", "Il pleut.", "Thanks.", "Aside"),
    *("Gives the forecast.", "Converts money.", "Name of the town", "Three letters", "Trondheim", "NOK", "48271"),
    *("Sleet all day", "Twelve crowns", "Fog at dawn", "Stavanger", "Must check first.", "Second piece"),
)


def say(role: str, content: Any, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def tool(name: str, description: str, parameter: str, about: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string", "description": about}, "count": {"type": "integer", "description": "N"}}
    schema = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def round_of(*steps: tuple[str, dict[str, Any], str], **more: Any) -> list[dict[str, Any]]:
    calls = [
        {"id": f"id{len(result):07}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments, result in steps
    ]
    results = (
        say("tool", step[2], tool_call_id=call["id"], name=step[0]) for call, step in zip(calls, steps, strict=True)
    )
    return [say("assistant", more.pop("content", ""), tool_calls=calls, **more), *results]


def chats() -> Iterator[tuple[list[dict[str, Any]], Any]]:
    """Every beginning of a few long chats, with a system message and without."""
    roles = ("user", "assistant", "user", "assistant", "user")
    plain = [say(role, text) for role, text in zip(roles, VALUES[1:6], strict=True)]
    tools = [tool("forecast", VALUES[7], "town", VALUES[9]), tool("exchange", VALUES[8], "currency", VALUES[10])]
    weather = ("forecast", {"town": "Trondheim"}, "Sleet all day")
    money = ("exchange", {"currency": "NOK", "count": 48271}, "Twelve crowns")
    fog = ("forecast", {"town": "Stavanger"}, "Fog at dawn")
    thought = dict.fromkeys(("reasoning_content", "thinking"), "Must check first.")
    parts = [{"type": "text", "text": text} for text in (VALUES[1], "Second piece")]
    for turns, offered in (
        (plain, None),
        (plain[:3], tools),
        ([plain[0], *round_of(weather), *round_of(fog), *plain[1:3]], tools),
        ([plain[0], *round_of(weather, money), plain[1]], tools),
        ([*plain[:3], *round_of(weather, content="Aside")], tools),
        ([plain[0], *round_of(weather, **thought)], tools),
        ([plain[0], {**plain[1], **thought}], None),
        ([say("user", parts), *plain[1:3]], None),
    ):
        for opening in ([], [say("system", VALUES[0])]):
            ends = (n for n in range(1, len(turns) + 1) if not (turns[n - 1]["role"] == "tool" == _role(turns, n)))
            yield from (([*opening, *turns[:n]], offered) for n in ends)


def _role(turns: list[dict[str, Any]], n: int) -> str:
    return turns[n]["role"] if n < len(turns) else ""


def prompts(source: str) -> list[str | Exception]:
    found: list[str | Exception] = []
    for messages, tools in chats():
        given = {"tools": tools, "add_generation_prompt": messages[-1]["role"] != "assistant"}
        try:
            found.append(render_jinja_template([messages], chat_template=source, **TOKENS, **given)[0][0])
        except Exception as error:
            found.append(error)
    return found


def harm(before: list[str | Exception], after: list[str | Exception]) -> str | None:
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        if isinstance(old, Exception) or "'type': 'text'" in old or type(new) is TemplateError:  # raise_exception
            continue
        if isinstance(new, Exception):
            return f"chat {number} crashes: {new}"
        for value in VALUES:
            if old.count(value) == 1 != new.count(value):
                return f"chat {number} has {value!r} {new.count(value)} times"
    return None


def findings(source: str, path: Path) -> set[tuple[str, str]]:
    path.write_text(source, encoding="utf-8")
    report = pytest_tokcheck.check(path, select="template. or stop.every-turn")
    return {(finding.level, finding.key) for finding in report.findings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--templates", type=int, default=40)
    parser.add_argument("--edits", type=int, default=15, help="for each template")
    arguments, counts = parser.parse_args(), Counter[str]()
    files = sorted(Path(os.environ["TOKCHECK_CORPUS"], "templates").glob("*.jinja"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edited.jinja")
        for file in Random(arguments.seed).sample(files, arguments.templates):
            source = file.read_text(encoding="utf-8")
            before, known = prompts(source), findings(source, path)
            for label, edited in edits(source, Random(f"{arguments.seed} {file.stem}"), arguments.edits):
                counts["edits"] += 1
                if evidence := harm(before, prompts(edited)):
                    levels = {level for level, _ in findings(edited, path) - known}
                    outcome = "found" if levels - {"note"} else "noted" if levels else "survived"
                    counts[outcome] += 1
                    if outcome != "found":
                        print(f"{outcome}: {file.stem}: {label}\n    {evidence[:160]}", flush=True)
    harmful = counts["found"] + counts["noted"] + counts["survived"]
    print(f"Of {counts['edits']} edits, {harmful} do harm. A new failure or warning reports {counts['found']}:")
    print(f"{counts['found'] / max(harmful, 1):.1%} (target: 95%). A new note reports {counts['noted']} more.")


if __name__ == "__main__":
    main()
