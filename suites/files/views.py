"""What AutoTokenizer makes of tokenizer.json."""

import json
from collections.abc import Callable, Iterator

from pytest_tokcheck.backends.loader import load_tokenizer, transformers_version
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import contrast, excerpt, quote
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import TOKENIZER_CONFIG
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.observing.format_scores import PLAIN
from pytest_tokcheck.observing.likelihood import preference
from pytest_tokcheck.observing.token_flags import flag_edits
from pytest_tokcheck.tokenizing.round_trip import is_harmed
from pytest_tokcheck.tokenizing.views import LOADED, RAW, LoadedView, View, contrast_ids

_KEEP_THE_FILE = Edit(TOKENIZER_CONFIG, ("tokenizer_class",), "PreTrainedTokenizerFast")


VIEWS = Kinds("files.views")
LOSES_TEXT = VIEWS.fail("loses-text", "transformers {version} loses text that tokenizer.json keeps.")
DIFFER_OFTEN = VIEWS.warn("differ-on-everyday-text", "transformers {version} and tokenizer.json disagree on {text}.")
DIFFER = VIEWS.warn("differ", DIFFER_OFTEN.summary)


@check("files.views", Need.TOKENIZER, Need.RANDOM_INPUTS, Need.SECOND_OPINION)
def views(model: Model, run: Run) -> Iterator[Fault]:
    """AutoTokenizer and the raw tokenizer.json give the same ids and the same text.

    transformers 5 rebuilds a tokenizer from its class, and can drop parts of the file. TGI, llama.cpp's converter and
    transformers 4 follow the file, so the model gets different ids there. `save_pretrained` writes the rebuilt form.

    Example: SmolLM2's file splits digits, and GPT2Tokenizer does not, so they disagree on "a  12".

    Fix: if the model was trained with the file's ids, set `tokenizer_class` to `PreTrainedTokenizerFast`. The check
    tries that before it says so. Where the weights are loaded, they say which ids they were trained with.
    """
    loaded, raw = model.tokenizer.loaded, model.tokenizer.raw
    if raw is None:
        raise Inapplicable(f"the folder has no {RAW}")

    def differs(text: str) -> bool:
        # Text that only the file loses is a fault of the file, which tokens.round-trip reports.
        return _answer(loaded, text) != _answer(raw, text) and not (
            is_harmed(raw, text) and not is_harmed(loaded, text)
        )

    def lost(text: str) -> bool:
        return model.kind == "causal" and is_harmed(loaded, text) and not is_harmed(raw, text)

    prompt = model.chat.renderer.attempt(Chat(examples.TWO_TURNS)) if model.chat.exists else None
    fixed = list(run.each((*texts.ORDINARY, *run.options.texts, *filter(None, [prompt]), *texts.RARE)))
    harmed = next(filter(lost, texts.ORDINARY), None)
    text = harmed or next(filter(differs, fixed), None) or run.search_texts(differs)
    if text is None:
        return
    text = text if len(text) < 12 else texts.shortened(text, lost if harmed else differs)
    (file_ids, file_text), (ids, decoded) = _answer(raw, text), _answer(loaded, text)
    expected, actual = (
        contrast(file_text, decoded) if harmed or ids == file_ids else contrast_ids(raw, file_ids, loaded, ids)
    )
    file_loses = any(is_harmed(raw, each) and not is_harmed(loaded, each) for each in texts.ORDINARY)
    edits = () if file_loses else _class_change(model, lambda view: _answer(view, text) == (file_ids, file_text))
    everyday = list(filter(differs, texts.ORDINARY))
    # A tokenizer that is lossy by design keeps no whitespace at the end of a text anyway.
    is_trailing = not raw.covers_bytes and bool(everyday) and not any(differs(each.rstrip()) for each in everyday)
    pairs = [
        (raw.encode(each, special=True), loaded.encode(each, special=True)) for each in _telling_texts(text, differs)
    ]
    side = (
        None
        if harmed or file_loses
        else preference(model, [pair for pair in pairs if pair[0] != pair[1]], run.front.progress)
    )
    verdict = (
        f" The weights take the side of {RAW if side.is_for_first else LOADED}, whose ids are {side}." if side else ""
    )
    fix = _advice(edits, is_certain=bool(harmed or side), file_loses=file_loses)
    if side and not side.is_for_first:
        fix, edits = f"load the tokenizer and save it, which writes these ids into {RAW}", ()
    yield (LOSES_TEXT if harmed else DIFFER_OFTEN if everyday else DIFFER)(
        level="note" if not harmed and (is_trailing or (file_loses and not everyday)) else "fail",
        version=transformers_version(),
        text=excerpt(text, width=40),
        input=excerpt(text),
        expected=expected,
        actual=actual,
        labels=("input", RAW, LOADED),
        cause=(
            f"{_difference(loaded, raw)}\nRuntimes that read the file give the model "
            f"different ids than this loader does.{verdict}"
        ),
        fix=fix,
        file=TOKENIZER_CONFIG,
        edits=edits,
    )


