"""The ids and sizes in the config files, against the vocabulary."""

import re
from collections.abc import Iterator

from pytest_tokcheck.core.display import count, listing, quote
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import GENERATION, TOKENIZER_CONFIG, Field
from pytest_tokcheck.model.turns import is_control

_ID_KEYS = ("eos_token_id", "bos_token_id", "pad_token_id")
_NO_LIMIT = 10**9  # transformers stores a huge number for "none"


def _id_fields(model: Model) -> list[Field]:
    if model.config.has_ids_of_its_own:
        raise Inapplicable(
            "the configs' ids are those of a CTC head or an audio codec, and the model reads none as text"
        )
    return [field for file in (GENERATION, "config.json") for field in model.config.fields(file, *_ID_KEYS)]


CONFIG_IDS = Kinds("files.config-ids")
STALE_STOP_ID = CONFIG_IDS.fail("{config}-{name}-stops", "{field} is {what}.")
STALE_ID = CONFIG_IDS.warn("{config}-{name}", STALE_STOP_ID.summary)


@check("files.config-ids", Need.TOKENS)
def config_ids(model: Model, run: Run) -> Iterator[Fault]:
    """Each BOS, EOS and pad id in the configs names a control token of this vocabulary.

    Ids are left behind when a config is copied from another model, or the vocabulary is replaced. They need not equal
    the tokenizer's. A stale id among those that stop generation fails; any other warns. A BOS or pad id may have an
    embedding row and no token.

    Example: `"eos_token_id": 2` comes from Llama 2, and is "#" in Llama 3's vocabulary, so replies stop at a heading.

    Fix: set the field to the token's id in this vocabulary.
    """
    view = model.tokenizer.view
    for field in run.each(_id_fields(model)):
        values = field.value if isinstance(field.value, list) else [field.value]
        role = field.path[-1].removesuffix("_id")
        stale = [value for value in values if type(value) is not int or not _is_sound(model, role, value)]
        if not stale:
            continue
        stops = field == model.stops.field and model.kind != "encoder" and not model.config.own_generation
        is_meant = all(_may_be_meant(model, value) for value in stale)
        stops &= not is_meant
        right = [*(model.stops.end_of_turn_ids if role == "eos_token" else []), model.tokenizer.special_id(role)][0]
        kept = [value for value in values if value not in stale] or ([] if right is None else [right])
        edit = field.set(kept if len(kept) > 1 else kept[0] if kept else None)
        # Any other id is an input of the weights: it starts the decoder, is pooled, or marks a position as padding.
        is_safe = bool(kept) and (stops or (model.kind == "causal" and not model.config.own_generation))
        is_safe &= not is_meant
        is_safe &= role == "eos_token" or (len(field.path) == 1 and model.chat.exists)
        origin = "The value is stale: it belongs to another vocabulary."
        if type(stale[0]) is not int:
            origin = "The field takes a token's id."
            what, harm = f"{quote(stale[0])}, which is not a number", "Runtimes reject it, or never match it."
        elif view.token(stale[0]) is None:
            what, harm = (
                f"{stale[0]}, which is not an id of this vocabulary",
                "The model can neither read nor write it.",
            )
            if is_meant:
                origin, harm = "It has an embedding row, so the model may write it.", "The tokenizer cannot."
        else:
            what = f"{view.name_of(stale[0])}, an ordinary token"
            harm = (
                "Replies are cut off wherever it comes."
                if stops
                else "Code that reads this field takes it for a special token."
            )
        if code := model.config.own_generation:
            harm += f" But {code} may pass another id."
        yield (STALE_STOP_ID if stops else STALE_ID)(
            config=field.file.removesuffix(".json"),
            name=" ".join(field.path),
            field=field,
            what=what,
            input=f'"{field.path[-1]}": {quote(field.value)}',
            expected="a control token" if right is None else view.show([right]),
            actual=view.show(field.ids) if field.ids else quote(field.value),
            cause=f"{origin} {harm}",
            fix=(
                str(edit)
                if is_safe
                else "find out whether the model was trained with this id; if not, "
                + (str(edit) if kept else f"set {field} to the one that it was trained with")
            ),
            file=field.file,
            edits=(edit,) * is_safe,
        )


def _may_be_meant(model: Model, value: object) -> bool:
    """A speech model ends on a row beyond the text's tokens, and a model for completing lines on a line break."""
    view, rows = model.tokenizer.view, model.config.number("vocab_size")
    if type(value) is not int:
        return False
    if view.token(value) is None:
        return rows is not None and 0 <= value < rows.value
    return not model.chat.exists and view.decode([value]) == "\n"


