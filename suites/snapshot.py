"""Does the model still behave as it was recorded?"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pytest_tokcheck.comparison import Difference
from pytest_tokcheck.core.display import common_length, count, listing
from pytest_tokcheck.core.errors import Skip, Unusable, UsageError
from pytest_tokcheck.core.results import RECORDED_AND_NOW, short_digest
from pytest_tokcheck.core.storage import read_user_file
from pytest_tokcheck.endpoints.protocol import ServerError
from pytest_tokcheck.engine.kit import Cost, Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.folder import RESTORE, inspect_file
from pytest_tokcheck.observing.answers import answers_of, require_replies
from pytest_tokcheck.snapshots.chats import ALL_IDS, CHATS, CODE
from pytest_tokcheck.snapshots.digests import ENCODING, VOCABULARY
from pytest_tokcheck.snapshots.document import RECORD_AGAIN, Section, dump, parse
from pytest_tokcheck.snapshots.endpoint import endpoint_topic
from pytest_tokcheck.snapshots.media import MEDIA
from pytest_tokcheck.snapshots.special import SPECIAL
from pytest_tokcheck.snapshots.texts import STOPS, STREAMS, TEXTS
from pytest_tokcheck.snapshots.topic import BadInput, Topic, changed_in_views
from pytest_tokcheck.tokenizing.gguf_view import CONVERTED, LLAMA_CPP, GgufView

_Change = Difference[Section, list[str]]
_MOST_FINDINGS = 12
_MOST_LINES = 6
_WHOSE_IDS = "whose ids these are"


SNAPSHOTS = Kinds("snapshot.*")
_TOPICS = ("texts", "chats", "streams", "stops", "special", "vocabulary", "encoding", "media", "generation", "endpoint")
CHANGED = SNAPSHOTS.fail("changed-{section}", "{subject} changed, in {some} of {all}.")
TEMPLATE_GONE = Kinds("snapshot.chats").fail("template-gone", "The chat template has gone.")
UNCOMPARED = SNAPSHOTS.fail(
    "uncompared", "{name} cannot be compared.", same_as=tuple(f"snapshot.{name}/uncompared" for name in _TOPICS)
)
NO_BASELINE = SNAPSHOTS.fail(
    "no-baseline", "There is no baseline.", same_as=tuple(f"snapshot.{name}/no-baseline" for name in _TOPICS)
)
UNREADABLE = SNAPSHOTS.fail("unreadable", "{damage}.")
UNWRITABLE = SNAPSHOTS.fail("unwritable", "{name} cannot be written.")
UNRECORDED = SNAPSHOTS.warn("inputs-unrecorded", "{inputs} of your settings went unchecked.")


def _uncompared(topic: str, model: Model, skip: Skip) -> Fault | None:
    """What was recorded is compared, or the run fails. Only a strict run that may use torch wants what needs it."""
    options = model.options
    path = options.snapshot_folder(model.source) / f"{topic}.snap"
    if model.source.objects or options.snapshot_update or not path.exists():
        return None
    if topic in ("generation", "media") and (options.generate == "never" or not options.strict):
        return None
    file = path.relative_to(options.home).as_posix()
    return UNCOMPARED(
        name=file,
        cause=f"It was recorded, and the check would skip: {skip}.",
        fix="give the check what it needs; if the model no longer has this, delete the file",
        file=file,
    )


@check("snapshot.texts", Need.SNAPSHOTS, Need.TOKENS, on_skip=partial(_uncompared, "texts"))
def texts(model: Model, run: Run) -> Iterator[Fault]:
    """Fixed texts, and your own, have the ids that were recorded.

    Different ids are another input to the model, even when they decode to the same text.

    Example: a library upgrade splits the two spaces of "a  12" into two tokens.

    Fix: undo the change, or record it with `--snapshot-update`.
    """
    return _compare(TEXTS, model, run)


@check("snapshot.chats", Need.SNAPSHOTS, on_skip=partial(_uncompared, "chats"))
def chats(model: Model, run: Run) -> Iterator[Fault]:
    """Chats render as they were recorded, in every branch of the template.

    The chats are chosen to reach each branch. A digest of the template's syntax tree sees an edit that none shows.

    Example: one word of the tool instructions changes.

    Fix: undo the change, or record it with `--snapshot-update`.
    """
    return _compare(CHATS, model, run)


@check("snapshot.streams", Need.SNAPSHOTS, Need.GENERATIVE, Need.TOKENIZER, on_skip=partial(_uncompared, "streams"))
def streams(model: Model, run: Run) -> Iterator[Fault]:
    """Texts stream in the chunks that were recorded, and join to the same text.

    A change to the decoder, or to which tokens are special, shows here.

    Example: the end-of-turn token loses its special flag, and becomes the last chunk of every reply.

    Fix: undo the change, or record it with `--snapshot-update`.
    """
    return _compare(STREAMS, model, run)


@check("snapshot.stops", Need.SNAPSHOTS, Need.GENERATIVE, Need.TOKENIZER, on_skip=partial(_uncompared, "stops"))
def stops(model: Model, run: Run) -> Iterator[Fault]:
    """Stop strings cut a reply at the token and the character that were recorded.

    A server that matches stop strings as ids depends on how they are tokenized in each context.

    Example: "END" becomes a special token, so that it is hidden before a stop string can match it.

    Fix: undo the change, or record it with `--snapshot-update`.
    """
    return _compare(STOPS, model, run)


@check("snapshot.special", Need.SNAPSHOTS, Need.TOKENS, on_skip=partial(_uncompared, "special"))
def special(model: Model, run: Run) -> Iterator[Fault]:
    """Stop ids, special tokens, their flags and the stored settings are as they were recorded.

    These few values decide where a prompt starts and a reply ends.

    Example: a trainer saves generation_config.json with one stop id fewer.

    Fix: undo the change, or record it with `--snapshot-update`.
    """
    return _compare(SPECIAL, model, run)


@check(
    "snapshot.vocabulary", Need.SNAPSHOTS, Need.VOCABULARY, cost=Cost.HEAVY, on_skip=partial(_uncompared, "vocabulary")
)
def vocabulary(model: Model, run: Run) -> Iterator[Fault]:
    """Every id has the token, and every merge the rank, that was recorded.

    The snapshot holds a digest for each block, so a change to a token that no test text uses is seen.

    Example: a conversion swaps two rare ids, or loses one merge.

    Fix: undo the change, or record it with `--snapshot-update`.
    """
    return _compare(VOCABULARY, model, run)


@check("snapshot.encoding", Need.SNAPSHOTS, Need.TOKENS, cost=Cost.HEAVY, on_skip=partial(_uncompared, "encoding"))
def encoding(model: Model, run: Run) -> Iterator[Fault]:
    """Every code point of planes 0 and 1, and thousands of mixes of character classes, encode as recorded.

    A change to the normalizer or the split pattern may touch only a few characters.

    Example: a new normalizer turns the ligature "ﬁ" into two letters.

    Fix: undo the change, or record it with `--snapshot-update`.
    """
    return _compare(ENCODING, model, run)


@check(
    "snapshot.media", Need.SNAPSHOTS, Need.DRY_RUN, Need.TOKENIZER, Need.TORCH, on_skip=partial(_uncompared, "media")
)
def media(model: Model, run: Run) -> Iterator[Fault]:
    """The processor gives images and audio the numbers of tokens that were recorded.

    A strict run passes with a baseline that lacks this file.

    Example: `max_pixels` is lowered, so each image gets a quarter of its tokens.

    Fix: undo the change, or record it with `--snapshot-update`.
    """
    folder = run.options.snapshot_folder(model.source)
    if not run.options.snapshot_update and not (folder / "media.snap").exists():
        MEDIA.applies(model)
        raise Skip("no baseline: record one with --snapshot-update")
    return _compare(MEDIA, model, run)


@check("snapshot.generation", Need.SNAPSHOTS, Need.GENERATIVE, Need.WEIGHTS, on_skip=partial(_uncompared, "generation"))
def generation(model: Model, run: Run) -> Iterator[Fault]:
    """The weights end a reply on the token that was recorded.

    Only that is recorded. The text and the probabilities differ between a CPU and a GPU.

    Example: after more training, the weights close a reply with the base model's end token.

    Fix: undo the change, or record it with `--snapshot-update`.
    """

    def applies(model: Model) -> None:
        require_replies(model)
        model.weights.place()

    def inputs(_: Model) -> list[Section]:
        return [Section("the token that follows a finished answer")]

    def observe(model: Model, sections: list[Section]) -> list[Section]:
        attempts = [a for a in answers_of(model, run.front.progress).attempts if a.exchange.kind == "plain"]
        candidates = sorted({*model.tokenizer.view.added, *model.stops.ids})
        chance, likeliest = max((max(a.chance([n]) for a in attempts), n) for n in candidates or [0])
        # Healthy weights are near 1 and broken ones near 0, so rounding cannot flip this.
        line = model.tokenizer.view.show([likeliest]) if chance > 0.01 else "no special token"
        return [Section(sections[0].title, [], [line])]

    return _compare(Topic("generation", "The end of generation", applies, inputs, observe), model, run)


@check("snapshot.endpoint", Need.SNAPSHOTS, Need.ENDPOINT, Need.GENERATIVE)
def endpoint(model: Model, run: Run) -> Iterator[Fault]:
    """The server builds the prompts, and treats stop strings in the ways, that were recorded.

    Its replies are not recorded, since they vary with its hardware and its load. Each kind of endpoint has a file.

    Example: after an upgrade the server stops adding a BOS, so a client that left it out now sends none.

    Fix: pin the server's version, or adapt your client and record with `--snapshot-update`.
    """
    try:
        yield from _compare(endpoint_topic(run.options.endpoint[0] if run.options.endpoint else ""), model, run)
    except ServerError as error:
        raise Skip(f"the server {error}") from None


def _compare(topic: Topic, model: Model, run: Run) -> Iterator[Fault]:
    path = run.options.snapshot_folder(model.source) / f"{topic.name}.snap"
    file = path.relative_to(run.options.home).as_posix()
    if run.options.snapshot_update:
        yield from _record(topic, model, run, path, file)
        return
    if topic is not CHATS or not path.exists():
        topic.applies(model)
    if not path.exists():
        yield _no_baseline(run, path)
        return
    try:
        text = _read(path, file)
        recorded = parse(text, file)
    except Unusable as damage:
        yield UNREADABLE(
            damage=damage,
            cause="The baseline cannot be read.",
            fix=RECORD_AGAIN if damage.fix == RESTORE else damage.fix,
            file=file,
            line=damage.line,
        )
        return
    model, recorded = _of_the_same_encoder(model, recorded)
    try:
        changed = topic.changes(recorded, model)
    except BadInput as bad:
        cause = f"The inputs of its section {bad} are damaged."
        yield UNREADABLE(damage=f"{file} cannot be replayed", cause=cause, fix=RECORD_AGAIN, file=file)
        return
    except Skip:
        if topic is not CHATS or model.chat.has_template or model.files.is_adapter:
            raise
        cause = f"{file} was recorded with one, and no file of the model holds one now."
        fix = "restore chat_template.jinja; if it was meant to go, delete the snapshot"
        yield TEMPLATE_GONE(cause=cause, fix=fix, file=file)
        return
    run.batch(recorded)
    if changed and changed[0].input is recorded[-1] and not text.endswith("\n"):
        cause = "The baseline ends in the middle of a line."
        yield UNREADABLE(damage=f"{file} is cut short", cause=cause, fix=RECORD_AGAIN, file=file)
        return
    yield from _changes(topic, model, file, changed, len(recorded))
    if not changed:
        run.matched.append((path, text))
    if unrecorded := [title for title in topic.wanted(model) if title not in {section.title for section in recorded}]:
        yield UNRECORDED(
            inputs=count(len(unrecorded), "input"),
            input=listing(unrecorded, 3),
            cause=f"{file} was recorded without them.",
            fix="run again with --snapshot-update",
            file=file,
        )


def _of_the_same_encoder(model: Model, recorded: list[Section]) -> tuple[Model, list[Section]]:
    """A GGUF's ids depend on who reads it, so its snapshots begin by saying who did."""
    if not recorded or recorded[0].title != _WHOSE_IDS:
        return model, recorded
    whose = recorded[0].lines
    if whose == [CONVERTED] and model.files.gguf:
        return model.once(_without_llama_cpp), recorded[1:]
    if whose != [model.tokenizer.encoders[0].name]:
        advice = "put llama-tokenize on PATH" if whose == [LLAMA_CPP] else "record it again"
        raise Skip(f"it holds the ids of {listing(whose)}: {advice}")
    return model, recorded[1:]


