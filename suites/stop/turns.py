"""Whether the template closes all turns alike."""

import re
from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.case import Gap
from pytest_tokcheck.template.markup import TAG
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings

_HARM = "it ends turns unevenly, so a model that is trained or prompted with it misjudges where one ends."


@check("stop.every-turn", Need.CONVERSATIONS)
def every_turn(model: Model, run: Run) -> Iterator[Finding]:
    """Every turn that opens also closes, once: a reply with text, calls or both, the last one and earlier ones.

    A fine-tune learns to stop from the last reply of its rows, and reads earlier turns as it was trained to. Formats
    that close no turn, or that go on in the same turn after a tool result, pass.

    Example: `{% if not loop.last %}<|im_end|>{% endif %}`, so single-turn training rows hold no end-of-turn token.

    Fix: write the end-of-turn token once after every turn.
    """
    if not model.chat.format.reply_ends:
        raise Skip("no token closes a reply: see stop.turn-end")
    return findings(model, run, _closes_once, _ends_with_one_token)


def _closes_once(trial: Trial) -> Iterator[Breach]:
    if trial.has_plain_frame:
        # The first names a fault more exactly, and the second sees the turns between those that hold a leaf.
        yield from [breach for gap in trial.gaps for breach in _after_a_message(trial, gap)] or _alternate(trial)


def _breach(kind: str, what: str, end: str, at: int) -> Breach:
    fix = f"write {end} once after every turn"
    return Breach(
        kind, f"The end-of-turn token {end} {what}", _HARM, fix, "", "warn", at=at, expected=f"{quote(end)} once"
    )


def _after_a_message(trial: Trial, gap: Gap) -> Iterator[Breach]:
    form, has_calls = trial.format, bool(trial.chat.messages[gap.number].get("tool_calls"))
    for end in form.reply_ends:
        if twice := gap.text.count(end) > 1 and re.search(rf"{re.escape(end)}\s*{re.escape(end)}", gap.text):
            yield _breach("closed-twice", "closes a turn twice", end, gap.start + twice.start())
    if gap.role == "assistant" != gap.next_role and not any(end in gap.text for end in form.reply_ends):
        goes_on = has_calls and not form.opens_after_result and not form.closes_calls
        goes_on |= trial.has("reply-empty") and any(end in gap.text for end in form.other_ends)
        # Some old formats write EOS only after the last reply.
        is_unclosed_history = gap.next_role and not form.reply_end and form.last_reply_end not in form.user_end
        if not goes_on and not is_unclosed_history:
            kind, what = (
                ("call", "a tool call")
                if has_calls
                else ("reply", "earlier replies")
                if gap.next_role
                else ("last-reply", "the last reply")
            )
            yield _breach(
                f"{kind}-left-open", f"does not close {what}", form.last_reply_end or form.reply_end, gap.start
            )


def _alternate(trial: Trial) -> Iterator[Breach]:
    """In a format whose turns all open with one tag."""
    form = trial.format
    if not form.turn_tags.pattern:
        return
    opened: int | None = None
    for match in form.turn_tags.finditer(trial.frame):
        is_closed = opened is None or trial.frame[: match.start()].rstrip().endswith(form.other_ends)
        if match[0] == form.turn_opener and not is_closed:
            whose = "a user's turn" if trial.frame.startswith(form.user_opener, opened) else "a turn"
            yield _breach(
                "turn-left-open", f"does not close {whose}", form.reply_end or form.last_reply_end, match.start()
            )
            return
        if match[0] != form.turn_opener and opened is None:
            yield _breach("turn-unopened", "closes a turn that was never opened", match[0], match.start())
            return
        opened = match.start() if match[0] == form.turn_opener else None


def _ends_with_one_token(trial: Trial) -> Iterator[Breach]:
    form, eos = trial.format, trial.format.template.tokens.get("eos_token")
    if (
        trial.recipe.turns == "UA"
        and not trial.dimensions
        and trial.gaps
        and TAG.findall(trial.gaps[-1].text)[-2:] == [form.last_reply_end, eos]
        and eos != form.last_reply_end
    ):
        harm = "it appends eos_token. Where that is the end-of-turn token, a fine-tune learns to write it twice."
        summary = f"A finished chat ends in a second end-of-turn token, {eos} after {form.last_reply_end}"
        yield Breach(
            "eos-after-the-end",
            summary,
            harm,
            "keep eos_token apart from the end-of-turn token, or remove it",
            "",
            "note",
            at=len(trial.text) - 1,
        )
