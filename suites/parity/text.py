"""The ids and the decoded text that each implementation gives."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pytest_tokcheck.comparison import differences, one_by_one, shortest
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.examples import TWO_TURNS
from pytest_tokcheck.core.display import contrast, count, excerpt, listing, quote
from pytest_tokcheck.core.results import Level, slug
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.inputs.mixes import mixes
from pytest_tokcheck.peers.folder import NativePeer
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.tokenizing.views import contrast_ids

from . import peers_that

_LEADING_SPACE = "a leading space"
# A difference is named after the first of these that its shortest text holds.
_CAUSES = {
    "control and invisible characters": r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u200b-\u200f\ufeff\ufffd\u2581]",
    "characters beyond ASCII": r"[^\x00-\x7f]",
    "line breaks, tabs and runs of spaces": r"[\n\r\t]|  ",
    _LEADING_SPACE: r"\A (?=\S*\Z)",
    "digits": r"\d",
    "punctuation": r"[^\w\s]",
    "plain words": "",
}
_Encode = Callable[[Sequence[str]], list[list[int]]]


def _encoder(model: Model, peer: Peer) -> _Encode:
    """The folder's own SentencePiece file may number its pieces differently, which files.agreement judges."""
    view = model.tokenizer.views[-1]
    unlike = view.unlike(peer.tokens.items()) if peer.own and peer.tokens else []
    if moved := {n: view.vocabulary[token] for n, token in unlike if token in view.vocabulary}:
        return lambda batch: [[moved.get(n, n) for n in ids] for ids in peer.encode_all(batch)]
    return peer.encode_all


def _differing(model: Model, encode: _Encode, batch: Sequence[str]) -> list[str]:
    found = differences(batch, [view.encode_all for view in model.tokenizer.views], encode)
    # Unigram libraries break a tie between equal scores, as in "aaaaaa", each in its own order.
    has_ties = model.tokenizer.view.algorithm == "Unigram"
    return [text for text, ours, theirs in found if not (has_ties and sorted(ours) == sorted(theirs))]


IDS = Kinds("parity.ids")
ORDINARY_IDS = IDS.fail("{peer}-{text}-in-ordinary-text", "{peer} gives different ids for {text}.")
OTHER_IDS = IDS.warn("{peer}-{text}", ORDINARY_IDS.summary)
VIEWS_DIFFER = IDS.note("views-differ", "On {text}, {sides}")


@check("parity.ids", Need.TOKENIZER, Need.OTHER_FORMS)
def ids(model: Model, run: Run) -> Iterator[Fault]:
    """Each other implementation gives thousands of texts the same ids.

    Differences are grouped by cause, each with its shortest text. With three or more implementations, the finding says
    which stands alone. Ordinary text fails; rare text, and the folder's own files, warn. A leading space is a note,
    as is a difference of the folder's own files on under 1% of the rare texts.

    Example: KerasHub splits runs of line breaks differently from SmolLM2's tokenizer.json.

    Fix: serve with the implementation that the model was trained with, or correct the other's split pattern.
    """
    peers = peers_that(model, lambda peer: not peer.encodes, "ids")
    role_tokens = [token.text for token in model.tokenizer.view.added.values() if token.special]
    ordinary = (*texts.ORDINARY, *run.options.texts)
    cases = [*ordinary, *texts.RARE, *mixes(run.options.by_profile(500, 3000, 30_000), run.options.seed)]
    cases = [text for text in cases if not any(role_token in text for role_token in role_tokens[:300])]
    reported: set[str] = set()
    for peer in peers:
        encode = _encoder(model, peer)
        run.batch(cases)
        wrong = _differing(model, encode, cases)
        if not model.tokenizer.raw and not peer.own:
            # Our views are then only conversions of the folder's own file, and to match that is to match the model.
            for source in (other for other in peers if other.own):
                wrong = [each.input for each in differences(wrong, [_encoder(model, source)], encode)]
        extent = f"In all, {len(wrong):,} of {count(len(cases), 'text')} differ."
        groups = _by_cause(model, encode, wrong, ordinary)
        if not peer.own:  # Beside a failure, the rare texts mostly show the same fault again.
            groups = {cause: group for cause, group in groups.items() if group[1]} or groups
        for cause, (text, is_ordinary) in groups.items():
            is_negligible = peer.own and len(wrong) * 100 < len(cases)
            level: Level = "note" if cause == _LEADING_SPACE or is_negligible else "warn"
            if is_ordinary:
                level = "warn" if peer.own else "fail"
            if level == "fail" or cause not in reported:
                reported.add(cause)
                yield _difference(model, peer, peers, level, cause, text, extent)
    if len(model.tokenizer.views) == 2 and not reported:
        loaded, raw = model.tokenizer.views
        for odd, _, _ in differences(cases, [loaded.encode_all], raw.encode_all)[:1]:
            yield VIEWS_DIFFER(
                text=excerpt(odd, width=40),
                sides=_sides(model, peers, odd),
                cause="AutoTokenizer and tokenizer.json differ.",
                fix="see files.views",
            )


