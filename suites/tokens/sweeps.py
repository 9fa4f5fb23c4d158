"""Every code point and every id, in batches."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache

from pytest_tokcheck.display import count, listing, quote, ranges, runs
from pytest_tokcheck.errors import Skip, first_line
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.losses import blame, classify, is_harmed, loss
from pytest_tokcheck.model.views import RAW, View
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding
from pytest_tokcheck.run import Run

_BLOCK = 256


@cache
def _code_points(profile: str) -> str:
    """quick: the first plane and the emoji. standard: all that are assigned, but for the private planes."""
    spans = {"quick": [range(0x3400), range(0xFB00, 0x10000), range(0x1F300, 0x1FB00)]}.get(profile)
    spans = spans or ([range(0x110000)] if profile == "nightly" else [range(0x32000), range(0xE0000, 0xE0200)])
    left_out = ("Cs",) if profile == "nightly" else ("Cs", "Cn")
    return "".join(char for span in spans for char in map(chr, span) if unicodedata.category(char) not in left_out)


def _changed(view: View, cases: list[str]) -> list[str]:
    decoded = view.decode_all(view.encode_all(cases))
    return [case for case, back in zip(cases, decoded, strict=True) if classify(view, case, back) == "lost"]


def _lost_in(view: View, blocks: list[str]) -> Iterator[str]:
    """Each character between brackets, a block at a time. Only where the brackets do not survive, one by one."""
    bracketed = [f"({')('.join(block[1:-1])})" for block in blocks]
    for block, back in zip(blocks, view.decode_all(view.encode_all(bracketed)), strict=True):
        chars, parts = block[1:-1], back.strip(" ")[1:-1].split(")(")
        if len(parts) == len(chars) and "(" not in chars:
            pairs = ((f"({char})", f"({part})") for char, part in zip(chars, parts, strict=True) if char != part)
            yield from (case for case, got in pairs if classify(view, case, got) == "lost")
        else:
            yield from _changed(view, [f"({char})" for char in chars])


@check("tokens.code-points")
def code_points(model: Model, run: Run) -> Iterator[Finding]:
    """Every character survives encoding and decoding, in both views.

    `standard` tries every assigned code point outside the private planes, and `nightly` all 1.1 million. A tokenizer
    that was not built to spell any text, such as BERT's or T5's, is skipped.

    Example: SmolLM2 has no token for six control characters, and drops them without a trace.

    Fix: remove the step that changes them. A missing byte token needs a new vocabulary, so filter the input.
    """
    if not model.view.covers_bytes:
        raise Skip("the tokenizer is lossy by design")
    if any(is_harmed(view, text) for view in model.views for text in texts.ORDINARY):
        raise Skip("ordinary text is lost already: see tokens.round-trip and files.views")
    characters = _code_points(run.options.profile)
    run.cases += len(characters)
    blocks = [f"({characters[start : start + _BLOCK]})" for start in range(0, len(characters), _BLOCK)]
    for view in reversed(model.views):
        # A character that Python's Unicode tables do not know yet may be composed, rightly, by the library's.
        composes = "NFC" in view.step_types("normalizer")
        lost = [case for case in _lost_in(view, _changed(view, blocks)) if not (composes and _is_unknown(view, case))]
        by_cause: dict[str, list[str]] = {}
        for first, last in runs(ord(case[1]) for case in lost):
            cases = [f"({chr(point)})" for point in range(first, last + 1)]
            by_cause.setdefault(blame(view, cases[0]), []).extend(cases)
        for part, cases in by_cause.items():
            yield Finding(
                "warn",
                f"{count(len(cases), 'character')} {'is' if len(cases) == 1 else 'are'} lost or changed: "
                f"{ranges((ord(case[1]) for case in cases), 'U+{:04X}')}.",
                input=quote(cases[0]),
                expected=quote(cases[0]),
                actual=quote(view.decode(view.encode(cases[0]))),
                labels=("", "text", "decoded"),
                cause=f"In {view.name}, {part} changes it. The model never sees these characters.",
                fix="if they matter in your input, replace them before encoding, or restore that part of the tokenizer",
                file=RAW if model.raw else "",
            )
        if lost:
            return


def _is_unknown(view: View, case: str) -> bool:
    return unicodedata.category(case[1]) == "Cn" and view.backend.normalizer.normalize_str(case) != case


@check("tokens.vocabulary")
def vocabulary(model: Model, run: Run) -> Iterator[Finding]:
    """Every id has one token, and no id that the model can write makes decoding raise.

    An embedding table is often larger than the vocabulary, and sampling can pick one of the spare ids.

    Example: an edit gives two tokens the same id, so one of them decodes as the other.

    Fix: restore the vocabulary; or drop ids beyond it before decoding.
    """
    declared = model.config.number("vocab_size")
    for view in reversed(model.views):
        run.cases += view.size
        times = Counter(view.vocabulary.values())
        if shared := sorted(n for n, number in times.items() if number > 1 and n not in view.added):
            twins = sorted(token for token, n in view.vocabulary.items() if n == shared[0])
            everyday = {n for ids in view.encode_all(texts.ORDINARY) for n in ids}
            yield Finding(
                "fail" if everyday & set(shared) else "warn",
                f"{count(len(shared), 'id')} of {view.name} {'has' if len(shared) == 1 else 'have'} two tokens: "
                f"{ranges(shared)}.",
                input=f"id {shared[0]}",
                expected="one token",
                actual=listing(map(quote, twins)),
                cause="The model cannot tell them apart, and one of them decodes as the other.",
                fix="restore the vocabulary from the original tokenizer",
                file=RAW,
            )
            return
        last_ordinary = max((n for n in times if n not in view.added), default=0)
        if gaps := [n for n in range(last_ordinary) if n not in times]:
            yield Finding(
                "warn",
                f"{count(len(gaps), 'id')} inside the vocabulary {'has' if len(gaps) == 1 else 'have'} no token: "
                f"{ranges(gaps)}.",
                input=f"id {gaps[0]}",
                expected="a token",
                actual="nothing",
                cause=f"{view.name} has gaps. Such an id decodes to nothing here, "
                f"and crashes some runtimes and converters.",
                fix="restore the missing tokens, or fill the gaps with placeholders",
                file=RAW,
            )
            return
    view, size = model.view, min(max(model.view.size, declared.value if declared else 0), 2**21)
    for start in range(0, size, 4096):
        try:
            view.decode(range(start, min(start + 4096, size)))
        except Exception as error:
            yield Finding(
                "warn",
                f"Decoding raises for an id from {start} to {min(start + 4096, size) - 1}.",
                actual=first_line(error),
                cause=f"The model can write {size:,} ids, and the tokenizer's class knows {view.size:,}.",
                fix="drop ids beyond the vocabulary before decoding, or suppress them in generation",
            )
            return


@check("tokens.merges")
def merges(model: Model, run: Run) -> Iterator[Finding]:
    """A BPE vocabulary's words can be reached by its merges.

    When merges are lost, text still decodes perfectly, so nothing looks wrong. But it is cut into other, smaller
    tokens than the model was trained on.

    Example: merges.txt is cut short by a failed download, and common words become three or four tokens.

    Fix: restore the merges from the original tokenizer.
    """
    view = model.views[-1]
    if view.algorithm != "BPE":
        raise Skip("the tokenizer is no BPE")
    spec = model.algorithm_spec
    if spec.get("continuing_subword_prefix") or spec.get("end_of_word_suffix"):
        raise Skip("its tokens carry a prefix or a suffix")
    words = sorted((n, t) for t, n in view.vocabulary.items() if len(t) > 2 and t[1:].isascii() and t[1:].isalpha())
    words = [(n, word) for n, word in words if n not in view.added]
    words = words[:: len(words) // run.options.by_profile(2000, 8000, 10**9) + 1]
    run.cases += len(words)
    cut = ((n, [part.id for part in view.backend.model.tokenize(word)]) for n, word in words)
    split = [(n, ids) for n, ids in cut if ids != [n]]
    # Vocabularies that were extended or converted have a few words that no merge makes.
    if len(split) * 20 > len(words):
        token_id, ids = split[0]
        yield Finding(
            "fail" if len(split) * 5 > len(words) else "warn",
            f"The merges do not make {len(split) / len(words):.0%} of the vocabulary's words.",
            input=quote(view.piece(token_id)),
            expected=view.show([token_id]),
            actual=view.show(ids),
            cause=f"The {len(spec['merges']):,} merges are incomplete or out of order, "
            f"so text is cut into other tokens than in training.",
            fix="restore the merges from the original tokenizer",
            file=RAW if model.raw else "merges.txt",
        )


@check("tokens.added")
def added(model: Model, run: Run) -> Iterator[Finding]:
    """Each added token decodes to its own text.

    A byte-level decoder reads every character of a token as a byte, so an added word with an accent comes out broken.

    Example: after `add_tokens(["Größe"])`, the word decodes as "Gr\ufffd\ufffde".

    Fix: remove the token, or add it in its byte-level spelling.
    """
    model.require_generative()
    for view in model.views:
        tokens = [token for token in view.added.values() if token.text.strip(" \t\r\n\u2581")]
        run.cases += len(tokens)
        garbled = {}
        for token, back in zip(tokens, view.decode_all([[token.id] for token in tokens]), strict=True):
            if classify(view, token.text.strip(), back.strip()) == "lost" and not token.text.startswith("<0x"):
                garbled[token.text] = back
        if garbled and loss(view, texts.ENGLISH[1]) != "lost":
            text, back = next(iter(garbled.items()))
            yield Finding(
                "warn",
                f"{count(len(garbled), 'added token')} {'decodes' if len(garbled) == 1 else 'decode'} to other text: "
                f"{listing(garbled, 3)}.",
                input=f"id {view.id_of(text)}",
                expected=quote(text),
                actual=quote(back),
                cause=f"The decoder ({', '.join(view.step_types('decoder'))}) treats it as an "
                f"ordinary token of the vocabulary.",
                fix="remove the added token, or put it into the vocabulary in the decoder's own spelling",
                file=RAW,
            )
            return
