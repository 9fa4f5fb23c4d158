"""Stop ids that one file lacks, or that stop too much."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_tokcheck.core.display import listing, quote
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.core.results import Edit, short_digest
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.config import GENERATION, TOKENIZER_CONFIG
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.model.turns import is_control

_LONG = 32  # tokens. Many replies are shorter.


SOURCES = Kinds("stop.sources")
EOS_DOES_NOT_STOP = SOURCES.fail("eos-does-not-stop", "The tokenizer's EOS, {token}, does not stop generation.")
STOPS_ON_ANOTHER = SOURCES.warn("stops-on-another-token", EOS_DOES_NOT_STOP.summary)
ONLY_ONE_SOURCE = SOURCES.warn("only-one-source", "Replies end in {token}, but {others}.")
ONE_LACKS_IT = SOURCES.note("one-source-lacks-it", ONLY_ONE_SOURCE.summary)


@check("stop.sources", Need.GENERATIVE, Need.TOKENS)
def sources(model: Model, run: Run) -> Iterator[Fault]:
    """Each file that names an end-of-turn token names the end-of-turn token.

    `generate()` reads generation_config.json, but other runtimes and trainers read only config.json or only the
    tokenizer. It is a note when one of those two lacks the end-of-turn token, and a warning when both do and
    a trainer, or a runtime in use, would miss it. A model
    without a template must stop on its tokenizer's EOS.

    Example: Gemma's turns end in `<end_of_turn>`, and its tokenizer's EOS is `<eos>`, which TRL appends to a text.

    Fix: add the end-of-turn token to the file, or pass it to the runtime as a stop id.
    """
    view, stops, eos = model.tokenizer.view, model.stops, model.tokenizer.special_id("eos_token")
    if not model.stops.end_of_turn_ids or model.config.has_ids_of_its_own:
        raise Skip("no token ends a reply")
    end_of_turn = run.one(model.stops.end_of_turn_ids[0])
    if end_of_turn not in stops.ids:
        if model.chat.exists and model.kind != "seq2seq":
            raise Skip("the end-of-turn token is not a stop id: see stop.turn-end")
        if all(is_control(view, n) for n in stops.ids) and stops.field:  # files.config-ids reports the others
            edit = stops.field.set([*stops.ids, end_of_turn] if stops.ids else end_of_turn)
            others = {model.tokenizer.special_id(role) for role in ("bos_token", "pad_token", "unk_token")}
            in_config = any(end_of_turn in field.ids for field in model.config.fields("config.json", "eos_token_id"))
            certain = model.kind == "seq2seq" or in_config or (stops.ids and set(stops.ids) <= others)
            certain = certain and end_of_turn != model.tokenizer.special_id("unk_token")
            # With one file against two, it may as well be the tokenizer that names the wrong token.
            doubt = "" if certain else "find out which of the two ends its texts; if it is the tokenizer's, "
            yield (EOS_DOES_NOT_STOP if certain else STOPS_ON_ANOTHER)(
                token=view.name_of(end_of_turn),
                expected=view.show([end_of_turn]),
                actual=f"{view.show(stops.ids)}   from {stops.source}",
                labels=("", "texts end in", "stop ids"),
                cause=f"{stops.field} lacks it, so generation runs to the token limit.",
                fix=f"{doubt}{edit}",
                file=edit.file,
                edits=(edit,) if certain else (),
            )
        return
    if model.files.gguf:
        raise Inapplicable("a GGUF file has one list of stop ids")
    lacking = {}
    if eos != end_of_turn:
        has = "not set" if eos is None else view.name_of(eos)
        lacking[f"eos_token in {TOKENIZER_CONFIG} is {has}"] = (
            "Trainers that append EOS, and runtimes that are given only a tokenizer,"
        )
    fields = [field for field in model.config.fields("config.json", "eos_token_id")[:1] if end_of_turn not in field.ids]
    for field in fields:
        lacking[f"{field} is {quote(field.value)}"] = f"Copies without {GENERATION}, such as many exports,"
    if lacking:
        edits = tuple(field.set([*field.ids, end_of_turn]) for field in fields)
        yield (ONLY_ONE_SOURCE if len(lacking) == 2 else ONE_LACKS_IT)(
            token=view.name_of(end_of_turn),
            others=" and ".join(lacking),
            # A trainer that appends a stop id does no harm, and then only exports lose the token.
            runtimes=("llamacpp", "ollama", "tgi") if eos in stops.ids else (),
            cause=" ".join(f"{reader} read only {what.partition(' is ')[0]}." for what, reader in lacking.items()),
            fix=(
                str(edits[0])
                if len(lacking) == 2
                else f"give runtimes that do not read {stops.source} the stop id {end_of_turn}"
            ),
            file="config.json" if fields else TOKENIZER_CONFIG,
            edits=edits if len(lacking) == 2 else (),
        )


TOO_WIDE = Kinds("stop.too-wide")
WIDE_ID = TOO_WIDE.fail("stop-id-{id}", "{stop} stops generation, and occurs inside replies.")
WIDE_STRING = TOO_WIDE.fail("stop-string-{id}", WIDE_ID.summary)


@check("stop.too-wide", Need.GENERATIVE, Need.CASES, Need.TOKENS)
def too_wide(model: Model, run: Run) -> Iterator[Fault]:
    """No stop id or stop string occurs inside a reply.

    A special token that ends a turn in one format separates the parts of a reply in another.

    Example: `<|end|>` is added to gpt-oss's stop ids, and every reply ends after its reasoning, before the answer.

    Fix: take it out of generation_config.json.
    """
    view, stops = model.tokenizer.view, model.stops
    insides = [texts.ENGLISH[1], texts.ENGLISH[2], texts.LAYOUT[2], *_insides_of_replies(model)]
    for inside in run.each(insides):
        ids = view.encode(inside)
        early = [n for n in stops.ids if n in ids and is_control(view, n)]  # files.config-ids reports ordinary tokens
        strings = [stop for stop in model.config.stop_strings if stop in inside and stop not in _after_a_reply(model)]
        if early and stops.field:
            kind, name = WIDE_ID, view.name_of(early[0])
            edit = stops.field.set([n for n in stops.ids if n not in early])
        elif strings and model.chat.exists:
            kept = [stop for stop in model.config.stop_strings if stop not in strings]
            kind, name = WIDE_STRING, listing(map(quote, strings))
            edit = Edit(GENERATION, ("stop_strings",), kept or None)
        else:
            continue
        yield kind(
            stop=name,
            id=early[0] if kind is WIDE_ID else short_digest(strings[0]),
            input=quote(inside),
            expected="the whole reply",
            actual=quote(inside.partition(view.piece(early[0]) if early else strings[0])[0]),
            labels=("reply", "expected", "generated"),
            cause=f"{edit.path[-1]} in {edit.file} lists it, so replies are cut off there.",
            fix=str(edit),
            file=edit.file,
            edits=(edit,) if edit.value != [] else (),
        )


def _insides_of_replies(model: Model) -> Iterator[str]:
    """Of each kind of reply, what the model generates before its last value."""
    with suppress(Skip):
        form = model.chat.format
        for case in model.chat.cases.finished_replies:
            if case.spec.turns in ("UA", "UC") and case.gaps[1:]:
                before = case.gaps[0]
                lead = before.text.removeprefix(form.shared_start(before.text, form.prompt_tail))
                # Without a header in the prompt, the reply's own header would look like a part of it.
                lead = "" if form.reply_opener and form.reply_opener not in form.prompt_tail else lead
                yield lead + case.text[before.start + len(before.text) : case.gaps[-1].start]


def _after_a_reply(model: Model) -> str:
    """Some formats end a turn with a blank line, and so have none inside one."""
    try:
        return model.chat.ending.text if model.chat.ending.kind in ("none", "text") else ""
    except Skip:
        return ""


SUPPRESSED = Kinds("stop.suppressed")
END_SUPPRESSED = SUPPRESSED.fail("suppress-tokens", "The model may never write {tokens}.")
LEAST_LENGTH = SUPPRESSED.fail("{setting}", "No reply may end before {tokens} tokens.")


@check("stop.suppressed", Need.GENERATIVE, Need.TOKENS)
def suppressed(model: Model, run: Run) -> Iterator[Fault]:
    """No setting of generation_config.json keeps a reply from ending.

    Settings for a benchmark, or for one task, get saved with the model and then apply to every call.

    Example: `"min_new_tokens": 512` is left from a speed test, so a one-word answer goes on for a page.

    Fix: remove the setting.
    """
    if not model.config.has(GENERATION):
        raise Inapplicable(f"the folder has no {GENERATION}")
    ends = set(model.stops.end_of_turn_ids or model.stops.ids)
    run.one(model.config.read(GENERATION))
    for field in model.config.fields(GENERATION, "suppress_tokens", "min_new_tokens", "min_length"):
        if field.path == ("suppress_tokens",) and (banned := ends & set(field.ids)):
            edit = field.set([n for n in field.ids if n not in banned] or None)
            kind, tokens = END_SUPPRESSED, listing(map(model.tokenizer.view.name_of, banned))
        elif field.path != ("suppress_tokens",) and model.kind == "causal" and max(field.ids, default=0) >= _LONG:
            kind, tokens, edit = LEAST_LENGTH, str(field.value), field.set(None)
        else:
            continue
        yield kind(
            setting=field.path[-1],
            tokens=tokens,
            input=f'"{field.path[-1]}": {quote(field.value)[:80]}',
            cause=f"{field} keeps the stop id from being chosen, so replies run on.",
            fix=edit,
        )
