"""What differs in the behaviour of two models, the most harmful first."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_tokcheck.comparison import vocabulary_changes
from pytest_tokcheck.core.display import count, quote, ranges
from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.diff.chat_changes import ChatChanges
from pytest_tokcheck.diff.file_changes import TEMPLATE, file_changes
from pytest_tokcheck.diff.text_changes import decoding, splitting, view_pairs
from pytest_tokcheck.files.config import SPECIAL_TOKEN_NAMES
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.reports.comparison import Change, Example
from pytest_tokcheck.snapshots.digests import ENCODING, VOCABULARY
from pytest_tokcheck.snapshots.special import SPECIAL
from pytest_tokcheck.snapshots.texts import STREAMS, TEXTS
from pytest_tokcheck.snapshots.topic import Topic, changed_in_views
from pytest_tokcheck.tokenizing.views import FLAGS, View

_MOST = 5  # examples of each change
# By the sections of special.snap. For the added tokens, the vocabulary and the flags say it better.
_AT_THE_ENDS = {
    "stop ids and other ids in the configs": Change(
        "The stop ids or other token ids in the configs changed",
        explains=("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id", "stop_strings"),
    ),
    "what encoding adds": Change(
        "Encoding adds different special tokens around a text", explains=("post_processor", "add_bos_token")
    ),
}
_SETTINGS = {
    "roles": Change("The BOS, EOS, pad or other named token changed", explains=SPECIAL_TOKEN_NAMES),
    "stored in the tokenizer": Change(
        "The truncation, padding or dropout stored in the tokenizer changed",
        explains=("truncation", "padding", "dropout"),
    ),
    "the longest word": Change("The limit on a word's length changed", explains=("max_input_chars_per_word",)),
}
_OF_TOKENS = ("vocab", "vocab.json", "vocab.txt", "tokenizer.ggml.tokens")
_OF_ADDED_TOKENS = ("added_tokens", "added_tokens_decoder", "added_tokens.json")


def compare(old: Model, new: Model, chats: ChatChanges | None = None, left_out: Collection[Path] = ()) -> list[Change]:
    """Empty only if all that a consumer reads is equal as loaded. `left_out` are no files of either model."""
    try:
        changes = _of_behaviour(old, new, chats or ChatChanges(old, new, ()))
    except Skip:  # The files still tell.
        changes = []
    explained = {name for change in changes for name in change.explains}
    for change in file_changes(old.files, new.files, explained, left_out):
        # A template's changed lines go with the first change that chats show.
        at = next((n for n, each in enumerate(changes) if TEMPLATE in each.explains and not each.lines), None)
        if TEMPLATE in change.explains and at is not None:
            changes[at] = replace(changes[at], lines=change.lines)
        else:
            changes.append(change)
    if not (old.files.is_bare_template or new.files.is_bare_template):
        changes += _token_count(old, new)
    return changes


def _of_behaviour(old: Model, new: Model, chats: ChatChanges) -> list[Change]:
    in_text = [replace(change, explains=(TEMPLATE,)) for change in chats.in_text()]
    if old.files.is_bare_template or new.files.is_bare_template:
        return in_text
    renumbered, removed, added = _vocabulary(old.tokenizer.views[-1], new.tokenizer.views[-1])
    without_rows = _without_rows(old, new)
    special = dict(_recorded(SPECIAL, old, new))

    def of_sections(sections: dict[str, Change]) -> list[Change]:
        return [replace(change, examples=[special[title]]) for title, change in sections.items() if title in special]

    if without_rows.title.startswith(added.title.partition(":")[0]):
        without_rows, added = replace(without_rows, explains=added.explains), Change("")
    ordered = [
        renumbered,
        removed,
        without_rows,
        *_lost_stops(old, new),
        *of_sections(_AT_THE_ENDS),
        *splitting(old, new),
        *decoding(old, new),
        *in_text,
        *chats.in_ids(),
        _flags(old, new),
        *of_sections(_SETTINGS),
        added,
    ]
    changes = sorted((change for change in ordered if change.examples), key=lambda change: not change.breaks)
    return changes or _seen_by_snapshots(old, new, TEXTS, STREAMS, VOCABULARY, ENCODING)


def _without_rows(old: Model, new: Model) -> Change:
    before, after = old.tokenizer.views[-1], new.tokenizer.views[-1]
    try:
        rows, source = new.embedding_rows
    except (Skip, Unusable):
        return Change("")
    ids = sorted(n for token, n in after.vocabulary.items() if n >= rows and token not in before.vocabulary)
    return Change(
        f"{count(len(ids), 'token')} added without an embedding row: ids {ranges(ids)}. The model has {rows} rows "
        f"({source}), and crashes on a higher id",
        [Example("", "", after.show([n])) for n in ids[:_MOST]],
        breaks=True,
    )


def _lost_stops(old: Model, new: Model) -> Iterator[Change]:
    """The new card may say that it is a base model. The old files show that it is none."""
    with suppress(Skip, Unusable):
        ends, view = set(old.stops.end_of_turn_ids) & set(new.stops.end_of_turn_ids), new.tokenizer.view
        if new.stops.field and new.chat.exists and (lost := ends & set(old.stops.ids) - set(new.stops.ids)):
            yield Change(
                f"The end-of-turn token {view.name_of(min(lost))} is no longer a stop id, so replies run on",
                [Example("", old.tokenizer.view.show(old.stops.ids), view.show(new.stops.ids))],
                breaks=not new.config.stop_strings,
            )


def _flags(old: Model, new: Model) -> Change:
    def flags(view: View, text: str) -> str:
        token = view.added.get(view.vocabulary[text])
        return "an ordinary token" if token is None else " ".join(f for f in FLAGS if getattr(token, f)) or "no flag"

    examples = {
        text: Example(quote(text), flags(before, text), flags(after, text))
        for before, after in (
            (old.tokenizer.view, new.tokenizer.view),
            (old.tokenizer.views[-1], new.tokenizer.views[-1]),
        )
        for text in (token.text for view in (before, after) for token in view.added.values())
        if text in before.vocabulary and text in after.vocabulary and flags(before, text) != flags(after, text)
    }
    return Change(
        f"The flags of {count(len(examples), 'added token')} changed",
        list(examples.values())[:_MOST],
        explains=_OF_ADDED_TOKENS,
    )


def _vocabulary(old: View, new: View) -> tuple[Change, Change, Change]:
    changes = vocabulary_changes(old.vocabulary, new.vocabulary)
    moved = [(n, new.vocabulary[token]) for n, token in changes.moved]
    gone, came = [n for n, _ in changes.gone], [n for n, _ in changes.came]
    return (
        Change(
            f"{count(len(moved), 'token')} renumbered, so the weights read other tokens: "
            f"ids {ranges(a for a, _ in moved)}",
            [Example("", old.show([a]), new.show([b])) for a, b in moved[:_MOST]],
            breaks=True,
            explains=_OF_TOKENS,
        ),
        Change(
            f"{count(len(gone), 'token')} removed: ids {ranges(gone)}",
            [Example("", old.show([n]), "") for n in gone[:_MOST]],
            breaks=any(n not in old.added for n in gone),
            explains=(*_OF_TOKENS, *_OF_ADDED_TOKENS),
        ),
        Change(
            f"{count(len(came), 'token')} added: ids {ranges(came)}",
            [Example("", "", new.show([n])) for n in came[:_MOST]],
            explains=(*_OF_TOKENS, *_OF_ADDED_TOKENS),
        ),
    )


def _recorded(topic: Topic, old: Model, new: Model) -> Iterator[tuple[str, Example]]:
    with suppress(Skip):
        topic.applies(old), topic.applies(new)
        for section, before, after in topic.changes(topic.observe(old, topic.inputs(old)), new):
            went, came = changed_in_views(before, after)
            if went or came:
                yield section.title, Example("", "\n".join(went[:_MOST]), "\n".join(came[:_MOST]))


def _seen_by_snapshots(old: Model, new: Model, *topics: Topic) -> list[Change]:
    """The snapshots try more inputs, though they say less about them."""
    for topic in topics:
        if found := list(_recorded(topic, old, new))[:_MOST]:
            return [Change(f"{topic.subject} changed: {section}", [example]) for section, example in found]
    return []


def _token_count(old: Model, new: Model) -> Iterator[Change]:
    if not (views := view_pairs(old, new)):
        return
    samples = {
        "English": texts.ENGLISH,
        "code and layout": texts.LAYOUT,
        "other scripts": texts.WORLD,
        "your texts": old.options.texts,
    }
    counts = {name: [sum(map(len, view.encode_all(sample))) for view in views[-1]] for name, sample in samples.items()}
    examples = [
        Example(name, count(a, "token"), f"{count(b, 'token')} ({b / a - 1:+.1%})")
        for name, (a, b) in counts.items()
        if a and a != b
    ]
    if examples:
        yield Change("The same text takes a different number of tokens", examples)
