"""Whether the template runs."""

import re
from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.leaves import leaves_of
from pytest_tokcheck.core.display import contrast, excerpt, listing, quote
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.renderer import Template
from pytest_tokcheck.template.sandbox import Broken, Refused, RenderError, Runaway
from pytest_tokcheck.template.survey import Breach, Trial

from ..laws import findings

_SYSTEM = examples.system(examples.INSTRUCTION)
_ONE_QUESTION = Chat(examples.ONE_TURN)
_TURN_END = re.compile(r"^<.*(im_end|eot|turn).*>$", re.IGNORECASE)


@check("template.renders", Need.SURVEY)
def renders(model: Model, run: Run) -> Iterator[Finding]:
    """A chat model has a template, and it renders each chat or refuses it on purpose.

    A template that calls `raise_exception` has refused a chat, which is its right, unless it refuses even a single
    question, or an ordinary chat that it has just written in full. One that crashes on a generated chat, or passes
    the limits on time and size, is reported with its line. So is a filter, test or macro that does not exist, even in
    a branch that no chat reaches. A template that is made for one task, such as a guard's or a transcriber's, gets a
    note and is not judged as a chat template.

    Example: an edit leaves an `{% if %}` open, or the template uses `bos_token` and the tokenizer has none.

    Fix: correct the line that the finding names.
    """
    if not model.chat.exists and (finding := _missing(model)):
        yield run.one(finding)
        return
    template = model.chat.template
    if file := run.options.template:
        said = f"{file.name} was tested in place of the model's own template."
        yield Finding("note", said, key="replaced", cause="The option template says so.", fix="serve it with that file")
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
    if broken := _first_failure(model):
        yield broken
        return
    if task := model.chat.format.task:
        cause = f"{template} {task}, so the checks of chats do not apply to it."
        yield Finding(
            "note", f"The template {task}.", key="one-task", cause=cause, fix="give it only what it is made for"
        )
    else:
        yield from findings(model, run, renders_or_refuses, _refuses_only_what_it_cannot_write, about="chat")
        yield from _of_your_chats(template, run)
        yield from _in_rare_branches(model)
    if runaway := next((t for t in model.chat.survey.trials if isinstance(t.error, Runaway)), None):
        assert runaway.error
        yield _crash(template, runaway.chat, runaway.error, "fail")
        return
    yield from _is_steady(template)
    if template.dialect.tools:
        try:
            template.render_as_is(template.prepare(_ONE_QUESTION, adapt=False))
        except Broken as error:
            # A bare file may be one of a model's named templates, which gets only the chats that have tools.
            level: Level = "warn" if model.files.is_bare_template else "fail"
            found = _crash(template, _ONE_QUESTION, error, level, "a chat without tools")
            yield replace(found, request=template.request(_ONE_QUESTION, adapt=False))
        except Refused:
            pass


def _is_steady(template: Template) -> Iterator[Finding]:
    prompts = sorted({template.attempt(_ONE_QUESTION) or "" for _ in range(24)})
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


def _first_failure(model: Model) -> Finding | None:
    """What keeps every chat from rendering."""
    template, syntax = model.chat.template, model.chat.template.syntax
    for name in template.sources.keys() - {"default", "tool_use"}:
        try:
            template.program(name)
        except Broken as error:
            return _crash(template, Chat(examples.ONE_TURN, arguments={"chat_template": name}), error, "fail")
    for chat in (_ONE_QUESTION, Chat(examples.ONE_TURN, tools=examples.TOOLS)):
        try:
            template.render(chat)
        except RenderError as error:
            if isinstance(error, Runaway) or not _parses(template, template.name_for(chat)):
                return _crash(template, chat, error, "fail")
            if chat is _ONE_QUESTION and not model.chat.format.task:
                # It may be made for inputs that we cannot guess, such as a translator's language codes.
                wants_more = set(template.free_variables) - syntax.assigned or re.search(
                    "lang|code", str(syntax.fields)
                )
                return _crash(template, chat, error, "warn" if isinstance(error, Refused) and wants_more else "fail")
    return None


def renders_or_refuses(trial: Trial) -> Iterator[Breach]:
    if (error := trial.error) is None or "own" in trial.dimensions:
        return
    if isinstance(error, Refused):
        harm, fix = f"it raises {quote(error.message[:160])}.", "write such a chat, if the model can take it"
        yield Breach(
            "refuses",
            "The template raises on purpose",
            harm,
            fix,
            "refuses",
            "note",
            actual=error.message[:160],
            detail=f"line {error.line}",
        )
    else:
        fix = "test the value before you use it, or refuse the chat with raise_exception"
        yield Breach(
            "crashes",
            "The template crashes",
            error.message,
            fix,
            "crashes",
            actual=error.message,
            detail=f"line {error.line}",
        )


