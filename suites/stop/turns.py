"""Whether the template closes all turns alike."""

from collections.abc import Iterator

from pytest_tokcheck.display import excerpt, quote
from pytest_tokcheck.errors import Skip
from pytest_tokcheck.inputs import chats
from pytest_tokcheck.inputs.chats import ANSWER, FOLLOW_UP, INSTRUCTION, QUESTION, Chat
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.turns import between, control_ids
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding
from pytest_tokcheck.run import Run


@check("stop.every-turn")
def every_turn(model: Model, run: Run) -> Iterator[Finding]:
    """The terminator closes the last reply as well as earlier ones, and closes each once.

    A fine-tune learns to stop from the last reply of its rows, and reads earlier turns as it was trained to. Formats
    that close the two with different markers, or that close no turn, pass.

    Example: `{% if not loop.last %}<|im_end|>{% endif %}`, so single-turn training rows hold no terminator.

    Fix: write the terminator once after every reply.
    """
    model.require_generative()
    template, view = model.template, model.view
    if model.ending.terminator not in model.stop_ids.ids:
        raise Skip("no stop id closes a reply: see stop.turn-end")
    end = model.ending.spelling
    finished, longer = Chat(chats.ANSWERED, prompt=False), Chat((chats.system(INSTRUCTION), *chats.TWO_TURNS))
    text = template.attempt(longer) or template.attempt(longer := Chat(chats.TWO_TURNS))
    last, earlier = between(template.attempt(finished), ANSWER), between(text, ANSWER, FOLLOW_UP)
    after_system, after_user = between(text, INSTRUCTION, QUESTION) or "", between(text, QUESTION, ANSWER) or ""
    if last is None or earlier is None:
        raise Skip("the template does not write a reply in both places")
    run.cases += 3
    opening = (text or "").partition(QUESTION)[0].rstrip()
    # A format may have another closer for earlier replies. Then more stands there than what opens a user's turn.
    left_open = end not in earlier and opening.endswith(earlier.strip())
    if end not in last and (end in after_user or model.ending.terminator == model.role_id("eos_token")):
        what, chat, written = "does not close the last reply", finished, last
    elif end in last and left_open and end in after_user:
        what, chat, written = "does not close earlier replies", longer, earlier
    elif (
        after_system.lstrip().startswith(end)
        and earlier.lstrip().startswith(end)
        and end not in after_user
        and model.ending.kind == "token"
        and control_ids(view, after_user)[:1] == control_ids(view, earlier)[1:2] != []
    ):
        what, chat, written = "does not close a user's turn", longer, after_user
    elif earlier.count(end) > 1 or last.count(end) > 1:
        what, chat, written = (
            "closes a reply twice",
            *((longer, earlier) if earlier.count(end) > 1 else (finished, last)),
        )
    else:
        return
    yield Finding(
        "warn",
        f"The terminator {end} {what}.",
        input=str(chat),
        expected=f"{quote(end)} once",
        actual=excerpt(written),
        labels=("chat", "expected", "after that turn"),
        cause=f"{template} ends turns unevenly, so a model that is trained or prompted "
        f"with it misjudges where one ends.",
        fix=f"in {template}, write {end} once after every turn",
        file=template.file,
    )
