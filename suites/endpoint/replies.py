"""What the server sends back: its stream, its stop strings, and the end of a reply."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.core.display import contrast, excerpt, piece, quote
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.endpoints.protocol import Completion, Rejected, Request
from pytest_tokcheck.endpoints.session import Server
from pytest_tokcheck.endpoints.stops import ENDS_INSIDE, FORCED, LIMIT, QUESTION, reference, try_stops
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.model.lineage import may_be_base
from pytest_tokcheck.observing.streams import UNFINISHED
from pytest_tokcheck.replies.message import Parsed
from pytest_tokcheck.replies.parser import parse

from . import GENEROUS, SHORT_QUESTIONS, on_server, parsed_here


def _route(request: Request) -> str:
    return (
        f"{'streamed' if request.stream else 'whole'} reply of the "
        f"{'raw' if request.messages is None else 'chat'} route"
    )


def _chunks(completion: Completion) -> str:
    return " | ".join(map(piece, filter(None, completion.chunks)))[:200]


STREAM = Kinds("endpoint.stream")
_ALONE = "It decodes each token alone."
_IN_CONTEXT = "decode each token after those before it, as pytest_tokcheck.reference.stream_decode does; or upgrade it"
LEAKS = STREAM.fail(
    "leaks",
    "The {reply} leaks {token}.",
    "It does not hide special tokens, or its copy of the tokenizer lacks the flag.",
    "make it decode with skip_special_tokens=True",
)
BREAKS = STREAM.fail(
    "breaks-characters",
    "The {reply} breaks characters.",
    f"{_ALONE} A character that spans tokens comes as U+FFFD.",
    _IN_CONTEXT,
)
LOSES_SPACES = STREAM.fail(
    "loses-spaces", "The {reply} loses spaces.", f"{_ALONE} The decoder strips the leading space of each.", _IN_CONTEXT
)
DIFFERS = STREAM.fail(
    "differs-from-the-{other}",
    "The {reply} differs from the {other}.",
    "Text is lost, repeated or changed on its way out.",
    _IN_CONTEXT,
)


@check("endpoint.stream", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def stream(model: Model, run: Run, server: Server) -> Iterator[Fault]:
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
            kind = _kind_of_damage(model, got, right)
            if not kind and _core(got.text) != _core(right):
                repeats = (server.ask(each, repeat=1).text == server.ask(each).text for each in (plain, request))
                kind = DIFFERS if right is decoded or all(repeats) else None
            if kind:
                expected, actual = contrast(right, got.text)
                yield kind(
                    reply=_route(request),
                    token=_leaked(model, got),
                    other="local decoding" if right is decoded else "whole reply",
                    input=_chunks(got) if len(got.chunks) > 1 else quote(QUESTION),
                    expected=expected if right != got.text else "",
                    actual=actual,
                    labels=("chunks" if len(got.chunks) > 1 else "question", "reply", "sent"),
                )


def _core(text: str) -> str:
    """Servers differ, harmlessly, on whitespace at the ends and on a character that the limit cut."""
    return text.rstrip(UNFINISHED).strip()


def _leaked(model: Model, got: Completion) -> str | None:
    view = model.tokenizer.view
    ends = (view.piece(n) for n in (*model.stops.end_of_turn_ids, *model.stops.ids) if n in view.added)
    return next((token for token in ends if token in _core(got.text)), None)


def _kind_of_damage(model: Model, got: Completion, right: str) -> Kind | None:
    view, text = model.tokenizer.view, _core(got.text)
    if _leaked(model, got):
        return LEAKS
    if UNFINISHED in text and (
        UNFINISHED not in _core(right) or (len(got.chunks) > 1 and right == got.text and UNFINISHED * 3 in text)
    ):
        return BREAKS
    squeezed = text.replace(" ", "") == _core(right).replace(" ", "") and len(text) < len(_core(right))
    # With nothing to compare with: many chunks that are words of the vocabulary, and not one space.
    words = [
        chunk
        for chunk in got.chunks
        if len(chunk) > 1 and chunk.isascii() and chunk.isalpha() and view.id_of(f"\u2581{chunk}")
    ]
    if squeezed or (len(words) >= 3 and len(got.chunks) >= 5 and " " not in text and not got.ids):
        return LOSES_SPACES
    return None


STOPS = Kinds("endpoint.stop-strings")
_UNCUT = "It stops generating, and cuts nothing from the text."
BY_VERDICT = {
    "missed": STOPS.fail(
        "missed",
        "The server misses a stop string {where}.",
        "It matches stop strings as ids, or only at a token's edge, and so misses other spellings.",
    ),
    "partly leaked": STOPS.fail(
        "partly-leaked",
        "The server leaks a part of a stop string.",
        "It sends text before it knows that no stop string begins there.",
    ),
    "cut too early": STOPS.fail(
        "cut-too-early",
        "The server loses text before a stop string.",
        "It drops the whole token, or what it had held back.",
    ),
    "kept with its token": STOPS.fail(
        "kept-with-its-token", "The server keeps the rest of the token that completes a stop string.", _UNCUT
    ),
    "kept": STOPS.fail("kept", "The server keeps a stop string.", _UNCUT),
}


@check("endpoint.stop-strings", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def stop_strings(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """The server ends a reply before a stop string, wherever it lies among the tokens, streamed or not.

    It is a note where keeping the stop string is the server's documented way, as with TGI.

    Example: TensorRT-LLM matches `stop_words` as ids, so "END" does not stop " END".

    Fix: match on the decoded text, as `pytest_tokcheck.reference.truncate` does.
    """
    attempts = list(run.each(try_stops(server, model.tokenizer.view)))
    for verdict in BY_VERDICT:
        if verdict == "kept" and any(attempt.verdict == "kept with its token" for attempt in attempts):
            continue  # the same, where the stop string happens to end a token
        if found := [attempt for attempt in attempts if attempt.verdict == verdict]:
            attempt = min(found, key=lambda attempt: attempt.place == ENDS_INSIDE)
            level: Level = "fail"
            if server.endpoint.keeps_stops and verdict in ("kept", "kept with its token"):
                level = "note"
            elif server.endpoint.keeps_stops and attempt.place == ENDS_INSIDE:
                level = "warn"  # TGI says that it looks only at the end of each token.
            yield BY_VERDICT[verdict](
                where=attempt.place,
                level=level,
                key_suffix="inside-a-token" if level == "warn" else "",
                input=f"{quote(attempt.request.stop)}, in the {_route(attempt.request)}",
                expected=excerpt(attempt.expected, len(attempt.expected)),
                actual=excerpt(attempt.text, len(attempt.expected)),
                labels=("stop", "expected", "sent"),
                fix="cut the text in your client, with pytest_tokcheck.reference.truncate",
            )


LIMITS = Kinds("endpoint.limit")
IN_A_STOP = LIMITS.warn(
    "partial-stop-string", "The {reply} loses text when the token limit falls inside a partial stop string."
)
IN_A_CHARACTER = LIMITS.warn(
    "partial-character", "The {reply} loses text when the token limit falls inside a character."
)


@check("endpoint.limit", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def limit(model: Model, run: Run, server: Server) -> Iterator[Fault]:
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
            yield (IN_A_STOP if case.stop else IN_A_CHARACTER)(
                reply=_route(asked),
                input=f"a limit of {case.limit}" + (f", and the stop {quote(case.stop)}" if case.stop else ""),
                expected=quote(right),
                actual=quote(got),
                labels=("request", "expected", "sent"),
                cause="What the server holds back is not released when the limit ends the reply.",
                fix="where the end of a cut reply matters, apply stop strings in your client, or do not stream",
            )
            break


ENDS = Kinds("endpoint.ends")
HOLDS_THE_END = ENDS.fail("end-token-as-text", "The server's reply holds {token}.")
INVENTS_A_TURN = ENDS.fail("invents-a-turn", "The server's reply invents a turn of the user's.")
RUNS_ON = ENDS.fail("runs-on", "The server's reply does not end within {limit} tokens, in {tries} tries.")
OF_A_BASE = {kind: ENDS.warn(f"perhaps-{kind.key}", kind.summary) for kind in (HOLDS_THE_END, INVENTS_A_TURN, RUNS_ON)}


@check("endpoint.ends", Need.ENDPOINT, Need.GENERATIVE, Need.RENDERER)
@on_server
def ends(model: Model, run: Run, server: Server) -> Iterator[Fault]:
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
        held = next((role_token for role_token in role_tokens if role_token in text), None)
        if held and text.rstrip().endswith(tuple(role_tokens)) and model.chat.ending.kind != "text":
            raise Skip("the reply ends in a special token that is not hidden: see endpoint.stream")
        invents = "\n" in header and header.strip() and header in text
        kind = HOLDS_THE_END if held else INVENTS_A_TURN if invents else None
        at_limit = len(view.encode(text)) >= GENEROUS - 8 if got.at_limit is None else got.at_limit
        if got.parsed == Parsed() and not at_limit:
            raise Skip("the server's reply is empty: see endpoint.answers")
        if kind or not at_limit:
            break
    else:
        kind = RUNS_ON
    if kind:
        if kind is RUNS_ON and _is_still_reasoning(model, server, got):
            raise Skip(f"the model is still reasoning after {GENEROUS} tokens: turn that off in template-arguments")
        yield (OF_A_BASE[kind] if may_be_base(model) else kind)(
            token=held,
            limit=GENEROUS,
            tries=len(SHORT_QUESTIONS),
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
