"""The embeddings and the head, from safetensors headers and single rows. None of these loads the weights."""

import re
from collections.abc import Iterator

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import listing, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.adapter import SavedRows, saved_rows
from pytest_tokcheck.files.tensors import ADAPTER_FILE, DamagedWeights, StoredTensors, Tensors
from pytest_tokcheck.model.lineage import may_be_base
from pytest_tokcheck.model.turns import control_ids
from pytest_tokcheck.observing.embedding_rows import sample_ids, untrained_rows

_TRAIN_ROWS = 'train again with modules_to_save=["embed_tokens", "lm_head"] in the LoraConfig'


SHAPES = Kinds("generate.shapes")
DAMAGED = SHAPES.fail("damaged", "{damage}.")
VOCAB_SIZE = SHAPES.fail("vocab-size", "{table} has {rows} rows, and vocab_size is {size}.")


@check("generate.shapes", Need.GENERATIVE, Need.TENSORS, proves_suite=False)
def shapes(model: Model, run: Run) -> Iterator[Fault]:
    """The weight files are whole, and the embeddings and the head have the size that config.json gives.

    Otherwise transformers refuses to load the model.

    Example: `vocab_size` is raised by hand for a new token, and the weights are not resized.

    Fix: download the shard again; or resize the embeddings and save the model, which updates the config too.
    """
    try:
        tensors = StoredTensors(model.files.folder, adapter=True) if model.files.is_adapter else model.weights.tensors
        run.batch(tensors.check_local_files() or tensors.names)
    except DamagedWeights as damage:
        yield DAMAGED(
            damage=damage, cause="The weights cannot be loaded.", fix="download or save them again", file=damage.file
        )
        return
    declared = model.config.number("vocab_size")
    if model.files.is_adapter or not declared:
        return
    for table in filter(None, (model.weights.tensors.embeddings, model.weights.tensors.head)):
        # Quantizers pack a head into other shapes, and some vision models keep a few image rows beside the text's.
        if (
            table.shape[0] != declared.value
            and table.dtype in ("F32", "F16", "BF16")
            and len(declared.path) == 1
            and "auto_map" not in model.config.read("config.json")
        ):
            yield VOCAB_SIZE(
                table=table.name,
                rows=f"{table.shape[0]:,}",
                size=f"{declared.value:,}",
                expected=f"{declared.value:,}, from {declared}",
                actual=f"{list(table.shape)}, from {table.file}",
                cause="The config and the weights were not saved together, so loading raises a size mismatch.",
                fix=f"{declared.set(table.shape[0])}; for new tokens, call resize_token_embeddings and save the model",
                file="config.json",
            )
            return


TIED = Kinds("generate.tied-head")
HEAD_DIFFERS = TIED.fail("head-differs", "tie_word_embeddings is on, but the stored head is not the embeddings.")
HEAD_MISSING = TIED.fail("head-missing", "tie_word_embeddings is off, but no head is stored.")


