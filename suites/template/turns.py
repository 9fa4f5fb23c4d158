"""Where turns begin and end: roles, the header that asks for a reply, and what a new turn does to the old ones."""

import re
from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.turns import MARKER_SHAPE, THINK_TAG, between
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.examples import ANSWER, FOLLOW_UP, QUESTION
from pytest_tokcheck.core.display import common_length, contrast, excerpt, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.renderer import Template
from pytest_tokcheck.template.sandbox import BLOCK_END, BLOCK_START

_PROMPT, _ANSWERED, _NEXT = (
    Chat(examples.ONE_TURN),
    Chat(examples.ANSWERED, add_generation_prompt=False),
    Chat(examples.TWO_TURNS),
)
_ASSISTANT = re.compile(r"assistant|model|bot|gpt|response|\bAI\b", re.IGNORECASE)
_USER = re.compile(r"user|human", re.IGNORECASE)


def _between(template: Template, chat: Chat, first: str, second: str | None = None) -> str:
    found = between(
        template.need(chat, "a finished reply" if not chat.add_generation_prompt else "a plain chat"), first, second
    )
    if found is None:
        raise Skip("the template does not write messages as they are: see template.messages and template.content")
    return found


@check("template.roles", Need.PLAIN_CHAT)
def roles(model: Model, run: Run) -> Iterator[Finding]:
    """The prompt shows who said what.

    Exchanging the roles of two messages must change it, and a user's turn must not be labelled as the assistant's.

    Example: an edit hard-codes "user" in the header of every turn.

    Fix: write each message's own role.
    """
    template = model.chat.template
    before_reply, before_user = (
        _between(template, _NEXT, QUESTION, ANSWER),
        _between(template, _NEXT, ANSWER, FOLLOW_UP),
    )
    swapped = Chat([examples.assistant(QUESTION), examples.user(ANSWER), examples.user(FOLLOW_UP)])
    run.batch((_NEXT, swapped))
    exchanged = _USER.search(before_reply) and _ASSISTANT.search(before_user) and not _ASSISTANT.search(before_reply)
    if exchanged or before_reply == before_user or template.attempt(swapped) == template.attempt(_NEXT):
        # The oldest dialogue models have no roles at all, only a separator.
        has_labels = re.search(r"\w", before_reply.replace(template.tokens.get("eos_token", "\0"), ""))
        yield Finding(
            "fail" if has_labels else "warn",
            f"The template {'exchanges' if exchanged else 'does not tell apart'} the user's turns and the assistant's.",
            key="exchanged" if exchanged else "alike" if has_labels else "unlabelled",
            input=str(_NEXT),
            request=template.request(_NEXT),
            expected=excerpt(before_user),
            actual=excerpt(before_reply),
            labels=("chat", "before a user's turn", "before a reply"),
            cause=f"The header that {template} writes does not follow the message's role.",
            fix=f"in {template}, write each message's own role",
            file=template.file,
        )


def _header(template: Template) -> str:
    """How an earlier reply is introduced: its first marker and word, after the user's turn is closed."""
    gap = _between(template, _NEXT, QUESTION, ANSWER)
    closings = [
        between(template.attempt(Chat(examples.ONE_TURN, add_generation_prompt=flag)), QUESTION)
        for flag in (False, True)
    ]
    start = min(common_length(gap, closing) for closing in closings if closing is not None)
    start = next(
        (m.start() for m in re.finditer(rf"{MARKER_SHAPE.pattern}|\w+", gap) if m.start() < start < m.end()), start
    )
    rest = THINK_TAG.split(gap[start:])[0].strip()
    match = re.match(rf"(?:{MARKER_SHAPE.pattern})\w*|\W*\w+", rest)
    return match[0] if match else ""


