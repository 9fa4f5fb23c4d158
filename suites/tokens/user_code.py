"""The user's own encode_chat."""

from collections.abc import Iterator

from pytest_tokcheck.config.user_code import describe_failure
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.core.display import common_length
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.tokenizing.views import View, contrast_ids

_SHORT = Chat([examples.user("Beef from Brazil")])
_WITH_SYSTEM = Chat((examples.system(examples.INSTRUCTION), *examples.ONE_TURN))


OWN = Kinds("tokens.user-code")
_ADDS = "It encodes the rendered chat with special tokens on, though the template writes all that belong there."
NO_IDS = OWN.fail("gives-no-ids", "{code} gives no ids.", "It must return the prompt's ids as a list.")
SECOND_BOS = OWN.fail("adds-a-second-bos", "{code} adds a second BOS, {first}.", _ADDS)
ADDS_BOS = OWN.fail("adds-a-bos", "{code} adds a BOS, {first}.", _ADDS)
ADDS_EOS = OWN.fail("ends-the-prompt-with-{last}", "{code} ends the prompt with {last}.", _ADDS)
DROPS_FIRST = OWN.fail(
    "drops-the-first-token", "{code} drops the first token, {due}.", "The prompt must start as it did in training."
)
UNPROMPTED = OWN.fail(
    "has-no-generation-prompt",
    "{code} has no generation prompt.",
    "It leaves out add_generation_prompt=True, so the model continues the user's turn.",
)
STRIPS = OWN.fail(
    "strips-the-prompt", "{code} strips the prompt.", "The whitespace at its end is a part of the generation prompt."
)
CUTS = OWN.fail(
    "cuts-the-prompt",
    "{code} cuts the prompt from {lengths} ids.",
    "It truncates, and the model loses a part of the chat.",
)
OTHER_IDS = OWN.fail(
    "gives-different-ids-for-the-same-text",
    "{code} gives different ids for the same text.",
    "It encodes the chat in parts, or reads special tokens as text.",
)
OTHER_PROMPT = OWN.fail(
    "builds-a-different-prompt",
    "{code} builds a different prompt.",
    "Its text is not what the model's template writes.",
)


@check("tokens.user-code", Need.USER_CODE, Need.PLAIN_CHAT, Need.TOKENIZER, Need.RANDOM_INPUTS)
def user_code(model: Model, run: Run) -> Iterator[Fault]:
    """Your own `encode_chat` gives the ids that the template and the tokenizer give.

    It is tried on fixed chats, the chats of your settings, and random ones.

    Example: `tokenizer(tokenizer.apply_chat_template(messages, tokenize=False))` adds a second BOS, and forgets the
    generation prompt.

    Fix: use `pytest_tokcheck.reference.encode_chat`.
    """
    function, path = run.user_code.function("encode_chat"), run.user_code.path
    view, template = model.tokenizer.loaded, model.chat.renderer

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
) -> Fault:
    view, code = model.tokenizer.loaded, run.user_code
    right, got = outcome
    if isinstance(got, str):
        kind, ids, (expected, actual) = NO_IDS, right, (view.show_near(right), got)
    else:
        kind, ids = _diagnose(view, right, got, unprompted), got or right
        expected, actual = contrast_ids(view, right, view, got)
    return kind(
        code=f"encode_chat in {code.path.name}",
        first=view.name_of(ids[0]),
        last=view.name_of(ids[-1]),
        due=view.name_of(right[0]),
        lengths=f"{len(right):,} to {len(got):,}",
        chat=Chat(messages),
        expected=expected,
        actual=actual,
        fix="use pytest_tokcheck.reference.encode_chat: add_generation_prompt=True, then add_special_tokens=False",
        file=code.path.name,
        line=code.line_of("encode_chat"),
    )


def _diagnose(view: View, right: list[int], got: list[int], unprompted: list[int]) -> Kind:
    if got[1:] in (right, unprompted):
        return SECOND_BOS if got[0] == right[0] else ADDS_BOS
    if got[:-1] == right or got[1:-1] == right:
        return ADDS_EOS
    if got == right[1:]:
        return DROPS_FIRST
    if got == unprompted:
        return UNPROMPTED
    if view.decode(got).strip() == view.decode(right).strip() != view.decode(right):
        return STRIPS
    if len(got) < len(right) and (common_length(got, right) == len(got) or got == right[-len(got) :]):
        return CUTS
    return OTHER_IDS if view.decode(got) == view.decode(right) else OTHER_PROMPT
