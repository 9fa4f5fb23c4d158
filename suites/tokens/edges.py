"""What stands at the two ends of a prompt."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.observing.format_scores import PLAIN
from pytest_tokcheck.observing.likelihood import Preference, preference
from pytest_tokcheck.tokenizing.views import RAW, steps

_SHORT = Chat([examples.user("Beef from Brazil")])
_WITH_SYSTEM = Chat((examples.system(examples.INSTRUCTION), *examples.ONE_TURN))
_NO_SPECIAL_TOKENS = "encode a rendered chat with add_special_tokens=False"


def _listed(ids: list[int]) -> str:
    return str(ids) if len(ids) <= 10 else f"{str(ids[:8])[:-1]}, ...]"


DOUBLE = Kinds("tokens.double-bos")
ENCODING_DOUBLES = DOUBLE.fail("post-processor", "Encoding puts {token} before every text twice.")
TEMPLATE_DOUBLES = DOUBLE.fail("template", "The template writes {token} twice at the start of a prompt.")
BOTH_ADD = DOUBLE.note(
    "render-then-encode", "Rendering a chat and then encoding it gives two BOS tokens, {token}.", urgent=True
)


@check("tokens.double-bos", Need.TOKENS)
def double_bos(model: Model, run: Run) -> Iterator[Fault]:
    """A prompt starts with at most one BOS.

    Where the template writes BOS and encoding adds another, the model is fine and a note says how to call it. A
    template or a post-processor that writes two by itself fails.

    Example: Mistral 7B behind TGI counts 1025 tokens for a prompt of 1024, because the server encodes the rendered
    chat with special tokens on.

    Fix: encode a rendered chat with `add_special_tokens=False`; or remove the second BOS from the template.
    """
    for view in run.each(model.tokenizer.views):
        start = view.wrapping[0]
        if len(start) > 1 and start[0] == start[1]:
            yield ENCODING_DOUBLES(
                token=view.name_of(start[0]),
                input=quote("Hello"),
                actual=view.show_near(view.encode("Hello", special=True)),
                cause=f"The post_processor of {view.name} adds it twice.",
                fix="in tokenizer.json, leave one BOS in the post_processor",
                file="tokenizer.json",
            )
    if not model.chat.exists:
        return
    view = model.tokenizer.view
    starts = {model.tokenizer.special_id("bos_token"), *view.wrapping[0][:1]}
    for chat in run.each(
        (_SHORT, _WITH_SYSTEM, Chat(examples.TWO_TURNS), Chat(examples.ONE_TURN, tools=examples.TOOLS))
    ):
        ids = view.encode(model.chat.renderer.attempt(chat) or "")
        # SentencePiece can put a space between the two.
        leading = [n for n in takewhile(lambda n: n in starts or not view.piece(n).strip(), ids) if n in starts]
        if len(leading) > 1:
            yield TEMPLATE_DOUBLES(
                token=view.name_of(leading[0]),
                chat=chat,
                expected=view.show_near(ids[1:], width=5),
                actual=view.show_near(ids, width=5),
                cause=f"{model.chat.renderer} writes a second BOS, which the model never saw in training.",
                fix=f"in {model.chat.renderer}, write the BOS token once",
                file=model.chat.renderer.file,
            )
            return
    prompt = model.chat.renderer.need(_SHORT, "a plain chat")
    for view in model.tokenizer.views:
        right, doubled = view.encode(prompt), view.encode(prompt, special=True)
        if view.wrapping[0] and right[:1] == view.wrapping[0][:1]:
            yield BOTH_ADD(
                token=view.name_of(right[0]),
                chat=_SHORT,
                expected=_listed(right),
                actual=_listed(doubled),
                labels=("", "apply_chat_template", "render, then encode"),
                cause="The template writes BOS, and so does encoding with special tokens on.",
                fix=_NO_SPECIAL_TOKENS,
            )
            return


MISSING = Kinds("tokens.missing-bos")
FLAG_DISAGREES = MISSING.warn("flag-disagrees", "add_bos_token is {flag}, but tokenizer.json {does} BOS.")
WRONG_BOS = MISSING.fail("wrong-bos-token", "Plain text starts with {token}, and bos_token is {bos}.")
BOS_UNSET = MISSING.warn("bos-token-unset", "Plain text starts with {token}, and bos_token is not set.")
NOT_IN_CHATS = MISSING.warn("not-in-chats", "Plain text starts with the BOS token {token}, and a chat does not.")


@check("tokens.missing-bos", Need.TOKENIZER, Need.SECOND_OPINION)
def missing_bos(model: Model, run: Run) -> Iterator[Fault]:
    """If plain text starts with BOS, so does a chat; and `add_bos_token` agrees with the post-processor.

    Where they differ, whether the model gets its BOS depends on who encodes the prompt.

    Example: Zephyr's template writes no BOS, so `apply_chat_template` gives none and llama.cpp adds one.

    Fix: start the template with `{{ bos_token }}`, or make the flag and the post-processor agree.
    """
    if model.kind not in ("causal", "unknown"):
        raise Inapplicable("only a causal model starts with BOS")
    flag, bos = model.config.read(TOKENIZER_CONFIG).get("add_bos_token"), model.tokenizer.special_id("bos_token")
    view = run.one(model.tokenizer.views[-1])
    start = view.wrapping[0]
    if isinstance(flag, bool) and bos is not None and model.tokenizer.raw and flag != bool(start):
        side = _wants_bos(model, run, [bos])
        goal = ("add BOS" if side.is_for_first else "add no BOS") if side else "say what the model was trained with"
        yield FLAG_DISAGREES(
            flag=quote(flag),
            does="adds" if start else "adds no",
            input=quote("Hello"),
            expected=view.show([bos] * flag + view.encode("Hello")),
            actual=view.show(view.encode("Hello", special=True)),
            labels=("input", "by the flag", RAW),
            cause=(
                "transformers 5 follows the post_processor. llama.cpp, and some classes of transformers 4, "
                f"follow the flag.{_verdict(side)}"
            ),
            fix=(f"make add_bos_token in {TOKENIZER_CONFIG} and the post_processor of {RAW} {goal}"),
            file=TOKENIZER_CONFIG,
        )
    if start and model.chat.exists and bos != start[0] and "bos_token" in model.chat.renderer.source.variables:
        edit = Edit(TOKENIZER_CONFIG, ("bos_token",), view.piece(start[0]))
        yield (BOS_UNSET if bos is None else WRONG_BOS)(
            token=view.name_of(start[0]),
            bos=bos is not None and view.name_of(bos),
            chat=_SHORT,
            expected=view.show(start),
            actual=view.show_near(view.encode(model.chat.renderer.attempt(_SHORT) or ""), width=4),
            cause="The template writes bos_token, so chats start without the right BOS.",
            fix=edit,
        )
    elif start and model.chat.exists:
        for chat in run.each((_SHORT, _WITH_SYSTEM, Chat(examples.ONE_TURN, tools=examples.TOOLS))):
            ids = view.encode(model.chat.renderer.attempt(chat) or "")
            if ids and start[0] not in ids[:3]:
                side, fix = _wants_bos(model, run, start), f"start {model.chat.renderer} with {{{{ bos_token }}}}"
                if side and not side.is_for_first:
                    fix = "keep the template, and encode its prompts with add_special_tokens=False"
                yield NOT_IN_CHATS(
                    token=view.name_of(start[0]),
                    same_as=("tokens.missing-bos/flag-disagrees",),
                    chat=chat,
                    expected=view.show_near(start + ids, width=4),
                    actual=view.show_near(ids, width=4),
                    cause=(
                        f"{model.chat.renderer} writes no BOS. apply_chat_template adds none, "
                        f"and runtimes that encode the text add one.{_verdict(side)}"
                    ),
                    fix=fix if side else f"if the model was trained with BOS, {fix}",
                    file=model.chat.renderer.file,
                )
                return


def _wants_bos(model: Model, run: Run, bos: list[int]) -> Preference | None:
    """By the answers to a few questions, with BOS before the prompt and without."""
    view, pairs, lengths = model.tokenizer.view, [], []
    with suppress(Skip):
        for question, answer in PLAIN:
            prompt, reply = model.chat.prompt_ids(question), view.encode(answer)
            ids = [*(prompt[1:] if prompt[:1] == bos else prompt), *reply]
            pairs.append((bos + ids, ids))
            lengths.append(len(reply))
    return preference(model, pairs, run.front.progress, last=lengths)


def _verdict(side: Preference | None) -> str:
    return f" The weights want {'it' if side.is_for_first else 'none'}: replies are then {side}." if side else ""


EXTRA = Kinds("tokens.extra-eos")
ENCODING_APPENDS = EXTRA.fail("encoding", "Encoding puts EOS after every prompt.")
FLAG_APPENDS = EXTRA.warn(
    "flag", "Under transformers 4, encoding puts EOS after every prompt.", runtimes=("transformers-4", "llamacpp")
)
TEMPLATE_APPENDS = EXTRA.fail("template", "The prompt ends in {token}, where the reply should begin.")


@check("tokens.extra-eos", Need.TOKENS)
def extra_eos(model: Model, run: Run) -> Iterator[Fault]:
    """A causal model's prompt does not end in a stop id.

    After EOS the model starts a new document, and ignores the prompt. Encoders and T5 end every input so, by design.

    Example: `add_eos_token` is turned on for training, and saved with the fine-tune.

    Fix: turn `add_eos_token` off, and take EOS out of the post-processor.
    """
    if model.kind != "causal":
        raise Inapplicable("only a causal model continues its prompt")
    ends = {*model.stops.ids, *model.stops.end_of_turn_ids, model.tokenizer.special_id("eos_token")}
    flag = model.config.read(TOKENIZER_CONFIG).get("add_eos_token") is True
    edit = Edit(TOKENIZER_CONFIG, ("add_eos_token",), False)
    adding = [view for view in run.each(model.tokenizer.views) if set(view.wrapping[1]) & ends]
    if adding or flag:
        view, in_file = (adding or model.tokenizer.views)[-1], model.tokenizer.raw in adding
        yield (ENCODING_APPENDS if adding else FLAG_APPENDS)(
            input=quote("Hello"),
            expected=view.show(view.wrapping[0] + view.encode("Hello")),
            actual=view.show(view.encode("Hello", special=True)) if adding else '"add_eos_token": true',
            cause=(
                f"{f'The post_processor of {RAW}' if in_file else f'add_eos_token in {TOKENIZER_CONFIG}'} "
                f"appends it, so the model starts a new document."
            ),
            fix=(
                "unless it is an embedder that pools that token, " * (not model.chat.exists)
                + "; ".join(
                    [f"in {RAW}, take EOS out of the post_processor"] * in_file + [str(edit)] * (flag or not in_file)
                )
            ),
            file=RAW if in_file else TOKENIZER_CONFIG,
            edits=(
                (
                    *([Edit(RAW, ("post_processor",), _without_end(view.spec("post_processor")))] if in_file else []),
                    *[edit] * flag,
                )
                * (model.chat.exists or not adding)
            ),
        )
    if model.chat.exists:
        view, template = model.tokenizer.view, model.chat.renderer
        prompt, whole = (
            template.need(run.one(_SHORT), "a plain chat").rstrip(),
            template.attempt(Chat((*_SHORT.messages, examples.assistant(examples.ANSWER)))),
        )
        last = next(
            (
                n
                for n in (*model.stops.end_of_turn_ids, model.tokenizer.special_id("eos_token"))
                if n is not None and prompt.endswith(view.piece(n))
            ),
            None,
        )
        if last is not None and whole and not whole.startswith(prompt):
            yield TEMPLATE_APPENDS(
                token=view.name_of(last),
                chat=_SHORT,
                actual=view.show_near(view.encode(prompt), len(view.encode(prompt)), 5),
                labels=("chat", "", "the prompt ends"),
                cause=f"{template} appends EOS even with add_generation_prompt, so the model starts a new document.",
                fix=f"in {template}, write it only after a finished reply",
                file=template.file,
            )


def _without_end(spec: Any) -> Any:
    """A post-processor whose template for one text stops at the text."""
    for step in steps(spec):
        if step["type"] == "TemplateProcessing":
            while "SpecialToken" in step["single"][-1]:
                step["single"].pop()
    return spec
