"""Correct versions of the functions that serving code gets wrong. Fit for production; importing it loads nothing.

`tokenizer` is a transformers tokenizer. To stream a reply that ends at a stop string:

    for text in truncate(stream_decode(tokenizer, prompt_ids, ids), ["<|im_end|>"]):
        send(text)
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

__all__ = ["encode_chat", "parse_reply", "parse_stream", "stream_decode", "truncate"]

_UNFINISHED = "\ufffd"
_WINDOW = 4  # ids decoded together before the window moves on
_LONGEST_WAIT = 24  # ids, after which a run of U+FFFD is taken to be meant

_Decode = Callable[[list[int]], str]


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The prompt's ids, ready for a reply. The template writes every special token, so encoding adds none."""
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=False))


def stream_decode(tokenizer: Any, prompt_ids: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    """Yield the reply's text as its ids arrive, with special tokens hidden.

    A token's text depends on its neighbours: a decoder strips the first space, and a character can span tokens. So
    each id is decoded after the few before it, and only the new text is sent. A reply that is cut inside a character
    ends in U+FFFD.
    """
    return _stream(_decoder(tokenizer), prompt_ids, ids)


def _stream(decode: _Decode, prompt_ids: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    window = _context(decode, prompt_ids)
    sent, settled = decode(window), len(window)  # `sent` is the text of window[:settled]
    for token_id in ids:
        window.append(int(token_id))
        text = decode(window)
        end = len(window)
        if _UNFINISHED in text and text.endswith(_UNFINISHED):  # The first test is far cheaper, and seldom true.
            if end - settled < _LONGEST_WAIT or not (end := _last_boundary(decode, window, text)):
                continue
            text = decode(window[:end])
        chunk = text.removeprefix(sent)
        if chunk == text and sent:  # An invalid byte has spoilt the text before it, which is already sent.
            chunk = decode(window[settled:end])
        if not chunk:
            if end - settled > 1 and decode(window[-1:]) == decode(window[-1:] * 2) == "":
                window.pop()  # a hidden token: a long run of them must not grow the window
            continue
        yield chunk
        if end >= _WINDOW:
            del window[:settled]
            end -= settled
            text = decode(window[:end])
        sent, settled = text, end
    text = decode(window)
    if tail := text[len(sent) :] if text.startswith(sent) else decode(window[settled:]):
        yield tail


def truncate(chunks: Iterable[str], stops: Iterable[str]) -> Iterator[str]:
    """Yield the text before the first stop string to complete, and stop reading `chunks` there.

    Text that could begin a stop string is held back until it is known not to, or the stream ends.
    """
    stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]
    beginnings = {stop[:length] for stop in stops for length in range(1, len(stop))}
    longest = max(map(len, beginnings), default=0)
    held = ""
    for chunk in chunks:
        held += chunk
        matches = [(start + len(stop), start) for stop in stops if (start := held.find(stop)) >= 0]
        if matches:
            held = held[: min(matches)[1]]
            break
        starts = range(max(0, len(held) - longest), len(held))
        safe = next((start for start in starts if held[start:] in beginnings), len(held))
        if safe:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held


def parse_reply(
    tokenizer: Any, prompt_ids: Sequence[int], ids: Iterable[int], tools: Sequence[Mapping[str, Any]] | None
) -> dict[str, Any]:
    """The reply as an OpenAI assistant message, with `reasoning_content` and `tool_calls` if it has any."""
    texts: dict[str, list[str]] = {"content": []}
    calls = []
    for delta in parse_stream(tokenizer, prompt_ids, ids, tools):
        calls += [{key: call[key] for key in ("id", "type", "function")} for call in delta.pop("tool_calls", ())]
        for field, text in delta.items():
            texts.setdefault(field, []).append(text)
    message: dict[str, Any] = {"role": "assistant", **{field: "".join(parts) for field, parts in texts.items()}}
    return message | ({"content": message["content"] or None, "tool_calls": calls} if calls else {})


def parse_stream(
    tokenizer: Any, prompt_ids: Sequence[int], ids: Iterable[int], tools: Sequence[Mapping[str, Any]] | None
) -> Iterator[dict[str, Any]]:
    """Yield OpenAI deltas: reasoning and content as their ids arrive, and each tool call whole, when the reply ends.

    The form of a reply is learned from the tokenizer's chat template. Raises ValueError if there are tools, and the
    template does not show how calls are written.
    """
    from pytest_tokcheck.replies.parser import form_of, parse

    form = form_of(tokenizer)
    if form.no_text:
        raise ValueError(f"replies cannot be parsed, because {form.no_text}")
    if tools and not form.calls:
        raise ValueError(f"tool calls cannot be parsed, because {form.no_calls}")
    special = {n: token.content for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    markup = form.markup
    hidden = {n for n, text in special.items() if text not in markup}
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)

    def decode(some: Sequence[int]) -> str:
        return str(backend.decode([int(n) for n in some if int(n) not in hidden], skip_special_tokens=False))

    shown, salt = [text for n, text in special.items() if n not in hidden], str(list(map(int, prompt_ids)))
    return parse(form, decode(prompt_ids[-32:]), _stream(decode, prompt_ids, ids), tools, special=shown, salt=salt)


def _decoder(tokenizer: Any) -> _Decode:
    """The native decoder hides special tokens by default, and never tidies spaces away."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        decode: _Decode = backend.decode
        return decode
    return lambda ids: str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _context(decode: _Decode, prompt_ids: Sequence[int]) -> list[int]:
    """The shortest end of the prompt that has text, and does not begin inside a character."""
    for length in (1, 2, 3, 4, 8, 16, 64):
        tail = [int(token_id) for token_id in prompt_ids[-length:]]
        text = decode(tail)
        if text and not text.startswith(_UNFINISHED):
            break
    return tail


def _last_boundary(decode: _Decode, window: list[int], text: str) -> int:
    """Where, among the last ids, a character ends; 0 if nowhere. A cut inside one adds U+FFFDs."""
    cuts = range(len(window) - 4, len(window))
    length, cut = min((len(decode(window[:cut])) + len(decode(window[cut:])), cut) for cut in cuts)
    return cut if length <= len(text) else 0
