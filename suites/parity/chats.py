"""The prompts that each implementation builds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_tokcheck.conversations import examples as c
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import contrast, excerpt, listing
from pytest_tokcheck.core.errors import RenderError
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.files.modelfile import Modelfile
from pytest_tokcheck.peers.mistral import MistralCommon
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.prompts.tags import squeezed
from pytest_tokcheck.renderers.mistral import MistralRenderer
from pytest_tokcheck.template.jinja import Template
from pytest_tokcheck.tokenizing.views import contrast_ids

from ..comparing import other_prompt
from . import peers_that

_SYSTEM = c.system(c.INSTRUCTION)
_ORDINARY = {
    "a question": Chat([c.user("Beef from Brazil")]),
    "a longer chat": Chat(c.TWO_TURNS),
    "a system message": Chat((_SYSTEM, *c.ONE_TURN)),
    "a longer chat with a system message": Chat((_SYSTEM, *c.TWO_TURNS)),
}
_JSON_ROUND = (*c.CALLED, c.result_of(c.TIDE_CALL, '{"depth": 3}'))
_RARER = {
    "tool definitions": Chat(c.ONE_TURN, tools=c.TOOLS),
    "a tool call with a JSON result": Chat(_JSON_ROUND, tools=c.TOOLS),
    "a tool result in plain text": Chat(c.TOOL_ROUND, tools=c.TOOLS),
    "a reply's trailing newline": Chat((*c.ONE_TURN, c.assistant(f"{c.ANSWER}\n"), c.user(c.FOLLOW_UP))),
    "a finished reply": Chat(c.ANSWERED, add_generation_prompt=False),
}
_CHATS = _ORDINARY | _RARER
_PLAIN = "The quick brown fox"
_UNKNOWN_TO_TGI = {
    r"\{%(?! (end)?generation %\})[-+]?\s*(end)?generation\b": (
        "it removes only generation tags that are spelt exactly {% generation %}",
        "take the minus signs out of those tags",
    ),
    r"tojson\s*\([^)]*\b(ensure_ascii|separators|sort_keys)\b": (
        "its tojson takes no argument but indent",
        "remove tojson's other arguments (ensure_ascii is off in transformers anyway)",
    ),
}
_PYTHON_METHOD = re.compile(r"\.([lr]?strip|r?split|splitlines|startswith|endswith|r?find|format|title|lower|upper)\(")


CHATS = Kinds("parity.chats")
NO_TEMPLATE = CHATS.fail("{peer}-no-template", "{peer} has no chat template.")
DIFFERS = CHATS.fail("{peer}-{title}", "{peer} builds a different prompt for {title}.")
MODELFILE = CHATS.warn(
    "modelfile-template", "The Modelfile's template is another chat format's: it never writes {tags}."
)


@check("parity.chats", Need.PLAIN_CHAT, Need.TOKENS, Need.OTHER_FORMS)
def chats(model: Model, run: Run) -> Iterator[Fault]:
    """Each other implementation builds the same prompt for a chat.

    Mistral's models are trained with mistral-common, and their templates only imitate it. A GGUF or another folder has
    a template of its own. Ordinary chats fail; tools and odd whitespace warn. A Modelfile's Go template is not run: it
    warns if it cannot write what stands around a user's message.

    Example: a template writes a space before `[/INST]`, which gives one token more than mistral-common does.

    Fix: change the template until both agree, or export the model again.
    """
    for peer in peers_that(model, lambda peer: peer.has_chats or (peer.modelfile and peer.modelfile.template), "chats"):
        if peer.modelfile and peer.modelfile.template:
            yield from _other_format(model, run.one(peer.modelfile))
        if not peer.has_chats:
            continue
        if isinstance(peer, MistralCommon) and peer.encode_all([_PLAIN]) != model.tokenizer.view.encode_all([_PLAIN]):
            continue  # It has a different vocabulary, which parity.ids reports.
        run.batch(_CHATS)
        if other := peer.renderer(model.chat.renderer):
            findings = list(_differences(model, peer, other, run))
        else:
            cause, fix = (
                "It was lost in the export, so a server guesses the format.",
                "export it again with the template",
            )
            findings = [NO_TEMPLATE(peer=peer.name, cause=cause, fix=fix)]
        if peer.is_draft:
            cause = "Its config is that of another model. A draft model is given ids, and needs no template."
            fix = "if it is to be given chats, give it this model's template"
            findings = [replace(finding, level="note", cause=cause, fix=fix) for finding in findings[:1]]
        yield from findings


def _other_format(model: Model, modelfile: Modelfile) -> Iterator[Fault]:
    prompt = model.chat.format.plain_prompt
    before, _, after = prompt.partition(c.QUESTION)
    form = model.chat.format
    tags = [tag for tag in (*form.tag.findall(before)[-1:], *form.tag.findall(after)) if not form.think_tag.match(tag)]
    wanted = [tag for tag in tags if tag != model.tokenizer.special_tokens.get("bos_token") or tag in after]
    if absent := [text for text in dict.fromkeys(wanted or after.split()) if not modelfile.can_write(text)]:
        yield MODELFILE(
            tags=listing(absent, 3),
            expected=excerpt(prompt, len(before)),
            actual=excerpt(modelfile.template or ""),
            labels=("", "this model's prompt", "TEMPLATE"),
            cause="Ollama builds its prompts with that template, and not with the one in the GGUF.",
            fix="in the Modelfile, write this model's format in TEMPLATE",
            file="Modelfile",
        )


def _differences(model: Model, peer: Peer, other: Renderer, run: Run) -> Iterator[Fault]:
    template, is_native = model.chat.renderer, isinstance(other, MistralRenderer)
    texts = {"cause": f"Its template does not write what {template} does.", "fix": "export it again with this template"}
    if is_native:
        texts["cause"] = f"{template} does not write what {peer.name} does."
        texts["fix"] = f"make {template} write what mistral-common writes, as in training"
    shared: dict[str, Any] = {
        "peer": peer.name,
        "labels": ("chat", "this model", peer.name),
        "file": template.file,
        **texts,
    }
    found = {title: pair for title, chat in _CHATS.items() if (pair := _contrast(model, other, chat))}
    ordinary = [title for title in found if title in _ORDINARY]
    # Some of Mistral's templates add a default system prompt, which mistral-common leaves to the caller.
    by_default = is_native and not any("system" in title for title in ordinary) and _adds_system_text(template)
    # A difference in a simpler chat shows again in each that holds it.
    with_tools = [title for title in found if _CHATS[title].tools]
    for title in ordinary[:1] or [title for title in found if title not in with_tools[1:]]:
        level: Level = "fail" if title in _ORDINARY and not by_default else "warn"
        yield DIFFERS(
            title=title, level=level, chat=_CHATS[title], expected=found[title][0], actual=found[title][1], **shared
        )
    if not found:
        # mistral-common's text has no spaces where its ids do, so only its ids are compared.
        prompt_of = partial(_text_of_ids, model, other) if is_native else None
        level = "note" if is_native else "warn"
        yield from other_prompt(
            DIFFERS, model.chat.cases, other, run, prompt_of, title="a generated chat", level=level, **shared
        )


def _text_of_ids(model: Model, other: Any, chat: Chat) -> str:
    ids, ours = other.encode(chat), model.chat.renderer.render(chat)
    return ours if ids in [view.encode(ours) for view in model.tokenizer.views] else model.tokenizer.view.decode(ids)


def _adds_system_text(template: Renderer) -> bool:
    plain, with_system = (template.attempt(Chat((*opening, *c.ONE_TURN))) for opening in ((), (_SYSTEM,)))
    return plain is not None and with_system is not None and len(plain) > len(with_system)


def _contrast(model: Model, other: Renderer, chat: Chat) -> tuple[str, str] | None:
    if (ours := model.chat.renderer.attempt(chat)) is None:
        return None
    try:
        if not isinstance(other, MistralRenderer):
            return None if (theirs := other.render(chat)) == ours else contrast(ours, theirs)
        ids = other.encode(chat)
    except RenderError as error:
        return None if isinstance(other, MistralRenderer) else (excerpt(ours), f"its template raises: {error}")
    if ids in [view.encode(ours) for view in model.tokenizer.views] or (chat.tools and "tide_table" not in ours):
        return None
    return contrast_ids(model.tokenizer.view, model.tokenizer.view.encode(ours), model.tokenizer.view, ids)


MINIJINJA = Kinds("parity.minijinja")
_ONLY_PYTHON = "{template} relies on something that only Python's Jinja has."
_KEEP_TO_BOTH = "in {template}, keep to the filters and methods that both engines know"
CRASHES = MINIJINJA.warn(
    "crashes", "minijinja, which TGI uses, cannot render the template.", _ONLY_PYTHON, _KEEP_TO_BOTH, runtimes=("tgi",)
)
OTHER_TEXT = MINIJINJA.warn(
    "differs",
    "minijinja, which TGI uses, renders the template differently.",
    _ONLY_PYTHON,
    _KEEP_TO_BOTH,
    runtimes=("tgi",),
)
OTHER_SPACES = MINIJINJA.warn(
    "whitespace",
    OTHER_TEXT.summary,
    "{template} relies on trim_blocks and lstrip_blocks, which TGI does not set.",
    "in {template}, trim around each tag with {{%- and -%}}",
    runtimes=("tgi",),
)
NOT_FOR_TGI = MINIJINJA.warn("not-for-tgi", "TGI cannot use this template: {reasons}.", runtimes=("tgi",))
METHODS = MINIJINJA.note("python-methods", "The template calls Python's string methods: {methods}.")


@check("parity.minijinja", Need.TEMPLATE, Need.PLAIN_CHAT, Need.CASES)
def minijinja_engine(model: Model, run: Run) -> Iterator[Fault]:
    """minijinja, set up as TGI sets it up, renders the template as jinja2 does.

    It lacks some Python methods, and TGI does not trim the line breaks and indentation around `{% %}` tags. Both are
    compared on the generated chats. All this is a note unless TGI is a runtime in use. Another note
    names the Python methods that a template calls, which engines in other languages have to imitate.

    Example: a template that relies on that trimming gets a blank line between its turns.

    Fix: trim with `{%-` and `-%}`, and keep to what both engines know.
    """
    template = model.chat.template
    yield from _unknown_to_tgi(model)
    yield from _python_methods(template)
    engine = next(renderer for renderer in model.chat.renderers if renderer.name == "minijinja")
    for fault in other_prompt(OTHER_TEXT, model.chat.cases, engine, run, template=template, file=template.file):
        assert fault.chat
        theirs = engine.attempt(fault.chat)
        if theirs is None or squeezed(theirs) == squeezed(template.render(fault.chat)):
            fault = replace(fault, kind=CRASHES if theirs is None else OTHER_SPACES)
        yield fault


def _unknown_to_tgi(model: Model) -> Iterator[Fault]:
    template, files = model.chat.template, model.files
    source = "".join(template.sources.values())
    lacks = {what: fix for pattern, (what, fix) in _UNKNOWN_TO_TGI.items() if re.search(pattern, source)}
    if not (files.is_bare_template or model.options.template) and all(".json" not in t.file for t in files.templates):
        lacks[f"it does not read {template.file}"] = "copy the template into chat_template in tokenizer_config.json"
    if lacks and not files.gguf:
        yield NOT_FOR_TGI(
            reasons=", and ".join(lacks),
            cause="Its chat route then answers with an error.",
            fix=f"to serve it with TGI, {'; and '.join(lacks.values())}",
            file=template.file,
        )


def _python_methods(template: Template) -> Iterator[Fault]:
    if methods := sorted(set(_PYTHON_METHOD.findall("".join(template.sources.values())))):
        yield METHODS(
            methods=listing(methods, 4),
            cause=(
                "They are not part of Jinja. llama.cpp, LM Studio's huggingface.js and TGI imitate some of them, "
                "and plain minijinja has none."
            ),
            fix="for llama.cpp, huggingface.js and minijinja, prefer Jinja's filters, such as trim and replace",
            file=template.file,
        )
