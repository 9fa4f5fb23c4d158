"""Write docs/checks.md from the checks' docstrings, which `tokcheck explain` prints too."""

from itertools import groupby
from pathlib import Path

from pytest_tokcheck.registry import all_checks

parts = ["# Checks", "<!-- Made by docs/make_checks.py. Change the docstring in suites/, not this file. -->"]
for suite, checks in groupby(all_checks().values(), lambda check: check.suite):
    parts += [f"## {suite}", *(f"### {check.id}\n\n{check.doc}" for check in checks)]
Path(__file__).with_name("checks.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
