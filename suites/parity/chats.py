"""The prompts that each implementation builds."""

import re
from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.views import contrast_ids
from pytest_tokcheck.conversations import examples as c
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.leaves import THINK_TAG
from pytest_tokcheck.core.display import contrast, excerpt, listing
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.peers.mistral import MistralCommon
from pytest_tokcheck.peers.modelfile import Modelfile
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.template import minijinja
from pytest_tokcheck.template.exploration import FIXED
from pytest_tokcheck.template.markup import TAG
from pytest_tokcheck.template.renderer import Template
from pytest_tokcheck.template.sandbox import Broken, RenderError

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


@check("parity.chats", Need.PLAIN_CHAT, Need.TOKENS, Need.OTHER_FORMS)
def chats(model: Model, run: Run) -> Iterator[Finding]:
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
        other = peer.template(model.chat.template)
        if isinstance(peer, MistralCommon) and peer.encode_all([_PLAIN]) != model.tokenizer.view.encode_all([_PLAIN]):
            continue  # It has a different vocabulary, which parity.ids reports.
        run.batch(_CHATS)
        if other or isinstance(peer, MistralCommon):
            findings = list(_differences(model, peer, other))
        else:
            cause, fix = (
                "It was lost in the export, so a server guesses the format.",
                "export it again with the template",
            )
            findings = [
                Finding(
                    "fail", f"{peer.name} has no chat template.", key=f"{peer.name} no template", cause=cause, fix=fix
                )
            ]
        if peer.is_draft:
            cause = "Its config is that of another model. A draft model is given ids, and needs no template."
            fix = "if it is to be given chats, give it this model's template"
            findings = [replace(finding, level="note", cause=cause, fix=fix) for finding in findings[:1]]
        yield from findings


def _other_format(model: Model, modelfile: Modelfile) -> Iterator[Finding]:
    prompt = model.chat.format.plain_prompt
    before, _, after = prompt.partition(c.QUESTION)
    tags = [tag for tag in (*TAG.findall(before)[-1:], *TAG.findall(after)) if not THINK_TAG.fullmatch(tag)]
    wanted = [tag for tag in tags if tag != model.tokenizer.special_tokens.get("bos_token") or tag in after]
    if absent := [text for text in dict.fromkeys(wanted or after.split()) if not modelfile.can_write(text)]:
        yield Finding(
            "warn",
            f"The Modelfile's template is another chat format's: it never writes {listing(absent, 3)}.",
            key="modelfile-template",
            expected=excerpt(prompt, len(before)),
            actual=excerpt(modelfile.template or ""),
            labels=("", "this model's prompt", "TEMPLATE"),
            cause="Ollama builds its prompts with that template, and not with the one in the GGUF.",
            fix="in the Modelfile, write this model's format in TEMPLATE",
            file="Modelfile",
        )


def _differences(model: Model, peer: Peer, other: Template | None) -> Iterator[Finding]:
    template = model.chat.template
    found = {title: pair for title, chat in _CHATS.items() if (pair := _contrast(model, peer, other, chat))}
    ordinary = [title for title in found if title in _ORDINARY]
    # Some of Mistral's templates add a default system prompt, which mistral-common leaves to the caller.
    by_default = other is None and not any("system" in title for title in ordinary) and _adds_system_text(template)
    # A difference in a simpler chat shows again in each that holds it.
    with_tools = [title for title in found if _CHATS[title].tools]
    for title in ordinary[:1] or [title for title in found if title not in with_tools[1:]]:
        yield Finding(
            "fail" if title in _ORDINARY and not by_default else "warn",
            f"{peer.name} builds a different prompt for {title}.",
            key=f"{peer.name} {title}",
            input=str(_CHATS[title]),
            request=template.request(_CHATS[title]),
            expected=found[title][0],
            actual=found[title][1],
            labels=("chat", "this model", peer.name),
            cause=f"Its template does not write what {template} does."
            if other
            else f"{template} does not write what {peer.name} does.",
            fix="export it again with this template"
            if other
            else f"make {template} write what mistral-common writes, as in training",
            file=template.file,
        )


def _adds_system_text(template: Template) -> bool:
    plain, with_system = (template.attempt(Chat((*opening, *c.ONE_TURN))) for opening in ((), (_SYSTEM,)))
    return plain is not None and with_system is not None and len(plain) > len(with_system)


