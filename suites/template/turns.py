"""Where turns begin: role headers, and the generation prompt."""

import re
from collections.abc import Iterator

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.grammar import ChatSpec
from pytest_tokcheck.core.display import common_length, excerpt, quote
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, broken_laws, check, law
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.rendering import Gap

ROLES = Kinds("template.roles")
_FOLLOW, _OWN_ROLE = "the header that it writes does not follow the message's role.", "write each message's own role"
EXCHANGED = ROLES.fail("exchanged", "{renderer} exchanges the user's turns and the assistant's.", _FOLLOW, _OWN_ROLE)
ALIKE = ROLES.fail("alike", "{renderer} does not tell apart the user's turns and the assistant's.", _FOLLOW, _OWN_ROLE)
UNLABELLED = ROLES.warn("unlabelled", ALIKE.summary, _FOLLOW, _OWN_ROLE)
_RUNS_TOGETHER, _EVERY_TURN = "the model takes it for a part of the turn before.", "write the header before every turn"
REPLY_UNOPENED = ROLES.warn("reply-unopened", "A reply lacks its header.", _RUNS_TOGETHER, _EVERY_TURN)
USER_UNOPENED = ROLES.warn("user-unopened", "A user's turn lacks its header.", _RUNS_TOGETHER, _EVERY_TURN)
RESULT_AS_REPLY = ROLES.warn(
    "result-as-reply",
    "A tool result is written as a reply.",
    "the model takes it for something that it said.",
    "give it a header of its own",
    needs="calls",
)


@check("template.roles", Need.CONVERSATIONS)
def roles(model: Model, run: Run) -> Iterator[Fault]:
    """The prompt shows who said what: each turn opens with its own role's header, once, whatever came before it.

    Exchanging the roles of two messages must change the prompt. A format may go on in the same turn after a tool
    result. Tags such as `[INST]` must also close.

    Example: an edit hard-codes "user" in the header of every turn.

    Fix: write each message's own role.
    """
    model.chat.format.require("headers")
    confused = [fault for form in run.each(model.chat.own_formats) for fault in _tells_roles_apart(form)]
    yield from confused or broken_laws(model, run)


def _tells_roles_apart(form: ChatFormat) -> Iterator[Fault]:
    renderer, chat = form.renderer, Chat(examples.TWO_TURNS)
    swapped = Chat([examples.assistant(examples.QUESTION), examples.user(examples.ANSWER), *examples.TWO_TURNS[2:]])
    before_reply, before_question = form.before_reply.lower(), form.before_question.lower()
    names_the_user = "user" in before_reply and "user" not in before_question
    names_the_assistant = "assistant" in before_question and "assistant" not in before_reply
    if "headers" in form.unknown:
        return
    if before_reply == before_question or renderer.attempt(swapped) == renderer.attempt(chat):
        # The oldest dialogue models have no roles at all, only a separator.
        has_labels = re.search(r"\w", form.before_reply.replace(renderer.tokens.get("eos_token", "\0"), ""))
        kind = ALIKE if has_labels else UNLABELLED
    elif names_the_assistant or (names_the_user and "user" in form.reply_opener.lower()):
        kind = EXCHANGED
    else:
        return
    yield kind(
        renderer=renderer.subject,
        chat=chat,
        request=renderer.request(chat),
        expected=excerpt(form.before_question),
        actual=excerpt(form.before_reply),
        labels=("chat", "before a user's turn", "before a reply"),
        cause=f"In {renderer}: {_FOLLOW}",
        fix=f"in {renderer}, {_OWN_ROLE}",
        file=renderer.file,
    )


def _opener_after(form: ChatFormat, role: str, next_role: str) -> str:
    """What must stand between two messages. Two of one role may be merged, and system text may move."""
    if next_role == "user" and role in ("assistant", "tool"):
        return form.user_opener
    asks = role == "user" or (role == "tool" and form.opens_after_result)
    return form.reply_opener if next_role == "assistant" and asks else ""


@law("template.roles", "headers")
def each_turn_opens(case: Case) -> Iterator[Fault]:
    form = case.format
    for gap in case.gaps if case.has_plain_frame else ():
        opener = _opener_after(form, gap.role, gap.next_role)
        # A result may be written as a user's turn, which the next question joins.
        joins = gap.role == "tool" and gap.next_role == "user" and form.user_opener in form.before_result
        ends_in_the_header = form.reply_opener and gap.text.rstrip().endswith(form.reply_header.rstrip())
        if opener and opener not in gap.text and not joins:
            yield (REPLY_UNOPENED if gap.next_role == "assistant" else USER_UNOPENED)(
                at=gap.end, expected=quote(opener)
            )
        elif (gap.role, gap.next_role) == ("assistant", "tool") and ends_in_the_header and form.has_own_header:
            yield RESULT_AS_REPLY(at=gap.end)


