"""Where turns begin: role headers, the generation prompt, and what a new turn does to the old ones."""

import re
from collections.abc import Iterator
from functools import partial

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.leaves import THINK_TAG
from pytest_tokcheck.core.display import common_length, contrast, excerpt, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.case import Case, Gap
from pytest_tokcheck.template.format import ASSISTANT_WORD, USER_WORD, Format
from pytest_tokcheck.template.markup import TAG, shared_start
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings
from .blocks import blocks_close

_REPLY = examples.assistant("Zq999x Here is Why.")


def _with_turns(model: Model) -> Format:
    form = model.chat.format
    if not form.has_turns:
        raise Skip("the template does not write messages as they are: see template.messages and template.content")
    return form


@check("template.roles", Need.CONVERSATIONS)
def roles(model: Model, run: Run) -> Iterator[Finding]:
    """The prompt shows who said what: each turn opens with its own role's header, once, whatever came before it.

    Exchanging the roles of two messages must change the prompt. A format may go on in the same turn after a tool
    result. Tags such as `[INST]` must also close.

    Example: an edit hard-codes "user" in the header of every turn.

    Fix: write each message's own role.
    """
    form = _with_turns(model)
    template, chat = form.template, Chat(examples.TWO_TURNS)
    swapped = Chat([examples.assistant(examples.QUESTION), examples.user(examples.ANSWER), *examples.TWO_TURNS[2:]])
    before_reply, before_user = run.batch((form.before_reply, form.before_question))
    exchanged = (
        USER_WORD.search(before_reply)
        and ASSISTANT_WORD.search(before_user)
        and not ASSISTANT_WORD.search(before_reply)
    )
    if not (exchanged or before_reply == before_user or template.attempt(swapped) == template.attempt(chat)):
        yield from findings(model, run, _each_turn_opens)
        yield from findings(model, run, blocks_close, about="chat")
        return
    # The oldest dialogue models have no roles at all, only a separator.
    has_labels = re.search(r"\w", before_reply.replace(template.tokens.get("eos_token", "\0"), ""))
    yield Finding(
        "fail" if has_labels else "warn",
        f"The template {'exchanges' if exchanged else 'does not tell apart'} the user's turns and the assistant's.",
        key="exchanged" if exchanged else "alike" if has_labels else "unlabelled",
        input=str(chat),
        request=template.request(chat),
        expected=excerpt(before_user),
        actual=excerpt(before_reply),
        labels=("chat", "before a user's turn", "before a reply"),
        cause=f"The header that {template} writes does not follow the message's role.",
        fix=f"in {template}, write each message's own role",
        file=template.file,
    )


def _opener_after(form: Format, role: str, next_role: str) -> str:
    """What must stand between two messages. Two of one role may be merged, and system text may move."""
    if next_role == "user" and role in ("assistant", "tool"):
        return form.user_opener
    asks = role == "user" or (role == "tool" and form.opens_after_result)
    return form.reply_opener if next_role == "assistant" and asks else ""


def _each_turn_opens(trial: Trial) -> Iterator[Breach]:
    form = trial.format
    for gap in trial.gaps if trial.has_plain_frame else ():
        opener = _opener_after(form, gap.role, gap.next_role)
        # A result may be written as a user's turn, which the next question joins.
        joins = gap.role == "tool" and gap.next_role == "user" and form.user_opener in form.before_result
        if opener and opener not in gap.text and not joins:
            whose = "A reply" if gap.next_role == "assistant" else "A user's turn"
            harm, fix = "the model takes it for a part of the turn before.", "write the header before every turn"
            yield Breach(
                f"{'reply' if gap.next_role == 'assistant' else 'user'}-unopened",
                f"{whose} lacks its header",
                harm,
                fix,
                "",
                "warn",
                at=gap.start + len(gap.text),
                expected=quote(opener),
            )
        elif (
            gap.next_role == "tool"
            and gap.role == "assistant"
            and form.reply_opener
            and gap.text.rstrip().endswith(form.reply_header.rstrip())
        ):
            harm = "the model takes it for something that it said."
            yield Breach(
                "result-as-reply",
                "A tool result is written as a reply",
                harm,
                "give it a header of its own",
                "",
                "warn",
                "calls",
                gap.start + len(gap.text),
            )


