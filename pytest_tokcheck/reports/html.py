"""One HTML file that needs nothing else. Jinja escapes all of the model's text, and a policy allows only our script."""

import base64
import difflib
import hashlib
import re
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from pytest_tokcheck.core.results import OUTCOMES, Finding
from pytest_tokcheck.reports.report import Report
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


def aligned(finding: Finding) -> list[tuple[bool, list[Chip], list[Chip]]]:
    """Columns of expected above actual tokens, each marked as changed or not. Empty unless both are tokens."""
    old, new = chips(finding.expected), chips(finding.actual)
    if not (old and new and all(finding.labels[1:])):
        return []
    columns = []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        columns += [(False, [chip], [chip]) for chip in old[a:b]] if kind == "equal" else [(True, old[a:b], new[c:d])]
    return columns


def marked(text: str, other: str) -> list[tuple[bool, str]]:
    """The parts of a text, each marked if the other text lacks it."""
    ours, theirs = (re.findall(r"\w+|.", value, re.DOTALL) for value in (text, other))
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
    if matcher.ratio() < 0.5:
        return [(False, text)]
    return [(kind != "equal", "".join(ours[a:b])) for kind, a, b, _, _ in matcher.get_opcodes() if a < b]


def to_html(report: Report) -> str:
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    results = [(n, model, result) for n, (model, results) in enumerate(report.models.items()) for result in results]
    return environment.from_string(page).render(
        report=report,
        checks=list(dict.fromkeys(result.id for _, _, result in results)),
        results=sorted(results, key=lambda entry: OUTCOMES.index(entry[2].outcome)),
        outcomes=OUTCOMES,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        tally=tally,
        chips=chips,
        aligned=aligned,
        marked=marked,
    )
