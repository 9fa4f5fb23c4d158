"""Markdown for a pull-request comment or a job summary: the verdict, then what changed, within GitHub's limit."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from pytest_tokcheck.core.display import count, printable
from pytest_tokcheck.core.results import RECORDED_AND_NOW, Finding, Result
from pytest_tokcheck.reports.results import RunResults
from pytest_tokcheck.reports.text import skips, tally

MAX_BYTES = 60_000  # A comment may hold 65,536 characters.
_MOST_MODELS = 40
_MOST_ROWS = 10
_PLAIN_WORD = re.compile(r"""[("']*[^\W_]+(?:[-',][^\W_]+)*[)"'.,:;?]*""")


def code(text: str, *, in_table: bool = False) -> str:
    """A code span, in which nothing is markup, a link or a mention."""
    text = printable(text).replace("\n", "\\n")[:600]
    if not text.strip():
        return ""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    # One space is stripped from each end. It keeps a backtick, or a space, of the text's own.
    span = f"{fence} {text} {fence}" if re.search(r"^[` ]|[` ]$", text) else f"{fence}{text}{fence}"
    return span.replace("|", "\\|") if in_table else span


def prose(text: str, *, in_table: bool = False) -> str:
    """A sentence that may quote the model. Whatever is no plain word goes into a code span."""
    groups = groupby(
        re.findall(r'"(?:[^"\\]|\\.)*"[.,;]?|\S+', printable(text)[:2000]),
        lambda word: bool(_PLAIN_WORD.fullmatch(word)),
    )
    parts = []
    for plain, words in groups:
        joined = " ".join(words)
        body = joined if plain else joined.rstrip(".,;:") or joined
        parts.append(joined if plain else code(body, in_table=in_table) + joined[len(body) :])
    return re.sub(r"^(\d+)([.)])", r"\1\\\2", " ".join(parts))  # not a list item


def to_markdown(report: RunResults) -> str:
    return within_limit(_verdict(report), _blocks(report))


def within_limit(text: str, blocks: Iterable[str]) -> str:
    left_out = 0
    for block in blocks:
        if len((text + block).encode()) > MAX_BYTES - 200:
            left_out += 1
        else:
            text += f"\n{block}"
    return text + (
        f"\n{count(left_out, 'more section')} did not fit. The JSON and HTML reports have all.\n" if left_out else ""
    )


def _verdict(report: RunResults) -> str:
    results = [result for results in report.models.values() for result in results]
    failures, warnings = sum(r.failed for r in results), sum(1 for _ in report.open_findings("warn"))
    title = f"{'✅' if report.verdict == 'nothing failed' else '⚠️'} tokcheck: {report.verdict}"
    if failures:
        title = f"❌ tokcheck: {count(failures, 'check')} failed" + (
            ", and the run is incomplete" * bool(report.incomplete)
        )
    models = sorted(report.models.items(), key=lambda item: not any(result.failed for result in item[1]))
    rows = [f"| {code(model, in_table=True)} | {tally(results)} |" for model, results in models[:_MOST_MODELS]]
    rows += [f"| and {count(len(models) - _MOST_MODELS, 'more model')} | |"] if len(models) > _MOST_MODELS else []
    run = prose(f"Profile {report.profile}, seed {report.seed}, transformers {report.versions.get('transformers')}")
    heading = f"## {title}" + (f", {warnings} warned" if warnings else "")
    table = ["| Model | Checks |", "|---|---|", *rows, ""] if rows else []
    remarks = [f"{prose(remark)}\n" for remark in islice(report.remarks(), _MOST_MODELS)]
    return "\n".join([heading, "", *table, *remarks, run, ""])


def _blocks(report: RunResults) -> Iterator[str]:
    everything = list(report.results())
    failed = sorted((pair for pair in everything if pair[1].failed), key=lambda pair: not _is_difference(pair[1]))
    for model, result in [*failed, *(pair for pair in everything if pair[1].outcome == "warn")]:
        heading = f"### {'❌' if result.failed else '⚠️'} {code(result.id)} in {code(model)}\n\n"
        findings = [finding for finding in result.open_findings if finding.level != "note"]
        broke = [f"The check itself broke: {code(result.reason or '')}\n"] if result.outcome == "error" else []
        yield heading + "\n".join(
            [_differences(findings)] if _is_difference(result) else [*map(finding_block, findings), *broke]
        )
    folded = {
        "Accepted": [
            f"{code(f.key or r.id)} in {code(m)}: {prose(f.summary)} Reason: {prose(f.accepted or r.reason or '')}"
            for m, r in everything
            for f in r.accepted_findings
        ],
        "How to use the model": [
            f"{code(m)}: {prose(f.summary)} Advice: {prose(f.fix)}" for m, _, f in report.open_findings("note")
        ],
        "Not checked": [prose(line) for line in skips(report)],
    }
    for title, lines in folded.items():
        if lines:
            yield (
                f"<details><summary>{title}</summary>\n\n" + "".join(f"- {line}\n" for line in lines) + "\n</details>\n"
            )


def _is_difference(result: Result) -> bool:
    return bool(result.findings) and result.findings[0].labels == RECORDED_AND_NOW


def _cell(text: str) -> str:
    return "<br>".join(code(line, in_table=True) for line in text.split("\n"))


def _differences(findings: list[Finding]) -> str:
    """One table for all the changes of a snapshot, with a row for each."""
    rows = [f"| {_cell(f.input)} | {_cell(f.expected)} | {_cell(f.actual)} |" for f in findings[:_MOST_ROWS]]
    rows += [f"| and {count(len(findings) - _MOST_ROWS, 'more change')} | | |"] if len(findings) > _MOST_ROWS else []
    table = "\n".join(["| Section | Recorded | Now |", "|---|---|---|", *rows])
    return f"{prose(findings[0].summary)}\n\n{table}\n\n**Fix:** {prose(findings[0].fix)}\n"


def finding_block(finding: Finding) -> str:
    rows = [f"| {prose(label, in_table=True)} | {_cell(text)} |" for label, text in finding.evidence()]
    table = "\n".join(["| | |", "|---|---|", *rows, "", ""]) if rows else ""
    source = f"{code(finding.source)}\n\n" if finding.source else ""
    inherited = " The base model has this too." if finding.inherited else ""
    fix = f"**Fix:** {prose(finding.fix)}" + (f"\n\nKey: {code(finding.key)}" if finding.key else "")
    return f"{prose(finding.summary)}{inherited}\n\n{table}{source}{prose(finding.cause)}\n\n{fix}\n"
