"""The ids that config.json gives for images, audio and video."""

import re
from collections.abc import Iterator

from pytest_tokcheck.core.display import listing
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.media import media_fields
from pytest_tokcheck.model.turns import control_ids, is_control

IDS = Kinds("files.media-ids")
STALE = IDS.fail("{name}", "{field} is {token}, {problem}.")
UNNAMED = IDS.warn(
    "{medium}-placeholder", "The template writes {tokens} for {medium}, and config.json names none of them."
)


@check("files.media-ids", Need.TOKENS)
def media_ids(model: Model, run: Run) -> Iterator[Fault]:
    """The ids that config.json gives for image, audio and video tokens name those tokens.

    The model puts an image's features where it finds that id. Each id must be a special token, the one that the
    tokenizer knows by the same name if it has one; and the template's placeholder must hold one of them.

    Example: tokens are added to a vocabulary, and `image_token_index` still has the old number.

    Fix: set the field to the token's id in this vocabulary.
    """
    view, fields = model.tokenizer.view, media_fields(model.config)
    if not fields:
        raise Inapplicable("config.json names no token for images, audio or video")
    stale = False
    for field in run.each(fields):
        right = model.tokenizer.special_id(re.sub("_(id|index)$", "", field.path[-1]))
        # Some models count an image's own rows from the end of the vocabulary.
        if field.value != right and (
            right is not None or (view.token(field.value) is not None and not is_control(view, field.value))
        ):
            stale, edits = True, () if right is None else (field.set(right),)
            is_minor = right is not None and is_control(view, field.value) and "image_token" not in field.path[-1]
            yield STALE(
                name=" ".join(field.path),
                field=field,
                token=view.name_of(field.value),
                problem="an ordinary token" if right is None else f"and the tokenizer's is {view.name_of(right)}",
                level="warn" if is_minor else "fail",
                expected="a special token" if right is None else view.show([right]),
                actual=view.show([field.value]),
                cause="The processor writes one token, and the model looks for another.",
                fix=str(edits[0]) if edits else f"set {field} to the id of the placeholder",
                file=field.file,
                edits=edits,
            )
    if not stale and model.chat.exists:
        yield from _unnamed_placeholders(model, {field.value for field in fields})


def _unnamed_placeholders(model: Model, named: set[int]) -> Iterator[Fault]:
    view, form = model.tokenizer.view, model.chat.media_cases.format
    for kind in sorted(model.chat.media & form.placeholders.keys()):
        written = control_ids(view, form.placeholder_texts[kind])
        if written and named.isdisjoint(written) and not any(kind in name for name in model.tokenizer.special_tokens):
            yield UNNAMED(
                medium=kind,
                tokens=listing(map(view.name_of, written), 3),
                expected=view.show(written),
                actual=view.show(sorted(named)),
                labels=("", "template", "config.json"),
                cause="Unless the processor replaces the placeholder, the model finds no place for its features.",
                fix="make the template and the ids in config.json name the same tokens",
                file="config.json",
            )
