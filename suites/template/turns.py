"""Where turns begin: role headers, and the generation prompt."""

import re
from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, excerpt, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.case import Gap
from pytest_tokcheck.template.format import ASSISTANT_WORD, USER_WORD, Format
from pytest_tokcheck.template.markup import TAG
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings
from .blocks import blocks_close


def with_turns(model: Model) -> Format:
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
    form = with_turns(model)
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
    """The prompt ends with the generation prompt exactly when `add_generation_prompt` is set, whatever came last.

    Without the generation prompt, the model continues the user's turn, or the tool's. A generation prompt after a
    finished reply gets into training data. Formats such as `[INST]` have none, and pass.

    Example: a template writes the generation prompt only after a user message, and not after a tool result.

    Fix: end the template with `{% if add_generation_prompt %}`, the generation prompt, and `{% endif %}`.
    """
    with_turns(model)
    return findings(model, run, _opens_a_reply, _is_written_once, _does_not_dangle, _is_not_part_of_a_question)


def tail_of(trial: Trial) -> Gap | None:
    return next((gap for gap in trial.gaps[-1:] if not gap.next_role), None) if trial.has_plain_frame else None


def lacks_header(form: Format, tail: Gap) -> bool:
    """A prompt may also name the assistant in a way of its own, which template.prefix judges."""
    opener = _opener_after(form, "user" if tail.role == "system" else tail.role, "assistant")
    return (
        bool(opener)
        and opener not in tail.text
        and not ASSISTANT_WORD.search(re.sub(r"(?i)(tool|function)\W?_?response", "", tail.text))
    )


def _opens_a_reply(trial: Trial) -> Iterator[Breach]:
    if trial.chat.add_generation_prompt and (tail := tail_of(trial)) and lacks_header(trial.format, tail):
        harm = f"it does not write {quote(trial.format.reply_opener)}, so the model is not asked to answer."
        fix = "end with the generation prompt whenever add_generation_prompt is set, whatever the last message is"
        yield Breach(
            "missing",
            "The prompt does not end with the generation prompt",
            harm,
            fix,
            # Where a result stands inside the reply's turn, that turn may be meant to go on.
            most="warn" if tail.role == "tool" and trial.format.reply_end not in trial.format.before_result else "fail",
            expected=excerpt(trial.format.reply_header),
        )


def _is_written_once(trial: Trial) -> Iterator[Breach]:
    opener, tail = trial.format.reply_opener, tail_of(trial)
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
            summary = "The generation prompt is written after every turn, and not only at the end"
            yield Breach("in-the-loop", summary, harm, fix, at=common_length(trial.text, closed.text), detail="loop")


def _is_not_part_of_a_question(trial: Trial) -> Iterator[Breach]:
    """Some vendors' formats do this on purpose, so it is a note."""
    opener = trial.format.reply_opener
    if not (opener and trial.recipe.turns == "U" and not trial.recipe.chosen and ASSISTANT_WORD.search(opener)):
        return
    if trial.error or opener not in trial.text or trial.varied(add_generation_prompt=False).text != trial.text:
        return
    # One that follows a reply too is dangling, which is the worse finding.
    finished = trial.varied(messages=examples.ANSWERED, add_generation_prompt=False)
    if opener not in finished.text.rpartition(examples.ANSWER)[2]:
        summary = "The generation prompt follows a user message even with add_generation_prompt=False"
        harm = "it writes the generation prompt whether or not it is asked for."
        fix = "write the role header with each reply, and at the end only inside {% if add_generation_prompt %}"
        yield Breach("unasked", summary, harm, fix, "", "note", at=trial.text.rindex(opener))


def _does_not_dangle(trial: Trial) -> Iterator[Breach]:
    opener, tail = trial.format.reply_opener, tail_of(trial)
    if not (opener and tail and tail.role == "assistant") or trial.chat.add_generation_prompt:
        return
    # Behind reasoning, or behind a call that holds no leaf, the same reply may go on under another header.
    ends = (span.end for leaf in trial.leaves if leaf.kind != "reasoning" and (span := trial.spans.get(leaf.mark)))
    if opener in tail.text and not trial.has("no-arguments") and tail.start in ends:
        summary, at = "A finished chat ends with the generation prompt", tail.start + tail.text.rindex(opener)
        harm = "it ignores add_generation_prompt. Training rows and continued replies get an empty turn."
        fix = "put the generation prompt inside {% if add_generation_prompt %}"
        yield Breach("dangling", summary, harm, fix, "", "warn", at=at, detail="dangling")
