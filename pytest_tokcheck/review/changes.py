"""What differs in the behaviour of two models, the most harmful first."""

import re
from collections.abc import Iterator
from contextlib import suppress

from pytest_tokcheck.checkpoint.config import GENERATION
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.views import FLAGS, View
from pytest_tokcheck.core.display import count, listing, quote, ranges
from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.reports.comparison import Change, Example
from pytest_tokcheck.review.chat_changes import ChatChanges
from pytest_tokcheck.review.text_changes import decoding, splitting, view_pairs
from pytest_tokcheck.snapshots.chats import CHATS
from pytest_tokcheck.snapshots.digests import ENCODING, VOCABULARY
from pytest_tokcheck.snapshots.special import SPECIAL
from pytest_tokcheck.snapshots.texts import STREAMS, TEXTS
from pytest_tokcheck.snapshots.topic import Topic, changed_in_views

_MOST = 5  # examples of each change
# By the sections of special.snap. For the added tokens, the vocabulary and the flags say it better.
_AT_THE_ENDS = {
    "stop ids and other ids in the configs": "The stop ids or other token ids in the configs changed",
    "what encoding adds": "Encoding adds different special tokens around a text",
}
_SETTINGS = {
    "roles": "The BOS, EOS, pad or other named token changed",
    "stored in the tokenizer": "The truncation, padding or dropout stored in the tokenizer changed",
    "settings": "A setting of the tokenizer changed",
    "the longest word": "The limit on a word's length changed",
}


def compare(old: Model, new: Model, chats: ChatChanges | None = None) -> list[Change]:
    chats = chats or ChatChanges(old, new, ())
    if old.files.is_bare_template or new.files.is_bare_template:
        return list(chats.in_text()) or _seen_by_snapshots(old, new, CHATS)
    renumbered, removed, added = _vocabulary(old.tokenizer.views[-1], new.tokenizer.views[-1])
    without_rows = _without_rows(old, new)
    special = dict(_recorded(SPECIAL, old, new))
    ordered = [
        renumbered,
        removed,
        without_rows,
        *_lost_stops(old, new),
        *(Change(title, [special[section]]) for section, title in _AT_THE_ENDS.items() if section in special),
        *splitting(old, new),
        *decoding(old, new),
        *chats.in_text(),
        *chats.in_ids(),
        _flags(old, new),
        *(Change(title, [special[section]]) for section, title in _SETTINGS.items() if section in special),
        *([] if without_rows.title.startswith(added.title.partition(":")[0]) else [added]),
    ]
    changes = sorted((change for change in ordered if change.examples), key=lambda change: not change.breaks)
    changes = changes or _seen_by_snapshots(old, new, SPECIAL, TEXTS, STREAMS, CHATS, VOCABULARY, ENCODING)
    return [*changes, *_generation_settings(old, new), *_token_count(old, new)]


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
    """Alone, the new files may look like a base model's. The old ones show that it is none."""
    with suppress(Skip, Unusable):
        ends, view = set(old.stops.end_of_turn_ids) & set(new.stops.end_of_turn_ids), new.tokenizer.view
        if new.stops.field and new.chat.exists and (lost := ends & set(old.stops.ids) - set(new.stops.ids)):
            yield Change(
                f"The end-of-turn token {view.name_of(min(lost))} is no longer a stop id, so replies run on",
                [Example("", old.tokenizer.view.show(old.stops.ids), view.show(new.stops.ids))],
                breaks=not new.config.stop_strings,
            )


def _generation_settings(old: Model, new: Model) -> Iterator[Change]:
    before, after = (model.config.read(GENERATION) for model in (old, new))
    # Token ids and stop strings have a change of their own.
    keys = [key for key in before | after if not re.match(r"_|transformers_version|stop_strings|\w+_token_id$", key)]
    if keys := [key for key in keys if before.get(key) != after.get(key)]:
        shown = (
            "\n".join(f"{key} = {quote(side[key])[:80]}" if key in side else f"{key} not set" for key in keys)
            for side in (before, after)
        )
        yield Change(f"{GENERATION} changed {listing(keys)}", [Example("", *shown)])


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
    return Change(f"The flags of {count(len(examples), 'added token')} changed", list(examples.values())[:_MOST])


def _vocabulary(old: View, new: View) -> tuple[Change, Change, Change]:
    before, after = old.vocabulary, new.vocabulary
    moved = sorted((n, after[token]) for token, n in before.items() if after.get(token, n) != n)
    gone = sorted(n for token, n in before.items() if token not in after)
    came = sorted(n for token, n in after.items() if token not in before)
    return (
        Change(
            f"{count(len(moved), 'token')} renumbered, so the weights read other tokens: "
            f"ids {ranges(a for a, _ in moved)}",
            [Example("", old.show([a]), new.show([b])) for a, b in moved[:_MOST]],
            breaks=True,
        ),
        Change(
            f"{count(len(gone), 'token')} removed: ids {ranges(gone)}",
            [Example("", old.show([n]), "") for n in gone[:_MOST]],
            breaks=any(n not in old.added for n in gone),
        ),
        Change(
            f"{count(len(came), 'token')} added: ids {ranges(came)}",
            [Example("", "", new.show([n])) for n in came[:_MOST]],
        ),
    )


def _recorded(topic: Topic, old: Model, new: Model) -> Iterator[tuple[str, Example]]:
    with suppress(Skip):
        topic.applies(old), topic.applies(new)
        inputs = topic.inputs(old)
        for before, after in zip(topic.observe(old, inputs), topic.observe(new, inputs), strict=True):
            went, came = changed_in_views(before.lines, after.lines)
            if went or came:
                yield before.title, Example("", "\n".join(went[:_MOST]), "\n".join(came[:_MOST]))


def _seen_by_snapshots(old: Model, new: Model, *topics: Topic) -> list[Change]:
    """The snapshots see everything, though they say less about it."""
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