@check("generate.tied-head", Need.GENERATIVE, Need.TENSORS, proves_suite=False)
def tied_head(model: Model, run: Run) -> Iterator[Fault]:
    """With `tie_word_embeddings` on, a stored head equals the embeddings. With it off, a head is stored.

    Runtimes that obey the flag throw a trained head away, and with it what a fine-tune learned about stopping.

    Example: a LoRA with `lm_head` in `modules_to_save` is merged into a tied model, and the flag stays on.

    Fix: set `tie_word_embeddings` to what the weights have.
    """
    if model.files.is_adapter:
        raise Inapplicable("an adapter has no config of its own")
    tensors, flags = model.weights.tensors, model.config.fields("config.json", "tie_word_embeddings")
    embeddings, head = tensors.embeddings, tensors.head
    if embeddings is None or len({field.value for field in flags}) != 1:
        raise Inapplicable("config.json does not say plainly whether the head is tied")
    flag = run.one(flags[0])
    if flag.value and head and head.shape == embeddings.shape:
        ids = [*model.stops.end_of_turn_ids, *model.chat.control_ids, *sample_ids(head.shape[0])]
        ids = [n for n in ids if n < head.shape[0]]
        ours, theirs = head.rows(ids), embeddings.rows(ids)
        gaps = abs(ours - theirs).max(axis=1) / (abs(theirs).max(axis=1) + 1e-12)
        if gaps.max() <= 0.01:  # more than storing one in 16 bits can explain
            return
        evidence = f"the row of {model.tokenizer.view.name_of(ids[gaps.argmax()])} in {head} differs"
        cause = "Runtimes that obey the flag replace the trained head by the embeddings."
    elif not flag.value and not head and not any(re.search("head|output|proj_out", name) for name in tensors.names):
        evidence = f"only {embeddings}"
        cause = "transformers makes up a random head, and the model writes noise."
    else:
        return
    edit = flag.set(not flag.value)
    # transformers 5 turns the flag on as it loads any T5, and then keeps a head that differs.
    is_t5 = flag.value and model.kind == "seq2seq"
    yield (HEAD_DIFFERS if flag.value else HEAD_MISSING)(
        level="warn" if is_t5 else "fail",
        expected=f"{flag}: {quote(flag.value)}",
        actual=evidence,
        labels=("", "config", "weights"),
        cause=cause,
        fix=edit,
    )


ROWS = Kinds("generate.rows")
EVERYDAY_UNTRAINED = ROWS.fail("everyday-token", "The model has no trained embedding row for {tokens}.")
RARE_UNTRAINED = ROWS.warn("rare-token", EVERYDAY_UNTRAINED.summary)


@check("generate.rows", Need.GENERATIVE, Need.TENSORS, proves_suite=False)
def rows(model: Model, run: Run) -> Iterator[Fault]:
    """The rows of the template's special tokens are trained: not zero, and no copies of unused rows.

    A base model reserves rows for chat special tokens without training them, and LoRA does not touch them. The model
    then cannot tell the special tokens apart, or choose the end-of-turn token over its twins.

    Example: a LoRA on Llama 3's base uses the Instruct template, whose `<|eot_id|>` has a row of zeros there.

    Fix: train the embeddings and the head too, or start from a model that has learned these special tokens.
    """
    model.weights.tensors  # noqa: B018
    plain = (
        control_ids(model.tokenizer.view, model.chat.renderer.attempt(Chat(examples.TWO_TURNS)) or "")
        if model.chat.exists
        else []
    )
    ids = list(run.each(dict.fromkeys((*model.stops.end_of_turn_ids, *model.chat.control_ids))))
    found = list(untrained_rows(model, ids))
    everyday = [row for row in found if row.token_id in (*plain, *model.stops.end_of_turn_ids)]
    if found:
        first = (everyday or found)[0]
        names = listing(dict.fromkeys(model.tokenizer.view.piece(row.token_id) for row in everyday or found), 4)
        certain = everyday and model.chat.exists and not may_be_base(model)
        is_new = model.files.is_adapter and model.base.tokenizer.view.token(first.token_id) is None
        yield (EVERYDAY_UNTRAINED if certain else RARE_UNTRAINED)(
            tokens=names,
            same_as=("generate.adapter/used-token-without-{part}",) if is_new else (),
            input=model.tokenizer.view.show([first.token_id]),
            expected="an embedding row of its own",
            actual=f"in {first.table}, it {first.problem}",
            cause=(
                "These embedding rows are untrained, as the base reserved them or resizing made them, "
                "so the model cannot read or choose these special tokens."
            ),
            fix=_TRAIN_ROWS,
            file=first.table.file,
        )


ADAPTER = Kinds("generate.adapter")
USED_UNSAVED = ADAPTER.fail(
    "used-token-without-{part}", "The adapter adds {tokens}, and saves no {part} row for {them}."
)
UNUSED_UNSAVED = ADAPTER.warn("unused-token-without-{part}", USED_UNSAVED.summary)
MISFIT = ADAPTER.fail("misfit", "The adapter does not fit its base.")


