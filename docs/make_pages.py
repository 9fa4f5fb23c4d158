"""Write docs/checks.md from the checks' docstrings, and the table in docs/options.md from the settings."""

import re
from itertools import groupby
from pathlib import Path

from pytest_tokcheck.config.options import SETTINGS, flag_help
from pytest_tokcheck.engine.registry import all_checks, declared_keys

DOCS = Path(__file__).parent


ABOUT_KEYS = """\
A finding's key is the id of its check, a slash, and a key of the check's table. Words in capitals stand for what was
found. The level is the worst that a finding with that key can have. A key may go on:

- with the shapes of request that the fault needs, such as `-late-system`, and with `-on-servers`;
- with `-in-several-shapes`, where warnings of one cause are one. The keys of all its shapes together accept it too;
- with `-in-render-chat`, `-in-minijinja` or `-in-mistral-common`, for a renderer beside the template;
- with `-in-doubt`, where the model's own code may decide otherwise, and with when it shows, such as `-when-streaming`.

Any check may also give `pattern-backtracks`, if the tokenizer's split pattern makes encoding crash."""


def spelt_out(text):
    text = text.replace("{renderer}", "The template")
    return re.sub(r"\{(\w+)\}", lambda field: field[1].upper(), text).replace("|", "\\|")


def keys_table(check):
    kinds = [kind for kind in check.kinds if kind.checks != ("*",)]
    rows = dict.fromkeys(f"| `{spelt_out(kind.key)}` | {kind.level} | {spelt_out(kind.summary)} |" for kind in kinds)
    return "\n".join(["| Key | Level | Finding |", "|---|---|---|", *rows])


def checks_page():
    parts = [
        "# Checks",
        "<!-- Made by docs/make_pages.py. Change the docstring in suites/, not this file. -->",
        ABOUT_KEYS,
    ]
    for suite, checks in groupby(all_checks().values(), lambda check: check.suite):
        parts += [f"## {suite}", *(f"### {check.id}\n\n{check.doc}\n\n{keys_table(check)}" for check in checks)]
    return "\n\n".join(parts) + "\n"


def settings_table():
    rows = ["| Setting | Flag | Meaning |", "|---|---|---|"]
    for name, setting in SETTINGS.items():
        flag = f"`{f'--tokcheck-{name} {setting.metavar}'.strip()}`".replace("|", "\\|") if setting.is_flag else ""
        rows.append(f"| {f'`{name}`' if setting.is_in_files else ''} | {flag} | {flag_help(setting)} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    (DOCS / "checks.md").write_text(checks_page(), encoding="utf-8")
    keys = DOCS.parent / "tests/released/keys.txt"
    known = {*keys.read_text(encoding="utf-8").split(), *declared_keys()}
    keys.write_text("".join(f"{key}\n" for key in sorted(known)), encoding="utf-8")
    page = (DOCS / "options.md").read_text(encoding="utf-8")
    page = re.sub(r"\| Setting \|.*\n(\|.*\n)*", lambda _: settings_table(), page)
    (DOCS / "options.md").write_text(page, encoding="utf-8")
