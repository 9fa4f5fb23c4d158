"""Stop ids against what the template writes at the end of a turn."""

from collections.abc import Iterator
from contextlib import suppress
from statistics import median

from pytest_tokcheck.backends.loader import default_stop_ids
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import excerpt, listing, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.results import Edit, Level, slug
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import GENERATION, TOKENIZER_CONFIG
from pytest_tokcheck.model.lineage import looks_like_a_base, may_be_base
from pytest_tokcheck.model.stops import Stops
from pytest_tokcheck.model.turns import Ending, control_ids, is_control
from pytest_tokcheck.observing.answers import answers_of

_RUNS_ON = "The model will run on to the token limit and invent further turns."
_NEVER, _WILLING = 1e-4, 0.1  # probabilities of the end-of-turn token
_CHATS = {
    "reply": Chat.of(examples.ANSWERED),
    "tool call": Chat(examples.CALLED, add_generation_prompt=False, tools=examples.TOOLS[:1]),
}


TURN_END = Kinds("stop.turn-end")
RUNS_ON = TURN_END.fail("{reply}-runs-on", "{replies} end in {token}, which does not stop generation.")
MAY_RUN_ON = TURN_END.warn("{reply}-may-run-on", RUNS_ON.summary)
NOTHING_STOPS = TURN_END.fail("reply-runs-on", "No config holds a stop id, so generate() does not stop.")
NO_STOP_ID = TURN_END.fail("no-stop-id", "Replies end in {token}, which no config gives generate() as a stop id.")
PERHAPS_NO_STOP_ID = TURN_END.warn("perhaps-no-stop-id", NO_STOP_ID.summary)
LEFT_OPEN = TURN_END.fail("{reply}-left-open", "The template writes no end-of-turn token after a {reply}.")
WITHOUT_EOS = TURN_END.warn("{reply}-without-eos", LEFT_OPEN.summary)


@check("stop.turn-end", Need.GENERATIVE, Need.CONVERSATIONS, Need.TOKENS, Need.SECOND_OPINION)
def turn_end(model: Model, run: Run) -> Iterator[Fault]:
    """The token that closes each kind of reply, with text, tool calls or both, is a stop id.

    The end-of-turn token is found by rendering a finished reply. The stop ids are those that `generate()` uses, of
    generation_config.json if there is one and else of config.json; and those of genai_config.json for ONNX Runtime. It
    only warns for a folder without any config, for a model whose card or Hub id says that it is a base model, and for
    one whose own code may pass the stop id.

    Example: Llama 3 Instruct was released with turns that end in `<|eot_id|>`, and `<|end_of_text|>` as its only stop
    id.

    Fix: add the end-of-turn token's id to `eos_token_id` in generation_config.json.
    """
    if model.kind == "seq2seq":
        raise Inapplicable("an encoder-decoder model's reply is not part of its chat")
    for stops in model.stops_of_each_runtime:
        yield from _against(model, stops, run)
    yield from _only_the_tokenizer_stops(model)
    if model.files.is_adapter:
        model.files.base  # noqa: B018 (The stop ids are the base's, so without it this is no pass.)


def _only_the_tokenizer_stops(model: Model) -> Iterator[Fault]:
    """Servers add the tokenizer's EOS to the stop ids. generate() has only the default of the config's class."""
    stops, ending, view = model.stops, model.chat.ending, model.tokenizer.view
    if stops.field or not model.config.has("config.json") or set(ending.role_tokens).isdisjoint(stops.ids):
        return
    folder = model.files.base.folder if model.files.is_adapter else model.files.folder
    defaults = default_stop_ids(folder.root)
    if not set(ending.role_tokens).isdisjoint(defaults or ()):
        return
    edit, is_certain = stops.set(list(stops.ids)), defaults is not None
    yield (NO_STOP_ID if is_certain else PERHAPS_NO_STOP_ID)(
        token=view.name_of(stops.ids[0]),
        cause=(
            f"There is no {GENERATION}, and config.json has no eos_token_id. generate() does not ask the "
            f"tokenizer.\n{_RUNS_ON}"
        ),
        fix=edit,
    )


def _against(model: Model, stops: Stops, run: Run) -> Iterator[Fault]:
    endings = {"reply": model.chat.ending, "tool call": model.chat.turns.tool_call()}
    missing: dict[int, tuple[str, Ending]] = {}
    for what, ending in endings.items():
        if ending is None:
            continue
        if set(run.one(ending).role_tokens) & set(stops.ids) or any(
            stop in ending.text for stop in model.config.stop_strings
        ):
            continue
        if ending.kind == "none" or (ending.kind == "next-role" and _closes_turns(model, ending)):
            yield _unterminated(model, what, ending)
            break
        if ending.end_of_turn is not None:
            missing.setdefault(ending.end_of_turn, (what, ending))
    for chat, ending in _other_endings(model, stops, run) if not missing else ():
        assert ending.end_of_turn is not None
        yield _not_stopped(
            model,
            stops,
            "tool call" if chat.messages[-1].get("tool_calls") else "reply",
            ending,
            ending.end_of_turn,
            chat,
        )
    for end_of_turn, (what, ending) in missing.items():
        yield _not_stopped(model, stops, what, ending, end_of_turn, _CHATS[what])


