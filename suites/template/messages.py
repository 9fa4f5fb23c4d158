"""Whether every message reaches the prompt, unchanged."""

import html
import re
from collections.abc import Iterator, Sequence

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat, Message
from pytest_tokcheck.core.display import contrast, excerpt, quote
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.template.renderer import Template

_SYSTEM = examples.system(examples.INSTRUCTION)
_OPEN, _CLOSE = "Zq7", "7qZ"  # around a text, to find it again and to keep trimming from touching it


def _key(message: Message) -> str:
    return str(message["content"]).split()[0].strip(",.").lower()


@check("template.messages", Need.PLAIN_CHAT)
def messages(model: Model, run: Run) -> Iterator[Finding]:
    """Each message appears in the prompt once and in order, or the template refuses the chat.

    A template that knows only some roles drops the others in silence. System text may move into a user turn. Losing a
    user turn, a reply or a prompt's leading system message fails; the rarer losses warn.

    Example: the first Phi-3 templates dropped the system message.

    Fix: write the role in the template, or call `raise_exception` for it.
    """
    template = model.chat.template
    late_system = (*examples.ANSWERED, _SYSTEM, examples.user(examples.FOLLOW_UP))
    cases: list[tuple[Level, Chat]] = [
        ("fail", Chat(examples.ONE_TURN)),
        ("fail", Chat(examples.TWO_TURNS)),
        ("fail", Chat(examples.ANSWERED, add_generation_prompt=False)),
        ("fail", Chat((_SYSTEM, *examples.ONE_TURN))),
        ("fail", Chat((_SYSTEM, *examples.TWO_TURNS))),
        ("fail", Chat((_SYSTEM, *examples.history(run.options.by_profile(12, 60, 300))))),
        ("fail", Chat(examples.history(run.options.by_profile(12, 60, 300)))),
        ("fail", Chat((*examples.ANSWERED, *examples.ANSWERED, *examples.ONE_TURN))),
        ("warn", Chat((_SYSTEM, *examples.ANSWERED), add_generation_prompt=False)),
        ("warn", Chat((_SYSTEM, *examples.ONE_TURN), tools=examples.TOOLS)),
        ("warn", Chat(late_system)),
        ("warn", Chat((*examples.ONE_TURN, examples.user(examples.FOLLOW_UP)))),
        ("warn", Chat(({"role": "developer", "content": examples.INSTRUCTION}, *examples.ONE_TURN))),
    ]
    always: set[tuple[str, str]] = set()  # what happens to a role in the simplest chats, and so in all
    for level, chat in run.each(cases):
        text = template.attempt(chat) or ""
        for message, what in _misplaced(chat.messages, text.lower()) if text else ():
            role, when = message["role"], _circumstance(chat, message)
            if (role, what) in always:
                continue
            always |= set() if when else {(role, what)}
            done = {"drops": "dropped", "repeats": "repeated", "moves": "moved"}[what]
            key = f"{done} in a long chat" if len(chat.messages) > 4 else f"{role} {done}{when}"
            yield Finding(
                level,
                f"The template {what} {'an' if role[0] == 'a' else 'a'} {role} message{when}.",
                key=key,
                input=str(chat),
                request=template.request(chat),
                expected=f"{quote(message['content'])} once, in its place",
                actual=excerpt(text, max(0, text.lower().find(_key(message))), 240),
                labels=("chat", "expected", "prompt"),
                cause=f"{template} {what} it without an error, so the model answers another chat than was sent.",
                fix=f"in {template}, write each {role} message once, or refuse the chat with raise_exception",
                file=template.file,
            )


def _misplaced(given: Sequence[Message], prompt: str) -> Iterator[tuple[Message, str]]:
    previous = -1
    for message in given:
        times, sent = prompt.count(_key(message)), given.count(message)
        if times != sent:
            yield message, "repeats" if times > sent else "drops"
        elif message["role"] in ("user", "assistant"):
            previous = prompt.find(_key(message), previous + 1)
            if previous < 0:
                yield message, "moves"


def _circumstance(chat: Chat, message: Message) -> str:
    if len(chat.messages) > 4:
        return f" in a chat of {len(chat.messages)} messages"
    if message["role"] != "system":
        return " that follows another" if [m["role"] for m in chat.messages] == ["user", "user"] else ""
    if message is not chat.messages[0]:
        return " that is not the first"
    return (
        " when there are tools"
        if chat.tools
        else ""
        if chat.add_generation_prompt
        else " when the assistant speaks last"
    )


@check("template.content", Need.PLAIN_CHAT, Need.RANDOM_INPUTS)
def content(model: Model, run: Run) -> Iterator[Finding]:
    """A message's text reaches the prompt as it was written.

    Markup, code, line breaks, other scripts, a long message and random chats are tried in each role. Trimming the ends
    is allowed. Content given as a list of parts must not show as a Python value.

    Example: a stray `| e` filter turns "<b>" into "&lt;b&gt;", or `| truncate` cuts long messages.

    Fix: remove the filter from the template.
    """
    template = model.chat.template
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
            [examples.user(text)],
            [examples.system(text), *examples.ONE_TURN],
            [examples.user(text), examples.assistant(text), examples.user(text)],
            [*examples.ONE_TURN, examples.assistant(text)],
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
            key=f"{how} {'rare text' if not ordinary else 'line ends' if only_line_ends else 'text'}",
            input=str(Chat(given)),
            request=template.request(Chat(given)),
            expected=expected,
            actual=actual,
            labels=("", "message", "in the prompt"),
            cause=f"{template} {how} the content, so the model does not read what was written.",
            fix=f"in {template}, write the content with no filter but trim",
            file=template.file,
        )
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
    plain = Chat((_SYSTEM, *examples.TWO_TURNS))
    source = "".join(template.sources.values())
    for chat in run.each((Chat(examples.TWO_TURNS), plain)):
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
    listed = run.one(Chat([examples.user(examples.parts(examples.QUESTION))]))
    prompt = template.attempt(listed)
    if prompt is not None and "'type': 'text'" in prompt:
        yield _stray(template, "warn", listed, prompt, "[{'type'", "Content given as a list of parts shows as")
    elif (
        prompt is not None
        and examples.QUESTION not in prompt
        and examples.QUESTION in (template.attempt(Chat(examples.ONE_TURN)) or "")
    ):
        yield Finding(
            "warn",
            "Content given as a list of parts is dropped.",
            key="parts-dropped",
            input=str(listed),
            request=template.request(listed),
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
        key="python-value" if level == "fail" else "parts-as-python-value",
        input=str(chat),
        request=template.request(chat),
        actual=excerpt(prompt, prompt.find(sign), 160),
        labels=("chat", "", "prompt"),
        cause=f"{template} writes a value as it is, without checking that it is the text which was meant.",
        fix=f"in {template}, write the text itself"
        if level == "fail"
        else "join the parts before rendering, or loop over them in the template",
        file=template.file,
    )
