"""The prompts that a file of requests gives, for `tokcheck show --chat`."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_tokcheck.cli.common import say
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.requests import ROUTE_FIELD, read_request_file
from pytest_tokcheck.conversations.values import functions_of, parsed_arguments, with_sentinels
from pytest_tokcheck.core.display import common_length, contrast, count, listing, piece, printable, quote
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.prompts.routes import ROUTE_NAMES, ROUTES, SERVERS, Route, with_server_arguments

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model
    from pytest_tokcheck.prompts.chat_format import ChatFormat


class Prompt(NamedTuple):
    chat: Chat
    route: Route
    text: str
    error: str  # in place of the text
    losses: list[str]


def prompts_in(path: Path, model: "Model", route: Route | None) -> list[Prompt]:
    from pytest_tokcheck.core.errors import RenderError

    template, now, prompts = model.chat.renderer, datetime.now(), []
    for chat, body in read_request_file(path):
        own = route or body.get(ROUTE_FIELD, "vllm")
        if own not in ROUTES:
            raise UsageError(f'{path}: "{ROUTE_FIELD}" must be one of {listing(ROUTES)}.')
        if re.search("[\ud800-\udfff]", json.dumps(body, ensure_ascii=False)):
            raise UsageError(f"{path} holds text that is not valid UTF-8.")
        sent = with_server_arguments(chat, own)
        try:
            text = template.render_as_is(template.prepare(sent, own, adapt=False), now=now)
            prompts.append(Prompt(chat, own, text, "", _losses(model.chat.format, sent, own)))
        except RenderError as error:
            prompts.append(Prompt(chat, own, "", printable(str(error)), []))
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
    for loss in prompt.losses:
        say(f"{loss}\n", "yellow")


def show_log(model: "Model", prompts: list[Prompt]) -> None:
    """A prefix cache serves a request as far as it begins with the one before."""
    view = None if model.files.is_bare_template else model.tokenizer.encoders[0]
    unit = "token" if view else "character"
    if view:
        view.expect([prompt.text for prompt in prompts])
    before: tuple[int, str, list[int]] | None = None
    for number, prompt in enumerate(prompts, start=1):
        if prompt.error:
            say(f"Request {number}: the template does not render it: {prompt.error}", "red")
            continue
        ids = view.encode(prompt.text) if view else list(map(ord, prompt.text))
        line = f"Request {number}: {count(len(ids), unit)}."
        if before is None:
            say(line)
        elif (shared := common_length(before[2], ids)) == len(before[2]):
            say(f"{line} It begins with all of request {before[0]}.", "green")
        else:
            say(f"{line} It leaves request {before[0]} at {unit} {shared + 1} of {len(before[2])}.", "yellow")
            for label, text in zip((before[0], number), contrast(before[1], prompt.text), strict=True):
                say(printable(f"  request {label}   {text}"))
        for loss in prompt.losses:
            say(f"  {loss}", "dim")
        before = number, prompt.text, ids
