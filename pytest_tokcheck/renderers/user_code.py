"""The user's `render_chat`, which takes an OpenAI request body."""

import linecache
import traceback
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from datetime import datetime

from pytest_tokcheck.config.user_code import UserCode, user_code_in
from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.errors import Broken, Refused, RenderError, first_line
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.dialect import with_string_arguments
from pytest_tokcheck.prompts.renderer import Renderer, quoted_line
from pytest_tokcheck.renderers import Given

_ON_PURPOSE = (ValueError, AssertionError, NotImplementedError)


def find(given: Given) -> Iterator[Renderer]:
    code = user_code_in(given.options.code)
    if code and "render_chat" in code:
        yield RenderChat(code, given)


class RenderChat(Renderer):
    name = "render_chat"
    finishes_chats = False

    def __init__(self, code: UserCode, given: Given) -> None:
        self._function, self._path = code.function("render_chat"), code.path
        self.file, self.tokens, self.arguments = code.path.name, given.tokens, given.options.template_arguments

    def __str__(self) -> str:
        return f"render_chat of {self.file}"

    def quote_line(self, chat: Chat, line: int | None) -> str:
        linecache.checkcache(str(self._path))
        return quoted_line(self.file, linecache.getlines(str(self._path)), line)

    def render_as_is(self, chat: Chat, *, now: datetime | None = None) -> str:
        is_a_prompt = chat.add_generation_prompt and not chat.continues
        if not is_a_prompt and not self._obeys(continues=chat.continues):
            raise Refused("it builds only prompts")
        return self._call(chat)

    def _obeys(self, *, continues: bool) -> bool:
        """OpenAI's API has neither of vLLM's two fields, so a function need not read them."""
        return self._continues if continues else self._finishes

    @lazy
    def _finishes(self) -> bool:
        """Whether a finished reply is not followed by the header of another."""
        prompt, finished = self._try(Chat(examples.ONE_TURN)), self._try(Chat.of(examples.ANSWERED))
        ignores_the_field = finished == self._try(Chat(examples.ANSWERED))
        last_word = tuple(prompt.rpartition(examples.QUESTION)[2].split()[-1:])
        return not (ignores_the_field and finished.rstrip().endswith(last_word))

    @lazy
    def _continues(self) -> bool:
        return self._try(Chat(examples.ANSWERED, False, continues=True)).endswith(examples.ANSWER)

    def _try(self, chat: Chat) -> str:
        try:
            return self._call(chat)
        except RenderError:
            return ""

    def _call(self, chat: Chat) -> str:
        messages = list(map(with_string_arguments, chat.messages))
        request = replace(chat, messages=messages, arguments={**self.arguments, **chat.arguments}).to_request()
        try:
            prompt = self._function(deepcopy(request))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next((frame.lineno for frame in reversed(frames) if frame.filename == str(self._path)), None)
            is_meant = isinstance(error, _ON_PURPOSE) and (frames[-1].line or "").startswith(("raise ", "assert "))
            is_meant &= not frames[-1].filename.endswith("decoder.py")  # json.loads on what is no JSON
            raise (Refused if is_meant else Broken)(first_line(error), line) from None
        if not isinstance(prompt, str):
            raise Broken(f"it returns a {type(prompt).__name__}, and no string")
        return prompt

    def prepare(self, chat: Chat, route: object = "transformers", *, adapt: bool = True) -> Chat:
        """It gets the request as a client sends it."""
        return self.dialect.adapt(chat) if adapt else chat
