"""Did a fine-tune, merge or quantization change anything, and does it matter?"""

from collections.abc import Iterator, Sequence

from pytest_tokcheck.comparison import differences, one_by_one, shortest, vocabulary_changes
from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.core.display import common_length, contrast, count, excerpt, listing, quote, ranges
from pytest_tokcheck.core.errors import Inapplicable, Skip, Unusable
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.observing.token_flags import describe_edits, flag_edits
from pytest_tokcheck.tokenizing.views import RAW, View, contrast_ids, steps

_UNLESS_TRAINED = "unless the model was trained with this change"
_RESTORE = "copy the tokenizer's files from the base"


def _base(model: Model) -> Model:
    base = model.base
    try:
        base.require_intact()
    except Unusable as damage:
        raise Skip(f"the base {base.source.label} cannot be read: {damage}") from None
    return base


def _comparable(model: Model) -> Model:
    """A card also names the teacher of a distilled model, or one part of a multimodal one."""
    base = _base(model)
    if (
        not isinstance(model.options.base, Source)
        and not model.files.is_adapter
        and _overlap(model.tokenizer.view, base.tokenizer.view) < 0.5
    ):
        raise Skip(
            f"the card names {base.source.label}, which has a different vocabulary: to compare, pass --tokcheck-base"
        )
    return base


def _overlap(view: View, other: View) -> float:
    return len(view.vocabulary.keys() & other.vocabulary.keys()) / max(len(other.vocabulary), len(view.vocabulary))


VOCABULARY = Kinds("base.vocabulary")
USED_IDS = VOCABULARY.fail("used-ids-differ", "{some} of the base {name} another token here: {ids}.")
UNUSED_IDS = VOCABULARY.warn("unused-ids-differ", USED_IDS.summary)


@check("base.vocabulary", Need.BASE, Need.VOCABULARY)
def vocabulary(model: Model, run: Run) -> Iterator[Fault]:
    """Each id that the model shares with its base names the same token.

    The weights know ids, not tokens. New tokens at the end, and new names for unused special tokens, are fine.

    Example: a token is inserted in the middle, and every later one moves to its neighbour's row.

    Fix: restore the base's vocabulary, and add new tokens at its end.
    """
    base = _comparable(model)
    for view, theirs in zip(reversed(model.tokenizer.views), reversed(base.tokenizer.views), strict=False):
        run.batch(theirs.vocabulary)
        ours = view.vocabulary
        moved, gone, _ = vocabulary_changes(theirs.vocabulary, ours)
        # A special token that only gets another name keeps its row.
        changed = sorted(moved + [(n, token) for n, token in gone if n not in theirs.added or view.token(n) is None])
        if not changed:
            continue
        everyday = {n for ids in theirs.encode_all(texts.ORDINARY) for n in ids} | {
            *model.chat.control_ids,
            *base.chat.control_ids,
            *base.stops.ids,
        }
        harmful = [(n, token) for n, token in changed if n in everyday or ours.get(token) in model.chat.control_ids]
        token_id, token = (harmful or changed)[0]
        in_use = harmful or any(n not in theirs.added for n, _ in changed)
        yield (USED_IDS if in_use else UNUSED_IDS)(
            some=count(len(changed), "id"),
            name="names" if len(changed) == 1 else "name",
            ids=ranges(n for n, _ in changed),
            input=f"id {token_id}",
            expected=theirs.show([token_id]),
            actual=view.show([token_id]) + (f"; the base's token is now {ours[token]}" if token in ours else ""),
            labels=("input", "base", "this model"),
            cause=(
                f"The vocabulary in {view.name} was renumbered or lost tokens, "
                f"so the weights read different tokens than were sent."
            ),
            fix=f"{_UNLESS_TRAINED}, {_RESTORE}",
            file=RAW,
        )
        return


IDS = Kinds("base.ids")
ORDINARY_DIFFERS = IDS.fail("ordinary-text-{step}", "Ordinary text {differs} than in the base.")
RARE_DIFFERS = IDS.warn("rare-text-{step}", "Some text {differs} than in the base.")
WRAPPING = IDS.fail("special-tokens", "Encoding adds different special tokens than in the base.")
NEW_WRAPPING = IDS.warn("special-tokens-of-new-format", WRAPPING.summary)


