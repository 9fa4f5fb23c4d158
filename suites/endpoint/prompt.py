"""The prompt that the server builds, against the local one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain
from typing import NamedTuple

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.views import RAW, View, contrast_ids
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import count, excerpt
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.endpoints.protocol import Completion, Rejected
from pytest_tokcheck.endpoints.session import Server, asking
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run

from . import on_server

_SHORT = asking("Beef from Brazil")
_HARD = "Steps:\n\n1. Größe is 12,345 🦜\n    if x != y:\n\treturn a  12"
_LONG = asking("One more line of a long prompt. " * 100 + "Stop.")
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
        return len(self.seen.prompt_ids or ()) or self.seen.prompt_count or 0

    def agrees(self, ids: list[int]) -> bool:
        return self.seen.prompt_ids == ids if self.seen.prompt_ids else self.length == len(ids)


class _Diagnosis(NamedTuple):
    harm: str
    cause: str
    fix: str
    level: Level = "fail"


_Guess = tuple[_Diagnosis, Callable[[View, _Probe], list[int]]]  # with the ids that the server would then have

_OWN_TEMPLATE = "give it the model's own chat template"
_NO_BOS = _Diagnosis(
    "leaves out the BOS", "It strips it, or its template writes none.", f"{_OWN_TEMPLATE} and BOS rule"
)
_EXTRA_EOS = _Diagnosis(
    "appends EOS to the prompt", "It encodes with add_eos_token on.", "turn that off in its copy of the tokenizer"
)
_MARKERS_AS_TEXT = _Diagnosis(
    "reads markers as text",
    "It does not parse special tokens in the prompt, or its vocabulary lacks them.",
    "turn that parsing on, or export the model again",
)
_NO_SYSTEM = _Diagnosis("loses the system message", "Its template drops the system role.", _OWN_TEMPLATE)
_NO_DEFAULT_SYSTEM = _Diagnosis(
    "loses the default system message",
    "It has another template, without the one that this model's writes.",
    _OWN_TEMPLATE,
)
_CUT_SHORT = _Diagnosis(
    "cuts the prompt short",
    "It truncates without an error.",
    "raise its context or input length; remove truncation from its tokenizer.json",
)
_OTHER_TOKENIZER = _Diagnosis(
    "splits text otherwise",
    "It has another tokenizer than these files.",
    "deploy this tokenizer, or export the model again",
)
_OTHER_TEMPLATE = _Diagnosis("builds another prompt", "It has another chat template than these files.", _OWN_TEMPLATE)


@check("endpoint.chat-prompt", Need.ENDPOINT, Need.GENERATIVE, Need.TEMPLATE)
@on_server
def chat_prompt(model: Model, run: Run, server: Server) -> Iterator[Finding]:
    """The server's chat route gives the model the ids that the local template and tokenizer give.

    Where the server shows no ids, its counts for several chats tell the causes apart: a second BOS or none, a lost
    system message, markers read as text, a prompt cut short, or another template.

    Example: Ollama replaces a GGUF's template by its own, and loses the default system message: 17 tokens against 38.

    Fix: give the server the model's own template and tokenizer.
    """
    if not server.endpoint.has_chat:
        raise Skip("the server has no chat route")
    return _compare(model, run, server, raw=False)


@check("endpoint.raw-prompt", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def raw_prompt(model: Model, run: Run, server: Server) -> Iterator[Finding]:
    """The server's raw route encodes a rendered chat as the local tokenizer does.

    Most raw routes add BOS by design, which doubles that of a rendered chat. That is a warning, with the request to
    send instead. Any other difference fails.

    Example: Mistral 7B on TGI behind SageMaker counts 1025 tokens, where transformers counts 1024.

    Fix: send the prompt without its BOS, or use the chat route.
    """
    if not server.endpoint.has_raw:
        raise Skip("the server has no raw route")
    return _compare(model, run, server, raw=True)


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


def _compare(model: Model, run: Run, server: Server, *, raw: bool) -> Iterator[Finding]:
    probes = list(run.each(_probes(model, server, raw)))
    wrong = [probe for probe in probes if not probe.agrees(probe.ids)]
    if not wrong:
        return
    if model.tokenizer.raw and all(
        probe.agrees(_right_ids(model, model.tokenizer.raw, probe.text)) for probe in probes
    ):
        summary = f"The server agrees with {RAW}, and transformers does not."
        cause = "transformers rebuilds the tokenizer, and the server follows the file."
        yield _finding(model, wrong[0], "note", "follows-the-file", summary, cause, "see files.views")
        return
    fitting = (
        diagnosis
        for diagnosis, ids_of in chain(_encoding_faults(model, server, raw), _template_faults(model, server))
        if any(all(probe.agrees(ids_of(view, probe)) for probe in probes) for view in model.tokenizer.views)
    )
    harm, cause, fix, level = next(fitting, None) or _unexplained(model, probes, wrong, raw)
    lengths = f"{count(wrong[0].length, 'token')} against {len(wrong[0].ids):,}"
    yield _finding(
        model,
        wrong[0],
        level,
        harm.partition(",")[0],
        f"The {'raw' if raw else 'chat'} route {harm}: {lengths}.",
        cause,
        fix,
    )


def _encoding_faults(model: Model, server: Server, raw: bool) -> Iterator[_Guess]:
    def right(view: View, probe: _Probe) -> list[int]:
        return _right_ids(model, view, probe.text)

    if bos := model.tokenizer.view.wrapping[0][:1] or [
        n for n in [model.tokenizer.special_id("bos_token")] if n is not None
    ]:
        name = model.tokenizer.view.name_of(bos[0])
        starts_so = _right_ids(model, model.tokenizer.view, server.raw_prompt("Hi"))[:1] == bos
        harm = f"adds {'a second' if starts_so else 'a'} BOS, {name}"
        if raw and model.chat.exists:
            cause = "The raw route encodes with special tokens on, and a rendered chat has all that belong there."
            added = _Diagnosis(harm, cause, server.endpoint.raw_advice, "warn")
        else:
            fix = "make it encode chats with add_special_tokens=False; in a GGUF, turn add_bos_token off"
            added = _Diagnosis(harm, "It encodes the rendered chat with special tokens on.", fix)
        yield added, lambda view, probe: bos + right(view, probe)
        if starts_so:
            yield _NO_BOS._replace(harm=f"{_NO_BOS.harm}, {name}"), lambda view, probe: right(view, probe)[1:]
    if end := model.stops.end_of_turn_ids[:1]:
        yield _EXTRA_EOS, lambda view, probe: right(view, probe) + end
    yield _MARKERS_AS_TEXT, lambda view, probe: _as_text(view, probe.text)


def _template_faults(model: Model, server: Server) -> Iterator[_Guess]:
    if not model.chat.exists:
        return

    def without_system(view: View, probe: _Probe) -> list[int]:
        return view.encode(server.render(Chat([m for m in probe.chat.messages if m["role"] != "system"])) or "")

    yield _NO_SYSTEM, without_system
    # What a user's turn opens with, by which the template's own first turn can be cut off.
    after_reply = model.chat.format.before_question
    opener = after_reply.partition(model.chat.ending.spelling or "\0")[2].lstrip()

    def without_default(view: View, probe: _Probe) -> list[int]:
        keep = probe.chat.messages[0]["role"] == "system" or not opener or opener not in probe.text
        return view.encode(probe.text if keep else probe.text[probe.text.index(opener) :])

    yield _NO_DEFAULT_SYSTEM, without_default


def _as_text(view: View, text: str) -> list[int]:
    if view.backend is None:
        return []
    view.backend.encode_special_tokens = True
    try:
        return view.encode_all([text])[0]
    finally:
        view.backend.encode_special_tokens = False


def _unexplained(model: Model, probes: list[_Probe], wrong: list[_Probe], raw: bool) -> _Diagnosis:
    all_shorter = all(probe.length < len(probe.ids) for probe in wrong)
    if all_shorter and len({probe.length for probe in wrong}) == 1 and wrong[-1].chat is _LONG:
        return _CUT_SHORT
    first = wrong[0]
    same_text = first.seen.prompt_ids and model.tokenizer.view.decode(
        first.seen.prompt_ids
    ) == model.tokenizer.view.decode(first.ids)
    only_hard_texts = probes[0] not in wrong and all(len(probe.chat.messages) == 1 for probe in wrong)
    return _OTHER_TOKENIZER if raw or same_text or only_hard_texts else _OTHER_TEMPLATE


def _finding(model: Model, probe: _Probe, level: Level, key: str, summary: str, cause: str, fix: str) -> Finding:
    view = model.tokenizer.view
    expected, actual = (
        f"{count(len(probe.ids), 'token')}: {view.show_near(probe.ids, width=6)}",
        count(probe.length, "token"),
    )
    if probe.seen.prompt_ids:
        expected, actual = contrast_ids(view, probe.ids, view, probe.seen.prompt_ids)
    return Finding(
        level,
        summary,
        key=key,
        input=excerpt(probe.text),
        request=model.chat.template.request(probe.chat) if model.chat.exists else None,
        expected=expected,
        actual=actual,
        labels=("prompt", "local", "server"),
        cause=cause,
        fix=fix,
    )
