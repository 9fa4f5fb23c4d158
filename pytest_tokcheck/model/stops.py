"""The ids on which generation stops, and those that end a reply. In a sound model, they meet."""

from contextlib import suppress

from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.results import Edit
from pytest_tokcheck.files.config import GENERATION, Config, Field
from pytest_tokcheck.model.chat import ModelChat
from pytest_tokcheck.tokenizing.tokenizer import Tokenizer


class Stops:
    def __init__(self, config: Config, tokenizer: Tokenizer, chat: ModelChat, field: Field | None = None) -> None:
        """Those of `field`, and else those of `generate()`.

        That reads generation_config.json if there is one, even an empty one, and else config.json.
        """
        self._chat = chat
        self._eos = tokenizer.special_id("eos_token")
        fields = config.fields(GENERATION if config.has(GENERATION) else "config.json", "eos_token_id")
        if not fields and config.own_generation:  # A wrapper leaves generation to its inner model.
            fields = config.fields("config.json", "eos_token_id")
        fields += [Field(GENERATION, ("eos_token_id",), None)] if config.has(GENERATION) else []
        self.field = field or next(iter(fields), None)  # None: the tokenizer's EOS stands in
        self.ids = tuple(self.field.ids if self.field else [] if self._eos is None else [self._eos])

    @property
    def source(self) -> str:
        return self.field.holder or self.field.file if self.field else "the tokenizer's eos_token"

    def set(self, ids: list[int]) -> Edit:
        return self.field.set(ids) if self.field else Edit(GENERATION, ("eos_token_id",), ids)

    @lazy
    def end_of_turn_ids(self) -> list[int]:
        """The template's end-of-turn token, or EOS for a model without a template."""
        chat = self._chat
        with suppress(Skip):
            end = chat.ending.end_of_turn
            # An opener that every turn has cannot be what ends one: that template has lost its end-of-turn token.
            opens_turns = (
                chat.ending.kind == "next-role" and end in chat.turns.prompt_role_tokens and end not in self.ids
            )
            if end is not None and not opens_turns:
                return [end]
        return [self._eos] if self._eos is not None and (not chat.exists or self._eos in chat.control_ids) else []