@check("template.generation-prompt", Need.CONVERSATIONS)
def generation_prompt(model: Model, run: Run) -> Iterator[Finding]:
    """With `add_generation_prompt` the prompt opens a reply, whatever came last. Without it, no header dangles.

    A prompt without the header makes the model continue the user's turn, or the tool's. A header after a finished
    reply gets into training data. Formats such as `[INST]` have no header, and pass.

    Example: a template writes the generation prompt only after a user message, and not after a tool result.

    Fix: end the template with `{% if add_generation_prompt %}`, the header, and `{% endif %}`.
    """
    _with_turns(model)
    return findings(model, run, _opens_a_reply, _is_written_once, _does_not_dangle)


def _tail(trial: Trial) -> Gap | None:
    return next((gap for gap in trial.gaps[-1:] if not gap.next_role), None) if trial.has_plain_frame else None


def _lacks_header(form: Format, tail: Gap) -> bool:
    """A prompt may also name the assistant in a way of its own, which template.prefix judges."""
    opener = _opener_after(form, "user" if tail.role == "system" else tail.role, "assistant")
    return (
        bool(opener)
        and opener not in tail.text
        and not ASSISTANT_WORD.search(re.sub(r"(?i)(tool|function)\W?_?response", "", tail.text))
    )


def _opens_a_reply(trial: Trial) -> Iterator[Breach]:
    if trial.chat.add_generation_prompt and (tail := _tail(trial)) and _lacks_header(trial.format, tail):
        harm = f"it does not write {quote(trial.format.reply_opener)}, so the model is not asked to answer."
        fix = "end with that header, inside {% if add_generation_prompt %}"
        yield Breach(
            "missing",
            "The prompt does not end with the header of a reply",
            harm,
            fix,
            # Where a result stands inside the reply's turn, that turn may be meant to go on.
            most="warn" if tail.role == "tool" and trial.format.reply_end not in trial.format.before_result else "fail",
            expected=excerpt(trial.format.reply_header),
        )


def _is_written_once(trial: Trial) -> Iterator[Breach]:
    opener, tail = trial.format.reply_opener, _tail(trial)
    if not (opener and tail and trial.chat.add_generation_prompt):
        return
    if tail.text.count(opener) > 1 and TAG.search(opener):
        harm = "the model is prompted with an empty reply, and then another."
        fix = "write it in one place, behind the loop over the messages"
        yield Breach(
            "twice", "The generation prompt opens two replies", harm, fix, at=tail.start + tail.text.rindex(opener)
        )
    elif trial.is_single and not trial.dimensions and not (closed := trial.varied(add_generation_prompt=False)).error:
        end = max((span.end for span in closed.extents.values()), default=0)
        if trial.text.count(opener, 0, tail.start) > closed.text.count(opener, 0, end):
            harm, fix = (
                "it tests add_generation_prompt inside its loop over the messages.",
                "move that test behind the loop",
            )
            summary = "The header of a reply is written after every turn, and not only at the end"
            yield Breach("in-the-loop", summary, harm, fix, at=common_length(trial.text, closed.text), detail="loop")


def _does_not_dangle(trial: Trial) -> Iterator[Breach]:
    opener, tail = trial.format.reply_opener, _tail(trial)
    if not (opener and tail and tail.role == "assistant") or trial.chat.add_generation_prompt:
        return
    # Behind reasoning, or behind a call that holds no leaf, the same reply may go on under another header.
    ends = (span.end for leaf in trial.leaves if leaf.kind != "reasoning" and (span := trial.spans.get(leaf.mark)))
    if opener in tail.text and not trial.has("no-arguments") and tail.start in ends:
        summary, at = "A finished chat ends with the header of another reply", tail.start + tail.text.rindex(opener)
        harm = "it ignores add_generation_prompt. Training rows and continued replies get an empty turn."
        fix = "put the last header inside {% if add_generation_prompt %}"
        yield Breach("dangling", summary, harm, fix, "", "warn", at=at, detail="dangling")