@check("template.generation-prompt", Need.PLAIN_CHAT)
def generation_prompt(model: Model, run: Run) -> Iterator[Finding]:
    """With `add_generation_prompt` the prompt ends where a reply begins. Without it, no header dangles.

    A prompt without the header makes the model continue the user's turn. A header after a finished reply gets into
    training data. Formats such as `[INST]` have no header, and pass.

    Example: a template ends after the loop over the messages, and never opens the assistant's turn.

    Fix: end the template with `{% if add_generation_prompt %}`, the header, and `{% endif %}`.
    """
    template = model.chat.template
    gap, tail = _between(template, _NEXT, QUESTION, ANSWER), _between(template, _PROMPT, QUESTION)
    run.batch((_NEXT, _PROMPT, _ANSWERED))
    failures = [*_header_in_the_loop(template, gap), *_missing_header(template, gap)]
    yield from failures or _short_header(template, gap, tail)
    yield from _dangling_header(template, gap, tail)


def _header_in_the_loop(template: Template, gap: str) -> Iterator[Finding]:
    """`gap` is what stands between a question and its reply."""
    closed = between(template.attempt(Chat(examples.TWO_TURNS, add_generation_prompt=False)), QUESTION, ANSWER)
    if closed is not None and len(_ASSISTANT.findall(gap)) > len(_ASSISTANT.findall(closed)) > 0:
        yield Finding(
            "fail",
            "The header of a reply is written after every turn, and not only at the end.",
            key="in-the-loop",
            input=str(_NEXT),
            request=template.request(_NEXT),
            expected=excerpt(closed),
            actual=excerpt(gap),
            labels=("chat", "before a reply", "with the flag"),
            cause=f"{template} tests add_generation_prompt inside its loop over the messages.",
            fix=f"in {template}, move that test behind the loop",
            file=template.file,
        )


def _missing_header(template: Template, gap: str) -> Iterator[Finding]:
    header = _header(template)
    with_system = Chat((examples.system(examples.INSTRUCTION), *examples.ONE_TURN))
    for chat, last in ((_PROMPT, QUESTION), (_NEXT, FOLLOW_UP), (with_system, QUESTION)):
        end = between(template.attempt(chat), last)
        if end is not None and header not in end and not _names_role(end, gap):
            yield Finding(
                "fail",
                "The prompt does not end with the header of a reply.",
                key="missing",
                input=str(chat),
                request=template.request(chat),
                expected=excerpt(gap),
                actual=excerpt(end),
                labels=("chat", "before a reply", "the prompt ends"),
                cause=f"With add_generation_prompt, {template} does not write {quote(header)}, "
                f"so the model is not asked to answer.",
                fix=f"end {template} with that header, inside {{% if add_generation_prompt %}}",
                file=template.file,
            )


def _short_header(template: Template, gap: str, tail: str) -> Iterator[Finding]:
    """`tail` is what follows the question in a prompt."""
    if gap.startswith(tail) and "\n" in gap[len(tail) :] and not gap[len(tail) :].strip():
        yield Finding(
            "warn",
            "The prompt stops short of the line break that ends the header.",
            key="short",
            input=str(_PROMPT),
            request=template.request(_PROMPT),
            expected=excerpt(gap),
            actual=excerpt(tail),
            labels=("chat", "before a reply", "the prompt ends"),
            cause=f"With add_generation_prompt, {template} leaves it to the model, so replies begin with a line break.",
            fix=f"in {template}, write the same header in both places",
            file=template.file,
        )


def _dangling_header(template: Template, gap: str, tail: str) -> Iterator[Finding]:
    after = between(template.attempt(_ANSWERED), ANSWER)
    if (
        after
        and _ASSISTANT.search(after)
        and tail.strip()
        and after.rstrip().endswith(tail.rstrip()[-12:])
        and _opens(after, gap)
    ):
        yield Finding(
            "warn",
            "A finished chat ends with the header of another reply.",
            key="dangling",
            input=str(_ANSWERED),
            request=template.request(_ANSWERED),
            actual=excerpt(after),
            labels=("chat", "", "after the reply"),
            cause=f"{template} ignores add_generation_prompt. Training rows and continued replies get an empty turn.",
            fix=f"in {template}, put the last header inside {{% if add_generation_prompt %}}",
            file=template.file,
        )


def _names_role(end: str, gap: str) -> bool:
    """A prompt can name the assistant and go on in its own way, or quote the chat and ask about it, as guards do."""
    shared = end[: common_length(end, gap)]
    return bool(_ASSISTANT.search(shared) or (_ASSISTANT.search(end) and not _ASSISTANT.search(gap)))


