"""Does each reply end, also after truncation?"""

from collections.abc import Iterator

from pytest_tokcheck.core.display import count, listing
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.training.learnable import frozen_untrained_rows
from pytest_tokcheck.training.norms import END_OF_TURN_TEXT, TRL_LENGTH

from .meanings import RowKinds, in_rows, usable

PAD_ENDS_TURNS = Kinds("data.terminator").warn(
    "pad-is-end-of-turn", "The pad token is the end-of-turn token, {token}, and the rows have no labels yet."
)
SEVERAL_TOKENS = Kinds("data.terminator").fail(
    "end-is-several-tokens",
    "The template ends replies in {text}, which is not one token.",
    "The model learns to spell it out, and no stop id ends its replies.",
    "add it as a special token, resize the embeddings and train them; or use the tokenizer's own chat template",
)
FROZEN = Kinds("data.terminator").fail(
    "frozen-row",
    "The rows teach {tokens}, and the trainer cannot learn {them}.",
    "In {table}, its row {problem}, and that table is frozen.",
    'in the LoraConfig, set modules_to_save=["embed_tokens", "lm_head"]',
)
TERMINATOR = RowKinds("data.terminator")
TERMINATOR.fail(
    "as-text",
    ("hold the end-of-turn token as text"),
    ("It is spelled in ordinary tokens, so the model learns to write it as text and go on."),
    ("end each reply in the one id of {end}, and take other end-of-turn tokens out of the content"),
)
TERMINATOR.fail(
    "no-end",
    ("have a reply with no end-of-turn token"),
    ("No {end} follows the reply, so the model does not learn to stop with it."),
    ("end each reply in {end}"),
)
TERMINATOR.fail(
    "masked",
    ("mask the end-of-turn token out of the labels"),
    (
        "{end} has the label -100, so the model does not learn to stop. "
        "Masking every pad id does that when pad is the end-of-turn token."
    ),
    ("mask padding by position (attention_mask), or use another pad token"),
)
TERMINATOR.fail(
    "replies-masked",
    ("have labels on the prompt, and on no reply"),
    ("Each reply and its end-of-turn token have the label -100. The loss mask is inverted, or in another place."),
    ("give the prompt the label -100, and each token of a reply its own id"),
)
TERMINATOR.fail(
    "labels-stop",
    ("have a reply whose labels stop before its end"),
    (
        "The rest of the reply and its end-of-turn token have the label -100. Its length was measured in another "
        "rendering or encoding than the row's."
    ),
    ("make the mask from the ids of the whole row, as {{% generation %}} does (tokcheck fix --assistant-mask)"),
)
TERMINATOR.fail(
    "end-is-padding",
    ("hide the end-of-turn token as padding"),
    (
        "The pad token is {end}, and the attention mask is 0 from the end of the reply on. So the token is "
        "missing, or the mask was made by comparing ids. The model does not learn to stop."
    ),
    ("end each reply in {end}, and take attention_mask from the tokenizer, or use another pad token"),
)
TERMINATOR.warn(
    "end-twice",
    ("are trained on a doubled end-of-turn token"),
    ("The text had one, and a second was appended."),
    ("append EOS only to a text that does not end in it, after stripping whitespace"),
)
TERMINATOR.warn(
    "trainer-second-end",
    ("will get a second {eos} from TRL"),
    ("TRL appends EOS unless the text ends in exactly that, and here whitespace follows it."),
    ("give the rows as messages, or strip the whitespace from the end of the text"),
)
TERMINATOR.warn(
    "trainer-other-end",
    ("will not end in the end-of-turn token"),
    ("{appends}, where the template ends a reply in {end}. transformers' Trainer appends nothing."),
    ("end each completion in {end}, or give the rows as messages"),
)
TERMINATOR.fail(
    "no-reply",
    ("have no assistant message"),
    ("There is no reply and no end-of-turn token to learn from."),
    ('give each row a reply, with the role "assistant"'),
)
TERMINATOR.fail(
    "no-eos", ("do not end in EOS"), ("{appends}, and transformers' Trainer does not."), ("end each text in {end}")
)
TERMINATOR.warn(
    "template-end",
    ("are rendered without an end-of-turn token"),
    ("The template does not close the last reply."),
    ("see the stop suite"),
)
TERMINATOR.warn(
    "open-end",
    ("end in a reply that no stop id follows"),
    ("The template leaves the last reply of a chat open, so that reply does not teach the model to stop."),
    (
        "render the rows, and append {end} to each, with a label. With assistant_only_loss, TRL does so for the "
        "stock templates that it knows"
    ),
)
TERMINATOR.warn(
    "trainer-ends",
    ("leave the end-of-turn token to the trainer"),
    ("{appends}{unless_a_stop}. transformers' Trainer appends nothing."),
    ("unless your trainer appends it, as TRL does, end each completion in {end}"),
)


