"""Try a law on generated chats, and shrink each breach of it to the smallest request that shows it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple

from pytest_tokcheck.conversations import recipes
from pytest_tokcheck.conversations.chat import Chat
from pytest_tokcheck.conversations.grammar import THINK_TAGS, Recipe, build
from pytest_tokcheck.conversations.leaves import with_sentinels
from pytest_tokcheck.conversations.shapes import SHAPES, Shape, implied_by
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.core.results import LEVELS, Level
from pytest_tokcheck.template.case import Case
from pytest_tokcheck.template.derived import derived_shapes
from pytest_tokcheck.template.format import Format
from pytest_tokcheck.template.routes import ROUTE_NAMES, SERVERS, Route
from pytest_tokcheck.template.sandbox import Runaway

Effect = Literal["", "refuses", "drops", "garbles", "crashes"]
ROUTE_SHAPES = {
    route: Shape(route, ROUTE_NAMES[route], route, turns="U SU UA SUAU UCT SUCTAU", dimension="route")
    for route in SERVERS
}
_ALONE = ("phrase", "role", "own")  # dimensions that are not combined with others
# What a template must take for a kind of part to be tried at all.
_MEDIUM_NEEDS = {"image_url": "image", "input_audio": "audio"}
_MOST_SHRINKS = 200  # for one law
_LEAST_RANDOM = 100
# In the order of shapes, each feature's plainest. A template without the feature is tried on no other.
_PLAINEST = {shape.needs: shape for shape in reversed(SHAPES.values())} | {"calls": SHAPES["result"]}


class Sizes(NamedTuple):
    conversations: int  # Random ones fill up to this.
    long_chat: int  # its questions


class Breach(NamedTuple):
    """One way in which one prompt breaks a law."""

    kind: str  # in the key
    summary: str  # without its full stop, since the shapes that it needs may follow
    harm: str
    fix: str
    effect: Effect = ""
    most: Level = "fail"
    needs: str = ""  # the feature without which it is a note
    at: int | None = None  # in the prompt
    expected: str = ""
    actual: str = ""  # where that is not the prompt
    # Breaches of one kind with the same detail, such as a line, are one fault whatever the request.
    detail: str = ""
    shown_by: Chat | None = None  # where that is a variation of the law's own


class Trial(Case):
    """A case that was built from a recipe."""

    def __init__(self, survey: "Survey", recipe: Recipe) -> None:
        self.survey = survey
        self.format = survey.format
        self.recipe = recipe
        self.dimensions = {shape.dimension: shape for shape in recipe.chosen}  # of the request, so not its route
        self.is_single = False  # Laws that render a second chat try only the singles, and what those shrink to.
        route: Route = self.dimensions.pop("route").value if "route" in self.dimensions else "transformers"
        super().__init__(survey.format.template, build(recipe, survey.format.think_tags or THINK_TAGS), route)

    @lazy
    def shapes(self) -> frozenset[Shape]:
        return self.recipe.shapes

    def has(self, name: str) -> bool:
        return SHAPES[name] in self.shapes

    def without(self, shape: Shape) -> "Trial":
        return self.survey.trial(Recipe(self.recipe.turns, self.recipe.chosen - {shape}))

    def varied(self, **changes: object) -> Case:
        return Case(self.format.template, replace(self.chat, **changes), self.route)  # type: ignore[arg-type]

    @property
    def has_plain_frame(self) -> bool:
        """Whether all that is no leaf was written by the template, for the usual roles."""
        is_unusual = "phrase" in self.dimensions or "role" in self.dimensions or self.has_parts_as_python
        return self.is_faithful and not is_unusual


Law = Callable[[Trial], Iterable[Breach]]


@dataclass
class Fault:
    breach: Breach
    trial: Trial  # the smallest that shows it
    shapes: frozenset[Shape]  # those that all chats which show it have
    level: Level
    routes: tuple[Route, ...]  # on which that request shows it
    line: int | None


class Survey:
    def __init__(
        self, chat_format: Format, own: Sequence[Chat], sizes: Sizes, seed: int, claims: Iterable[str] = ()
    ) -> None:
        """`own` are the user's chats. `claims` are features that the model has, whatever its template does."""
        self.format = chat_format
        self.claims = frozenset(claims)
        self.features = chat_format.features | self.claims
        self._own = own
        self._sizes = sizes
        self._seed = seed
        self._trials: dict[Recipe, Trial] = {}
        self._faults: dict[Law, list[Fault]] = {}

    @lazy
    def derived(self) -> list[Shape]:
        return derived_shapes(self.format.template)

    @lazy
    def singles(self) -> list[Trial]:
        """The ordinary ones come first, so that a fault is put down to them where they show it."""
        every = map(self._completed, recipes.singles([*self.derived, *ROUTE_SHAPES.values()], self._sizes.long_chat))
        ordered = sorted(filter(self._is_worth_trying, every), key=lambda r: LEVELS.index(self._level_of(r.shapes)))
        own = [Recipe.of("U", [_own_shape(chat)]) for chat in self._own]
        trials = list(map(self.trial, (*ordered, *own)))
        for trial in trials:
            trial.is_single = True
        return trials

    @lazy
    def fixed(self) -> list[Trial]:
        return list(dict.fromkeys((*self.singles, *self._combined(recipes.pairs(self._more, self._usable)))))

    @lazy
    def trials(self) -> list[Trial]:
        trials = dict.fromkeys(self.fixed)
        wanted = max(self._sizes.conversations, len(trials) + _LEAST_RANDOM) if self._sizes.conversations else 0
        drawn = self._combined(islice(recipes.drawn(self._more, self._usable, self._seed), 3 * wanted))
        while len(trials) < wanted and (trial := next(drawn, None)):
            trials[trial] = None
        return list(trials)

    @lazy
    def finished_replies(self) -> list[Trial]:
        """The ordinary chats that end in a reply, and those with reasoning. Each has a last gap."""
        return [
            trial
            for trial in self.singles
            if not trial.chat.add_generation_prompt
            and trial.has_plain_frame
            and trial.gaps
            and not trial.gaps[-1].next_role
            if trial.gaps[-1].role == "assistant" and self._level_of(trial.shapes - {SHAPES["reasoning"]}) == "fail"
        ]

    def trial(self, recipe: Recipe) -> Trial:
        if recipe not in self._trials:
            self._trials[recipe] = Trial(self, recipe)
        return self._trials[recipe]

    def _completed(self, recipe: Recipe) -> Recipe:
        return recipes.offering_tools(recipe) if self._offers_tools else recipe

    @lazy
    def _offers_tools(self) -> bool:
        """Not to a template that crashes on them, where that would cover all that it does with calls."""
        return "tools" in self.features and not self.trial(Recipe.of("U", [SHAPES["tools"]])).error

    def _combined(self, source: Iterable[Recipe]) -> Iterator[Trial]:
        return (self.trial(self._completed(recipe)) for recipe in (() if self.format.task else source))

    def _is_worth_trying(self, recipe: Recipe) -> bool:
        if self.format.task:
            simple = all(s.dimension == "text" or s.name in ("image", "audio") for s in recipe.chosen)
            return simple and recipe.turns in ("U", "SU", "SUAU")
        medium = next((shape.needs for shape in recipe.chosen if shape.dimension == "media"), "")
        if medium and _MEDIUM_NEEDS.get(medium, medium) not in self.features:
            return False
        lacking = [shape for shape in recipe.shapes if shape.needs and shape.needs not in self.features]
        return all(shape in implied_by(_PLAINEST[shape.needs].name) for shape in lacking) and (
            not lacking or all(shape in lacking or shape.name == "tools" for shape in recipe.chosen)
        )

    @property
    def _more(self) -> list[Shape]:
        return [*(shape for shape in self.derived if shape.dimension not in _ALONE), *ROUTE_SHAPES.values()]

    @lazy
    def _stoppers(self) -> frozenset[Shape]:
        """The shapes with which no chat renders. In a combination they would cover all the others."""
        tried = frozenset().union(*(trial.shapes for trial in self.singles))
        return tried.difference(*(trial.shapes for trial in self.singles if trial.error is None))

    def _usable(self, shape: Shape) -> bool:
        return shape.most != "note" and shape.needs in ("", *self.features) and shape not in self._stoppers

    # Faults

    @property
    def laws_so_far(self) -> list[Law]:
        return list(self._faults)

    def faults(self, law: Law, trials: Iterable[Trial] | None = None) -> list[Fault]:
        if law not in self._faults:
            self._faults[law] = self._search(law, self.trials if trials is None else trials)
        return self._faults[law]

    def _search(self, law: Law, trials: Iterable[Trial]) -> list[Fault]:
        faults: dict[tuple[str, str, Recipe], Fault] = {}
        # For each kind of breach: shapes that are known to be enough for it, and the fault that they show.
        enough: dict[tuple[str, str], dict[frozenset[Shape], Fault]] = {}
        shrinks = 0
        for trial in trials:
            for breach in () if isinstance(trial.error, Runaway) else law(trial):
                known = enough.setdefault((breach.kind, breach.detail), {})
                if "own" in trial.dimensions:
                    is_known = any(fault.level != "note" for fault in known.values())
                else:
                    is_known = any(shapes <= trial.shapes for shapes in known)
                if is_known or shrinks >= _MOST_SHRINKS:
                    continue
                shrinks += 1
                path, least = self._shrink(law, trial, breach)
                place = (breach.kind, breach.detail, path[-1].recipe)
                is_new = place not in faults
                fault = faults[place] = faults.get(place) or self._fault(law, path[-1], least)
                rare = [shape for shape in fault.shapes if shape.most != "fail"]
                if len(rare) > 1 and is_new and trial not in self.fixed:
                    fault.level = "note"  # Few clients send that, and a verdict must not depend on the seed.
                known |= dict.fromkeys((step.shapes for step in path), fault)
                fault.shapes &= trial.shapes if trial.is_single else fault.shapes
        return list(faults.values())

    def _shrink(self, law: Law, trial: Trial, breach: Breach) -> tuple[list[Trial], Breach]:
        path = [trial]
        while step := next(((t, b) for t in self._smaller(path[-1]) if (b := _again(law, t, breach))), None):
            path.append(step[0])
            breach = step[1]
        return path, breach

    def _smaller(self, trial: Trial) -> Iterator[Trial]:
        candidates: Iterable[Recipe] = recipes.smaller(trial.recipe)
        if own := trial.dimensions.get("own"):
            candidates = (Recipe.of("U", [_own_shape(chat)]) for chat in _without_a_part(own.value))
        for recipe in candidates:
            smaller = self.trial(recipe)
            smaller.is_single |= trial.is_single
            yield smaller

    def _fault(self, law: Law, trial: Trial, breach: Breach) -> Fault:
        rest = frozenset(shape for shape in trial.recipe.chosen if shape.dimension != "route")
        by_route = {"transformers": rest} | {route: rest | {shape} for route, shape in ROUTE_SHAPES.items()}
        routes: list[Route] = []
        for chosen in by_route.values():
            other = self.trial(Recipe(trial.recipe.turns, chosen))
            other.is_single |= trial.is_single
            routes += [other.route] if _again(law, other, breach) else []
        caps: list[Level] = [breach.most, self._level_of(trial.shapes)]
        caps += ["warn"] if routes == ["transformers"] else []  # The servers' conversions hide it.
        caps += ["warn"] if "media" in trial.dimensions and (trial.has("tools") or trial.has("call")) else []
        caps += ["note"] if breach.needs not in ("", *self.features) and "own" not in trial.dimensions else []
        return Fault(breach, trial, trial.shapes, max(caps, key=LEVELS.index), tuple(routes), self._line(trial, breach))

    def _level_of(self, shapes: Iterable[Shape]) -> Level:
        levels = (shape.most if shape.needs in ("", *self.features) else "note" for shape in shapes)
        return max(levels, key=LEVELS.index, default="fail")

    def _line(self, trial: Trial, breach: Breach) -> int | None:
        """Of a crash; else the line that writes the faulty text; else a branch that only this request takes."""
        template = self.format.template
        if trial.error:
            return trial.error.line
        name, taken = trial.branches
        if breach.at is not None and breach.effect != "drops" and breach.at < len(trial.text):
            return template.program(name).line_that_writes(template.context(trial.given), breach.at)
        others = [other.branches[1] for other in self._smaller(trial) if not other.error and other.branches[0] == name]
        own = taken.difference(*others) if others else set()
        return max((template.program(name).branches[n].line for n in own), default=None)


def _again(law: Law, trial: Trial, breach: Breach) -> Breach | None:
    return next((each for each in law(trial) if (each.kind, each.detail) == (breach.kind, breach.detail)), None)


def _own_shape(chat: Chat) -> Shape:
    """Its shapes are not known, so what goes wrong with it alone is a warning."""
    return Shape("your-chat", "your own messages", chat, dimension="own", edit=lambda _: with_sentinels(chat))


def _without_a_part(chat: Chat) -> Iterator[Chat]:
    """Whole exchanges go, so that the turns that are left follow each other as they did."""
    messages, tools = list(chat.messages), list(chat.tools or ())
    for start, first in enumerate(messages):
        end = next((n for n in range(start + 1, len(messages)) if messages[n]["role"] == first["role"]), None)
        if end is not None:
            yield replace(chat, messages=messages[:start] + messages[end:])
    yield from (replace(chat, tools=tools[:n] + tools[n + 1 :]) for n in range(len(tools) if tools[1:] else 0))
