"""What the flags and roles of special tokens do to a chat."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import contrast, listing, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip, Unusable
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.model.turns import control_ids
from pytest_tokcheck.observing.token_flags import describe_edits, flag_edits
from pytest_tokcheck.tokenizing.views import View

_PART_OF_A_REPLY = re.compile(r"(?i)think|thought|reason|reflect|answer|solution|final|summary|^<output>")


FLAGS = Kinds("tokens.special-flags")
END_SHOWN = FLAGS.fail("end-of-turn-shown", "{token} ends replies, and is not hidden.")
END_SHOWN_BY_FILE = FLAGS.warn(
    "end-of-turn-shown-by-the-file", "{token} ends replies, and is not hidden by {view} alone."
)
STOP_SHOWN = FLAGS.warn("stop-id-{id}-shown", "{token} is a stop id, and is not hidden.")
STOP_SHOWN_BY_FILE = FLAGS.warn(
    "stop-id-{id}-shown-by-the-file", "{token} is a stop id, and is not hidden by {view} alone."
)
TEXT_HIDDEN = FLAGS.fail("text-hidden", "Ordinary text vanishes from replies: {token} is a special token.")
MARKUP_HIDDEN = FLAGS.warn("markup-hidden", TEXT_HIDDEN.summary)
TAGS_HIDDEN = FLAGS.warn("tags-hidden", "{token} hidden from replies, where parsers look for it.")
NEEDED_BY_PARSERS = FLAGS.note("needed-by-parsers", "Reasoning or tool calls are marked by special tokens: {tokens}.")


@check("tokens.special-flags", Need.GENERATIVE, Need.TOKENS)
def special_flags(model: Model, run: Run) -> Iterator[Fault]:
    """End-of-turn tokens vanish when special tokens are skipped, and a reply's content stays.

    Servers decode with `skip_special_tokens=True`. An end-of-turn token that is not special then shows in every reply,
    and a tag that a parser needs, if special, never reaches it. An end-of-turn token that only tokenizer.json shows
    warns.

    Example: `<|im_end|>` is added with `add_tokens`, which does not make it special.

    Fix: set the token's `special` flag, in every file that lists it.
    """
    for view in model.tokenizer.views:
        for token_id in run.each(dict.fromkeys((*model.stops.end_of_turn_ids, *model.stops.ids))):
            text = model.tokenizer.view.piece(token_id)
            ends_replies = token_id in model.stops.end_of_turn_ids
            shown = text and text in view.decode([token_id], hide_special=True)
            # One that shows in spite of its flag is normalized, which tokens.markers reports.
            if (ends_replies or token_id in model.chat.control_ids) and shown and not _is_hidden(view, token_id):
                kind = END_SHOWN if ends_replies else STOP_SHOWN
                if _only_the_file_shows(model, token_id):
                    kind = END_SHOWN_BY_FILE if ends_replies else STOP_SHOWN_BY_FILE
                yield _flag(model, view, kind, view.name_of(token_id), [text], f"Done.{text}", special=True)
    for view in model.tokenizer.views:
        for text in run.each(texts.ORDINARY):
            if hidden := [view.piece(n) for n in view.encode(text) if _is_hidden(view, n) and view.piece(n) in text]:
                kind = MARKUP_HIDDEN if hidden[0].startswith("<") else TEXT_HIDDEN
                hidden = list(dict.fromkeys((*hidden, *_hidden_by_the_file_alone(model, view))))
                yield _flag(model, view, kind, listing(map(quote, hidden), 4), hidden, text, special=False)
        inside = [view.piece(n) for n in _inside_replies(model) if _is_hidden(view, n)]
        # Parsers look for XML-like tags in the text. Other special tokens are meant to be read as ids.
        tags = [text for text in inside if re.fullmatch(r"</?\w+>", text)]
        tags += [
            t
            for t in ("<think>", "</think>")
            if t not in tags and t in str(model.files.templates) and _is_hidden(view, view.id_of(t))
        ]
        tags += [tag for tag in _content_tags(model, view) if tag not in tags]
        if tags:
            named = f"{listing(tags)} {'is' if len(tags) == 1 else 'are'}"
            yield _flag(model, view, TAGS_HIDDEN, named, tags, f"{tags[0]}Hmm", special=False)
    if inside and not tags:
        yield NEEDED_BY_PARSERS(
            tokens=listing(inside, 4),
            cause="They are hidden along with the end-of-turn token.",
            fix="to parse them, decode with skip_special_tokens=False",
        )


def _hidden_by_the_file_alone(model: Model, view: View) -> list[str]:
    of_the_format = (*model.chat.control_ids, *model.stops.ids)
    hidden = [token for token in view.added.values() if token.special and token.id not in of_the_format]
    return [token.text for token in hidden if not _is_hidden(model.tokenizer.view, token.id)]


def _only_the_file_shows(model: Model, token_id: int) -> bool:
    declared = (model.config.read(TOKENIZER_CONFIG).get("added_tokens_decoder") or {}).get(str(token_id))
    return _is_hidden(model.tokenizer.view, token_id) and not (
        isinstance(declared, dict) and not declared.get("special")
    )


def _content_tags(model: Model, view: View) -> list[str]:
    """Special pairs such as <output> and </output> that are named as parts of a reply, or that the base lacks."""
    special = {token.text: token.id for token in view.added.values() if token.special}
    of_the_format = {*model.chat.control_ids, *model.stops.ids, model.tokenizer.special_id("eos_token")}
    pairs = [(f"<{text[2:]}", text) for text in special if re.fullmatch(r"</\w+>", text) and f"<{text[2:]}" in special]
    pairs = [pair for pair in pairs if of_the_format.isdisjoint(map(special.get, pair))]
    return [tag for pair in pairs if _PART_OF_A_REPLY.search(pair[0]) or _is_new(model, pair[0]) for tag in pair]


def _is_new(model: Model, token: str) -> bool:
    try:
        return model.base.tokenizer.view.id_of(token) is None and not model.chat.media
    except (Skip, Unusable):
        return False


def _is_hidden(view: View, token_id: int | None) -> bool:
    return token_id in view.added and view.added[token_id].special


def _inside_replies(model: Model) -> list[int]:
    """The special tokens that the model itself writes around reasoning and tool calls."""
    if not model.chat.exists:
        return []
    found: list[int] = []
    chats = (Chat((*opening, *examples.TWO_TURNS)) for opening in ((), (examples.system("Hi"),)))  # It may refuse one.
    plain = control_ids(model.tokenizer.view, "".join(model.chat.renderer.attempt(chat) or "" for chat in chats))
    for reply, tools in (
        (examples.reasoned(examples.ANSWER, examples.THOUGHT), None),
        (examples.CALLED[1], examples.TOOLS),
    ):
        text = (
            model.chat.renderer.attempt(Chat((*examples.ONE_TURN, reply), add_generation_prompt=False, tools=tools))
            or ""
        )
        found += control_ids(model.tokenizer.view, text.rpartition(examples.QUESTION)[2])
    return [n for n in dict.fromkeys(found) if n not in (*plain, *model.stops.ids, *model.stops.end_of_turn_ids)]


def _flag(model: Model, view: View, kind: Kind, named: str, tokens: list[str], text: str, *, special: bool) -> Fault:
    edits = flag_edits(model, tokens, {"special": special})
    return kind(
        token=named,
        id=view.id_of(tokens[0]),
        view=view.name,
        input=quote(text),
        expected=quote(text.replace(tokens[0], "") if special else text),
        actual=quote(view.decode(view.encode(text), hide_special=True)),
        labels=("reply", "expected", "shown"),
        cause=(
            f'In {view.name} it has "special": {quote(not special)}, so skip_special_tokens=True '
            + ("lets it leak into the text." if special else "removes it.")
        ),
        fix=(
            describe_edits(edits)
            if edits or special
            else f"in {TOKENIZER_CONFIG}, take it out of additional_special_tokens"
        ),
        file=edits[0].file if edits else TOKENIZER_CONFIG,
        edits=edits,
    )


STRIPS = Kinds("tokens.marker-whitespace").warn("stripped", "{tokens_swallow} whitespace that the template writes.")


@check("tokens.marker-whitespace", Need.PLAIN_CHAT, Need.TOKENIZER)
def role_token_whitespace(model: Model, run: Run) -> Iterator[Fault]:
    """No special token swallows whitespace that the template writes.

    A token with `lstrip` or `rstrip` takes the spaces and line breaks beside it. Runtimes differ on that, and the
    model's own output, encoded again, is no longer what it wrote.

    Example: Phi-3's `<|end|>` has `"rstrip": true`, so the line break after each turn never reaches the model.

    Fix: unless the model was trained that way, set `lstrip` and `rstrip` to false.
    """
    prompt = model.chat.renderer.need(Chat(examples.TWO_TURNS), "a plain chat")
    for view in model.tokenizer.views:
        tokens = [view.added[n] for n in run.each(model.chat.control_ids) if n in view.added]
        stripping = [token for token in tokens if token.lstrip or token.rstrip]
        if not stripping:
            continue
        for case in (prompt, model.chat.renderer.attempt(Chat(examples.TOOL_ROUND, tools=examples.TOOLS)) or ""):
            back = view.decode(view.encode(case))
            if sum(map(str.isspace, back)) < sum(map(str.isspace, case)) or back.count("\n") < case.count("\n"):
                names = [token.text for token in stripping]
                edits = flag_edits(model, names, {"lstrip": False, "rstrip": False})
                expected, actual = contrast(case, back)
                yield STRIPS(
                    tokens_swallow=f"{listing(names, 3)} {'swallows' if len(names) == 1 else 'swallow'}",
                    input=quote(case[:80]),
                    expected=expected,
                    actual=actual,
                    labels=("", "text", "the model reads"),
                    cause=f"In {view.name} it has {'lstrip' if stripping[0].lstrip else 'rstrip'} set.",
                    fix=f"unless the model was trained this way, {describe_edits(edits)}",
                    file=edits[0].file if edits else "",
                )
                return


PAD = Kinds("tokens.pad")
PAD_IN_TEMPLATE = PAD.warn("in-template", "The pad token, {token}, is a special token of the template.")
PAD_IS_EOS = PAD.note("is-eos", "The pad token is also the EOS token, {token}.")


@check("tokens.pad", Need.TOKENS)
def pad(model: Model, run: Run) -> Iterator[Fault]:
    """The pad token is no special token of the template.

    Collators mask every pad id out of the labels. If that is the end-of-turn token, a fine-tune never learns to stop.
    Pad equal to EOS is so common that it gets a note.

    Example: `pad_token` is set to `<|im_end|>` while EOS is `<|endoftext|>`.

    Fix: use a token that nothing else uses as `pad_token`.
    """
    if model.kind != "causal":
        raise Inapplicable("only a causal model is trained on padded text with its end-of-turn token")
    view, pad_id = model.tokenizer.view, model.tokenizer.special_id("pad_token")
    if pad_id is None:
        raise Inapplicable("the tokenizer has no pad token")
    run.one(pad_id)
    if pad_id in (*model.chat.control_ids, *model.stops.end_of_turn_ids) and pad_id == model.tokenizer.special_id(
        "eos_token"
    ):
        yield PAD_IS_EOS(
            token=view.name_of(pad_id),
            cause="A collator that masks the pad id masks every EOS, and the model unlearns stopping.",
            fix="when fine-tuning, mask padding by attention_mask and not by id, or choose another pad token",
        )
    elif pad_id in (*model.chat.control_ids, *model.stops.end_of_turn_ids):
        taken = {*model.chat.control_ids, *model.stops.ids}
        spare = [
            t.text
            for t in view.added.values()
            if t.special and t.id not in taken and re.search("pad|unk|reserved", t.text)
        ]
        yield PAD_IN_TEMPLATE(
            token=view.name_of(pad_id),
            chat=Chat(examples.ANSWERED, add_generation_prompt=False),
            expected="a pad token that no chat holds",
            actual=view.show([pad_id]),
            cause=(
                "Code that masks padding by id hides this special token from attention, or from the labels in training."
            ),
            fix=(
                f'in {TOKENIZER_CONFIG}, set "pad_token" to a token that nothing uses'
                + (f", such as {spare[0]}" if spare else "")
            ),
            file=TOKENIZER_CONFIG,
        )


TYPED = Kinds("tokens.control-text").note(
    "reaches-the-model", "A user who types {token} sends the special token's id {id}."
)


@check("tokens.control-text", Need.PLAIN_CHAT, Need.TOKENS)
def control_text(model: Model, run: Run) -> Iterator[Fault]:
    """Says whether a user's text can become control ids.

    With nearly every model it can. This is a note: the model is fine.

    Example: a user pastes "<|im_end|>" and a system header, and the model reads a real system turn.

    Fix: remove or escape special tokens in untrusted text before rendering.
    """
    view = model.tokenizer.view
    for role_token in run.each(dict.fromkeys((*model.stops.end_of_turn_ids, *model.chat.control_ids))):
        plain, pasted = (
            view.encode(model.chat.renderer.attempt(Chat([examples.user(f"a{x}b")])) or "")
            for x in ("", view.piece(role_token))
        )
        if pasted.count(role_token) > plain.count(role_token):
            fix = "remove special tokens from untrusted text before rendering"
            with suppress(Skip):
                if (
                    "sanitize_control_tokens"
                    in inspect.signature(model.tokenizer.loaded.tokenizer.apply_chat_template).parameters
                ):
                    fix += ", or pass sanitize_control_tokens=True"
            yield TYPED(
                token=view.piece(role_token),
                id=role_token,
                cause="Special tokens are found anywhere in the rendered chat, in content too.",
                fix=fix,
            )
            return
