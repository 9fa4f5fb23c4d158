"""mistral-common, the library that Mistral's models are trained with."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_tokcheck.checkpoint.views import BYTE_OF
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.peers.peer import Peer
from pytest_tokcheck.template.renderer import with_string_arguments

_CHAR_OF = {byte: char for char, byte in BYTE_OF.items()}


class MistralCommon(Peer):
    """Only for tekken files and `*.model.vN`: it takes a file named just tokenizer.model for version 1."""

    reads_role_tokens = False
    has_chats = True

    def __init__(self, path: Path, *, own: bool) -> None:
        from mistral_common.protocol.instruct.validator import ValidationMode
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

        self.name, self.own = f"mistral-common ({path.name})", own
        with scratch_folder() as scratch:
            if path.suffix == ".json" and "tekken" not in path.name:  # It goes by the name.
                path = Path(shutil.copyfile(path, scratch / "tekken.json"))
            self._native = MistralTokenizer.from_file(str(path), mode=ValidationMode.test)
        self._text = text = self._native.instruct_tokenizer.tokenizer
        self.tokens = dict(enumerate(text.vocab()))
        if path.suffix == ".json":  # in the spelling of byte-level BPE
            ordinary = range(text.num_special_tokens, text.n_words)
            self.tokens |= {n: "".join(map(_CHAR_OF.__getitem__, text.id_to_byte_piece(n))) for n in ordinary}

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._text.encode(text, bos=False, eos=False) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._text.decode(list(ids)))

    def encode_chat(self, chat: Chat) -> list[int] | None:
        from mistral_common.exceptions import MistralCommonException
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        # It wants a call's arguments as a string, and no empty text beside the call.
        messages: Any = [{k: v for k, v in with_string_arguments(m).items() if v != ""} for m in chat.messages]
        try:
            request = ChatCompletionRequest(messages=messages, tools=json.loads(json.dumps(chat.tools)))
            return list(self._native.encode_chat_completion(request).tokens)
        except (MistralCommonException, ValueError):
            return None