def _telling_texts(shortest: str, differs: Callable[[str], bool]) -> list[str]:
    """Ordinary texts that show the difference, and sentences that hold the shortest."""
    sentences = [f"{question} {shortest.strip()} {answer}" for question, answer in PLAIN]
    return [each[:300] for each in (*texts.ORDINARY, *sentences) if differs(each[:300])][:8]


def _advice(edits: tuple[Edit, ...], *, is_certain: bool, file_loses: bool) -> str:
    if file_loses:
        return f"keep the class, because {RAW} alone loses text: see tokens.round-trip"
    change = "load it with PreTrainedTokenizerFast.from_pretrained, which keeps the file as it is"
    if edits:
        roles = [f'"{edit.path[0]}": {quote(edit.value)}' for edit in edits[1:] if len(edit.path) == 1]
        change = ", and ".join([str(edits[0]), *roles])
    if flags := [edit for edit in edits if len(edit.path) > 1]:
        change += f'; and in {RAW}, set "special": false for the {len(flags)} tokens that replies would then lose'
    return change if is_certain else f"if the model was trained with the file's ids, as with transformers 4, {change}"


def _answer(view: View, text: str) -> tuple[list[int], str]:
    return view.encode(text, special=True), view.decode(view.encode(text))


def _difference(loaded: LoadedView, raw: View) -> str:
    def described(view: View, stage: str) -> str:
        return " + ".join(view.step_types(stage)) or "none"

    name = type(loaded.tokenizer).__name__
    if loaded.backend is None:
        return f"The class {name} is written in Python, and does not read {RAW}."
    if loaded.wrapping != raw.wrapping:
        return f"The class {name} follows {TOKENIZER_CONFIG} in adding BOS and EOS, and not the file's post_processor."
    stages = [stage for stage in ("normalizer", "pre_tokenizer", "decoder") if loaded.spec(stage) != raw.spec(stage)]
    changes = [
        f"its {stage} is {described(loaded, stage)}, where the file has {described(raw, stage)}"
        for stage in stages
        if described(loaded, stage) != described(raw, stage)
    ] or [f"its {stage} has different settings than the file's" for stage in stages]
    return f"The class {name} rebuilds the tokenizer: {'; '.join(changes) or 'its model or added tokens differ'}."


def _class_change(model: Model, is_mended: Callable[[View], bool]) -> tuple[Edit, ...]:
    """The edits that make the loader keep the file, if they do so on a copy."""
    folder = model.files.tokenizer_folder
    # A class also supplies the special tokens that the config leaves out.
    implied = {
        role: text
        for role, text in model.tokenizer.special_tokens.items()
        if role not in model.config.declared_special_tokens
    }
    edits = (_KEEP_THE_FILE, *(Edit(TOKENIZER_CONFIG, (role,), text) for role, text in implied.items()))
    with folder.scratch_copy() as copy:
        config = folder.json(TOKENIZER_CONFIG) | {str(edit.path[0]): edit.value for edit in edits}
        (copy / TOKENIZER_CONFIG).write_text(json.dumps(config), encoding="utf-8")
        for skip in (False, True):
            try:
                changed = LoadedView(load_tokenizer(str(copy), None, trust_remote_code=False, skip_config=skip))
            except Exception:
                continue
            shown = _shown_only_by(model, model.tokenizer.loaded, changed)
            return (*edits, *flag_edits(model, shown, {"special": False})) if is_mended(changed) else ()
    return ()


def _shown_only_by(model: Model, now: View, changed: View) -> list[str]:
    """The tokens of a reply's text that the changed tokenizer would hide."""
    hidden = [token for token in changed.added.values() if token.special]
    hidden = [token for token in hidden if token.id not in (*model.chat.control_ids, *model.stops.ids)]
    return [token.text for token in hidden if now.decode([token.id], hide_special=True).strip()]
