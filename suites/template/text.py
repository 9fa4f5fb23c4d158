"""The template's own text: its whitespace, its tags, its special tokens and its variables."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.leaves import THINK_TAG
from pytest_tokcheck.core.display import contrast, excerpt, listing, quote, ranges
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.exploration import FIXED
from pytest_tokcheck.template.markup import SPECIAL_TOKEN_SHAPE
from pytest_tokcheck.template.renderer import GIVEN_VARIABLES, Template
from pytest_tokcheck.template.sandbox import Broken

_PLAIN = [FIXED[title] for title in ("a second question", "a system message", "a finished reply")]
_SPECIAL = re.compile(r"<[|｜][^<>\n]{1,40}>|<[^<>\n]{1,40}[|｜]>")


@check("template.whitespace", Need.CONVERSATIONS)
def whitespace(model: Model, run: Run) -> Iterator[Finding]:
    """No indentation of the template's source, and no carriage return, reaches the prompt.

    Jinja trims around `{% %}` tags, but not around `{{ }}`. Line breaks between turns are fine.

    Example: a one-line template is laid out for reading, and every turn now starts with eight spaces.

    Fix: write `{{-` and `-}}`.
    """
    template = model.chat.template
    edge = "|".join([SPECIAL_TOKEN_SHAPE.pattern, *(re.escape(m["content"]) for chat in _PLAIN for m in chat.messages)])
    stray = re.compile(rf"\r|\A\s+(?:{edge})|(?:\A|\n|{edge})(?:  +|\t+)(?:{edge}|\Z)|(?:{edge})\n*(?:  +|\t+)\n")
    for chat in run.each(_PLAIN):
        prompt = template.attempt(chat) or ""
        if found := stray.search(prompt):
            returns = found[0] == "\r"
            yield Finding(
                "warn",
                f"{'Carriage returns' if returns else 'Stray whitespace'} from the template's source "
                f"{'reach' if returns else 'reaches'} the prompt.",
                key="carriage-returns" if returns else "indentation",
                input=str(chat),
                request=template.request(chat),
                actual=excerpt(prompt, found.start()),
                labels=("chat", "", "prompt"),
                cause=f"{template} writes {'Windows line ends' if returns else 'its own indentation'}, "
                f"which the model reads as tokens.",
                fix=f"in {template}, "
                + ("replace \\r\\n with \\n" if returns else "trim around each expression with {{- and -}}"),
                file=template.file,
            )


# What an editor, a merge or a copy leaves in a template, and how it shows in a plain chat's prompt.
_DEBRIS = {
    "a byte-order mark": (r"\ufeff", "save the file as UTF-8 without one"),
    "merge-conflict markers": (r"<{7}|>{7}", "finish the merge"),
    "a backslash and an n in place of a line break": (r"\A[^\n]*?\\n(?=[^\n]*\Z)", "unescape it: it was escaped twice"),
    "the quotes of a JSON string": (r'\A"(?=[\s\S]*"\s*\Z)', "save the string's value, not its JSON form"),
    "the quotes around a pasted template": (r"\A\s*(['`])(?=[\s\S]*\1\s*\Z)", "remove them from both ends"),
    "a piece of Jinja syntax": (r"\{[{%#]|[%#]\}|\A[^{]*?\}", "remove the stray bracket"),
}


@check("template.debris", Need.CONVERSATIONS)
def debris(model: Model, run: Run) -> Iterator[Finding]:
    """Nothing that an editor, a merge or a copy left in the template reaches the prompt.

    Jinja writes whatever it does not understand, so these raise no error, and spoil every prompt.

    Example: a template is pasted from JSON into chat_template.jinja, with its quotes and its escaped line breaks.

    Fix: remove what the finding names.
    """
    template = model.chat.template
    prompt = template.need(_PLAIN[0], "a plain chat")
    for name, (pattern, fix) in run.each(_DEBRIS.items()):
        if found := re.search(pattern, prompt):
            # A long system text may well explain a syntax with brackets. A format's frame does not.
            if "Jinja" in name and len(prompt) > 600:
                continue
            yield Finding(
                "fail",
                f"The prompt holds {name}.",
                key=name.partition(" in place")[0].removeprefix("a "),
                input=str(_PLAIN[0]),
                request=template.request(_PLAIN[0]),
                actual=excerpt(prompt, found.end()),
                labels=("chat", "", "prompt"),
                cause=f"{template} writes it as text, and the model reads it.",
                fix=f"in {template}, {fix}",
                file=template.file,
            )


@check("template.markers", Need.CONVERSATIONS, Need.TOKENS)
def role_tokens(model: Model, run: Run) -> Iterator[Finding]:
    """Each special-looking string that the template writes, in any chat, is a token of this vocabulary.

    One that is a character off, or comes from another model's template, is encoded as ordinary text. Formats with
    plain-text role headers are fine.

    Example: a copy turns the full-width bars of DeepSeek's `<｜User｜>` into ASCII ones.

    Fix: spell the special token as the vocabulary does.
    """
    template, view = model.chat.template, model.tokenizer.view
    plain = "".join(template.attempt(chat) or "" for chat in _PLAIN)
    frames = [(trial.chat, trial.frame) for trial in model.chat.survey.singles if trial.has_plain_frame]
    text = plain + "".join(frame for _, frame in frames)
    has_tokens = not any(view.id_of(role_token) is None for role_token in _SPECIAL.findall(plain))
    unwritten: dict[str, str] = {}
    written = [view.piece(n) for n in model.chat.control_ids]
    for role_token in run.each(
        dict.fromkeys(
            match[0] for match in re.finditer(rf"{SPECIAL_TOKEN_SHAPE.pattern}|<\|[^<>\n]{{1,40}}>|\[[\\/]?\w+\]", text)
        )
    ):
        if (
            any(token in role_token for token in written)
            or view.id_of(role_token) is not None
            or THINK_TAG.fullmatch(role_token)
        ):
            continue
        if not unwritten:
            everything = model.chat.sample_text + text
            unwritten = {_loose(t.text): t.text for t in view.added.values() if t.text not in everything}
        unwritten |= {_loose(token): token for token in written if _loose(token) == _loose(role_token)}
        close = difflib.get_close_matches(_loose(role_token), unwritten, n=1, cutoff=0.88)
        close = [name for name in close if ("/" in name) == ("/" in _loose(role_token)) and not re.search(r"\d", name)]
        kin = [
            token
            for token in written
            if re.match(r"<\|\w\w+_", role_token) and token.startswith(role_token[: role_token.index("_") + 1])
        ]
        is_foreign = has_tokens and _SPECIAL.fullmatch(role_token) and not re.search(r"\d", role_token)
        if close or kin or is_foreign:
            chat = next((chat for chat, frame in frames if role_token in frame), _PLAIN[0])
            meant = unwritten[close[0]] if close else None
            yield Finding(
                "fail" if meant and role_token in plain else "warn",
                f"The template writes {role_token}, which is not a token"
                + (f", though {meant} is." if meant else f", unlike {kin[0]}." if kin else " of this vocabulary."),
                key=f"{'misspelt' if meant else 'no token'} {role_token}",
                input=quote(role_token),
                request=template.request(chat),
                expected=view.show(view.encode(meant)) if meant else "one id",
                actual=view.show_near(view.encode(role_token)),
                cause=f"{template} and the vocabulary disagree, "
                f"so the model reads this special token as ordinary text.",
                fix=f"in {template}, write {meant}"
                if meant
                else f"unless the model was trained this way, restore {role_token} as an added token",
                file=template.file,
            )


def _loose(role_token: str) -> str:
    return unicodedata.normalize("NFKC", role_token).replace("\u2581", "_").replace(" ", "_").replace("\\", "/").lower()


@check("template.variables", Need.PLAIN_CHAT)
def variables(model: Model, run: Run) -> Iterator[Finding]:
    """The template reads each argument that you set, and no misspelt variable or special token that nothing sets.

    Jinja writes an undefined variable as nothing, and takes it for false. An argument that is not read changes nothing.

    Example: `{{ eos_tokn }}`, or `{% if add_generation_promt %}`.

    Fix: correct the name, or define the token in tokenizer_config.json.
    """
    template = model.chat.template
    known = [*GIVEN_VARIABLES, "bos_token", "eos_token"]
    source = "".join(template.sources.values())
    yield from _unread_arguments(template, run)
    run.one(source)
    for name in run.each(template.free_variables):
        if re.search(rf"(set|for)\s+{name}\b|\b{name}\s+is\s+(not\s+)?(un)?defined", source):
            continue
        close = [word for word in difflib.get_close_matches(name, known, cutoff=0.9) if word not in (name, name + "s")]
        if name == "eos_token" or (close and name not in known):
            yield Finding(
                "warn",
                f"The template uses {name}, which nothing defines.",
                key=name,
                input=name,
                expected=close[0] if name != "eos_token" else "the tokenizer's EOS token",
                actual="undefined, so empty or false",
                cause=f"{template} reads it, and Jinja raises no error.",
                fix='in tokenizer_config.json, set "eos_token"'
                if name == "eos_token"
                else f"in {template}, write {close[0]}",
                file=template.file,
            )


def _unread_arguments(template: Template, run: Run) -> Iterator[Finding]:
    given = {*template.arguments, *(name for chat in run.options.chats for name in chat.arguments)}
    for name in run.each(sorted(given - template.syntax.variables - {"chat_template"})):
        own = sorted(template.syntax.variables - {*GIVEN_VARIABLES, *template.tokens})
        meant = [each for each in own if each in name or name in each] or difflib.get_close_matches(name, own)
        yield Finding(
            "warn",
            f"The template never reads {name}, which you set.",
            key=f"unread {name}",
            input=name,
            actual=listing(sorted(own)) or "none",
            labels=("argument", "", "it reads"),
            cause=f"{template} has no such variable, so the argument changes nothing, and nothing says so.",
            fix=f"set {min(meant)} in its place" if meant else "remove it from the settings and from your requests",
            file=template.file,
        )


@check("template.clock", Need.PLAIN_CHAT)
def clock(model: Model, run: Run) -> Iterator[Finding]:
    """Says whether the prompt depends on today's date.

    All checks and snapshots stop the clock at 2025-01-15. This is a note: the model is fine.

    Example: Llama 3.2 writes "Today Date:" into its system turn, so an evaluation differs from day to day.

    Fix: pass a fixed date where the template takes one.
    """
    template = model.chat.template
    for chat in run.each((Chat(examples.ONE_TURN), Chat(examples.ONE_TURN, tools=examples.TOOLS))):
        now = template.attempt(chat)
        if now is not None and now != (
            later := template.render_as_is(template.dialect.adapt(chat), now=datetime(2031, 8, 9, 10, 11))
        ):
            named = [name for name in template.free_variables if "date" in name]
            expected, actual = contrast(now, later)
            yield Finding(
                "note",
                "The prompt holds today's date.",
                key="date",
                input=str(chat),
                request=template.request(chat),
                expected=expected,
                actual=actual,
                labels=("", "", ""),
                cause=f"{template} calls strftime_now.",
                fix=f"for results that repeat, pass {listing(named)}"
                if named
                else "expect prompts and prefix caches to change each day",
            )
            return


@check("template.coverage", Need.CONVERSATIONS)
def coverage(model: Model, run: Run) -> Iterator[Finding]:
    """Says which branches of the template no chat reaches.

    The chats are the generated ones that no seed changes, your own, and those that the template's syntax tree
    suggests: its arguments, roles,
    fields and phrases. This is a note, so that a green run does not claim more than it saw.

    Example: a branch runs only when a message has a field of a particular value.

    Fix: add a chat that takes the branch to `chats` in the settings, or set `template-arguments`.
    """
    template = model.chat.template
    measured = model.chat.explored[1]
    for trial in run.each(model.chat.survey.fixed):
        measured.count(trial.branches[0], () if isinstance(trial.error, Broken) else trial.branches[1])
    total, unreached = len(list(measured.branches())), measured.unreached()
    if unreached:
        yield Finding(
            "note",
            f"No chat reached {len(unreached)} of the template's {total} branches, "
            f"at line {ranges((b.line for b in unreached), most=20)}.",
            key="unreached",
            cause=f"They need an input that could not be derived from {template}.",
            fix='to check them, add such a chat to "chats" in the settings',
            file=template.file,
        )
