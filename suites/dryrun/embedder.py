"""sentence-transformers: it loads the folder, and a text's vector is its own."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_tokcheck.consumers.batches import TEXTS, are_alike
from pytest_tokcheck.consumers.controls import Change, Configs, control, error_of, removals, values_in
from pytest_tokcheck.consumers.embedder import SentenceModel
from pytest_tokcheck.consumers.model_class import CONFIG
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Skip, first_line
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG

EMBEDDER = Kinds("dryrun.embedder")
RAISES = EMBEDDER.fail("raises", "sentence-transformers cannot {do}.", same_as=("files.embedder-limits/no-pad",))
PADDING_COUNTS = EMBEDDER.warn(
    "padding-changes-vector",
    "A text gets another {result} in a padded batch than alone.",
    same_as=("files.embedder-limits/left-padding", "dryrun.batch/padding-changes-output"),
)
TOO_LONG = EMBEDDER.fail(
    "long-text", "sentence-transformers raises on a long text.", same_as=("files.embedder-limits/beyond-positions",)
)
_LIMITS = "sentence_bert_config.json"
ONE_VECTOR = EMBEDDER.fail("one-vector", "Every text gets the same vector.")
OTHER_WIDTH = EMBEDDER.warn("dimension", "The model says that its vectors have {stated} values, and they have {real}.")


@check("dryrun.embedder", Need.DRY_RUN, Need.TOKENIZER, Need.TORCH)
def embedder(model: Model, run: Run) -> Iterator[Fault]:
    """sentence-transformers loads an embedder or a reranker, and a text's vector is the same alone and in a batch.

    Two texts must get two vectors, of the size that the model states. A long text must be cut to fit.

    Example: a decoder is given CLS pooling, so each text's vector is that of BOS.

    Fix: correct the value that the finding names.
    """
    own = SentenceModel(model)
    if model.files.embedder and model.files.embedder.lacks_pooling_file:
        raise Skip("the pooling's config is missing: see files.pooling")

    def vectors(configs: Configs) -> tuple[Any, Any]:
        return own.vectors(own.load(configs))

    seen: list[Any] = run.one([])
    if error := error_of(lambda: seen.append(own.load(own.configs))):
        yield _raises(own, "load the model", error, own.load)
        return
    if error := error_of(lambda: seen.extend(own.vectors(seen[0]))):
        yield _raises(own, "encode a text", error, vectors)
        return
    loaded, alone, batch = seen
    if error := error_of(own.take_long_text, loaded):
        limits = [Change(_LIMITS, ("max_seq_length",), loaded.max_seq_length - less) for less in (2, 1)]
        limits.append(Change(_LIMITS, ("max_seq_length",), 512))
        evidence = {"actual": first_line(error), "labels": ("", "", "error")}
        yield _controlled(
            TOO_LONG, own, limits, lambda configs: not error_of(own.take_long_text, own.load(configs)), **evidence
        )

    def is_steady(configs: Configs) -> bool:
        alone, batch = vectors(configs)
        return are_alike(alone, batch[0])

    if not are_alike(alone, batch[0]):
        result = "score" if own.kind == "CrossEncoder" else "vector"
        yield _controlled(PADDING_COUNTS, own, _padding_changes(model), is_steady, result=result, input=quote(TEXTS))
    elif own.kind == "SentenceTransformer" and are_alike(*batch):
        yield _controlled(ONE_VECTOR, own, _poolings(own), lambda configs: not are_alike(*vectors(configs)[1]))
    elif own.kind == "SentenceTransformer" and (stated := own.stated_width(loaded)) not in (None, len(alone)):
        changes = _widths(own, len(alone))
        is_true = lambda configs: own.stated_width(own.load(configs)) == len(alone)  # noqa: E731
        yield _controlled(OTHER_WIDTH, own, changes, is_true, stated=stated, real=len(alone))


def _controlled(
    kind: Kind, own: SentenceModel, changes: list[Change], passes: Callable[[Configs], object], **more: Any
) -> Fault:
    if not (change := control(own.configs, changes, passes)):
        said = kind.summary.format(**more).rstrip(".")
        raise Skip(f"{said}, and no change to the files shows that they are at fault")
    return kind(cause=change.blame(own.configs), fix=str(change), file=change.file, **more)


def _raises(own: SentenceModel, do: str, error: Exception, trial: Callable[[Configs], object]) -> Fault:
    evidence: dict[str, Any] = {"do": do, "actual": first_line(error), "labels": ("", "", "error")}
    width = getattr(own.model_class.native.config.get_text_config(), "hidden_size", 0)
    changes = [*removals(own.configs, *own.files, said=error)[:12], *_widths(own, width)]
    if change := control(own.configs, changes, lambda configs: [trial(configs)]):
        return RAISES(cause=change.blame(own.configs), fix=str(change), file=change.file, **evidence)
    if error_of(lambda: own.vectors(own.load(own.configs, bare=True))):
        raise Skip(f"the dry run raises, and no change to the files shows that they are at fault: {first_line(error)}")
    cause = "The transformer alone works, so the fault lies in modules.json or in a module that it names."
    fix = "restore modules.json and the folders that it names from the model that this came from"
    return RAISES(cause=cause, fix=fix, file="modules.json", **evidence)


def _widths(own: SentenceModel, width: int) -> list[Change]:
    places = ((file, path) for file in own.files for path, _ in values_in(own.configs[file]))
    return [Change(file, path, width) for file, path in places if path[-1].endswith(("dimension", "in_features"))]


def _poolings(own: SentenceModel) -> list[Change]:
    return [Change(file, ("pooling_mode",), "lasttoken") for file in own.files if "Pooling" in file]


def _padding_changes(model: Model) -> list[Change]:
    tokenizer = model.tokenizer.loaded.tokenizer
    return [
        Change(TOKENIZER_CONFIG, ("padding_side",), "right" if tokenizer.padding_side == "left" else "left"),
        Change(CONFIG, ("pad_token_id",), tokenizer.pad_token_id),
        Change(TOKENIZER_CONFIG, ("model_input_names",), [*tokenizer.model_input_names, "attention_mask"]),
    ]
