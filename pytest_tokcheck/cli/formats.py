"""`tokcheck formats`"""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from pytest_tokcheck.cli.common import Terminal, flags, hide_torch, options_for, say_marked
from pytest_tokcheck.core.display import printable, quote
from pytest_tokcheck.core.errors import Skip, UsageError, first_line

if TYPE_CHECKING:
    from pytest_tokcheck.model.model import Model
    from pytest_tokcheck.parsers.servers import Parsers
    from pytest_tokcheck.prompts.chat_format import ChatFormat

_STYLES = {"^(works|.* reads its .*)": "green", "^(refuses|garbles)": "yellow", "^(drops|crashes)": "red"}


@click.command()
@click.argument("model")
@flags("template", "code", "profile", "trust-remote-code")
def formats(model: str, **given: Any) -> None:
    """Say what the chat template does with each shape of request, and what to send instead.

    Where vLLM or SGLang is installed, it also tries their tool and reasoning parsers on the model's replies.

    A shape works, or the template refuses it on purpose, drops it, garbles it or crashes on it. For the prompt and the
    template's line, run: tokcheck check MODEL -k template
    """
    from pytest_tokcheck.engine.runner import Runner
    from pytest_tokcheck.parsers.servers import installed
    from pytest_tokcheck.prompts.table import rows

    options = options_for([model], given, uses=["code"] if given.get("code") else [])
    servers = list(installed())
    if not servers:
        hide_torch(options)
    with closing(Runner(options)) as runner:
        source = options.model[0]
        runner.validate()
        runner.model(source).require_intact()
        chat = runner.model(source).chat
        chat.renderer  # noqa: B018  It raises if there is none.
        for check_id in runner.check_ids():
            if check_id.startswith("template.") or check_id == "stop.every-turn":
                runner.run(source, check_id, Terminal())
        if task := chat.format.task:
            raise UsageError(f"{chat.renderer} {task}, so the shapes of chats do not apply to it.")
        if not chat.format.plain_prompt:
            raise UsageError(f"{chat.renderer} renders no plain chat. For the cause, run: tokcheck check {model}")
        form, table = chat.format, list(rows(chat.cases))
        about_parsers = list(_about_parsers(runner.model(source), servers))
    lines = [*_learned(form), ""]
    lines += (f"{row.effect:9}{row.shape}{': ' * bool(row.advice)}{row.advice}" for row in table)
    say_marked(printable("\n".join([*lines, *[""] * bool(about_parsers), *about_parsers])), _STYLES)


def _learned(form: "ChatFormat") -> Iterator[str]:
    blocks = {block.name: f"{opener} ... {block.closer}" for opener, block in form.blocks.items()}
    facts = {
        "A user's turn opens with": form.user_header,
        "A user's turn ends with": form.user_end.strip(),
        "A reply opens with": form.reply_header,
        "A reply ends with": form.last_reply_end,
        "Reasoning stands in": " ... ".join(form.think_tags or ()),
        "Tool calls stand in": blocks.get("tool-call"),
        "Tool results stand in": blocks.get("tool-response"),
        **{f"A part of type {kind} is written as": text for kind, text in form.placeholder_texts.items()},
    }
    yield from (f"{label} {quote(text[:200])}." for label, text in facts.items() if text)
    if others := sorted(form.reply_ends - {form.last_reply_end}):
        yield f"Earlier replies, or those with calls, end with {' or '.join(map(quote, others))}."
    yield from (f"Unknown: its {fact}, because {form.renderer} {why}." for fact, why in form.unknown.items())


def _about_parsers(model: "Model", servers: Sequence[type["Parsers"]]) -> Iterator[str]:
    from pytest_tokcheck.observing.generated import generated_replies
    from pytest_tokcheck.parsers.fit import describe_fit

    form = model.chat.reply_form
    if "calls" in model.chat.format.features and not form.calls:
        yield f"reference.parse_reply cannot read its tool calls, because {form.no_calls}."
    if "calls" not in model.chat.format.features and not form.reasoning_closer:
        return
    if not servers:
        yield "To learn which parsers of vLLM or SGLang read its replies, run this where one of them is installed."
    kin = str(model.config.read("config.json").get("model_type") or model.source.name.rpartition("--")[2])
    for server in servers:
        Terminal().progress(f"trying the parsers of {server.name}")
        try:
            with _muted():
                model.tokenizer.require_code()
                lines = list(describe_fit(server(model), generated_replies(model), kin))
        except Exception as error:  # Their inner modules are no promise, and may need a GPU's libraries.
            why = error if isinstance(error, Skip) else first_line(error)
            lines = [f"The parsers of {server.name} were not tried: {why}"]
        yield from lines


@contextmanager
def _muted() -> Iterator[None]:
    """A parser that does not fit logs a traceback for each reply."""
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
