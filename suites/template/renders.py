"""Whether the template runs."""

import re
from collections.abc import Iterator

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import contrast, excerpt, listing
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.renderer import Template
from pytest_tokcheck.template.sandbox import Broken, Refused, RenderError, Runaway

_SYSTEM = examples.system(examples.INSTRUCTION)
_ONE_QUESTION = Chat(examples.ONE_TURN)
_TURN_END = re.compile(r"^<.*(im_end|eot|turn).*>$", re.IGNORECASE)


@check("template.renders")
def renders(model: Model, run: Run) -> Iterator[Finding]:
    """A chat model has a template, and it renders plain chats.

    A template that calls `raise_exception` has refused a chat, which is its right, unless it refuses even a single
    question. One that crashes, or passes the limits on time and size, fails with its line.

    Example: an edit leaves an `{% if %}` open, or the template uses `bos_token` and the tokenizer has none.

    Fix: correct the line that the finding names.
    """
    if not model.chat.exists and (finding := _missing(model)):
        yield run.one(finding)
        return
    template = model.chat.template
    if "default" not in run.batch(template.sources):
        yield Finding(
            "fail",
            f"The templates are named {listing(template.sources)}, and none is named default.",
            key="no-default",
            input=str(Chat(examples.ONE_TURN)),
            request=template.request(Chat(examples.ONE_TURN)),
            cause="apply_chat_template raises on every chat for which it is not told a name.",
            fix=f'in {template.file}, name one of them "default"',
            file=template.file,
        )
        return
    crashes = list(_crashes(template, run))
    yield from crashes
    if any(crash.level == "fail" for crash in crashes):
        return
    yield from filter(None, [_crash_with_tools(template, run)])
    try:
        prompts = sorted({template.render(_ONE_QUESTION) for _ in range(24)})
    except RenderError as error:
        yield _crash(template, _ONE_QUESTION, error, "fail")
        return
    if len(prompts) > 1:
        once, again = contrast(*prompts[:2])
        yield Finding(
            "fail",
            "The same chat renders differently from call to call.",
            key="random",
            input=str(_ONE_QUESTION),
            request=template.request(_ONE_QUESTION),
            expected=once,
            actual=again,
            labels=("chat", "once", "again"),
            cause=f"{template} draws at random, or writes an object's address.",
            fix=f"in {template}, remove the random filter",
            file=template.file,
        )
    if missing := template.dialect.arguments:
        yield Finding(
            "warn",
            f"The template crashes unless it is given {listing(missing)}.",
            key="needs-arguments",
            input=str(_ONE_QUESTION),
            request=template.request(_ONE_QUESTION),
            cause=f"{template} uses these variables without a default, and servers do not pass them.",
            fix="give each a default in the template; or, for these checks, set template-arguments",
            file=template.file,
        )


def _crashes(template: Template, run: Run) -> Iterator[Finding]:
    refusable = (
        Chat(examples.TWO_TURNS),
        Chat((_SYSTEM, *examples.ONE_TURN)),
        Chat((_SYSTEM, *examples.TWO_TURNS)),
        Chat(examples.ANSWERED, add_generation_prompt=False),
        Chat(examples.history(20)),
    )
    cases: list[tuple[Chat, Level | None]] = [(_ONE_QUESTION, "fail"), *((chat, None) for chat in refusable)]
    cases += [(Chat.of(messages), "warn") for messages in run.options.chats]
    for chat, if_refused in run.each(cases):
        try:
            template.render(chat)
        except Refused as refusal:
            if if_refused:
                yield _crash(template, chat, refusal, if_refused)
        except Broken as error:
            yield _crash(template, chat, error, "fail")


def _crash_with_tools(template: Template, run: Run) -> Finding | None:
    """Only a runaway, or a syntax error in the template for tools. template.tools reports the other crashes."""
    for chat in run.each(
        (Chat(examples.ONE_TURN, tools=examples.TOOLS), Chat(examples.TOOL_ROUND, tools=examples.TOOLS))
    ):
        try:
            template.render(chat)
        except RenderError as error:
            if isinstance(error, Runaway) or not _parses(template, template.name_for(chat)):
                return _crash(template, chat, error, "fail")
    return None


def _parses(template: Template, name: str) -> bool:
    try:
        template.program(name)
    except Broken:
        return False
    return True


def _missing(model: Model) -> Finding | None:
    """Only a chat model stops on a second marker while its tokenizer calls that one EOS, or says so on its card."""
    if model.kind != "causal":
        return None
    view, eos = model.tokenizer.view, model.tokenizer.special_id("eos_token")
    tagged = "conversational" in str(model.files.card.get("tags")) or "chat" in (model.files.card.get("tags") or ())
    turn_ends = [n for n in dict.fromkeys((eos, *model.stops.ids)) if n is not None and _TURN_END.search(view.piece(n))]
    if not turn_ends and not tagged:
        return None
    # Base models of a chat family list its turn end too, but do not make it their tokenizer's EOS.
    certain = eos in turn_ends or bool(tagged and turn_ends)
    proof = f"it stops on {view.name_of(turn_ends[0])}" if turn_ends else "its card is tagged as one"
    return Finding(
        "fail" if certain else "warn",
        "The model has no chat template.",
        key="missing" if certain else "perhaps-missing",
        input=str(Chat(examples.ONE_TURN)),
        expected="a prompt",
        actual="apply_chat_template raises ValueError",
        cause=f"This looks like a chat model: {proof}. "
        f"Neither chat_template.jinja nor tokenizer_config.json has a template.",
        fix="copy chat_template.jinja from the model that this came from",
    )


def _crash(template: Template, chat: Chat, error: RenderError, level: Level) -> Finding:
    name = template.name_for(chat)
    lines = template.sources.get(name, "").split("\n")
    where = str(template) + (f", line {error.line}" if error.line else "")
    if isinstance(error, Refused):
        summary = "The template refuses " + ("even a single question." if level == "fail" else "one of your chats.")
    elif isinstance(error, Runaway):
        summary = "The template runs away."
    else:
        summary = (
            "The template crashes on a plain chat." if _parses(template, name) else "The template has a syntax error."
        )
    role = re.search(r"'(\w+_token)' is undefined", error.message)
    return Finding(
        level,
        summary,
        key=summary.removeprefix("The template "),
        input=str(chat),
        request=template.request(chat),
        expected=excerpt(lines[error.line - 1].strip(), width=160) if error.line and error.line <= len(lines) else "",
        actual=error.message,
        labels=("chat", f"line {error.line}", "error"),
        cause=f"In {where}: {error.message}",
        fix=f'in tokenizer_config.json, set "{role[1]}", or stop using it in the template'
        if role
        else f"correct {where}",
        file=template.file,
        line=template.line_in_file(chat, error.line),
    )
