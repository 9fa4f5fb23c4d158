"""Are the rows in the chat format that the model gets at inference?"""

from collections.abc import Iterator

from pytest_tokcheck.core.display import quote
from pytest_tokcheck.engine.kit import Fault, Model, Need, Run, check

from .meanings import RowKinds, usable

_LACKS = "They lack {header}, which the template writes before each reply."
_RENDER = "give the rows as messages, or render them with apply_chat_template"


FORMAT = RowKinds("data.format")
FORMAT.fail(
    "format",
    ("are not in the model's chat format"),
    _LACKS,
    (f"{_RENDER}; for another format, pass --tokcheck-template"),
)
FORMAT.warn(
    "prose",
    ("are plain text, and not in the model's chat format"),
    (f"{_LACKS} That suits continued pretraining, and not questions with their answers."),
    (f"for continued pretraining, accept this finding; else {_RENDER}"),
)
FORMAT.warn(
    "prompt-at-end",
    ("end in a generation prompt, after their last reply"),
    ("They were rendered with add_generation_prompt=True. An appended EOS makes an empty reply of it."),
    ("render training rows with add_generation_prompt=False"),
)
FORMAT.fail(
    "double-bos",
    ("start with a double BOS"),
    ("The rendered text had one, and another was added."),
    ("encode rendered text with add_special_tokens=False; where the trainer encodes it, strip its BOS"),
)
FORMAT.fail(
    "no-bos", ("lack the BOS"), ("The template starts every chat with it, and nothing adds it to these rows."), _RENDER
)
FORMAT.fail(
    "header-lost",
    ("have a turn without its header"),
    (
        "Text stands where the template opens a turn. That happens when turns are encoded one by one and the "
        "generation prompt is left out, or when an end-of-turn token is put inside a turn."
    ),
    ("before each reply, append the ids of the generation prompt; compare with apply_chat_template"),
)
FORMAT.fail(
    "header-twice",
    ("have the assistant's header twice"),
    ("The prompt ended in the generation prompt, and the reply was rendered with its own header."),
    ("render the whole chat at once, or add_generation_prompt=True for the prompt and no header in the reply"),
)
FORMAT.warn(
    "header-role",
    ("have a header with a role that the template does not know"),
    ("The model never gets that header at inference."),
    ('rename the roles to "system", "user", "assistant" or "tool" before rendering'),
)
FORMAT.warn(
    "separator",
    ("have different whitespace between turns than the template writes"),
    (
        "A line break was lost or added where turns were joined. A sampled reply ends before the one that follows "
        "the end-of-turn token."
    ),
    ("join turns with the template's separator; compare with apply_chat_template"),
)
FORMAT.warn(
    "reasoning-open",
    ("have a reply whose reasoning is never closed"),
    (
        "The closing tag was lost, as happens where prompt and reply are cut apart at the wrong place. The model "
        "learns to answer inside its reasoning."
    ),
    ("split the row where the generation prompt ends, and keep all that follows"),
)
FORMAT.warn(
    "reasoning-unopened",
    "close a block of reasoning that nothing opens",
    "The opening tag belongs to the generation prompt, and is neither in the row's prompt nor in its reply.",
    "keep the whole generation prompt in the row, or give the rows as messages",
)
FORMAT.warn(
    "prompt-unformatted",
    "give the trainer a prompt as plain text",
    "It applies the template only to messages, so the model samples without a chat format, and may not stop.",
    "give each prompt as a list of messages",
)
FORMAT.warn(
    "prompt-has-reply",
    "have a prompt that ends in a reply",
    "The model is shown an answer, and then samples a second one.",
    "end each prompt in a user's message, and keep the answer in a column of its own",
)
FORMAT.fail(
    "positions",
    ("are packed, and their position_ids do not restart"),
    ("Each sequence must start at position 0. FlashAttention finds the boundaries by that."),
    ("give each packed sequence position_ids of its own"),
)
FORMAT.fail(
    "attention-hole",
    ("hide tokens inside the sequence from attention"),
    ("attention_mask is 0 on tokens that the model sees at inference. It is for padding, and is not a loss mask."),
    ("keep attention_mask at 1 there, and leave tokens out of the loss by the label -100"),
)
FORMAT.warn(
    "inner-bos",
    ("have a BOS in the middle of the text"),
    ("A part of the row was encoded by itself, with special tokens on."),
    ("encode each part with add_special_tokens=False"),
)
FORMAT.warn(
    "seam",
    ("do not start with the ids that their prompt has at inference"),
    (
        "A token merges across the boundary of prompt and completion, "
        "or the template writes the prompt differently "
        "once a reply follows. The prompt's ids are then not a prefix of the row's."
    ),
    (
        "move a space from the end of the prompt to the completion, and strip line breaks from the start of a "
        "reply; in a chat, let the reply's reasoning agree with the generation prompt"
    ),
)
FORMAT.fail(
    "resampled",
    ("are trained on different ids than were sampled"),
    ("The sampled ids were decoded and encoded again, or rendered again, so the update is off-policy."),
    ("append the sampled ids themselves to the prompt's ids"),
)
FORMAT.fail(
    "labels",
    ("have labels that are not their ids"),
    (
        "A causal model shifts the labels itself, so each must be its own id, or -100. "
        "DataCollatorForLanguageModeling replaces ids, unless it has mlm=False."
    ),
    ("copy input_ids to labels, and only mask; give that collator mlm=False"),
)
FORMAT.warn(
    "trainer-bos",
    ("will get a second BOS from the trainer"),
    (
        "They start with BOS, and encoding with special tokens on adds another. TRL leaves it out from 1.21 on, "
        "where the text starts with the tokenizer's bos_token."
    ),
    ("give the rows as messages, or strip the BOS from the text"),
)
FORMAT.note(
    "plain-pair",
    ("are plain prompts and completions"),
    _LACKS,
    ("if the model is to be used through its template, give both as lists of messages"),
)


@check("data.format", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def chat_format(model: Model, run: Run) -> Iterator[Fault]:
    """Rows that are rendered or encoded already match what the model's template writes, with one BOS.

    A model that is trained on one format and prompted with another loses most of the training.

    Example: the `text` column was rendered with Llama 2's template, and the model uses ChatML.

    Fix: give the rows as `messages`, or render them with this model's template.
    """
    audit = usable(model, run)
    return FORMAT.found_in(audit, header=quote(audit.norms.header))
