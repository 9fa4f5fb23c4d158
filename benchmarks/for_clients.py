"""Repair each template of a folder for agent clients, and judge the result with transformers' own renderer.

    python benchmarks/for_clients.py FOLDER [PROFILE] [NAME ...]

The judge shares no code with the repair's proof. It takes a prompt to work if it holds each text once, in order, and
no printed list of parts or arguments.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

sys.modules["torch"] = None

from transformers.utils.chat_template_utils import render_jinja_template  # noqa: E402

from pytest_tokcheck.cli.common import open_model, options_for  # noqa: E402
from pytest_tokcheck.core.errors import Skip  # noqa: E402
from pytest_tokcheck.core.front import Front  # noqa: E402
from pytest_tokcheck.repair.client_plan import ClientPlan  # noqa: E402

ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool", "C": "assistant"}
SCHEMA = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": ["place"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}]
# A small letter is a message in two parts, or a call as OpenAI's clients send it.
CHATS = ["U", "UAU", "SU", "SUAU", "SSU", "DU", "DDUU", "SUU", "SUS", "SUASU", "u", "su", "uau"]
LOOPS = ["UCT", "SUCTCT", "SUcT", "SUCt", "SUCTU", "DduUcTcT", "suSctct"]


def chat_of(turns: str) -> tuple[list[dict], list[str]]:
    messages, texts = [], []
    for at, turn in enumerate(turns):
        said = [f"Text{at}{letter}" for letter in ("ab" if turn.islower() and turn != "c" else "a")]
        content = [{"type": "text", "text": each} for each in said] if said[1:] else said[0]
        message = {"role": ROLES[turn.upper()], "content": content}
        if turn in "Cc":
            arguments, call_id = {"place": said[0]}, f"call{at:05}" if turn == "C" else f"call_{at:024}"
            function = {"name": "look", "arguments": arguments if turn == "C" else json.dumps(arguments)}
            calls = [{"id": call_id, "type": "function", "function": function}]
            message |= {"content": "" if turn == "C" else None, "tool_calls": calls}
        if turn in "Tt":
            message["tool_call_id"] = messages[-1]["tool_calls"][0]["id"]
        messages.append(message)
        texts += said
    return messages, texts


def prompt_if_it_works(source: str, turns: str) -> str | None:
    messages, texts = chat_of(turns)
    tools = TOOLS if turns in LOOPS else None
    try:
        given = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
        (prompt,), _ = render_jinja_template([messages], tools, chat_template=source, **given)
    except Exception:
        return None
    found = re.findall(r"Text\d[ab]", prompt)
    fixed = [text for text in texts if turns[int(text[4])] not in "SsDd"]
    is_whole = sorted(found) == sorted(texts) and [text for text in found if text in fixed] == fixed
    return prompt if is_whole and not re.search(r"""type['"]: ['"]text|\{'place'|\\"place""", prompt) else None


def main(folder: str, profile: str = "quick", *names: str) -> None:
    counts = Counter[str]()
    for path in (each for each in sorted(Path(folder).glob("*.jinja")) if each.stem in names or not names):
        options = options_for([str(path)], {"profile": profile})
        try:
            found = ClientPlan(open_model(options.model[0], options), path)
            ((_, repair),) = found.repairs(Front())
        except Skip as reason:
            counts["no chat template"] += 1
            print(path.stem, "refused:", reason, flush=True)
            continue
        old = path.read_text()
        new, tried = found.plan.texts.get(path.name, old), CHATS + LOOPS * repair.has_calls
        before, after = ({turns: prompt_if_it_works(source, turns) for turns in tried} for source in (old, new))
        harmed = [turns for turns in tried if before[turns] not in (None, after[turns])]
        broken = [turns for turns in tried if not after[turns]]
        counts["templates"] += 1
        counts["took all before"] += all(before.values())
        counts["takes all, by the judge"] += not broken
        counts["takes all, by the judge and the repair"] += not (broken or repair.left)
        counts["harmed"] += bool(harmed)
        print(path.stem, len(repair.steps), "steps", *(["HARMED", *harmed] if harmed else broken), flush=True)
        print(*(f"    {what}: {why[:400]}\n" for what, why in repair.left.items()), end="", sep="")
    print(dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
