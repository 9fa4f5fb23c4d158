"""Changes in how text is split into tokens and detokenized, each with the shortest text that shows it."""

from bisect import bisect_left
from collections.abc import Iterator

from pytest_tokcheck.comparison import differences
from pytest_tokcheck.core.display import contrast, count, excerpt, listing, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.diff import witnesses
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.reports.comparison import Change, Example
from pytest_tokcheck.tokenizing.views import View, contrast_ids

_MOST = 5  # examples of each change


def _example(old: View, new: View, text: str) -> Example:
    return Example(excerpt(text), *contrast_ids(old, old.encode(text), new, new.encode(text)))


def view_pairs(old: Model, new: Model) -> list[tuple[View, View]]:
    """Nothing, for a tokenizer whose code is not run."""
    try:
        first, second = old.tokenizer.encoders, new.tokenizer.encoders
    except Skip:
        return []
    return list(dict.fromkeys([(first[-1], second[-1]), (first[0], second[0])]))


def splitting(old: Model, new: Model) -> Iterator[Change]:
    before, after = old.tokenizer.views[-1], new.tokenizer.views[-1]
    found = False
    if before.backend and after.backend and not (old.tokenizer.is_table or new.tokenizer.is_table):
        for stage, name in (("normalizer", "normalizer"), ("pre_tokenizer", "split pattern (pre_tokenizer)")):
            if before.spec(stage) != after.spec(stage):
                alone = witnesses.with_part(before, after, stage)
                if text := witnesses.witness(before, alone, witnesses.candidates(before, after)):
                    found |= (shows := before.encode(text) != after.encode(text))
                    if shows or witnesses.witness(before, after, [texts.ALL]):
                        yield Change(
                            f"The {name} changed, so text gets different ids",
                            [_example(before, after if shows else alone, text)],
                            explains=(stage,),
                        )
        for change in _merges(old, new):
            found = True
            yield change
    elif old.tokenizer.merges and new.tokenizer.merges and old.tokenizer.merges != new.tokenizer.merges:
        counts = (count(len(model.tokenizer.merges), "merge") for model in (old, new))
        yield Change("The merges changed", [Example("", *counts)])
    for first, second in () if found else view_pairs(old, new):
        if text := witnesses.witness(first, second, [texts.ALL, texts.CONTRACTIONS]):
            yield Change(f"{second.name} splits text into different ids", [_example(first, second, text)])
            return


def decoding(old: Model, new: Model) -> Iterator[Change]:
    for first, second in view_pairs(old, new):
        for _, (ids, before), (others, after) in differences(texts.ALL, [first.round_trips], second.round_trips):
            if ids == others:
                example = Example(first.show_near(ids), *contrast(before, after))
                yield Change(f"{second.name} detokenizes the same ids differently", [example], explains=("decoder",))
                return


def _merges(old: Model, new: Model) -> Iterator[Change]:
    before, after = old.tokenizer.views[-1], new.tokenizer.views[-1]
    first, second = old.tokenizer.merges, new.tokenizer.merges
    if first == second:
        retuned = _tuning(old) != _tuning(new) and before.vocabulary == after.vocabulary
        if retuned and (text := witnesses.witness(before, after, witnesses.candidates(before, after))):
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
            witnesses.witness(before, after, witnesses.merge_candidates(before, after, merge))
            for merge in merges[:_MOST]
        ]
        examples = [_example(before, after, text) for text in dict.fromkeys(shown) if text]
        if merges:
            names = listing(map(quote, merges), 3)
            yield Change(
                f"{count(len(merges), 'merge')} {kind}: {names}",
                examples or [Example("no text was found that shows it", "", "")],
                explains=("merges", "merges.txt"),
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
