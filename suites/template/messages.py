"""Whether every message reaches the prompt, unchanged."""

import html
import re
from collections.abc import Iterator, Sequence

from pytest_tokcheck.display import contrast, excerpt, quote
from pytest_tokcheck.inputs import chats, texts
from pytest_tokcheck.inputs.chats import Chat, Message
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.template import Template
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding, Level
from pytest_tokcheck.run import Run

_SYSTEM = chats.system(chats.INSTRUCTION)
_OPEN, _CLOSE = "Zq7", "7qZ"  # around a text, to find it again and to keep trimming from touching it


def _key(message: Message) -> str:
    return str(message["content"]).split()[0].strip(",.").lower()


@check("template.messages")
def messages(model: Model, run: Run) -> Iterator[Finding]:
    """Each message appears in the prompt once and in order, or the template refuses the chat.

    A template that knows only some roles drops the others in silence. System text may move into a user turn. Losing a
    user turn, a reply or a prompt's leading system message fails; the rarer losses warn.

    Example: the first Phi-3 templates dropped the system message.

    Fix: write the role in the template, or call `raise_exception` for it.
    """
    template = model.template
    template.need(Chat(chats.ONE_TURN), "a plain chat")
    late_system = (*chats.ANSWERED, _SYSTEM, chats.user(chats.FOLLOW_UP))
    cases: list[tuple[Level, Chat]] = [
        ("fail", Chat(chats.ONE_TURN)),
        ("fail", Chat(chats.TWO_TURNS)),
        ("fail", Chat(chats.ANSWERED, prompt=False)),
        ("fail", Chat((_SYSTEM, *chats.ONE_TURN))),
        ("fail", Chat((_SYSTEM, *chats.TWO_TURNS))),
        ("fail", Chat((_SYSTEM, *chats.history(run.options.by_profile(12, 60, 300))))),
        ("fail", Chat(chats.history(run.options.by_profile(12, 60, 300)))),
        ("fail", Chat((*chats.ANSWERED, *chats.ANSWERED, *chats.ONE_TURN))),
        ("warn", Chat((_SYSTEM, *chats.ANSWERED), prompt=False)),
        ("warn", Chat((_SYSTEM, *chats.ONE_TURN), tools=chats.TOOLS)),
        ("warn", Chat(late_system)),
        ("warn", Chat((*chats.ONE_TURN, chats.user(chats.FOLLOW_UP)))),
        ("warn", Chat(({"role": "developer", "content": chats.INSTRUCTION}, *chats.ONE_TURN))),
    ]
    for level, chat in run.each(cases):
        text = template.attempt(chat)
        if text is not None and (fault := _misplaced(chat.messages, text.lower())):
            message, what = fault
            role = message["role"]
            yield Finding(
                level,
                f"The template {what} {'an' if role[0] == 'a' else 'a'} {role} message{_circumstance(chat, message)}.",
                input=str(chat),
                expected=f"{quote(message['content'])} once, in its place",
                actual=excerpt(text, max(0, text.lower().find(_key(message))), 240),
                labels=("chat", "expected", "prompt"),
                cause=f"{template} {what} it without an error, so the model answers another chat than was sent.",
                fix=f"in {template}, write each {role} message once, or refuse the chat with raise_exception",
                file=template.file,
            )
            return


def _misplaced(given: Sequence[Message], prompt: str) -> tuple[Message, str] | None:
    previous = -1
    for message in given:
        times, sent = prompt.count(_key(message)), given.count(message)
        if times != sent:
            return message, "repeats" if times > sent else "drops"
        if message["role"] in ("user", "assistant"):
            previous = prompt.find(_key(message), previous + 1)
            if previous < 0:
                return message, "moves"
    return None


def _circumstance(chat: Chat, message: Message) -> str:
    if len(chat.messages) > 4:
        return f" in a chat of {len(chat.messages)} messages"
    if message["role"] != "system":
        return ""
    if message is not chat.messages[0]:
        return " that is not the first"
    return " when there are tools" if chat.tools else "" if chat.prompt else " when the assistant speaks last"


