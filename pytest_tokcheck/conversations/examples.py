"""Fixed chats. Each message holds a word that no template does, so that it can be found in the prompt."""

from typing import Any

from pytest_tokcheck.conversations.chat import Message


def system(content: Any) -> Message:
    return {"role": "system", "content": content}


def user(content: Any) -> Message:
    return {"role": "user", "content": content}


def assistant(content: Any, **fields: Any) -> Message:
    return {"role": "assistant", "content": content, **fields}


def reasoned(content: str, thought: str) -> Message:
    """Templates read a reply's reasoning under one of these names."""
    return assistant(content, reasoning_content=thought, thinking=thought, reasoning=thought)


def parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


INSTRUCTION = "Wexford is your name."
QUESTION = "Quokkas sleep where?"
ANSWER = "Spinifex hides them."
FOLLOW_UP = "Numbats eat what?"
SECOND_ANSWER = "Termites, mostly."
THOUGHT = "Marsupials need cover."

ONE_TURN = (user(QUESTION),)
ANSWERED = (*ONE_TURN, assistant(ANSWER))
TWO_TURNS = (*ANSWERED, user(FOLLOW_UP))


def history(turns: int) -> list[Message]:
    """A long chat that waits for a reply."""
    messages = []
    for turn in range(turns):
        messages += [user(f"Query{turn}x is next."), assistant(f"Retort{turn}x follows.")]
    return messages[:-1]


def _tool(name: str, description: str, properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TIDES = _tool(
    "tide_table",
    "Look up the tides near Málaga & beyond.",
    {
        "harbour": {"type": "string", "description": "Name of the port"},
        "days_ahead": {"type": "integer", "description": "How far to look"},
    },
)
FERRIES = _tool("ferry_times", "List the crossings.", {"jetty": {"type": "string", "description": "Where from"}})
TOOLS = (TIDES, FERRIES)
# One of each shape of JSON Schema, for templates that write schemas out in a syntax of their own.
INTRICATE = _tool(
    "plan_voyage",
    "Plan a trip.",
    {
        "speed": {"type": "number", "description": "Knots", "default": 5, "minimum": 0},
        "rig": {"type": "string", "description": "Sails", "enum": ["sloop", "ketch"], "default": "sloop"},
        "night": {"type": "boolean", "description": "Sail on", "nullable": True},
        "ports": {"type": "array", "description": "Stops", "items": {"type": "string"}},
        "depths": {"type": "array", "description": "Metres", "items": {"type": "number"}},
        "crew": {
            "type": "array",
            "description": "People",
            "items": {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]},
        },
        "boat": {
            "type": "object",
            "description": "Vessel",
            "properties": {"hull": {"type": "string", "description": "Kind"}, "keel": {"type": "boolean"}},
            "required": ["hull"],
        },
    },
)
BARE_TOOL = _tool("ring_bell", "Ring it.", {})


def call(name: str, arguments: Any, number: int = 1) -> dict[str, Any]:
    # Mistral's templates insist on ids of nine letters and digits.
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls: dict[str, Any], content: Any = "") -> Message:
    return assistant(content, tool_calls=list(calls))


def result_of(made: dict[str, Any], content: Any) -> Message:
    return {"role": "tool", "tool_call_id": made["id"], "name": made["function"]["name"], "content": content}


TIDE_CALL = call("tide_table", {"harbour": "Fremantle", "days_ahead": 73})
FERRY_CALL = call("ferry_times", {"jetty": "Rottnest"}, 2)
TIDE_RESULT = "Ebbing until noon"
FERRY_RESULT = "Hourly from seven"
CALLED = (*ONE_TURN, calling(TIDE_CALL))
TOOL_ROUND = (*CALLED, result_of(TIDE_CALL, TIDE_RESULT))
PARALLEL_ROUND = (
    *ONE_TURN,
    calling(TIDE_CALL, FERRY_CALL),
    result_of(TIDE_CALL, TIDE_RESULT),
    result_of(FERRY_CALL, FERRY_RESULT),
)
