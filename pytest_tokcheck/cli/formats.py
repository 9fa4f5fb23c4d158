"""`tokcheck formats`"""

from contextlib import closing
from typing import Any

import click

from pytest_tokcheck.cli.common import Terminal, flags, hide_torch, options_for, say_marked
from pytest_tokcheck.core.display import printable, quote
from pytest_tokcheck.core.errors import UsageError

_STYLES = {"^works": "green", "^(refuses|garbles)": "yellow", "^(drops|crashes)": "red"}


@click.command()
@click.argument("model")
@flags("template", "profile", "trust-remote-code")
def formats(model: str, **given: Any) -> None:
    """Say what the chat template does with each shape of request, and what to send instead.

    A shape works, or the template refuses it on purpose, drops it, garbles it or crashes on it. For the prompt and the
    template's line, run: tokcheck check MODEL -k template
    """
    from pytest_tokcheck.engine.runner import Runner
    from pytest_tokcheck.template.table import rows

    options = options_for([model], given)
    hide_torch(options)
    with closing(Runner(options)) as runner:
        source = options.model[0]
        runner.validate()
        runner.model(source).require_intact()
        chat = runner.model(source).chat
        chat.template  # noqa: B018  It raises if there is none.
        for check_id in runner.check_ids():
            if check_id.startswith("template.") or check_id == "stop.every-turn":
                runner.run(source, check_id, Terminal())
        if task := chat.format.task:
            raise UsageError(f"{chat.template} {task}, so the shapes of chats do not apply to it.")
        if not chat.format.plain_prompt:
            raise UsageError(f"{chat.template} renders no plain chat. For the cause, run: tokcheck check {model}")
        form, table = chat.format, list(rows(chat.survey))
    parts = {
        "A user's turn opens with": form.user_header,
        "A reply opens with": form.reply_header,
        "A reply ends with": form.last_reply_end,
        "Reasoning stands in": " ... ".join(form.think_tags or ()),
    }
    lines = [f"{label} {quote(text)}." for label, text in parts.items() if text]
    lines += ["", *(f"{row.effect:9}{row.shape}{': ' * bool(row.advice)}{row.advice}" for row in table)]
    say_marked(printable("\n".join(lines)), _STYLES)
