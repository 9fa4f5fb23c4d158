"""The real processor: its placeholders against the features that the model's towers give."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytest_tokcheck.consumers.controls import Change, Configs, control, error_of, removals, values_in
from pytest_tokcheck.consumers.model_class import CONFIG
from pytest_tokcheck.consumers.processor import (
    PREPROCESSOR,
    PROCESSOR,
    QUESTION,
    Outcome,
    Processor,
    Request,
    processor_of,
)
from pytest_tokcheck.core.display import count, excerpt
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.model.weights import has_weights
from pytest_tokcheck.tokenizing.views import contrast_ids

_COPY = "copy the processor's files from the model that this came from, or call processor.save_pretrained()"
_MEDIA_IDS = ("files.media-ids/{name}", "files.embeddings/used-id")

PROCESSING = Kinds("dryrun.processor")
LOST = PROCESSING.fail(
    "files-missing",
    f"The model takes {{media}}, and the processor's config ({PREPROCESSOR}) is missing.",
    "AutoProcessor raises, and so do the servers.",
    _COPY,
)
DEFAULTS = PROCESSING.note("defaults", f"{PREPROCESSOR} is missing, so the processor's defaults stood in.", fix=_COPY)
UNLOADABLE = PROCESSING.fail("unloadable", "AutoProcessor cannot load the folder.")
UNPLACED = PROCESSING.fail(
    "{medium}-unplaced",
    "The template writes no placeholder for an {medium}, so none reaches the model.",
    "The prompt is the same with an {medium} part and without one.",
    "in the chat template, write the placeholder for each {medium} part",
    same_as=("template.media/{medium}-dropped",),
)
MISCOUNTED = PROCESSING.fail(
    "{medium}-count", "The processor writes {placeholders}, and the model makes {features}, for {what}."
)
RAISES = PROCESSING.fail("{medium}-raises", "{who} raises on {what}.")
NO_TEMPLATE = PROCESSING.warn(
    "no-template",
    "The processor has no chat template, though the tokenizer has one.",
    "A processor does not read the one in tokenizer_config.json, so processor.apply_chat_template() raises.",
    "move the template to chat_template.jinja",
)
OTHER_IDS = PROCESSING.warn(
    "other-ids",
    "The processor and the tokenizer give a chat without media different ids.",
    "Each applies its own copy of the template, and its own rule for special tokens.",
    "keep one template, in chat_template.jinja",
    same_as=("files.template-copies/{copy}-differs",),
)


@check("dryrun.processor", Need.DRY_RUN, Need.TOKENIZER, Need.TORCH)
def processor(model: Model, run: Run) -> Iterator[Fault]:
    """The processor loads, and writes as many placeholders as the model's class makes features.

    It gets images or audio of several sizes and counts, alone and in a batch. Without media, it must give a chat the
    ids that the tokenizer gives. A folder without weights may lack the processor's files if its defaults fit the model.

    Example: `image_seq_len` is 63, and the vision tower gives 64 vectors for each tile.

    Fix: correct the value that the finding names, or copy the processor's files from the base.
    """
    own = processor_of(model)
    lost = run.one(LOST(media=" and ".join(own.media).replace("image", "images"), file=PREPROCESSOR))
    folder = model.files.folder
    if not own.has_files and model.source.objects:
        raise Skip("a processor in memory is not checked: save the model, and check that")
    if not own.has_files and (folder.repo or has_weights(folder) or folder.matching("*.index.json")):
        yield lost
        return
    if error := error_of(lambda: own.loaded):
        yield _unloadable(own, error) if own.has_files else lost
        return
    if not own.has_files:
        yield DEFAULTS(cause="The folder has no weights, so it may hold only a part of the model.")
    for medium in own.media:
        requests = [request for request in own.requests if request.medium == medium]
        for request in run.each(requests):
            if not (outcome := own.attempt(request)).is_sound:
                fault = _unsound(own, request, outcome, is_first=request is requests[0])
                if fault:
                    yield (
                        fault if own.has_files or not outcome.is_placed else replace(lost, actual=fault.text("summary"))
                    )
                    return
    if own.has_files and model.chat.has_template:
        yield from _against_the_tokenizer(model, own.loaded)


def _unloadable(own: Processor, error: Exception) -> Fault:
    if "custom code" in str(error) or any("auto_map" in content for content in own.configs.values()):
        raise Skip("the processor is the model's own code, which a dry run does not run")
    evidence: dict[str, Any] = {"actual": first_line(error), "labels": ("", "", "error")}
    changes = removals(own.configs, PROCESSOR, PREPROCESSOR, said=error)
    changes.sort(key=lambda change: not change.name.endswith(("_type", "_class")))
    if change := control(own.configs, changes[:12], own.load):
        return UNLOADABLE(cause=change.blame(own.configs), fix=str(change), file=change.file, **evidence)
    if isinstance(error, AttributeError) and "video" in str(error):
        raise Skip("this processor needs its part for videos: pip install torchvision")
    cause = "The processor's files are incomplete, or do not belong to this model and its tokenizer."
    return UNLOADABLE(cause=cause, fix=_COPY, file=PREPROCESSOR, **evidence)


def _unsound(own: Processor, request: Request, outcome: Outcome, *, is_first: bool) -> Fault | None:
    """None where the model may just not take such a request."""
    if not outcome.is_placed:
        return UNPLACED(medium=request.medium, actual=excerpt(outcome.prompt), labels=("", "", "prompt"))
    is_counted = outcome.is_miscounted
    changes = list(_likely_changes(own, outcome))
    if is_first or is_counted:
        changes += removals(own.configs, PROCESSOR, PREPROCESSOR, said=outcome.error)
    change = control(own.configs, changes[:24] if own.has_files else (), lambda configs: own.passes(configs, request))
    if not (change or is_first or is_counted):
        return None
    more: dict[str, Any] = {"medium": request.medium, "what": request.title, "file": PREPROCESSOR}
    more["cause"], more["fix"] = "The processor's files do not fit the model's config.", _COPY
    if change:
        more |= {"cause": change.blame(own.configs), "fix": str(change), "file": change.file}
    if outcome.error:
        more |= {"actual": first_line(outcome.error), "labels": ("", "", "error")}
    if is_counted:
        return MISCOUNTED(
            placeholders=count(outcome.placeholders or 0, f"{request.medium} token"),
            features=count(outcome.features or 0, f"{request.medium} feature"),
            same_as=_MEDIA_IDS * (not outcome.placeholders),
            **more,
        )
    if not change and own.has_files:
        said = first_line(outcome.error) if outcome.error else ""
        raise Skip(f"the dry run raises, and no change to the files shows that they are at fault: {said}")
    who = own.model_class.name if outcome.tokens else "The processor"
    return RAISES(who=who, same_as=(*_MEDIA_IDS, "template.media/{medium}-repeated"), **more)


def _likely_changes(own: Processor, outcome: Outcome) -> Iterator[Change]:
    """The values of config.json, which the weights were built with, and those that would make the counts agree."""
    of_model = {path[-1]: value for path, value in values_in(own.model_class.native.config.to_dict())}
    tower = own.configs[CONFIG].get("vision_config") or {}
    of_model |= {"feature_size": of_model.get("num_mel_bins"), "merge_size": of_model.get("spatial_merge_size")}
    files: Configs = {name: own.configs.get(name, {}) for name in (PROCESSOR, PREPROCESSOR)}
    numbers = []
    for file, content in files.items():
        for path, value in values_in(content):
            if of_model.get(path[-1]) not in (None, value) and not isinstance(value, dict) and "_type" not in path[-1]:
                yield Change(file, path, of_model[path[-1]])
            if path[-1].endswith("size") and isinstance(value, dict) and type(side := tower.get("image_size")) is int:
                yield Change(file, path, {key: side if type(n) is int else n for key, n in value.items()})
            numbers += [(file, path, value)] * (type(value) is int)
    if outcome.features and outcome.placeholders:
        for file, path, number in numbers:
            if number and number * outcome.features % outcome.placeholders == 0:
                yield Change(file, path, number * outcome.features // outcome.placeholders)
    for name, default in own.unset_arguments().items():
        values = [of_model.get(name)]
        if type(default) is int and outcome.features and outcome.placeholders:
            values += [default * outcome.features // outcome.placeholders, default + 1]
        yield from (Change(PROCESSOR, (name,), value) for value in values if value not in (None, default))


def _against_the_tokenizer(model: Model, loaded: Any) -> Iterator[Fault]:
    if not getattr(loaded, "chat_template", None):
        yield NO_TEMPLATE(file=model.files.templates[0].file)
        return
    chat = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    try:
        ours = list(loaded.apply_chat_template(chat, **options)["input_ids"][0])
        theirs = loaded.tokenizer.apply_chat_template(chat, **options)["input_ids"]
    except Exception:  # Some take no chat without media, and template.renders reports a crash.
        return
    prefix = model.tokenizer.view.wrapping[0]  # A processor adds the BOS that its template leaves out.
    is_only_bos = ours == prefix + theirs and theirs[: len(prefix)] != prefix
    if ours != theirs and not is_only_bos and not model.chat.renderer.reads_clock:
        expected, actual = contrast_ids(model.tokenizer.view, theirs, model.tokenizer.view, ours)
        yield OTHER_IDS(expected=expected, actual=actual, labels=("", "tokenizer", "processor"))
