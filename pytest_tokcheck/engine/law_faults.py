"""From the counterexamples of laws to one fault for each cause."""

from collections.abc import Iterable
from dataclasses import replace

from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.clients import FOR_CLIENTS, REWRITABLE
from pytest_tokcheck.conversations.shapes import SHAPES, Shape, implied_by
from pytest_tokcheck.conversations.values import in_plain_words, without_sentinels
from pytest_tokcheck.core.display import excerpt, listing
from pytest_tokcheck.core.results import LEVELS, slug
from pytest_tokcheck.faults import Fault
from pytest_tokcheck.prompts.counterexamples import Counterexample, identity
from pytest_tokcheck.prompts.rendering import Rendering
from pytest_tokcheck.prompts.routes import ROUTE_NAMES, SERVERS
from pytest_tokcheck.template.jinja import Template

_MOST_FOR_A_SHAPE = 9  # messages. A chat that shrinks no further shows a fault of its length.
_UNCONVERTED = ("transformers", "transformers-4", "llamacpp", "ollama", "tgi")


def faults_of(of_each_law: Iterable[list[Counterexample]], key_suffix: str = "") -> list[Fault]:
    causes: list[list[Counterexample]] = []
    further_keys: dict[int, list[str]] = {}
    for found in of_each_law:
        reported: list[Counterexample] = []
        for each in sorted(found, key=lambda each: (LEVELS.index(each.level), each.only_on_servers)):
            if earlier := next((earlier for earlier in reported if _is_a_case_of(each, earlier)), None):
                # A release that ranked the shapes differently printed that key for it.
                further_keys.setdefault(id(earlier), []).extend([_key(each)] if earlier.level != "fail" else [])
                continue
            reported.append(each)
            if cause := next((cause for cause in causes if _has_the_same_cause(each, cause[0])), None):
                cause.append(each)
            else:
                causes.append([each])
    return [_fault(cause, further_keys.get(id(cause[0]), []), key_suffix) for cause in causes]


def _is_a_case_of(found: Counterexample, earlier: Counterexample) -> bool:
    """A crash in one place is one fault. So is what a shape shows, in any order of turns and on any route."""
    effect = found.fault.kind.effect
    if _needs_length(found) and _needs_length(earlier) and effect == earlier.fault.kind.effect:
        return True
    if identity(found.fault) != identity(earlier.fault):
        return False
    needed = set(needed_shapes(earlier))
    if effect == "refuses":  # Each is a row of the table of shapes.
        return bool(needed) and needed <= found.shapes
    chosen = {shape for shape in needed if shape.dimension}
    if found.only_on_servers and all(shape.most == "fail" for shape in needed_shapes(found)):
        return all(shape.is_spelling or shape.needs == "parts" for shape in chosen)  # as the servers spell it
    if found.fault.place or found.only_on_servers or not needed or (chosen and chosen <= found.shapes):
        return True
    is_ordinary = all(shape.most == "fail" for shape in found.shapes)
    return is_ordinary and not effect and _is_on_the_same_line(found, earlier)


def _is_on_the_same_line(first: Counterexample, second: Counterexample) -> bool:
    return first.line == second.line and (first.line or 0) > 1  # Many templates are one line.


def _has_the_same_cause(found: Counterexample, first: Counterexample) -> bool:
    """Warnings only: each failure keeps a key of its own."""
    if (found.level, first.level) != ("warn", "warn") or _runtimes(found) != _runtimes(first):
        return False
    if found.fault.kind.family and found.fault.kind.family == first.fault.kind.family:
        return True
    if identity(found.fault) != identity(first.fault):
        shapes = needed_shapes(found)
        return any(shape.dimension for shape in shapes) and shapes == needed_shapes(first)
    dimensions = [{shape.needs or shape.dimension for shape in needed_shapes(each)} for each in (found, first)]
    return _is_on_the_same_line(found, first) or dimensions[0] == dimensions[1]