def _opens(after: str, gap: str) -> bool:
    """Whether the role's name after a reply is the one that introduces replies, and no part of a terminator."""
    name = list(_ASSISTANT.finditer(after))[-1]
    return after[max(0, name.start() - 2) : name.end() + 2].strip() in gap


@check("template.prefix", Need.PLAIN_CHAT)
def prefix(model: Model, run: Run) -> Iterator[Finding]:
    """A prompt is the beginning of the same chat with its reply.

    Otherwise the model is trained on one text and prompted with another, and trainers that find the reply by the
    prompt's length mask the wrong tokens. A reasoning tag in the prompt is allowed, and so is a token that merges at
    the seam.

    Example: the prompt's header ends in two line breaks, and a finished reply's in one.

    Fix: write the same header in both places.
    """
    template = model.chat.template
    prompt, whole = template.need(_PROMPT, "a plain chat"), template.need(_ANSWERED, "a finished reply")
    tail = _between(template, run.one(_PROMPT), QUESTION)
    if _header(template) not in tail or ANSWER not in whole:
        raise Skip("the prompt lacks its header, or the chat its reply: see the other template checks")
    if tag := THINK_TAG.search(tail):
        prompt = prompt[: len(prompt) - len(tail) + tag.start()].rstrip()
    if not whole.startswith(prompt):
        expected, actual = contrast(whole, prompt)
        yield Finding(
            "warn",
            "The prompt is not the beginning of the same chat with its reply.",
            key="differs",
            input=str(_ANSWERED),
            request=template.request(_ANSWERED),
            expected=expected,
            actual=actual,
            labels=("chat", "with the reply", "prompt"),
            cause=f"{template} writes the turn one way when it asks for a reply, and another when it has one.",
            fix=f"in {template}, write the same text in both places",
            file=template.file,
        )
    elif not model.files.is_bare_template:
        view = model.tokenizer.view
        ids, all_ids = view.encode(prompt), view.encode(whole)
        if common_length(ids, all_ids) < len(ids) and prompt.endswith(" "):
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


@check("template.history", Need.PLAIN_CHAT)
def history(model: Model, run: Run) -> Iterator[Finding]:
    """Says whether a new turn changes the text of earlier ones.

    Many templates move the system message, or drop old reasoning, on purpose. This is a note: the model is fine.

    Example: Mistral puts the system message into the last user turn, so a prefix cache misses on every turn.

    Fix: render the whole chat for each turn; never append to an earlier prompt.
    """
    template, system = model.chat.template, examples.system(examples.INSTRUCTION)
    template.need(_NEXT, "a plain chat")
    for opening in ((), (system,)):
        for reply in (examples.assistant(ANSWER), examples.reasoned(ANSWER, examples.THOUGHT)):
            start = (*opening, *examples.ONE_TURN)
            later = template.attempt(Chat((*start, reply, examples.user(FOLLOW_UP))))
            for chat, last in run.each(
                ((Chat(start), QUESTION), (Chat((*start, reply), add_generation_prompt=False), ANSWER))
            ):
                earlier = (template.attempt(chat) or "").rpartition(last)[0]
                if later and not later.startswith(earlier):
                    lost = examples.THOUGHT in earlier and examples.THOUGHT not in later
                    yield Finding(
                        "note",
                        f"A new turn {'removes the reasoning of' if lost else 'rewrites'} earlier ones.",
                        key="reasoning-removed" if lost else "rewritten",
                        input=str(chat),
                        request=template.request(chat),
                        expected=contrast(earlier, later)[0],
                        actual=contrast(earlier, later)[1],
                        labels=("", "", ""),
                        cause=f"{template} writes a turn by what follows it.",
                        fix="render the whole chat for each turn, and expect a prefix cache to miss",
                    )
                    return


