"""Imports flow one way, and the public surface is the one that docs/api.md lists."""

import ast
import inspect
from pathlib import Path

from pytest_tokcheck import plugin, reference, strategies
from pytest_tokcheck.cli import tokcheck
from pytest_tokcheck.options import ENDPOINT_KINDS, FLAGS
from pytest_tokcheck.registry import all_checks
from pytest_tokcheck.settings import _SETTINGS

ROOT = Path(__file__).parent.parent
# Each part may import only those of earlier layers, and itself.
LAYERS = (
    "__init__ display results options reference strategies",
    "errors",
    "storage sources user_code",
    "settings inputs",
    "backends run",
    "model",
    "registry data peers endpoints",
    "snapshots",
    "suites runner",
    "helper",
    "shared_runner reports review",
    "plugin cli",
)
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer.split()}


def imports():
    for top, skip in (("pytest_tokcheck", 1), ("suites", 0)):
        for path in (ROOT / top).rglob("*.py"):
            part = path.relative_to(ROOT).parts[skip].removesuffix(".py")
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import):
                    yield from ((part, alias.name) for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield from ((part, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_flow_one_way():
    ours = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("pytest_tokcheck.")}
    assert {(part, used) for part, used in ours if used != part and RANK[used] >= RANK[part]} == set()


def test_only_the_plugin_knows_pytest():
    assert {part for part, name in imports() if name.split(".")[0] in ("pytest", "syrupy", "xdist")} == {"plugin"}


def surface():
    for module in (reference, strategies):
        for name in module.__all__:
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            yield f"{module.__name__}.{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"
    yield from (f"fixture {name}" for name in plugin.__all__ if not name.startswith("_"))
    yield from (f"flag {flag.name}" for flag in FLAGS)
    yield from (f"setting {name}" for name in _SETTINGS)
    yield from (f"endpoint {kind}" for kind in ENDPOINT_KINDS)
    for name, command in tokcheck.commands.items():
        yield from (f"tokcheck {name} {option}" for parameter in command.params for option in parameter.opts)
    yield from (f"check {check_id}" for check_id in all_checks())


def test_the_public_surface_is_pinned():
    """A release may add lines to this file. It may never change or remove one."""
    assert sorted(surface()) == (ROOT / "tests/released/surface.txt").read_text().splitlines()


def test_the_manual_names_every_flag_and_setting():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [flag.name for flag in FLAGS if f"`--tokcheck-{flag.name}" not in manual] == []
    assert [name for name in _SETTINGS if f"{name} = " not in manual and f"[{name}]" not in manual] == []
