"""Whether the template runs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.values import values_of
from pytest_tokcheck.core.display import contrast, listing
from pytest_tokcheck.core.errors import Broken, Refused, RenderError, Runaway, Unusable
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, broken_laws, check, law
from pytest_tokcheck.files.folder import read_text
from pytest_tokcheck.files.read_files import read_by_consumers
from pytest_tokcheck.model.turns import is_control
from pytest_tokcheck.prompts.counterexamples import counterexamples
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.template.jinja import Template

from .general import renders_or_refuses

_ONE_QUESTION = Chat(examples.ONE_TURN)
_BUILDS_PROMPTS = re.compile(r"def \w*(encode|render|build|format|apply)_\w*(message|chat|prompt|conversation)")
_OF_A_CHAT = ("role", "user", "assistant")
_TURN_END = re.compile(r"^<.*(im_end|eot|turn).*>$", re.IGNORECASE)


RENDERS = Kinds("template.renders")
RAISING = Kinds("template.renders", "template.user-code")
MISSING = RENDERS.fail("missing", "The model has no chat template.")
PERHAPS_MISSING = RENDERS.warn("perhaps-missing", MISSING.summary)
IN_CODE = RENDERS.warn(
    "built-in-code",
    "No prompt was checked: the model has no chat template, and {code} builds its prompts.",
    "That code is not run unless you hand it over.",
    "write a render_chat(request) that calls it, and pass that file as --tokcheck-code",
)
NO_DEFAULT = RENDERS.fail("no-default", "The templates are named {names}, and none is named default.")
SYNTAX_ERROR = RENDERS.fail("has-a-syntax-error", "{renderer} has a syntax error.")
RUNS_AWAY = RENDERS.fail("runs-away", "{renderer} runs away.")
CRASHES_ON = RAISING.fail("crashes-on-{what}", "{renderer} crashes on {what}.")
REFUSES = RAISING.fail("refuses-{what}", "{renderer} refuses {what}.")
RANDOM = RENDERS.fail("random", "The same chat renders differently from call to call.")
NEEDS_ARGUMENTS = RENDERS.warn("needs-arguments", "The template crashes unless it is given {names}.")
UNKNOWN_NAME = RENDERS.warn("unknown-{sort}-{name}", "The template uses the {sort} {name}, which does not exist.")
WRITTEN_AND_REFUSED = RENDERS.warn(
    "written-and-refused",
    "The template writes every message and then refuses the chat.",
    "it meets a message again that it has written already, so the code that wrote it never gives a prompt.",
    "loop only over the messages that are not yet written",
)
REPLACED = RENDERS.note("replaced", "{name} was tested in place of the model's own template.", urgent=True)
ONE_TASK = RENDERS.note("one-task", "The template {task}.", urgent=True)


@check("template.renders", Need.CASES)
def renders(model: Model, run: Run) -> Iterator[Fault]:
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
    if not model.chat.has_template:
        yield from list(no_plain_chat(model.chat.renderer)) or broken_laws(model, run)
        return
    template = model.chat.template
    if file := run.options.template:
        yield REPLACED(name=file.name, cause="The option template says so.", fix="serve it with that file")
    if "default" not in run.batch(template.sources):
        yield NO_DEFAULT(
            names=listing(template.sources),
            chat=Chat(examples.ONE_TURN),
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
        yield ONE_TASK(task=task, cause=cause, fix="give it only what it is made for")
    else:
        yield from broken_laws(model, run)
        yield from _of_your_chats(template, run)
        yield from _in_rare_branches(model)
    if runaway := next((t for t in model.chat.cases.all if isinstance(t.error, Runaway)), None):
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


def _is_steady(template: Template) -> Iterator[Fault]:
    prompts = sorted({template.attempt(_ONE_QUESTION) or "" for _ in range(24)})
    if len(prompts) > 1:
        once, again = contrast(*prompts[:2])
        yield RANDOM(
            chat=_ONE_QUESTION,
            expected=once,
            actual=again,
            labels=("chat", "once", "again"),
            cause=f"{template} draws at random, or writes an object's address.",
            fix=f"in {template}, remove the random filter",
            file=template.file,
        )
    if missing := template.dialect.arguments:
        yield NEEDS_ARGUMENTS(
            names=listing(missing),
            chat=_ONE_QUESTION,
            cause=f"{template} uses these variables without a default, and servers do not pass them.",
            fix="give each a default in the template; or, for these checks, set template-arguments",
            file=template.file,
        )


def _first_failure(model: Model) -> Fault | None:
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
            if isinstance(error, Runaway) or not _parses(template, chat):
                return _crash(template, chat, error, "fail")
            if chat is _ONE_QUESTION and not model.chat.format.task:
                # It may be made for inputs that we cannot guess, such as a translator's language codes.
                wants_more = set(template.free_variables) - syntax.assigned or re.search(
                    "lang|code", str(syntax.fields)
                )
                return _crash(template, chat, error, "warn" if isinstance(error, Refused) and wants_more else "fail")
    return None


def no_plain_chat(renderer: Renderer) -> Iterator[Fault]:
    try:
        renderer.render(_ONE_QUESTION)
    except RenderError as error:
        yield _crash(renderer, _ONE_QUESTION, error, "fail")


@law("template.renders", about="chat")
def refuses_only_what_it_cannot_write(case: Case) -> Iterator[Fault]:
    template, error = case.format.renderer, case.error
    is_ordinary = case.is_single and not case.dimensions and case.chat.messages[-1]["role"] == "user"
    if not (isinstance(error, Refused) and is_ordinary and isinstance(template, Template)):
        return
    written = template.program(template.name_for(case.given)).written_until_refusal(template.context(case.given))
    if all(value.mark in written.lower() for value in values_of(case.chat)):
        yield WRITTEN_AND_REFUSED(actual=error.message[:160], place=f"line {error.line}")


def _of_your_chats(template: Template, run: Run) -> Iterator[Fault]:
    for chat in run.each(run.options.chats):
        try:
            template.render(chat)
        except RenderError as error:
            yield _crash(template, chat, error, "warn" if isinstance(error, Refused) else "fail", "one of your chats")


def _in_rare_branches(model: Model) -> Iterator[Fault]:
    template, cases, coverage = model.chat.template, model.chat.cases, model.chat.explored[1]
    known = {each.line for each in counterexamples(renders_or_refuses, cases) if each.level != "note"}
    for kind, name, line in template.syntax.unknown_names():
        if line not in known:
            known.add(line)
            yield UNKNOWN_NAME(
                sort=kind,
                name=name,
                source=template.quote_line(_ONE_QUESTION, line),
                cause=f"In {template}, line {line}: Jinja raises only when a request reaches that line.",
                fix=f"in {template}, correct the name, or use what transformers' Jinja has",
                file=template.file,
                line=template.line_in_file(_ONE_QUESTION, line),
            )
    for case in cases.fixed:
        if case.error:
            known.add(case.error.line)
        else:
            coverage.count(*case.branches)
    for chat, error in coverage.dead_ends():
        if error.line not in known:
            known.add(error.line)
            # With a guessed input, only a name of the template's own is surely at fault.
            is_own = re.search(r"UndefinedError: '\w+' is undefined|SecurityError", error.message)
            yield _crash(template, chat, error, "warn" if is_own else "note", "an input that it looks for")


def _parses(renderer: Renderer, chat: Chat) -> bool:
    try:
        return not isinstance(renderer, Template) or bool(renderer.program(renderer.name_for(chat)))
    except Broken:
        return False


def _code_that_builds_prompts(model: Model) -> str | None:
    folder = model.files.folder
    inner = () if folder.repo else (path.relative_to(folder.root).as_posix() for path in folder.root.glob("*/*.py"))
    for name in read_by_consumers([name for name in (*folder.names, *inner) if name.endswith(".py")], lambda _: ""):
        with suppress(Unusable):
            if folder.repo:
                folder.repo.download(name)
            code = read_text(folder.root / name, name)
            if _BUILDS_PROMPTS.search(code) and all(re.search(f"['\"]{word}['\"]", code) for word in _OF_A_CHAT):
                return name
    return None


def _missing(model: Model) -> Fault | None:
    """Only a chat model stops on a second token while its tokenizer calls that one EOS, or says so on its card."""
    if model.kind in ("causal", "unknown") and (code := _code_that_builds_prompts(model)):
        return IN_CODE(code=code, file=code)
    if model.kind != "causal":
        return None
    view, eos = model.tokenizer.view, model.tokenizer.special_id("eos_token")
    stop_ids = () if model.files.gguf else model.stops.ids  # llama.cpp stops on these tokens in a base model too.
    tagged = "conversational" in str(model.files.card.get("tags")) or "chat" in (model.files.card.get("tags") or ())
    turn_ends = [n for n in dict.fromkeys((eos, *stop_ids)) if n is not None and _TURN_END.search(view.piece(n))]
    if (
        eos is not None
        and eos in stop_ids
        and any(n < eos and is_control(view, n) for n in stop_ids)
        and len(set(stop_ids)) <= 3
    ):
        turn_ends = turn_ends or [eos]
    if not turn_ends and not tagged:
        return None
    # Base models of a chat family list its turn end too, but do not make it their tokenizer's EOS. A model's own code
    # may build the prompt.
    certain = (eos in turn_ends or bool(tagged and turn_ends)) and not model.config.own_generation
    proof = f"it stops on {view.name_of(turn_ends[0])}" if turn_ends else "its card is tagged as one"
    return (MISSING if certain else PERHAPS_MISSING)(
        input=str(Chat(examples.ONE_TURN)),
        expected="a prompt",
        actual="apply_chat_template raises ValueError",
        cause=(
            f"This looks like a chat model: {proof}. "
            f"Neither chat_template.jinja nor tokenizer_config.json has a template."
        ),
        fix="copy chat_template.jinja from the model that this came from",
    )


def _crash(renderer: Renderer, chat: Chat, error: RenderError, level: Level, what: str = "") -> Fault:
    if isinstance(error, Refused):
        kind = REFUSES
    elif isinstance(error, Runaway):
        kind = RUNS_AWAY
    else:
        kind = CRASHES_ON if _parses(renderer, chat) else SYNTAX_ERROR
    where = f"{renderer}, line {error.line}" if error.line else str(renderer)
    fix = "send only what the template takes" if what and kind is REFUSES else f"correct {where}"
    if role := re.search(r"'(\w+_token)' is undefined", error.message):
        fix = f'in tokenizer_config.json, set "{role[1]}", or stop using it in the template'
    return kind(
        renderer=renderer.subject,
        what=what or ("even a single question" if kind is REFUSES else "a plain chat"),
        level=level,
        key_suffix="perhaps" if level == "warn" and not what else "",
        chat=chat,
        request=renderer.request(chat),
        actual=error.message,
        labels=("chat", "", "error"),
        cause=f"In {where}: {error.message}",
        fix=fix,
        file=renderer.file,
        line=renderer.line_in_file(chat, error.line),
        source=renderer.quote_line(chat, error.line),
    )