@check("template.prefill", Need.PLAIN_CHAT)
def prefill(model: Model, run: Run) -> Iterator[Finding]:
    """`continue_final_message` gives the prompt and the beginning of the reply, and nothing else.

    transformers renders the unfinished reply as a message, and cuts the text where it ends.

    Example: a template writes a phrase before the last reply only, so a prefilled reply starts unlike any other.

    Fix: write the last reply as every other is written.
    """
    template = model.chat.template
    start = "The answer is"
    chat = Chat((*examples.ONE_TURN, examples.assistant(f"{start}Zq7")), add_generation_prompt=False)
    prompt, whole = template.need(_PROMPT, "a plain chat"), template.need(chat, "a chat that ends in a reply")
    gap = _between(template, _NEXT, QUESTION, ANSWER)
    run.one(chat)
    continued = whole.rpartition("Zq7")[0]
    if not continued or not whole.startswith(THINK_TAG.split(prompt)[0].rstrip()):
        raise Skip("a finished reply does not follow the prompt: see the other template checks")
    lead = between(continued, QUESTION, start) or ""
    # The format's own markers may stand between: an empty reasoning block, or the name of a channel.
    extra = MARKER_SHAPE.sub("", THINK_TAG.sub("", lead[common_length(lead, gap) :]))
    if not continued.endswith(start) or len(re.findall(r"\w+", extra)) > 1:
        expected, actual = contrast(prompt + start, continued)
        yield Finding(
            "warn",
            "A prefilled reply does not continue the prompt.",
            key="differs",
            input=str(Chat((*examples.ONE_TURN, examples.assistant(start)), add_generation_prompt=False)),
            request=template.request(
                Chat((*examples.ONE_TURN, examples.assistant(start)), add_generation_prompt=False)
            ),
            expected=expected,
            actual=actual,
            cause=f"{template} writes the last reply unlike earlier ones, and continue_final_message keeps that.",
            fix=f"in {template}, write the last reply as the others; or append the text to the prompt yourself",
            file=template.file,
        )


@check("template.assistant-mask", Need.PLAIN_CHAT)
def assistant_mask(model: Model, run: Run) -> Iterator[Finding]:
    """`{% generation %}` blocks cover each reply and its terminator, and nothing of the user's.

    Trainers learn only from what the blocks cover.

    Example: the block closes before `<|im_end|>`, so a model trained with `assistant_only_loss` never learns to stop.

    Fix: move `{% endgeneration %}` behind the terminator.
    """
    template = model.chat.template
    chat = Chat((*examples.TWO_TURNS, examples.assistant(examples.SECOND_ANSWER)), add_generation_prompt=False)
    template.need(chat, "a finished chat")
    if not template.program(template.name_for(template.dialect.adapt(chat))).has_generation_blocks:
        raise Skip("the template has no generation blocks")
    marked = template.render_as_is(template.dialect.adapt(chat), mark_blocks=True)
    covered = "".join(re.findall(f"{BLOCK_START}(.*?){BLOCK_END}", marked, re.DOTALL))
    plain = marked.replace(BLOCK_START, "").replace(BLOCK_END, "")
    problems = [f"cover the user's {quote(text)}" for text in (QUESTION, FOLLOW_UP) if text in covered]
    for reply in run.each((ANSWER, examples.SECOND_ANSWER)):
        closing = re.match(rf"\s*(?:{MARKER_SHAPE.pattern})", between(plain, reply) or "")
        # A format without a terminator goes straight to the next turn, which no block should cover.
        closed = closing and closing[0].strip() in (between(plain, examples.SECOND_ANSWER) or "")
        if reply in plain and reply not in covered:
            problems.append(f"leave out the reply {quote(reply)}")
        elif closing and closed and reply + closing[0] not in covered:
            problems.append(f"leave out the terminator {closing[0].strip()}")
    for problem in problems:
        yield Finding(
            "warn",
            f"The generation blocks {problem}.",
            key=" ".join(problem.split()[:4]).partition("'")[0],
            input=str(chat),
            request=template.request(chat),
            expected="each reply and its terminator",
            actual=excerpt(covered, width=160),
            labels=("chat", "expected", "covered"),
            cause="With assistant_only_loss or return_assistant_tokens_mask, a model learns only what is covered.",
            fix=f"in {template}, put {{% generation %}} around each reply and its terminator",
            file=template.file,
        )
