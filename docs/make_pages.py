"""Write docs/checks.md from the checks' docstrings, and the table in docs/options.md from the settings."""

import re
from itertools import groupby
from pathlib import Path

from pytest_tokcheck.config.options import SETTINGS, flag_help
from pytest_tokcheck.engine.registry import all_checks

DOCS = Path(__file__).parent


def checks_page():
    parts = ["# Checks", "<!-- Made by docs/make_pages.py. Change the docstring in suites/, not this file. -->"]
    for suite, checks in groupby(all_checks().values(), lambda check: check.suite):
        parts += [f"## {suite}", *(f"### {check.id}\n\n{check.doc}" for check in checks)]
    return "\n\n".join(parts) + "\n"


def settings_table():
    rows = ["| Setting | Flag | Meaning |", "|---|---|---|"]
    for name, setting in SETTINGS.items():
        flag = f"`{f'--tokcheck-{name} {setting.metavar}'.strip()}`".replace("|", "\\|") if setting.is_flag else ""
        rows.append(f"| {f'`{name}`' if setting.is_in_files else ''} | {flag} | {flag_help(setting)} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    (DOCS / "checks.md").write_text(checks_page(), encoding="utf-8")
    page = (DOCS / "options.md").read_text(encoding="utf-8")
    page = re.sub(r"\| Setting \|.*\n(\|.*\n)*", lambda _: settings_table(), page)
    (DOCS / "options.md").write_text(page, encoding="utf-8")