def _by_cause(model: Model, encode: _Encode, wrong: list[str], ordinary: Sequence[str]) -> dict[str, tuple[str, bool]]:
    """For each cause its shortest text, and whether ordinary text shows it."""
    rare = sorted((text for text in wrong if text not in ordinary), key=len)
    starts = [*(text for text in wrong if text in ordinary), *rare[:: len(wrong) // 40 + 1]]
    groups: dict[str, tuple[str, bool]] = {}
    for start, text in zip(starts, shortest(starts, partial(_differing, model, encode)), strict=True):
        if text[0] in " \u2581" and start not in ordinary and not _differing(model, encode, [f"a{text}"]):
            cause = _LEADING_SPACE
        else:
            cause = next(name for name, pattern in _CAUSES.items() if re.search(pattern, text))
        groups.setdefault(cause, (text, start in ordinary))
    plain = groups.get("plain words")
    return {"plain words": plain} if plain and plain[1] else groups  # If even those differ, that explains all.


def _sides(model: Model, peers: list[Peer], text: str) -> str:
    camps: dict[tuple[int, ...], list[str]] = {}
    for view in model.tokenizer.views:
        camps.setdefault(tuple(view.encode(text)), []).append(view.name)
    for peer in peers:
        camps.setdefault(tuple(_encoder(model, peer)([text])[0]), []).append(peer.name)
    most, *rest = sorted(camps.values(), key=len, reverse=True)
    if len(most) > 1 and len(rest) == len(rest[0]) == 1:
        return f"{rest[0][0]} stands alone: {' and '.join(most)} agree."
    return f"there are {len(camps)} answers: {'; '.join(' and '.join(names) for names in camps.values())}."


def _difference(model: Model, peer: Peer, peers: list[Peer], level: Level, cause: str, text: str, extent: str) -> Fault:
    view = model.tokenizer.views[-1]
    expected, actual = contrast_ids(view, view.encode(text), view, _encoder(model, peer)([text])[0])
    return (ORDINARY_IDS if level == "fail" else OTHER_IDS)(
        peer=peer.name,
        text=cause,
        level=level,
        same_as=(f"parity.vocabulary/{slug(peer.name)}-used-ids",),
        input=quote(text),
        expected=expected,
        actual=actual,
        labels=("input", view.name, peer.name),
        cause=f"{extent} On this one, {_sides(model, peers, text)}",
        fix=(
            "strip a leading space where both must agree"
            if cause == _LEADING_SPACE
            else f"serve with the implementation that the model was trained with, or {peer.split_advice}"
        ),
    )


MARKERS = Kinds("parity.markers")
AS_TEXT = MARKERS.fail("{peer}-as-text", "{peer} spells {tokens} out as text.")
WHITESPACE = MARKERS.fail("{peer}-whitespace", "{peer} encodes the text beside a special token differently.")


@check("parity.markers", Need.TOKENIZER, Need.OTHER_FORMS)
def role_tokens(model: Model, run: Run) -> Iterator[Fault]:
    """Each other implementation reads the template's special tokens as single ids, and encodes text beside them alike.

    SentencePiece and mistral-common never read special tokens in text, by design, and are left out.

    Example: KerasHub's Llama 3 tokenizer spelled `<|start_header_id|>` out as text.

    Fix: declare the special tokens as special tokens in the other implementation.
    """
    view, used = model.tokenizer.view, list(dict.fromkeys((*model.chat.control_ids, *model.stops.end_of_turn_ids)))
    cases = [(n, context.format(view.piece(n))) for n in used for context in ("there.{}", "a {} b", "a\n{}\n")]
    cases = [(n, text) for n, text in cases if n in view.encode(text)]  # tokens.markers reports the others
    for peer in peers_that(model, lambda peer: peer.reads_role_tokens and not peer.encodes, "ids"):
        answers = zip(run.each(cases), peer.encode_all([text for _, text in cases]), strict=True)
        if spelled := [(n, text, theirs) for (n, text), theirs in answers if n not in theirs]:
            names = listing(dict.fromkeys(view.piece(n) for n, *_ in spelled), 4)
            _, text, theirs = spelled[0]
            yield AS_TEXT(
                peer=peer.name,
                tokens=names,
                input=quote(text),
                expected=view.show_near(view.encode(text)),
                actual=view.show_near(theirs),
                labels=("input", "this model", peer.name),
                cause="It does not know them as special tokens, so the model reads no turns in a chat.",
                fix=f"declare {names} as special tokens there, or pass it ids and not text",
            )
        elif model.chat.exists:
            yield from _around_role_tokens(model, peer)


def _around_role_tokens(model: Model, peer: Peer) -> Iterator[Fault]:
    view, prompt = model.tokenizer.views[-1], model.chat.template.attempt(Chat(TWO_TURNS))
    if not prompt or not _differing(model, peer.encode_all, [prompt]):
        return
    if _differing(model, peer.encode_all, texts.ORDINARY):
        return  # parity.ids reports that.
    expected, actual = contrast_ids(view, view.encode(prompt), view, peer.encode_all([prompt])[0])
    # Other libraries each have their own way with the space after a special token, which no file can change.
    is_ours = isinstance(peer, NativePeer) and not peer.is_draft
    yield WHITESPACE(
        peer=peer.name,
        level="fail" if is_ours else "warn",
        input=excerpt(prompt),
        expected=expected,
        actual=actual,
        labels=("prompt", view.name, peer.name),
        cause="Plain text gets the same ids, so it strips or adds whitespace at special tokens, in every chat.",
        fix="give its special tokens this model's lstrip, rstrip and normalized flags, or pass it ids and not text",
    )


DECODING = Kinds("parity.decoding")
DECODES = DECODING.fail("{peer}-ordinary-text", "{peer} decodes the same ids to different text.")
DECODES_RARE = DECODING.warn("{peer}-rare-text", DECODES.summary)


@check("parity.decoding", Need.TOKENIZER, Need.OTHER_FORMS)
def decoding(model: Model, run: Run) -> Iterator[Fault]:
    """Each other implementation decodes the same ids to the same text.

    Only texts on whose ids both agree are tried.

    Example: an export's tokenizer.json has lost its decoder, and replies come out with "Ġ" for each space.

    Fix: copy the decoder from this model.
    """
    view = model.tokenizer.views[-1]
    cases = [text for text in texts.ALL if text == text.strip(" ")]
    for peer in peers_that(model, lambda peer: not peer.encodes and peer.decode([5]) is not None, "decoded text"):
        agreed = {}
        for text, theirs, ours in run.each(zip(cases, peer.encode_all(cases), view.encode_all(cases), strict=True)):
            # Each library writes an unknown token in its own way.
            if theirs == ours and not any(n in view.added and view.added[n].special for n in ours):
                agreed[text] = ours
        decoders = [each.decode_all for each in reversed(model.tokenizer.views)]
        for ids, right, got in differences(list(agreed.values()), decoders, one_by_one(peer.decode))[:1]:
            expected, actual = contrast(right or "", got or "")
            yield (DECODES if ids in map(agreed.get, texts.ORDINARY) else DECODES_RARE)(
                peer=peer.name,
                level="warn" if peer.own else "fail",
                input=view.show_near(list(ids)),
                expected=expected,
                actual=actual,
                labels=("ids", view.name, peer.name),
                cause="Its decoder differs.",
                fix="give it this model's decoder",
            )
