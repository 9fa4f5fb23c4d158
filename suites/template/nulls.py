"""Fields that are null."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations.grammar import Recipe
from pytest_tokcheck.conversations.leaves import REASONING_FIELDS
from pytest_tokcheck.conversations.recipes import offering_tools
from pytest_tokcheck.core.display import contrast
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.core.results import Finding
from pytest_tokcheck.engine.needs import Need
from pytest_tokcheck.engine.registry import check
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.case import Case
from pytest_tokcheck.template.survey import Survey

from ..laws import findings
from .calls import GENERAL_LAWS


@check("template.null-content", Need.CONVERSATIONS)
def null_content(model: Model, run: Run) -> Iterator[Finding]:
    """A reply renders alike whether its content, its tool calls or its reasoning are null, absent or empty.

    OpenAI clients send null. vLLM and SGLang make null content empty, transformers 5 removes null fields, and
    transformers 4 hands them to the template.

    Example: the prompt gets the word "None" before each call.

    Fix: write `message.content or ''`.
    """
    if model.chat.format.features.isdisjoint(("calls", "reasoning")):
        raise Inapplicable("the template writes neither tool calls nor reasoning")
    found = list(findings(model, run, *GENERAL_LAWS, about="null"))
    yield from found
    read = model.chat.template.syntax.words
    for field in ("content",) * (not found) + ("tool_calls", *(name for name in REASONING_FIELDS if name in read)):
        yield from _null_as_it_is(model.chat.survey, field)


def _null_as_it_is(survey: Survey, field: str) -> Iterator[Finding]:
    """Without the conversions, which transformers 4 and the engines of other languages do not make."""
    template, needs = survey.format.template, "reasoning" if field in REASONING_FIELDS else "calls"
    orders = {"content": ["UCT"], "tool_calls": ["UAU"]}.get(field, ["UCT", "UA", "UAU"])
    for plain in (survey.trial(offering_tools(Recipe(turns))) for turns in orders if needs in survey.features):
        messages = [{**m, field: None} if m["role"] == "assistant" else m for m in plain.chat.messages]
        raw = Case(template, chat := replace(plain.chat, messages=messages), "transformers-4")
        if not any(leaf.message == 1 and leaf.mark in plain.spans for leaf in plain.leaves):
            continue
        if raw.text.split() != plain.text.split():
            expected, actual = ("as without it", str(raw.error)) if raw.error else contrast(plain.text, raw.text)
            yield Finding(
                "warn",
                f'Under transformers 4, a reply with "{field}": null does not render as one without it.',
                key=f"null {field} under transformers 4",
                input=str(chat),
                request=template.request(chat, "transformers-4"),
                expected=expected,
                actual=actual,
                labels=("chat", "without", "null"),
                cause=f"{template} does not test whether that field is null, and OpenAI clients send null.",
                fix=f"in {template}, test the value and not the key: message.{field} or ''",
                file=template.file,
                line=template.line_in_file(chat, raw.error.line if raw.error else None),
            )
            return
