"""The user's own encode_chat."""

from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.views import contrast_ids
from pytest_tokcheck.config.user_code import describe_failure
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.core.display import common_length
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run

_SHORT = Chat([examples.user("Beef from Brazil")])
_WITH_SYSTEM = Chat((examples.system(examples.INSTRUCTION), *examples.ONE_TURN))


@check("tokens.user-code", Need.USER_CODE, Need.PLAIN_CHAT, Need.TOKENIZER, Need.RANDOM_INPUTS)
def user_code(model: Model, run: Run) -> Iterator[Finding]:
    """Your own `encode_chat` gives the ids that the template and the tokenizer give.

    It is tried on fixed chats, the chats of your settings, and random ones.

    Example: `tokenizer(tokenizer.apply_chat_template(messages, tokenize=False))` adds a second BOS, and forgets the
    generation prompt.

    Fix: use `pytest_tokcheck.reference.encode_chat`.
    """
    function, path = run.user_code.function("encode_chat"), run.user_code.path
    view, template = model.tokenizer.loaded, model.chat.template

    def rendered(messages: list[Message], *, add_generation_prompt: bool = True) -> list[str]:
        """With the template arguments of the settings and without, since encode_chat is not given them."""
        render = view.tokenizer.apply_chat_template
        try:
            return [
                render(messages, tokenize=False, add_generation_prompt=add_generation_prompt, **extra)
                for extra in (template.arguments, {})
            ]
        except Exception:
            return []

    def wrong(messages: list[Message]) -> tuple[list[int], list[int] | str] | None:
        right = [each.encode(text) for each in model.tokenizer.views for text in rendered(messages)]
        if not right:
            return None
        try:
            got = function(view.tokenizer, [dict(message) for message in messages])
        except Exception as error:
            return right[0], f"raises {describe_failure(error, path)}"
        got = got.tolist() if hasattr(got, "tolist") else got
        if not isinstance(got, list | tuple) or not all(type(item) is int for item in got):
            return right[0], f"returns a {type(got).__name__}, not a list of ids"
        return None if list(got) in right else (right[0], list(got))

    fixed = [
        _SHORT.messages,
        _WITH_SYSTEM.messages,
        examples.TWO_TURNS,
        [examples.user(" Größe\n🦜 ")],
        examples.history(400),
    ]
    if not rendered(list(_SHORT.messages)):
        raise Skip("the template needs more than plain messages, which is all that encode_chat is given")
    failing = list(filter(wrong, run.each(map(list, (*fixed, *(chat.messages for chat in run.options.chats)))))) or [
        run.search_chats(wrong) or []
    ]
    for messages in failing:
        if messages and (outcome := wrong(messages)):
            unprompted = view.encode(next(iter(rendered(messages, add_generation_prompt=False)), ""))
            yield _finding(model, run, messages, outcome, unprompted)


def _finding(
    model: Model, run: Run, messages: list[Message], outcome: tuple[list[int], list[int] | str], unprompted: list[int]
) -> Finding:
    view, template, path = model.tokenizer.loaded, model.chat.template, run.user_code.path
    right, got = outcome
    if isinstance(got, str):
        harm, cause, evidence = (
            "gives no ids",
            "It must return the prompt's ids as a list.",
            (view.show_near(right), got),
        )
    else:
        harm, cause = _diagnose(model, right, got, unprompted)
        evidence = contrast_ids(view, right, view, got)
    return Finding(
        "fail",
        f"encode_chat in {path.name} {harm}.",
        key=harm.partition(",")[0].partition(" from ")[0],
        input=str(Chat(messages)),
        request=template.request(Chat(messages)),
        expected=evidence[0],
        actual=evidence[1],
        cause=cause,
        fix="use pytest_tokcheck.reference.encode_chat: add_generation_prompt=True, then add_special_tokens=False",
        file=path.name,
        line=run.user_code.line_of("encode_chat"),
    )


def _diagnose(model: Model, right: list[int], got: list[int], unprompted: list[int]) -> tuple[str, str]:
    view = model.tokenizer.view
    adds = "It encodes the rendered chat with special tokens on, though the template writes all that belong there."
    if got[1:] in (right, unprompted):
        return f"adds {'a second BOS' if got[0] == right[0] else 'a BOS'}, {view.name_of(got[0])}", adds
    if got[:-1] == right or got[1:-1] == right:
        return f"ends the prompt with {view.name_of(got[-1])}", adds
    if got == right[1:]:
        return f"drops the first token, {view.name_of(right[0])}", "The prompt must start as it did in training."
    if got == unprompted:
        return (
            "has no generation prompt",
            "It leaves out add_generation_prompt=True, so the model continues the user's turn.",
        )
    if view.decode(got).strip() == view.decode(right).strip() != view.decode(right):
        return "strips the prompt", "The whitespace at its end is a part of the generation prompt."
    if len(got) < len(right) and (common_length(got, right) == len(got) or got == right[-len(got) :]):
        return (
            f"cuts the prompt from {len(right):,} to {len(got):,} ids",
            "It truncates, and the model loses a part of the chat.",
        )
    if view.decode(got) == view.decode(right):
        return "gives different ids for the same text", "It encodes the chat in parts, or reads special tokens as text."
    return "builds a different prompt", "Its text is not what the model's template writes."
