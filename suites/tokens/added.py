"""What added tokens do to ordinary text. They are cut out of it before anything else looks at it."""

import re
from collections.abc import Iterator

from pytest_tokcheck.core.display import count, listing, quote
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.inputs.words import SENTENCES
from pytest_tokcheck.tokenizing.round_trip import classify, is_harmed, round_trip_of
from pytest_tokcheck.tokenizing.views import RAW, AddedToken, View, byte_level_spelling

_ONLY_THE_FILE = " AutoTokenizer hides this here. transformers 4, TGI and other readers of the file do not."
_MOST_WORDS = 300  # added ones that are looked for in the vocabulary


ADDED = Kinds("tokens.added")
CORRUPT = ADDED.fail("corrupt-text", "Added tokens corrupt ordinary text: {tokens}.")
CHANGE = ADDED.warn("change-text", CORRUPT.summary)
GARBLED = ADDED.warn("garbled", "{some_decode} to different text: {tokens}.")
CUT_WORDS = ADDED.warn("cut-words", "{some_cut} other words apart: {tokens}.")


@check("tokens.added", Need.GENERATIVE, Need.TOKENIZER)
def added(model: Model, run: Run) -> Iterator[Fault]:
    """Each added token decodes to its own text, and leaves other words as they are.

    An added token is matched anywhere, inside words too. One that corrupts everyday words of some twenty-five languages
    fails. One that only comes out broken itself warns, and so does one that cuts words of the vocabulary apart.

    Example: "ü" is an added token, and a byte-level decoder reads it as a byte, so "München" decodes as "M\ufffdnchen".

    Fix: unless the model was trained with it, rename or remove the token. One that only cuts other words apart can
    keep its place with `single_word=True`.
    """
    for view in model.tokenizer.views:
        tokens = run.batch([token for token in view.added.values() if token.text.strip(" \t\r\n\u2581")])
        if round_trip_of(view, texts.ENGLISH[1]) == "lost":
            continue
        plain = {token.id: token for token in tokens if not token.special}
        if finding := _corrupted_words(model, view, plain) or _garbled(view, tokens) or _cut_words(view, plain):
            yield finding
            return


def _corrupted_words(model: Model, view: View, plain: dict[int, AddedToken]) -> Fault | None:
    words = (word for text in (*SENTENCES, *texts.ORDINARY, *model.options.texts) for word in text.split())
    found: dict[str, str] = {}
    for word in dict.fromkeys(words) if plain else ():
        matched = [plain[n].text for n in view.encode(word) if n in plain and plain[n].text in word]
        rest = re.sub("|".join(map(re.escape, matched)), "", word) if matched else ""
        if any(map(str.isalnum, rest)) and is_harmed(view, word) and not is_harmed(view, rest):
            for text in matched:
                found.setdefault(text, word)
    if not found:
        return None
    found = dict(sorted(found.items(), key=lambda entry: not entry[1].isascii()))
    word = next(iter(found.values()))
    return (CORRUPT if view.covers_bytes else CHANGE)(
        tokens=listing(map(quote, found), 4),
        input=quote(word),
        expected=quote(word),
        actual=quote(view.decode(view.encode(word))),
        labels=("", "text", "decoded"),
        cause=(
            f"In {view.name}, they are among {count(len(plain), 'added token')}, and so are cut out of words. "
            + (
                "The byte-level decoder then reads each of their characters as a byte."
                if view.byte_level
                else "The rest of the word is then encoded as a new text, which gains a space."
            )
            + ("" if view is model.tokenizer.view else _ONLY_THE_FILE)
        ),
        fix=(
            f"in {RAW} and tokenizer_config.json, "
            + (
                "remove them from the added tokens; the vocabulary keeps their ids"
                if all(view.backend and view.backend.model.token_to_id(text) is not None for text in found)
                else "rename each to an unused name such as <|unused_1|>; removing one would renumber those after it"
            )
            + ".\nSuch words then get different ids than in training, so compare the model's replies"
        ),
        file=RAW,
    )


def _garbled(view: View, tokens: list[AddedToken]) -> Fault | None:
    garbled = {}
    for token, back in zip(tokens, view.decode_all([[token.id] for token in tokens]), strict=True):
        if classify(view, token.text.strip(), back.strip()) == "lost" and not token.text.startswith("<0x"):
            garbled[token.text] = back
    if not garbled:
        return None
    text, back = next(iter(garbled.items()))
    return GARBLED(
        some_decode=count(len(garbled), "added token", "decodes", "decode"),
        tokens=listing(garbled, 3),
        input=f"id {view.id_of(text)}",
        expected=quote(text),
        actual=quote(back),
        cause=f"The decoder ({', '.join(view.step_types('decoder'))}) treats it as an ordinary token.",
        fix="remove the added token, or put it into the vocabulary in the decoder's own spelling",
        file=RAW,
    )


def _cut_words(view: View, plain: dict[int, AddedToken]) -> Fault | None:
    """The vocabulary is the list of the words that the model knows."""
    words = [token for token in plain.values() if token.text.isalpha() and not token.single_word][:_MOST_WORDS]
    known = "\n".join(["", *filter(None, view.tokens), ""]) if words else ""
    cut: dict[str, list[int]] = {}
    for token in words:
        spelling = byte_level_spelling(token.text.encode()) if view.byte_level else token.text
        starts = (match.start() for match in re.finditer(re.escape(spelling), known))
        holders = (view.id_of(known[known.rfind("\n", 0, at) + 1 : known.find("\n", at)]) for at in starts)
        ids = sorted(n for n in holders if n is not None and n not in view.added)
        ids = [n for n in ids[:20] if (word := view.piece(n)).strip().isalpha() and word.strip() != token.text]
        if ids := [n for n in ids if token.id in view.encode(view.piece(n))]:
            cut[token.text] = ids
    if not cut:
        return None
    first = next(iter(cut.values()))[0]
    return CUT_WORDS(
        some_cut=count(len(cut), "added token", "cuts", "cut"),
        tokens=listing(cut, 3),
        input=quote(view.piece(first)),
        expected=view.show([first]),
        actual=view.show_near(view.encode(view.piece(first))),
        cause="An added token is matched inside longer words too, so the model does not get the tokens that it knows.",
        fix=f'unless the model was trained this way, set "single_word": true for it in {RAW} and tokenizer_config.json',
        file=RAW,
    )