def _needs_length(found: Counterexample) -> bool:
    return len(found.case.chat.messages) > _MOST_FOR_A_SHAPE


def _goes_without_saying(fault: Fault) -> set[str]:
    """The shapes that its key names already."""
    words = fault.key.split("-")
    return {*words, "-".join(words[:2]), fault.needs}


def needed_shapes(found: Counterexample) -> list[Shape]:
    """What a request must have to show the fault: its rarest shapes, less what they or the fault itself imply."""
    cases, said = found.case.cases, _goes_without_saying(found.fault)
    if _needs_length(found) and found.level == "fail":
        return [SHAPES["long-chat"]]
    if cases.lacks(found.fault.needs):
        return []
    implied = frozenset().union(*(implied_by(shape.implies) for shape in found.shapes))
    shapes = [shape for shape in found.shapes - implied if shape.dimension != "route" and shape.name not in said]
    rare = [shape for shape in shapes if shape.most != "fail" or cases.lacks(shape.needs)]
    if rare and found.fault.kind.effect == "refuses":
        rare += [shape for shape in shapes if shape.dimension not in ("", "tools") and shape not in rare]
    telling = [shape for shape in shapes if shape.name not in ("tools", "call", "reply")]
    if "call" in said or (telling and ("result" in said or len(shapes) > 1)):
        shapes = telling
    order = list(SHAPES)
    return sorted(rare or shapes, key=lambda s: (order.index(s.name) if s.name in order else len(order), s.name))


def _key_suffix(found: Counterexample) -> str:
    names = [shape.name for shape in needed_shapes(found)]
    return " ".join([*names, "on servers"] if found.only_on_servers else names)


def _key(found: Counterexample) -> str:
    return slug(f"{found.fault.key} {_key_suffix(found)}")


def _phrase(found: Counterexample) -> str:
    return " and ".join(shape.phrase for shape in needed_shapes(found))


def _runtimes(found: Counterexample) -> tuple[str, ...]:
    if found.only_on_servers:
        return found.routes
    return found.case.format.renderer.runtimes or (_UNCONVERTED if found.is_hidden_by_servers else ())


def _fault(cause: list[Counterexample], further_keys: list[str], key_suffix: str) -> Fault:
    found = cause[0]
    fault, case, renderer = found.fault, found.case, found.case.format.renderer
    fault = replace(fault, fields={"renderer": renderer.subject, **fault.fields})
    keys = tuple(dict.fromkeys(slug(f"{_key(each)} {key_suffix}") for each in cause))
    old_keys = [slug(f"{key} {_key_suffix(found)}") for key in fault.accepted_as]
    chat, shown = _as_shown(found)
    where = f"{renderer}, line {found.line}" if found.line else renderer
    shows_the_error = case.error and case.error.message[:160] not in fault.text("cause")
    return replace(
        fault,
        level=found.level,
        runtimes=_runtimes(found),
        only_when=_only_when(cause),
        key_suffix=f"{'in several shapes' if keys[1:] else _key_suffix(found)} {key_suffix}",
        covers=keys if keys[1:] else (),
        accepted_as=() if keys[1:] or key_suffix else (*old_keys, *further_keys),
        chat=chat,
        request=renderer.request(chat, case.route),
        expected=shown["expected"],
        actual=shown["actual"],
        labels=(
            "chat",
            "missing" if fault.kind.effect == "drops" else "expected",
            "prompt" if not case.error else "error" if shows_the_error else "",
        ),
        cause=f"In {where}: {fault.text('cause')}{_routes(found)}{_also(cause)}",
        fix=_fix(found, fault),
        file=renderer.file,
        line=renderer.line_in_file(case.chat, found.line),
        source=renderer.quote_line(case.chat, found.line),
        shape=(_phrase(found) or _subject(found)) if fault.kind.effect and not key_suffix else None,
    )


