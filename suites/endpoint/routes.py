"""The laws of prompts, on each of a server's routes for agents."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from typing import Any

from pytest_tokcheck.conversations import specs
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.grammar import ChatSpec, build
from pytest_tokcheck.conversations.shapes import SHAPES, Shape, implied_by
from pytest_tokcheck.conversations.values import NAMES, Value, in_plain_words, values_of, without_sentinels
from pytest_tokcheck.core.display import contrast, count, excerpt, listing
from pytest_tokcheck.core.errors import Skip
from pytest_tokcheck.core.results import LEVELS, Level
from pytest_tokcheck.endpoints.protocol import Rejected, Request
from pytest_tokcheck.endpoints.routes import ServerRoute, lacking_routes, routes_of
from pytest_tokcheck.endpoints.session import Server
from pytest_tokcheck.engine.kit import Case, Fault, Kinds, Model, Need, Run, check
from pytest_tokcheck.engine.laws import LAWS
from pytest_tokcheck.prompts.cases import Cases, Sizes

from . import on_server
from .route_features import across_routes, feature_faults, on_route

# Each holds few shapes, and the simplest come first. Results have no names, as clients send them.
_CHATS = (
    *("U", "SU", "SSU", "DU", "UU", "SUS", "UAU", "U user-parts", "UAU reasoning"),
    *("U tools", "U tools nested-schema", "U tools object-items", "U tools $ref", "U tools anyOf", "U tools default"),
    *("UCT", "UCTU", "UCT two-calls", "UCT text-and-call"),
    *("UCT reasoning", "UCT reasoning-field", "UCT null-content", "UCT result-parts"),
    *("UCT number-arguments", "UCT quoted-argument"),
)
_MOST_SHRINKS = 4  # requests for one fault
_PARTS = {"system": "a system message", "developer": "a developer message", "user": "a user message"}
_PARTS |= {"assistant": "a reply's text", "tool": "a tool result", "reasoning": "reasoning"}
_PARTS |= {"argument": "a tool call", "description": "a tool"}
_PARTS |= dict.fromkeys(("schema", "parameter"), "a part of a tool's schema")
_SEEN_ON_THE_CHAT_ROUTE = (
    "endpoint.agent-prompt/{part}-lost",
    "endpoint.agent-prompt/{part}-refused",
    "endpoint.chat-prompt/builds-a-different-prompt",
)
_SILENT = "It takes the request without an error, and the model never sees that."

ROUTES = Kinds("endpoint.routes")
REFUSES = ROUTES.fail("{api}-refuses", "{route} refuses a request.", "{why}")
LOSES = ROUTES.fail("{api}-loses-{what}", "{route} loses {what}.", _SILENT)
BREAKS_A_LAW = ROUTES.fail("{api}-{law}", "{said}", "{why}")
REORDERS = ROUTES.warn(
    "{api}-reorders",
    "{route} puts the user's text before the tool result that it follows.",
    "The prompt is the one that the chat route builds for the other order, so the call is not followed by its result.",
)
OTHER_PROMPT = ROUTES.note(
    "{api}-other-prompt", "{route} builds another prompt than the chat route, and loses nothing."
)
UNSEEN = ROUTES.note(
    "order-unseen",
    "{paths} showed only counts of tokens, so the order of a prompt's parts was not seen there.",
    fix="to see it, use a route or a server that returns its prompt",
)
ABSENT = ROUTES.note("absent", "The server has no {paths}.", fix="use a client that speaks another API")


@check("endpoint.routes", Need.ENDPOINT, Need.GENERATIVE)
@on_server
def routes(model: Model, run: Run, server: Server) -> Iterator[Fault]:
    """On /v1/chat/completions, /v1/messages and /v1/responses, a conversation reaches the prompt whole, and alike.

    Each route gets up to 25 generated chats. Where it shows its prompt, the laws of templates judge that. Where it
    shows only a count, a text is made longer to see whether it arrives, and llama.cpp's prefix cache shows the order.
    What the local template does too is left to the template suite.

    Example: on /v1/messages, llama.cpp puts the user's text before the tool result that came first.

    Fix: use another route, and report it to the server's makers with the finding's `curl` line.
    """
    present, known = routes_of(server), list[tuple[ServerRoute, ChatSpec, Fault]]()
    if not present[0].see(build(ChatSpec("U"))).prompt_length:
        raise Skip("the server shows neither the prompt nor a count of its tokens")
    judges = [_Judge(model, route, present[0]) for route in present]
    found = []
    for spec, judge in product(run.each(_specs(model, present[0])), judges):
        for fault in judge.faults(spec):
            # The chat route stands for the others where they do the same.
            alike = (judge.route,) if fault.fields.get("what") == "reasoning" else (judge.route, present[0])
            twins = (earlier for route, earlier, each in known if _same(fault, each) and route in alike)
            if not any(earlier.shapes <= spec.shapes or fault.kind is OTHER_PROMPT for earlier in twins):
                known.append((judge.route, *judge.shrunk(spec, fault)))
                found.append(_worded(*known[-1]))
    yield from across_routes([*found, *(fault for route in present for fault in feature_faults(route, present[0]))])
    if unseen := [judge.route.path for judge in judges if not judge.has_seen_order]:
        yield UNSEEN(paths=" and ".join(unseen))
    if absent := lacking_routes(server):
        yield ABSENT(paths=" and no ".join(absent))


def _same(first: Fault, second: Fault) -> bool:
    return first.kind is second.kind and all(first.fields.get(key) == second.fields.get(key) for key in ("what", "law"))


def _specs(model: Model, first: ServerRoute) -> Iterator[ChatSpec]:
    takes_tools = not model.chat.exists or "tools" in model.chat.format.features
    try:
        takes_tools = takes_tools and bool(first.see(build(ChatSpec.of("U", [SHAPES["tools"]]))))
    except Rejected as refusal:  # endpoint.tool-calls says what is not set up.
        takes_tools = "tool" not in refusal.detail.lower() and "jinja" not in refusal.detail.lower()
        takes_tools |= "template" in refusal.detail.lower()
    for turns, *names in map(str.split, _CHATS):
        names += ["tools", "unnamed-result"] * ("C" in turns)
        if takes_tools or "tools" not in names:
            yield ChatSpec.of(turns, map(SHAPES.__getitem__, names))


class _Judge:
    def __init__(self, model: Model, route: ServerRoute, first: ServerRoute) -> None:
        self.route, self._first = route, first
        self._local = model.chat.cases if model.chat.exists else None
        self.has_seen_order = False

    def faults(self, spec: ChatSpec) -> list[Fault]:
        if self.route.api != "chat" and {SHAPES["reasoning-field"], SHAPES["null-content"]} & spec.chosen:
            return []  # These APIs have one spelling.
        chat, local = build(spec), self._as_served(spec)
        if self._local and not local:
            return []
        try:
            seen = self.route.see(chat)
        except Rejected as refusal:
            why = "The local template renders it." if local else "It is a request that agent clients send."
            return [REFUSES(why=why, actual=refusal.said, labels=("chat", "", "error"))]
        self.has_seen_order |= bool(seen.prompt_text)
        found = self._by_the_laws(spec, local) if seen.prompt_text and local else []
        return found or self._losses(chat, local) or list(self._against_the_chat_route(spec, chat))

    def _as_served(self, spec: ChatSpec) -> list[Case]:
        """The local template's prompts, with each runtime's conversions."""
        if not self._local:
            return []
        case = self._local.of(spec)
        return [each for each in map(case.on_route, self._local.format.renderer.routes) if not each.error]

    def _by_the_laws(self, spec: ChatSpec, local: list[Case]) -> list[Fault]:
        """Of what they find, the ways in which a value arrives changed. Losses are told alike on every route."""
        cases = Cases(replace(local[0].format, renderer=self.route), (), Sizes(0, 0), 0)
        case, found = cases.of(spec), []
        for law in dict.fromkeys(entry.law for entry in LAWS if cases.format.unknown.keys().isdisjoint(entry.needs)):
            own = {fault.kind for each in local for fault in law(each)}
            for fault in law(case):
                if fault.kind.effect == "garbles" and fault.kind not in own and fault.level != "note":
                    fault = replace(fault, fields={"renderer": self.route.subject, **fault.fields})
                    said, why = fault.text("summary"), fault.text("cause")
                    said = said if said.startswith("On ") else f"On {self.route.path}: {said}"
                    shown = excerpt(
                        without_sentinels(case.text), len(without_sentinels(case.text[: fault.at or 0])), 140
                    )
                    evidence: dict[str, Any] = {"actual": shown, "labels": ("chat", "", "prompt")}
                    found.append(
                        BREAKS_A_LAW(law=fault.key, said=said, why=why[0].upper() + why[1:], level="warn", **evidence)
                    )
        return found[:1]

    def _losses(self, chat: Chat, local: list[Case]) -> list[Fault]:
        values = {value.mark: value for value in values_of(chat) if self._is_due(value, chat, local)}
        has_reasoning = any(
            value.kind == "reasoning" for value in values.values()
        )  # Each API has its own place for it.
        if self.route is not self._first and not has_reasoning:
            with suppress(Rejected):
                if self.route.see(chat).prompt_length == self._first.see(chat).prompt_length:
                    return []
        lost = [values[mark] for mark in self.route.lost(chat, values)]
        if not local and self.route is not self._first:  # Only the chat route tells what the template wants.
            lost = [each for each in lost if not self._first.lost(chat, [each.mark])]
        parts = dict.fromkeys(_part_of(value, chat) for value in lost)
        return [
            LOSES(what=_PARTS[part], level="warn" if part in ("reasoning", "assistant") else "fail") for part in parts
        ][:1]

    def _is_due(self, value: Value, chat: Chat, local: list[Case]) -> bool:
        if value.kind in NAMES and not (value.kind == "parameter" and "_inner" in value.text):
            return False
        if not value.mark.startswith("zq"):
            return False
        if local:
            return not any(case.is_lost(value) for case in local)
        return value.kind in ("text", "argument", "description") or self.route is not self._first

    def _against_the_chat_route(self, spec: ChatSpec, chat: Chat) -> Iterator[Fault]:
        route, first = self.route, self._first
        if route is first or (route.api == "messages" and spec.turns.startswith(("SS", "D"))):
            return  # That API has one place for instructions.
        try:
            ours, theirs = route.see(chat), first.see(chat)
        except Rejected:
            return
        has_texts = bool(ours.prompt_text and theirs.prompt_text)
        if has_texts and ours.prompt_text == theirs.prompt_text:
            return
        if ours.prompt_length == theirs.prompt_length and (ours.cached or 0) >= ours.prompt_length - 1:
            self.has_seen_order = True
            return
        if spec.turns.endswith("TU") and self._reorders(chat, ours.prompt_text):
            yield REORDERS()
        elif has_texts or ours.prompt_length != theirs.prompt_length:
            sides = contrast(*(without_sentinels(each.prompt_text or "") for each in (theirs, ours)))
            expected, actual = sides if has_texts else (count(each.prompt_length, "token") for each in (theirs, ours))
            yield OTHER_PROMPT(expected=expected, actual=actual, labels=("chat", first.path, route.path))

    def _reorders(self, chat: Chat, text: str | None) -> bool:
        *earlier, result, question = chat.messages
        if text:
            marks = (value.mark for value in values_of(chat) if value.message >= len(earlier))
            places = [text.lower().find(mark) for mark in marks]
            return places != sorted(places)
        with suppress(Rejected):
            return self.route.has_prompt_of(self._first, chat, replace(chat, messages=[*earlier, question, result]))
        return False

    def shrunk(self, spec: ChatSpec, fault: Fault) -> tuple[ChatSpec, Fault]:
        smaller = (each for each in specs.smaller(spec) if _is_as_clients_send(each))
        for candidate in islice(smaller, _MOST_SHRINKS * (fault.level != "note" and fault.kind is not REORDERS)):
            if again := next((each for each in self.faults(candidate) if _same(each, fault)), None):
                return self.shrunk(candidate, again)
        return spec, fault


def _is_as_clients_send(spec: ChatSpec) -> bool:
    has_its_tools = "C" not in spec.turns or spec.chosen >= {SHAPES["tools"], SHAPES["unnamed-result"]}
    return has_its_tools and spec.turns[-1] not in "AC" and all(shape.most != "note" for shape in spec.shapes)


def _part_of(value: Value, chat: Chat) -> str:
    return str(chat.messages[value.message]["role"]) if value.kind == "text" else value.kind


def _telling_shapes(spec: ChatSpec) -> list[Shape]:
    implied = frozenset().union(*(implied_by(shape.implies) for shape in spec.shapes))
    shapes = spec.shapes - implied - {SHAPES["unnamed-result"]}
    rare = [shape for shape in shapes if shape.most != "fail" or shape.dimension not in ("", "tools")]
    return sorted(rare or shapes, key=lambda shape: shape.name)


def _worded(route: ServerRoute, spec: ChatSpec, fault: Fault) -> Fault:
    shapes, chat = _telling_shapes(spec), build(spec)
    is_said = fault.kind in (REORDERS, OTHER_PROMPT) or [shape.phrase for shape in shapes] == [fault.fields.get("what")]
    levels: list[Level] = [fault.level, *(shape.most for shape in shapes)]
    return on_route(
        route,
        replace(
            fault,
            level=max(levels, key=LEVELS.index),
            only_when="" if is_said or not shapes else f"in a chat with {listing(shape.phrase for shape in shapes)}",
            key_suffix="" if is_said else " ".join(shape.name for shape in shapes),
            input=str(in_plain_words(chat)),
            labels=("chat", *fault.labels[1:]),
            same_as=_SEEN_ON_THE_CHAT_ROUTE if route.api == "chat" else (),
        ),
        Request(chat, 1),
    )