def _refuses_only_what_it_cannot_write(trial: Trial) -> Iterator[Breach]:
    is_ordinary = trial.is_single and not trial.dimensions and trial.chat.add_generation_prompt
    if not (isinstance(error := trial.error, Refused) and is_ordinary and trial.chat.messages[-1]["role"] == "user"):
        return
    template = trial.format.template
    written = template.program(template.name_for(trial.given)).written_until_refusal(template.context(trial.given))
    if all(leaf.mark in written.lower() for leaf in leaves_of(trial.chat)):
        yield Breach(
            "written-and-refused",
            "The template writes every message and then refuses the chat",
            "it meets a message again that it has written already, so the code that wrote it never gives a prompt.",
            "loop only over the messages that are not yet written",
            most="warn",
            actual=error.message[:160],
            detail=f"line {error.line}",
        )


def _of_your_chats(template: Template, run: Run) -> Iterator[Finding]:
    for chat in run.each(run.options.chats):
        try:
            template.render(chat)
        except RenderError as error:
            yield _crash(template, chat, error, "warn" if isinstance(error, Refused) else "fail", "one of your chats")


def _in_rare_branches(model: Model) -> Iterator[Finding]:
    template, survey, coverage = model.chat.template, model.chat.survey, model.chat.explored[1]
    known = {fault.line for fault in survey.faults(renders_or_refuses) if fault.level != "note"}
    for kind, name, line in template.syntax.unknown_names():
        if line not in known:
            known.add(line)
            yield Finding(
                "warn",
                f"The template uses the {kind} {name}, which does not exist.",
                key=f"unknown {kind} {name}",
                cause=f"In {template}, line {line}: Jinja raises only when a request reaches that line.",
                fix=f"in {template}, correct the name, or use what transformers' Jinja has",
                file=template.file,
                line=template.line_in_file(_ONE_QUESTION, line),
            )
    for trial in survey.fixed:
        coverage.count(*trial.branches) if trial.error is None else known.add(trial.error.line)
    for chat, error in coverage.dead_ends():
        if error.line not in known:
            known.add(error.line)
            # With a guessed input, only a name of the template's own is surely at fault.
            is_own = re.search(r"UndefinedError: '\w+' is undefined|SecurityError", error.message)
            yield _crash(template, chat, error, "warn" if is_own else "note", "an input that it looks for")


def _parses(template: Template, name: str) -> bool:
    try:
        template.program(name)
    except Broken:
        return False
    return True


def _missing(model: Model) -> Finding | None:
    """Only a chat model stops on a second token while its tokenizer calls that one EOS, or says so on its card."""
    if model.kind != "causal":
        return None
    view, eos = model.tokenizer.view, model.tokenizer.special_id("eos_token")
    stop_ids = () if model.files.gguf else model.stops.ids  # llama.cpp stops on these tokens in a base model too.
    tagged = "conversational" in str(model.files.card.get("tags")) or "chat" in (model.files.card.get("tags") or ())
    turn_ends = [n for n in dict.fromkeys((eos, *stop_ids)) if n is not None and _TURN_END.search(view.piece(n))]
    if not turn_ends and not tagged:
        return None
    # Base models of a chat family list its turn end too, but do not make it their tokenizer's EOS. A model's own code
    # may build the prompt.
    certain = (eos in turn_ends or bool(tagged and turn_ends)) and not model.config.own_generation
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


def _crash(template: Template, chat: Chat, error: RenderError, level: Level, what: str = "") -> Finding:
    name = template.name_for(chat)
    lines = template.sources.get(name, "").split("\n")
    where = str(template) + (f", line {error.line}" if error.line else "")
    if isinstance(error, Refused):
        summary = f"The template refuses {what or 'even a single question'}."
    elif isinstance(error, Runaway):
        summary = "The template runs away."
    else:
        summary = (
            f"The template crashes on {what or 'a plain chat'}."
            if _parses(template, name)
            else "The template has a syntax error."
        )
    role = re.search(r"'(\w+_token)' is undefined", error.message)
    return Finding(
        level,
        summary,
        key=summary.removeprefix("The template ") + " perhaps" * (level == "warn" and not what),
        input=str(chat),
        request=template.request(chat),
        expected=excerpt(lines[error.line - 1].strip(), width=160) if error.line and error.line <= len(lines) else "",
        actual=error.message,
        labels=("chat", f"line {error.line}", "error"),
        cause=f"In {where}: {error.message}",
        fix=f'in tokenizer_config.json, set "{role[1]}", or stop using it in the template'
        if role
        else "send only what the template takes"
        if what and isinstance(error, Refused)
        else f"correct {where}",
        file=template.file,
        line=template.line_in_file(chat, error.line),
    )