def _only_when(cause: list[Counterexample]) -> str:
    phrases = list(dict.fromkeys(_phrase(each) for each in cause if each.fault.key == cause[0].fault.key))
    phrases = list(filter(None, phrases))
    said = [f"in a chat with {'; or '.join(phrases)}"] if phrases else []
    if phrases and not _phrase(cause[0]):
        said = [f"and more in a chat with {'; or '.join(phrases)}"]
    if cause[0].only_on_servers:
        said.append(f"on {_servers(cause[0])}")
    return ", ".join(said)


def _also(cause: list[Counterexample]) -> str:
    """What else the same cause does."""
    others = [each for each in cause if each.fault.key != cause[0].fault.key]
    said = []
    for key in dict.fromkeys(each.fault.key for each in others):
        alike = [each for each in others if each.fault.key == key]
        summary = alike[0].fault.kind.summary.format(renderer="It", **alike[0].fault.fields).removesuffix(".")
        said.append(", ".join(filter(None, (summary, _only_when(alike)))))
    return "".join(f"\nAlso: {each}." for each in said)


def _as_shown(found: Counterexample) -> tuple[Chat, dict[str, str]]:
    """The chat and the evidence, without sentinels if the chat then renders alike."""
    fault, case = found.fault, found.case
    chat = fault.chat or case.chat
    text, at = case.text, len(case.text) if fault.at is None else fault.at
    marked = Rendering(case.format, chat, case.route) if fault.chat else case
    plain = Rendering(case.format, in_plain_words(chat), case.route)
    if plain.text != without_sentinels(marked.text) or type(plain.error) is not type(marked.error):
        return chat, {"expected": fault.expected, "actual": fault.actual or excerpt(text, at, 160)}
    actual = without_sentinels(fault.actual) or excerpt(without_sentinels(text), len(without_sentinels(text[:at])), 160)
    return plain.chat, {"expected": without_sentinels(fault.expected), "actual": actual}


def _fix(found: Counterexample, fault: Fault) -> str:
    """A note says how to call the model, and the others how to mend it."""
    if found.level == "note" and not fault.kind.effect:
        return fault.text("fix")
    said = _goes_without_saying(found.fault)
    instead = listing(dict.fromkeys(shape.instead for shape in needed_shapes(found) if shape.instead), 2)
    instead = instead or min((shape.instead for shape in found.shapes if shape.name in said), default="")
    if found.level == "note" and instead:
        return f"{instead}, or {FOR_CLIENTS}" if _can_be_rewritten(found) else instead
    by_hand = f"in {found.case.format.renderer}, {fault.text('fix')}"
    return f"{FOR_CLIENTS}; or {by_hand}" if _can_be_rewritten(found) else by_hand


def _can_be_rewritten(found: Counterexample) -> bool:
    """A prelude helps where a request is not taken, and leaves alone each prompt that holds all of its texts."""
    case, rare = found.case, {shape.name for shape in found.shapes if shape.most != "fail"}
    is_not_taken = case.error or case.has_parts_as_python or found.fault.kind.effect == "drops"
    return bool(is_not_taken and rare and rare <= REWRITABLE and isinstance(case.format.renderer, Template))


def _subject(found: Counterexample) -> str | None:
    named = (shape.phrase for shape in found.case.shapes if shape.name in _goes_without_saying(found.fault))
    return min(named, default=None) if found.level == "note" else None


def _servers(found: Counterexample) -> str:
    return " and ".join(ROUTE_NAMES[route] for route in found.routes if route in SERVERS)


def _routes(found: Counterexample) -> str:
    if found.only_on_servers:
        return f" It needs the conversions of {_servers(found)}, which come before apply_chat_template."
    if found.is_hidden_by_servers:
        return " vLLM and SGLang convert the request, which hides this. apply_chat_template does not."
    has_parts = any(shape.needs == "parts" for shape in found.shapes)
    if has_parts and "vllm" in found.routes and found.case.format.renderer.source.traits.parts_in_vllm:
        return " vLLM gives this template every message as a list of parts."
    return ""
