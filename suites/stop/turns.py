"""Whether the template closes all turns alike."""

import re
from collections.abc import Iterator

from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.engine.kit import Case, Fault, Kind, Kinds, Model, Need, Run, broken_laws, check, law
from pytest_tokcheck.prompts.rendering import Gap

_HARM = "it ends turns unevenly, so a model that is trained or prompted with it misjudges where one ends."
_FIX = "write {end} once after every turn"
TURNS = Kinds("stop.every-turn")
CLOSED_TWICE = TURNS.warn("closed-twice", "The end-of-turn token {end} closes a turn twice.", _HARM, _FIX)
CALL_OPEN = TURNS.warn("call-left-open", "The end-of-turn token {end} does not close a tool call.", _HARM, _FIX)
REPLY_OPEN = TURNS.warn("reply-left-open", "The end-of-turn token {end} does not close earlier replies.", _HARM, _FIX)
LAST_OPEN = TURNS.warn(
    "last-reply-left-open", "The end-of-turn token {end} does not close the last reply.", _HARM, _FIX
)
TURN_OPEN = TURNS.warn("turn-left-open", "The end-of-turn token {end} does not close {turn}.", _HARM, _FIX)
UNOPENED = TURNS.warn("turn-unopened", "The end-of-turn token {end} closes a turn that was never opened.", _HARM, _FIX)
SECOND_END = TURNS.note(
    "eos-after-the-end",
    "A finished chat ends in a second end-of-turn token, {eos} after {end}.",
    "it appends eos_token. Where that is the end-of-turn token, a fine-tune learns to write it twice.",
    "keep eos_token apart from the end-of-turn token, or remove it",
)


@check("stop.every-turn", Need.CONVERSATIONS)
def every_turn(model: Model, run: Run) -> Iterator[Fault]:
    """Every turn that opens also closes, once: a reply with text, calls or both, the last one and earlier ones.

    A fine-tune learns to stop from the last reply of its rows, and reads earlier turns as it was trained to. Formats
    that close no turn, or that go on in the same turn after a tool result, pass.

    Example: `{% if not loop.last %}<|im_end|>{% endif %}`, so single-turn training rows hold no end-of-turn token.

    Fix: write the end-of-turn token once after every turn.
    """
    model.chat.format.require("ends")
    if not model.chat.format.reply_ends:
        raise Skip("no token closes a reply: see stop.turn-end")
    return broken_laws(model, run)


@law("stop.every-turn", "ends")
def closes_once(case: Case) -> Iterator[Fault]:
    if case.has_plain_frame and case.format.reply_ends:
        # The first names a fault more exactly, and the second sees the turns between those that hold a value.
        yield from [fault for gap in case.gaps for fault in _after_a_message(case, gap)] or _alternate(case)


def _fault(kind: Kind, end: str, at: int, turn: str = "") -> Fault:
    return kind(end=end, turn=turn, at=at, expected=f"{quote(end)} once")


def _after_a_message(case: Case, gap: Gap) -> Iterator[Fault]:
    form, has_calls = case.format, bool(case.chat.messages[gap.number].get("tool_calls"))
    for end in form.reply_ends:
        if twice := gap.text.count(end) > 1 and re.search(rf"{re.escape(end)}\s*{re.escape(end)}", gap.text):
            yield _fault(CLOSED_TWICE, end, gap.start + twice.start())
    if gap.role == "assistant" != gap.next_role and not any(end in gap.text for end in form.reply_ends):
        goes_on = has_calls and not form.opens_after_result and not form.closes_calls
        goes_on |= case.has("reply-empty") and any(end in gap.text for end in form.part_ends)
        # Some old formats write EOS only after the last reply.
        is_unclosed_history = gap.next_role and not form.reply_end and form.last_reply_end not in form.user_end
        if not goes_on and not is_unclosed_history:
            kind = CALL_OPEN if has_calls else REPLY_OPEN if gap.next_role else LAST_OPEN
            yield _fault(kind, form.last_reply_end or form.reply_end, gap.start)


def _alternate(case: Case) -> Iterator[Fault]:
    """In a format whose turns all open with one tag."""
    form = case.format
    if not form.closes_every_turn:
        return
    ends = form.reply_ends - form.blocks.keys()
    opened: int | None = None
    for tag in re.finditer("|".join(map(re.escape, (form.turn_opener, *ends))), case.frame):
        is_closed = opened is None or case.frame[: tag.start()].rstrip().endswith(form.part_ends)
        if tag[0] == form.turn_opener and not is_closed:
            turn = "a user's turn" if case.frame.startswith(form.user_opener, opened) else "a turn"
            yield _fault(TURN_OPEN, form.reply_end or form.last_reply_end, tag.start() - 1, turn)
            return
        if tag[0] != form.turn_opener and opened is None:
            yield _fault(UNOPENED, tag[0], tag.start())
            return
        opened = tag.start() if tag[0] == form.turn_opener else None


@law("stop.every-turn", "ends")
def ends_with_one_token(case: Case) -> Iterator[Fault]:
    end, eos = case.format.last_reply_end, case.format.renderer.tokens.get("eos_token")
    is_plain = case.spec.turns == "UA" and not case.dimensions and case.gaps
    if is_plain and eos != end and case.format.tag.findall(case.gaps[-1].text)[-2:] == [end, eos]:
        yield SECOND_END(eos=eos, end=end, at=len(case.text) - 1)
