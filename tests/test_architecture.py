"""Imports flow one way, and the public surface is the one that docs/api.md lists."""

import ast
import inspect
import runpy
from graphlib import TopologicalSorter
from pathlib import Path

import pytest_tokcheck
from pytest_tokcheck import plugin, reference, strategies
from pytest_tokcheck.cli import tokcheck
from pytest_tokcheck.config.options import ENDPOINT_KINDS, FLAGS, SETTINGS, SUITES
from pytest_tokcheck.engine.registry import _FIRST, _LAST, all_checks

ROOT = Path(__file__).parent.parent
# Each part may import only those of earlier layers, and itself.
LAYERS = (
    "core",
    "conversations backends strategies comparison",
    "faults config inputs",
    "prompts",
    "template",
    "renderers",
    "replies",
    "files reference",
    "tokenizing",
    "model",
    "observing",
    "consumers",
    "training peers endpoints parsers",
    "snapshots",
    "engine",
    "suites reports",
    "diff repair",
    "api",
    "__init__ plugin cli",
)
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer.split()}


def nodes():
    for top, skip in (("pytest_tokcheck", 1), ("suites", 0)):
        for path in (ROOT / top).rglob("*.py"):
            part = path.relative_to(ROOT).parts[skip].removesuffix(".py")
            yield from ((part, path, node) for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports():
    for part, _, node in nodes():
        if isinstance(node, ast.Import):
            yield from ((part, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((part, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_flow_one_way():
    ours = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("pytest_tokcheck.")}
    assert {(part, used) for part, used in ours if used != part and RANK[used] >= RANK[part]} == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = {}
    for _, path, node in nodes():
        if isinstance(node, ast.ImportFrom) and not node.level and path.name != "__init__.py":
            graph.setdefault(".".join(path.relative_to(ROOT).with_suffix("").parts), set()).add(node.module)
    assert list(TopologicalSorter(graph).static_order())


def test_only_the_plugin_knows_pytest():
    assert {part for part, name in imports() if name.split(".")[0] in ("pytest", "syrupy", "xdist")} == {"plugin"}


def test_the_engine_names_a_check_only_for_the_order_of_running():
    outside = (node for part, _, node in nodes() if part in ("engine", "api", "plugin", "reports"))
    texts = [node.value for node in outside if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    assert {check for check in all_checks() for text in texts if check in text} == {*_FIRST, *_LAST}
    assert not {f"{suite}." for suite in SUITES} & set(texts)


def test_private_names_of_other_libraries_stand_in_one_file():
    def is_private(name):
        return name in ("__getstate__", "__setstate__") or (name.startswith("_") and not name.endswith("__"))

    found = {
        path.name
        for _, path, node in nodes()
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ("_replace", "_exit")
        if getattr(node.value, "id", None) != "self"
    }
    assert found == {"private.py"}


def surface():
    yield f"pytest_tokcheck.check({', '.join(inspect.signature(pytest_tokcheck.check).parameters)})"
    yield f"pytest_tokcheck.check_trainer({', '.join(inspect.signature(pytest_tokcheck.check_trainer).parameters)})"
    members = ("failed", "findings", "to_dict", "write", "raise_if_failed")
    yield from (f"pytest_tokcheck.Report.{name}" for name in members if hasattr(pytest_tokcheck.Report, name))
    for module in (reference, strategies):
        for name in module.__all__:
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            yield f"{module.__name__}.{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"
    yield from (f"fixture {name}" for name in plugin.__all__ if not name.startswith("_"))
    yield from (f"flag {name}" for name in FLAGS)
    yield from (f"setting {name}" for name, setting in SETTINGS.items() if setting.is_in_files)
    yield from (f"endpoint {kind}" for kind in ENDPOINT_KINDS)
    for name, command in tokcheck.commands.items():
        yield from (f"tokcheck {name} {option}" for parameter in command.params for option in parameter.opts)
    yield from (f"check {check_id}" for check_id in all_checks())


def test_the_public_surface_is_pinned():
    """A release may add lines to this file. It may never change or remove one."""
    now, pinned = set(surface()), set((ROOT / "tests/released/surface.txt").read_text().splitlines())
    grown = {line for line in pinned if any(each.startswith(f"{line[:-1]}, ") for each in now)}  # by parameters
    assert now == pinned - grown


def test_the_reference_of_settings_is_current():
    assert runpy.run_path(str(ROOT / "docs/make_pages.py"))["settings_table"]() in (ROOT / "docs/options.md").read_text(
        encoding="utf-8"
    )
