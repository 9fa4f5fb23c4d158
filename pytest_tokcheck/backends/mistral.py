"""mistral-common, the library that Mistral's models are trained with."""

from pathlib import Path
from typing import Any

from pytest_tokcheck.errors import Unusable, first_line
from pytest_tokcheck.inputs.chats import Chat

# It takes a file named just tokenizer.model for version 1, whatever it is, so only these are safe to hand to it.
FILES = ("tekken*.json", "*.model.v*")


class MistralTokenizer:
    def __init__(self, path: Path) -> None:
        from mistral_common.protocol.instruct.validator import ValidationMode
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer as Native

        try:
            self.native: Any = Native.from_file(str(path), mode=ValidationMode.test)
        except Exception as error:
            raise Unusable(path.name, f"cannot be read by mistral-common: {first_line(error)}", "restore it") from None

    def encode_chat(self, chat: Chat) -> list[int] | None:
        """None if the library refuses the chat."""
        from mistral_common.exceptions import MistralCommonException
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        try:
            request = ChatCompletionRequest(messages=list(chat.messages), tools=chat.tools and list(chat.tools))
            return list(self.native.encode_chat_completion(request).tokens)
        except (MistralCommonException, ValueError):
            return None