@check("template.prefix", Need.CONVERSATIONS)
def prefix(model: Model, run: Run) -> Iterator[Finding]:
    """A generation prompt is the beginning of the same chat with its reply, as text and as ids.

    Otherwise the model is trained on one text and prompted with another, and trainers that find the reply by the
    prompt's length mask the wrong tokens. A reasoning block in the prompt is allowed, and so is a token that merges at
    the seam.

    Example: the prompt's header ends in two line breaks, and a finished reply's in one.

    Fix: write the same header in both places.
    """
    form = _with_turns(model)
    yield from findings(model, run, _begins_the_reply)
    prompt, whole = form.plain_prompt, form.template.attempt(Chat.of(examples.ANSWERED)) or ""
    if not model.files.is_bare_template and whole.startswith(prompt) and prompt.endswith(" "):
        view = model.tokenizer.view
        ids, all_ids = view.encode(prompt), view.encode(whole)
        if common_length(ids, all_ids) < len(ids):
            yield Finding(
                "note",
                "The prompt ends in a space, which in training is a part of the reply's first token.",
                key="merge-at-seam",
                expected=view.show_near(all_ids, len(ids), 4),
                actual=view.show_near(ids, len(ids), 4),
                labels=("", "with the reply", "prompt"),
                cause="Tokens merge at the seam.",
                fix="strip that space from the prompt, and do not find a reply by the prompt's length in ids",
            )


def _before_reply(trial: Trial) -> str | None:
    """What the same chat has before a reply that is added to it."""
    answered = trial.varied(messages=[*trial.chat.messages, _REPLY], add_generation_prompt=False)
    return next((gap.text for gap in answered.gaps if gap.number == len(trial.chat.messages) - 1), None)


def _is_reasoning(form: Format, text: str) -> bool:
    """Whether this holds only tags and words that the template writes around reasoning."""
    pieces = re.findall(rf"{TAG.pattern}|\w+", text)
    return bool(THINK_TAG.search(text)) or (bool(pieces) and all(piece in form.around_reasoning for piece in pieces))


def _begins_the_reply(trial: Trial) -> Iterator[Breach]:
    form, tail = trial.format, _tail(trial)
    if not (trial.is_single and trial.chat.add_generation_prompt and tail and tail.role in ("user", "tool")):
        return
    if (
        not trial.dimensions.keys() <= {"tools", "argument", "calls"}
        or _lacks_header(form, tail)
        or (gap := _before_reply(trial)) is None
    ):
        return
    shared = shared_start(tail.text, gap)
    extra, rest = tail.text[len(shared) :], gap[len(shared) :]
    expected, actual = contrast(gap, tail.text)
    breach = partial(
        Breach,
        most="warn",
        at=tail.start + len(shared),
        expected=expected,
        actual=actual,
        fix="write the same header in both places",
    )
    if (
        extra
        and not THINK_TAG.search(shared)
        and not _is_reasoning(form, extra)
        and not (extra.isspace() and THINK_TAG.match(rest))
    ):
        harm = "it writes the turn one way when it asks for a reply, and another when it has one."
        yield breach("differs", "The prompt is not the beginning of the same chat with its reply", harm)
    elif not extra and "\n" in rest and rest.isspace() and not THINK_TAG.search(gap):
        harm = "it leaves that to the model, so replies begin with a line break."
        yield breach("short", "The prompt stops short of the line break that ends the header", harm)


