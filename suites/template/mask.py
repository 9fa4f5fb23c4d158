"""The loss mask that `{% generation %}` blocks make."""

import re
from collections.abc import Iterator

from pytest_tokcheck.core.display import excerpt
from pytest_tokcheck.core.errors import Inapplicable, RenderError
from pytest_tokcheck.core.results import slug
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, broken_laws, check, law
from pytest_tokcheck.template.jinja import Template
from pytest_tokcheck.template.sandbox import BLOCK_END, BLOCK_START

_BLOCK = re.compile(f"{BLOCK_START}(.*?){BLOCK_END}", re.DOTALL)
_HARM = "with assistant_only_loss, the loss mask covers only what these blocks cover."
_FIX = "put {{% generation %}} around each reply, from behind its header through its end-of-turn token"
_NAMES = {"content": "a reply", "call": "a call", "reasoning": "a reasoning", "end": "the end-of-turn token"}
MASK = Kinds("template.assistant-mask")
LEFT_OUT = {
    part: MASK.warn(slug(f"leave out {name}"), f"The generation blocks leave out {name}.", _HARM, _FIX)
    for part, name in _NAMES.items()
}
COVERS_HEADER = MASK.warn("cover-the-header", "The generation blocks cover the header.", _HARM, _FIX)
COVERS_OTHERS = MASK.warn("cover-a-{role}-message", "The generation blocks cover a {role} message.", _HARM, _FIX)


@check("template.assistant-mask", Need.TEMPLATE, Need.CONVERSATIONS)
def assistant_mask(model: Model, run: Run) -> Iterator[Fault]:
    """`{% generation %}` blocks cover exactly what the model generates: each reply with its end-of-turn token.

    That includes its reasoning and its tool calls. It excludes the header, and all that users and tools say. Trainers
    make the loss mask from these blocks.

    Example: the block closes before `<|im_end|>`, so a model trained with `assistant_only_loss` never learns to stop.

    Fix: move `{% endgeneration %}` behind the end-of-turn token.
    """
    if not any(program.has_generation_blocks for program in model.chat.template.syntax.programs):
        raise Inapplicable("the template has no generation blocks")
    return broken_laws(model, run)


@law("template.assistant-mask")
def covers_the_replies(case: Case) -> Iterator[Fault]:
    if not case.is_single or not case.has_plain_frame or not (mask := _mask(case)):
        return
    covered = "".join(char for char, is_covered in zip(case.text, mask, strict=True) if is_covered)
    for span in case.layout:
        role = "" if span.part == "header" else case.role_of(span) or "tool"
        if mask[span.start] == (role == "assistant"):
            continue
        if span.part == "end" and not mask[case.extents[span.message].end - 1]:
            continue  # The whole reply is left out.
        kind = LEFT_OUT[span.part] if role == "assistant" else COVERS_OTHERS if role else COVERS_HEADER
        actual = f"they cover {excerpt(covered, width=160)}"
        yield kind(
            role=role, at=span.start, expected="each reply and its end-of-turn token", actual=actual, place="any"
        )


def _mask(case: Case) -> list[bool]:
    """For each character, whether a block holds it. Empty where the template acts on our marks."""
    if not isinstance(template := case.format.renderer, Template):
        return []
    try:
        pieces = _BLOCK.split(template.render_as_is(case.given, mark_blocks=True))
    except RenderError:
        return []
    return [n % 2 == 1 for n, piece in enumerate(pieces) for _ in piece] if "".join(pieces) == case.text else []
