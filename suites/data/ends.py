"""Does each reply end, also after truncation?"""

from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.display import count, listing
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.training.norms import TRL_LENGTH

from .meanings import Meanings, findings, usable


@check("data.terminator", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def end_of_turn(model: Model, run: Run) -> Iterator[Finding]:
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
    meanings: Meanings = {
        "as-text": (
            "fail",
            "hold the end-of-turn token as text",
            "It is spelled in ordinary tokens, so the model learns to write it as text and go on.",
            f"end each reply in the one id of {end}, and take other end-of-turn tokens out of the content",
        ),
        "no-end": (
            "fail",
            "have a reply with no end-of-turn token",
            f"No {end} follows the reply, so the model does not learn to stop with it.",
            f"end each reply in {end}",
        ),
        "masked": (
            "fail",
            "mask the end-of-turn token out of the labels",
            f"{end} has the label -100, so the model does not learn to stop. "
            f"Masking every pad id does that when pad is the end-of-turn token.",
            "mask padding by position (attention_mask), or use another pad token",
        ),
        "replies-masked": (
            "fail",
            "have labels on the prompt, and on no reply",
            "Each reply and its end-of-turn token have the label -100. The loss mask is inverted, or in another place.",
            "give the prompt the label -100, and each token of a reply its own id",
        ),
        "labels-stop": (
            "fail",
            "have a reply whose labels stop before its end",
            "The rest of the reply and its end-of-turn token have the label -100. Its length was measured in another "
            "rendering or encoding than the row's.",
            "make the mask from the ids of the whole row, as {% generation %} does (tokcheck fix --assistant-mask)",
        ),
        "end-is-padding": (
            "fail",
            "hide the end-of-turn token as padding",
            f"The pad token is {end}, and the attention mask is 0 from the end of the reply on. So the token is "
            "missing, or the mask was made by comparing ids. The model does not learn to stop.",
            f"end each reply in {end}, and take attention_mask from the tokenizer, or use another pad token",
        ),
        "end-twice": (
            "warn",
            "are trained on a doubled end-of-turn token",
            "The text had one, and a second was appended.",
            "append EOS only to a text that does not end in it, after stripping whitespace",
        ),
        "trainer-second-end": (
            "warn",
            f"will get a second {norms.eos_text} from TRL",
            "TRL appends EOS unless the text ends in exactly that, and here whitespace follows it.",
            "give the rows as messages, or strip the whitespace from the end of the text",
        ),
        "trainer-other-end": (
            "warn",
            "will not end in the end-of-turn token",
            f"{appends}, where the template ends a reply in {end}. transformers' Trainer appends nothing.",
            f"end each completion in {end}, or give the rows as messages",
        ),
        "no-reply": (
            "fail",
            "have no assistant message",
            "There is no reply and no end-of-turn token to learn from.",
            'give each row a reply, with the role "assistant"',
        ),
        "no-eos": (
            "warn" if all_lack else "fail",
            "do not end in EOS",
            f"{appends}, and transformers' Trainer does not.",
            f"end each text in {end}",
        ),
        "template-end": (
            "warn",
            "are rendered without an end-of-turn token",
            "The template does not close the last reply.",
            "see the stop suite",
        ),
        "open-end": (
            "warn",
            "end in a reply that no stop id follows",
            "The template leaves the last reply of a chat open, so that reply does not teach the model to stop.",
            f"render the rows, and append {end} to each, with a label. With assistant_only_loss, TRL does so for the "
            "stock templates that it knows",
        ),
        "trainer-ends": (
            "note" if eos_stops else "warn",
            "leave the end-of-turn token to the trainer",
            f"{appends}{'' if eos_stops else ', which is not a stop id'}. transformers' Trainer appends nothing.",
            f"unless your trainer appends it, as TRL does, end each completion in {end}",
        ),
    }
    yield from findings(audit, meanings)
    if (
        pad is not None
        and pad in audit.norms.ends
        and audit.with_labels + audit.pairs < audit.usable
        and not audit.trainer
    ):
        yield Finding(
            "warn",
            f"The pad token is the end-of-turn token, {norms.view.name_of(pad)}, and the rows have no labels yet.",
            key="pad-is-end-of-turn",
            actual="the label -100 on every end-of-turn token",
            labels=("", "", "a collator that masks by id gives"),
            cause="transformers' DataCollatorForLanguageModeling masks every pad id. "
            "TRL's collator masks by position, and is safe.",
            fix="train with TRL's SFTTrainer, or choose another pad token",
            file="tokenizer_config.json",
        )


@check("data.length", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def length(model: Model, run: Run) -> Iterator[Finding]:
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
    meanings: Meanings = {
        "too-long": (
            "warn",
            f"are longer than {audit.norms.limit or 0:,} tokens",
            "Truncation cuts off the end of the reply, and its end-of-turn token.",
            fix,
        ),
        "cut": (
            "fail" if all_are_cut else "warn",
            "were cut before their end-of-turn token",
            f"max_length={limit} truncates them inside the chat, so they do not teach the model to stop."
            if is_known
            else "They end at a length limit, inside the chat.",
            fix,
        ),
        "turns-cut": (
            "warn",
            "lose their later turns",
            f"They end at the limit of {limit or 0:,} tokens, between two replies. The later one is not trained on.",
            fix,
        ),
        "start-cut": (
            "warn",
            "lose their start",
            f'max_length={limit} with truncation_mode="keep_end" cuts off the first turns, and their headers.',
            fix,
        ),
        "no-label": (
            "warn",
            "have no label at all",
            "The reply was cut off, or never found, so the loss is zero or NaN.",
            fix,
        ),
    }
    if trainer and trainer.given and trainer.total is not None and (lost := trainer.given - trainer.total) > 0:
        yield Finding(
            "warn",
            f"Preparation dropped {lost:,} of {count(trainer.given, 'row')}.",
            key="dropped-rows",
            cause=f"TRL drops a row that has no label left after truncation to max_length={limit}.",
            fix="raise max_length, or shorten the prompts",
            file=audit.name,
        )
    if not run.options.max_length and not trainer:
        advice = "raise max_length if you use TRL, and give yours as the max-length setting"
        meanings["over-default"] = (
            "note",
            f"are longer than TRL's default of {TRL_LENGTH:,} tokens",
            "TRL cuts them there.",
            advice,
        )
    yield from findings(audit, meanings)
