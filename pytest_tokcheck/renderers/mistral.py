"""mistral-common, the library that Mistral's models are trained with, and that vLLM builds their prompts with."""

import json
import shutil
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Broken, Refused, first_line
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.scratch import scratch_folder
from pytest_tokcheck.prompts.dialect import with_string_arguments
from pytest_tokcheck.prompts.renderer import Renderer
from pytest_tokcheck.renderers import Given


def find(given: Given) -> Iterator[Renderer]:
    """It takes a file named just tokenizer.model for version 1, whatever it is."""
    own = [path for path in given.files if path.match("tekken*.json") or path.match("*.model.v*")]
    yield from (MistralRenderer(path, given.tokens) for path in own[:1])


class MistralRenderer(Renderer):
    name = "mistral-common"
    runtimes = ("vllm",)
    worst = "note"
    finishes_chats = False

    def __init__(self, path: Path, tokens: Mapping[str, str]) -> None:
        self._path, self.tokens = path, tokens
        self._special: dict[int, bool] = {}

    @lazy
    def native(self) -> Any:
        from mistral_common.protocol.instruct.validator import ValidationMode
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

        with scratch_folder() as scratch:
            path = self._path
            if path.suffix == ".json" and "tekken" not in path.name:  # It goes by the name.
                path = Path(shutil.copyfile(path, scratch / "tekken.json"))
            return MistralTokenizer.from_file(str(path), mode=ValidationMode.test)

    def encode(self, chat: Chat) -> list[int]:
        from mistral_common.exceptions import MistralCommonException
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        if not chat.add_generation_prompt:
            raise Refused("it builds only prompts")
        if any(part.get("type") != "text" for m in chat.messages for part in _parts(m.get("content"))):
            raise Refused("it would fetch the media")
        # It wants a call's arguments as a string, and no empty text beside the call.
        messages: Any = [{k: v for k, v in with_string_arguments(m).items() if v != ""} for m in chat.messages]
        try:
            request = ChatCompletionRequest(messages=messages, tools=json.loads(json.dumps(chat.tools)))
            return list(self.native.encode_chat_completion(request).tokens)
        except (MistralCommonException, ValueError, AssertionError) as error:
            raise Refused(first_line(error)) from None
        except Exception as error:
            raise Broken(first_line(error)) from None

    def render_as_is(self, chat: Chat, *, now: datetime | None = None) -> str:
        ids = self.encode(chat)
        text = self.native.instruct_tokenizer.tokenizer
        pieces: list[str] = []
        for is_special, group in groupby(ids, self._is_special):
            run = list(group)
            pieces += map(text.id_to_piece, run) if is_special else [text.decode(run)]
        return "".join(pieces)

    def _is_special(self, token_id: int) -> bool:
        if token_id not in self._special:
            self._special[token_id] = not self.native.instruct_tokenizer.tokenizer.decode([token_id] * 2)
        return self._special[token_id]


def _parts(content: Any) -> list[Any]:
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
