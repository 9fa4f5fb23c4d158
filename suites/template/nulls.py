"""Fields that are null."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_tokcheck.conversations.grammar import ChatSpec
from pytest_tokcheck.conversations.specs import offering_tools
from pytest_tokcheck.conversations.values import REASONING_FIELDS, in_plain_words, without_sentinels
from pytest_tokcheck.core.display import contrast
from pytest_tokcheck.core.errors import Inapplicable
from pytest_tokcheck.engine.kit import Fault, Kinds, Model, Need, Run, broken_laws, check
from pytest_tokcheck.prompts.cases import Cases
from pytest_tokcheck.prompts.rendering import Rendering

NULL = Kinds("template.null-content").warn(
    "null-{name}-under-transformers-4",
    'Under transformers 4, a reply with "{name}": null does not render as one without it.',
    runtimes=("transformers-4",),
)


@check("template.null-content", Need.CONVERSATIONS)
def null_content(model: Model, run: Run) -> Iterator[Fault]:
    """A reply renders alike whether its content, its tool calls or its reasoning are null, absent or empty.

    OpenAI clients send null. vLLM and SGLang make null content empty, transformers 5 removes null fields, and
    transformers 4 hands them to the template.

    Example: the prompt gets the word "None" before each call.

    Fix: write `message.content or ''`.
    """
    if all(form.features.isdisjoint(("calls", "reasoning")) for form in model.chat.own_formats):
        raise Inapplicable("the template writes neither tool calls nor reasoning")
    found = list(broken_laws(model, run))
    yield from found
    fields = ["tool_calls", *filter(model.chat.renderer.source.names, REASONING_FIELDS)]
    for field in (fields if found else ["content", *fields]) if model.chat.has_template else ():
        yield from _null_as_it_is(model.chat.cases, field)


def _null_as_it_is(cases: Cases, field: str) -> Iterator[Fault]:
    """Without the conversions, which transformers 4 and the engines of other languages do not make."""
    template, needs = cases.format.renderer, "reasoning" if field in REASONING_FIELDS else "calls"
    orders = {"content": ["UCT"], "tool_calls": ["UAU"]}.get(field, ["UCT", "UA", "UAU"])
    for plain in (cases.of(offering_tools(ChatSpec(turns))) for turns in orders if needs in cases.features):
        messages = [{**m, field: None} if m["role"] == "assistant" else m for m in plain.chat.messages]
        raw = Rendering(cases.format, replace(plain.chat, messages=messages), "transformers-4")
        if 1 not in plain.extents:
            continue
        if raw.text.split() != plain.text.split():
            expected, actual = (
                ("it renders", str(raw.error))
                if raw.error
                else contrast(*map(without_sentinels, (plain.text, raw.text)))
            )
            chat = in_plain_words(raw.chat)
            line = raw.error.line if raw.error else None
            yield NULL(
                name=field,
                source=template.quote_line(chat, line),
                input=str(chat),
                request=template.request(chat, "transformers-4"),
                expected=expected,
                actual=actual,
                labels=("chat", "without", "null"),
                cause=f"{template} does not test whether that field is null, and OpenAI clients send null.",
                fix=f"in {template}, test the value and not the key: message.{field} or ''",
                file=template.file,
                line=template.line_in_file(chat, line),
            )
            return
