"""The usage examples of the model card are requests too."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import listing, quote
from pytest_tokcheck.core.errors import Inapplicable, RenderError, Unusable
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.card_examples import Shown, shown_in
from pytest_tokcheck.template.jinja import GIVEN_VARIABLES

CARD = "README.md"
_CORRECT = "make the template do what the card says, or correct the card"

EXAMPLES = Kinds("template.card")
NO_EFFECT = EXAMPLES.warn(
    "{name}-does-nothing", "The model card passes {name}, and it changes no prompt.", fix=_CORRECT
)
RAISES = EXAMPLES.warn("example-raises", "The template raises on an example of the model card.", "{error}.", _CORRECT)
DROPS = EXAMPLES.warn(
    "example-dropped",
    "The template drops the {role} message of an example of the model card.",
    "It is left out without an error, so the model never sees it.",
    _CORRECT,
    same_as=("template.messages/system-dropped", "template.messages/user-dropped"),
)


@check("template.card", Need.TEMPLATE, Need.PLAIN_CHAT)
def card(model: Model, run: Run) -> Iterator[Fault]:
    """Each chat that the model card's code shows renders, and each switch that it passes changes a prompt.

    The card's code is parsed, and never run.

    Example: the card passes `enable_thinking=False`, and the fine-tune's template no longer reads it.

    Fix: restore that part of the template, or correct the card.
    """
    text = ""
    with suppress(Unusable):  # A card that cannot be read shows nothing.
        text = model.files.folder.text(CARD) if CARD in model.files.folder else ""
    if not (shown := list(shown_in(text))[:40]):
        raise Inapplicable("the model card shows no chat and no argument of the template")
    lines = text.split("\n")
    for each in run.each(shown):
        place = {
            "file": CARD,
            "line": each.line,
            "source": f"{CARD}:{each.line} | {lines[each.line - 1].strip()[:110]}",
        }
        yield from (_chat if each.name == "messages" else _switch)(model, each, place)


def _chat(model: Model, shown: Shown, place: dict[str, Any]) -> Iterator[Fault]:
    marked = [{**message, "content": f"{message['content']} Zq{n}x"} for n, message in enumerate(shown.value)]
    try:
        model.chat.template.render(Chat(shown.value))
    except RenderError as error:
        yield RAISES(error=f"It raises {quote(error.message[:160])}", chat=Chat(shown.value), **place)
        return
    prompt = model.chat.template.attempt(Chat(marked))
    lost = [message["role"] for n, message in enumerate(marked) if prompt and f"Zq{n}x" not in prompt]
    if lost and not model.chat.format.task:
        yield DROPS(role=lost[0], chat=Chat(shown.value), **place)


def _switch(model: Model, shown: Shown, place: dict[str, Any]) -> Iterator[Fault]:
    template, name = model.chat.template, shown.name
    if name in template.syntax.variables:
        if not isinstance(shown.value, bool) or _changes_a_prompt(model, name):
            return
        cause = f"{template} reads it, and writes the same for true and for false."
    elif model.chat.media or model.files.is_bare_template:
        return  # A processor takes arguments of its own.
    else:
        own = sorted(template.syntax.variables - {*GIVEN_VARIABLES, *template.tokens})
        cause = f"{template} has no such variable, and Jinja raises no error." + f" It reads {listing(own)}." * bool(
            own
        )
    yield NO_EFFECT(name=name, cause=cause, **place)


def _changes_a_prompt(model: Model, name: str) -> bool:
    chats = [Chat(examples.ONE_TURN), *model.chat.explored[0].values()]
    return any(
        len(
            {model.chat.template.attempt(replace(chat, arguments={**chat.arguments, name: on})) for on in (True, False)}
        )
        > 1
        for chat in chats
    )
