"""One model's conversation with its server. Answers are kept, and after a breakdown nothing more is sent."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any
from weakref import finalize

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.examples import user
from pytest_tokcheck.core.errors import Inapplicable, RenderError, Skip, first_line
from pytest_tokcheck.endpoints import connect
from pytest_tokcheck.endpoints.protocol import Breakdown, Completion, Rejected, Request, ServerError
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.prompts.routes import Route


def asking(question: str) -> Chat:
    return Chat([user(question)])


class Server:
    def __init__(self, model: Model) -> None:
        self.endpoint = connect(model.options, model.source)
        finalize(model, self.endpoint.transport.close)
        self._tokenizer = model.tokenizer
        self.routes: list[Any] | None = None
        self._arguments = model.options.template_arguments
        self._template = model.chat.renderer if model.chat.exists else None
        self._may_chat = bool(self._template or model.source.served)
        self._answers: dict[tuple[str, Request, int], Completion] = {}
        self._refusals: dict[tuple[str, Request, int], Rejected] = {}
        self.breakdown: ServerError | None = None
        self.greeted = self.reported = False
        self.template_error: str | None = None  # why its chat route does not work
        self.greetings: list[Completion] = []

    def greet(self) -> None:
        """A first whole reply and a first stream, so that a server which cannot give them is one finding."""
        if self.breakdown and self.reported:
            raise Skip(f"the server {self.breakdown}")
        if self.breakdown:
            raise self.breakdown.with_traceback(None)
        if self.greeted:
            return
        self.greeted = True
        try:
            self._guarded(self.endpoint.start)
            self.greetings = self._first_replies()
        except Rejected as refusal:
            self.breakdown = refusal
            raise

    def _first_replies(self) -> list[Completion]:
        endpoint = self.endpoint
        try:
            return [self.ask(Request(self.prompts("Hello!")[-1], 4, stream=stream)) for stream in (False, True)]
        except Rejected as refusal:
            if refusal.status not in (404, 405, 501):
                raise
            if endpoint.has_raw and endpoint.has_chat:
                endpoint.has_raw = False
                return self._first_replies()
            if not endpoint.may_only_render:
                raise
        endpoint.generates, endpoint.has_raw = False, True
        return [self.inspect(self.raw_prompt("Hello!"))]

    def render(self, chat: Chat, now: datetime | None = None, route: Route = "transformers") -> str | None:
        """As the local template renders it today. None if it refuses."""
        assert self._template
        try:
            return self._template.render_as_is(self._template.prepare(chat, route), now=now or datetime.now())
        except RenderError:
            return None

    def raw_prompt(self, question: str) -> str:
        return (self._template and self.render(asking(question))) or question

    def prompts(self, question: str) -> list[str | Chat]:
        """The question for each route that the server has, the chat route first."""
        chat: list[str | Chat] = (
            [asking(question)] if self.endpoint.has_chat and (self._may_chat or not self.endpoint.has_raw) else []
        )
        return chat + [self.raw_prompt(question)] * self.endpoint.has_raw

    def ask(self, request: Request, repeat: int = 0) -> Completion:
        """Each `repeat` of a request is sent once."""
        if not self.endpoint.generates:
            raise Inapplicable("the server only renders prompts")
        request = request if self.endpoint.can_force else replace(request, force=None)
        completion = self._once("complete", request, repeat)
        if isinstance(request.prompt, str) and request.limit > 1:
            # Some servers send the prompt back first.
            echoes = [request.prompt]
            with suppress(Skip):
                view = self._tokenizer.view
                echoes.append(view.decode(view.encode(request.prompt), hide_special=True))
            if echo := next((echo for echo in echoes if completion.text.startswith(echo) and len(echo) > 12), None):
                rest = completion.chunks[1:] if completion.chunks[0] == echo else [completion.text.removeprefix(echo)]
                return replace(completion, chunks=rest)
        return completion

    def inspect(self, prompt: str | Chat, *, no_calls: bool = False) -> Completion:
        """The prompt's ids or count, if need be from a refusal that states it."""
        try:
            return self._once("inspect", Request(prompt, 1, choice="none" if no_calls else None), 0)
        except Rejected as refusal:
            if refusal.stated_count is None:
                raise
            return Completion(prompt_count=refusal.stated_count)

    def inspect_request(self, request: Request) -> Completion:
        """With the prompt as text, if the server gives that or its ids."""
        seen = self._once("inspect", request, 0)
        if seen.prompt_ids and not seen.prompt_text:
            with suppress(Skip):
                seen.prompt_text = self._tokenizer.views[-1].decode(seen.prompt_ids)
        return seen

    def has_chat_route(self) -> bool:
        """An older TGI or DJL takes no messages, which is no fault."""
        if self.endpoint.has_chat and self.endpoint.keeps_stops:
            try:
                self.ask(Request(asking("Hello!"), 4))
            except Rejected as refusal:
                self.endpoint.has_chat = False
                self.template_error = refusal.detail if "template" in refusal.detail.lower() else None
        return self.endpoint.has_chat

    def completed(self, request: Request) -> Request:
        """With the template's arguments of the settings, for a server that takes any."""
        if not isinstance(chat := request.prompt, Chat):
            return request
        arguments = {**self._arguments, **chat.arguments} if self.endpoint.takes_arguments else {}
        return replace(request, prompt=replace(chat, arguments=arguments))

    def _once(self, method: str, request: Request, repeat: int) -> Completion:
        request = self.completed(request)

        def call() -> None:
            completion = getattr(self.endpoint.for_apis() if request.api else self.endpoint, method)(request)
            completion.parsed  # noqa: B018 (raises for what is no message)
            numbers = (*(completion.ids or ()), *(completion.prompt_ids or ()), completion.prompt_count or 0)
            numbers += (completion.count or 0, completion.cached or 0)
            if not all(type(number) is int for number in numbers) or completion.text is None:
                raise TypeError("an id or a count is no number")
            self._answers[method, request, repeat] = self._without_keys(completion)

        if refusal := self._refusals.get((method, request, repeat)):
            raise refusal.with_traceback(None)
        if (method, request, repeat) not in self._answers:
            try:
                self._guarded(call)
            except Rejected as refusal:
                self._refusals[method, request, repeat] = refusal
                raise
        return self._answers[method, request, repeat]

    def _without_keys(self, completion: Completion) -> Completion:
        """A stream can bring a key in pieces, which only show it once they are joined."""
        hidden, reply = self.endpoint.transport.hidden, completion.parsed
        said = f"{completion.text}\n{reply.reasoning}\n{reply}"
        if hidden(said) == said:
            return completion
        calls = [
            {"id": call.id, "function": {"name": hidden(call.name), "arguments": hidden(json.dumps(call.arguments))}}
            for call in reply.calls
        ]
        message = {"content": hidden(reply.content), "reasoning": hidden(reply.reasoning), "tool_calls": calls}
        return replace(completion, chunks=[hidden(completion.text)], deltas=[message], ids=None)

    def _guarded(self, call: Callable[[], None]) -> None:
        try:
            call()
        except Rejected:
            raise
        except ServerError as error:
            self.breakdown = error
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            self.breakdown = ServerError(
                Breakdown.ANSWERS_IN_ANOTHER_PROTOCOL, "check the kind of the endpoint", first_line(error)
            )
            raise self.breakdown from None


def server_of(model: Model) -> Server:
    """If the server does not work: raises ServerError until that is reported, and Skip afterwards."""
    server = model.once(Server)
    server.greet()
    server.has_chat_route()
    return server


def mark_reported(model: Model) -> None:
    server = model.once(Server)
    server.reported = server.breakdown is not None
