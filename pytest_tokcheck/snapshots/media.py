"""Snapshots of a processor: how many tokens it gives images and audio."""

from pytest_tokcheck.consumers.controls import error_of
from pytest_tokcheck.consumers.processor import REQUESTS, Outcome, processor_of
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.snapshots.document import Section
from pytest_tokcheck.snapshots.topic import BadInput, Topic


def _applies(model: Model) -> None:
    processor = processor_of(model)
    if not processor.has_files:
        raise Skip("the folder has no processor")
    if error := error_of(lambda: processor.loaded):
        raise Skip(f"the processor does not load: {first_line(error)}")


def _inputs(model: Model) -> list[Section]:
    return [Section(request.title) for request in processor_of(model).requests]


def _lines(model: Model, title: str) -> list[str]:
    processor, outcome = processor_of(model), Outcome()
    if not (request := next((each for each in REQUESTS if each.title == title), None)):
        raise BadInput(title)
    if error_of(processor.inputs, processor.loaded, request, outcome):
        return ["the processor raises"]
    counts = {"placeholders": outcome.placeholders, "tokens in the longest prompt": outcome.tokens}
    return [f"{what}: {number}" for what, number in counts.items() if number is not None] or ["no prompt"]


def _observe(model: Model, sections: list[Section]) -> list[Section]:
    return [Section(section.title, [], _lines(model, section.title)) for section in sections]


MEDIA = Topic("media", "The number of tokens for media", _applies, _inputs, _observe)
