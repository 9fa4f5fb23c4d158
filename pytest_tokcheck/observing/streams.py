"""Replies to stream, and what a correct stream of them says."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.tokenizing.views import View, byte_level_spelling

UNFINISHED = "\ufffd"
_PROMPT_IDS = 32


@dataclass(frozen=True)
class Reply:
    view: View
    prompt: list[int]
    ids: list[int]
    has_stray_byte: bool = False

    def text(self, length: int | None = None) -> str:
        """The text of the first ids, decoded after the prompt, with special tokens hidden."""
        before = self.view.decode(self.prompt, hide_special=True)
        whole = self.view.decode(self.prompt + self.ids[:length], hide_special=True)
        return (
            whole[len(before) :] if whole.startswith(before) else self.view.decode(self.ids[:length], hide_special=True)
        )

    def chunks(self) -> list[str]:
        """The whole characters that each id adds."""
        chunks, sent = [], ""
        for length in range(1, len(self.ids) + 1):
            text = self.text(length)
            finished = length == len(self.ids) or not text.endswith(UNFINISHED)
            chunks.append(text[len(sent) :] if finished else "")
            sent = text if finished else sent
        return chunks

    def is_told_by(self, streamed: str) -> bool:
        """Whether a stream is right. The unfinished character of a cut reply may be U+FFFD, or be held back."""
        if streamed == self.text():
            return True
        if self.has_stray_byte:  # Decoders differ on how many U+FFFD it is, and it may be left out.
            return streamed.replace(UNFINISHED, "") == self.text().replace(UNFINISHED, "")
        if not self.text().endswith(UNFINISHED):
            return False
        texts = [self.text(length) for length in range(len(self.ids) + 1)]
        whole = next(text for text in reversed(texts) if not text.endswith(UNFINISHED))
        kept = streamed.rstrip(UNFINISHED)
        return kept.startswith(whole) and any(text.startswith(kept) for text in texts)


def _end_of(view: View, prompt: list[int]) -> list[int]:
    """Each reply is decoded after the prompt, and only its end matters. It is cut between characters."""
    starts = range(len(prompt) - _PROMPT_IDS, 0, -1)
    return prompt[next((n for n in starts if UNFINISHED not in view.decode(prompt[n : n + 8])[:1]), 0) :]


class Replies:
    """Builds the ways in which a text can come from a model."""

    def __init__(self, model: Model) -> None:
        model.tokenizer.require_code()
        self.view = view = model.tokenizer.view
        start, _ = view.wrapping
        self.prompts = [start + view.encode("Say")]
        if model.chat.exists:
            with suppress(Skip):
                self.prompts.insert(0, _end_of(view, model.chat.prompt_ids("Hi")))
        ends = [*model.stops.end_of_turn_ids, *model.stops.ids]
        self._end = [n for n in ends if n in view.added and view.added[n].special][:1]

    def whole(self, text: str) -> Reply:
        return Reply(self.view, self.prompts[0], self.view.encode(text))

    def variants(self, text: str, *, unusual: bool) -> Iterator[Reply]:
        """The text with and without its end-of-turn token. Unusual: around a hidden token or stray byte, and cut."""
        ids = self.view.encode(text)
        for prompt in self.prompts if ids else ():
            yield Reply(self.view, prompt, ids)
        if ids and self._end:
            yield Reply(self.view, self.prompts[0], ids + self._end)
        if not unusual:
            return
        if ids and self._end:
            yield Reply(self.view, self.prompts[0], ids + self._end + self.view.encode(" on"))
        stray = self.view.id_of("<0x9F>") or self.view.id_of(byte_level_spelling(b"\x9f"))
        if stray and ids and text.isascii() and text.isprintable() and self.view.covers_bytes:
            yield Reply(self.view, self.prompts[0], [*ids, stray, *self.view.encode("and on")], has_stray_byte=True)
        cut = Reply(self.view, self.prompts[0], ids[:-1])
        if cut.ids and cut.text().endswith(UNFINISHED):
            yield cut