@check("base.ids", Need.BASE, Need.TOKENIZER, Need.VOCABULARY, Need.RANDOM_INPUTS)
def ids(model: Model, run: Run) -> Iterator[Fault]:
    """Text gets the ids that the base gives it, and decodes alike.

    A save or an export can change the split pattern, the prefix space, the normalizer or the BOS rule. Ordinary text
    that differs fails; rare text, and text that uses new tokens, warns.

    Example: an export sets `add_prefix_space`, and the first word of every prompt is another token.

    Fix: restore the part of tokenizer.json that changed from the base's, and keep the tokens that were added.
    """
    base = _comparable(model)
    for view in reversed(model.tokenizer.views):
        theirs = next((other for other in base.tokenizer.views if other.name == view.name), base.tokenizer.view)
        if found := _differing_text(model, base, view, theirs, run):
            yield from _other_ids(base, view, theirs, *found)
            break
    yield from _wrapping(model, base)


def _uses_new_token(view: View, theirs: View, text: str) -> bool:
    return any(theirs.id_of(view.token(n) or "") is None for n in view.encode(text))


def _differing_text(model: Model, base: Model, view: View, theirs: View, run: Run) -> tuple[str, bool] | None:
    """A text on which the two differ, and whether ordinary text is harmed."""

    def differing(batch: Sequence[str]) -> list[str]:
        return [
            each.input for each in differences(batch, [v.round_trips for v in base.tokenizer.views], view.round_trips)
        ]

    def harmed(batch: Sequence[str]) -> list[str]:
        return [text for text in differing(batch) if not _uses_new_token(view, theirs, text)]

    def short(text: str) -> str:
        return shortest([text], harmed)[0] if len(text) > 12 else text

    if wrong := differing(run.batch((*texts.ORDINARY, *run.options.texts))):
        return (short(harmful[0]), True) if (harmful := harmed(wrong)) else (wrong[0], False)
    rare = differing(run.batch((*texts.RARE, *_of_lost_merges(model, base))))
    text = rare[0] if rare else run.search_texts(lambda drawn: differing([drawn]))
    if text is None and view is model.tokenizer.raw and base.tokenizer.raw:
        # The file took over what only the base's loader did.
        text = next((each.input for each in differences(texts.ALL, [theirs.round_trips], view.round_trips)), None)
    return None if text is None else (short(text), False)


def _other_ids(base: Model, view: View, theirs: View, text: str, harmful: bool) -> Iterator[Fault]:
    (our_ids, our_text), (base_ids, base_text) = (each.round_trips([text])[0] for each in (view, theirs))
    same_ids = our_ids == base_ids
    if not same_ids and list(map(view.token, our_ids)) == list(map(theirs.token, base_ids)):
        return  # base.vocabulary reports renumbering
    expected, actual = contrast(base_text, our_text) if same_ids else contrast_ids(theirs, base_ids, view, our_ids)
    is_new = _uses_new_token(view, theirs, text)
    why = "it uses an added token that the base lacks" if is_new else _changed_part(view, theirs)
    fix = "make sure that the new token's embedding rows were trained" if is_new else _restoring(view, theirs)
    if any(other.round_trips([text])[0] == (our_ids, our_text) for other in base.tokenizer.views):
        why += ". transformers makes that change when it loads the base, and saving wrote it into the file"
        fix = f"nothing, if you trained with the transformers that saved it. Otherwise, {_copying(view, theirs)}"
    yield (ORDINARY_DIFFERS if harmful else RARE_DIFFERS)(
        step="decoding" if same_ids else "ids",
        differs="decodes differently" if same_ids else "gets different ids",
        input=excerpt(text),
        expected=expected,
        actual=actual,
        labels=("input", "base", "this model"),
        cause=f"In {view.name}, {why}.",
        fix=fix,
        file=RAW,
    )


def _restoring(view: View, theirs: View) -> str:
    return f"{_UNLESS_TRAINED}, {_copying(view, theirs)}"


def _copying(view: View, theirs: View) -> str:
    if not (new := [token.text for token in view.added.values() if theirs.id_of(token.text) is None]):
        return _RESTORE
    return (
        f"copy normalizer, pre_tokenizer, post_processor and decoder "
        f"from the base's {RAW} into this one. Keep its added_tokens: the base's files lack {listing(new, 3)}"
    )


