"""The template's own text: its whitespace, its tags, its special tokens and its variables."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import contrast, excerpt, listing, quote, ranges
from pytest_tokcheck.core.errors import Broken
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.prompts.tags import SPECIAL_TOKEN_SHAPE
from pytest_tokcheck.template.exploration import FIXED
from pytest_tokcheck.template.jinja import GIVEN_VARIABLES, Template

_PLAIN = [FIXED[title] for title in ("a second question", "a system message", "a finished reply")]
_SPECIAL = re.compile(r"<[|｜][^<>\n]{1,40}>|<[^<>\n]{1,40}[|｜]>")


WHITESPACE = Kinds("template.whitespace")
RETURNS = WHITESPACE.warn("carriage-returns", "Carriage returns from the template's source reach the prompt.")
INDENTATION = WHITESPACE.warn("indentation", "Stray whitespace from the template's source reaches the prompt.")


@check("template.whitespace", Need.TEMPLATE, Need.CONVERSATIONS)
def whitespace(model: Model, run: Run) -> Iterator[Fault]:
    """No indentation of the template's source, and no carriage return, reaches the prompt.

    Jinja trims around `{% %}` tags, but not around `{{ }}`. Line breaks between turns are fine.

    Example: a one-line template is laid out for reading, and every turn now starts with eight spaces.

    Fix: write `{{-` and `-}}`.
    """
    template = model.chat.template
    edge = "|".join(
        [model.chat.format.tag.pattern, *(re.escape(m["content"]) for chat in _PLAIN for m in chat.messages)]
    )
    stray = re.compile(rf"\r|\A\s+(?:{edge})|(?:\A|\n|{edge})(?:  +|\t+)(?:{edge}|\Z)|(?:{edge})\n*(?:  +|\t+)\n")
    for chat in run.each(_PLAIN):
        prompt = template.attempt(chat) or ""
        if found := stray.search(prompt):
            returns = found[0] == "\r"
            yield (RETURNS if returns else INDENTATION)(
                chat=chat,
                actual=excerpt(prompt, found.start()),
                labels=("chat", "", "prompt"),
                cause=(
                    f"{template} writes {'Windows line ends' if returns else 'its own indentation'}, "
                    f"which the model reads as tokens."
                ),
                fix=(
                    f"in {template}, "
                    + ("replace \\r\\n with \\n" if returns else "trim around each expression with {{- and -}}")
                ),
                file=template.file,
            )


DEBRIS = Kinds("template.debris")
# What an editor, a merge or a copy leaves in a template, by how it shows in a plain chat's prompt.
JINJA_PIECE = DEBRIS.fail(
    "piece-of-jinja-syntax", "The prompt holds a piece of Jinja syntax.", fix="remove the stray bracket"
)
_DEBRIS = {
    r"\ufeff": DEBRIS.fail(
        "byte-order-mark", "The prompt holds a byte-order mark.", fix="save the file as UTF-8 without one"
    ),
    r"<{7}|>{7}": DEBRIS.fail(
        "merge-conflict-markers", "The prompt holds merge-conflict markers.", fix="finish the merge"
    ),
    r"\A[^\n]*?\\n(?=[^\n]*\Z)": DEBRIS.fail(
        "backslash-and-an-n",
        "The prompt holds a backslash and an n in place of a line break.",
        fix="unescape it: it was escaped twice",
    ),
    r'\A"(?=[\s\S]*"\s*\Z)': DEBRIS.fail(
        "the-quotes-of-a-json-string",
        "The prompt holds the quotes of a JSON string.",
        fix="save the string's value, not its JSON form",
    ),
    r"\A\s*(['`])(?=[\s\S]*\1\s*\Z)": DEBRIS.fail(
        "the-quotes-around-a-pasted-template",
        "The prompt holds the quotes around a pasted template.",
        fix="remove them from both ends",
    ),
    r"\{[{%#]|[%#]\}|\A[^{]*?\}": JINJA_PIECE,
}


@check("template.debris", Need.TEMPLATE, Need.CONVERSATIONS)
def debris(model: Model, run: Run) -> Iterator[Fault]:
    """Nothing that an editor, a merge or a copy left in the template reaches the prompt.

    Jinja writes whatever it does not understand, so these raise no error, and spoil every prompt.

    Example: a template is pasted from JSON into chat_template.jinja, with its quotes and its escaped line breaks.

    Fix: remove what the finding names.
    """
    template = model.chat.template
    prompt = template.need(_PLAIN[0], "a plain chat")
    tokens = model.chat.format.added_tokens
    untagged = model.chat.format.tag.sub(lambda tag: "_" * len(tag[0]) if tag[0] in tokens else tag[0], prompt)
    for pattern, kind in run.each(_DEBRIS.items()):
        if found := re.search(pattern, untagged):
            # A long system text may well explain a syntax with brackets. A format's frame does not.
            if kind is JINJA_PIECE and len(prompt) > 600:
                continue
            yield kind(
                fix=f"in {template}, {kind.fix}",
                chat=_PLAIN[0],
                actual=excerpt(prompt, found.end()),
                labels=("chat", "", "prompt"),
                cause=f"{template} writes it as text, and the model reads it.",
                file=template.file,
            )


MARKERS = Kinds("template.markers")
MISSPELT = MARKERS.fail("misspelt-{text}", "The template writes {text}, which is not a token, though {meant} is.")
NO_TOKEN = MARKERS.warn("no-token-{text}", "The template writes {text}, which is not a token{unlike}.")


ORDINARY_IN_GGUF = Kinds("template.markers").fail(
    "typed-as-text",
    "{text} is an ordinary token of the GGUF, so the prompt spells it out.",
    "llama.cpp finds only the tokens whose type is CONTROL or USER_DEFINED whole in a text.",
    "list it as a special token in the added_tokens_decoder of the source folder, and convert the model again",
)


@check("template.markers", Need.CONVERSATIONS, Need.TOKENS)
def role_tokens(model: Model, run: Run) -> Iterator[Fault]:
    """Each special-looking string that the template writes, in any chat, is a token of this vocabulary.

    One that is a character off, or comes from another model's template, is encoded as ordinary text. Formats with
    plain-text role headers are fine.

    Example: a copy turns the full-width bars of DeepSeek's `<｜User｜>` into ASCII ones.

    Fix: spell the special token as the vocabulary does.
    """
    template, view = model.chat.renderer, model.tokenizer.view
    plain = "".join(template.attempt(chat) or "" for chat in _PLAIN)
    frames = [(case.chat, case.frame) for case in model.chat.cases.singles if case.has_plain_frame]
    text = plain + "".join(frame for _, frame in frames)
    has_tokens = not any(view.id_of(role_token) is None for role_token in _SPECIAL.findall(plain))
    unwritten: dict[str, str] = {}
    written = [view.piece(n) for n in model.chat.control_ids]
    # Where the generation prompt opens with a token, so should the other headers.
    form = model.chat.format
    header = form.prompt_tail.removeprefix(form.user_end)
    openers = [token for token in written if header.lstrip().startswith(token) and token not in form.reply_ends]
    for role_token in run.each(
        dict.fromkeys(
            match[0] for match in re.finditer(rf"{SPECIAL_TOKEN_SHAPE.pattern}|<\|[^<>\n]{{1,40}}>|\[[\\/]?\w+\]", text)
        )
    ):
        if role_token in plain and _is_typed_as_text(model, role_token):
            yield ORDINARY_IN_GGUF(text=role_token, actual=view.show_near(view.encode(role_token)))
        if (
            any(token in role_token for token in written)
            or view.id_of(role_token) is not None
            or model.chat.format.think_tag.fullmatch(role_token)
        ):
            continue
        if not unwritten:
            everything = model.chat.sample_text + text
            unwritten = {_loose(t.text): t.text for t in view.added.values() if t.text not in everything}
        unwritten |= {_loose(token): token for token in written if _loose(token) == _loose(role_token)}
        close = difflib.get_close_matches(_loose(role_token), unwritten, n=1, cutoff=0.88)
        close = [name for name in close if ("/" in name) == ("/" in _loose(role_token)) and not re.search(r"\d", name)]
        if role_token not in plain:  # A vocabulary may keep the tokens of a format that this model does not have.
            close = [name for name in close if any(name[0] == each[0] for each in (role_token, *written))]
        kin = [
            token
            for token in written
            if re.match(r"<\|\w\w+_", role_token) and token.startswith(role_token[: role_token.index("_") + 1])
        ]
        if role_token in plain and _SPECIAL.fullmatch(role_token):
            kin = kin or openers
        is_foreign = has_tokens and _SPECIAL.fullmatch(role_token) and not re.search(r"\d", role_token)
        if close or kin or is_foreign:
            chat = next((chat for chat, frame in frames if role_token in frame), _PLAIN[0])
            meant = unwritten[close[0]] if close else None
            yield (MISSPELT if meant else NO_TOKEN)(
                text=role_token,
                meant=meant,
                unlike=f", unlike {kin[0]}" if kin else " of this vocabulary",
                level="fail" if role_token in plain else "warn",
                input=quote(role_token),
                request=template.request(chat),
                expected=view.show(view.encode(meant)) if meant else "one id",
                actual=view.show_near(view.encode(role_token)),
                cause=(
                    f"{template} and the vocabulary disagree, so the model reads this special token as ordinary text."
                ),
                fix=(
                    f"in {template}, write {meant}"
                    if meant
                    else f"unless the model was trained this way, restore {role_token} as an added token"
                ),
                file=template.file,
            )


def _is_typed_as_text(model: Model, token: str) -> bool:
    """tokens.markers says this of a folder."""
    view = model.tokenizer.view
    token_id = view.id_of(token) if model.files.gguf else None
    return token_id is not None and token_id not in view.added and token_id not in view.encode(token)


def _loose(role_token: str) -> str:
    return unicodedata.normalize("NFKC", role_token).replace("\u2581", "_").replace(" ", "_").replace("\\", "/").lower()


VARIABLES = Kinds("template.variables")
UNDEFINED = VARIABLES.warn("{name}", "The template uses {name}, which nothing defines.")
UNREAD = VARIABLES.warn("unread-{name}", "The template never reads {name}, which you set.")


@check("template.variables", Need.TEMPLATE, Need.PLAIN_CHAT)
def variables(model: Model, run: Run) -> Iterator[Fault]:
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
            yield UNDEFINED(
                name=name,
                input=name,
                expected=close[0] if name != "eos_token" else "the tokenizer's EOS token",
                actual="undefined, so empty or false",
                cause=f"{template} reads it, and Jinja raises no error.",
                fix=(
                    'in tokenizer_config.json, set "eos_token"'
                    if name == "eos_token"
                    else f"in {template}, write {close[0]}"
                ),
                file=template.file,
            )


def _unread_arguments(template: Template, run: Run) -> Iterator[Fault]:
    given = {*template.arguments, *(name for chat in run.options.chats for name in chat.arguments)}
    for name in run.each(sorted(given - template.syntax.variables - {"chat_template"})):
        own = sorted(template.syntax.variables - {*GIVEN_VARIABLES, *template.tokens})
        meant = [each for each in own if each in name or name in each] or difflib.get_close_matches(name, own)
        yield UNREAD(
            name=name,
            input=name,
            actual=listing(sorted(own)) or "none",
            labels=("argument", "", "it reads"),
            cause=f"{template} has no such variable, so the argument changes nothing, and nothing says so.",
            fix=f"set {min(meant)} in its place" if meant else "remove it from the settings and from your requests",
            file=template.file,
        )


DATE = Kinds("template.clock").note("date", "The prompt holds today's date.")


@check("template.clock", Need.TEMPLATE, Need.PLAIN_CHAT)
def clock(model: Model, run: Run) -> Iterator[Fault]:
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
            yield DATE(
                chat=chat,
                expected=expected,
                actual=actual,
                labels=("", "", ""),
                cause=f"{template} calls strftime_now.",
                fix=(
                    f"for results that repeat, pass {listing(named)}"
                    if named
                    else "expect prompts and prefix caches to change each day"
                ),
            )
            return


UNREACHED = Kinds("template.coverage").note(
    "unreached", "No chat reached {some} of the template's {all} branches, at line {lines}."
)


@check("template.coverage", Need.TEMPLATE, Need.CONVERSATIONS)
def coverage(model: Model, run: Run) -> Iterator[Fault]:
    """Says which branches of the template no chat reaches.

    The chats are the generated ones that no seed changes, your own, and those that the template's syntax tree
    suggests: its arguments, roles,
    fields and phrases. This is a note, so that a green run does not claim more than it saw.

    Example: a branch runs only when a message has a field of a particular value.

    Fix: add a chat that takes the branch to `chats` in the settings, or set `template-arguments`.
    """
    template = model.chat.template
    measured = model.chat.explored[1]
    for case in run.each(model.chat.cases.fixed):
        measured.count(case.branches[0], () if isinstance(case.error, Broken) else case.branches[1])
    total, unreached = len(list(measured.branches())), measured.unreached()
    if unreached:
        yield UNREACHED(
            some=len(unreached),
            all=total,
            lines=ranges((branch.line for branch in unreached), most=20),
            cause=f"They need an input that could not be derived from {template}.",
            fix='to check them, add such a chat to "chats" in the settings',
            file=template.file,
        )
