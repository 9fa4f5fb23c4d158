"""A comparison as a pull request's summary: the verdict, what changed, and the findings that are new or fixed."""

from collections.abc import Iterator

from pytest_tokcheck.reports.comparison import VERDICTS, Change, Comparison, Example, ModelComparison
from pytest_tokcheck.reports.markdown import code, finding_block, prose, within_limit
from pytest_tokcheck.reports.marks import marked

_SIGNS = {"unsafe": "❌", "changed": "⚠️", "safe": "✅", "fail": "❌", "warn": "⚠️"}
_MOST_LINES = 4  # of each side of an example


def comparison_to_markdown(comparison: Comparison) -> str:
    title = f"## {_SIGNS[comparison.verdict]} tokcheck: {VERDICTS[comparison.verdict]}\n"
    return within_limit(title, (block for model in comparison.worst_first for block in _blocks(model)))


def _blocks(model: ModelComparison) -> Iterator[str]:
    yield " ".join(map(prose, (*model.headline(), *model.remarks))) + "\n"
    if model.changes:
        yield "### What changed, the most harmful first\n\n" + "".join(map(_change, model.changes))
    for finding in model.new_findings:
        kind = "failure" if finding.level == "fail" else "warning"
        check_id = finding.key.partition("/")[0]
        yield f"### {_SIGNS[finding.level]} New {kind}: {code(check_id)}\n\n{finding_block(finding)}"
    if model.fixed_findings:
        yield "### ✅ Fixed\n\n" + "".join(f"- {code(f.key)}: {prose(f.summary)}\n" for f in model.fixed_findings)
    if said := model.carried_over():
        yield f"{said}\n"


def _change(change: Change) -> str:
    """Its first example stands in full. Of a list of tokens, all do, on one line."""
    first = change.examples[0] if change.examples else Example("", "", "")
    listed = [each for each in change.examples if not each.input] or [first]
    old, new = (" | ".join(filter(None, side)) for side in zip(*((e.old, e.new) for e in listed), strict=True))
    lines = [f"- {prose(change.title)}." + (f" Example: {code(first.input)}" if first.input else "")]
    lines += [f"  - Before: {_with_marks(old, new, 'del')}"] if old else []
    lines += [f"  - After: {_with_marks(new, old, 'ins')}"] if new else []
    for edit in change.lines:
        sides = _with_marks(edit.old, edit.new, "del") or "nothing", _with_marks(edit.new, edit.old, "ins") or "nothing"
        lines.append(f"  - At {edit.input}, {sides[0]} became {sides[1]}")
    return "".join(f"{line}\n" for line in lines)


def _with_marks(text: str, other: str, tag: str) -> str:
    text, other = ("\n".join(side.split("\n")[:_MOST_LINES]) for side in (text, other))
    spans = (
        (changed, "<br>".join(code(line) or "&nbsp;" * len(line) for line in part.split("\n")))
        for changed, part in marked(text, other)
    )
    return "".join(f"<{tag}><b>{span}</b></{tag}>" if changed else span for changed, span in spans)
