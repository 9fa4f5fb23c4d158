"""Do the chunks of a stream join to the reply?"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from unicodedata import category, normalize

from pytest_tokcheck.backends import streamers
from pytest_tokcheck.config.user_code import describe_failure
from pytest_tokcheck.core.display import contrast, quote
from pytest_tokcheck.core.errors import Inapplicable, first_line
from pytest_tokcheck.core.results import Level
from pytest_tokcheck.engine.kit import Fault, Kind, Kinds, Model, Need, Run, check
from pytest_tokcheck.inputs import texts
from pytest_tokcheck.observing.streams import UNFINISHED, Replies, Reply

_USE_REFERENCE = "stream with pytest_tokcheck.reference.stream_decode, which decodes each id after those before it"
_LONG = "On and on it goes. " * 200  # for code that keeps only so many ids
_FOR_CODE = (_LONG, " starts with a space", "e\u0301\u0323 नि\u0902 ❤\ufe0f", "\u0301a")
_SENTENCE = "Daenerys is the Khaleesi"


ALONE = Kinds("stream.per-token")
ALONE_BREAKS = ALONE.note("breaks-characters", "Detokenizing each token alone breaks characters.", urgent=True)
ALONE_LOSES = ALONE.note("loses-spaces", "Detokenizing each token alone loses spaces.", urgent=True)


@check("stream.per-token", Need.GENERATIVE, Need.TOKENIZER)
def per_token(model: Model, run: Run) -> Iterator[Fault]:
    """Says whether this model's tokens can be decoded one at a time.

    Most cannot. A SentencePiece decoder strips the leading space of whatever it is given, and a byte-level token can
    hold a part of a character. This is a note: the model is fine.

    Example: a server decodes each token alone, and its stream joins to "DaenerysistheKhaleesi".

    Fix: use `pytest_tokcheck.reference.stream_decode`, or `tokenizers.decoders.DecodeStream`.
    """
    view = model.tokenizer.view
    for text in run.each((_SENTENCE, "A parrot: 🦜", "𠀀")):
        ids = view.encode(text)
        whole, joined = view.decode(ids), "".join(view.decode([token_id]) for token_id in ids)
        if joined != whole:
            yield (ALONE_BREAKS if UNFINISHED in joined else ALONE_LOSES)(
                input=quote(text),
                expected=quote(whole),
                actual=quote(joined),
                labels=("", "reply", "token by token"),
                cause="A token's text depends on the tokens around it.",
                fix="stream with pytest_tokcheck.reference.stream_decode, or tokenizers' DecodeStream",
            )
            return  # One piece of advice covers both.


# A library's streamer only warns.
STREAMS = Kinds("stream.decode-stream", "stream.prefix-offset", "stream.text-streamer", "stream.user-code")
RAISES = STREAMS.fail(
    "raises", "{code} raises.", "It must yield strings for any ids, even when they end inside a character."
)
LEAKS = STREAMS.fail(
    "leaks-a-special-token", "{code} leaks a special token.", "It decodes without skip_special_tokens=True."
)
FIRST_SPACE = STREAMS.fail(
    "loses-the-first-space-of-a-reply",
    "{code} loses the first space of a reply.",
    "A reply that starts with a space must keep it, to follow its prompt.",
)
MARKS = STREAMS.fail(
    "changes-combining-marks",
    "{code} changes combining marks.",
    "It normalizes the text, or drops the marks that follow a letter.",
)
STRAY_BYTE = STREAMS.fail(
    "mishandles-a-stray-byte",
    "{code} mishandles a stray byte.",
    "A byte that begins no character is U+FFFD, and the text after it must follow.",
)
BREAKS = STREAMS.fail(
    "breaks-characters",
    "{code} breaks characters.",
    "A character spans several tokens, and is sent before its last byte has come.",
)
SPACES = STREAMS.fail(
    "loses-spaces",
    "{code} loses spaces.",
    "The decoder strips a leading space, so an id must be decoded after those before it, the prompt's too.",
)
THE_END = STREAMS.fail(
    "loses-the-end-of-the-reply",
    "{code} loses the end of the reply.",
    "Text that was held back is not sent when the ids end.",
)
TOO_MUCH = STREAMS.fail(
    "sends-more-than-the-reply",
    "{code} sends more than the reply.",
    "It sends text of the prompt, or text that was already sent.",
)
CHANGES = STREAMS.fail(
    "changes-the-text", "{code} changes the text.", "Its chunks are not the differences between successive decodes."
)


@check("stream.decode-stream", Need.GENERATIVE, Need.TOKENIZER, Need.RANDOM_INPUTS)
def decode_stream(model: Model, run: Run) -> Iterator[Fault]:
    """The chunks of `tokenizers.decoders.DecodeStream` join to the whole reply.

    vLLM streams with it. It needs a decoder whose output only grows as ids are added.

    Example: a decoder that joins "do n't" into "don't" takes back text that was already sent.

    Fix: remove the decoder step that rewrites text across tokens.
    """
    backend = _backend(model)
    return _judge(model, run, "DecodeStream", lambda reply: streamers.decode_stream(backend, reply.prompt, reply.ids))


@check("stream.prefix-offset", Need.GENERATIVE, Need.TOKENIZER, Need.RANDOM_INPUTS)
def prefix_offset(model: Model, run: Run) -> Iterator[Fault]:
    """The chunks of the prefix-offset method join to the whole reply.

    TGI streams this way, and so does vLLM for tokenizers written in Python: it decodes the last few ids with and
    without the new one, and sends the difference.

    Example: a decoder that collapses runs of spaces makes the difference come out short.

    Fix: remove the decoder step that rewrites text across tokens.
    """
    backend = _backend(model)
    name = "The prefix-offset method"
    faults = _judge(model, run, name, lambda reply: streamers.prefix_offset(backend, reply.prompt, reply.ids))
    return (replace(fault, runtimes=("tgi", "sglang")) for fault in faults)


@check("stream.text-streamer", Need.GENERATIVE, Need.TOKENIZER, Need.RANDOM_INPUTS)
def text_streamer(model: Model, run: Run) -> Iterator[Fault]:
    """The chunks of transformers' `TextStreamer` join to the whole reply.

    Most demos and small servers stream with it. It starts afresh after each line, which some decoders do not survive.

    Example: under transformers 4, a SentencePiece model loses a space of indentation on every line of code.

    Fix: upgrade transformers, or use `pytest_tokcheck.reference.stream_decode`.
    """
    tokenizer, view = model.tokenizer.loaded.tokenizer, model.tokenizer.loaded

    def stream(reply: Reply) -> Iterable[str]:
        # It is shown the end of the prompt too, since it has no other way to know of a first space.
        context = [token_id for token_id in reply.prompt if token_id not in view.added][-2:]
        return ["".join(streamers.text_streamer(tokenizer, context + reply.ids))[len(view.decode(context)) :]]

    return _judge(model, run, "TextStreamer", stream)


@check("stream.user-code", Need.USER_CODE, Need.GENERATIVE, Need.TOKENIZER, Need.RANDOM_INPUTS)
def user_code(model: Model, run: Run) -> Iterator[Fault]:
    """The chunks of your own `stream_decode` join to the whole reply.

    It must keep every space, the first too; hold back a character until its last byte has come; and hide special
    tokens. It must leave combining marks as they are, and go on after a byte that is no character. A reply that is cut
    inside a character may end in U+FFFD, or without it.

    Example: `for i in ids: yield tokenizer.decode([i])` loses spaces, or breaks emoji.

    Fix: use `pytest_tokcheck.reference.stream_decode`.
    """
    function, path = run.user_code.function("stream_decode"), run.user_code.path
    tokenizer = model.tokenizer.loaded.tokenizer

    def stream(reply: Reply) -> Iterable[str]:
        try:
            return ["".join(function(tokenizer, list(reply.prompt), list(reply.ids)))]
        except Exception as error:
            raise _Crash(describe_failure(error, path)) from None

    findings = _judge(model, run, f"stream_decode in {path.name}", stream, "fail")
    return (replace(finding, file=path.name, line=run.user_code.line_of("stream_decode")) for finding in findings)


class _Crash(Exception):
    pass


@dataclass(frozen=True)
class _Miss:
    reply: Reply
    streamed: str
    crash: str | None = None


def _backend(model: Model) -> object:
    if model.tokenizer.view.backend is None:
        raise Inapplicable("the tokenizer is written in Python, without the tokenizers library")
    return model.tokenizer.view.backend


def _judge(
    model: Model, run: Run, name: str, stream: Callable[[Reply], Iterable[str]], level: Level = "warn"
) -> Iterator[Fault]:
    replies = Replies(model)

    def miss(text: str) -> _Miss | None:
        for reply in replies.variants(text, unusual=level == "fail"):
            # What a library makes of U+FFFD itself is no concern of the model's owner.
            if level != "fail" and UNFINISHED in reply.text():
                continue
            try:
                streamed = "".join(stream(reply))
            except Exception as error:
                return _Miss(reply, "", str(error) if isinstance(error, _Crash) else first_line(error))
            if not reply.is_told_by(streamed):
                return _Miss(reply, streamed)
        return None

    fixed = (_SENTENCE, "🦜", "🦜🦜", "𠀀", *run.options.texts, *texts.ALL, *(_FOR_CODE if level == "fail" else ()))
    by_harm: dict[Kind | None, tuple[str, _Miss]] = {}
    for text in list(filter(miss, run.each(fixed))) or [run.search_texts(miss) or ""]:
        if found := miss(text):
            alone = "".join(found.reply.view.decode([n], hide_special=True) for n in found.reply.ids)
            # Decoding each token alone both loses spaces and breaks characters.
            by_harm.setdefault(None if found.streamed == alone else _diagnose(found), (text, found))
    for text, found in by_harm.values():
        yield _finding(model, name, level, found if text is _LONG else _shortest(text, found, miss))


def _shortest(text: str, found: _Miss, miss: Callable[[str], _Miss | None]) -> _Miss:
    """A shorter text must go wrong in the same way, or the finding would name another cause."""
    harm = _diagnose(found)
    return miss(texts.shortened(text, lambda short: (each := miss(short)) and _diagnose(each) == harm)) or found


def _finding(model: Model, name: str, level: Level, found: _Miss) -> Fault:
    decoder = ", ".join(model.tokenizer.view.step_types("decoder"))
    expected, actual = contrast(found.reply.text(), found.streamed)
    return _diagnose(found)(
        code=name,
        level=level,
        cause="" if level == "fail" else f"It cannot detokenize correctly with this decoder ({decoder}).",
        input=found.reply.view.show_near(found.reply.ids),
        expected=expected,
        actual=found.crash or actual,
        labels=("ids", "reply", "streamed"),
        fix=(
            _USE_REFERENCE
            if level == "fail"
            else f"{_USE_REFERENCE}; if the decoder rewrites text across tokens, remove that step"
        ),
    )


def _diagnose(miss: _Miss) -> Kind:
    view, expected, streamed = miss.reply.view, miss.reply.text(), miss.streamed
    special = [view.piece(n) for n in miss.reply.ids if n in view.added and view.added[n].special]
    signs = {
        RAISES: miss.crash,
        LEAKS: any(token in streamed for token in special),
        FIRST_SPACE: expected.lstrip() == streamed != expected,
        MARKS: _unmarked(streamed) == _unmarked(expected),
        STRAY_BYTE: miss.reply.has_stray_byte,
        BREAKS: streamed.count(UNFINISHED) > expected.count(UNFINISHED),
        SPACES: streamed.replace(" ", "") == expected.replace(" ", "") and len(streamed) < len(expected),
        THE_END: expected.startswith(streamed) and not expected[len(streamed) :].isspace(),
        TOO_MUCH: streamed.endswith(expected),
    }
    return next((kind for kind, shows in signs.items() if shows), CHANGES)


def _unmarked(text: str) -> str:
    return "".join(char for char in normalize("NFD", text) if not category(char).startswith("M"))
