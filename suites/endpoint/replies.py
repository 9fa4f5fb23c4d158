"""What the server sends back: its stream, its stop strings, and the end of a reply."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.checkpoint.lineage import may_be_base
from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.checkpoint.replies import UNFINISHED
from pytest_tokcheck.core.display import contrast, excerpt, piece, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Finding, Level
from pytest_tokcheck.endpoints.protocol import Completion, Rejected, Request
from pytest_tokcheck.endpoints.session import Server
from pytest_tokcheck.endpoints.stops import FORCED, LIMIT, QUESTION, reference, try_stops
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.replies.message import Parsed
from pytest_tokcheck.replies.parser import parse

from . import GENEROUS, SHORT_QUESTIONS, on_server, parsed_here

_ALONE = "It decodes each token alone."
_IN_CONTEXT = (
    "decode each token after those before it, as pytest_tokcheck.reference.stream_decode does; or upgrade the server"
)
_RUNS_ON = {"holds": "end token as text", "invents": "invents a turn", "does": "runs on"}


def _route(request: Request) -> str:
    return (
        f"{'streamed' if request.stream else 'whole'} reply of the "
        f"{'raw' if request.messages is None else 'chat'} route"
    )


def _chunks(completion: Completion) -> str:
    return " | ".join(map(piece, filter(None, completion.chunks)))[:200]


@check("endpoint.stream", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def stream(model: Model, run: Run, server: Server) -> Iterator[Finding]:
    """The server's chunks join to its whole reply, and both equal the local decoding of its ids.

    The text is forced where the server allows it. Where its replies vary, only what is wrong in any reply counts: lost
    spaces, broken characters and leaked special tokens.

    Example: DJL Serving's lines join to "DaenerysistheKhaleesi", because each token is decoded alone.

    Fix: decode each token after those before it, as `pytest_tokcheck.reference.stream_decode` does.
    """
    for prompt in server.prompts(QUESTION):
        plain = Request(prompt, LIMIT, force=FORCED)
        whole = server.ask(plain)
        if whole.parsed == Parsed() and not whole.ids:
            continue
        for request in run.each((plain, replace(plain, stream=True))):
            got = server.ask(request)
            decoded = model.tokenizer.view.decode(got.ids, hide_special=True) if got.ids else None
            # A chat route may move reasoning out of the text. endpoint.reasoning judges how.
            here = parsed_here(model, server, request, got)
            is_plain = not got.parsed.reasoning and (here is None or here.content == (decoded or "").strip())
            right = decoded if decoded and is_plain else whole.text
            fault = _stream_fault(model, got, right)
            if not fault and _core(got.text) != _core(right):
                steady = right is decoded or all(
                    server.ask(r, repeat=1).text == server.ask(r).text for r in (plain, request)
                )
                fault = (
                    (
                        "differs from the " + ("local decoding" if right is decoded else "whole reply"),
                        "Text is lost, repeated or changed on its way out.",
                    )
                    if steady
                    else None
                )
            if fault:
                expected, actual = contrast(right, got.text)
                yield Finding(
                    "fail",
                    f"The {_route(request)} {fault[0]}.",
                    key="leaks" if "leaks" in fault[0] else fault[0],
                    input=_chunks(got) if len(got.chunks) > 1 else quote(QUESTION),
                    expected=expected if right != got.text else "",
                    actual=actual,
                    labels=("chunks" if len(got.chunks) > 1 else "question", "reply", "sent"),
                    cause=fault[1],
                    fix="make it decode with skip_special_tokens=True" if "leaks" in fault[0] else _IN_CONTEXT,
                )


def _core(text: str) -> str:
    """Servers differ, harmlessly, on whitespace at the ends and on a character that the limit cut."""
    return text.rstrip(UNFINISHED).strip()


def _stream_fault(model: Model, got: Completion, right: str) -> tuple[str, str] | None:
    view, text = model.tokenizer.view, _core(got.text)
    for role_token in (view.piece(n) for n in (*model.stops.end_of_turn_ids, *model.stops.ids) if n in view.added):
        if role_token in text:
            return (
                f"leaks {role_token}",
                "It does not hide special tokens, or its copy of the tokenizer lacks the flag.",
            )
    if UNFINISHED in text and (
        UNFINISHED not in _core(right) or (len(got.chunks) > 1 and right == got.text and UNFINISHED * 3 in text)
    ):
        return "breaks characters", f"{_ALONE} A character that spans tokens comes as U+FFFD."
    squeezed = text.replace(" ", "") == _core(right).replace(" ", "") and len(text) < len(_core(right))
    # With nothing to compare with: many chunks that are words of the vocabulary, and not one space.
    words = [
        chunk
        for chunk in got.chunks
        if len(chunk) > 1 and chunk.isascii() and chunk.isalpha() and view.id_of(f"\u2581{chunk}")
    ]
    if squeezed or (len(words) >= 3 and len(got.chunks) >= 5 and " " not in text and not got.ids):
        return "loses spaces", f"{_ALONE} The decoder strips the leading space of each."
    return None


@check("endpoint.stop-strings", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def stop_strings(model: Model, run: Run, server: Server) -> Iterator[Finding]:
    """The server ends a reply before a stop string, wherever it lies among the tokens, streamed or not.

    It is a note where keeping the stop string is the server's documented way, as with TGI.

    Example: TensorRT-LLM matches `stop_words` as ids, so "END" does not stop " END".

    Fix: match on the decoded text, as `pytest_tokcheck.reference.truncate` does.
    """
    trials = list(run.each(try_stops(server, model.tokenizer.view)))
    by_design = server.endpoint.keeps_stops
    meanings: dict[str, tuple[Level, str, str]] = {
        "missed": (
            "fail",
            "misses a stop string",
            "It matches stop strings as ids, or only at a token's edge, and so misses other spellings.",
        ),
        "partly leaked": (
            "fail",
            "leaks a part of a stop string",
            "It sends text before it knows that no stop string begins there.",
        ),
        "cut too early": (
            "fail",
            "loses text before a stop string",
            "It drops the whole token, or what it had held back.",
        ),
        "kept with its token": (
            "note" if by_design else "fail",
            "keeps the rest of the token that completes a stop string",
            "It stops generating, and cuts nothing from the text.",
        ),
        "kept": (
            "note" if by_design else "fail",
            "keeps a stop string",
            "It stops generating, and cuts nothing from the text.",
        ),
    }
    if any(trial.verdict == "kept with its token" for trial in trials):
        del meanings["kept"]  # the same, where the stop string happens to end a token
    for verdict, (level, harm, cause) in meanings.items():
        if found := [trial for trial in trials if trial.verdict == verdict]:
            trial = min(found, key=lambda trial: "ends inside" in trial.place)
            yield Finding(
                # TGI says that it looks only at the end of each token.
                "warn" if by_design and level == "fail" and "ends inside" in trial.place else level,
                f"The server {harm}" + (f" {trial.place}." if verdict == "missed" else "."),
                key=verdict + " inside a token" * (by_design and level == "fail" and "ends inside" in trial.place),
                input=f"{quote(trial.request.stop)}, in the {_route(trial.request)}",
                expected=excerpt(trial.expected, len(trial.expected)),
                actual=excerpt(trial.text, len(trial.expected)),
                labels=("stop", "expected", "sent"),
                cause=cause,
                fix="cut the text in your client, with pytest_tokcheck.reference.truncate",
            )


@check("endpoint.limit", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def limit(model: Model, run: Run, server: Server) -> Iterator[Finding]:
    """A reply that the token limit ends loses no text: not inside a partial stop string, and not inside a character.

    Both need a rare coincidence, so they warn.

    Example: llama.cpp holds " beta" back as the beginning of the stop " beta!", and never sends it.

    Fix: release held-back text when the reply ends.
    """
    request, whole = reference(server)
    cases = []
    if server.endpoint.takes_stops:
        short = replace(request, limit=2)
        cases += [replace(short, stop=f"{_core(server.ask(short).text)[-3:]}!§")]
    ids = model.tokenizer.view.encode(whole)
    inside = next((n for n in range(1, len(ids)) if model.tokenizer.view.decode(ids[:n]).endswith(UNFINISHED)), None)
    cases += [replace(request, limit=inside, force="𓀀" * inside)] if inside else []
    for case in cases:
        for asked in run.each((case, replace(case, stream=True))):
            plain = replace(case, stop=None)
            try:
                right, got = server.ask(plain).text, server.ask(asked).text
            except Rejected as refusal:
                right, got = "the text so far", f"(an error: {refusal.detail[:120]})"
            else:
                if (
                    not _core(right).startswith(_core(got))
                    or _core(got) == _core(right)
                    or server.ask(plain, repeat=1).text != right
                ):
                    continue
            yield Finding(
                "warn",
                f"The {_route(asked)} loses text when the token limit falls inside "
                f"{'a partial stop string' if case.stop else 'a character'}.",
                key="partial-stop-string" if case.stop else "partial-character",
                input=f"a limit of {case.limit}" + (f", and the stop {quote(case.stop)}" if case.stop else ""),
                expected=quote(right),
                actual=quote(got),
                labels=("request", "expected", "sent"),
                cause="What the server holds back is not released when the limit ends the reply.",
                fix="where the end of a cut reply matters, apply stop strings in your client, or do not stream",
            )
            break


@check("endpoint.ends", Need.ENDPOINT, Need.GENERATIVE, Need.TEMPLATE)
@on_server
def ends(model: Model, run: Run, server: Server) -> Iterator[Finding]:
    """A short chat ends by itself on the server, without a special token or an invented turn.

    Many servers read only one of the files that name stop ids. One reply that ends is enough.

    Example: a Triton client sends the tokenizer's EOS as `end_id`, so a model with another end-of-turn token runs on.

    Fix: give the server the end-of-turn token as a stop id.
    """
    view = model.tokenizer.view
    gap = model.chat.format.before_question
    header = view.decode(view.encode(gap), hide_special=True).strip(" ")
    role_tokens = [text for text in (model.chat.ending.spelling, *map(view.piece, model.stops.ids)) if text.strip()]
    stop_id = view.name_of(model.stops.end_of_turn_ids[0]) if model.stops.end_of_turn_ids else "the end-of-turn token"
    for question in run.each(SHORT_QUESTIONS):
        got = server.ask(Request(server.prompts(question)[0], GENEROUS))
        text = got.text
        harm = next((f"holds {role_token}" for role_token in role_tokens if role_token in text), None)
        if harm and text.rstrip().endswith(tuple(role_tokens)) and model.chat.ending.kind != "text":
            raise Skip("the reply ends in a special token that is not hidden: see endpoint.stream")
        harm = harm or (
            "invents a turn of the user's" if "\n" in header and header.strip() and header in text else None
        )
        at_limit = len(view.encode(text)) >= GENEROUS - 8 if got.at_limit is None else got.at_limit
        if got.parsed == Parsed() and not at_limit:
            raise Skip("the server's reply is empty: see endpoint.answers")
        if harm or not at_limit:
            break
    else:
        harm = f"does not end within {GENEROUS} tokens, in {len(SHORT_QUESTIONS)} tries"
    if harm:
        if "does not end" in harm and _is_still_reasoning(model, server, got):
            raise Skip(f"the model is still reasoning after {GENEROUS} tokens: turn that off in template-arguments")
        unsure = may_be_base(model)
        yield Finding(
            "warn" if unsure else "fail",
            f"The server's reply {harm}.",
            key=f"{'perhaps ' * bool(unsure)}{_RUNS_ON[harm.split()[0]]}",
            input=quote(question),
            actual=excerpt(text, width=240),
            labels=("question", "", "reply"),
            cause=f"The server does not stop on {stop_id}, or the weights do not write it.",
            fix=f"give the server {stop_id} as a stop id; to rule the weights out, run the generate suite",
        )


def _is_still_reasoning(model: Model, server: Server, got: Completion) -> bool:
    if got.parsed.reasoning or not got.text.strip():
        return not got.text.strip()
    here = Parsed.of_deltas(parse(model.chat.reply_form, server.raw_prompt("Hi"), [got.text], None))
    return bool(here.reasoning) and not here.content
