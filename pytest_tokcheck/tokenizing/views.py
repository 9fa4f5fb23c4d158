"""One interface to a tokenizer, as AutoTokenizer loads it and as the raw tokenizer.json has it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_tokcheck.backends.private import is_same_model, spec_of
from pytest_tokcheck.core import display
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.lazy import lazy

LOADED = "AutoTokenizer"
RAW = "tokenizer.json"
MAX_IDS = 2**23
FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")

# Byte-level BPE writes each byte as a character: the printable ones as themselves, the others from U+0100 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {chr(256 + n): byte for n, byte in enumerate(_OTHER_BYTES)}
_CHAR_OF = {byte: char for char, byte in BYTE_OF.items()}


def byte_level_spelling(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHAR_OF)


@dataclass(frozen=True)
class AddedToken:
    id: int
    text: str
    special: bool
    normalized: bool
    lstrip: bool
    rstrip: bool
    single_word: bool


def steps(spec: Any) -> Iterator[dict[str, Any]]:
    """The parts of a normalizer, pre-tokenizer, post-processor or decoder, with sequences unrolled."""
    if isinstance(spec, dict) and spec.get("type") == "Sequence":
        for part in next((value for value in spec.values() if isinstance(value, list)), []):
            yield from steps(part)
    elif isinstance(spec, dict):
        yield spec


class View:
    """A tokenizer of the `tokenizers` library. Encoding adds no special tokens, and decoding shows them, unless asked.

    Stored truncation, padding and dropout are noted and turned off: each has a check, and would spoil all the others.
    """

    def __init__(self, name: str, backend: Any) -> None:
        self.name = name
        self.backend = backend
        self.twin: View | None = None  # whose tables are this one's too
        self.truncation = self.padding = self.dropout = None
        if backend is not None:
            self.truncation, self.padding = backend.truncation, backend.padding
            backend.no_truncation()
            backend.no_padding()
            if dropout := getattr(backend.model, "dropout", None):
                self.dropout, backend.model.dropout = dropout, None

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=special).ids)

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def expect(self, texts: Sequence[str]) -> None:
        """These will be encoded one by one. A view that starts a process for each call can do them at once."""

    def decode(self, ids: Sequence[int], *, hide_special: bool = False) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=hide_special))

    def decode_all(self, batch: Sequence[Sequence[int]]) -> list[str]:
        return list(self.backend.decode_batch(batch, skip_special_tokens=False))

    def round_trips(self, texts: Sequence[str]) -> list[tuple[list[int], str]]:
        """The ids of each text, and what they decode to."""
        encoded = self.encode_all(texts)
        return list(zip(encoded, self.decode_all(encoded), strict=True))

    def tokens_of(self, texts: Sequence[str]) -> list[list[str | None]]:
        """For a comparison in which renumbering does not count."""
        return [list(map(self.token, ids)) for ids in self.encode_all(texts)]

    def token(self, token_id: int) -> str | None:
        return self.backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None

    def id_of(self, token: str) -> int | None:
        found: int | None = self.backend.token_to_id(token)
        return found

    @lazy
    def vocabulary(self) -> dict[str, int]:
        vocabulary: dict[str, int] = self.twin.vocabulary if self.twin else self._native.get_vocab()
        return vocabulary

    @lazy
    def tokens(self) -> list[str | None]:
        """The vocabulary by id. Of two tokens with one id, always the same one stands here."""
        if self.twin:
            return self.twin.tokens
        table: list[str | None] = [None] * self.size
        for token, token_id in self.vocabulary.items():
            if (other := table[token_id]) is None or token > other:
                table[token_id] = token
        return table

    def unlike(self, pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Those pairs of an id and a token that the vocabulary does not hold."""
        tokens, size = self.tokens, self.size
        # Going through the list in order is far quicker than looking each token up.
        suspects = ((n, t) for n, t in pairs if type(n) is not int or not 0 <= n < size or tokens[n] != t or not t)
        return [(n, t) for n, t in suspects if not isinstance(t, str) or self.vocabulary.get(t) != n]

    @lazy
    def size(self) -> int:
        """One more than the highest id."""
        if self.twin:
            return self.twin.size
        self.require_sane_ids()
        return self.highest_id + 1

    @lazy
    def highest_id(self) -> int:
        return max(self.vocabulary.values(), default=-1)

    def require_sane_ids(self) -> None:
        """Before tokenizers serializes it, which takes memory for each unused id below the highest."""
        if self.highest_id >= MAX_IDS:
            raise Skip(f"an id is beyond the limit of {MAX_IDS:,}: see tokens.vocabulary")

    @lazy
    def added(self) -> dict[int, AddedToken]:
        table = self.backend.get_added_tokens_decoder() if self.backend else self._native.added_tokens_decoder
        return {
            token_id: AddedToken(token_id, token.content, *(getattr(token, flag) for flag in FLAGS))
            for token_id, token in sorted(table.items())
        }

    @property
    def _native(self) -> Any:
        return self.backend

    def spec(self, stage: str) -> Any:
        """The JSON of the normalizer, pre_tokenizer, post_processor or decoder."""
        return spec_of(getattr(self.backend, stage, None))

    def is_built_like(self, other: "View") -> bool:
        """Whether both backends must give the same ids and the same text, for any input without special tokens."""

        def parts(view: View) -> list[Any]:
            found = [step for stage in ("normalizer", "pre_tokenizer") for step in steps(view.spec(stage))]
            # The byte-level decoder ignores its settings, and no id depends on offsets.
            decoder = [step if step["type"] != "ByteLevel" else {} for step in steps(view.spec("decoder"))]
            return [[step | {"trim_offsets": None} for step in found], decoder, view.backend.encode_special_tokens]

        if not (self.backend and other.backend) or self.added != other.added:
            return False
        if parts(self) != parts(other) or other.highest_id >= MAX_IDS:
            return False
        return is_same_model(self.backend, other.backend)

    def step_types(self, stage: str) -> list[str]:
        return [step.get("type", "") for step in steps(self.spec(stage))]

    @lazy
    def algorithm(self) -> str:
        return type(self.backend.model).__name__ if self.backend else "Python"

    @lazy
    def byte_level(self) -> bool:
        return "ByteLevel" in self.step_types("pre_tokenizer") + self.step_types("decoder")

    @lazy
    def covers_bytes(self) -> bool:
        """Whether the vocabulary was built to spell any text."""
        return (
            self.byte_level or None not in map(self.id_of, ("<0x9F>", "<0xF0>")) or None not in map(self.id_of, "ĠĊĉ")
        )

    @lazy
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that encoding with special tokens puts before and after a text."""
        bare, wrapped = self.encode("Hello"), self.encode("Hello", special=True)
        start = next((n for n in range(len(wrapped)) if wrapped[n : n + len(bare)] == bare), None)
        return ([], []) if start is None else (wrapped[:start], wrapped[start + len(bare) :])

    def piece(self, token_id: int) -> str:
        """The token as text. A byte that is no whole character is a surrogate escape."""
        if token_id in self.added:
            return self.added[token_id].text  # token() gives a normalized one as the normalizer leaves it
        token = self.token(token_id) or ""
        if self.byte_level and all(char in BYTE_OF for char in token):
            return bytes(BYTE_OF[char] for char in token).decode(errors="surrogateescape")
        return token.replace("\u2581", " ")

    def show(self, ids: Sequence[int], separator: str = " | ") -> str:
        """Ids beside their pieces."""
        shown = (f"{n} {display.piece(self.piece(n))}" if self.token(n) is not None else f"{n} (no token)" for n in ids)
        return separator.join(shown) or "(no ids)"

    def show_near(self, ids: Sequence[int], at: int = 0, width: int = 10) -> str:
        start = 0 if len(ids) <= width else max(0, at - 3)
        return (
            ("... " if start else "") + self.show(ids[start : start + width]) + (" ..." if ids[start + width :] else "")
        )

    def name_of(self, token_id: int) -> str:
        """For a sentence: `<|eot_id|> (128009)`."""
        if self.token(token_id) is None:
            return f"id {token_id}"
        text = self.piece(token_id)
        is_plain = token_id in self.added and text.strip() and "\n" not in text and "::" not in text
        return f"{text if is_plain else display.quote(text)} ({token_id})"


class LoadedView(View):
    """What AutoTokenizer returns. Its class may be written in Python, with no backend."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(LOADED, getattr(tokenizer, "backend_tokenizer", None))
        self.tokenizer = tokenizer

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return super().encode_all(texts) if self.backend else [self.encode(text) for text in texts]

    def decode(self, ids: Sequence[int], *, hide_special: bool = False) -> str:
        if self.backend:
            return super().decode(ids, hide_special=hide_special)
        return str(
            self.tokenizer.decode(list(ids), skip_special_tokens=hide_special, clean_up_tokenization_spaces=False)
        )

    def decode_all(self, batch: Sequence[Sequence[int]]) -> list[str]:
        return super().decode_all(batch) if self.backend else [self.decode(ids) for ids in batch]

    def token(self, token_id: int) -> str | None:
        if self.backend:
            return super().token(token_id)
        return self.tokens[token_id] if 0 <= token_id < self.size else None

    def id_of(self, token: str) -> int | None:
        return super().id_of(token) if self.backend else self.vocabulary.get(token)

    @property
    def _native(self) -> Any:
        return self.tokenizer


def contrast_ids(first: View, first_ids: Sequence[int], second: View, second_ids: Sequence[int]) -> tuple[str, str]:
    """Two encodings around their first difference."""
    at = display.common_length(first_ids, second_ids)
    width = 10 if max(len(first_ids), len(second_ids)) <= 10 else 8
    return first.show_near(first_ids, at, width), second.show_near(second_ids, at, width)
