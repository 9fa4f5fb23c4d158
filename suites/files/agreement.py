"""A folder says most things twice. Do the copies agree?"""

from collections.abc import Iterator
from contextlib import suppress

from pytest_tokcheck.comparison import differences, one_by_one
from pytest_tokcheck.core.display import common_length, contrast, count, listing, quote
from pytest_tokcheck.core.errors import Inapplicable, Unusable
from pytest_tokcheck.engine.kit import Cost, Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import SPECIAL_TOKEN_NAMES, TOKENIZER_CONFIG, token_text
from pytest_tokcheck.observing.declared_ids import DeclaredIds, declared_ids
from pytest_tokcheck.observing.token_flags import describe_edits, flag_edits
from pytest_tokcheck.template.exploration import FIXED
from pytest_tokcheck.template.jinja import Template
from pytest_tokcheck.tokenizing.views import FLAGS, RAW

AGREEMENT = Kinds("files.agreement")
DAMAGED = AGREEMENT.warn("{file_name}-damaged", "{damage}.")
USED_IDS = AGREEMENT.fail("used-ids", "{table} disagrees with {view} on {ids}.")
UNUSED_IDS = AGREEMENT.warn("unused-ids", USED_IDS.summary)
SPARE_IDS = AGREEMENT.warn("{file_name}-ids", USED_IDS.summary)
USED_MISSING = AGREEMENT.fail("used-token-missing", "tokenizer.json lacks {tokens}, which AutoTokenizer adds.")
UNUSED_MISSING = AGREEMENT.warn("unused-token-missing", USED_MISSING.summary)
FLAGS_DIFFER = AGREEMENT.warn("flags-{id}", "The files give {token} different flags.")
TWO_IN_TEMPLATE = AGREEMENT.fail("{role}-in-template", "The files name two different tokens as {role}.")
TWO_TOKENS = AGREEMENT.warn("{role}", TWO_IN_TEMPLATE.summary)
MERGES = AGREEMENT.warn("merges", "merges.txt and tokenizer.json differ from merge {rank} on.")


@check("files.agreement", Need.TOKENIZER, Need.VOCABULARY, cost=Cost.HEAVY)
def agreement(model: Model, run: Run) -> Iterator[Fault]:
    """All files give each id the same token and flags, and each token loads at the id that is declared for it.

    The libraries number added tokens afresh, so a gap or a duplicate shifts every later one. A difference fails if the
    template or a config uses the token. It warns otherwise, and in spare copies such as vocab.json.

    Example: tokenizer_config.json lists `<|im_end|>` as 32001, and tokenizer.json loads it as 32000.

    Fix: take all tokenizer files from one save.
    """
    views = model.tokenizer.views
    used = {*model.chat.control_ids, *model.stops.ids, *(n for view in views for part in view.wrapping for n in part)}
    used |= {
        n for role in ("bos_token", "eos_token", "pad_token") if (n := model.tokenizer.special_id(role)) is not None
    }
    for table in declared_ids(model):
        if isinstance(table, Unusable):
            cause = f"The loaders read {RAW}, but converters and older runtimes read this file."
            yield DAMAGED(
                file_name=table.file, damage=table, cause=cause, fix=table.fix, file=table.file, line=table.line
            )
        else:
            run.batch(table.pairs)
            yield from _misnumbered(model, table, used)
    yield from _in_one_view(model, used)
    yield from _special_tokens(model)
    yield from _merges(model)


def _misnumbered(model: Model, table: DeclaredIds, used: set[int]) -> Iterator[Fault]:
    for view in model.tokenizer.views[-1:] if table.spare else model.tokenizer.views:
        vocabulary = view.vocabulary
        wrong = view.unlike(table.pairs)
        # A token that only the config lists is _in_one_view's to report.
        wrong = [
            (n, t) for n, t in wrong if view is model.tokenizer.view or table.spare or view.token(n) or t in vocabulary
        ]
        if not wrong:
            continue
        harmful = [] if table.spare else [(n, t) for n, t in wrong if n in used or vocabulary.get(t) in used]
        token_id, token = (harmful or wrong)[0]
        loads_at = vocabulary.get(token)
        # tokens.vocabulary reports the gaps that a conversion leaves for reserved pieces.
        only_gaps = all(
            type(n) is int and n < view.size and view.token(n) is None and t not in vocabulary for n, t in wrong
        )
        yield (SPARE_IDS if table.spare else USED_IDS if harmful else UNUSED_IDS)(
            level="note" if table.spare and only_gaps else "fail",
            file_name=table.file,
            table=table.where,
            view=view.name,
            ids=count(len(wrong), "id"),
            input=quote(token),
            expected=f"{token_id} {quote(token)}",
            actual=(
                f"{view.show([token_id]) if type(token_id) is int else 'no such id'}; "
                + (f"the token loads as {loads_at}" if loads_at is not None else "the token is not in the vocabulary")
            ),
            labels=("token", table.file, view.name),
            cause=(
                f"Converters and runtimes that read {table.file} use different ids than the loaders do."
                if table.spare
                else f"{table.file} declares an id at which the token does not load, "
                f"so the model reads another token's embedding row."
            ),
            fix=f"take {table.file} and the other tokenizer files from one save; added ids must follow without a gap",
            file=table.file,
        )
        return


