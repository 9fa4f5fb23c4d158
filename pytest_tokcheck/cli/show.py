"""`tokcheck show`"""

import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_tokcheck.cli.common import flags, hide_torch, open_model, options_for, say
from pytest_tokcheck.cli.logs import show_log
from pytest_tokcheck.cli.prompts import prompts_in, show_prompt
from pytest_tokcheck.cli.rows import show_row
from pytest_tokcheck.cli.tokens import show_decoded, show_differences, show_ids
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.core.display import common_length, count
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.prompts.routes import ROUTES, Route

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model
    from pytest_tokcheck.tokenizing.views import View


@click.command()
@click.argument("model")
@click.argument("text", required=False)
@click.option(
    "--chat",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A request body of OpenAI's or Anthropic's APIs, a list of messages, or a JSON Lines log of requests.",
)
@click.option("--route", type=click.Choice(ROUTES), help="Whose conversions a request goes through. Default: vllm.")
@click.option(
    "--ids", metavar="IDS", help='Decode these ids, such as "1, 2, 3" or a JSON list. "-" reads standard input.'
)
@click.option("--row", type=click.IntRange(1), metavar="N", help="The row of --data or --trainer to show. Default: 1.")
@flags("data", "trainer", "endpoint", "endpoint-model", "endpoint-timeout", "template", "trust-remote-code")
def show(
    model: str, text: str | None, chat: Path | None, route: Route | None, ids: str | None, row: int | None, **given: Any
) -> None:
    """Show the ids and pieces of a text, of a chat's exact prompt, of ids, or of a training row with its loss mask.

    TEXT is encoded with special tokens, as `tokenizer(TEXT)` does; "-" reads it from standard input. In a piece, · is a
    space. A star marks a special token. Where tokenizer.json or the server of --endpoint gives different tokens than
    AutoTokenizer, those are shown too. For a log, it tells the conversations apart, and says where and why
    a prefix cache misses.
    """
    asks_for_row = bool(row or given["data"] or given["trainer"])
    if (text is not None) + (chat is not None) + (ids is not None) + asks_for_row != 1:
        raise UsageError("give either a TEXT or --chat FILE, or --ids IDS, or --data FILE with --row N.")
    options = options_for([model], given, uses=("data", "trainer") if asks_for_row else ())
    if given["data"] and not given["trainer"]:
        options = replace(options, trainer=None)
    hide_torch(options)
    opened = open_model(options.model[0], options)
    if ids is not None:
        show_decoded(opened, sys.stdin.read() if ids == "-" else ids)
    elif not asks_for_row:
        _show_prompt_or_text(opened, text, chat, route, bool(given["endpoint"]))
    elif options.data or options.trainer:
        show_row(opened, row or 1)
    else:
        raise UsageError("--row needs --data FILE or --trainer FILE.")


def _show_prompt_or_text(
    opened: "Model", text: str | None, chat: Path | None, route: Route | None, served: bool
) -> None:
    asked = None
    if chat:
        first, *later = prompts = prompts_in(chat, opened, route)
        if later:
            show_log(opened, prompts)
            return
        show_prompt(first)
        asked, text = first.chat, first.text
        if opened.files.is_bare_template:
            return
    elif text == "-":
        text = sys.stdin.buffer.read().decode(errors="surrogateescape")
    assert text is not None
    if re.search("[\ud800-\udfff]", text):
        raise UsageError("the text is not valid UTF-8.")
    encodings = [(view, view.encode(text, special=not chat)) for view in opened.tokenizer.encoders]
    if all(ids == encodings[0][1] for _, ids in encodings):
        show_ids(" and ".join(view.name for view, _ in encodings), *encodings[0])
    else:
        (loaded, ids), (second, others) = encodings
        show_ids(loaded.name, loaded, ids)
        show_differences(second.name, second, others, ids)
        say(f"They differ from token {common_length(ids, others) + 1} on. More: tokcheck explain files.views", "yellow")
    if served:
        _show_server(opened, text, asked, encodings)


def _show_server(model: "Model", text: str, chat: Chat | None, local: list[tuple["View", list[int]]]) -> None:
    from pytest_tokcheck.endpoints.protocol import ServerError
    from pytest_tokcheck.endpoints.session import server_of

    try:
        server = server_of(model)
        routes: dict[str, str | Chat] = {"raw": text} if server.endpoint.has_raw else {}
        if chat and server.endpoint.has_chat:
            if chat.add_generation_prompt:
                routes = {"chat": chat, **routes}
            else:
                say("Only a chat that waits for a reply is sent to the chat route.\n")
        answers = {route: server.inspect(prompt) for route, prompt in routes.items()}
    except ServerError as error:
        raise UsageError(f"the server {error}: {error.fix}. {error.detail}".rstrip()) from None
    for route, seen in answers.items():
        title, length = f"The server's {route} route", len(seen.prompt_ids or ()) or seen.prompt_count
        if seen.prompt_ids:
            show_differences(title, model.tokenizer.view, seen.prompt_ids, local[0][1])
        else:
            say(
                f"{title}: {count(length, 'token')}; it does not show their ids"
                if length
                else f"{title} shows neither ids nor a count",
                "bold",
            )
        same = [view.name for view, ids in local if (seen.prompt_ids == ids if seen.prompt_ids else length == len(ids))]
        if same:
            say(f"The {route} route agrees with {' and '.join(same)}.\n", "green")
        elif length:
            where = f", from token {common_length(seen.prompt_ids, local[0][1]) + 1} on" if seen.prompt_ids else ""
            say(
                f"That differs{where}: {length - len(local[0][1]):+} tokens. More: "
                f"tokcheck explain endpoint.{route}-prompt\n",
                "yellow",
            )
