"""What the checks may ask of any server, and what can come back."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from pytest_tokcheck.config.sources import Source
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.requests import Api
from pytest_tokcheck.prompts.dialect import with_string_arguments
from pytest_tokcheck.replies.message import Parsed

MAX_REQUESTS = 500  # in one run, retries included
MAX_REPLY_BYTES = 8 * 2**20
ATTEMPTS = 3
# How servers state the prompt's length when they refuse it: TGI, vLLM and SGLang in their versions, llama.cpp.
_STATED_COUNT = re.compile(
    r"Given: (\d+) `inputs`|tokens\. Given: (\d+)|(\d+) in the "
    r"(?:messages|prompt)|(?:has|contains|passed) (\d+) input tokens"
    r"|(\d+) tokens from the input|(?:request|input) \((\d+) tokens\)"
)


class Breakdown(StrEnum):
    """Each continues "The server ...". The names are the keys of findings."""

    CANNOT_BE_REACHED = "cannot be reached"
    IS_BEHIND_A_PROXY = "is behind a proxy, which would read the key of an http:// URL, so nothing was sent"
    IS_BUSY_OR_DOWN = "is busy or down ({})"
    REFUSES_THE_KEY = "refuses the key ({})"
    REFUSES_REQUESTS_WITHOUT_A_KEY = "refuses requests without a key ({})"
    REFUSES_THE_CALL = "refuses the call ({})"
    REDIRECTS = "redirects ({}), which is not followed"
    STALLS = "stalls: no answer within {} seconds"
    ANSWERS_WITH_AN_ERROR = "answers with an error ({})"
    ANSWERS_IN_ANOTHER_PROTOCOL = "answers in another protocol"
    DOES_NOT_ANSWER_IN_JSON = "does not answer in JSON"
    SENDS_INVALID_BYTES_WHICH_ARE_NO_UTF_8 = "sends invalid bytes, which are no UTF-8"
    SENDS_MORE_THAN_THE_LIMIT_OF_8_MIB = "sends more than the limit of {} MiB"
    NEEDS_MORE_THAN_THE_LIMIT_OF_100_REQUESTS = "needs more than the limit of {} requests"
    CUTS_ITS_STREAM_BEFORE_THE_END = "cuts its stream before the end"
    HAS_SEVERAL_MODELS = "has {} models"


class ServerError(Exception):
    """The server cannot be worked with."""

    def __init__(self, breakdown: Breakdown, fix: str, detail: str = "", *, figure: object = "") -> None:
        super().__init__(breakdown.format(figure))
        self.breakdown = breakdown
        self.fix = fix
        self.detail = detail


class Rejected(ServerError):
    """The server works, and refuses this one request."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(Breakdown.ANSWERS_WITH_AN_ERROR, "see the server's log", detail, figure=f"status {status}")
        self.status = status

    @property
    def said(self) -> str:
        """The message of its error, without the JSON around it."""
        found = re.search(r'"(?:message|error|detail)": ?"((?:[^"\\]|\\.)*)', self.detail)
        return " ".join((found[1] if found else self.detail).replace("\\n", " ").replace('\\"', '"').split())[:300]

    @property
    def stated_count(self) -> int | None:
        match = _STATED_COUNT.search(self.detail)
        return int(next(filter(None, match.groups()))) if match else None


class Stalled(ServerError):
    def __init__(self, seconds: float) -> None:
        super().__init__(Breakdown.STALLS, 'see its load, or raise "endpoint-timeout"', figure=f"{seconds:g}")


class InvalidBytes(Rejected):
    def __init__(self, error: UnicodeDecodeError) -> None:
        super().__init__(200, f"invalid UTF-8 at byte {error.start}: {error.object[error.start : error.end]!r}")
        self.breakdown = Breakdown.SENDS_INVALID_BYTES_WHICH_ARE_NO_UTF_8
        self.args = (self.breakdown.value,)
        self.fix = "make it hold back a character until its last byte has come"


def several_models(served: Sequence[str]) -> ServerError:
    fix = 'name one as "endpoint-model" in the settings'
    return ServerError(Breakdown.HAS_SEVERAL_MODELS, fix, ", ".join(served), figure=len(served))


def cut_stream(detail: str = "") -> ServerError:
    fix = "see the logs and time-outs of the server, and of any proxy before it"
    return ServerError(Breakdown.CUTS_ITS_STREAM_BEFORE_THE_END, fix, detail[:400])