@check("template.history", Need.CONVERSATIONS)
def history(model: Model, run: Run) -> Iterator[Finding]:
    """Says whether a tool result or a new turn changes the text of earlier ones, and from which token.

    Many templates move the system message, or drop old reasoning, on purpose. This is a note: the model is fine.

    Example: Mistral puts the system message into the last user turn, so a prefix cache misses on every turn.

    Fix: render the whole chat for each turn; never append to an earlier prompt.
    """
    _with_turns(model)
    encode = None if model.files.is_bare_template else model.tokenizer.view.encode

    def only_appends(trial: Trial) -> Iterator[Breach]:
        for kind, summary, earlier in _rewritten(trial):
            at = common_length(earlier, trial.text)
            where = (
                f"token {common_length(encode(earlier), encode(trial.text)) + 1}" if encode else f"character {at + 1}"
            )
            expected, actual = contrast(earlier, trial.text)
            harm = f"the prompt does not begin with the earlier one, so a prefix cache misses from {where} on."
            fix = "render the whole chat for each turn, and expect a prefix cache to miss"
            yield Breach(kind, summary, harm, fix, "", "note", at=at, expected=expected, actual=actual, detail=kind)

    return findings(model, run, only_appends)


def _rewritten(trial: Trial) -> Iterator[tuple[str, str, str]]:
    messages = trial.chat.messages
    last = max((n for n, message in enumerate(messages[:-1]) if message["role"] == "assistant"), default=None)
    if last is None or not trial.is_single or trial.error or not trial.dimensions.keys() <= {"tools", "reasoning"}:
        return
    if (
        any(shape.most != "fail" and shape.name != "reasoning" for shape in trial.shapes)
        or messages[-1]["role"] == "assistant"
    ):
        return
    earlier: Case = trial.varied(messages=messages[: last + 1], add_generation_prompt=False)
    # Not the tag that closes the reply: some formats have another for the last.
    text = earlier.text[: max((span.end for span in earlier.extents.values()), default=0)]
    if last in earlier.extents and not trial.text.startswith(text):
        what = "tool result" if messages[-1]["role"] == "tool" else "new turn"
        lost = any(
            leaf.kind == "reasoning" and leaf.mark not in trial.places
            for leaf in earlier.leaves
            if leaf.mark in earlier.spans
        )
        verb = "removes the reasoning of" if lost else "rewrites"
        yield f"{what.split()[-1]}-{verb.split()[0]}", f"A {what} {verb} earlier turns", text


@check("template.prefill", Need.CONVERSATIONS)
def prefill(model: Model, run: Run) -> Iterator[Finding]:
    """`continue_final_message` gives the prompt and the beginning of the reply, and nothing else.

    transformers renders the unfinished reply as a message, and cuts the text where it ends.

    Example: a template writes a phrase before the last reply only, so a prefilled reply starts unlike any other.

    Fix: write the last reply as every other is written.
    """
    _with_turns(model)
    return findings(model, run, _continues_the_prompt)


def _continues_the_prompt(trial: Trial) -> Iterator[Breach]:
    form, gap = trial.format, next((gap for gap in trial.gaps[-2:-1] if gap.role == "user"), None)
    if not (trial.is_single and gap and trial.recipe.turns.endswith("UA") and trial.dimensions.keys() <= {"tools"}):
        return
    if "{'type': 'text'" in trial.text:
        return  # template.content reports a Python value.
    continued = trial.varied(continues=True)
    # The format's own tags may stand between: an empty reasoning block, or the name of a channel.
    extra = TAG.sub("", gap.text[len(shared_start(gap.text, form.before_reply)) :])
    if len(re.findall(r"\w+", extra)) > 1 or not continued.text.endswith(trial.chat.messages[-1]["content"]):
        harm = "it writes the last reply unlike earlier ones, and continue_final_message keeps that."
        fix = "write the last reply as the others; or append the text to the prompt yourself"
        expected, actual = contrast(form.before_reply, gap.text)
        yield Breach(
            "differs",
            "A prefilled reply does not continue the prompt",
            harm,
            fix,
            "",
            "warn",
            at=gap.start,
            expected=expected,
            actual=actual,
            detail="prefill",
            shown_by=continued.chat,
        )
