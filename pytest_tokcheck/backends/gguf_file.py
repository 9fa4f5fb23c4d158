"""A GGUF file's metadata, read as llama.cpp reads it (src/llama-vocab.cpp). No tensor is read."""

from pathlib import Path
from typing import Any

from pytest_tokcheck.backends import llama_cpp
from pytest_tokcheck.backends.gguf_header import EMBEDDINGS, Header, read_header
from pytest_tokcheck.core.errors import Skip, Unusable
from pytest_tokcheck.core.lazy import lazy

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
# llama.cpp makes these special, and stops on them, whatever the file says.
_END_GENERATION = frozenset(
    [
        "<|eot_id|>",
        "<|eot|>",
        "<|im_end|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|flush|>",
        "<|calls|>",
        "<end_of_turn>",
        "<|endoftext|>",
        "</s>",
        "<|eom_id|>",
        "<EOT>",
        "_<EOT>",
        "[EOT]",
        "[EOS]",
        "<|end_of_text|>",
        "<end_of_utterance>",
        "<eos>",
        "<turn|>",
        "<|tool_response>",
        "<｜end▁of▁sentence｜>",
        "[e~[",
        "<|ifm|im_end|>",
    ]
)
# With all the tokens of a key, it does not stop on the value.
_UNLESS = {
    ("<|return|>", "<|call|>"): "<|end|>",
    ("<|return|>", "<|calls|>"): "<|end|>",
    ("<|flush|>", "<|call|>"): "<|end|>",
    ("<|flush|>", "<|calls|>"): "<|end|>",
    ("<|tool_response>",): "</s>",
    ("<|plamo:eos|>",): "</s>",
    ('<rfl:parameter name="',): "</s>",
}
_SOUGHT = _END_GENERATION.union(*_UNLESS)
_ITEM_TYPES = {"tokens": (str,), "merges": (str,), "token_type": (int,), "scores": (int, float)}


class GgufFile:
    def __init__(self, path: Path, header: Header | None = None) -> None:
        """With a `header`, the file may be a copy that has no tensors."""
        self.path, self.name = path, path.name
        self.header = header or read_header(path)
        self.metadata = self.header.metadata
        embeddings = self.header.tensors.get(EMBEDDINGS)
        self.rows = embeddings.shape[-1] if embeddings and embeddings.shape else None
        self.architecture = str(self.metadata.get("general.architecture"))
        for key, types in _ITEM_TYPES.items():
            value = self.value(key)
            if value and not (isinstance(value, list) and isinstance(value[0], types)):
                raise Unusable(self.name, f"has values of a wrong type in tokenizer.ggml.{key}", "export it again")
        self.tokens: list[str] = self.value("tokens") or []
        if not self.tokens:
            raise Unusable(self.name, "holds no tokenizer", "give the model's own file, or its first shard")

    def value(self, key: str) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}")

    def id_of(self, role: str) -> int | None:
        found = self.value(f"{role}_token_id")
        return found if type(found) is int and 0 <= found < len(self.tokens) else None

    @property
    def templates(self) -> dict[str, str]:
        start = "tokenizer.chat_template"
        named = {key.removeprefix(start): text for key, text in self.metadata.items() if key.startswith(start)}
        return {name[1:] or "default": text for name, text in named.items() if text and isinstance(text, str)}

    @property
    def is_encoder(self) -> bool:
        pools = self.metadata.get(f"{self.architecture}.pooling_type")
        return bool(pools) or self.metadata.get(f"{self.architecture}.attention.causal") is False

    @lazy
    def _by_text(self) -> dict[str, int]:
        return {text: n for n, text in enumerate(self.tokens) if text in _SOUGHT}

    @property
    def _known_ends(self) -> list[int]:
        return [n for text, n in self._by_text.items() if text in _END_GENERATION]

    @lazy
    def stop_ids(self) -> list[int]:
        exempt = {end for others, end in _UNLESS.items() if self._by_text.keys() >= set(others)}
        declared = [n for role in ("eos", "eot", "eom") if (n := self.id_of(role)) is not None]
        return [n for n in dict.fromkeys((*declared, *self._known_ends)) if self.tokens[n] not in exempt]

    @lazy
    def added(self) -> dict[int, bool]:
        """The ids that are matched whole in a text, and whether decoding hides each."""
        kinds = enumerate((self.value("token_type") or ())[: len(self.tokens)])
        added = {n: kind != _USER_DEFINED for n, kind in kinds if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
        added |= dict.fromkeys(self._known_ends, True)
        return dict(sorted(added.items()))

    @lazy
    def llama_cpp(self) -> llama_cpp.LlamaCpp:
        """Raises Skip if it is not installed, or refuses the file."""
        if not llama_cpp.is_installed():
            raise Skip(f"ids from {self.name} need llama.cpp's {llama_cpp.PROGRAM} on PATH")
        # BOS comes first, because it strips no whitespace.
        ids = [n for n in (self.id_of("bos"), self.id_of("eos"), *self.added) if n is not None and self.added.get(n)]
        program = llama_cpp.LlamaCpp(self.path, {n: self.tokens[n] for n in ids if self.tokens[n]})
        self._bare = program.encode("Hello")
        return program

    @property
    def refusal(self) -> str | None:
        """What an installed llama.cpp says against the file."""
        try:
            self.llama_cpp  # noqa: B018
        except Skip as skip:
            return str(skip) if llama_cpp.is_installed() else None
        return None

    @lazy
    def wrapping(self) -> tuple[list[int] | None, list[int] | None]:
        """What encoding puts before and after a text. None where llama.cpp decides, and is not there to ask."""
        is_wordpiece = self.value("model") == "bert"  # It gets CLS and SEP whatever the flags say.
        prefix, suffix = (
            None if is_wordpiece or flag is None or token_id is None else [token_id] * bool(flag)
            for flag, token_id in ((self.value(f"add_{role}_token"), self.id_of(role)) for role in ("bos", "eos"))
        )
        if prefix is None and llama_cpp.is_installed() and not self.refusal:
            wrapped = self.llama_cpp.encode("Hello", special=True)
            if self._bare and self._bare[0] in wrapped:
                prefix = wrapped[: wrapped.index(self._bare[0])]
                suffix = wrapped[len(prefix) + len(self._bare) :] if is_wordpiece and prefix else suffix
        return prefix, suffix
