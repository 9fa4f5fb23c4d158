import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from pytest_tokcheck.core.results import Finding, Result
from pytest_tokcheck.reports.annotations import annotations
from pytest_tokcheck.reports.html import to_html
from pytest_tokcheck.reports.markdown import to_markdown
from pytest_tokcheck.reports.report import Report

MARKUP = [
    "<script>document.title='run'</script>",
    "<img src=x onerror=alert(1)></details></table>",
    "a | b \\| `c` ``d``",
    "**bold** _it_ ~~x~~ [link](http://example.org) ![i](x) @someone #1 www.example.org &amp; $x$",
    "# heading",
    "1. item",
]


def report_of(text):
    finding = Finding("fail", text, key="a.b/kind", cause=text, fix=text, input=text, expected=text, actual=text + "!")
    difference = Finding(
        "fail",
        text,
        key="a.b/kind",
        cause="",
        fix=text,
        input=text,
        expected=text,
        actual="x",
        labels=("section", "recorded", "now"),
    )
    results = [
        Result("a.b", "fail", findings=(finding,)),
        Result("a.c", "fail", findings=(difference,)),
        Result("a.d", "skip", text),
    ]
    return Report({text: results})


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("text", MARKUP)
def test_model_text_stays_text(text):
    def rendered(report):
        return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(to_markdown(report)))

    for page_of, free in ((rendered, "code"), (lambda report: Page(to_html(report)), "mark")):
        page, harmless = page_of(report_of(text)), page_of(report_of("plain words"))
        assert [tag for tag in page.tags if tag != free] == [tag for tag in harmless.tags if tag != free]
        assert page.text.count(text) == harmless.text.count("plain words")
    outside_code = re.sub(r"(`+).+?\1", "", to_markdown(report_of(text)))
    assert not re.search("@|www|#1|\\$", outside_code)


def test_markdown_starts_with_the_verdict_and_fits_a_comment():
    results = report_of("🦜" * 500).models.popitem()[1]
    markdown = to_markdown(Report({f"model-{number}": results for number in range(300)}))
    assert markdown.startswith("## ❌ tokcheck: 600 checks failed")
    assert markdown.index("| Section | Recorded | Now |") < markdown.index("did not fit")
    assert len(markdown.encode()) < 65_536


def test_an_annotation_is_one_line():
    first, *_ = annotations(report_of("100%\n::stop-commands::x, y"))
    assert first.startswith("::error title=a.b%3A 100%25%0A%3A%3Astop-commands%3A%3Ax%2C y::100%25%0A")


def test_annotations_beyond_githubs_limit_are_named_in_the_last():
    report = report_of("One.")
    failures = [Finding("fail", f"Fault {n}.", key=f"a.c{n}/kind", cause="", fix="") for n in range(14)]
    report.models = {"model": [Result(f"a.c{n}", "fail", findings=(f,)) for n, f in enumerate(failures)]}
    *shown, last = annotations(report)
    assert len(shown) == 9
    assert all(f"a.c{n}: model" in last for n in range(9, 14))


@pytest.mark.slow
def test_the_page_in_a_browser(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    tokens = Finding(
        "warn",
        "Split.",
        key="a.b/kind",
        cause="",
        fix="",
        expected='81 "a" | 256 "··"',
        actual='81 "a" | 216 "·" | 216 "·"',
    )
    report = report_of(MARKUP[0] + MARKUP[1])
    report.models["other"] = [Result("a.b", "warn", findings=(tokens,)), Result("a.c", "pass")]
    (tmp_path / "report.html").write_text(to_html(report), encoding="utf-8")

    def shown(fragment=""):
        flags = [
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-first-run",
        ]
        flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        url = (tmp_path / "report.html").as_uri() + fragment
        dom = subprocess.run([chromium, *flags, "--dump-dom", url], capture_output=True, text=True, timeout=120).stdout
        assert "<title>tokcheck: failed</title>" in dom
        assert len(re.findall(r'class="changed"', dom)) == 1
        return [tag[0] for tag in re.findall(r'<section id="([^"]+)"([^>]*)>', dom) if "hidden" not in tag[1]]

    assert shown() == ["m0-a.b", "m0-a.c", "m1-a.b"]
    assert shown("#m1-a.c")[-1] == "m1-a.c"
