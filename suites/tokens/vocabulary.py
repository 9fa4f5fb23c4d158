"""Every id of the vocabulary, and the merges that make them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pytest_tokcheck.core.display import count, listing, quote, ranges
from pytest_tokcheck.core.errors import Inapplicable, first_line
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.tokenizing.views import MAX_IDS, RAW, View

VOCABULARY = Kinds("tokens.vocabulary")
BEYOND_LIMIT = VOCABULARY.fail("id-beyond-limit", "{view} has the id {id}, and the limit is {limit}.")
EVERYDAY_SHARED = VOCABULARY.fail("everyday-id-shared", "In {view}, {some_have} two tokens: {ids}.")
SHARED = VOCABULARY.warn("id-shared", EVERYDAY_SHARED.summary)
GAPS = VOCABULARY.warn("gaps", "Inside the vocabulary, {some_have} no token: {ids}.")
NORMALIZED_AWAY = VOCABULARY.warn(
    "normalized-away",
    "In {view}, the normalizer changes {share:.0%} of the vocabulary's own words, so no text can reach them.",
    "The vocabulary was built without that step. For BERT, do_lower_case is on unless a config turns it off.",
    'in tokenizer_config.json, set "do_lower_case": false; and remove the step from the normalizer of tokenizer.json',
)
UNDECODABLE = VOCABULARY.warn("decoding-raises", "Decoding raises for an id from {first} to {last}.")


@check("tokens.vocabulary", Need.TOKENIZER, Need.VOCABULARY)
def vocabulary(model: Model, run: Run) -> Iterator[Fault]:
    """Every id has one token, and no id that the model can write makes decoding raise.

    An embedding table is often larger than the vocabulary, and sampling can pick one of the spare ids.

    Example: an edit gives two tokens the same id, so one of them decodes as the other.

    Fix: restore the vocabulary; or drop ids beyond it before decoding.
    """
    for view in reversed(model.tokenizer.distinct_views):
        run.batch(view.vocabulary)
        if finding := _beyond_the_limit(view):
            yield finding
            return
        yield from filter(None, (_shared_ids(view), _gaps(view), _normalized_away(view)))
    yield from _undecodable(model)


def _beyond_the_limit(view: View) -> Fault | None:
    if (highest := max(view.vocabulary.values())) < MAX_IDS:
        return None
    return BEYOND_LIMIT(
        view=view.name,
        id=f"{highest:,}",
        limit=f"{MAX_IDS:,}",
        actual=view.show([highest]),
        cause="No embedding table has that many rows, so the number is damaged.",
        fix="restore the vocabulary from the original tokenizer",
        file=RAW,
    )


def _normalized_away(view: View) -> Fault | None:
    if not (normalizer := view.backend and view.backend.normalizer):
        return None
    pieces = (view.piece(n).removeprefix("##").strip() for n in range(0, view.size, view.size // 1000 + 1))
    words = [piece for piece in pieces if piece.isascii() and piece.isalpha()]
    changed = [word for word in words if word not in normalizer.normalize_str(word)]
    if len(changed) <= max(len(words) // 10, 20):
        return None
    shown: dict[str, Any] = {"input": quote(changed[-1]), "actual": view.show(view.encode(changed[-1]))}
    return NORMALIZED_AWAY(view=view.name, share=len(changed) / len(words), **shown)


def _shared_ids(view: View) -> Fault | None:
    if len(set(view.vocabulary.values())) == len(view.vocabulary):
        return None
    shared = sorted(n for n, times in Counter(view.vocabulary.values()).items() if times > 1 and n not in view.added)
    if not shared:
        return None
    everyday = {n for ids in view.encode_all(texts.ORDINARY) for n in ids}
    return (EVERYDAY_SHARED if everyday & set(shared) else SHARED)(
        view=view.name,
        some_have=count(len(shared), "id", "has", "have"),
        ids=ranges(shared),
        input=f"id {shared[0]}",
        expected="one token",
        actual=listing(sorted(quote(token) for token, n in view.vocabulary.items() if n == shared[0])),
        cause="The model cannot tell them apart, and one of them decodes as the other.",
        fix="restore the vocabulary from the original tokenizer",
        file=RAW,
    )


def _gaps(view: View) -> Fault | None:
    if None not in view.tokens:
        return None
    last_ordinary = max((n for n in view.vocabulary.values() if n not in view.added), default=0)
    gaps = [n for n in range(last_ordinary) if view.tokens[n] is None]
    if not gaps:
        return None
    return GAPS(
        some_have=count(len(gaps), "id", "has", "have"),
        ids=ranges(gaps),
        same_as=("tokens.vocabulary/everyday-id-shared", "tokens.vocabulary/id-shared"),
        input=f"id {gaps[0]}",
        expected="a token",
        actual="nothing",
        cause=f"{view.name} has gaps. Such an id decodes to nothing here, and crashes some runtimes and converters.",
        fix="restore the missing tokens, or fill the gaps with placeholders",
        file=RAW,
    )


def _undecodable(model: Model) -> Iterator[Fault]:
    view, declared = model.tokenizer.view, model.config.number("vocab_size")
    size = min(max(view.size, declared.value if declared else 0), MAX_IDS)
    for start in range(0, size, 4096):
        try:
            view.decode(range(start, min(start + 4096, size)))
        except Exception as error:
            yield UNDECODABLE(
                first=start,
                last=min(start + 4096, size) - 1,
                actual=first_line(error),
                cause=f"The model can write {size:,} ids, and the tokenizer's class knows {view.size:,}.",
                fix="drop ids beyond the vocabulary before decoding, or suppress them in generation",
            )
            return


MERGES = Kinds("tokens.merges")
MANY_UNREACHABLE = MERGES.fail("many-words-unreachable", "The merges do not make {share} of the vocabulary's words.")
UNREACHABLE = MERGES.warn("words-unreachable", MANY_UNREACHABLE.summary)


@check("tokens.merges", Need.VOCABULARY)
def merges(model: Model, run: Run) -> Iterator[Fault]:
    """A BPE vocabulary's words can be reached by its merges.

    When merges are lost, text still decodes perfectly, so nothing looks wrong. But it is cut into other, smaller
    tokens than the model was trained on.

    Example: merges.txt is cut short by a failed download, and common words become three or four tokens.

    Fix: restore the merges from the original tokenizer.
    """
    view, gguf = model.tokenizer.views[-1], model.files.gguf
    if not (gguf and gguf.value("model") == "gpt2"):
        model.tokenizer.require_code()
    if view.algorithm != "BPE":
        raise Inapplicable("the tokenizer is not BPE")
    bpe = view.backend.model
    if bpe.continuing_subword_prefix or bpe.end_of_word_suffix:
        raise Inapplicable("its tokens carry a prefix or a suffix")
    words = [(n, t) for n, t in enumerate(view.tokens) if t and len(t) > 2 and t[1:].isascii() and t[1:].isalpha()]
    words = [(n, word) for n, word in words if n not in view.added]
    words = words[:: len(words) // run.options.by_profile(2000, 8000, 10**9) + 1]
    run.batch(words)
    cut = ((n, [part.id for part in bpe.tokenize(word)]) for n, word in words)
    split = [(n, ids) for n, ids in cut if ids != [n]]
    # Vocabularies that were extended or converted have a few words that no merge makes.
    if len(split) * 20 > len(words):
        token_id, ids = split[0]
        yield (MANY_UNREACHABLE if len(split) * 5 > len(words) else UNREACHABLE)(
            share=f"{len(split) / len(words):.0%}",
            input=quote(view.piece(token_id)),
            expected=view.show([token_id]),
            actual=view.show(ids),
            cause=(
                f"The {len(model.tokenizer.merges):,} merges are incomplete or out of order, "
                f"so text is cut into different tokens than in training."
            ),
            fix="restore the merges from the original tokenizer",
            file=RAW if model.tokenizer.raw else "merges.txt",
        )
