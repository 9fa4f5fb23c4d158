"""What differs in the behaviour of two models, the most harmful first."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.views import FLAGS, View, contrast_ids
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import contrast, count, excerpt, listing, quote, ranges
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.review import witnesses
from pytest_tokcheck.snapshots.chats import CHATS
from pytest_tokcheck.snapshots.digests import ENCODING, VOCABULARY
from pytest_tokcheck.snapshots.document import changed_lines
from pytest_tokcheck.snapshots.special import SPECIAL
from pytest_tokcheck.snapshots.texts import STREAMS, TEXTS
from pytest_tokcheck.snapshots.topic import Topic
from pytest_tokcheck.template.sandbox import RenderError

_MOST = 5  # examples of each change


@dataclass(frozen=True)
class Example:
    input: str
    old: str
    new: str


@dataclass(frozen=True)
class Change:
    title: str
    examples: list[Example] = field(default_factory=list)


def compare(old: Model, new: Model) -> list[Change]:
    if old.files.is_bare_template or new.files.is_bare_template:
        return list(_chats(old, new)) or list(_recorded(CHATS, old, new))
    renumbered, removed, added = _vocabulary(old.tokenizer.views[-1], new.tokenizer.views[-1])
    special = {change.title.partition(": ")[2]: change for change in _recorded(SPECIAL, old, new)}
    special.pop("added tokens", None)  # The vocabulary and the flags say it better.
    first = [special.pop(title) for title in list(special) if title.startswith(("stop ids", "what encoding adds"))]
    ordered = [
        renumbered,
        removed,
        *first,
        *_splitting(old, new),
        *_decoding(old, new),
        *_chats(old, new),
        *_chat_ids(old, new),
        _flags(old, new),
        *special.values(),
        added,
    ]
    changes = [change for change in ordered if change.examples]
    # The snapshots see everything, though they say less about it.
    for topic in (SPECIAL, TEXTS, STREAMS, CHATS, VOCABULARY, ENCODING):
        changes = changes or list(_recorded(topic, old, new))[:_MOST]
    return [*changes, *_token_count(old, new)]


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
        ),
        Change(
            f"{count(len(gone), 'token')} removed: ids {ranges(gone)}",
            [Example("", old.show([n]), "") for n in gone[:_MOST]],
        ),
        Change(
            f"{count(len(came), 'token')} added: ids {ranges(came)}",
            [Example("", "", new.show([n])) for n in came[:_MOST]],
        ),
    )


def _example(old: View, new: View, text: str) -> Example:
    return Example(excerpt(text), *contrast_ids(old, old.encode(text), new, new.encode(text)))


def _view_pairs(old: Model, new: Model) -> list[tuple[View, View]]:
    """Nothing, for a tokenizer whose code is not run."""
    try:
        first, second = old.tokenizer.encoders, new.tokenizer.encoders
    except Skip:
        return []
    return list(dict.fromkeys([(first[-1], second[-1]), (first[0], second[0])]))


def _splitting(old: Model, new: Model) -> Iterator[Change]:
    before, after = old.tokenizer.views[-1], new.tokenizer.views[-1]
    found = False
    if before.backend and after.backend and not (old.tokenizer.is_table or new.tokenizer.is_table):
        for stage, name in (("normalizer", "normalizer"), ("pre_tokenizer", "split pattern (pre_tokenizer)")):
            if before.spec(stage) != after.spec(stage):
                alone = witnesses.with_part(before, after, stage)
                if text := witnesses.shortest(before, alone, witnesses.candidates(before, after)):
                    found |= (shows := before.encode(text) != after.encode(text))
                    if shows or witnesses.shortest(before, after, [texts.ALL]):
                        yield Change(f"The {name} changed", [_example(before, after if shows else alone, text)])
        for change in _merges(old, new):
            found = True
            yield change
    elif old.tokenizer.merges and new.tokenizer.merges and old.tokenizer.merges != new.tokenizer.merges:
        counts = (count(len(model.tokenizer.merges), "merge") for model in (old, new))
        yield Change("The merges changed", [Example("", *counts)])
    for first, second in () if found else _view_pairs(old, new):
        if text := witnesses.shortest(first, second, [texts.ALL]):
            yield Change(f"{second.name} splits text otherwise", [_example(first, second, text)])
            return


def _decoding(old: Model, new: Model) -> Iterator[Change]:
    for first, second in _view_pairs(old, new):
        first.expect(texts.ALL)
        second.expect(texts.ALL)
    for (first, second), text in product(_view_pairs(old, new), texts.ALL):
        ids = first.encode(text)
        if ids == second.encode(text) and first.decode(ids) != second.decode(ids):
            example = Example(first.show_near(ids), *contrast(first.decode(ids), second.decode(ids)))
            yield Change(f"{second.name} decodes otherwise", [example])
            return


def _merges(old: Model, new: Model) -> Iterator[Change]:
    before, after = old.tokenizer.views[-1], new.tokenizer.views[-1]
    first, second = old.tokenizer.merges, new.tokenizer.merges
    if first == second:
        retuned = _tuning(old) != _tuning(new) and before.vocabulary == after.vocabulary
        if retuned and (text := witnesses.shortest(before, after, witnesses.candidates(before, after))):
            yield Change("The scores or the settings of the algorithm changed", [_example(before, after, text)])
        return
    rank, known = {merge: n for n, merge in enumerate(second)}, set(first)
    shared = [merge for merge in first if merge in rank]
    kinds = {
        "removed": [merge for merge in first if merge not in rank],
        "added": [merge for merge in second if merge not in known],
        "moved": [shared[n] for n in _out_of_order([rank[merge] for merge in shared])],
    }
    for kind, merges in kinds.items():
        shown = [
            witnesses.shortest(before, after, witnesses.merge_candidates(before, after, merge))
            for merge in merges[:_MOST]
        ]
        examples = [_example(before, after, text) for text in dict.fromkeys(shown) if text]
        if merges:
            names = listing(map(quote, merges), 3)
            yield Change(
                f"{count(len(merges), 'merge')} {kind}: {names}",
                examples or [Example("no text was found that shows it", "", "")],
            )


def _tuning(model: Model) -> dict[str, object]:
    return {key: value for key, value in model.tokenizer.algorithm_spec.items() if key != "merges" and value}


def _out_of_order(ranks: list[int]) -> list[int]:
    """The fewest positions whose removal leaves the ranks rising."""
    tails: list[int] = []
    lengths = []
    for rank in ranks:
        lengths.append(bisect_left(tails, rank))
        tails[lengths[-1] : lengths[-1] + 1] = [rank]
    wanted, moved = len(tails) - 1, []
    for position in reversed(range(len(ranks))):
        if lengths[position] == wanted:
            wanted -= 1
        else:
            moved.append(position)
    return moved[::-1]


def _rendered(model: Model, chat: Chat) -> str:
    try:
        return model.chat.template.render_as_is(chat)
    except RenderError:
        return "(the template raises)"


def _chats(old: Model, new: Model) -> Iterator[Change]:
    if old.chat.exists != new.chat.exists:
        files = [model.files.templates[0].file if model.chat.exists else "" for model in (old, new)]
        yield Change(f"The chat template was {'removed' if old.chat.exists else 'added'}", [Example("", *files)])
    elif old.chat.exists:
        chats = (
            {**new.chat.explored[0], **old.chat.explored[0]}
            if old.chat.template.sources != new.chat.template.sources
            else old.chat.explored[0]
        )
        chats = {title: chats[title] for title in (*old.chat.explored[0], *chats)}
        pairs = {title: (_rendered(old, chat), _rendered(new, chat)) for title, chat in chats.items()}
        changed = {title: pair for title, pair in pairs.items() if pair[0] != pair[1]}
        examples: dict[tuple[str, str], Example] = {}
        for title, (before, after) in changed.items():
            went, came = changed_lines(before.splitlines(keepends=True), after.splitlines(keepends=True))
            examples.setdefault(("".join(went[:1]), "".join(came[:1])), Example(title, *contrast(before, after)))
        if changed:
            yield Change(f"{len(changed)} of {len(pairs)} chats render otherwise", list(examples.values())[:3])


def _chat_ids(old: Model, new: Model) -> Iterator[Change]:
    """Of the chats whose text stays the same."""
    if not (old.chat.exists and new.chat.exists):
        return
    rendered = {title: (_rendered(old, chat), _rendered(new, chat)) for title, chat in old.chat.explored[0].items()}
    same = {title: text for title, (text, other) in rendered.items() if text == other}
    for first, second in reversed(_view_pairs(old, new)):
        answers = zip(same, *(view.encode_all(list(same.values())) for view in (first, second)), strict=True)
        changed = [(t, a, b) for t, a, b in answers if list(map(first.token, a)) != list(map(second.token, b))]
        if changed:
            title, ids, others = changed[0]
            example = Example(title, *contrast_ids(first, ids, second, others))
            yield Change(f"{len(changed)} of {len(rendered)} chats get other ids from {second.name}", [example])
            return


def _recorded(topic: Topic, old: Model, new: Model) -> Iterator[Change]:
    with suppress(Skip):
        topic.applies(old), topic.applies(new)
        inputs = topic.inputs(old)
        for before, after in zip(topic.observe(old, inputs), topic.observe(new, inputs), strict=True):
            went, came = changed_lines(before.lines, after.lines)
            examples = [Example("", "\n".join(went[:_MOST]), "\n".join(came[:_MOST]))] if went or came else []
            if examples:
                yield Change(
                    f"{'Changed' if topic is SPECIAL else topic.subject + ' changed'}: {before.title}", examples
                )


def _token_count(old: Model, new: Model) -> Iterator[Change]:
    if not (views := _view_pairs(old, new)):
        return
    samples = {
        "English": texts.ENGLISH,
        "code and layout": texts.LAYOUT,
        "other scripts": texts.WORLD,
        "your texts": old.options.texts,
    }
    counts = {name: [sum(map(len, view.encode_all(sample))) for view in views[-1]] for name, sample in samples.items()}
    if old.chat.exists and new.chat.exists:
        chat = old.chat.explored[0]["a second question"]
        counts["a short chat"] = [
            len(view.encode(_rendered(m, chat))) for view, m in zip(views[-1], (old, new), strict=True)
        ]
    examples = [
        Example(name, count(a, "token"), f"{count(b, 'token')} ({b / a - 1:+.1%})")
        for name, (a, b) in counts.items()
        if a and a != b
    ]
    if examples:
        yield Change("The token count changed", examples)
