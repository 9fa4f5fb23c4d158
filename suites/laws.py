"""From the faults that a law has in generated chats, to findings."""

from collections.abc import Iterable, Iterator
from typing import Literal

from pytest_tokcheck.checkpoint.model import Model
from pytest_tokcheck.conversations.shapes import SHAPES, Shape, implied_by
from pytest_tokcheck.core.display import excerpt, listing
from pytest_tokcheck.core.results import LEVELS, Finding
from pytest_tokcheck.engine.run import Run
from pytest_tokcheck.template.routes import ROUTE_NAMES, SERVERS
from pytest_tokcheck.template.survey import Fault, Law, Survey

_MOST_FOR_A_SHAPE = 9  # messages. A chat that shrinks no further shows a fault of its length.
Topic = Literal["chat", "tools", "calls", "null"]


def findings(model: Model, run: Run, *laws: Law, about: Topic | None = None) -> Iterator[Finding]:
    """`about` shares a law's faults out among several checks, by what the smallest request holds."""
    return findings_in(model.chat.survey, run, *laws, about=about)


def findings_in(survey: Survey, run: Run, *laws: Law, about: Topic | None = None) -> Iterator[Finding]:
    run.batch(survey.trials)
    for law in laws:
        yield from (_finding(fault) for fault in _distinct(survey.faults(law)) if about in (None, _topic(fault)))


def _topic(fault: Fault) -> Topic:
    has = fault.trial.has
    if has("null-content") or has("absent-content"):
        return "null"
    return "calls" if has("call") or has("no-calls") else "tools" if has("tools") or has("empty-tools") else "chat"


def _distinct(faults: Iterable[Fault]) -> Iterator[Fault]:
    reported: list[Fault] = []
    for fault in sorted(faults, key=lambda fault: (LEVELS.index(fault.level), "transformers" not in fault.routes)):
        if not any(_is_a_case_of(fault, earlier) for earlier in reported):
            reported.append(fault)
            yield fault


def _is_a_case_of(fault: Fault, earlier: Fault) -> bool:
    """A crash in one place is one fault. So is what a shape shows, in any order of turns and on any route."""
    breach = fault.breach
    if _needs_length(fault) and _needs_length(earlier) and breach.effect == earlier.breach.effect:
        return True
    if (breach.kind, breach.detail) != (earlier.breach.kind, earlier.breach.detail):
        return False
    needed = set(needed_shapes(earlier))
    if breach.effect == "refuses":  # Each is a row of the table of shapes.
        return bool(needed) and needed <= fault.shapes
    chosen = {shape for shape in needed if shape.dimension}
    has_its_shapes = (bool(chosen) and chosen <= fault.shapes) or not needed
    is_ordinary = all(shape.most == "fail" for shape in fault.shapes)
    if "transformers" not in fault.routes and all(s.most == "fail" for s in needed_shapes(fault)):
        return all(shape.is_spelling or shape.needs == "parts" for shape in chosen)  # as the servers spell it
    has_its_place = is_ordinary and fault.line == earlier.line and (fault.line or 0) > 1 and not breach.effect
    return bool(breach.detail) or "transformers" not in fault.routes or has_its_shapes or has_its_place


def _needs_length(fault: Fault) -> bool:
    return len(fault.trial.chat.messages) > _MOST_FOR_A_SHAPE


def needed_shapes(fault: Fault) -> list[Shape]:
    """What a request must have to show the fault: its rarest shapes, less what they or the fault itself imply."""
    if _needs_length(fault) and fault.level == "fail":
        return [SHAPES["long-chat"]]
    if fault.breach.needs not in ("", *fault.trial.survey.features):
        return []  # It lacks the whole feature.
    words = {*fault.breach.kind.split("-"), fault.breach.needs}
    shapes = [shape for shape in fault.shapes if shape.dimension != "route"]
    implied = frozenset().union(*(implied_by(shape.implies) for shape in shapes))
    shapes = [shape for shape in shapes if shape not in implied and shape.name not in words]
    shapes = [shape for shape in shapes if not fault.breach.kind.startswith(f"{shape.name}-")]
    features = fault.trial.survey.features
    rare = [shape for shape in shapes if shape.most != "fail" or shape.needs not in ("", *features)]
    if "call" in words or "result" in words or len(shapes) > 1:
        shapes = [shape for shape in shapes if shape.name not in ("tools", "call", "reply")] or shapes * (
            "call" not in words
        )
    order = list(SHAPES)
    return sorted(
        rare or shapes, key=lambda shape: (order.index(shape.name) if shape.name in order else len(order), shape.name)
    )


def _finding(fault: Fault) -> Finding:
    breach, trial, shapes = fault.breach, fault.trial, needed_shapes(fault)
    template = trial.format.template
    phrase = " and ".join(shape.phrase for shape in shapes)
    servers = " and ".join(ROUTE_NAMES[route] for route in fault.routes if route in SERVERS)
    only_servers = "transformers" not in fault.routes
    where = f"{template}, line {fault.line}" if fault.line else str(template)
    instead = listing(dict.fromkeys(shape.instead for shape in shapes if shape.instead), 2)
    instead = instead or next(
        (s.instead for s in fault.shapes if s.name in (*breach.kind.split("-"), breach.needs)), ""
    )
    advice = instead if fault.level == "note" and instead else f"in {template}, {breach.fix}"
    at = len(trial.text) if breach.at is None else breach.at
    return Finding(
        fault.level,
        breach.summary
        + (f", in a chat with {phrase}" if phrase else "")
        + (f", on {servers}." if only_servers else "."),
        key=" ".join([breach.kind, *(shape.name for shape in shapes), *["on servers"] * only_servers]),
        input=str(breach.shown_by or trial.chat),
        request=template.request(breach.shown_by or trial.chat, trial.route),
        expected=breach.expected,
        actual=breach.actual or excerpt(trial.text, at, 160),
        labels=("chat", "expected", "error" if trial.error else "prompt"),
        cause=f"In {where}: {breach.harm}{_routes(fault, servers)}",
        fix=breach.fix if fault.level == "note" and not breach.effect else advice,
        file=template.file,
        line=template.line_in_file(trial.chat, fault.line),
        shape=(phrase or _subject(fault)) if breach.effect else None,
        effect=breach.effect or None,
    )


def _subject(fault: Fault) -> str | None:
    named = (shape for shape in fault.trial.shapes if shape.name in (*fault.breach.kind.split("-"), fault.breach.needs))
    return min((shape.phrase for shape in named), default=None) if fault.level == "note" else None


def _routes(fault: Fault, servers: str) -> str:
    if "transformers" not in fault.routes:
        return f"\nIt needs the conversions of {servers}, which come before apply_chat_template."
    if not servers:
        return "\nvLLM and SGLang convert the request, which hides this. apply_chat_template does not."
    in_parts = (
        any(shape.needs == "parts" for shape in fault.shapes)
        and fault.trial.format.template.syntax.traits.parts_in_vllm
    )
    return "\nvLLM gives this template every message as a list of parts." if in_parts and "vllm" in fault.routes else ""