def _without_llama_cpp(model: Model) -> Model:
    twin = Model(model.source, model.options, model.files)
    view = twin.tokenizer.view
    assert isinstance(view, GgufView)
    vars(view)["encoder"] = view.converted
    return twin


def _no_baseline(run: Run, path: Path) -> Fault:
    """Skips, unless the run is strict."""
    fix = "record one with --snapshot-update"
    if not path.parent.exists() and (unused := run.options.unused_baselines()):
        folders = listing((f"snapshots/{name}" for name in unused), 3)
        fix += f'; or, if it was recorded as {folders}, give it that name in "names"'
    if not run.options.strict:
        raise Skip(f"no baseline: {fix}")
    return NO_BASELINE(cause="A strict run needs one.", fix=fix)


def _read(path: Path, file: str) -> str:
    inspect_file(path, file)
    try:
        return read_user_file(path).replace("\r\n", "\n").replace("\r", "\n")
    except UsageError:
        raise Unusable(file, "is cut short inside a character, or is not UTF-8", RECORD_AGAIN) from None


def _record(topic: Topic, model: Model, run: Run, path: Path, file: str) -> Iterator[Fault]:
    topic.applies(model)
    sections = topic.observe(model, topic.inputs(model))
    run.batch(sections)
    if model.files.gguf and topic in (TEXTS, CHATS, ENCODING, SPECIAL):
        sections.insert(0, Section(_WHOSE_IDS, [], [model.tokenizer.encoders[0].name]))
    try:
        run.front.record(path, dump(topic.fold(sections)))
    except OSError as error:
        cause = f"{error.strerror}. The old file, if there is one, is as it was."
        yield UNWRITABLE(name=file, cause=cause, fix="make the folder writable", file=file)


