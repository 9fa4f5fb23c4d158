"""The user's own render_chat."""

from collections.abc import Iterator

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check

from ..comparing import other_prompt
from .renders import no_plain_chat

DIFFERS = Kinds("template.user-code").fail(
    "differs",
    "render_chat builds a different prompt than the template.",
    "A model reads what the one writes, and was trained on what the other does.",
    "make both write the format that the model was trained with",
)


@check("template.user-code", Need.USER_CODE, Need.CASES)
def user_code(model: Model, run: Run) -> Iterator[Fault]:
    """Your own `render_chat` builds a prompt, and the one that the template builds if the model has one.

    It takes an OpenAI request body, and returns a string. The other checks of this suite apply their laws to it, and
    in a model without a template every check takes it for the template. To refuse a request, raise `ValueError`.

    Example: a model's Python encoder and its Jinja template write tool results differently.

    Fix: make both write the format that the model was trained with.
    """
    run.one(run.user_code.function("render_chat"))
    code = next(renderer for renderer in model.chat.renderers if renderer.name == "render_chat")
    yield from no_plain_chat(code)
    if model.chat.has_template and code.attempt(Chat(examples.ONE_TURN)):
        yield from other_prompt(DIFFERS, model.chat.cases, code, run, file=code.file)
