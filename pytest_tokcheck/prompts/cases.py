"""The generated chats of one renderer, each rendered once for all laws."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from pytest_tokcheck.conversations import specs
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.grammar import THINK_TAGS, ChatSpec, build
from pytest_tokcheck.conversations.shapes import SHAPES, Shape, implied_by
from pytest_tokcheck.conversations.values import with_sentinels
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.results import LEVELS, Level
from pytest_tokcheck.faults import Fault
from pytest_tokcheck.prompts.chat_format import ChatFormat
from pytest_tokcheck.prompts.rendering import Rendering
from pytest_tokcheck.prompts.routes import ROUTE_NAMES, SERVERS, Route

ROUTE_SHAPES = {
    route: Shape(route, ROUTE_NAMES[route], route, turns="U SU UA SUAU UCT SUCTAU", dimension="route")
    for route in SERVERS
}
_ALONE = ("phrase", "role", "own")  # dimensions that are not combined with others
# What a template must take for a kind of part to be tried at all.
_MEDIUM_NEEDS = {"image_url": "image", "input_audio": "audio"}
_LEAST_RANDOM = 100
# In the order of shapes, each feature's plainest. A template without the feature is tried on no other.
_PLAINEST = {shape.needs: shape for shape in reversed(SHAPES.values())} | {"calls": SHAPES["result"]}


class Sizes(NamedTuple):
    conversations: int  # Random ones fill up to this.
    long_chat: int  # its questions
    pairs: bool = True  # whether shapes are combined at all


class Case(Rendering):
    """The rendering of a generated chat."""

    def __init__(self, cases: "Cases", spec: ChatSpec) -> None:
        self.cases = cases
        self.spec = spec
        self.dimensions = {shape.dimension: shape for shape in spec.chosen}  # of the request, so not its route
        self.is_single = False  # Laws that render a second chat try only the singles, and what those shrink to.
        route: Route = self.dimensions.pop("route").value if "route" in self.dimensions else "transformers"
        super().__init__(cases.format, build(spec, cases.format.think_tags or THINK_TAGS), route)

    @lazy
    def shapes(self) -> frozenset[Shape]:
        return self.spec.shapes

    def has(self, name: str) -> bool:
        return SHAPES[name] in self.shapes

    def without(self, shape: Shape) -> "Case":
        return self.cases.of(ChatSpec(self.spec.turns, self.spec.chosen - {shape}))

    def on_route(self, route: Route) -> "Case":
        rest = [shape for shape in self.spec.chosen if shape.dimension != "route"]
        other = self.cases.of(ChatSpec.of(self.spec.turns, [*rest, ROUTE_SHAPES[route]] if route in SERVERS else rest))
        other.is_single |= self.is_single
        return other

    def varied(self, **changes: Any) -> Rendering:
        return Rendering(self.format, replace(self.chat, **changes), self.route)

    def smaller(self) -> Iterator["Case"]:
        candidates: Iterable[ChatSpec] = specs.smaller(self.spec)
        if own := self.dimensions.get("own"):
            candidates = map(_spec_of_own, _without_a_part(own.value))
        for smaller in map(self.cases.of, candidates):
            smaller.is_single |= self.is_single
            yield smaller

    @property
    def has_plain_frame(self) -> bool:
        """Whether all that is no value was written by the renderer, for the usual roles."""
        is_unusual = "phrase" in self.dimensions or "role" in self.dimensions or self.has_parts_as_python
        return self.is_faithful and not is_unusual


class Cases:
    def __init__(
        self, chat_format: ChatFormat, own: Sequence[Chat], sizes: Sizes, seed: int, media: Iterable[str] = ()
    ) -> None:
        """`own` are the user's chats. `media` is what the model takes, whatever its template does."""
        self.format = chat_format
        self.media = frozenset(media)
        self.features = chat_format.features | self.media
        self._own = own
        self._sizes = sizes
        self._seed = seed
        self._made: dict[ChatSpec, Case] = {}
        self.searched: dict[Callable[[Case], Iterable[Fault]], Any] = {}  # the counterexamples of each law

    def of(self, spec: ChatSpec) -> Case:
        if spec not in self._made:
            self._made[spec] = Case(self, spec)
        return self._made[spec]

    def lacks(self, feature: str) -> bool:
        return bool(feature) and feature not in self.features

    def level_of(self, shapes: Iterable[Shape]) -> Level:
        """The worst that a fault can be which needs all of them."""
        levels = ("note" if self.lacks(shape.needs) else shape.most for shape in shapes)
        return max(levels, key=LEVELS.index, default="fail")

    @lazy
    def own_shapes(self) -> list[Shape]:
        return self.format.renderer.own_shapes()

    @lazy
    def singles(self) -> list[Case]:
        """Each shape alone. The ordinary ones come first, so that a fault is put down to them where they show it."""
        every = map(self._completed, specs.singles([*self.own_shapes, *self._routes], self._sizes.long_chat))
        ordered = sorted(
            filter(self._is_worth_trying, every), key=lambda spec: LEVELS.index(self.level_of(spec.shapes))
        )
        cases = list(map(self.of, (*ordered, *map(_spec_of_own, self._own))))
        for case in cases:
            case.is_single = True
        return cases

    @lazy
    def fixed(self) -> list[Case]:
        """Those that no seed changes: the singles, and each pair of shapes."""
        return list(dict.fromkeys((*self.singles, *self._combined(specs.pairs(self._more, self._usable)))))

    @lazy
    def all(self) -> list[Case]:
        cases = dict.fromkeys(self.fixed)
        wanted = max(self._sizes.conversations, len(cases) + _LEAST_RANDOM) if self._sizes.conversations else 0
        drawn = self._combined(islice(specs.drawn(self._more, self._usable, self._seed), 3 * wanted))
        while len(cases) < wanted and (case := next(drawn, None)):
            cases[case] = None
        return list(cases)

    @lazy
    def finished_replies(self) -> list[Case]:
        """The ordinary chats that end in a reply, and those with reasoning. Each has a last gap."""
        return [
            case
            for case in self.singles
            if not case.chat.add_generation_prompt and case.has_plain_frame and case.gaps
            if (case.gaps[-1].role, case.gaps[-1].next_role) == ("assistant", "")
            if self.level_of(case.shapes - {SHAPES["reasoning"]}) == "fail"
        ]

    def _completed(self, spec: ChatSpec) -> ChatSpec:
        return specs.offering_tools(spec) if self._offers_tools else spec

    @lazy
    def _offers_tools(self) -> bool:
        """Not to a template that crashes on them, where that would cover all that it does with calls."""
        return "tools" in self.features and not self.of(ChatSpec.of("U", [SHAPES["tools"]])).error

    def _combined(self, source: Iterable[ChatSpec]) -> Iterator[Case]:
        if self._sizes.pairs and not self.format.task:
            yield from (self.of(self._completed(spec)) for spec in source)

    def _is_worth_trying(self, spec: ChatSpec) -> bool:
        if self.format.task:
            is_simple = all(shape.dimension == "text" or shape.name in ("image", "audio") for shape in spec.chosen)
            return is_simple and spec.turns in ("U", "SU", "SUAU")
        medium = next((shape.needs for shape in spec.chosen if shape.dimension == "media"), "")
        if self.lacks(_MEDIUM_NEEDS.get(medium, medium)):
            return False
        lacking = [shape for shape in spec.shapes if self.lacks(shape.needs)]
        if not all(shape in implied_by(_PLAINEST[shape.needs].name) for shape in lacking):
            return False
        return not lacking or all(shape in lacking or shape.name == "tools" for shape in spec.chosen)

    @property
    def _routes(self) -> list[Shape]:
        return [shape for route, shape in ROUTE_SHAPES.items() if route in self.format.renderer.routes]

    @property
    def _more(self) -> list[Shape]:
        return [*(shape for shape in self.own_shapes if shape.dimension not in _ALONE), *self._routes]

    @lazy
    def _stoppers(self) -> frozenset[Shape]:
        """The shapes with which no chat renders. In a combination they would cover all the others."""
        tried = frozenset().union(*(case.shapes for case in self.singles))
        return tried.difference(*(case.shapes for case in self.singles if case.error is None))

    def _usable(self, shape: Shape) -> bool:
        return shape.most != "note" and not self.lacks(shape.needs) and shape not in self._stoppers


def _spec_of_own(chat: Chat) -> ChatSpec:
    """Its shapes are not known, so what goes wrong with it alone is a warning."""
    shape = Shape("your-chat", "your own messages", chat, dimension="own", edit=lambda _: with_sentinels(chat))
    return ChatSpec.of("U", [shape])


def _without_a_part(chat: Chat) -> Iterator[Chat]:
    """Whole exchanges go, so that the turns that are left follow each other as they did."""
    messages, tools = list(chat.messages), list(chat.tools or ())
    for start, first in enumerate(messages):
        end = next((n for n in range(start + 1, len(messages)) if messages[n]["role"] == first["role"]), None)
        if end is not None:
            yield replace(chat, messages=messages[:start] + messages[end:])
    yield from (replace(chat, tools=tools[:n] + tools[n + 1 :]) for n in range(len(tools) if tools[1:] else 0))