@check("data.terminator", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def end_of_turn(model: Model, run: Run) -> Iterator[Fault]:
    """Each reply ends in a stop id, which keeps its label.

    A model learns to stop only from that one token. A pad token that is also the end-of-turn token is a warning,
    until labels show that it was masked.

    Example: the rows were encoded so that "</s>" is three ordinary tokens, and the fine-tune writes it as text.

    Fix: end each reply in the end-of-turn token's id, and mask padding by position, not by id.
    """
    audit = usable(model, run)
    norms = audit.norms
    pad, eos_stops = norms.pad, norms.eos in norms.stop_ids
    end = listing(map(norms.view.piece, norms.end_of_turn_ids)) or listing(norms.end_texts[-1:]) or "a stop id"
    all_lack = "no-eos" in audit.troubles and audit.troubles["no-eos"].count == audit.usable
    appends = f"TRL appends the tokenizer's EOS, {norms.eos_text}"
    levels: dict[str, Level] = {
        "no-eos": "warn" if all_lack else "fail",
        "trainer-ends": "note" if eos_stops else "warn",
    }
    unless_a_stop = "" if eos_stops else ", which is not a stop id"
    yield from TERMINATOR.found_in(
        audit, levels, end=end, eos=norms.eos_text, appends=appends, unless_a_stop=unless_a_stop
    )
    ending = model.chat.ending if norms.is_chat else None
    if ending and ending.kind == "text" and END_OF_TURN_TEXT.match(ending.spelling) and not model.config.stop_strings:
        yield SEVERAL_TOKENS(text=ending.spelling, actual=norms.view.show(norms.view.encode(ending.spelling)))
    if frozen := list(frozen_untrained_rows(model)) if audit.trainer else []:
        names = list(dict.fromkeys(norms.view.piece(row.token_id) for row in frozen))
        yield FROZEN(
            tokens=listing(names),
            them="them" if names[1:] else "it",
            table=frozen[0].table.name,
            problem=frozen[0].problem,
        )
    if (
        pad is not None
        and pad in audit.norms.ends
        and audit.with_labels + audit.pairs < audit.usable
        and not audit.trainer
    ):
        yield PAD_ENDS_TURNS(
            token=norms.view.name_of(pad),
            actual="the label -100 on every end-of-turn token",
            labels=("", "", "a collator that masks by id gives"),
            cause=(
                "transformers' DataCollatorForLanguageModeling masks every pad id. "
                "TRL's collator masks by position, and is safe."
            ),
            fix="unless you train with TRL's SFTTrainer, choose another pad token",
            file="tokenizer_config.json",
        )


DROPPED_ROWS = Kinds("data.length").warn("dropped-rows", "Preparation dropped {some} of {rows}.")
OVER_DEFAULT = RowKinds("data.length").note(
    "over-default",
    f"are longer than TRL's default of {TRL_LENGTH:,} tokens",
    "TRL cuts them there.",
    "raise max_length if you use TRL, and give yours as the max-length setting",
)
LENGTH = RowKinds("data.length")
LENGTH.warn(
    "too-long",
    ("are longer than {limit} tokens"),
    ("Truncation cuts off the end of the reply, and its end-of-turn token."),
    "{remedy}",
)
LENGTH.fail("cut", ("were cut before their end-of-turn token"), "{why_cut}", "{remedy}")
LENGTH.warn(
    "turns-cut",
    ("lose their later turns"),
    ("They end at the limit of {limit} tokens, between two replies. The later one is not trained on."),
    "{remedy}",
)
LENGTH.warn(
    "start-cut",
    ("lose their start"),
    ('max_length={length} with truncation_mode="keep_end" cuts off the first turns, and their headers.'),
    "{remedy}",
)
LENGTH.warn(
    "no-label",
    ("have no label at all"),
    ("The reply was cut off, or never found, so the loss is zero or NaN."),
    "{remedy}",
)


@check("data.length", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def length(model: Model, run: Run) -> Iterator[Fault]:
    """After truncation, each row keeps a label and its end-of-turn token.

    The length is the trainer's `max_length`, the `max-length` setting, or else the model's own limit.

    Example: a tenth of the rows are cut at 2,048 tokens, so a tenth of the replies never end.

    Fix: raise the trainer's length, or drop the long rows.
    """
    audit = usable(model, run)
    trainer, limit = audit.trainer, audit.norms.limit
    is_known = bool(trainer and trainer.limit)
    fix = ("raise max_length" if is_known else "raise the trainer's length") + ", or drop these rows"
    all_are_cut = is_known and "cut" in audit.troubles and audit.troubles["cut"].count == audit.usable
    if trainer and trainer.given and trainer.total is not None and (lost := trainer.given - trainer.total) > 0:
        yield DROPPED_ROWS(
            some=f"{lost:,}",
            rows=count(trainer.given, "row"),
            cause=f"TRL drops a row that has no label left after truncation to max_length={limit}.",
            fix="raise max_length, or shorten the prompts",
            file=audit.name,
        )
    why_cut = "They end at a length limit, inside the chat."
    if is_known:
        why_cut = f"max_length={limit} truncates them inside the chat, so they do not teach the model to stop."
    levels: dict[str, Level] = {"cut": "fail" if all_are_cut else "warn"}
    yield from LENGTH.found_in(audit, levels, limit=f"{limit or 0:,}", length=limit, why_cut=why_cut, remedy=fix)
    if not run.options.max_length and not trainer and (tally := audit.troubles.get(OVER_DEFAULT.key)):
        yield in_rows(OVER_DEFAULT, audit, tally)