def _is_sound(model: Model, role: str, token_id: int) -> bool:
    rows = model.config.number("vocab_size")
    if knowing := [each for each in model.tokenizer.views if each.token(token_id) is not None]:
        return any(is_control(each, token_id) for each in knowing)
    if model.tokenizer.is_table and not model.files.gguf:
        return True  # The tokenizer's own code may add it.
    return role != "eos_token" and rows is not None and 0 <= token_id < rows.value


EMBEDDINGS = Kinds("files.embeddings")
USED_ID = EMBEDDINGS.fail("used-id", "{token} has no row in the embedding table, and {user} uses it.")
UNUSED_ID = EMBEDDINGS.warn("unused-id", "{token} has no row in the embedding table.")


@check("files.embeddings", Need.VOCABULARY)
def embeddings(model: Model, run: Run) -> Iterator[Fault]:
    """Every id that the tokenizer gives has a row in the embedding table.

    The number of rows comes from the safetensors header, or else from `vocab_size`. A larger table is normal. An id
    beyond it fails if text, the template, the pad token or a config uses it, and warns if nothing does.

    Example: a pad token is added without `resize_token_embeddings`, and the first padded batch crashes on the GPU.

    Fix: resize the embeddings and train the new embedding rows, or use a token that the model already has.
    """
    (rows, source), id_fields = model.embedding_rows, _id_fields(model)
    view = max(model.tokenizer.views, key=lambda view: view.size)
    beyond = sorted({n for n in run.batch(view.vocabulary).values() if n >= rows})
    if not beyond:
        return
    own_code = "auto_map" in model.config.read("config.json") and model.config.own_generation
    uses = {n: "text" for n in beyond if n not in view.added}
    uses |= {n: str(field) for field in id_fields for n in field.ids}
    uses |= {
        n: role
        for role in ("bos_token", "eos_token", "pad_token")
        if (n := model.tokenizer.special_id(role)) is not None
    }
    uses |= dict.fromkeys(model.chat.control_ids, "the template")
    used = (
        [] if own_code and source.endswith("config.json") else [n for n in beyond if n in uses]
    )  # Its code may keep a second table.
    first = (used or beyond)[0]
    yield (USED_ID if used else UNUSED_ID)(
        token=view.name_of(first),
        user=uses.get(first),
        input=quote(view.piece(first)),
        expected=f"ids below {rows}, from {source}",
        actual=f"{count(len(beyond), 'id')} beyond: {listing(map(view.name_of, beyond), 4)}",
        cause=(
            "The tokenizer has more tokens than the model has embeddings. "
            "Such an id crashes the model with an index error."
        ),
        fix=(
            f"call model.resize_token_embeddings({view.size}), train the new embedding rows and save; "
            f"or remove the tokens"
        ),
        file="config.json",
    )


LENGTH = Kinds("files.max-length")
FAR_BELOW = LENGTH.warn("far-below-context", "model_max_length is {limit}, far below the model's context of {context}.")
ABOVE = LENGTH.warn("above-context", "model_max_length is {limit}, above the model's context of {context}.")


@check("files.max-length")
def max_length(model: Model, run: Run) -> Iterator[Fault]:
    """`model_max_length` is not far below the model's context, nor above its absolute positions.

    Whoever passes `truncation=True` gets this length. Trainers save their own sequence length there.

    Example: a model with a context of 32,768 is saved with 512, and a pipeline cuts every long prompt.

    Fix: set `model_max_length` in tokenizer_config.json to the model's context.
    """
    context = model.config.number("max_position_embeddings", "n_positions")
    limit = model.config.read(TOKENIZER_CONFIG).get("model_max_length")
    if context is None or not isinstance(limit, int | float):
        raise Inapplicable("the configs do not give both model_max_length and the model's context")
    run.one(limit)
    if limit * 4 <= context.value and model.kind != "encoder":
        kind, harm = FAR_BELOW, "With truncation on, prompts that the model could read are cut."
    elif has_absolute_positions(model, context) and context.value < limit < _NO_LIMIT:
        kind, harm = ABOVE, "The model has no position beyond its context, so a longer input crashes it."
    else:
        return
    edit = Edit(TOKENIZER_CONFIG, ("model_max_length",), context.value)
    yield kind(
        limit=f"{limit:,}",
        context=f"{context.value:,}",
        input=f"a text of {context.value if kind is FAR_BELOW else limit:,} tokens, with truncation=True",
        expected=f"{context.value:,}, from {context}",
        actual=f"{limit:,}, from {TOKENIZER_CONFIG}",
        cause=harm,
        fix=str(edit),
        file=edit.file,
        edits=(edit,) if kind is FAR_BELOW else (),
    )


def has_absolute_positions(model: Model, context: Field) -> bool:
    config = model.config.read("config.json")
    relative = re.search("rope|rotary|alibi|relative", " ".join([*config, str(config.get("position_embedding_type"))]))
    return not relative and (model.kind != "causal" or context.path == ("n_positions",))
