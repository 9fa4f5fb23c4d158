"""The model's own class: it is built, takes a batch, and stops."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_tokcheck.backends.loader import transformers_version
from pytest_tokcheck.backends.private import classes_by_task
from pytest_tokcheck.consumers import batches
from pytest_tokcheck.consumers.controls import Change, Configs, by_mention, control, error_of, removals
from pytest_tokcheck.consumers.model_class import (
    CONFIG,
    ModelClass,
    class_named,
    hollow_model,
    model_class_of,
    resolved,
    shapes_of,
)
from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.errors import Inapplicable, Skip, first_line
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import GENERATION, TOKENIZER_CONFIG

_BAD_ID = ("files.config-ids/{config}-{name}", "files.config-ids/{config}-{name}-stops", "files.embeddings/used-id")
_NO_STOP = tuple(f"stop.turn-end/{key}" for key in ("{reply}-runs-on", "reply-runs-on", "no-stop-id"))
_MAY_NOT_STOP = ("stop.turn-end/{reply}-may-run-on", "stop.turn-end/perhaps-no-stop-id")

CLASS = Kinds("dryrun.class")
UNBUILT = CLASS.fail("unbuilt", "transformers {version} cannot build the model from config.json.")
UNKNOWN_TYPE = CLASS.fail("model-type", "transformers cannot load the model: {problem}.")
UNKNOWN_CLASS = CLASS.warn(
    "architectures",
    "config.json names the class {declared}, which is not the one that transformers loads.",
    "Servers and converters choose their code by that name, and transformers by model_type.",
)
ABSENT_HEAD = CLASS.warn(
    "alignment-heads",
    "alignment_heads names the head {head}, and the decoder has {layers} layers of {heads} heads.",
    "They are those of a larger model, so asking for the times of words raises IndexError.",
    f"in {GENERATION}, give alignment_heads of this decoder, such as all heads of its last layer",
)


@check("dryrun.class", Need.DRY_RUN, Need.TORCH)
def model_class(model: Model, run: Run) -> Iterator[Fault]:
    """transformers builds the model from config.json, and `architectures` names the class that it builds.

    Example: a model is saved from inside FSDP, and `architectures` says `FSDPLlamaForCausalLM`.

    Fix: correct the value that the finding names.
    """
    own = run.one(model_class_of(model))
    named = class_named(own.declared)
    if not own.is_of_a_known_type and named:
        stated = own.configs[CONFIG].get("model_type")
        change = Change(CONFIG, ("model_type",), named.config_class.model_type)
        if control(own.configs, [change], own.build):
            problem = f"it knows no model_type {quote(stated)}" if stated else "config.json has no model_type"
            cause = f"The Auto classes go by model_type, and that of {own.declared} is {quote(change.value)}."
            # A newer model may keep an older one's class name for the servers.
            level: Level = "warn" if stated and stated.lower() != change.value else "fail"
            yield UNKNOWN_TYPE(problem=problem, level=level, cause=cause, fix=str(change), file=CONFIG)
            return
    if own.error:
        yield _unbuilt(model, own, own.error)
        return
    yield from _absent_heads(own)
    if own.is_bare:
        return
    if own.declared != own.name and (named or _is_a_spelling_of(own.declared, own.name)) and _differs(own, named):
        change = Change(CONFIG, ("architectures",), [own.name], is_the_fix=not named)
        fix = f"{change}; or, if the weights are those of {own.declared}, correct model_type" if named else str(change)
        yield UNKNOWN_CLASS(
            declared=own.declared,
            expected=own.name,
            actual=own.declared,
            labels=("", "by model_type", "architectures"),
            fix=fix,
            file=CONFIG,
            edits=change.edits,
        )


def _absent_heads(own: ModelClass) -> Iterator[Fault]:
    config, heads = own.native.config, own.configs.get(GENERATION, {}).get("alignment_heads")
    sizes = [getattr(config, name, 0) for name in ("decoder_layers", "decoder_attention_heads")]
    for head in heads if isinstance(heads, list) and all(sizes) else ():
        if isinstance(head, list) and any(type(n) is int and n >= most for n, most in zip(head, sizes, strict=False)):
            yield ABSENT_HEAD(head=head, layers=sizes[0], heads=sizes[1], file=GENERATION)


def _is_a_spelling_of(declared: object, name: str) -> bool:
    return isinstance(declared, str) and declared.lower().endswith(name.lower())


def _differs(own: ModelClass, named: Any) -> bool:
    """Many classes are copies of each other."""
    if not named:
        return True
    if not any(own.declared in table.values() for table in classes_by_task().values()):
        return False
    shapes: list[Any] = []
    configs = {CONFIG: own.configs[CONFIG] | {"model_type": named.config_class.model_type}}
    error_of(lambda: shapes.append(shapes_of(hollow_model(named, resolved(configs)))))
    return bool(shapes) and sorted(shapes[0].values()) != sorted(shapes_of(own.native).values())


def _unbuilt(model: Model, own: ModelClass, error: Exception) -> Fault:
    if own.has_own_code:
        raise Skip(f"transformers' class does not take the config, and the model's own code may: {first_line(error)}")
    change = control(own.configs, [*_id_changes(model, own), *removals(own.configs, CONFIG, said=error)], own.build)
    if not change and not error_of(resolved, own.configs):
        raise _uncontrolled(error)
    if not change:
        cause, fix = "AutoConfig raises on the file.", f"in {CONFIG}, correct what the error names"
        return UNBUILT(version=transformers_version(), cause=cause, fix=fix, file=CONFIG, **_error(error))
    return _fault(UNBUILT, own, change, version=transformers_version(), **_error(error))


def _error(error: Exception) -> dict[str, Any]:
    return {"actual": first_line(error), "labels": ("input", "", "error")}


def _uncontrolled(error: Exception) -> Skip:
    return Skip(f"the dry run raises, and no change to the files shows that they are at fault: {first_line(error)}")


def _fault(kind: Kind, own: ModelClass, change: Change, **more: Any) -> Fault:
    same_as = _BAD_ID if change.path[-1].endswith("_token_id") else ()
    cause = change.blame(own.configs)
    return kind(cause=cause, fix=str(change), file=change.file, edits=change.edits, same_as=same_as, **more)


def _id_changes(model: Model, own: ModelClass) -> Iterator[Change]:
    """The ids that the tokenizer gives, in place of those of the configs."""
    try:
        pad, eos = map(model.tokenizer.special_id, ("pad_token", "eos_token"))
    except Skip:
        return
    for file in (CONFIG, GENERATION):
        fields = model.config.fields(file, "pad_token_id")
        sections = [(key, "pad_token_id") for key in ("text_config",) if key in own.configs.get(file, {})]
        for path in [field.path for field in fields] or [*sections, ("pad_token_id",)] * (file in own.configs):
            yield Change(file, path, eos if pad is None else pad, is_the_fix=pad is not None)
    if model.kind == "seq2seq" and pad is not None:
        yield Change(GENERATION if GENERATION in own.configs else CONFIG, ("decoder_start_token_id",), pad)


BATCH = Kinds("dryrun.batch")
RAISES = BATCH.fail("raises", "{call} raises on the tokenizer's output.")
RAISES_IN_A_BATCH = BATCH.warn("raises-in-a-batch", "{call} raises on {what}.")
PADDING_COUNTS = BATCH.fail(
    "padding-changes-output", "{call} gives a text another result in a padded batch than alone."
)


@check("dryrun.batch", Need.DRY_RUN, Need.TOKENIZER, Need.TORCH)
def batch(model: Model, run: Run) -> Iterator[Fault]:
    """The model's class takes what the tokenizer gives, for its own task, and padding does not change a text's result.

    A generative model runs `generate()` with its generation config. A classifier or an encoder gets a text alone, in a
    padded batch, and as a pair. A fault counts only if the same run passes with one value of the files changed.

    Example: a classifier's `pad_token_id` is not the tokenizer's, so in a batch it scores a short text by its padding.

    Fix: correct the value that the finding names.
    """
    own = model_class_of(model)
    batches.require_text_input(own.native)
    tokenizer, generates = model.tokenizer.loaded.tokenizer, batches.generates(own.native)
    call = f"{own.name}.generate()" if generates else own.name

    def taking(*texts: Any) -> Callable[[Any, Configs], Any]:
        def take(native: Any, configs: Configs) -> Any:
            inputs = batches.encoded(tokenizer, configs, texts)
            if generates:
                return batches.generate(native, configs, inputs)
            decoder = {"decoder_input_ids": inputs["input_ids"]} if _needs_decoder_ids(native) else {}
            return batches.outputs(native, inputs | decoder)

        return take

    def is_steady(native: Any, configs: Configs) -> bool:
        return batches.are_alike(taking(batches.TEXTS[0])(native, configs), taking(*batches.TEXTS)(native, configs))

    requests = {"a padded batch": batches.TEXTS} | ({} if generates else {"a pair of texts": (batches.PAIR,)})
    for what, texts in run.each(requests.items()):
        if isinstance(error := own.attempt(taking(*texts)), Exception):
            alone = own.attempt(taking(batches.TEXTS[0]))
            kind, error = (RAISES, alone) if isinstance(alone, Exception) else (RAISES_IN_A_BATCH, error)
            changes = [*_input_changes(model, own), *removals(own.configs, GENERATION, CONFIG, said=error)]
            changes = by_mention(changes, error)
            trial = own.trial(lambda native, configs, texts=texts: [taking(*texts)(native, configs)])  # type: ignore[misc]
            if not (change := control(own.configs, changes, trial)):
                raise _uncontrolled(error)
            yield _fault(kind, own, change, call=call, what=what, **_error(error))
            return
    if not generates and not own.native.config.is_encoder_decoder and own.attempt(is_steady) is False:
        if not (change := control(own.configs, _input_changes(model, own), own.trial(is_steady))):
            raise Skip("padding changes the class's output, and no change to the files shows that they are at fault")
        fault = _fault(PADDING_COUNTS, own, change, call=call, input=quote(batches.TEXTS))
        if not (model.files.embedder and change.file == TOKENIZER_CONFIG):  # dryrun.embedder asks its real reader.
            yield fault


def _needs_decoder_ids(native: Any) -> bool:
    return bool(native.config.is_encoder_decoder and native.base_model is native)


def _input_changes(model: Model, own: ModelClass) -> Iterator[Change]:
    yield from _id_changes(model, own)
    tokenizer = model.tokenizer.loaded.tokenizer
    if "token_type_ids" in (names := tokenizer.model_input_names):
        kept = [name for name in names if name != "token_type_ids"]
        yield Change(TOKENIZER_CONFIG, ("model_input_names",), kept, is_the_fix=batches.generates(own.native))
    if "attention_mask" not in names:
        yield Change(TOKENIZER_CONFIG, ("model_input_names",), [*names, "attention_mask"], is_the_fix=True)
    yield Change(TOKENIZER_CONFIG, ("padding_side",), "right" if tokenizer.padding_side == "left" else "left")


RUNS_ON = Kinds("dryrun.stops").fail(
    "{reply}-runs-on",
    "generate() goes on after the end of a {reply}.",
    "The generation config that transformers resolves for {name} lacks this stop id.",
    same_as=(*_NO_STOP, *_MAY_NOT_STOP, "stop.suppressed/suppress-tokens", "stop.suppressed/{setting}"),
)


@check("dryrun.stops", Need.DRY_RUN, Need.GENERATIVE, Need.PLAIN_CHAT, Need.TOKENIZER, Need.TORCH)
def stops(model: Model, run: Run) -> Iterator[Fault]:
    """The real `generate()` stops when the model is made to write the end of a reply, or of a tool call.

    It tries the stop ids that the files promise. `stop.turn-end` reports those that the files lack.

    Example: the stop id stands at the top of a multimodal config.json, and transformers reads the one in `text_config`.

    Fix: add the id to `eos_token_id` in generation_config.json.
    """
    own = model_class_of(model)
    batches.require_text_input(own.native)
    if model.kind == "seq2seq" or not batches.generates(own.native) or model.config.own_generation:
        raise Inapplicable(f"{own.name} does not use transformers' generate() on chats")
    inputs = batches.encoded(model.tokenizer.loaded.tokenizer, own.configs, batches.TEXTS[:1])
    inputs.pop("token_type_ids", None)
    endings = {"tool call": model.chat.turns.tool_call(), "reply": model.chat.ending}
    ends = {n: what for what, end in endings.items() if end for n in end.role_tokens if n in model.stops.ids}
    if not ends or not model.stops.field:
        raise Inapplicable("the files promise no stop id for the end of a reply: see stop.turn-end")
    for token, what in run.each(ends.items()):

        def stops_on(native: Any, configs: Configs, token: int = token) -> bool:
            return batches.stops_on(native, configs, inputs, [token])

        stopped = own.attempt(stops_on)
        if isinstance(stopped, Exception):
            raise Skip(f"generate() raises: see dryrun.batch ({first_line(stopped)})")
        change = Change(GENERATION, ("eos_token_id",), list(model.stops.ids), is_the_fix=True)
        if not stopped and control(own.configs, [change], own.trial(stops_on)):
            shown = model.tokenizer.view.show([token])
            yield RUNS_ON(reply=what, name=own.name, input=shown, labels=("forced", "", ""), fix=change.edits[0])
        elif not stopped:
            raise Skip("generate() does not stop, and no change to the files shows that they are at fault")