@check("template.content")
def content(model: Model, run: Run) -> Iterator[Finding]:
    """A message's text reaches the prompt as it was written.

    Markup, code, line breaks, other scripts, a long message and random chats are tried in each role. Trimming the ends
    is allowed. Content given as a list of parts must not show as a Python value.

    Example: a stray `| e` filter turns "<b>" into "&lt;b&gt;", or `| truncate` cuts long messages.

    Fix: remove the filter from the template.
    """
    template = model.template
    template.need(Chat(chats.ONE_TURN), "a plain chat")
    long = " ".join(f"Line {number} goes on." for number in range(run.options.by_profile(500, 4000, 40_000)))

    def changed(given: Sequence[Message]) -> tuple[Message, str] | None:
        wrapped = [{**m, "content": f"{_OPEN}{n}:{m['content']}{_CLOSE}"} for n, m in enumerate(given)]
        prompt = template.attempt(Chat.of(wrapped)) or ""
        for number, message in enumerate(wrapped):
            at = prompt.lower().find(f"{_OPEN}{number}:".lower())
            if at >= 0 and message["content"] not in prompt:  # template.messages reports a dropped one
                return message, prompt[at:]
        return None

    def in_each_role(text: str) -> list[list[Message]]:
        return [
            [chats.user(text)],
            [chats.system(text), *chats.ONE_TURN],
            [chats.user(text), chats.assistant(text), chats.user(text)],
            [*chats.ONE_TURN, chats.assistant(text)],
        ]

    fixed = (chat for text in (*texts.ORDINARY, "{{ x }} {% y %} %s {0} \\n None", long) for chat in in_each_role(text))
    ordinary = next(filter(changed, run.each(fixed)), None)
    rare = (chat for text in texts.RARE for chat in in_each_role(text))
    given = ordinary or next(filter(changed, run.each(rare)), None) or run.search_chats(changed)
    strays = list(_strays(template, run))
    if given and (found := changed(given)) and not any(stray.level == "fail" for stray in strays):
        message, written = found
        sent = message["content"]
        end = written.lower().find(_CLOSE.lower())
        written = written[: end + len(_CLOSE)] if end >= 0 else written[: len(sent)]
        how = _how(sent, written)
        expected, actual = contrast(sent, written)
        # Some templates tidy line ends on purpose, as the training data was tidied.
        only_line_ends = _lines(sent) == _lines(written) and "\n" in written
        yield Finding(
            "fail" if ordinary and not only_line_ends else "warn",
            f"The template {how} the text of {message['role']} messages.",
            input=str(Chat(given)),
            expected=expected,
            actual=actual,
            labels=("", "message", "in the prompt"),
            cause=f"{template} {how} the content, so the model does not read what was written.",
            fix=f"in {template}, write the content with no filter but trim",
            file=template.file,
        )
    else:
        yield from strays


def _lines(text: str) -> list[str]:
    return [line for line in text.replace("\r", "").split("\n") if line]


def _how(sent: str, written: str) -> str:
    if html.unescape(written) == sent:
        return "HTML-escapes"
    if written.lower() == sent.lower():
        return "changes the case of"
    if written.split() == sent.split() or "".join(written.split()) == "".join(sent.split()):
        return "changes the whitespace in"
    if _CLOSE not in written:
        return "cuts"
    return "escapes" if written.count("\\") > sent.count("\\") else "changes"


def _strays(template: Template, run: Run) -> Iterator[Finding]:
    """Python values where text belongs, and escaped markers."""
    plain = Chat((_SYSTEM, *chats.TWO_TURNS))
    source = "".join(template.sources.values())
    for chat in run.each((Chat(chats.TWO_TURNS), plain)):
        prompt = template.attempt(chat) or ""
        signs = ["'role':", "'content':", "&lt;", "<built-in", "<generator", "<function", "<Namespace", "<bound"]
        signs = [sign for sign in signs if sign not in source]
        signs += [form.format(m["content"]) for m in chat.messages for form in ("None{}", "{}None", "['{}']")]
        signs += [] if re.search(r"\w None|None \w", prompt) else ["None"]
        if sign := next((sign for sign in signs if sign in prompt), None):
            yield _stray(template, "fail", chat, prompt, sign, "A plain chat's prompt holds")
            return
    yield from _parts(template, run)


def _parts(template: Template, run: Run) -> Iterator[Finding]:
    listed = Chat([chats.user(chats.parts(chats.QUESTION))])
    prompt = template.attempt(listed)
    run.cases += 1
    if prompt is not None and "'type': 'text'" in prompt:
        yield _stray(template, "warn", listed, prompt, "[{'type'", "Content given as a list of parts shows as")
    elif (
        prompt is not None
        and chats.QUESTION not in prompt
        and chats.QUESTION in (template.attempt(Chat(chats.ONE_TURN)) or "")
    ):
        yield Finding(
            "warn",
            "Content given as a list of parts is dropped.",
            input=str(listed),
            actual=excerpt(prompt, len(prompt), 160),
            labels=("chat", "", "prompt"),
            cause=f"{template} writes content only if it is a string, and OpenAI clients may send parts.",
            fix="join the parts before rendering, or loop over them in the template",
            file=template.file,
        )


def _stray(template: Template, level: Level, chat: Chat, prompt: str, sign: str, lead: str) -> Finding:
    return Finding(
        level,
        f"{lead} {'escaped HTML' if sign == '&lt;' else 'a Python value'}.",
        input=str(chat),
        actual=excerpt(prompt, prompt.find(sign), 160),
        labels=("chat", "", "prompt"),
        cause=f"{template} writes a value as it is, without checking that it is the text which was meant.",
        fix=f"in {template}, write the text itself"
        if level == "fail"
        else "join the parts before rendering, or loop over them in the template",
        file=template.file,
    )
