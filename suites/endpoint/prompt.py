"""The prompt that the server builds, against the local one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import chain

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, count, excerpt
from pytest_tokcheck.core.errors import Inapplicable, Skip
from pytest_tokcheck.endpoints.protocol import Completion, Rejected, Stalled
from pytest_tokcheck.endpoints.session import Server, asking
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.template.jinja import Template
from pytest_tokcheck.tokenizing.views import View, contrast_ids

from . import on_server, own_renderer

_SHORT = asking("Beef from Brazil")
_HARD = "Steps:\n\n1. Größe is 12,345 🦜\n    if x != y:\n\treturn a  12"
_LINE = "One more line of a long prompt. "
_LONG = asking(_LINE * 100 + "Stop.")
# They differ in their turns, their system text and their length, so that counts alone tell the causes apart.
_CHATS = (
    _SHORT,
    Chat([examples.system(examples.INSTRUCTION), *examples.ONE_TURN]),
    Chat(examples.TWO_TURNS),
    asking(_HARD),
    _LONG,
)


@dataclass(frozen=True)
class _Probe:
    chat: Chat
    text: str  # as it is rendered here
    ids: list[int]  # that the server should have
    seen: Completion

    @property
    def length(self) -> int:
        return self.seen.prompt_length

    def agrees(self, ids: list[int]) -> bool:
        return self.seen.prompt_ids == ids if self.seen.prompt_ids else self.length == len(ids)


_Guess = tuple[Fault, Callable[[View, _Probe], list[int]]]  # with the ids that the server would then have
_LEAST_CONTEXT = 16  # tokens

NO_TEMPLATE = Kinds("endpoint.chat-prompt").fail("no-template", "The server has no chat template that it can use.")
PROMPT = Kinds("endpoint.chat-prompt", "endpoint.raw-prompt")
_ON = "It encodes the rendered chat with special tokens on."
_OFF = "make it encode chats with add_special_tokens=False; in a GGUF, turn add_bos_token off"
SECOND_BOS = PROMPT.fail("adds-a-second-bos", "The {route} route adds a second BOS, {bos}: {lengths}.", _ON, _OFF)
ADDS_BOS = PROMPT.fail("adds-a-bos", "The {route} route adds a BOS, {bos}: {lengths}.", _ON, _OFF)
NO_BOS = PROMPT.fail(
    "leaves-out-the-bos",
    "The {route} route leaves out the BOS, {bos}: {lengths}.",
    "It strips it, or its template writes none.",
    "{advice.template} and BOS rule",
)
EXTRA_EOS = PROMPT.fail(
    "appends-eos-to-the-prompt",
    "The {route} route appends EOS to the prompt: {lengths}.",
    "It encodes with add_eos_token on.",
    "turn that off in its copy of the tokenizer",
)
TOKENS_AS_TEXT = PROMPT.fail(
    "reads-special-tokens-as-text",
    "The {route} route reads special tokens as text: {lengths}.",
    "It does not parse special tokens in the prompt, or its vocabulary lacks them.",
    "turn that parsing on, or export the model again",
)
NO_SYSTEM = PROMPT.fail(
    "loses-the-system-message",
    "The {route} route loses the system message: {lengths}.",
    "Its template drops the system role.",
    "{advice.template}",
)
NO_DEFAULT_SYSTEM = PROMPT.fail(
    "loses-the-default-system-prompt",
    "The {route} route loses the default system prompt: {lengths}.",
    "It has another template, without the one that this model's writes.",
    "{advice.template}",
)
IGNORES_ARGUMENTS = PROMPT.fail(
    "ignores-template-arguments",
    "The {route} route ignores template-arguments: {lengths}.",
    "It does not pass chat_template_kwargs on.",
    "set them in the server's own settings, or in its copy of the template",
)
CUTS_SHORT = PROMPT.fail(
    "cuts-the-prompt-short",
    "The {route} route cuts the prompt short: {lengths}.",
    "It truncates without an error.",
    "{advice.context}",
)
OTHER_TOKENIZER = PROMPT.fail(
    "splits-text-differently",
    "The {route} route splits text differently: {lengths}.",
    "It has a different tokenizer from these files.",
    "deploy this tokenizer, or export the model again",
)
OTHER_TEMPLATE = PROMPT.fail(
    "builds-a-different-prompt",
    "The {route} route builds a different prompt: {lengths}.",
    "It has a different chat template from these files.",
    "{advice.template}",
)
FOLLOWS_THE_FILE = PROMPT.note(
    "follows-the-file",
    "The server agrees with tokenizer.json, and transformers does not.",
    "transformers rebuilds the tokenizer, and the server follows the file.",
    "see files.views",
)


@check("endpoint.chat-prompt", Need.ENDPOINT, Need.GENERATIVE, Need.RENDERER)
@on_server
def chat_prompt(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """The server's chat route gives the model the ids that the local template and tokenizer give.

    Where the server shows no ids, its counts for several chats tell the causes apart: a second BOS or none, a lost
    system message, special tokens read as text, a prompt cut short, or another template.

    Example: Ollama replaces a GGUF's template by its own, and loses the default system prompt: 17 tokens against 38.

    Fix: give the server the model's own template and tokenizer.
    """
    if error := server.template_error:
        cause = "Every request to its chat route fails, though the model has a template."
        fix = server.endpoint.advice.template
        yield NO_TEMPLATE(actual=run.one(error), cause=cause, fix=fix)
    elif not server.endpoint.has_chat:
        raise Inapplicable("the server has no chat route")
    else:
        yield from _compare(model, run, server, raw=False)


@check("endpoint.raw-prompt", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def raw_prompt(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """The server's raw route encodes a rendered chat as the local tokenizer does.

    Most raw routes add BOS by design, which doubles that of a rendered chat. That is a warning, with the request to
    send instead. Any other difference fails.

    Example: Mistral 7B on TGI behind SageMaker counts 1025 tokens, where transformers counts 1024.

    Fix: send the prompt without its BOS, or use the chat route.
    """
    if not server.endpoint.has_raw:
        raise Inapplicable("the server has no raw route")
    return _compare(model, run, server, raw=True)


LONG = Kinds("endpoint.long-prompt")
CUT = LONG.fail("cut", "The server cuts a prompt to {tokens}, without an error.")
CUT_LATE = LONG.warn("cut-late", CUT.summary)


@check("endpoint.long-prompt", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def long_prompt(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """A prompt of 5,000 tokens is taken or refused, and never cut silently.

    An agent's chat passes that length within a few rounds. A cut below 4,000 tokens fails, and a later one warns.

    Example: Ollama with `num_ctx 1024` cuts every prompt to 1,024 tokens, and answers as if nothing were lost.

    Fix: raise the server's context.
    """
    view, context = model.tokenizer.view, model.config.number("max_position_embeddings", "n_positions")
    wanted = min(5000, context.value - 200) if context else 5000
    question = _LINE * (wanted // len(view.encode(_LINE.strip()))) + "Stop."
    try:
        short, long = (server.inspect(server.prompts(text)[0]).prompt_length for text in ("Stop.", question))
    except Rejected:
        run.one(question)
        return
    except Stalled:
        server.breakdown = None
        raise Skip('the server is too slow for a long prompt: raise "endpoint-timeout"') from None
    if not long or long == short:
        raise Skip("the server does not show how long a prompt is")
    if long < (whole := short + len(view.encode(run.one(question)))) * 0.9:
        yield (CUT if long < 4000 else CUT_LATE)(
            tokens=count(long, "token"),
            same_as=("endpoint.chat-prompt/cuts-the-prompt-short", "endpoint.raw-prompt/cuts-the-prompt-short"),
            expected=f"about {count(whole, 'token')}, or a refusal",
            actual=count(long, "token"),
            cause="The model never sees the rest, and the reply does not say so.",
            fix=server.endpoint.advice.context,
        )


def _probes(model: Model, server: Server, raw: bool) -> Iterator[_Probe]:
    for chat in _CHATS if model.chat.exists else (_SHORT, *_CHATS[-2:]):
        text = server.render(chat) if model.chat.exists else chat.messages[0]["content"]
        if not text:
            continue
        try:
            seen = server.inspect(text if raw else chat)
        except Rejected:
            if chat is _LONG:  # A small context is no fault.
                continue
            raise
        if not seen.prompt_ids and not seen.prompt_count:
            raise Skip("the server shows neither the prompt's ids nor their count")
        # The server's day may be another.
        days = [server.render(chat, datetime.now() + timedelta(n)) for n in (-1, 1)] if not raw else []
        probes = [_Probe(chat, t, _right_ids(model, model.tokenizer.view, t), seen) for t in (text, *days) if t]
        yield next((probe for probe in probes if probe.agrees(probe.ids)), probes[0])


def _right_ids(model: Model, view: View, text: str) -> list[int]:
    """A rendered chat holds its special tokens. Plain text gets them from the tokenizer."""
    return view.encode(text, special=not model.chat.exists)


def _compare(model: Model, run: Run, server: Server, *, raw: bool) -> Iterator[Fault]:
    probes = list(run.each(_probes(model, server, raw)))
    wrong = [probe for probe in probes if not probe.agrees(probe.ids)]
    if not wrong:
        return
    if model.tokenizer.raw and all(
        probe.agrees(_right_ids(model, model.tokenizer.raw, probe.text)) for probe in probes
    ):
        yield _with_evidence(FOLLOWS_THE_FILE(), model, server, wrong[0], raw=raw)
        return
    fitting = (
        diagnosis
        for diagnosis, ids_of in chain(_encoding_faults(model, server, raw), _template_faults(model, server))
        if any(all(probe.agrees(ids_of(view, probe)) for probe in probes) for view in model.tokenizer.views)
    )
    fault = next(fitting, None) or _unexplained(model, probes, wrong, raw)()
    if fault.kind is OTHER_TEMPLATE and (library := own_renderer(model, server)) and _only_in_spacing(model, wrong):
        fault = OTHER_TEMPLATE(
            level="note",
            cause=f"vLLM builds this model's prompts with {library}, which spaces them differently.",
            fix="nothing needs to change, unless the model was fine-tuned with the template",
        )
    yield _with_evidence(fault, model, server, wrong[0], raw=raw)


def _only_in_spacing(model: Model, probes: list[_Probe]) -> bool:
    texts = ((model.tokenizer.view.decode(probe.seen.prompt_ids or ()), probe.text) for probe in probes)
    return all("".join(theirs.split()) == "".join(ours.split()) for theirs, ours in texts)


def _encoding_faults(model: Model, server: Server, raw: bool) -> Iterator[_Guess]:
    def right(view: View, probe: _Probe) -> list[int]:
        return _right_ids(model, view, probe.text)

    if bos := model.tokenizer.view.wrapping[0][:1] or [
        n for n in [model.tokenizer.special_id("bos_token")] if n is not None
    ]:
        name = model.tokenizer.view.name_of(bos[0])
        starts_so = _right_ids(model, model.tokenizer.view, server.raw_prompt("Hi"))[:1] == bos
        kind = SECOND_BOS if starts_so else ADDS_BOS
        added = kind(bos=name)
        if raw and model.chat.exists:
            cause = "The raw route encodes with special tokens on, and a rendered chat has all that belong there."
            added = kind(bos=name, level="warn", cause=cause, fix=server.endpoint.raw_advice)
        yield added, lambda view, probe: bos + right(view, probe)
        if starts_so:
            yield NO_BOS(bos=name), lambda view, probe: right(view, probe)[1:]
    if end := model.stops.end_of_turn_ids[:1]:
        yield EXTRA_EOS(), lambda view, probe: right(view, probe) + end
    yield TOKENS_AS_TEXT(), lambda view, probe: _as_text(view, probe.text)


def _template_faults(model: Model, server: Server) -> Iterator[_Guess]:
    if not model.chat.exists:
        return

    def without_system(view: View, probe: _Probe) -> list[int]:
        return view.encode(server.render(Chat([m for m in probe.chat.messages if m["role"] != "system"])) or "")

    yield NO_SYSTEM(), without_system
    if model.options.template_arguments and model.files.templates:
        plain = Template(model.files.templates[0], model.tokenizer.special_tokens, {})
        ignored = IGNORES_ARGUMENTS()
        if not server.endpoint.takes_arguments:
            ignored = IGNORES_ARGUMENTS(level="warn", cause="Its requests have no field for them.")
        yield ignored, lambda view, probe: view.encode(plain.attempt(probe.chat) or "")
    # What a user's turn opens with, by which the template's own first turn can be cut off.
    after_reply = model.chat.format.before_question
    opener = after_reply.partition(model.chat.ending.spelling or "\0")[2].lstrip()

    def without_default(view: View, probe: _Probe) -> list[int]:
        keep = probe.chat.messages[0]["role"] == "system" or not opener or opener not in probe.text
        return view.encode(probe.text if keep else probe.text[probe.text.index(opener) :])

    yield NO_DEFAULT_SYSTEM(), without_default


def _as_text(view: View, text: str) -> list[int]:
    if view.backend is None:
        return []
    view.backend.encode_special_tokens = True
    try:
        return view.encode_all([text])[0]
    finally:
        view.backend.encode_special_tokens = False


def _unexplained(model: Model, probes: list[_Probe], wrong: list[_Probe], raw: bool) -> Kind:
    all_shorter = all(probe.length < len(probe.ids) for probe in wrong)
    # A prompt of a few tokens for any chat is no cut: llama.cpp takes an unknown template's name for its text.
    is_cut = all_shorter and len({probe.length for probe in wrong}) == 1 and (raw or wrong[0].length >= _LEAST_CONTEXT)
    if is_cut and wrong[-1].chat is _LONG:
        return CUTS_SHORT
    first = wrong[0]
    same_text = first.seen.prompt_ids and model.tokenizer.view.decode(
        first.seen.prompt_ids
    ) == model.tokenizer.view.decode(first.ids)
    only_hard_texts = probes[0] not in wrong and all(len(probe.chat.messages) == 1 for probe in wrong)
    return OTHER_TOKENIZER if raw or same_text or only_hard_texts else OTHER_TEMPLATE


def _with_evidence(fault: Fault, model: Model, server: Server, probe: _Probe, *, raw: bool) -> Fault:
    view, seen = model.tokenizer.view, probe.seen.prompt_ids
    lengths = f"{count(probe.length, 'token')} against {len(probe.ids):,}"
    if probe.length == len(probe.ids):
        lengths = f"it differs at token {common_length(probe.ids, seen or ()) + 1}"
    expected = f"{count(len(probe.ids), 'token')}: {view.show_near(probe.ids, width=6)}"
    actual = count(probe.length, "token")
    if seen:
        expected, actual = contrast_ids(view, probe.ids, view, seen)
    return replace(
        fault,
        fields={
            **fault.fields,
            "route": "raw" if raw else "chat",
            "lengths": lengths,
            "advice": server.endpoint.advice,
        },
        chat=probe.chat if model.chat.exists else None,
        input=excerpt(probe.text),
        expected=expected,
        actual=actual,
        labels=("prompt", "local", "server"),
    )
