"""What stands at the two ends of a prompt."""

from collections.abc import Iterator
from itertools import takewhile

from pytest_tokcheck.display import common_length, quote
from pytest_tokcheck.errors import Skip
from pytest_tokcheck.inputs import chats
from pytest_tokcheck.inputs.chats import Chat
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.views import contrast_ids
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding
from pytest_tokcheck.run import Run
from pytest_tokcheck.user_code import describe_failure, user_function

_SHORT = Chat([chats.user("Beef from Brazil")])
_WITH_SYSTEM = Chat((chats.system(chats.INSTRUCTION), *chats.ONE_TURN))
_NO_SPECIAL_TOKENS = "encode a rendered chat with add_special_tokens=False"


def _listed(ids: list[int]) -> str:
    return str(ids) if len(ids) <= 10 else f"{str(ids[:8])[:-1]}, ...]"


@check("tokens.double-bos")
def double_bos(model: Model, run: Run) -> Iterator[Finding]:
    """A prompt starts with at most one BOS.

    Where the template writes BOS and encoding adds another, the model is fine and a note says how to call it. A
    template or a post-processor that writes two by itself fails.

    Example: Mistral 7B behind TGI counts 1025 tokens for a prompt of 1024, because the server encodes the rendered
    chat with special tokens on.

    Fix: encode a rendered chat with `add_special_tokens=False`; or remove the second BOS from the template.
    """
    for view in model.views:
        start = view.wrapping[0]
        run.cases += 1
        if len(start) > 1 and start[0] == start[1]:
            yield Finding(
                "fail",
                f"Encoding puts {view.name_of(start[0])} before every text twice.",
                input=quote("Hello"),
                actual=view.show_near(view.encode("Hello", special=True)),
                cause=f"The post_processor of {view.name} adds it twice.",
                fix="in tokenizer.json, leave one BOS in the post_processor",
                file="tokenizer.json",
            )
            return
    if not model.copies:
        return
    view = model.view
    starts = {model.role_id("bos_token"), *view.wrapping[0][:1]}
    for chat in run.each((_SHORT, _WITH_SYSTEM, Chat(chats.TWO_TURNS), Chat(chats.ONE_TURN, tools=chats.TOOLS))):
        ids = view.encode(model.template.attempt(chat) or "")
        # SentencePiece can put a space between the two.
        leading = [n for n in takewhile(lambda n: n in starts or not view.piece(n).strip(), ids) if n in starts]
        if len(leading) > 1:
            yield Finding(
                "fail",
                f"The template writes {view.name_of(leading[0])} twice at the start of a prompt.",
                input=str(chat),
                expected=view.show_near(ids[1:], width=5),
                actual=view.show_near(ids, width=5),
                cause=f"{model.template.file} writes a second BOS, which the model never saw in training.",
                fix=f"in {model.template.file}, write the BOS token once",
                file=model.template.file,
            )
            return
    prompt = model.template.need(_SHORT, "a plain chat")
    for view in model.views:
        right, doubled = view.encode(prompt), view.encode(prompt, special=True)
        if view.wrapping[0] and right[:1] == view.wrapping[0][:1]:
            yield Finding(
                "note",
                f"Rendering a chat and then encoding it gives two BOS tokens, {view.name_of(right[0])}.",
                input=str(_SHORT),
                expected=_listed(right),
                actual=_listed(doubled),
                labels=("", "apply_chat_template", "render, then encode"),
                cause="The template writes BOS, and so does encoding with special tokens on.",
                fix=_NO_SPECIAL_TOKENS,
            )
            return


@check("tokens.user-code")
def user_code(model: Model, run: Run) -> Iterator[Finding]:
    """Your own `encode_chat` gives the ids that the template and the tokenizer give.

    It is tried on fixed chats, the chats of your settings, and random ones.

    Example: `tokenizer(tokenizer.apply_chat_template(messages, tokenize=False))` adds a second BOS, and forgets the
    header that asks for a reply.

    Fix: use `pytest_tokcheck.reference.encode_chat`.
    """
    from pytest_tokcheck import strategies

    function, path = user_function(run.options, "encode_chat")
    view, template = model.loaded, model.template
    template.need(_SHORT, "a plain chat")

    def rendered(messages: list[chats.Message], prompt: bool = True) -> list[str]:
        """With the template arguments of the settings and without, since encode_chat is not given them."""
        render = view.tokenizer.apply_chat_template
        try:
            return [
                render(messages, tokenize=False, add_generation_prompt=prompt, **extra)
                for extra in (template.arguments, {})
            ]
        except Exception:
            return []

    def wrong(messages: list[chats.Message]) -> tuple[list[int], list[int] | str] | None:
        right = [each.encode(text) for each in model.views for text in rendered(messages)]
        if not right:
            return None
        try:
            got = function(view.tokenizer, [dict(message) for message in messages])
        except Exception as error:
            return right[0], f"raises {describe_failure(error, path)}"
        if not isinstance(got, list | tuple) or not all(type(item) is int for item in got):
            return right[0], f"returns a {type(got).__name__}, not a list of ids"
        return None if list(got) in right else (right[0], list(got))

    fixed = [_SHORT.messages, _WITH_SYSTEM.messages, chats.TWO_TURNS, [chats.user(" Größe\n🦜 ")], chats.history(400)]
    if not rendered(list(_SHORT.messages)):
        raise Skip("the template needs more than plain messages, which is all that encode_chat is given")
    messages = next(filter(wrong, run.each(map(list, (*fixed, *run.options.chats)))), None)
    messages = messages or run.search(strategies.chats(), wrong)
    if not messages or not (outcome := wrong(messages)):
        return
    right, got = outcome
    if isinstance(got, str):
        harm, cause, evidence = (
            "gives no ids",
            "It must return the prompt's ids as a list.",
            (view.show_near(right), got),
        )
    else:
        harm, cause = _diagnose(model, right, got, view.encode(next(iter(rendered(messages, prompt=False)), "")))
        evidence = contrast_ids(view, right, view, got)
    yield Finding(
        "fail",
        f"encode_chat in {path.name} {harm}.",
        input=str(Chat(messages)),
        expected=evidence[0],
        actual=evidence[1],
        cause=cause,
        fix=f"{_NO_SPECIAL_TOKENS} and add_generation_prompt=True, as pytest_tokcheck.reference.encode_chat does",
        file=path.name,
    )


def _diagnose(model: Model, right: list[int], got: list[int], unprompted: list[int]) -> tuple[str, str]:
    view = model.view
    adds = "It encodes the rendered chat with special tokens on, though the template writes all that belong there."
    if got[1:] in (right, unprompted):
        return f"adds {'a second BOS' if got[0] == right[0] else 'a BOS'}, {view.name_of(got[0])}", adds
    if got[:-1] == right or got[1:-1] == right:
        return f"ends the prompt with {view.name_of(got[-1])}", adds
    if got == right[1:]:
        return f"drops the first token, {view.name_of(right[0])}", "The prompt must start as it did in training."
    if got == unprompted:
        return (
            "does not ask for a reply",
            "It leaves out add_generation_prompt=True, so the model continues the user's turn.",
        )
    if len(got) < len(right) and (common_length(got, right) == len(got) or got == right[-len(got) :]):
        return (
            f"cuts the prompt from {len(right):,} to {len(got):,} ids",
            "It truncates, and the model loses a part of the chat.",
        )
    if view.decode(got) == view.decode(right):
        return "gives other ids for the same text", "It encodes the chat in parts, or reads markers as text."
    return "builds another prompt", "Its text is not what the model's template writes."