@dataclass(frozen=True)
class Request:
    """Always greedy. The prompt is raw text, or else a chat for the server's own template."""

    prompt: str | Chat
    limit: int
    stream: bool = False
    stop: str | None = None
    force: str | None = None  # the reply, where the server can be made to give one
    choice: str | None = None  # a tool_choice, or a tool's name
    effort: str | None = None  # of reasoning
    api: Api | None = None  # None for the endpoint's own
    more: str = "{}"  # further fields of the body, as JSON

    @property
    def messages(self) -> list[dict[str, Any]] | None:
        return None if isinstance(self.prompt, str) else list(self.prompt.messages)

    @property
    def chat_body(self) -> dict[str, Any]:
        """The chat in the fields of OpenAI's API, and in that of vLLM for a template's arguments."""
        assert isinstance(self.prompt, Chat)
        body: dict[str, Any] = {"messages": list(map(with_string_arguments, self.prompt.messages))}
        body |= {"tools": list(self.prompt.tools)} if self.prompt.tools else {}
        body |= {"tool_choice": "none"} if self.choice == "none" else {}
        return body | ({"chat_template_kwargs": dict(self.prompt.arguments)} if self.prompt.arguments else {})


@dataclass
class Completion:
    """None stands for what this server does not show."""

    chunks: list[str] = field(default_factory=list)
    ids: list[int] | None = None
    at_limit: bool | None = None
    prompt_ids: list[int] | None = None
    prompt_count: int | None = None
    prompt_text: str | None = None
    cached: int | None = None  # of the prompt's tokens
    count: int | None = None  # of the reply's
    flaws: Sequence[StrEnum] = ()  # against the rules of its API
    id: str | None = None
    items: list[Any] = field(default_factory=list)  # of a reply on /v1/responses
    reason: str | None = None  # for its end, in the server's word
    claims_calls: bool = False  # by its finish reason
    deltas: list[Mapping[str, Any]] = field(default_factory=list)  # of a chat route, with reasoning and calls

    @property
    def parsed(self) -> Parsed:
        return Parsed.of_deltas(self.deltas) if self.deltas else Parsed(self.text.strip())

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_ids or ()) or self.prompt_count or 0

    @property
    def text(self) -> str:
        return "".join(self.chunks)


@dataclass(frozen=True)
class Response:
    values: Sequence[Any]  # the one JSON value of a body, or each event of a stream
    headers: Mapping[str, str] = field(default_factory=dict)


class Transport(ABC):
    url = ""  # without credentials
    has_routes = True  # SageMaker has one way in
    _sent = 0
    on_request: Callable[[int], None] | None = None

    @abstractmethod
    def send(self, path: str, body: Mapping[str, Any] | None = None, *, stream: bool = False) -> Response:
        """POST, or GET without a body. Raises ServerError."""

    @abstractmethod
    def close(self) -> None: ...

    def hidden(self, text: str) -> str:
        """Without the keys that were sent."""
        return text

    def count_request(self) -> None:
        self._sent += 1
        if self.on_request:
            self.on_request(self._sent)
        if self._sent > MAX_REQUESTS:
            raise ServerError(
                Breakdown.NEEDS_MORE_THAN_THE_LIMIT_OF_100_REQUESTS,
                "run again when it is less busy",
                figure=MAX_REQUESTS,
            )

    def optional(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """The value of a route that the server may not have; else None."""
        try:
            return self.send(path, body).values[0] if self.has_routes else None
        except Rejected:
            return None


@dataclass(frozen=True)
class Advice:
    """How to mend a server's set-up, in the words of its own flags."""

    template: str = "give it the model's own chat template"
    tools: str = "turn tool calling on, with the parser for this model's calls"
    reasoning: str = "turn the parsing of reasoning on"
    context: str = "raise its context or input length; remove truncation from its tokenizer.json"


class Endpoint(ABC):
    advice = Advice()
    apis: tuple[Api, ...] = ()  # of agents, that it may have
    generates = True
    may_only_render = False  # as `vllm launch render` does
    takes_arguments = False  # of the template
    takes_parts = True
    has_chat = True
    has_raw = True
    can_force = False
    stops_when_forced = True
    vendor = ""
    takes_stops = True
    keeps_stops = False  # by its own documentation
    # What to send to a raw route that adds a BOS of its own.
    raw_advice = "send the rendered prompt without its first token, or use the chat route"

    def __init__(self, transport: Transport, model_name: str | None, source: Source) -> None:
        self.transport = transport
        self.model_name = model_name
        self._source = source

    def start(self) -> None:  # noqa: B027
        """Learn what the server is, and what it serves."""

    @abstractmethod
    def complete(self, request: Request) -> Completion: ...

    def inspect(self, request: Request) -> Completion:
        """Whatever shows the prompt best. A real generation comes first: a tokenize route can have other defaults."""
        return self.complete(request)

    def for_apis(self) -> "Endpoint":
        """What answers a request that names an API."""
        return self

    def choose_model(self, served: Sequence[str]) -> str | None:
        """The setting; else the only one; else the one that is named as the local model is."""
        if self.model_name or len(served) == 1:
            return self.model_name or served[0]
        names = (self._source.repo, str(self._source.path), self._source.label, self._source.name)
        return next((name for name in names if name in served), None)
