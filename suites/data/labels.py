"""Is the loss on the right tokens?"""

from collections.abc import Iterator

from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.engine.kit import Fault, Model, Need, Run, check

from .meanings import RowKinds, usable

_RECOUNT = (
    "count the prompt in the ids of the whole row, or mask with {{% generation %}} (tokcheck fix --assistant-mask)"
)
LABELS = RowKinds("data.labels")
LABELS.warn(
    "mask-lost",
    ("have a loss mask that does not reach the batch"),
    (
        "The prompt is trained on too. DataCollatorForLanguageModeling overwrites labels, and TRL reads the "
        "completion_mask of encoded rows only with completion_only_loss=True."
    ),
    ("use a collator that keeps labels, such as DataCollatorForSeq2Seq; in TRL, set completion_only_loss=True"),
)
LABELS.warn(
    "first-token",
    ("have no label on the first token of a reply"),
    (
        "The loss mask starts too late, so the model does not learn how a reply begins. The prompt was counted "
        "with a token that the row lacks, such as a BOS, an EOS or a space."
    ),
    _RECOUNT,
)
LABELS.warn(
    "hole",
    ("have a token without a label inside a reply"),
    ("Tokens were masked by their id, so the model does not learn to write them."),
    ("mask by position, and never by id"),
)
LABELS.warn(
    "reply-unlabelled",
    ("have no label on their last reply"),
    ("Earlier replies have labels, so the search for replies stopped early or lost its place."),
    _RECOUNT,
)
LABELS.warn(
    "outside",
    ("have labels on a part of the prompt"),
    (
        "The loss mask covers text of the user, the system or a tool result, but not the whole chat. The model "
        "learns to write that too."
    ),
    _RECOUNT,
)
LABELS.warn(
    "mask-inside-tag",
    "have a loss mask that begins or ends inside a tag",
    "The mask of a tool's result has drifted, as it does when its place is counted in text that was encoded again.",
    "build the mask together with the ids, piece by piece",
)
LABELS.warn(
    "reasoning-end-masked",
    "have no label on the tag that ends their reasoning",
    "No generation prompt holds that tag, so the model must write it, and never learns to.",
    "mask only what the generation prompt holds",
)
LABELS.warn(
    "padding-labelled",
    ("have labels on their padding"),
    ("The loss is mostly about pad tokens, and looks better than it is."),
    ("pad the labels with -100"),
)
LABELS.note(
    "header-labelled",
    ("have labels on the assistant's header"),
    ("At inference the header is the generation prompt, so the model never writes it."),
    _RECOUNT,
)


@check("data.labels", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def labels(model: Model, run: Run) -> Iterator[Fault]:
    """The loss mask covers whole chats, or exactly the replies: from the first token through the end-of-turn token.

    It reads `labels`, `assistant_masks`, `completion_mask`, `loss_mask` and `response_mask`, and judges a packed row
    sequence by sequence. An earlier reply may be masked as a whole.

    Example: the prompt's length was counted with a BOS that the row lacks, so no reply's first token has a label.

    Fix: make the mask from the ids of the whole row, as `assistant_only_loss` does.
    """
    audit = usable(model, run)
    if audit.norms.seq2seq:
        raise Inapplicable("an encoder-decoder model's labels are its targets, and no loss mask")
    if not audit.with_labels:
        raise Skip("the rows have no labels or loss mask yet: to see a trainer's, pass --tokcheck-trainer FILE")
    return LABELS.found_in(audit)


PREFERENCE = RowKinds("data.preference")
PREFERENCE.fail(
    "other-prompt",
    ("have two different prompts"),
    ("The sides part before their replies, so the loss compares answers to different questions."),
    ("give both sides the same messages up to the reply"),
)
PREFERENCE.warn(
    "same-sides", ("prefer a reply to itself"), ("Chosen and rejected are the same."), ("remove these rows")
)
PREFERENCE.warn(
    "same-ids",
    ("have the same ids on both sides"),
    ("What tells chosen from rejected is cut off by the length limit, or dropped by the template."),
    ("raise max_length, and keep the difference in a field that the template writes"),
)
PREFERENCE.warn(
    "prompt-twice",
    ("repeat their prompt in chosen or rejected"),
    ("A trainer puts the prompt column before each side, so the question stands there twice."),
    ("keep only the reply in chosen and rejected, or remove the prompt column"),
)
PREFERENCE.warn(
    "side-without-reply",
    ("have a side that does not end in a reply"),
    ("The loss then compares what a user or a tool said."),
    ('end each side in a message with the role "assistant"'),
)


@check("data.preference", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def preference(model: Model, run: Run) -> Iterator[Fault]:
    """The chosen and the rejected side of a row share one prompt, and differ in their replies.

    The other checks of this suite judge each side as they do any row.

    Example: a row prefers a reply to itself, so its DPO loss is constant.

    Fix: remove or correct the rows that the finding lists.
    """
    audit = usable(model, run)
    if not audit.pairs:
        raise Inapplicable("no row has a chosen and a rejected side")
    return PREFERENCE.found_in(audit)
