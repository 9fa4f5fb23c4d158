"""Snapshots of a server: the prompts that it builds, and what it does with stop strings. Its replies may vary."""

from pytest_tokcheck.conversations import examples
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.endpoints.protocol import Rejected
from pytest_tokcheck.endpoints.session import Server, server_of
from pytest_tokcheck.endpoints.stops import reference, try_stops
from pytest_tokcheck.model.model import Model
from pytest_tokcheck.snapshots.document import Section
from pytest_tokcheck.snapshots.texts import token_lines
from pytest_tokcheck.snapshots.topic import BadInput, Topic

_STOPS = "stop strings"


def _inputs(model: Model) -> list[Section]:
    server = server_of(model)
    sections = [Section("raw text", ["Größe: a  12\n\n1. 🦜"])] * server.endpoint.has_raw
    if server.endpoint.has_chat and model.chat.exists and not model.chat.renderer.reads_clock:
        sections += [
            Section("a chat", list(examples.TWO_TURNS)),
            Section("a system message", [examples.system(examples.INSTRUCTION), *examples.ONE_TURN]),
        ]
    return sections + [Section(_STOPS)] * (server.endpoint.takes_stops and _is_steady(server))


def _is_steady(server: Server) -> bool:
    """Whether the same stop strings will be tried each time."""
    request, text = reference(server)
    return server.ask(request, repeat=1).text == text


def _lines(model: Model, section: Section) -> list[str]:
    server = server_of(model)
    if section.title == _STOPS:
        attempts = try_stops(server, model.tokenizer.view)
        return sorted(
            {f"a stop string {t.place}, {'streamed' if t.request.stream else 'whole'}: {t.verdict}" for t in attempts}
        )
    try:
        first = section.inputs[0]
        seen = server.inspect(
            first
            if isinstance(first, str)
            else Chat([{"role": m["role"], "content": m["content"]} for m in section.inputs])
        )
    except (LookupError, TypeError):
        raise BadInput(section.title) from None
    except Rejected:
        return ["refused"]
    return (
        token_lines(model.tokenizer.view, seen.prompt_ids)
        if seen.prompt_ids
        else [f"{seen.prompt_count or 'no count of'} tokens"]
    )


def endpoint_topic(kind: str) -> Topic:
    def observe(model: Model, sections: list[Section]) -> list[Section]:
        return [Section(section.title, section.inputs, _lines(model, section)) for section in sections]

    return Topic(f"endpoint-{kind}", "The server's behaviour", server_of, _inputs, observe)
