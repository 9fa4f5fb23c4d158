"""Whether the template closes all turns alike."""

from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.turns import between, control_ids
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.examples import ANSWER, FOLLOW_UP, INSTRUCTION, QUESTION
from pytest_tokcheck.core.display import excerpt, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.renderer import Template


@check("stop.every-turn", Need.GENERATIVE, Need.PLAIN_CHAT, Need.TOKENIZER)
def every_turn(model: Model, run: Run) -> Iterator[Finding]:
    """The terminator closes the last reply as well as earlier ones, and closes each once.

    A fine-tune learns to stop from the last reply of its rows, and reads earlier turns as it was trained to. Formats
    that close the two with different markers, or that close no turn, pass.

    Example: `{% if not loop.last %}<|im_end|>{% endif %}`, so single-turn training rows hold no terminator.

    Fix: write the terminator once after every reply.
    """
    template, view = model.chat.template, model.tokenizer.view
    if model.chat.ending.terminator not in model.stops.ids:
        raise Skip("no stop id closes a reply: see stop.turn-end")
    end = model.chat.ending.spelling
    finished, longer = (
        Chat(examples.ANSWERED, add_generation_prompt=False),
        Chat((examples.system(INSTRUCTION), *examples.TWO_TURNS)),
    )
    text = template.attempt(longer) or template.attempt(longer := Chat(examples.TWO_TURNS))
    last, earlier = between(template.attempt(finished), ANSWER), between(text, ANSWER, FOLLOW_UP)
    after_system, after_user = between(text, INSTRUCTION, QUESTION) or "", between(text, QUESTION, ANSWER) or ""
    if last is None or earlier is None:
        raise Skip("the template does not write a reply in both places")
    run.batch((finished, longer))
    opening = (text or "").partition(QUESTION)[0].rstrip()
    # A format may have another closer for earlier replies. Then more stands there than what opens a user's turn.
    left_open = end not in earlier and opening.endswith(earlier.strip())
    faults = []
    if end not in last and (
        end in after_user or model.chat.ending.terminator == model.tokenizer.special_id("eos_token")
    ):
        faults.append(("does not close the last reply", finished, last))
    if end in last and left_open and end in after_user:
        faults.append(("does not close earlier replies", longer, earlier))
    if (
        after_system.lstrip().startswith(end)
        and earlier.lstrip().startswith(end)
        and end not in after_user
        and model.chat.ending.kind == "token"
        and control_ids(view, after_user)[:1] == control_ids(view, earlier)[1:2] != []
    ):
        faults.append(("does not close a user's turn", longer, after_user))
    twice = ((longer, earlier), (finished, last))
    faults += [("closes a reply twice", chat, written) for chat, written in twice if written.count(end) > 1]
    return (_finding(template, end, *fault) for fault in faults)


def _finding(template: Template, end: str, what: str, chat: Chat, written: str) -> Finding:
    return Finding(
        "warn",
        f"The terminator {end} {what}.",
        key=what,
        input=str(chat),
        request=template.request(chat),
        expected=f"{quote(end)} once",
        actual=excerpt(written),
        labels=("chat", "expected", "after that turn"),
        cause=f"{template} ends turns unevenly, so a model that is trained or prompted "
        f"with it misjudges where one ends.",
        fix=f"in {template}, write {end} once after every turn",
        file=template.file,
    )
