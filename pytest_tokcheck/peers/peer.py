"""What the parity checks may ask of another implementation. None stands for what it cannot show."""

from collections.abc import Sequence

from pytest_tokcheck.files.modelfile import Modelfile
from pytest_tokcheck.prompts.renderer import Renderer


class Peer:
    name: str
    # One of the folder's own copies of its vocabulary, whose differences only warn. An export's fail.
    own = False
    # Whether special tokens in a text should become ids. SentencePiece and mistral-common never do that, by design.
    reads_role_tokens = True
    # Another, smaller model. It is given ids, so its own template, BOS rule and stop ids may differ.
    is_draft = False
    encodes: str | None = None  # else, why it cannot
    refusal: str | None = None  # what its own runtime says against it
    split_advice = "correct the other's normalizer, split pattern or merges"

    tokens: dict[int, str] | None = None
    merges: list[str] | None = None
    hidden: frozenset[int] | None = None  # the ids that decoding leaves out
    prefix: list[int] | None = None  # what encoding puts before a prompt
    suffix: list[int] | None = None  # and after it
    stop_ids: list[int] | None = None
    modelfile: Modelfile | None = None
    training_end: int | None = None  # what its preprocessor appends to a training text
    has_chats = False

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str | None:
        return None

    def renderer(self, like: Renderer) -> Renderer | None:
        """What builds its prompts, with the tokens and arguments of `like`."""
        return None
