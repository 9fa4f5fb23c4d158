"""The stream decoders and the stop matcher that people use, each as a function of ids."""

from collections.abc import Iterator, Sequence
from typing import Any


def decode_stream(backend: Any, prompt: Sequence[int], ids: Sequence[int]) -> Iterator[str]:
    """`tokenizers.decoders.DecodeStream`, primed with the prompt."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=True)
    for token_id in prompt:
        stream.step(backend, token_id)
    for token_id in ids:
        yield stream.step(backend, token_id) or ""


def text_streamer(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """transformers' `TextStreamer`, fed one id at a time as `generate()` feeds it."""
    import numpy
    from transformers.generation.streamers import TextStreamer

    chunks: list[str] = []
    streamer = TextStreamer(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    streamer.on_finalized_text = lambda text, stream_end=False: chunks.append(text)
    for token_id in ids:
        streamer.put(numpy.array([token_id]))
    streamer.end()
    return chunks


def prefix_offset(backend: Any, prompt: Sequence[int], ids: Sequence[int]) -> Iterator[str]:
    """The method of TGI and vLLM: decode the last ids with and without the new ones, and send the difference."""
    known, fresh = list(prompt[-5:]), []
    for token_id in ids:
        fresh.append(token_id)
        before = backend.decode(known, skip_special_tokens=True)
        after = backend.decode(known + fresh, skip_special_tokens=True)
        if len(after) > len(before) and not after.endswith("\ufffd"):
            yield after[len(before) :]
            known, fresh = fresh, []


def stop_string_lengths(tokenizer: Any, stop: str, sequences: Sequence[Sequence[int]]) -> list[int | None]:
    """After how many ids of each sequence `generate(stop_strings=...)` stops."""
    import torch
    from transformers.generation.stopping_criteria import StopStringCriteria

    matcher = StopStringCriteria(_FewTokens(tokenizer, {n for ids in sequences for n in ids}), [stop])
    return [
        next((length for length in range(1, len(ids) + 1) if matcher(torch.tensor([ids[:length]]), None)[0]), None)
        for ids in sequences
    ]


class _FewTokens:
    """The matcher takes seconds to tabulate a whole vocabulary, so it is shown only the tokens that it will meet."""

    def __init__(self, tokenizer: Any, ids: set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = {tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in ids}

    def get_vocab(self) -> dict[str, int]:
        return self._vocabulary

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._tokenizer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)
