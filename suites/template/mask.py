"""The loss mask that `{% generation %}` blocks make."""

import re
from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.sandbox import BLOCK_END, BLOCK_START, RenderError
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings

_BLOCK = re.compile(f"{BLOCK_START}(.*?){BLOCK_END}", re.DOTALL)


@check("template.assistant-mask", Need.CONVERSATIONS)
def assistant_mask(model: Model, run: Run) -> Iterator[Finding]:
    """`{% generation %}` blocks cover exactly what the model generates: each reply with its end-of-turn token.

    That includes its reasoning and its tool calls. It excludes the header, and all that users and tools say. Trainers
    make the loss mask from these blocks.

    Example: the block closes before `<|im_end|>`, so a model trained with `assistant_only_loss` never learns to stop.

    Fix: move `{% endgeneration %}` behind the end-of-turn token.
    """
    if not any(program.has_generation_blocks for program in model.chat.template.syntax.programs):
        raise Inapplicable("the template has no generation blocks")
    return findings(model, run, _covers_the_replies)


def _covers_the_replies(trial: Trial) -> Iterator[Breach]:
    form = trial.format
    if not trial.is_single or not trial.has_plain_frame or not (mask := _mask(trial)):
        return
    faults = []
    for leaf in (leaf for leaf in trial.leaves if leaf.mark in trial.spans):
        at, is_reply = trial.spans[leaf.mark].start, trial.role_of(leaf) == "assistant"
        if is_reply != (mask[at] == "1"):
            what = {"text": "reply", "argument": "call"}.get(leaf.kind, leaf.kind)
            faults.append(
                (f"leave out a {what}" if is_reply else f"cover a {trial.role_of(leaf) or 'tool'} message", at)
            )
    for gap in trial.gaps:
        ends = [gap.start + gap.text.index(end) for end in form.reply_ends if end in gap.text]
        if gap.role == "assistant" and ends and mask[min(ends)] == "0" != mask[gap.start - 1]:
            faults.append(("leave out the end-of-turn token", min(ends)))
        at = gap.start + gap.text.find(form.reply_opener)
        if gap.role == "user" and form.reply_opener and at >= gap.start and mask[at] == "1":
            faults.append(("cover the header", at))
    for what, at in faults:
        covered = "".join(char for char, bit in zip(trial.text, mask, strict=True) if bit == "1")
        harm = "with assistant_only_loss, the loss mask covers only what these blocks cover."
        fix = "put {% generation %} around each reply, from behind its header through its end-of-turn token"
        yield Breach(
            what.replace(" ", "-"),
            f"The generation blocks {what}",
            harm,
            fix,
            "",
            "warn",
            at=at,
            expected="each reply and its end-of-turn token",
            actual=f"they cover {excerpt(covered, width=160)}",
            detail=what,
        )


def _mask(trial: Trial) -> str:
    """A 1 for each character in a block. Empty where the template acts on a block's text, and so on our marks."""
    try:
        marked = trial.format.template.render_as_is(trial.given, mark_blocks=True)
    except RenderError:
        return ""
    pieces = _BLOCK.split(marked)
    return "".join(str(n % 2) * len(piece) for n, piece in enumerate(pieces)) if "".join(pieces) == trial.text else ""
