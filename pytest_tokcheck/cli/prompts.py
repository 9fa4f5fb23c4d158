"""The prompts that a file of requests gives, for `tokcheck show --chat`."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_tokcheck.cli.common import say
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.requests import ROUTE_FIELD, read_request_file, unread_in
from pytest_tokcheck.conversations.values import functions_of, parsed_arguments, with_sentinels
from pytest_tokcheck.core.display import listing, piece, printable, quote
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.prompts.routes import ROUTE_NAMES, ROUTES, SERVERS, Route, as_received

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model
    from pytest_tokcheck.prompts.chat_format import ChatFormat


class Prompt(NamedTuple):
    chat: Chat
    route: Route
    text: str
    error: str  # in place of the text
    losses: list[str]
    unread: list[str]  # what the request holds that no template is given


def prompts_in(path: Path, model: "Model", route: Route | None) -> list[Prompt]:
    from pytest_tokcheck.core.errors import RenderError

    template, now, prompts = model.chat.renderer, datetime.now(), []
    for chat, body in read_request_file(path):
        own = route or body.get(ROUTE_FIELD, "vllm")
        if own not in ROUTES:
            raise UsageError(f'{path}: "{ROUTE_FIELD}" must be one of {listing(ROUTES)}.')
        if re.search("[\ud800-\udfff]", json.dumps(body, ensure_ascii=False)):
            raise UsageError(f"{path} holds text that is not valid UTF-8.")
        sent = as_received(chat, own)
        try:
            text = template.render_as_is(template.prepare(sent, own, adapt=False), now=now)
            prompts.append(Prompt(chat, own, text, "", _losses(model.chat.format, sent, own), unread_in(body)))
        except RenderError as error:
            prompts.append(Prompt(chat, own, "", printable(str(error)), [], unread_in(body)))
    if len(prompts) == 1 and prompts[0].error:
        raise UsageError(f"{template.file} does not render {path}: {prompts[0].error}")
    return prompts


def _losses(template_format: "ChatFormat", chat: Chat, route: Route) -> list[str]:
    from pytest_tokcheck.prompts.chat_format import MEDIA
    from pytest_tokcheck.prompts.rendering import Rendering

    case = Rendering(template_format, with_sentinels(chat), route, adapt=False)
    what = {"text": "message", "reasoning": "the reasoning of message", "argument": "an argument of message"}
    lost = (
        f"{what[value.kind]} {value.message + 1}, whose role is {quote(case.role_of(value))}"
        if value.kind in what
        else f"the description of tool {value.item + 1}"
        for value in case.values
        if value.mark not in case.places and value.kind in (*what, "description")
    )
    said = [f"The template drops {each}." for each in dict.fromkeys(lost)]
    for number, message in enumerate(chat.messages, start=1):
        parts = message["content"] if isinstance(message.get("content"), list) else []
        kinds = {part["type"] for part in parts if isinstance(part, dict) and part.get("type") in MEDIA}
        if kinds and not template_format.placeholders:
            said.append(f"The template writes no placeholder for the {listing(sorted(kinds))} of message {number}.")
        texts = [function.get("arguments") for function in functions_of(message.get("tool_calls"))]
        if route in SERVERS and any(text and not isinstance(parsed_arguments(text), dict) for text in texts):
            said.append(f"The arguments in message {number} are no JSON object. They are shown as an empty one.")
    return list(map(printable, said))


def show_prompt(prompt: Prompt) -> None:
    say(f"Prompt, as {ROUTE_NAMES[prompt.route]} builds it", "bold")
    say("".join(f"  {piece(line)}\n" for line in re.findall(r"[^\n]*\n|[^\n]+", prompt.text)))
    for loss in (*prompt.losses, *remarks_on(prompt)):
        say(f"{loss}\n", "yellow")


def remarks_on(prompt: Prompt) -> list[str]:
    return [printable(f"Not read, so not in this prompt: {listing(prompt.unread)}.")] * bool(prompt.unread)
