"""Each kind of fault is declared, with a key that never changes."""

import ast
import re
from dataclasses import fields
from pathlib import Path
from string import Formatter

from pytest_tokcheck.engine.registry import all_checks, declared_keys
from pytest_tokcheck.faults import KINDS, Fault

ROOT = Path(__file__).parent.parent


def test_the_keys_are_those_that_were_released():
    """docs/make_pages.py adds new keys. Never take one out: users accept findings by them."""
    assert sorted(declared_keys()) == (ROOT / "tests/released/keys.txt").read_text(encoding="utf-8").split()


def test_every_kind_belongs_to_a_check():
    assert [kind.key for kind in KINDS if not any(map(kind.is_of, all_checks()))] == []


def test_no_field_of_a_text_is_taken_for_evidence():
    all_checks()
    texts = (text for kind in KINDS for text in (kind.key, kind.summary, kind.cause, kind.fix))
    names = {name for text in texts for _, name, _, _ in Formatter().parse(text) if name}
    assert names & {field.name for field in fields(Fault)} == set()


def test_each_key_that_a_check_names_as_the_same_cause_is_declared():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "suites").rglob("*.py"))
    texts = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    texts |= {key for kind in KINDS for key in kind.same_as}
    named = {text for text in texts if re.fullmatch(r"[a-z]+\.[a-z-]+/[a-z0-9{}-]*[a-z0-9}]", str(text))}
    patterns = [re.sub(r"\\\{\w+\\\}", "[a-z0-9-]+", re.escape(key)) for key in declared_keys()]
    assert len(named) > 15
    assert [key for key in named - declared_keys() if not any(re.fullmatch(each, key) for each in patterns)] == []


def test_only_the_engine_makes_findings():
    assert [path.name for path in (ROOT / "suites").rglob("*.py") if "Finding(" in path.read_text("utf-8")] == []
