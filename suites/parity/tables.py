"""What an export stores: tokens, merges, token types, the BOS rule and stop ids."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pytest_tokcheck.core.display import common_length, count, listing, quote, ranges
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.model.turns import is_control
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.peers.sentencepiece import SentencePiece
from pytest_tokcheck.prompts.tags import SPECIAL_TOKEN_SHAPE
from pytest_tokcheck.tokenizing.views import View

from . import peers_that


def _fault(kind: Kind, peer: Peer, what: str, *, ours: str, theirs: str, level: Level = "fail") -> Fault:
    return kind(
        peer=peer.name,
        what=what,
        level="warn" if peer.own else level,
        expected=ours,
        actual=theirs,
        labels=("", "this model", peer.name),
        fix="" if kind.fix else "export it again from these files",
    )


TABLES = Kinds("parity.vocabulary")
_MERGES = "Words that need those merges are split differently."
_LEAKS = "Its token type is not that of a control token, so it leaks into replies."
USED_IDS = TABLES.fail(
    "{peer}-used-ids", "{peer} has other tokens for {what}.", "The weights then read different tokens than were sent."
)
UNUSED_IDS = TABLES.warn(
    "{peer}-unused-ids",
    "{peer} has other names for {what}.",
    "That matters only if a fine-tune puts one of them to use.",
)
MERGES_LOST = TABLES.fail("{peer}-merges-lost", "{peer} has different merges, from rank {what} on.", _MERGES)
MERGES = TABLES.warn("{peer}-merges", MERGES_LOST.summary, _MERGES)
END_SHOWN = TABLES.fail("{peer}-end-of-turn-shown", "{peer} does not treat {what} as special.", _LEAKS)
SHOWN = TABLES.warn("{peer}-special-tokens-shown", END_SHOWN.summary, _LEAKS)


@check("parity.vocabulary", Need.VOCABULARY, Need.OTHER_FORMS)
def vocabulary(model: Model, run: Run) -> Iterator[Fault]:
    """Each other form has the same token at each id, the same merges, and hides the same special tokens.

    Other names for unused ids only warn, and so does any difference among the folder's own files.

    Example: a GGUF stores `<|im_start|>` as an ordinary token, so llama.cpp spells it out in prompts.

    Fix: export the model again from these files.
    """
    # files.agreement compares the folder's own SentencePiece file.
    for peer in peers_that(model, lambda p: p.tokens and not (p.own and isinstance(p, SentencePiece)), "its tokens"):
        assert peer.tokens
        run.batch(peer.tokens)
        wrong = _other_ids(model.tokenizer.views[-1], peer, peer.tokens)
        harmful = [n for n in wrong if _is_in_use(model, n)]
        if wrong:
            yield _other_tokens(model.tokenizer.views[-1], peer, peer.tokens, wrong, harmful)
        if not harmful:
            yield from _other_merges(model, peer)
            yield from _shown_role_tokens(model, peer)


def _other_ids(view: View, peer: Peer, theirs: Mapping[int, str]) -> list[int]:
    def spelled(token: str) -> str:
        """Exports write U+2581 in an added token as a space, and WordPiece's prefix as SentencePiece's."""
        if view.algorithm == "WordPiece":
            token = token[2:] if token.startswith("##") else f" {token}"
        return token.replace("\u2581", " ")

    unlike = ((n, token) for token, n in view.vocabulary.items() if theirs.get(n) != token)
    wrong = (n for n, token in unlike if theirs.get(n, "").replace("\u2581", " ") != spelled(token))
    return sorted(n for n in wrong if n in theirs or peer.reads_role_tokens or n not in view.added)


def _is_in_use(model: Model, token_id: int) -> bool:
    view = model.tokenizer.views[-1]
    piece = view.piece(token_id)
    is_text = not (token_id in view.added or SPECIAL_TOKEN_SHAPE.fullmatch(piece) or piece.startswith("["))
    return is_text or token_id in model.chat.control_ids or token_id in model.stops.ids


def _other_tokens(view: View, peer: Peer, theirs: Mapping[int, str], wrong: list[int], harmful: list[int]) -> Fault:
    first = (harmful or wrong)[0]
    return _fault(
        USED_IDS if harmful else UNUSED_IDS,
        peer,
        f"{count(len(wrong), 'id' if harmful else 'unused id')}: {ranges(wrong)}",
        ours=f"{first} {quote(view.token(first))}",
        theirs=f"{first} {quote(theirs[first]) if first in theirs else '(no token)'}",
    )


def _other_merges(model: Model, peer: Peer) -> Iterator[Fault]:
    if peer.merges and (ours := model.tokenizer.merges) and peer.merges != ours:
        at = common_length(ours, peer.merges)
        yield _fault(
            MERGES_LOST if len(peer.merges) < len(ours) * 0.9 else MERGES,
            peer,
            f"{at:,}",
            ours=f"{len(ours):,} merges; there {quote(ours[at : at + 1])}",
            theirs=f"{len(peer.merges):,} merges; there {quote(peer.merges[at : at + 1])}",
            # Converters list the merges of one vocabulary in several ways. parity.ids shows whether text is harmed.
            level="fail" if peer.encodes else "warn",
        )


def _shown_role_tokens(model: Model, peer: Peer) -> Iterator[Fault]:
    view = model.tokenizer.views[-1]
    special = {n for n in (*model.chat.control_ids, *model.stops.ids) if n in view.added and view.added[n].special}
    if peer.hidden is not None and (shown := sorted(special - peer.hidden)):
        yield _fault(
            END_SHOWN if set(shown) & set(model.stops.end_of_turn_ids) else SHOWN,
            peer,
            listing(map(view.name_of, shown), 3),
            ours="a special token",
            theirs="an ordinary or user-defined token",
        )


ENDS = Kinds("parity.ends")
TRAINING_END = ENDS.fail(
    "{peer}-training-end",
    "{peer} ends a sequence with another token.",
    "Its preprocessor appends that end token, so a fine-tune learns the wrong way to stop.",
    "set its end token to {what}, or pass add_end_token=False and append it yourself",
)
RULE = ENDS.fail(
    "{peer}-{what}-rule",
    "{peer} has a different {what} rule.",
    "Its add_bos_token or add_eos_token, or that token's id, differs, so prompts gain or lose a token.",
)
STOPS_ON_TEXT = ENDS.fail(
    "{peer}-stops-on-text",
    "{peer} stops on {what}, which is ordinary text.",
    "Every reply is cut where that token first comes.",
    "remove {what} from its stop ids",
)
NO_STOP = ENDS.fail(
    "{peer}-stop-id-missing",
    "{peer} lacks the stop id {what}.",
    "Replies end in that token, so a runtime that goes by the stop ids runs on.",
    "make {what} its EOS or end-of-turn token",
)
LEFT_TO_RUNTIME = ENDS.warn("{peer}-stop-id-left-to-the-runtime", NO_STOP.summary, NO_STOP.cause, NO_STOP.fix)
WIDE_LINE = ENDS.fail(
    "{peer}-stop-line-too-wide",
    "The Modelfile stops on {what}, which occurs inside replies.",
    "Ollama cuts every reply there.",
    "remove that PARAMETER stop line",
)
ONLY_FOREIGN_LINES = ENDS.fail(
    "{peer}-stop-lines-only",
    "The Modelfile's stop lines are another chat format's.",
    "This model's template writes none of them.",
    "write PARAMETER stop {what}",
)
FOREIGN_LINES = ENDS.warn(
    "{peer}-stop-lines", ONLY_FOREIGN_LINES.summary, ONLY_FOREIGN_LINES.cause, ONLY_FOREIGN_LINES.fix
)


@check("parity.ends", Need.TOKENS, Need.OTHER_FORMS)
def ends(model: Model, run: Run) -> Iterator[Fault]:
    """Each other form starts a prompt, stops a reply and ends a training text with the same tokens.

    llama.cpp also stops on the usual end-of-turn tokens, which it knows by their text, and so does this check. The stop
    lines of an Ollama Modelfile beside a GGUF count too. An embedder must get the same tokens around its text.

    Example: KerasHub's preprocessor appends Llama 3's `<|end_of_text|>`, where the Instruct model ends on `<|eot_id|>`.

    Fix: set the export's BOS rule and end tokens to those of this model.
    """
    ends_of_turn = model.stops.end_of_turn_ids if model.kind != "encoder" else []
    peers = peers_that(model, lambda p: p.stop_ids is not None or p.training_end is not None, "its end tokens")
    for peer in run.each(peers):
        for finding in _ends_of(model, peer, ends_of_turn):
            yield replace(finding, level="warn") if peer.is_draft else finding


def _ends_of(model: Model, peer: Peer, ends_of_turn: list[int]) -> Iterator[Fault]:
    stops_there = peer.stop_ids is None or not ends_of_turn or ends_of_turn[0] in peer.stop_ids
    yield from _wrapping(model, peer)
    if model.kind != "encoder":
        yield from _stops_on_text(model, peer)
    if not stops_there:
        yield from _missing_stop_id(model, peer, ends_of_turn[0])
    if peer.training_end is not None and ends_of_turn and peer.training_end not in ends_of_turn:
        yield _fault(
            TRAINING_END,
            peer,
            model.tokenizer.view.name_of(ends_of_turn[0]),
            ours=model.tokenizer.view.show(ends_of_turn),
            theirs=model.tokenizer.view.show([peer.training_end]),
        )
    yield from _stop_lines(model, peer, stops_there)


def _wrapping(model: Model, peer: Peer) -> Iterator[Fault]:
    prefixes, suffixes = ([view.wrapping[end] for view in model.tokenizer.views] for end in (0, 1))
    flag, bos = model.config.read(TOKENIZER_CONFIG).get("add_bos_token"), model.tokenizer.special_id("bos_token")
    if model.tokenizer.is_table and not model.files.gguf:
        return
    if isinstance(flag, bool):  # llama.cpp's converter follows the flag where it contradicts the post-processor.
        prefixes.append([bos] if flag and bos is not None else [])
    for rule, end, theirs, ours in (("BOS", "before", peer.prefix, prefixes), ("EOS", "after", peer.suffix, suffixes)):
        if theirs is not None and theirs not in ours:
            yield _fault(
                RULE,
                peer,
                rule,
                ours=f"{end} a text: {model.tokenizer.view.show(ours[0])}",
                theirs=f"{end} a text: {model.tokenizer.view.show(theirs)}",
            )


def _stops_on_text(model: Model, peer: Peer) -> Iterator[Fault]:
    view = model.tokenizer.view
    extra = [n for n in peer.stop_ids or () if n not in model.stops.ids and view.token(n) is not None]
    if text := [n for n in extra if not is_control(view, n)]:
        yield _fault(
            STOPS_ON_TEXT,
            peer,
            view.name_of(text[0]),
            ours=view.show(model.stops.ids),
            theirs=view.show(peer.stop_ids or ()),
        )


def _missing_stop_id(model: Model, peer: Peer, end_of_turn: int) -> Iterator[Fault]:
    view = model.tokenizer.view
    stop_lines = peer.modelfile.stop_strings if peer.modelfile else ()
    if view.piece(end_of_turn) in stop_lines or end_of_turn not in model.stops.ids:
        return
    # A converter takes the tokenizer's EOS, and a newer llama.cpp may know this token by its text.
    faithful = peer.name.endswith(".gguf") and model.tokenizer.special_id("eos_token") in (peer.stop_ids or ())
    yield _fault(
        LEFT_TO_RUNTIME if faithful else NO_STOP,
        peer,
        view.name_of(end_of_turn),
        ours=view.show(model.stops.ids),
        theirs=view.show(peer.stop_ids or ()),
    )


def _stop_lines(model: Model, peer: Peer, stops_there: bool) -> Iterator[Fault]:
    stops = peer.modelfile.stop_strings if peer.modelfile else []
    lines = listing(map(quote, stops))
    ending = model.chat.ending.spelling if model.chat.exists else ""
    if wide := [stop for stop in stops if stop and any(stop in text for text in texts.ORDINARY[:12])]:
        yield _fault(WIDE_LINE, peer, quote(wide[0]), ours=quote(ending), theirs=lines)
    elif stops and ending and not any(stop in model.chat.sample_text for stop in stops):
        yield _fault(
            FOREIGN_LINES if stops_there else ONLY_FOREIGN_LINES, peer, quote(ending), ours=quote(ending), theirs=lines
        )