def _contrast(model: Model, peer: Peer, other: Template | None, chat: Chat) -> tuple[str, str] | None:
    ours = model.chat.template.attempt(chat)
    if ours is None:
        return None
    if other:
        try:
            theirs = other.render(chat)
        except RenderError as error:
            return excerpt(ours), f"its template raises: {error}"
        return None if theirs == ours else contrast(ours, theirs)
    ids = peer.encode_chat(chat) if chat.add_generation_prompt else None
    if (
        ids is None
        or ids in [view.encode(ours) for view in model.tokenizer.views]
        or (chat.tools and "tide_table" not in ours)
    ):
        return None
    return contrast_ids(model.tokenizer.view, model.tokenizer.view.encode(ours), model.tokenizer.view, ids)


@check("parity.minijinja", Need.PLAIN_CHAT)
def minijinja_engine(model: Model, run: Run) -> Iterator[Finding]:
    """minijinja, set up as TGI sets it up, renders the template as jinja2 does.

    It lacks some Python methods, and TGI does not trim the line breaks and indentation around `{% %}` tags. What only
    TGI lacks, such as reading chat_template.jinja, is a note, and a warning if the endpoint is a TGI. Another note
    names the Python methods that a template calls, which engines in other languages have to imitate.

    Example: a template that relies on that trimming gets a blank line between its turns.

    Fix: trim with `{%-` and `-%}`, and keep to what both engines know.
    """
    template = model.chat.template
    yield from _unknown_to_tgi(model)
    yield from _python_methods(template)
    titles = ("a second question", "a system message", "think tags in an earlier reply", "tools", "a tool result")
    for chat in run.each(template.dialect.adapt(FIXED[title]) for title in titles):
        if (ours := template.attempt(chat)) is None:
            continue
        try:
            theirs = minijinja.render(template.sources[template.name_for(chat)], template.context(chat))
        except Broken as error:
            harm, evidence = "cannot render the template", (contrast(ours, "")[0], str(error))
        else:
            if theirs == ours:
                continue
            harm, evidence = "renders the template differently", contrast(ours, theirs)
        spacing = harm.startswith("renders") and "".join(theirs.split()) == "".join(ours.split())
        yield Finding(
            "warn" if model.options.endpoint and model.options.endpoint[0] == "tgi" else "note",
            f"minijinja, which TGI uses, {harm}.",
            key="whitespace" if spacing else "differs" if harm.startswith("renders") else "crashes",
            input=str(chat),
            request=template.request(chat),
            expected=evidence[0],
            actual=evidence[1],
            labels=("chat", "jinja2", "minijinja"),
            cause=f"{template} relies on "
            + (
                "trim_blocks and lstrip_blocks, which TGI does not set."
                if spacing
                else "something that only Python's Jinja has."
            ),
            fix=f"in {template}, "
            + (
                "trim around each tag with {%- and -%}"
                if spacing
                else "keep to the filters and methods that both engines know"
            ),
            file=template.file,
        )


def _unknown_to_tgi(model: Model) -> Iterator[Finding]:
    template, files = model.chat.template, model.files
    source = "".join(template.sources.values())
    lacks = {what: fix for pattern, (what, fix) in _UNKNOWN_TO_TGI.items() if re.search(pattern, source)}
    if not (files.is_bare_template or model.options.template) and all(".json" not in t.file for t in files.templates):
        lacks[f"it does not read {template.file}"] = "copy the template into chat_template in tokenizer_config.json"
    if lacks and not files.gguf:
        is_used = bool(model.options.endpoint and model.options.endpoint[0] == "tgi")
        yield Finding(
            "warn" if is_used else "note",
            f"TGI cannot use this template: {', and '.join(lacks)}.",
            key="not-for-tgi" if is_used else "tgi",
            cause="Its chat route then answers with an error.",
            fix=f"to serve it with TGI, {'; and '.join(lacks.values())}",
            file=template.file,
        )


def _python_methods(template: Template) -> Iterator[Finding]:
    if methods := sorted(set(_PYTHON_METHOD.findall("".join(template.sources.values())))):
        yield Finding(
            "note",
            f"The template calls Python's string methods: {listing(methods, 4)}.",
            key="python-methods",
            cause="They are not part of Jinja. llama.cpp, LM Studio's huggingface.js and TGI imitate some of them, "
            "and plain minijinja has none.",
            fix="for llama.cpp, huggingface.js and minijinja, prefer Jinja's filters, such as trim and replace",
            file=template.file,
        )