def _of_lost_merges(model: Model, base: Model) -> list[str]:
    """The words that the base's merges make where the two lists part."""
    ours, theirs = model.tokenizer.merges, base.tokenizer.merges
    kept, at = set(ours), common_length(ours, theirs)
    suspects = [*theirs[at : at + 20], *(merge for merge in theirs if merge not in kept)]
    made = [merge.replace(" ", "", 1) for merge in suspects[:200]]
    pieces = (base.tokenizer.view.piece(n) for token in made if (n := base.tokenizer.view.id_of(token)) is not None)
    return [f"a{piece}" if piece.startswith(" ") else piece for piece in pieces if piece.isprintable()]


def _changed_part(view: View, theirs: View) -> str:
    for stage in ("normalizer", "pre_tokenizer", "decoder"):
        ours, others = view.spec(stage), theirs.spec(stage)
        if view.step_types(stage) != theirs.step_types(stage):
            return (
                f"the {stage} is {listing(view.step_types(stage)) or 'none'}, "
                f"and the base's is {listing(theirs.step_types(stage)) or 'none'}"
            )
        pairs = zip(steps(ours), steps(others), strict=True)
        if keys := [key for a, b in pairs for key in a if a[key] != b.get(key) and key != "trim_offsets"]:
            return f"{listing(keys)} of the {stage} differs from the base's"
    return "the merges, scores or added tokens differ from the base's"


def _wrapping(model: Model, base: Model) -> Iterator[Fault]:
    for view in reversed(model.tokenizer.views):
        if view.wrapping not in [other.wrapping for other in base.tokenizer.views]:
            # A model that was trained on a chat format of its own may start it in its own way.
            retrained = model.chat.has_template and (
                not base.chat.has_template or model.chat.sample_text != base.chat.sample_text
            )
            yield (NEW_WRAPPING if retrained else WRAPPING)(
                same_as=("tokens.extra-eos/encoding", "tokens.double-bos/post-processor"),
                input=quote("Hello"),
                expected=base.tokenizer.view.show(base.tokenizer.view.encode("Hello", special=True)),
                actual=view.show(view.encode("Hello", special=True)),
                labels=("input", "base", "this model"),
                cause=(
                    f"In {view.name}, the post_processor or add_bos_token and add_eos_token differ: "
                    f"BOS or EOS was lost or added."
                ),
                fix=_restoring(view, base.tokenizer.view),
                file=RAW,
            )
            return


LOST = Kinds("base.lost")
LOST_TEMPLATE = LOST.fail("template", "The base has a chat template, and this model has none.")
LOST_NAMED = LOST.warn("named-templates", "The base's template named {names} has gone.")
LOST_NEEDED_STOP = LOST.fail("needed-stop-id", "The base stops on {tokens}, and this model does not.")
LOST_STOP = LOST.warn("stop-id", LOST_NEEDED_STOP.summary)
LOST_FLAG = LOST.fail("special-flag", "{tokens_are} special in the base, and not here.")


@check("base.lost", Need.BASE, Need.TOKENS)
def lost(model: Model, run: Run) -> Iterator[Fault]:
    """No template, stop id or special flag of the base has gone while the chat format still needs it.

    Merging and quantizing tools write only the files and fields that they know.

    Example: an export of Llama 3.1 keeps one of three stop ids, so it stops after a reply but not after a tool call.

    Fix: copy what is missing from the base.
    """
    base = _comparable(model)
    yield from _lost_templates(model, run.one(base))
    yield from _lost_stop_ids(model, base)
    yield from _lost_flags(model, base, run)


def _lost_templates(model: Model, base: Model) -> Iterator[Fault]:
    if base.chat.has_template and not model.chat.has_template and model.kind != "encoder":
        yield LOST_TEMPLATE(
            level="warn" if model.files.is_adapter else "fail",
            same_as=("template.renders/missing",),
            expected=f"the template of {base.chat.template}",
            actual="none",
            labels=("", "base", "this model"),
            cause="It was lost in saving or export, so apply_chat_template raises, and servers guess a format.",
            fix=f"copy the template from {base.chat.template} of {base.source.label}",
        )
    if (
        base.chat.has_template
        and model.chat.has_template
        and (names := base.chat.template.sources.keys() - model.chat.template.sources.keys())
    ):
        yield LOST_NAMED(
            names=listing(sorted(names)),
            cause="Only the default template was saved.",
            fix=f"copy the named templates from {base.source.label}",
        )