def _other_endings(model: Model, stops: Stops, run: Run) -> Iterator[tuple[Chat, Ending]]:
    """Of each kind of last reply: a special token that closes it in place of the usual one, and is not a stop id."""
    view, form = model.tokenizer.view, model.chat.format
    for case in run.each(model.chat.cases.finished_replies if model.chat.ending.kind == "token" else ()):
        tail = case.gaps[-1].text
        ids = control_ids(view, tail)
        special = [n for n in ids if n in view.added and view.added[n].special and view.piece(n) not in form.closers]
        if special and set(ids).isdisjoint(stops.ids) and not any(stop in tail for stop in model.config.stop_strings):
            yield case.chat, Ending("token", tail, tuple(ids), special[-1], view.piece(special[-1]))


def _not_stopped(model: Model, stops: Stops, what: str, ending: Ending, end_of_turn: int, chat: Chat) -> Fault:
    view = model.tokenizer.view
    opener = (
        model.tokenizer.special_id("bos_token")
        if model.tokenizer.special_id("bos_token") in model.chat.control_ids
        else None
    )
    rows = size.value if (size := model.config.number("vocab_size")) else 0
    kept = [n for n in stops.ids if (is_control(view, n) or n in range(view.size, rows)) and n != opener]
    edit = stops.set([*kept, end_of_turn])
    level, cause = _harm(model, stops, end_of_turn)
    fix, edits = (str(edit), (edit,)) if level == "fail" else (f"if the model writes this token, {edit}", ())
    chance = _chance_of_writing(model, end_of_turn) if level != "fail" and what == "reply" else None
    if chance is not None and not _NEVER < chance < _WILLING:
        cause += f" After a finished answer, the weights give it a probability of {chance:.2g}."
        fix, edits = (
            (str(edit), (edit,)) if chance >= _WILLING else ("use it as the base model that it is, without chats", ())
        )
    if not stops.ids and model.config.own_generation and end_of_turn != model.tokenizer.special_id("eos_token"):
        return _no_stop_id(model, end_of_turn)
    if model.files.is_adapter and not edits:
        fix = (
            f"unless the base stops on it, pass eos_token_id={edit.value} to generate(), or stop_token_ids to a server"
        )
    same_as = (f"files.config-ids/{slug(stops.source.removesuffix('.json'))}-eos-token-id-stops",) * (not kept)
    if kept and end_of_turn == model.tokenizer.special_id("eos_token") == model.tokenizer.special_id("unk_token"):
        same_as = ("files.agreement/eos-token-in-template",)
        edit = Edit(TOKENIZER_CONFIG, ("eos_token",), view.piece(kept[0]))
        cause = f"The template writes eos_token, which {TOKENIZER_CONFIG} sets to the unknown token."
        fix, edits = str(edit), (edit,)
    subject = "Replies" if what == "reply" else "Tool calls"
    ids = view.encode(examples.ANSWER + ending.text)
    end = ids.index(end_of_turn) + 1 if end_of_turn in ids else len(ids)
    return (RUNS_ON if level == "fail" else MAY_RUN_ON)(
        reply=what,
        replies=subject,
        token=view.name_of(end_of_turn),
        key_suffix="" if stops is model.stops else "in-onnx",
        accepted_as=(f"{slug(what)}-may-run-on",) if looks_like_a_base(model) else (),
        same_as=same_as,
        chat=chat,
        expected=f"... {view.show(ids[max(0, end - 2) : end], '  ')}",
        actual=f"{view.show(stops.ids, '  ')}   from {stops.source}",
        labels=("", f"{what} ends", "stop ids"),
        cause=cause,
        fix=fix,
        file=edit.file,
        edits=edits,
    )


def _chance_of_writing(model: Model, token_id: int) -> float | None:
    """At the median. None without weights."""
    with suppress(Skip):
        attempts = answers_of(model, lambda _: None).attempts
        return median(attempt.chance([token_id]) for attempt in attempts if attempt.exchange.kind == "plain")
    return None


def _no_stop_id(model: Model, end_of_turn: int) -> Fault:
    """No file names the template's end-of-turn token, so the template may be left from the model's base."""
    view, eos = model.tokenizer.view, model.tokenizer.special_id("eos_token")
    candidates = " or ".join(view.name_of(n) for n in (eos, end_of_turn) if n is not None)
    return NOTHING_STOPS(
        expected=view.show([end_of_turn]),
        actual="not set" if eos is None else view.show([eos]),
        labels=("", "the template's replies end in", "the tokenizer's EOS is"),
        cause=(
            f"eos_token_id is set neither in {GENERATION} nor in config.json. The model has its own code, and the "
            f"template may be left from another model, so the files cannot tell which token it writes."
        ),
        fix=(
            f"find out from the model's card or code whether its replies end in {candidates}, "
            f"and set that id as eos_token_id in {GENERATION}"
        ),
        file=GENERATION,
    )


