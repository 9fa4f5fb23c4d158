"""The prompt that the server builds, against the local one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from pytest_tokcheck.display import count, excerpt
from pytest_tokcheck.endpoints.protocol import Completion, Rejected
from pytest_tokcheck.endpoints.session import Server, Turns
from pytest_tokcheck.errors import Skip
from pytest_tokcheck.inputs import chats
from pytest_tokcheck.model import Model
from pytest_tokcheck.model.turns import between
from pytest_tokcheck.model.views import RAW, View, contrast_ids
from pytest_tokcheck.registry import check
from pytest_tokcheck.results import Finding, Level
from pytest_tokcheck.run import Run

from . import on_server

_SHORT: Turns = (("user", "Beef from Brazil"),)
_HARD = "Steps:\n\n1. Größe is 12,345 🦜\n    if x != y:\n\treturn a  12"
_LONG = "One more line of a long prompt. " * 100 + "Stop."
# They differ in their turns, their system text and their length, so that counts alone tell the causes apart.
_CHATS: tuple[Turns, ...] = (
    _SHORT,
    (("system", chats.INSTRUCTION), ("user", chats.QUESTION)),
    (("user", chats.QUESTION), ("assistant", chats.ANSWER), ("user", chats.FOLLOW_UP)),
    (("user", _HARD),),
    (("user", _LONG),),
)


@dataclass(frozen=True)
class _Probe:
    turns: Turns
    text: str  # as it is rendered here
    ids: list[int]  # that the server should have
    seen: Completion

    @property
    def length(self) -> int:
        return len(self.seen.prompt_ids or ()) or self.seen.prompt_count or 0

    def agrees(self, ids: list[int]) -> bool:
        return self.seen.prompt_ids == ids if self.seen.prompt_ids else self.length == len(ids)


@check("endpoint.chat-prompt")
@on_server
def chat_prompt(model: Model, run: Run, server: Server) -> Iterator[Finding]:
    """The server's chat route gives the model the ids that the local template and tokenizer give.

    Where the server shows no ids, its counts for several chats tell the causes apart: a second BOS or none, a lost
    system message, markers read as text, a prompt cut short, or another template.

    Example: Ollama replaces a GGUF's template by its own, and loses the default system message: 17 tokens against 38.

    Fix: give the server the model's own template and tokenizer.
    """
    model.template  # noqa: B018
    if not server.endpoint.has_chat:
        raise Skip("the server has no chat route")
    return _compare(model, run, server, raw=False)


@check("endpoint.raw-prompt")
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
    for turns in _CHATS if model.copies else (_SHORT, *_CHATS[-2:]):
        text = server.render(turns) if model.copies else turns[0][1]
        try:
            seen = server.inspect(text if raw else turns) if text else None
        except Rejected:
            if turns[0][1] is _LONG:  # A small context is no fault.
                continue
            raise
        if text and seen:
            if not seen.prompt_ids and not seen.prompt_count:
                raise Skip("the server shows neither the prompt's ids nor their count")
            # The server's day may be another.
            days = (
                [server.render(turns, datetime.now() + timedelta(days)) for days in (-1, 1)]
                if model.copies and not raw
                else []
            )
            probes = [
                _Probe(turns, t, model.view.encode(t, special=not model.copies), seen) for t in (text, *days) if t
            ]
            yield next((probe for probe in probes if probe.agrees(probe.ids)), probes[0])


def _compare(model: Model, run: Run, server: Server, *, raw: bool) -> Iterator[Finding]:
    probes = list(run.each(_probes(model, server, raw)))
    wrong = [probe for probe in probes if not probe.agrees(probe.ids)]
    if not wrong:
        return
    file = model.raw
    if file and all(probe.agrees(file.encode(probe.text, special=not model.copies)) for probe in probes):
        cause = "transformers rebuilds the tokenizer, and the server follows the file."
        yield _finding(
            model,
            wrong[0],
            "note",
            f"The server agrees with {RAW}, and transformers does not.",
            cause,
            "see files.views",
        )
        return
    explained = next(
        (
            (harm, cause, fix)
            for harm, cause, fix, ids_of in _explanations(model, server)
            for each in model.views
            if all(p.agrees(ids_of(each, p)) for p in probes)
        ),
        None,
    )
    harm, cause, fix = explained or _unexplained(model, probes, wrong, raw)
    by_design = raw and harm.startswith("adds") and "BOS" in harm and bool(model.copies)
    if by_design:
        cause, fix = (
            "The raw route encodes with special tokens on, and a rendered chat has all that belong there.",
            server.endpoint.raw_advice,
        )
    local = len(wrong[0].ids)
    summary = f"The {'raw' if raw else 'chat'} route {harm}: {count(wrong[0].length, 'token')} against {local:,}."
    yield _finding(model, wrong[0], "warn" if by_design else "fail", summary, cause, fix)


def _explanations(model: Model, server: Server) -> Iterator[tuple[str, str, str, Callable[[View, _Probe], list[int]]]]:
    """What the server might be doing, each with the ids that it would then have."""
    base = not model.copies
    bos = model.view.wrapping[0][:1] or [n for n in [model.role_id("bos_token")] if n is not None]
    starts_so = model.view.encode(server.raw_prompt("Hi"), special=base)[:1] == bos

    def right(view: View, probe: _Probe) -> list[int]:
        return view.encode(probe.text, special=base)

    if bos:
        name = model.view.name_of(bos[0])
        cause = "It encodes the rendered chat with special tokens on."
        fix = "make it encode chats with add_special_tokens=False; in a GGUF, turn add_bos_token off"
        yield f"adds {'a second' if starts_so else 'a'} BOS, {name}", cause, fix, lambda v, p: bos + right(v, p)
    if bos and starts_so:
        yield (
            f"leaves out the BOS, {name}",
            "It strips it, or its template writes none.",
            "give it the model's own template and BOS rule",
            lambda v, p: right(v, p)[1:],
        )
    if end := model.terminators[:1]:
        yield (
            "appends EOS to the prompt",
            "It encodes with add_eos_token on.",
            "turn that off in its copy of the tokenizer",
            lambda v, p: right(v, p) + end,
        )
    yield (
        "reads markers as text",
        "It does not parse special tokens in the prompt, or its vocabulary lacks them.",
        "turn that parsing on, or export the model again",
        lambda v, p: _as_text(v, p.text),
    )
    if base:
        return
    own = "give it the model's own chat template"

    def without_system(view: View, probe: _Probe) -> list[int]:
        return view.encode(server.render(tuple(turn for turn in probe.turns if turn[0] != "system")) or "")

    yield "loses the system message", "Its template drops the system role.", own, without_system
    # What a user's turn opens with, by which the template's own first turn can be cut off.
    opener = (
        (between(model.template.attempt(chats.Chat(chats.TWO_TURNS)), chats.ANSWER, chats.FOLLOW_UP) or "")
        .partition(model.ending.spelling or "\0")[2]
        .lstrip()
    )

    def without_default(view: View, probe: _Probe) -> list[int]:
        keep = probe.turns[0][0] == "system" or not opener or opener not in probe.text
        return view.encode(probe.text if keep else probe.text[probe.text.index(opener) :])

    yield (
        "loses the default system message",
        "It has another template, without the one that this model's writes.",
        own,
        without_default,
    )


def _as_text(view: View, text: str) -> list[int]:
    if view.backend is None:
        return []
    view.backend.encode_special_tokens = True
    try:
        return view.encode_all([text])[0]
    finally:
        view.backend.encode_special_tokens = False


def _unexplained(model: Model, probes: list[_Probe], wrong: list[_Probe], raw: bool) -> tuple[str, str, str]:
    first = wrong[0]
    if (
        all(probe.length < len(probe.ids) for probe in wrong)
        and len({p.length for p in wrong}) == 1
        and wrong[-1].turns[0][1] is _LONG
    ):
        return (
            "cuts the prompt short",
            "It truncates without an error.",
            "raise its context or input length; remove truncation from its tokenizer.json",
        )
    same_text = first.seen.prompt_ids and model.view.decode(first.seen.prompt_ids) == model.view.decode(first.ids)
    if raw or same_text or (probes[0] not in wrong and all(len(probe.turns) == 1 for probe in wrong)):
        return (
            "splits text otherwise",
            "It has another tokenizer than these files.",
            "deploy this tokenizer, or export the model again",
        )
    return (
        "builds another prompt",
        "It has another chat template than these files.",
        "give it the model's own chat template",
    )


def _finding(model: Model, probe: _Probe, level: Level, summary: str, cause: str, fix: str) -> Finding:
    view = model.view
    expected, actual = (
        f"{count(len(probe.ids), 'token')}: {view.show_near(probe.ids, width=6)}",
        count(probe.length, "token"),
    )
    if probe.seen.prompt_ids:
        expected, actual = contrast_ids(view, probe.ids, view, probe.seen.prompt_ids)
    return Finding(
        level,
        summary,
        input=excerpt(probe.text),
        expected=expected,
        actual=actual,
        labels=("prompt", "local", "server"),
        cause=cause,
        fix=fix,
    )
