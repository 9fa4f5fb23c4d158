"""Will these rows teach the model what their author thinks?"""

import re
from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.display import count, listing, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.training.audit import Audit, Tally, audit_of
from pytest_tokcheck.training.norms import TRL_LENGTH

# For each kind of trouble: its level, what the rows do, the cause, and the fix.
_Meanings = dict[str, tuple[Level, str, str, str]]
_RENDER = "give the rows as messages, or render them with apply_chat_template"


@check("data.rows", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def rows(model: Model, run: Run) -> Iterator[Finding]:
    """Every row of the data file can be read, has a known form, and is accepted by the template.

    A trainer crashes on such a row, often hours in. The audit goes on past it.

    Example: line 48,113 of a JSON Lines file is cut off in the middle.

    Fix: correct or remove the rows that the finding lists.
    """
    audit = audit_of(model, run.front)
    run.batch(range(audit.rows))
    if not audit.rows:
        yield Finding(
            "fail",
            f"{_name(run)} has no rows.",
            key="no-rows",
            cause="The file is empty.",
            fix="export it again",
            file=_name(run),
        )
    for reason, tally in audit.broken.items():
        fix = (
            'write "" in place of a null or missing content'
            if "attribute 'content'" in tally.example
            else "correct or remove these rows"
        )
        cause = f"In {_name(run)}, {_place(*tally.places[0])} cannot be used, because {reason}."
        yield _finding(
            run, audit, tally, re.sub(r"\d+|,.*", "", reason)[:60], "fail", f"cannot be used: {reason}", cause, fix
        )


@check("data.terminator", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def terminator(model: Model, run: Run) -> Iterator[Finding]:
    """Each reply ends in a stop id, which keeps its label.

    A model learns to stop only from that one token. What is the fault of the model or of a collator, such as a pad
    token that is also the terminator, is at most a warning.

    Example: the rows were encoded so that "</s>" is three ordinary tokens, and the fine-tune writes it as text.

    Fix: end each reply in the terminator's id, and mask padding by position, not by id.
    """
    audit = _usable(model, run)
    pad, eos_stops = model.tokenizer.special_id("pad_token"), model.tokenizer.special_id("eos_token") in model.stops.ids
    end = (
        listing(map(model.tokenizer.view.piece, model.stops.end_of_turn_ids))
        or listing(audit.norms.end_texts[-1:])
        or "a stop id"
    )
    all_lack = "no-eos" in audit.troubles and audit.troubles["no-eos"].count == audit.usable
    appends = f"TRL appends the tokenizer's EOS, {model.tokenizer.special_tokens.get('eos_token')}"
    meanings: _Meanings = {
        "as-text": (
            "fail",
            "hold the end marker as text",
            "It is spelled in ordinary tokens, so the model learns to write it as text and go on.",
            f"end each reply in the one id of {end}, and take other end markers out of the content",
        ),
        "no-end": (
            "fail",
            "have a reply with no terminator",
            f"No {end} follows the reply, so the model does not learn to stop.",
            f"end each reply in {end}",
        ),
        "masked": (
            "fail",
            "mask the terminator out of the labels",
            f"{end} has the label -100, so the model does not learn to stop. "
            f"Masking every pad id does that when pad is the terminator.",
            "mask padding by position (attention_mask), or use another pad token",
        ),
        "no-reply": (
            "fail",
            "have no assistant message",
            "There is no reply and no terminator to learn from.",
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
            "are rendered without a terminator",
            "The template does not close the last reply.",
            "see the stop suite",
        ),
        "trainer-ends": (
            "note" if eos_stops else "warn",
            "leave the terminator to the trainer",
            f"{appends}{'' if eos_stops else ', which is no stop id'}. transformers' Trainer appends nothing.",
            f"unless your trainer appends it, as TRL does, end each completion in {end}",
        ),
    }
    yield from _findings(run, audit, meanings)
    if pad is not None and pad in audit.norms.ends and audit.with_labels < audit.usable:
        yield Finding(
            "warn",
            f"The pad token is the terminator, {model.tokenizer.view.name_of(pad)}, and the rows have no labels yet.",
            key="pad-is-end-of-turn",
            actual="the label -100 on every terminator",
            labels=("", "", "a collator that masks by id gives"),
            cause="transformers' DataCollatorForLanguageModeling masks every pad id. "
            "TRL's collator masks by position, and is safe.",
            fix="train with TRL's SFTTrainer, or choose another pad token",
            file="tokenizer_config.json",
        )


@check("data.format", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def chat_format(model: Model, run: Run) -> Iterator[Finding]:
    """Rows that are rendered or encoded already match what the model's template writes, with one BOS.

    A model that is trained on one format and prompted with another loses most of the training.

    Example: the `text` column was rendered with Llama 2's template, and the model uses ChatML.

    Fix: give the rows as `messages`, or render them with this model's template.
    """
    audit = _usable(model, run)
    lacks = f"They lack {quote(audit.norms.header)}, which the template writes before each reply."
    meanings: _Meanings = {
        "format": (
            "fail",
            "are not in the model's chat format",
            lacks,
            f"{_RENDER}; for another format, pass --tokcheck-template",
        ),
        "double-bos": (
            "fail",
            "start with a double BOS",
            "The rendered text had one, and another was added.",
            "encode rendered text with add_special_tokens=False",
        ),
        "no-bos": (
            "fail",
            "lack the BOS",
            "The template starts every chat with it, and nothing adds it to these rows.",
            _RENDER,
        ),
        "labels": (
            "fail",
            "have labels that are not their ids",
            "A causal model shifts the labels itself, so each must be its own id, or -100.",
            "copy input_ids to labels, and only mask",
        ),
        "trainer-bos": (
            "warn",
            "will get a second BOS from the trainer",
            "They start with BOS, and TRL encodes a text column with special tokens on.",
            "give the rows as messages, or strip the BOS from the text",
        ),
        "plain-pair": (
            "note",
            "are plain prompts and completions",
            lacks,
            "if the model is to be used through its template, give both as lists of messages",
        ),
    }
    yield from _findings(run, audit, meanings)


@check("data.length", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def length(model: Model, run: Run) -> Iterator[Finding]:
    """After truncation, each row keeps a label and its terminator.

    The length is the `max-length` setting, or else the model's own limit.

    Example: a tenth of the rows are cut at 2,048 tokens, so a tenth of the replies never end.

    Fix: raise the trainer's length, or drop the long rows.
    """
    audit = _usable(model, run)
    fix = "raise the trainer's length, or drop these rows"
    meanings: _Meanings = {
        "too-long": (
            "warn",
            f"are longer than {audit.norms.limit or 0:,} tokens",
            "Truncation cuts off the end of the reply, and its terminator.",
            fix,
        ),
        "cut": ("warn", "were cut before their terminator", "They end at a length limit, inside the chat.", fix),
        "no-label": (
            "warn",
            "have no label at all",
            "The reply was cut off, or never found, so the loss is zero or NaN.",
            fix,
        ),
    }
    if not run.options.max_length:
        advice = "raise max_length if you use TRL, and give yours as the max-length setting"
        meanings["over-default"] = (
            "note",
            f"are longer than TRL's default of {TRL_LENGTH:,} tokens",
            "TRL cuts them there.",
            advice,
        )
    yield from _findings(run, audit, meanings)


@check("data.content", Need.DATA, Need.GENERATIVE, Need.TOKENIZER)
def content(model: Model, run: Run) -> Iterator[Finding]:
    """The content of the rows reaches the model as it is meant.

    It counts control text inside messages, tool arguments that get encoded twice, content that the template drops, and
    empty replies.

    Example: an export has each call's arguments as a JSON string, and the model learns to write a quoted string.

    Fix: clean the rows that the finding lists.
    """
    meanings: _Meanings = {
        "control-text": (
            "warn",
            "hold control text in a message",
            "It is encoded as the control id, in the middle of a turn.",
            "remove the markers from the content: the template writes them",
        ),
        "string-arguments": (
            "warn",
            "have tool arguments as a string",
            "The template encodes the string a second time.",
            "parse the arguments into an object",
        ),
        "dropped": (
            "warn",
            "have content that the template drops",
            "It does not reach the rendered text, so it is not trained on.",
            "use only the roles and fields that the template writes",
        ),
        "role": (
            "warn",
            "have a role that the template does not know",
            "It is dropped, or written as a header that the model never saw.",
            'write "system", "user", "assistant" or "tool", in lower case',
        ),
        "python-value": (
            "warn",
            "have content in parts, which the template writes as a Python value",
            "It takes only strings.",
            "join the parts into one string",
        ),
        "empty-reply": ("warn", "have an empty reply", "The model learns to stop at once.", "remove these rows"),
    }
    yield from _findings(run, _usable(model, run), meanings)


def _name(run: Run) -> str:
    return run.options.data.name if run.options.data else ""


def _usable(model: Model, run: Run) -> Audit:
    audit = audit_of(model, run.front)
    if not audit.usable:
        raise Skip("no row can be used: see data.rows")
    run.batch(range(audit.usable))
    return audit


def _findings(run: Run, audit: Audit, meanings: _Meanings) -> Iterator[Finding]:
    return (
        _finding(run, audit, audit.troubles[kind], kind, *meaning)
        for kind, meaning in meanings.items()
        if kind in audit.troubles
    )


def _place(row: int, line: int | None) -> str:
    return f"row {row}" + (f" (line {line})" if line else "")


def _finding(run: Run, audit: Audit, tally: Tally, key: str, level: Level, what: str, cause: str, fix: str) -> Finding:
    more = f" and {tally.count - len(tally.places):,} more" if tally.count > len(tally.places) else ""
    return Finding(
        level,
        f"{tally.count:,} of {count(audit.rows, 'row')} {what}.",
        key=key,
        input=", ".join(_place(*place) for place in tally.places) + more,
        actual=tally.example,
        labels=("rows", "", f"row {tally.places[0][0]}"),
        cause=cause,
        fix=fix,
        file=_name(run),
        line=tally.places[0][1],
    )
