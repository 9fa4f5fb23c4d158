"""A route of a server as a renderer: it shows its prompt as text, or only as a count of tokens."""

import json
import re
import secrets
import shlex
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import datetime
from string import ascii_lowercase
from typing import Any

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.requests import PATHS, Api
from pytest_tokcheck.conversations.values import SENTINEL, in_plain_words
from pytest_tokcheck.core.errors import Broken, Inapplicable, Refused, Skip
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.endpoints.apis import body_of
from pytest_tokcheck.endpoints.protocol import Completion, Rejected, Request
from pytest_tokcheck.endpoints.session import Server, asking
from pytest_tokcheck.prompts.renderer import Renderer

_PADDING = " and so on and so forth" * 3
_ABSENT = (404, 405, 501)


class ServerRoute(Renderer):
    finishes_chats = False
    runtimes = ()

    def __init__(self, server: Server, api: Api, salt: str) -> None:
        self.server, self.api, self.path, self._salt = server, api, PATHS[api], salt
        self.name = f"the server's {self.path}"

    @property
    def subject(self) -> str:
        return f"On {self.path}, the server"

    def ask(self, request: Request, repeat: int = 0) -> Completion:
        return self.server.ask(replace(request, api=self.api), repeat)

    def see(self, chat: Chat, *, salt: str = "", **more: Any) -> Completion:
        """The prompt's count, and its text where the server shows it. Raises Rejected."""
        salt = self._salt + salt
        request = Request(_salted(chat, salt), 1, api=self.api, **more)
        seen = self.server.inspect_request(request)
        return replace(seen, prompt_text=seen.prompt_text and seen.prompt_text.replace(salt, ""))

    @lazy
    def shows_text(self) -> bool:
        return bool(self.see(Chat(examples.ONE_TURN)).prompt_text)

    def render_as_is(self, chat: Chat, *, now: datetime | None = None) -> str:
        if not chat.add_generation_prompt or chat.messages[-1]["role"] == "assistant" or _has_media(chat):
            raise Refused("a server is asked only for prompts, and sent no media")
        try:
            return self.see(chat).prompt_text or ""
        except Rejected as refusal:
            raise Broken(refusal.said) from None

    def prepare(self, chat: Chat, route: object = "transformers", *, adapt: bool = True) -> Chat:
        return chat

    def lost(self, chat: Chat, marks: Collection[str], **more: Any) -> list[str]:
        """Those of the sentinels that do not reach the prompt. A text that does makes it longer when it grows."""
        seen = self.see(chat, **more)
        if seen.prompt_text:
            return [mark for mark in marks if mark not in seen.prompt_text.lower()]

        def arriving(some: Collection[str]) -> float:
            return (self.see(_padded(chat, some), **more).prompt_length - seen.prompt_length) / self._padding_length

        sent = json.dumps([chat.messages, chat.tools]).lower()
        if not marks or abs(arriving(marks) - sum(map(sent.count, marks))) < 0.5:
            return []
        return [mark for mark in marks if arriving([mark]) < 0.5]

    @lazy
    def _padding_length(self) -> int:
        plain = Chat([examples.user("Zq1x Hello.")])
        if (length := self.see(_padded(plain, ["zq1x"])).prompt_length - self.see(plain).prompt_length) <= 0:
            raise Skip(f"{self.path} shows neither the prompt nor a count of its tokens")
        return length

    def has_prompt_of(self, other: "ServerRoute", chat: Chat, theirs: Chat) -> bool:
        """Whether `chat` here gives what `theirs` gives there, by the prefix cache. False where that cannot be seen."""
        salt = fresh_salt()
        count = other.see(theirs, salt=salt).prompt_length
        seen = self.see(chat, salt=salt)
        return seen.prompt_length == count and (seen.cached or 0) >= count - 1

    def curl(self, request: Request) -> str:
        """A command that sends the request, without any key."""
        endpoint = self.server.endpoint
        chat = request.prompt if isinstance(request.prompt, str) else in_plain_words(request.prompt)
        body = {"model": endpoint.model_name, **body_of(self.api, self.server.completed(replace(request, prompt=chat)))}
        data = shlex.quote(json.dumps(body, separators=(",", ":")))
        return f"curl {shlex.quote(endpoint.transport.url + self.path)} -H 'content-type: application/json' -d {data}"


def fresh_salt() -> str:
    """It keeps a prefix cache from serving a prompt out of an earlier run."""
    return "".join(secrets.choice(ascii_lowercase) for _ in range(6)) + " "


def routes_of(server: Server) -> list[ServerRoute]:
    """Those that the server has, the chat route first."""
    if not server.endpoint.apis:
        raise Inapplicable("this kind of endpoint has none of the APIs of agents: for those, use the kind openai")
    if server.routes is None:
        salt = fresh_salt()
        every = (ServerRoute(server, api, salt) for api in server.endpoint.apis)
        server.routes = [route for route in every if _is_there(route)]
    if not server.routes:
        raise Inapplicable("the server has no chat route")
    return server.routes


def lacking_routes(server: Server) -> list[str]:
    present = {route.api for route in routes_of(server)}
    return [PATHS[api] for api in server.endpoint.apis if api not in present]


def _is_there(route: ServerRoute) -> bool:
    try:
        route.see(asking("Hello!"))
    except Rejected as refusal:
        return refusal.status not in _ABSENT
    return True


def _has_media(chat: Chat) -> bool:
    parts = (part for each in chat.messages if isinstance(each.get("content"), list) for part in each["content"])
    return any(not isinstance(part, dict) or part.get("type") != "text" for part in parts)


def _edited(chat: Chat, text: str) -> Chat:
    messages, tools = json.loads(text)
    return replace(chat, messages=messages, tools=tools)


def _padded(chat: Chat, marks: Iterable[str]) -> Chat:
    wanted = set(marks)
    text = json.dumps([chat.messages, chat.tools])
    return _edited(chat, SENTINEL.sub(lambda mark: mark[0] + _PADDING * (mark[0].lower() in wanted), text))


def _salted(chat: Chat, salt: str) -> Chat:
    """Before the first text."""
    return _edited(
        chat, re.sub('("(?:content|text)": ")', rf"\g<1>{salt}", json.dumps([chat.messages, chat.tools]), count=1)
    )