def _changes(topic: Topic, model: Model, file: str, changed: list[_Change], total: int) -> Iterator[Fault]:
    """A change that several sections share stands once."""
    for digest in (CODE, ALL_IDS):  # These say less than any chat that changed.
        changed = [each for each in changed if each.input.title != digest] or changed
    alike: dict[frozenset[str], list[_Change]] = {}
    for change in changed:
        words = _changed_words(*changed_in_views(change.ours, change.theirs))
        known = next((each for each in alike if topic is CHATS and (each <= words or words <= each)), words)
        alike.setdefault(known, []).append(change)
    for (first, before, now), *others in list(alike.values())[:_MOST_FINDINGS]:
        went, came = changed_in_views(before, now)
        tokens = topic.explain(model, went, came)
        yield CHANGED(
            section=short_digest(first.title),
            subject=topic.subject,
            some=len(changed),
            all=count(total, "recorded section"),
            input=first.title + (f", and {len(others)} more" if others else ""),
            expected=_shown(went, came),
            actual=_shown(came, went) + (f"\nthe tokens that differ: {listing(tokens)}" if tokens else ""),
            labels=RECORDED_AND_NOW,
            cause=f"The model's files, or a library, no longer behave as {file} recorded.",
            fix="undo the change; if it is meant, run again with --snapshot-update and commit the result",
            file=file,
            line=first.line,
        )


def _changed_words(went: list[str], came: list[str]) -> frozenset[str]:
    """They are the same wherever one edit of a template shows."""
    old, new = (Counter(re.findall(r"\\.|\w+|.", "".join(lines))) for lines in (went, came))
    words = [*(f"-{word}" for word in old - new), *(f"+{word}" for word in new - old)]
    return frozenset(words or [*went, *came])


def _shown(lines: list[str], others: list[str]) -> str:
    """The first lines; a long one is cut to where it differs from its counterpart."""
    shown = []
    for number, line in enumerate(lines[:_MOST_LINES]):
        at = common_length(line, others[number]) if number < len(others) else 0
        start = 0 if len(line) <= 240 or at < 80 else max(line.rfind("| ", 0, at - 40) + 2, at - 80)
        shown.append(("... " if start else "") + line[start : start + 240] + (" ..." if line[start + 240 :] else ""))
    more = [f"... and {count(len(lines) - _MOST_LINES, 'more line')}"] if len(lines) > _MOST_LINES else []
    return "\n".join(shown + more) or "(nothing)"
