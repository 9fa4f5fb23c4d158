"""Does all that a row holds reach the model?"""

from collections.abc import Iterator
from contextlib import suppress

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.examples import ANSWER, ONE_TURN, QUESTION, THOUGHT, assistant
from pytest_tokcheck.conversations.values import REASONING_FIELDS
from pytest_tokcheck.core.errors import RenderError
from pytest_tokcheck.engine.kit import Fault, Model, Need, Run, check

from .meanings import RowKinds, usable

CONTENT = RowKinds("data.content")
CONTENT.warn(
    "control-text",
    ("hold a special token's text in a message"),
    ("It is encoded as the special token's id, in the middle of a turn."),
    ("remove the special tokens from the content: the template writes them"),
)
CONTENT.warn(
    "string-arguments",
    ("have tool arguments as a string"),
    ("The template encodes the string a second time."),
    ("parse the arguments into an object"),
)
CONTENT.warn(
    "dropped",
    ("have content that the template drops"),
    ("It does not reach the rendered text, so it is not trained on."),
    ("use only the roles and fields that the template writes"),
)
CONTENT.warn(
    "reasoning",
    ("have reasoning that is dropped"),
    (
        "It does not reach the ids, so it is not trained on. Many templates write reasoning only for the last "
        "turn, and only from one field."
    ),
    "{keep_reasoning}",
)
CONTENT.warn(
    "unread",
    ("have a column that nothing reads"),
    ("Its content does not reach the ids."),
    ("move it into the messages, or remove the column"),
)
CONTENT.note(
    "metadata",
    ("have text in a column that nothing reads"),
    ("It does not reach the ids."),
    ("if it is meant to be trained on, move it into the messages"),
)
CONTENT.warn(
    "padded-nulls",
    ("have tool schemas or arguments that are padded with null"),
    (
        "Arrow gives all rows one type, so each tool or call got the keys of all others, and the model sees them. "
        "Dataset.from_list and Parquet do that."
    ),
    ("store the tools of each row as one JSON string, and keep the arguments of calls in a Json() feature"),
)
CONTENT.warn(
    "sharegpt",
    ("have ShareGPT's roles, which TRL does not translate"),
    ("TRL renames the keys, and keeps human and gpt. {sharegpt} Axolotl and LLaMA-Factory translate them."),
    ('for TRL, rename the roles to "user" and "assistant"'),
)
CONTENT.warn(
    "prompt-column",
    ("have a prompt column beside their messages"),
    ("TRL's SFTTrainer takes such a row for a prompt and a completion, and raises KeyError: 'completion'."),
    ("for TRL, remove the prompt column"),
)
CONTENT.warn(
    "role",
    ("have a role that the template does not know"),
    ("It is dropped, or written as a header that the model never saw."),
    ('write "system", "user", "assistant" or "tool", in lower case'),
)
CONTENT.warn(
    "python-value",
    ("have content in parts, which the template writes as a Python value"),
    ("It takes only strings."),
    ("join the parts into one string"),
)
CONTENT.warn(
    "printed-list",
    ("hold a list of parts or messages as Python prints it"),
    ("A conversion called str() on it, so the model learns that notation."),
    ("take the text out of the parts before converting"),
)
CONTENT.warn(
    "undefined-tool",
    "call a tool that their prompt does not offer",
    "The model learns to make up tools, and not to read the ones that a request gives it.",
    'give each row its tools, in a column named "tools", and pass them to the template',
)
CONTENT.warn(
    "parse-back",
    "train a tool call that a server reads as another",
    "The template cannot write these arguments so that they can be told apart or keep their type.",
    "give each argument the type of its schema, and keep the format's own tags out of its value",
)
CONTENT.warn(
    "call-unreadable",
    "train a tool call that no parser can read",
    "It opens as a call does, and is not in the template's format, so a user would get it as text.",
    "give the call in tool_calls, and let the template write it",
)
CONTENT.warn(
    "empty-reply",
    ("have an empty reply"),
    ("The model learns to stop at once."),
    ("add the reply, or remove these rows"),
)


@check("data.content", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def content(model: Model, run: Run) -> Iterator[Fault]:
    """The content of the rows reaches the model as it is meant.

    It counts control text inside messages, tool arguments that get encoded twice, content, reasoning and images that
    the template drops, columns that nothing reads, and empty replies.

    Example: an export has each call's arguments as a JSON string, and the model learns to write a quoted string.

    Fix: clean the rows that the finding lists.
    """
    audit = usable(model, run)
    return CONTENT.found_in(
        audit, keep_reasoning=_how_to_keep_reasoning(model), sharegpt=_what_becomes_of_sharegpt(model)
    )


def _how_to_keep_reasoning(model: Model) -> str:
    replies = {f'in "{field}"': assistant(ANSWER) | {field: THOUGHT} for field in REASONING_FIELDS}
    replies["in the content, between <think> and </think>"] = assistant(f"<think>{THOUGHT}</think>{ANSWER}")
    for place, reply in replies.items() if model.chat.exists else ():
        with suppress(RenderError):
            if THOUGHT in model.chat.template.render_as_is(Chat([*ONE_TURN, reply], False)):
                return f"split such a chat into one row for each reply, and put the reasoning {place}"
    return (
        "this template drops the reasoning of the last reply too, so give each row as text: the rendered prompt, "
        "then the reply with its reasoning and its end-of-turn token"
    )


def _what_becomes_of_sharegpt(model: Model) -> str:
    chat = Chat([{"role": "human", "content": QUESTION}, {"role": "gpt", "content": ANSWER}], False)
    text = model.chat.template.attempt(chat) if model.chat.exists else None
    if text is None:
        return "The template raises on them."
    if ANSWER not in text:
        return "The template drops such messages, so TRL trains on none of their text."
    return "The template does not take them for a user and an assistant."