@check("generate.adapter", Need.TENSORS, proves_suite=False)
def adapter(model: Model, run: Run) -> Iterator[Fault]:
    """An adapter fits its base, and saves the embedding and head rows of the tokens that it adds.

    LoRA trains neither table by default. A new token's embedding rows are then random each time the adapter is loaded.

    Example: `<|im_end|>` is added for a ChatML fine-tune, with no `modules_to_save`.

    Fix: train with `modules_to_save=["embed_tokens", "lm_head"]`.
    """
    if not model.files.is_adapter:
        raise Inapplicable("the model is not an adapter")
    own, (embeddings, head) = StoredTensors(model.files.folder, adapter=True), saved_rows(model.files.folder)
    base, view = model.base, model.tokenizer.view
    try:
        yield from _misfit(own, model.weights.tensors, run)
        tied = model.weights.tensors.head is None
    except Skip:  # The base's files are enough for the rest.
        tied = all(field.value for field in model.config.fields("config.json", "tie_word_embeddings"))
    used = dict.fromkeys((*model.stops.end_of_turn_ids, *model.chat.control_ids))
    new = [n for n in run.each(view.added) if base.tokenizer.view.token(n) is None]
    if tied and not head.table and (embeddings.trainable or not _is_copied(model)):
        head = embeddings  # one table serves as both
    for part, saved, wanted in (
        ("embedding", embeddings, new),
        ("head", head, [n for n in new if n in model.stops.end_of_turn_ids]),
    ):
        # Padding is masked, so its row may be anything.
        if lacking := [
            n for n in wanted if not saved.covers(n) and (n in used or n != model.tokenizer.special_id("pad_token"))
        ]:
            yield _lacking(model, part, saved, lacking, any(n in used for n in lacking))
            if set(model.stops.end_of_turn_ids) & set(lacking):
                return  # One fix saves both tables.


def _is_copied(model: Model) -> bool:
    """modules_to_save trains a copy of the embeddings, which a tied head does not follow unless PEFT is told to."""
    config = model.files.folder.json("adapter_config.json")
    return bool(re.search("embed|wte", str(config.get("modules_to_save")))) and not config.get("ensure_weight_tying")


def _lacking(model: Model, part: str, saved: SavedRows, ids: list[int], used: bool) -> Fault:
    return (USED_UNSAVED if used else UNUSED_UNSAVED)(
        tokens=listing(map(model.tokenizer.view.name_of, ids), 3),
        part=part,
        them="it" if len(ids) == 1 else "them",
        input=model.tokenizer.view.show(ids[:1]),
        expected=f"a row in {ADAPTER_FILE}",
        actual=(
            f"{saved.table} has {saved.table.shape[0]:,} rows"
            if saved.table
            else f"no {part} table, and no trainable rows"
        ),
        cause=(
            "The base has no such token, so its embedding row is untrained, or random each time the adapter is loaded."
        ),
        fix=_TRAIN_ROWS,
        file="adapter_config.json",
    )


def _misfit(own: Tensors, base: Tensors, run: Run) -> Iterator[Fault]:
    for name in run.each(own.names):
        match = re.fullmatch(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer|\.lora_([AB]))?\.weight", name)
        ours, theirs = own.get(name), base.get(f"{match[1]}.weight") if match else None
        if not (match and ours and theirs and len(ours.shape) == len(theirs.shape) == 2 and theirs.dtype[0] in "FB"):
            continue
        # A and saved tables share their width with the layer, B its height. GPT-2 stores its layers transposed.
        size = ours.shape[0] if match[2] == "B" else ours.shape[1]
        if size not in theirs.shape and "lm_head.lora_B" not in name:
            yield MISFIT(
                input=name,
                expected=f"{list(theirs.shape)}, from {theirs}",
                actual=str(list(ours.shape)),
                labels=("tensor", "base", "adapter"),
                cause="Its shapes are those of another model, so loading raises a size mismatch.",
                fix="in adapter_config.json, set base_model_name_or_path to the model that it was trained on",
                file="adapter_config.json",
            )
            return
