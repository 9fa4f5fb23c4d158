"""What a template does with each shape of request, by the laws that its survey has tried."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_tokcheck.conversations.grammar import Recipe
from pytest_tokcheck.conversations.shapes import SHAPES, Shape
from pytest_tokcheck.template.routes import SERVERS
from pytest_tokcheck.template.survey import ROUTE_SHAPES, Breach, Survey, Trial

_WORST_FIRST = ("crashes", "refuses", "drops", "garbles")


class Row(NamedTuple):
    shape: str
    effect: str  # "works" if it has none
    advice: str = ""


def rows(survey: Survey) -> Iterator[Row]:
    """A feature that the template lacks has one row, for its plainest shape."""
    dialect = survey.format.template.dialect
    wants = (
        (dialect.list_content, "content as a string", "drops", "send a list of parts"),
        (dialect.system, "no system message", "refuses", "add one"),
        (dialect.tools, "no tools", "crashes", "offer a tool"),
        (dialect.string_arguments, "arguments as an object", "garbles", "pass json.dumps(arguments)"),
        (dialect.bare_tools, "tools in OpenAI's form", "crashes", 'pass only the "function" of each'),
    )
    yield from (Row(*row) for applies, *row in wants if applies)
    for shape in (*SHAPES.values(), *survey.derived):
        if (trials := _plainest(survey, shape)) and (row := _row(shape, trials)):
            yield from [row] * (shape.name in SHAPES or row.effect != "works")


def _plainest(survey: Survey, shape: Shape) -> list[Trial]:
    """With no other shape but the tools that its calls need."""
    plain = [t for t in survey.singles if shape in t.shapes and t.recipe.chosen <= {shape, SHAPES["tools"]}]
    if shape.dimension:
        return [trial for trial in plain if trial.recipe.turns in shape.turns.split() and shape in trial.recipe.chosen]
    return sorted(plain, key=lambda trial: len(trial.shapes))[:1]


def _breaches(trial: Trial) -> list[Breach]:
    return [breach for law in trial.survey.laws_so_far for breach in law(trial) if breach.effect]


def _caused(shape: Shape, trial: Trial) -> list[Breach]:
    """Less what the same chat shows without the shape, or what its other shapes show alone."""
    alone = (t for other in trial.shapes - {shape} for t in _plainest(trial.survey, other) if shape not in t.shapes)
    simpler = [trial.without(shape)] if shape.dimension else alone
    others = {breach.kind for each in simpler for breach in _breaches(each)}
    return [breach for breach in _breaches(trial) if breach.kind not in others]


def _row(shape: Shape, trials: list[Trial]) -> Row | None:
    found = [(breach, trial) for trial in trials for breach in _caused(shape, trial)]
    if not found and all(trial.error for trial in trials):
        return None  # A simpler shape has the row.
    if not found and shape.needs not in ("", *trials[0].survey.features):
        is_lost = any(leaf.mark not in trials[0].places for leaf in trials[0].leaves)
        return Row(shape.phrase, "drops", shape.instead) if is_lost else Row(shape.phrase, "works")
    if not found:
        return Row(shape.phrase, "works")
    breach, trial = min(found, key=lambda pair: _WORST_FIRST.index(pair[0].effect))
    served = (trial.survey.trial(Recipe(trial.recipe.turns, trial.recipe.chosen | {ROUTE_SHAPES[r]})) for r in SERVERS)
    is_hidden = not any(each.error or _caused(shape, each) for each in served)
    advice = shape.instead or ("avoid it" if trial.error else breach.summary[0].lower() + breach.summary[1:])
    return Row(shape.phrase, breach.effect, advice + " (vLLM and SGLang convert it)" * is_hidden)