PROMPT = Kinds("template.generation-prompt")
MISSING = PROMPT.fail(
    "missing",
    "The prompt does not end with the generation prompt.",
    "it does not write {opener}, so the model is not asked to answer.",
    "end with the generation prompt whenever add_generation_prompt is set, whatever the last message is",
)
TWICE = PROMPT.fail(
    "twice",
    "The generation prompt opens two replies.",
    "the model is prompted with an empty reply, and then another.",
    "write it in one place, behind the loop over the messages",
)
IN_THE_LOOP = PROMPT.fail(
    "in-the-loop",
    "The generation prompt is written after every turn, and not only at the end.",
    "it tests add_generation_prompt inside its loop over the messages.",
    "move that test behind the loop",
)
DANGLING = PROMPT.warn(
    "dangling",
    "A finished chat ends with the generation prompt.",
    "it ignores add_generation_prompt. Training rows and continued replies get an empty turn.",
    "put the generation prompt inside {{% if add_generation_prompt %}}",
)
UNASKED = PROMPT.note(
    "unasked",
    "The generation prompt follows a user message even with add_generation_prompt=False.",
    "it writes the generation prompt whether or not it is asked for.",
    "write the role header with each reply, and at the end only inside {{% if add_generation_prompt %}}",
)


@check("template.generation-prompt", Need.CONVERSATIONS)
def generation_prompt(model: Model, run: Run) -> Iterator[Fault]:
    """The prompt ends with the generation prompt exactly when `add_generation_prompt` is set, whatever came last.

    Without the generation prompt, the model continues the user's turn, or the tool's. A generation prompt after a
    finished reply gets into training data. Formats such as `[INST]` have none, and pass.

    Example: a template writes the generation prompt only after a user message, and not after a tool result.

    Fix: end the template with `{% if add_generation_prompt %}`, the generation prompt, and `{% endif %}`.
    """
    return broken_laws(model, run)


def tail_of(case: Case) -> Gap | None:
    return next((gap for gap in case.gaps[-1:] if not gap.next_role), None) if case.has_plain_frame else None


def lacks_header(form: ChatFormat, tail: Gap) -> bool:
    """A prompt may also name the assistant in a way of its own, which template.prefix judges."""
    # Where [/INST] opens a reply, so may the tag that closes a system message.
    needs_the_header = tail.role == "system" and (form.has_own_header or not form.tag.search(tail.text))
    role = "user" if needs_the_header else tail.role
    opener = _opener_after(form, role, "assistant")
    if not opener or opener in tail.text:
        return False
    name = re.findall(r"[^\W_]+|$", form.tag.sub("", opener) or opener)[0]
    return not name or not re.search(rf"(?i)(?<![^\W_]){name}(?![^\W_])", tail.text.removeprefix(form.user_end))


@law("template.generation-prompt", "headers")
def opens_a_reply(case: Case) -> Iterator[Fault]:
    form = case.format
    if case.chat.add_generation_prompt and (tail := tail_of(case)) and lacks_header(form, tail):
        # Where a result stands inside the reply's turn, that turn may be meant to go on.
        level: Level = "warn" if tail.role == "tool" and form.reply_end not in form.before_result else "fail"
        yield MISSING(opener=quote(form.reply_opener), level=level, expected=excerpt(form.reply_header))


@law("template.generation-prompt", "headers")
def is_written_once(case: Case) -> Iterator[Fault]:
    opener, tail = case.format.reply_opener, tail_of(case)
    if not (opener and tail and case.chat.add_generation_prompt):
        return
    if tail.text.count(opener) > 1 and case.format.tag.search(opener):
        yield TWICE(at=tail.start + tail.text.rindex(opener))
    elif case.is_single and not case.dimensions and not (closed := case.varied(add_generation_prompt=False)).error:
        end = max((span.end for span in closed.extents.values()), default=0)
        if case.text.count(opener, 0, tail.start) > closed.text.count(opener, 0, end):
            yield IN_THE_LOOP(at=common_length(case.text, closed.text), place="any")


@law("template.generation-prompt", "headers")
def does_not_dangle(case: Case) -> Iterator[Fault]:
    opener, tail = case.format.reply_opener, tail_of(case)
    if not (opener and tail and tail.role == "assistant") or case.chat.add_generation_prompt:
        return
    # Behind reasoning, or behind a call that holds no value, the same reply may go on under another header.
    ends = (span.end for span in case.spans.values() if span.part != "reasoning")
    if opener in tail.text and not case.has("no-arguments") and tail.start in ends:
        yield DANGLING(at=tail.start + tail.text.rindex(opener), place="any")


@law("template.generation-prompt", "headers")
def is_not_part_of_a_question(case: Case) -> Iterator[Fault]:
    """Some vendors' formats do this on purpose, so it is a note."""
    form = case.format
    if case.spec != ChatSpec("U") or form.header_is_optional or not form.reply_opener:
        return
    if not form.has_own_header and "assistant" not in form.reply_opener.lower():
        return
    # One that follows a reply too is dangling, which is the worse finding.
    if form.reply_opener in case.text and form.reply_opener not in (form.after_last_reply or ""):
        yield UNASKED(at=case.text.rindex(form.reply_opener))
