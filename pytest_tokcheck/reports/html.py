"""One HTML file that needs nothing else. Jinja escapes all of the model's text, and a policy allows only our script."""

import base64
import difflib
import hashlib
import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from pytest_tokcheck.core.results import OUTCOMES
from pytest_tokcheck.reports.comparison import VERDICTS, Comparison
from pytest_tokcheck.reports.marks import marked
from pytest_tokcheck.reports.results import RunResults
from pytest_tokcheck.reports.text import tally

_TOKEN = re.compile(r'(?<!\S)(\d+) "((?:[^"\\]|\\.)*)"')
_COLOURS = 8


@dataclass(frozen=True)
class Chip:
    """A token, or with no id the text between tokens."""

    id: str
    text: str

    @property
    def colour(self) -> int:
        return int(self.id[-9:]) % _COLOURS


def chips(text: str) -> list[Chip]:
    """Empty unless the text is ids beside their pieces, as `View.show` writes them."""
    found, end = [], 0
    for match in _TOKEN.finditer(text):
        gap = text[end : match.start()].strip(" |\n")
        found += [*([Chip("", gap)] if gap else []), Chip(match[1], match[2])]
        end = match.end()
    if not found or text.lstrip(". ").startswith('"'):
        return []
    return [*found, *([Chip("", rest)] if (rest := text[end:].strip(" |\n")) else [])]


def aligned(expected: str, actual: str) -> list[tuple[bool, list[Chip], list[Chip]]]:
    """Columns of expected above actual tokens, each marked as changed or not. Empty unless both are tokens."""
    old, new = chips(expected), chips(actual)
    if not (old and new):
        return []
    columns = []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        columns += [(False, [chip], [chip]) for chip in old[a:b]] if kind == "equal" else [(True, old[a:b], new[c:d])]
    return columns


def _render(name: str, **values: Any) -> str:
    import jinja2

    style, script = (files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    loader = jinja2.FunctionLoader(lambda page: files(__package__).joinpath(page).read_text("utf-8"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(chips=chips, aligned=aligned, marked=marked, tally=tally)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(name).render(style=style, script=script, script_hash=script_hash, **values)


def to_html(report: RunResults) -> str:
    results = [(n, model, result) for n, (model, results) in enumerate(report.models.items()) for result in results]
    ranks: dict[str, int] = {}
    for _, _, result in results:
        ranks[result.id] = min(ranks.get(result.id, len(OUTCOMES)), OUTCOMES.index(result.outcome))
    # A column for every check would push the failing ones off the screen.
    eventful = [check for check in sorted(ranks, key=ranks.__getitem__) if ranks[check] < OUTCOMES.index("pass")]
    return _render(
        "page.html",
        report=report,
        checks=eventful,
        results=sorted(results, key=lambda entry: OUTCOMES.index(entry[2].outcome)),
        outcomes=OUTCOMES,
    )


def comparison_to_html(comparison: Comparison) -> str:
    return _render("page.comparison.html", comparison=comparison, verdicts=VERDICTS)
