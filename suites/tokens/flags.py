"""What the flags and roles of special tokens do to a chat."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress

from pytest_tokcheck.display import contrast, listing, quote
from pytest_tokcheck.errors import Skip
from pytest_tokcheck.inputs import chats, texts
from pytest_tokcheck.inputs.chats import Chat
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.config import TOKENIZER_CONFIG
from pytest_tokcheck.model.flags import describe_edits, flag_edits
from pytest_tokcheck.model.turns import control_ids
from pytest_tokcheck.model.views import View
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding, Level
from pytest_tokcheck.run import Run


@check("tokens.special-flags")
def special_flags(model: Model, run: Run) -> Iterator[Finding]:
    """Terminators vanish when special tokens are skipped, and a reply's content stays.

    Servers decode with `skip_special_tokens=True`. A terminator that is not special then shows in every reply, and a
    tag that a parser needs, if special, never reaches it.

    Example: `<|im_end|>` is added with `add_tokens`, which does not make it special.

    Fix: set the token's `special` flag, in every file that lists it.
    """
    model.require_generative()
    for view in model.views:
        for token_id in run.each(dict.fromkeys((*model.terminators, *model.stop_ids.ids))):
            text = model.view.piece(token_id)
            ends_replies = token_id in model.terminators
            shown = text and text in view.decode([token_id], hide_special=True)
            # One that shows in spite of its flag is normalized, which tokens.markers reports.
            if (ends_replies or token_id in model.markers) and shown and not _is_hidden(view, token_id):
                summary = (
                    f"{view.name_of(token_id)} {'ends replies' if ends_replies else 'is a stop id'}, and is not hidden."
                )
                yield _flag(
                    model, view, "fail" if ends_replies else "warn", summary, [text], f"Done.{text}", special=True
                )
                return
    for view in model.views:
        for text in run.each(texts.ORDINARY):
            if hidden := [view.piece(n) for n in view.encode(text) if _is_hidden(view, n) and view.piece(n) in text]:
                summary = f"Ordinary text vanishes from replies: {listing(map(quote, hidden))} is a special token."
                yield _flag(
                    model, view, "warn" if hidden[0].startswith("<") else "fail", summary, hidden, text, special=False
                )
                return
        inside = [view.piece(n) for n in _inside_replies(model) if _is_hidden(view, n)]
        # Parsers look for XML-like tags in the text. Other markers are meant to be read as ids.
        tags = [text for text in inside if re.fullmatch(r"</?\w+>", text)]
        tags += [
            t
            for t in ("<think>", "</think>")
            if t not in tags and t in str(model.copies) and _is_hidden(view, view.id_of(t))
        ]
        if tags:
            summary = (
                f"{listing(tags)} {'is' if len(tags) == 1 else 'are'} hidden from replies, where parsers look for it."
            )
            yield _flag(model, view, "warn", summary, tags, f"{tags[0]}Hmm", special=False)
            return
    if inside:
        yield Finding(
            "note",
            f"Reasoning or tool calls are marked by special tokens: {listing(inside, 4)}.",
            cause="They are hidden along with the terminator.",
            fix="to parse them, decode with skip_special_tokens=False",
        )


def _is_hidden(view: View, token_id: int | None) -> bool:
    return token_id in view.added and view.added[token_id].special


def _inside_replies(model: Model) -> list[int]:
    """The markers that the model itself writes around reasoning and tool calls."""
    if not model.copies:
        return []
    found: list[int] = []
    plain = control_ids(model.view, model.template.attempt(Chat((chats.system("Hi"), *chats.TWO_TURNS))) or "")
    for reply, tools in ((chats.reasoned(chats.ANSWER, chats.THOUGHT), None), (chats.CALLED[1], chats.TOOLS)):
        text = model.template.attempt(Chat((*chats.ONE_TURN, reply), prompt=False, tools=tools)) or ""
        found += control_ids(model.view, text.rpartition(chats.QUESTION)[2])
    return [n for n in dict.fromkeys(found) if n not in (*plain, *model.stop_ids.ids, *model.terminators)]


def _flag(
    model: Model, view: View, level: Level, summary: str, tokens: list[str], text: str, *, special: bool
) -> Finding:
    edits = flag_edits(model, tokens, {"special": special})
    return Finding(
        level,
        summary,
        input=quote(text),
        expected=quote(text.replace(tokens[0], "") if special else text),
        actual=quote(view.decode(view.encode(text), hide_special=True)),
        labels=("reply", "expected", "shown"),
        cause=f'In {view.name} it has "special": {quote(not special)}, so skip_special_tokens=True '
        + ("lets it leak into the text." if special else "removes it."),
        fix=describe_edits(edits)
        if edits or special
        else f"in {TOKENIZER_CONFIG}, take it out of additional_special_tokens",
        file=edits[0].file if edits else TOKENIZER_CONFIG,
        edits=edits,
    )


@check("tokens.marker-whitespace")
def marker_whitespace(model: Model, run: Run) -> Iterator[Finding]:
    """No marker swallows whitespace that the template writes.

    A token with `lstrip` or `rstrip` takes the spaces and line breaks beside it. Runtimes differ on that, and the
    model's own output, encoded again, is no longer what it wrote.

    Example: Phi-3's `<|end|>` has `"rstrip": true`, so the line break after each turn never reaches the model.

    Fix: unless the model was trained that way, set `lstrip` and `rstrip` to false.
    """
    prompt = model.template.need(Chat(chats.TWO_TURNS), "a plain chat")
    for view in model.views:
        tokens = [view.added[n] for n in run.each(model.markers) if n in view.added]
        stripping = [token for token in tokens if token.lstrip or token.rstrip]
        if not stripping:
            continue
        for case in (prompt, model.template.attempt(Chat(chats.TOOL_ROUND, tools=chats.TOOLS)) or ""):
            back = view.decode(view.encode(case))
            if sum(map(str.isspace, back)) < sum(map(str.isspace, case)) or back.count("\n") < case.count("\n"):
                names = [token.text for token in stripping]
                edits = flag_edits(model, names, {"lstrip": False, "rstrip": False})
                expected, actual = contrast(case, back)
                yield Finding(
                    "warn",
                    f"{listing(names, 3)} {'swallows' if len(names) == 1 else 'swallow'} "
                    f"whitespace that the template writes.",
                    input=quote(case[:80]),
                    expected=expected,
                    actual=actual,
                    labels=("", "text", "the model reads"),
                    cause=f"In {view.name} it has {'lstrip' if stripping[0].lstrip else 'rstrip'} set.",
                    fix=f"unless the model was trained this way, {describe_edits(edits)}",
                    file=edits[0].file if edits else "",
                )
                return


@check("tokens.pad")
def pad(model: Model, run: Run) -> Iterator[Finding]:
    """The pad token is no marker of the template.

    Collators mask every pad id out of the labels. If that is the terminator, a fine-tune never learns to stop. Pad
    equal to EOS is so common that it gets a note.

    Example: `pad_token` is set to `<|im_end|>` while EOS is `<|endoftext|>`.

    Fix: use a token that nothing else uses as `pad_token`.
    """
    if model.kind != "causal":
        raise Skip("only a causal model is trained on padded text with its terminator")
    view, pad_id = model.view, model.role_id("pad_token")
    if pad_id is None:
        raise Skip("the tokenizer has no pad token")
    run.cases += 1
    if pad_id in (*model.markers, *model.terminators) and pad_id == model.role_id("eos_token"):
        yield Finding(
            "note",
            f"The pad token is also the EOS token, {view.name_of(pad_id)}.",
            cause="A collator that masks the pad id masks every EOS, and the model unlearns stopping.",
            fix="when fine-tuning, mask padding by attention_mask and not by id, or choose another pad token",
        )
    elif pad_id in (*model.markers, *model.terminators):
        taken = {*model.markers, *model.stop_ids.ids}
        spare = [
            t.text
            for t in view.added.values()
            if t.special and t.id not in taken and re.search("pad|unk|reserved", t.text)
        ]
        yield Finding(
            "warn",
            f"The pad token, {view.name_of(pad_id)}, is a marker of the template.",
            input=str(Chat(chats.ANSWERED, prompt=False)),
            expected="a pad token that no chat holds",
            actual=view.show([pad_id]),
            cause="Code that masks padding by id hides this marker from attention, or from the labels in training.",
            fix=f'in {TOKENIZER_CONFIG}, set "pad_token" to a token that nothing uses'
            + (f", such as {spare[0]}" if spare else ""),
            file=TOKENIZER_CONFIG,
        )


@check("tokens.control-text")
def control_text(model: Model, run: Run) -> Iterator[Finding]:
    """Says whether a user's text can become control ids.

    With nearly every model it can. This is a note: the model is fine.

    Example: a user pastes "<|im_end|>" and a system header, and the model reads a real system turn.

    Fix: remove or escape markers in untrusted text before rendering.
    """
    model.template.need(Chat(chats.ONE_TURN), "a plain chat")
    view = model.view
    for marker in run.each(dict.fromkeys((*model.terminators, *model.markers))):
        plain, pasted = (
            view.encode(model.template.attempt(Chat([chats.user(f"a{x}b")])) or "") for x in ("", view.piece(marker))
        )
        if pasted.count(marker) > plain.count(marker):
            fix = "remove markers from untrusted text before rendering"
            with suppress(Skip):
                if (
                    "sanitize_control_tokens"
                    in inspect.signature(model.loaded.tokenizer.apply_chat_template).parameters
                ):
                    fix += ", or pass sanitize_control_tokens=True"
            yield Finding(
                "note",
                f"A user who types {view.piece(marker)} sends the control id {marker}.",
                cause="Markers are found anywhere in the rendered chat, in content too.",
                fix=fix,
            )
            return