def _lost_stop_ids(model: Model, base: Model) -> Iterator[Fault]:
    view = model.tokenizer.view
    same_format = model.chat.sample_text == base.chat.sample_text or not model.chat.has_template
    sources = "".join(model.chat.template.sources.values()) if model.chat.has_template else ""
    gone = [n for n in base.stops.ids if n not in model.stops.ids and view.piece(n) == base.tokenizer.view.piece(n)]
    needed = [
        n
        for n in gone
        if n in model.chat.control_ids
        or view.piece(n) in sources
        or (not model.chat.has_template and n in base.stops.end_of_turn_ids)
    ]
    if model.kind != "encoder" and gone and (needed or same_format):
        stops = model.stops
        edit = stops.set([*stops.ids, *gone])
        certain = needed and (same_format or needed[0] in model.stops.end_of_turn_ids)
        yield (LOST_NEEDED_STOP if certain else LOST_STOP)(
            tokens=listing(map(view.name_of, needed or gone)),
            same_as=(
                ("files.config-ids/generation-config-eos-token-id-stops", "stop.turn-end/reply-runs-on")
                * (gone == model.stops.end_of_turn_ids)
            ),
            expected=f"{base.tokenizer.view.show(base.stops.ids)}   from {base.stops.source}",
            actual=f"{view.show(stops.ids)}   from {stops.source}",
            labels=("", "base", "this model"),
            cause="The stop id was lost in saving or export" + (", and the format still uses it." if needed else "."),
            fix=edit,
        )


def _lost_flags(model: Model, base: Model, run: Run) -> Iterator[Fault]:
    for each in model.tokenizer.views:
        special = [t for t in base.tokenizer.view.added.values() if t.special and each.id_of(t.text) == t.id]
        plain = [t for t in run.each(special) if t.id not in each.added or not each.added[t.id].special]
        # A fine-tune may put a reserved token to use as a visible tag. The base's own special tokens must stay as they
        # were.
        if names_lost := [
            t.text
            for t in plain
            if t.id in (*base.chat.control_ids, *base.stops.ids) and t.id in (*model.chat.control_ids, *model.stops.ids)
        ]:
            edits = flag_edits(model, names_lost, {"special": True})
            only_ends = set(names_lost) <= set(map(each.piece, model.stops.end_of_turn_ids))
            yield LOST_FLAG(
                tokens_are=f"{listing(names_lost, 3)} {'is' if len(names_lost) == 1 else 'are'}",
                same_as=("tokens.special-flags/end-of-turn-shown",) * only_ends,
                input=quote(names_lost[0]),
                expected='""',
                actual=quote(each.decode(each.encode(names_lost[0]), hide_special=True)),
                labels=("input", "the base shows", "this model shows"),
                cause=f"The special flag was lost in {each.name}, so the special token leaks into decoded text.",
                fix=describe_edits(edits),
                file=edits[0].file if edits else RAW,
                edits=edits,
            )
            return


FORMAT_DIFFERS = Kinds("base.format").warn("differs", "The chat format differs from the base's.")


@check("base.format", Need.BASE, Need.TEMPLATE, Need.PLAIN_CHAT)
def chat_format(model: Model, run: Run) -> Iterator[Fault]:
    """Chats render as they do in the base.

    A new format is right if the model was trained on it, and wrong if a tool put it there. The finding shows the
    difference, for you to judge.

    Example: a quantized upload carries an older template, without the default system prompt.

    Fix: copy the base's template, or accept this check with the reason.
    """
    base, template = _base(model), model.chat.template
    if not base.chat.has_template:
        raise Inapplicable("the base has no chat template")
    chats = [chat for chat in base.chat.explored[0].values() if base.chat.template.attempt_as_is(chat) is not None]
    sides = one_by_one(base.chat.template.attempt_as_is), one_by_one(template.attempt_as_is)
    for chat, theirs, ours in differences(run.batch(chats), sides[:1], sides[1])[:1]:
        expected, actual = contrast(theirs or "", ours or "")
        yield FORMAT_DIFFERS(
            chat=chat,
            expected=expected,
            actual="the template raises" if ours is None else actual,
            labels=("chat", "base", "this model"),
            cause=f"{template}, or a special token that it writes, is not as in {base.source.label}.",
            fix="if the model was not trained on this format, copy the base's template",
            file=template.file,
        )