def _in_one_view(model: Model, used: set[int]) -> Iterator[Fault]:
    if len(model.tokenizer.views) < 2:
        return
    loaded, raw = model.tokenizer.views
    if absent := [token for token in loaded.added.values() if raw.id_of(token.text) is None]:
        harmful = [token for token in absent if token.id in used]
        token = (harmful or absent)[0]
        is_used = token.id in (*model.chat.control_ids, *model.stops.ids, model.tokenizer.special_id("eos_token"))
        yield (USED_MISSING if is_used else UNUSED_MISSING)(
            tokens=listing((token.text for token in harmful or absent), 3),
            same_as=("files.agreement/used-ids",),
            input=quote(token.text),
            expected=loaded.show([token.id]),
            actual=raw.show_near(raw.encode(token.text)),
            labels=("token", loaded.name, RAW),
            cause=(
                f"{TOKENIZER_CONFIG} or its class names the token, so the loader gives it a new id. "
                f"Other runtimes do not."
            ),
            fix=f"correct the token's spelling in {TOKENIZER_CONFIG}, or add it to added_tokens in {RAW}",
            file=TOKENIZER_CONFIG,
        )
    declared = model.files.tokenizer_folder.json(TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
    for token in raw.added.values():
        entry = declared.get(str(token.id))
        if token.id in used and isinstance(entry, dict) and entry.get("content") == token.text:
            flags = [flag for flag in FLAGS if entry.get(flag, getattr(token, flag)) != getattr(token, flag)]
            # Without a normalizer that changes it, a token is matched alike either way.
            normalizer = raw.backend.normalizer
            if flags == ["normalized"] and (not normalizer or normalizer.normalize_str(token.text) == token.text):
                continue
            if flags == ["special"] and not token.special and token.id in model.stops.end_of_turn_ids:
                continue  # tokens.special-flags says what that does to a reply.
            edits = flag_edits(model, [token.text], {"normalized": False}) if flags == ["normalized"] else ()
            if flags:
                yield FLAGS_DIFFER(
                    id=token.id,
                    token=token.text,
                    input=quote(token.text),
                    expected=listing(f'"{flag}": {quote(getattr(token, flag))}' for flag in flags),
                    actual=listing(f'"{flag}": {quote(entry[flag])}' for flag in flags),
                    labels=("token", RAW, TOKENIZER_CONFIG),
                    cause="transformers follows the config, and other runtimes follow the file.",
                    fix=describe_edits(edits) if edits else "give the token the same flags in both files",
                    edits=edits,
                    file=TOKENIZER_CONFIG,
                )


def _special_tokens(model: Model) -> Iterator[Fault]:
    config, legacy = (model.files.tokenizer_folder.json(file) for file in (TOKENIZER_CONFIG, "special_tokens_map.json"))
    for role in SPECIAL_TOKEN_NAMES:
        first, second = token_text(config.get(role)), token_text(legacy.get(role))
        if first and second and first != second:
            in_template = model.chat.exists and role in model.chat.renderer.source.variables
            yield (TWO_IN_TEMPLATE if in_template else TWO_TOKENS)(
                role=role,
                input=role,
                expected=quote(first),
                actual=quote(second),
                labels=("", TOKENIZER_CONFIG, "special_tokens_map.json"),
                cause=(
                    "Which one wins depends on the library and its version"
                    + (", and the template writes it." if in_template else ".")
                ),
                fix=f'give "{role}" one value in both files',
                file="special_tokens_map.json",
            )


def _merges(model: Model) -> Iterator[Fault]:
    folder = model.files.tokenizer_folder
    if not model.tokenizer.raw or "merges.txt" not in folder:
        return
    ours = model.tokenizer.merges
    with suppress(Unusable):
        spare = [line for line in folder.text("merges.txt").split("\n") if line and not line.startswith("#version")]
        # The first line is a header to the loaders, even where it is a merge.
        if ours not in (spare, spare[1:]):
            at = common_length(ours, spare)
            yield MERGES(
                rank=f"{at:,}",
                expected=f"{len(ours):,} merges; there {quote(ours[at : at + 1])}",
                actual=f"{len(spare):,} merges; there {quote(spare[at : at + 1])}",
                labels=("", RAW, "merges.txt"),
                cause="Runtimes that read merges.txt split words differently.",
                fix="take both files from one save, or delete vocab.json and merges.txt",
                file="merges.txt",
            )


COPIES = Kinds("files.template-copies")
COPY_DIFFERS = COPIES.warn("{copy}-differs", "The templates in {used} and {copy} render differently.")


@check("files.template-copies", Need.TEMPLATE)
def template_copies(model: Model, run: Run) -> Iterator[Fault]:
    """All copies of the chat template render alike.

    chat_template.jinja wins in current transformers. Older versions and many servers read tokenizer_config.json, and a
    multimodal processor reads chat_template.json, whose copy only has to agree on plain chats.

    Example: someone corrects the template in tokenizer_config.json, and nothing changes.

    Fix: make them the same. TGI reads no chat_template.jinja, so deleting the other copy leaves it without one.
    """
    winner = model.chat.template
    if len(model.files.templates) < 2:
        raise Inapplicable("the template has one copy")
    for copy in model.files.templates[1:]:
        other = Template(copy, model.tokenizer.special_tokens, model.options.template_arguments)
        titles = (
            ("one question", "a system message", "a second question") if copy.file == "chat_template.json" else FIXED
        )
        chats = run.batch([FIXED[title] for title in titles])
        for chat, ours, theirs in differences(chats, [one_by_one(winner.attempt)], one_by_one(other.attempt))[:1]:
            expected, actual = contrast(ours or "(raises)", theirs or "(raises)")
            yield COPY_DIFFERS(
                used=winner.file,
                copy=copy.file,
                chat=chat,
                expected=expected,
                actual=actual,
                labels=("chat", winner.file, copy.file),
                cause=f"{winner.file} wins in AutoTokenizer, and is the one that was checked. "
                f"Other loaders read {copy.file}.",
                fix="give both files the template that the model was trained with",
                file=copy.file,
            )
