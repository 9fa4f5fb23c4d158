"""Images, audio and video."""

import re
from collections.abc import Iterator

from pytest_tokcheck.core.display import count, quote
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, broken_laws, check, law
from pytest_tokcheck.prompts.chat_format import MEDIA, ChatFormat
from pytest_tokcheck.prompts.tags import PYTHON_PARTS

_FEWEST_PATCHES = 3
_MISCOUNTED = "it writes {written} for {sent}, so the processor raises or loses it."
PLACEHOLDERS = Kinds("template.media")
DROPPED = PLACEHOLDERS.fail(
    "{medium}-dropped",
    "{renderer} drops the placeholder of {part}.",
    _MISCOUNTED,
    "write it once for each part",
    effect="drops",
)
REPEATED = PLACEHOLDERS.fail(
    "{medium}-repeated", "{renderer} repeats the placeholder of {part}.", _MISCOUNTED, DROPPED.fix, effect="garbles"
)
ONE_NUMBER = PLACEHOLDERS.warn(
    "number-repeated",
    "Two images get one number.",
    "it writes {tag} for several images.",
    "count the images of the whole chat, in a namespace",
    effect="garbles",
)
MOVED = PLACEHOLDERS.note(
    "image-moved",
    "{renderer} moves an image.",
    "the placeholders are written together, whatever their place.",
    "write each part in its place",
    effect="garbles",
)


@check("template.media", Need.PLAIN_CHAT, Need.CASES)
def media(model: Model, run: Run) -> Iterator[Fault]:
    """Each image, audio clip and video gets exactly one placeholder, in its place.

    It applies where the config says that the model takes them, or the template looks for them. The processor's own
    template is used if there is one. No image is loaded.

    Example: the template writes a placeholder for the first image only, and the processor raises on the second.

    Fix: write the placeholder once for each part.
    """
    cases = model.chat.media_cases
    if cases.features.isdisjoint(MEDIA) and not model.chat.media:
        raise Inapplicable("the model takes only text")
    return broken_laws(model, run, cases)


@law("template.media", "media", for_tasks=True)
def each_gets_its_placeholder(case: Case) -> Iterator[Fault]:
    # template.content reports a Python value.
    if case.error or not ({"media", "own"} & case.dimensions.keys()) or PYTHON_PARTS in case.text:
        return
    lists = (message["content"] for message in case.given.messages if isinstance(message.get("content"), list))
    types = [str(part.get("type")) for parts in lists for part in parts if isinstance(part, dict)]
    for kind in (kind for kind in MEDIA if kind in types):
        medium, placeholder = kind.removeprefix("input_").removesuffix("_url"), case.format.placeholders.get(kind)
        sent = sum(_how_many(case.format, each, placeholder) for each in types) if placeholder else types.count(kind)
        written = case.frame.count(placeholder) - case.format.plain_prompt.count(placeholder) if placeholder else 0
        if not placeholder and medium != kind and medium in case.format.placeholders:
            continue  # Processors and servers give such a part the type that the template knows.
        if written != sent:
            yield (DROPPED if written < sent else REPEATED)(
                medium=medium,
                part=f"{'a' if medium == 'video' else 'an'} {medium} part",
                written=count(written, "placeholder"),
                sent=sent,
                # A text model's template may know the type only to pass over it.
                level="fail" if placeholder or medium in case.cases.media else "warn",
                needs=kind,
                expected=f"{quote(placeholder)} {count(sent, 'time')}" if placeholder else "a placeholder",
            )
        elif placeholder and case.has("image-between") and case.spec.turns == "U":
            texts = [case.spans[value.mark] for value in case.values[:2] if value.mark in case.spans]
            if texts[1:] and placeholder not in case.text[texts[0].end : texts[1].start]:
                yield MOVED(place="any")


@law("template.media", "media", for_tasks=True)
def numbers_differ(case: Case) -> Iterator[Fault]:
    """Where placeholders are numbered, the processor finds each image by its number."""
    tags = case.format.tag.findall(case.format.placeholder_texts.get("image", ""))
    numbered = [tag for tag in tags if re.search(r"(?<!\d)[12](?!\d)", tag) and tag not in case.format.added_tokens]
    if len(numbered) == 1 and case.has("image") and not case.error:
        tags = re.findall(re.sub(r"\d+", r"\\d+", re.escape(numbered[0])), case.text)
        if twice := next((tag for tag in tags if tags.count(tag) > 1), None):
            yield ONE_NUMBER(tag=twice, at=case.text.rindex(twice), place="any")


def _how_many(form: ChatFormat, kind: str, placeholder: str) -> int:
    """One, unless the template itself writes a token for each of an image's patches."""
    times = form.placeholder_texts.get(kind, "").count(placeholder)
    return times if times > _FEWEST_PATCHES else min(times, 1)
