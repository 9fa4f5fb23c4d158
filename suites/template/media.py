"""Images, audio and video."""

import re
from collections.abc import Iterator

from pytest_tokcheck.checkpoint.media import media_fields
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.turns import control_ids, is_control
from pytest_tokcheck.core.display import count, listing, quote
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.format import MEDIA, Format
from pytest_tokcheck.template.markup import PYTHON_PARTS, TAG
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings_in

_FEWEST_PATCHES = 3


@check("template.media", Need.PLAIN_CHAT, Need.SURVEY)
def media(model: Model, run: Run) -> Iterator[Finding]:
    """Each image, audio clip and video gets exactly one placeholder, in its place.

    It applies where the config says that the model takes them, or the template looks for them. The processor's own
    template is used if there is one. No image is loaded.

    Example: the template writes a placeholder for the first image only, and the processor raises on the second.

    Fix: write the placeholder once for each part.
    """
    survey = model.chat.media_survey
    if survey.features.isdisjoint(MEDIA) and not model.chat.media:
        raise Inapplicable("the model takes only text")
    return findings_in(survey, run, _each_gets_its_placeholder, _numbers_differ)


def _each_gets_its_placeholder(trial: Trial) -> Iterator[Breach]:
    if trial.error or not ({"media", "own"} & trial.dimensions.keys()):
        return
    parts = [
        part
        for m in trial.given.messages
        if isinstance(m.get("content"), list)
        for part in m["content"]
        if isinstance(part, dict)
    ]
    for kind in (kind for kind in MEDIA if any(part.get("type") == kind for part in parts)):
        name, placeholder = kind.removeprefix("input_").removesuffix("_url"), trial.format.placeholders.get(kind)
        types = [str(part.get("type")) for part in parts]
        sent = sum(_how_many(trial.format, each, placeholder) for each in types) if placeholder else types.count(kind)
        written = trial.frame.count(placeholder) - trial.format.plain_prompt.count(placeholder) if placeholder else 0
        if PYTHON_PARTS in trial.text:
            return  # template.content reports a Python value.
        if written != sent:
            verb = "drops" if written < sent else "repeats"
            harm = f"it writes {count(written, 'placeholder')} for {sent}, so the processor raises or loses it."
            expected = f"{quote(placeholder)} {count(sent, 'time')}" if placeholder else "a placeholder"
            # A text model's template may know the type only to pass over it.
            most: Level = "fail" if placeholder or name in trial.survey.claims else "warn"
            yield Breach(
                f"{name}-{'dropped' if written < sent else 'repeated'}",
                f"The template {verb} the placeholder of {'a' if name == 'video' else 'an'} {name} part",
                harm,
                "write it once for each part",
                "drops" if written < sent else "garbles",
                most,
                kind,
                expected=expected,
            )
        elif placeholder and trial.has("image-between") and trial.recipe.turns == "U":
            yield from _is_between_its_texts(trial, placeholder)


def _numbers_differ(trial: Trial) -> Iterator[Breach]:
    """Where placeholders are numbered, the processor finds each image by its number."""
    tags = TAG.findall(trial.format.placeholder_texts.get("image", ""))
    numbered = [tag for tag in tags if re.search(r"(?<!\d)[12](?!\d)", tag)]
    if len(numbered) == 1 and trial.has("image") and not trial.error:
        tags = re.findall(re.sub(r"\d+", r"\\d+", re.escape(numbered[0])), trial.text)
        if twice := next((tag for tag in tags if tags.count(tag) > 1), None):
            harm, fix = f"it writes {twice} for several images.", "count the images of the whole chat, in a namespace"
            summary, at = "Two images get one number", trial.text.rindex(twice)
            yield Breach("number-repeated", summary, harm, fix, "garbles", "warn", at=at, detail="n")


def _how_many(form: Format, kind: str, placeholder: str) -> int:
    """One, unless the template itself writes a token for each of an image's patches."""
    times = form.placeholder_texts.get(kind, "").count(placeholder)
    return times if times > _FEWEST_PATCHES else min(times, 1)


def _is_between_its_texts(trial: Trial, placeholder: str) -> Iterator[Breach]:
    texts = [trial.spans[leaf.mark] for leaf in trial.leaves[:2] if leaf.mark in trial.spans]
    if texts[1:] and placeholder not in trial.text[texts[0].end : texts[1].start]:
        harm, fix = "the placeholders are written together, whatever their place.", "write each part in its place"
        yield Breach("image-moved", "The template moves an image", harm, fix, "garbles", "note", detail="moved")


@check("files.media-ids", Need.TOKENS)
def media_ids(model: Model, run: Run) -> Iterator[Finding]:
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
            yield Finding(
                "warn"
                if right is not None and is_control(view, field.value) and "image_token" not in field.path[-1]
                else "fail",
                f"{field} is {view.name_of(field.value)}, "
                + ("an ordinary token." if right is None else f"and the tokenizer's is {view.name_of(right)}."),
                key=" ".join(field.path),
                expected="a special token" if right is None else view.show([right]),
                actual=view.show([field.value]),
                cause="The processor writes one token, and the model looks for another.",
                fix=str(edits[0]) if edits else f"set {field} to the id of the placeholder",
                file=field.file,
                edits=edits,
            )
    if not stale and model.chat.exists:
        yield from _unnamed_placeholders(model, {field.value for field in fields})


def _unnamed_placeholders(model: Model, named: set[int]) -> Iterator[Finding]:
    view, form = model.tokenizer.view, model.chat.media_survey.format
    for kind in sorted(model.chat.media & form.placeholders.keys()):
        written = control_ids(view, form.placeholder_texts[kind])
        if written and named.isdisjoint(written) and not any(kind in name for name in model.tokenizer.special_tokens):
            yield Finding(
                "warn",
                f"The template writes {listing(map(view.name_of, written), 3)} for {kind}, "
                "and config.json names none of them.",
                key=f"{kind} placeholder",
                expected=view.show(written),
                actual=view.show(sorted(named)),
                labels=("", "template", "config.json"),
                cause="Unless the processor replaces the placeholder, the model finds no place for its features.",
                fix="make the template and the ids in config.json name the same tokens",
                file="config.json",
            )