def _harm(model: Model, stops: Stops, end_of_turn: int) -> tuple[Level, str]:
    if not (stops.field and stops.ids) and not model.config.has("config.json"):
        return (
            "warn",
            f"The folder has no config that lists stop ids. Unless the one beside the weights has {end_of_turn}, "
            f"replies run on.",
        )
    if stops.source == GENERATION and stops.field and stops.field.value is None:
        return "fail", f"{GENERATION} has no eos_token_id, and hides that of config.json. {_RUNS_ON}"
    if may_be_base(model):
        return (
            "warn",
            "Its card or its id says that it is a base model, where that is harmless. One tuned for chat will run on.",
        )
    return "fail", f"{stops.field or stops.source} lacks it.\n{_RUNS_ON}"


def _closes_turns(model: Model, ending: Ending) -> bool:
    """A format that stops on the next role has a token for each role, and closes no turn. Others lost theirs."""
    view, turns = model.tokenizer.view, model.chat.turns
    paired = any(view.piece(n).replace("/", "") == ending.spelling for n in turns.prompt_role_tokens)
    return paired or bool(set(turns.user_role_tokens) & set(model.stops.ids))


def _unterminated(model: Model, what: str, ending: Ending) -> Fault:
    view = model.tokenizer.view
    closers = [n for n in model.chat.turns.user_role_tokens if n in model.stops.ids]
    wanted = closers or list(model.stops.ids)
    name = view.piece(wanted[0]) if wanted else "the EOS token"
    # Some old formats leave EOS out of the history, and the model writes it all the same.
    certain = bool(
        closers
        or what != "reply"
        or ending.kind == "next-role"
        or set(model.chat.control_ids) - {model.tokenizer.special_id("bos_token")}
    )
    code = model.config.own_generation
    certain &= not code
    return (LEFT_OPEN if certain else WITHOUT_EOS)(
        reply=what,
        chat=_CHATS[what],
        expected=quote(name),
        actual=excerpt(ending.text),
        labels=("chat", "expected", f"after the {what}"),
        cause=f"{model.chat.renderer} leaves the {what} open, so a model trained on these chats never learns to stop.",
        fix=(
            f"unless {code} stops on the next role's token, " * bool(code)
            + f"in {model.chat.renderer}, write {name} after each {what}"
        ),
        file=model.chat.renderer.file,
    )


PLAIN = Kinds("stop.plain-text")
NO_TOKEN = PLAIN.fail("no-token", "Replies end in {text}, which is plain text and not a token of this vocabulary.")
STOP_STRING = PLAIN.warn("stop-string", NO_TOKEN.summary)


@check("stop.plain-text", Need.GENERATIVE, Need.PLAIN_CHAT, Need.TOKENS)
def plain_text(model: Model, run: Run) -> Iterator[Fault]:
    """The end-of-turn token is one id, or a configured stop string.

    An end-of-turn token that the vocabulary lacks is spelled out in ordinary tokens, differently after different text.
    No stop id can match it, and it stays in the reply.

    Example: a Mixtral LoRA trained on ChatML, without adding `<|im_end|>` to the vocabulary.

    Fix: add that text to `stop_strings` and cut it from the text; or add it as a special token, and train
    again.
    """
    ending, view = run.one(model.chat.ending), model.tokenizer.view
    if ending.kind != "text":
        return
    role_token = ending.spelling
    spellings = [before + role_token for before in ("", "\n", "\n\n")]
    configured = [stop for stop in model.config.stop_strings if stop in ending.text]
    edit = Edit(GENERATION, ("stop_strings",), [*model.config.stop_strings, role_token])
    retrain = f"add {role_token} to the tokenizer as a special token, make it a stop id, and retrain"
    cut = "cut it from the text with pytest_tokcheck.reference.truncate"
    width = max(len(quote(text)) for text in spellings)
    yield (STOP_STRING if configured else NO_TOKEN)(
        text=role_token,
        input=quote(role_token),
        expected="one id, whatever precedes it",
        actual="\n".join(f"{quote(text):{width}}  {' '.join(map(str, view.encode(text)))}" for text in spellings),
        labels=("", "expected", "spellings"),
        cause=(
            f"The stop string {listing(map(quote, configured))} ends generation, "
            f"but transformers leaves it in the text."
            if configured
            else f"{model.chat.renderer} writes it, and its ids depend on the text before it, so no stop id matches.\n"
            "It shows in replies, and the model runs on. If the template is another model's, restore this one's own."
        ),
        fix=(
            f"{cut}; or {retrain}"
            if configured
            else f"use a stop string ({edit}; generate() then needs tokenizer=) and {cut};\n  or {retrain}"
        ),
        file=model.chat.renderer.file,
    )
