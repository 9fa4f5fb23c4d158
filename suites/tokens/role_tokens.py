"""Whether special tokens are single tokens, and are hidden when they should be."""

from collections.abc import Iterator

from pytest_tokcheck.core.display import listing, quote
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.observing.token_flags import describe_edits, flag_edits
from pytest_tokcheck.tokenizing.views import View

_CONTEXTS = ("there.{}", "word{}", "a {}", "a\n{}", "{}", "{}word", "7{}7", "{}{}")


MARKERS = Kinds("tokens.markers")
USED_SPLIT = MARKERS.fail("used-token-split", "{tokens_are} not always one token.")
UNUSED_SPLIT = MARKERS.warn("unused-token-split", USED_SPLIT.summary)


@check("tokens.markers", Need.TOKENIZER)
def role_tokens(model: Model, run: Run) -> Iterator[Fault]:
    """Each special token is one id wherever it stands, in both views.

    Every added token is tried after a letter, a digit, punctuation, a space, a newline and another special token. One
    that the template writes, or that ends a reply, fails if it falls apart. Plain-text role headers are no special
    tokens.

    Example: with `"normalized": true`, "there.</s>" encodes as ".</", "s", ">". A model trained on that writes the
    special token as text and never stops.

    Fix: set `normalized` and `single_word` to false for the token, in every file that lists it.
    """
    used = {model.tokenizer.view.piece(n) for n in (*model.chat.control_ids, *model.stops.end_of_turn_ids)}
    for view in model.tokenizer.views:
        # Another view's token counts too: the file may have lost one that the config still declares.
        declared = {t.text for t in view.added.values() if t.special and not t.single_word} | used
        ordered = sorted(declared, key=lambda text: (text not in used, view.id_of(text) or 0))
        cases = [(text, context.format(text, text)) for text in ordered for context in _CONTEXTS]
        run.batch(cases)
        broken: dict[str, tuple[str, list[int]]] = {}
        for (text, case), ids in zip(cases, view.encode_all([case for _, case in cases]), strict=True):
            if ids.count(view.id_of(text)) < case.count(text):  # type: ignore[arg-type]
                broken.setdefault(text, (case, ids))
        for text in used - broken.keys():  # The loader's own options apply only on this path.
            if view.id_of(text) not in (ids := view.encode(case := _CONTEXTS[0].format(text))):
                broken[text] = (case, ids)
        if harmful := [text for text in broken if text in used]:
            yield _finding(model, view, harmful, *broken[harmful[0]], harmful=model.kind != "encoder")
        if (spare := [text for text in broken if text not in used]) and model.chat.exists:
            yield _finding(model, view, spare, *broken[spare[0]], harmful=False)


def _finding(model: Model, view: View, names: list[str], case: str, ids: list[int], *, harmful: bool) -> Fault:
    token = view.added.get(view.id_of(names[0]))  # type: ignore[arg-type]
    flag = next((flag for flag in ("single_word", "normalized") if getattr(token, flag, False)), None)
    edits = flag_edits(model, names, {flag: False}) if flag else ()
    if flag:
        cause, fix = (
            f'In {view.name} it has "{flag}": true, so it is matched only in some contexts.',
            describe_edits(edits),
        )
    elif token is None:
        cause, fix = f"{view.name} does not list it among its added tokens.", f"add it to added_tokens in {view.name}"
    else:
        cause = f"{view.name} is set to split special tokens, or another added token overlaps it."
        fix = 'in tokenizer_config.json, remove "split_special_tokens", or remove the overlapping token'
    return (USED_SPLIT if harmful else UNUSED_SPLIT)(
        tokens_are=f"{listing(names, 3)} {'is' if len(names) == 1 else 'are'}",
        same_as=("files.agreement/used-token-missing",)
        if token is None
        else ()
        if flag
        else ("tokens.markers/used-token-split",),
        input=quote(case),
        expected=view.show([token.id]) if token else f"one id for {names[0]}",
        actual=view.show_near(ids),
        cause=f"{cause}\nThe model then reads the special token as text, and in training learns to spell it out.",
        fix=fix,
        edits=edits,
    )
