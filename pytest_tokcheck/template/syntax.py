"""What a template's syntax tree shows without running it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from jinja2 import nodes

from pytest_tokcheck.core.display import quote
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.prompts.renderer import Source
from pytest_tokcheck.prompts.routes import Traits
from pytest_tokcheck.template.sandbox import Program

MOST_NAMES = 60  # of each kind, to bound the work on a huge template
_APPLY_A_FILTER = {"map": 0}
_APPLY_A_TEST = {"select": 0, "reject": 0, "selectattr": 1, "rejectattr": 1}


class Syntax:
    """Of all the named templates of a file that compile."""

    def __init__(self, programs: Iterable[Program], source: str) -> None:
        self.programs = list(programs)
        self._source = source
        self.tree = nodes.Template([node for program in self.programs for node in program.tree.body])
        self.variables = frozenset(name for program in self.programs for name in program.variables)

    @lazy
    def source(self) -> Source:
        types = [value for name, values in self.compared.items() if "type" in name for value in values]
        return Source(
            literals=self.literals,
            variables=self.variables,
            fields=self.fields,
            roles=self.roles,
            part_types=types,
            phrases=phrases_in(self.tree),
            lists_tools=self.lists_tools,
            writes_roles=self.writes_roles,
            traits=self.traits,
        )

    @lazy
    def literals(self) -> list[str]:
        found: Iterator[Any] = self.tree.find_all((nodes.TemplateData, nodes.Const))
        return [
            text
            for node in found
            if isinstance(text := node.data if isinstance(node, nodes.TemplateData) else node.value, str)
        ]

    @lazy
    def fields(self) -> frozenset[str]:
        """The keys that it reads from anything but a namespace."""
        own = {target.name for target in self.tree.find_all(nodes.NSRef)}
        reads: Iterator[Any] = self.tree.find_all((nodes.Getattr, nodes.Getitem, nodes.Call))
        names = (name_of(node) for node in reads if not _is_plain_call(node) and name_of(node.node) not in own)
        return frozenset(filter(None, names))

    @lazy
    def compared(self) -> dict[str, list[Any]]:
        return compared_in(self.tree)

    @lazy
    def roles(self) -> list[str]:
        """Those that it compares a role with."""
        named = [value for name, values in self.compared.items() if "role" in name.lower() for value in values]
        for sieve in self.tree.find_all(nodes.Filter):
            if (
                sieve.name in ("selectattr", "rejectattr")
                and sieve.args[2:]
                and constants_in(sieve.args[0]) == ["role"]
            ):
                named += constants_in(sieve.args[2])
        return unique(role for role in named if isinstance(role, str) and role)

    @lazy
    def assigned(self) -> frozenset[str]:
        return frozenset(name.name for name in self.tree.find_all(nodes.Name) if name.ctx == "store")

    @lazy
    def writes_roles(self) -> bool:
        """Whether it writes the role of each message of a loop, or has a branch for replies."""
        outputs = (output for loop in self.tree.find_all(nodes.For) for output in loop.find_all(nodes.Output))
        reads = (node for output in outputs for node in output.find_all((nodes.Getattr, nodes.Getitem)))
        return "assistant" in self.roles or any(name_of(node) == "role" for node in reads)

    @lazy
    def lists_tools(self) -> bool:
        sources = [loop.iter for loop in self.tree.find_all(nodes.For)]
        sources += [each.node for each in self.tree.find_all(nodes.Filter) if each.name == "tojson" and each.node]
        return any(name_of(source) == "tools" for source in sources)

    @lazy
    def traits(self) -> Traits:
        """vLLM keeps parts for a template that loops over a message's content, and SGLang also for certain words."""
        loops = list(self.tree.find_all(nodes.For))
        messages = {loop.target.name for loop in loops if isinstance(loop.target, nodes.Name)}
        in_macros = {id(loop) for macro in self.tree.find_all(nodes.Macro) for loop in macro.find_all(nodes.For)}
        owners = {_owner_of_content(loop.iter) for loop in loops}
        by_name = any(
            isinstance(loop.iter, nodes.Name) and loop.iter.name == "content" and id(loop) not in in_macros
            for loop in loops
        )
        return Traits(
            parts_in_vllm=bool(owners & messages) or by_name or self._macro_loops_over_content(messages),
            parts_in_sglang=bool(
                owners & {"message", "msg", "m"} or re.search("image|audio|video|vision", self._source)
            ),
            names_developer=bool(re.search("""['"]developer['"]""", self._source)),
        )

    def _macro_loops_over_content(self, messages: set[str]) -> bool:
        for macro in self.tree.find_all(nodes.Macro):
            looped = {loop.iter.name for loop in macro.find_all(nodes.For) if isinstance(loop.iter, nodes.Name)}
            for call in (call for call in self.tree.find_all(nodes.Call) if name_of(call.node) == macro.name):
                bound = [
                    *zip((a.name for a in macro.args), call.args, strict=False),
                    *((k.key, k.value) for k in call.kwargs),
                ]
                if any(name in looped and _owner_of_content(value) in messages for name, value in bound):
                    return True
        return False

    def unknown_names(self) -> Iterator[tuple[str, str, int]]:
        """The kind, name and line of each filter, test and function that does not exist, reached or not."""
        for program in self.programs:
            known = program.environment
            for node in program.tree.find_all(nodes.Filter):
                used = [("filter", node.name)]
                for kind, places in (("filter", _APPLY_A_FILTER), ("test", _APPLY_A_TEST)):
                    used += [
                        (kind, str(name))
                        for a in node.args[places.get(node.name, 99) :][:1]
                        for name in constants_in(a)
                    ]
                yield from (
                    (k, n, node.lineno) for k, n in used if n not in (known.filters if k == "filter" else known.tests)
                )
            yield from (
                ("test", t.name, t.lineno) for t in program.tree.find_all(nodes.Test) if t.name not in known.tests
            )
            # A variable that is tested for may be a function which some runtime provides.
            defined = {name_of(test.node) for test in program.tree.find_all(nodes.Test)}
            defined |= {macro.name for macro in program.tree.find_all(nodes.Macro)}
            defined |= {name.name for name in program.tree.find_all(nodes.Name) if name.ctx != "load"}
            for call in program.tree.find_all(nodes.Call):
                if isinstance(call.node, nodes.Name) and call.node.name in program.variables - defined:
                    yield "macro", call.node.name, call.lineno


def _owner_of_content(node: nodes.Node) -> str | None:
    """`m` for `m.content`, also when that is filtered or sliced."""
    while isinstance(node, nodes.Filter) or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)):
        if node.node is None:
            return None
        node = node.node
    if isinstance(node, nodes.Getattr | nodes.Getitem) and name_of(node) == "content":
        return node.node.name if isinstance(node.node, nodes.Name) else None
    return None


def unique(values: Any) -> list[Any]:
    return list({quote(value): value for value in values}.values())[:MOST_NAMES]


def name_of(node: nodes.Node) -> str | None:
    """The last name of `a`, `a.b`, `a["b"]`, `a.get("b")` or `a | filter`."""
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.Getattr):
        return node.attr
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        return str(node.arg.value)
    if (
        isinstance(node, nodes.Call)
        and name_of(node.node) == "get"
        and node.args
        and isinstance(node.args[0], nodes.Const)
    ):
        return str(node.args[0].value)
    return name_of(node.node) if isinstance(node, nodes.Filter) and node.node else None


def constants_in(node: nodes.Node) -> list[Any]:
    items = node.items if isinstance(node, nodes.List | nodes.Tuple) else [node]
    return [item.value for item in items if isinstance(item, nodes.Const) and item.value is not None]


def compared_in(tree: nodes.Template) -> dict[str, list[Any]]:
    """The constants that each name is compared with."""
    found: dict[str, list[Any]] = {}
    for comparison in tree.find_all(nodes.Compare):
        left, right = comparison.expr, comparison.ops[0].expr
        for named, constant in ((left, right), (right, left)):
            if name := name_of(named):
                found.setdefault(name, []).extend(constants_in(constant))
    return found


def sieves_in(tree: nodes.Template) -> Iterator[nodes.Filter]:
    """The filters that compare each item with a constant, as `reject("equalto", "python")` does."""
    return (node for node in tree.find_all(nodes.Filter) if node.name in ("select", "reject"))


def is_collection(tree: nodes.Template, name: str) -> bool:
    looked_into = [loop.iter for loop in tree.find_all(nodes.For)]
    looked_into += [sieve.node for sieve in sieves_in(tree) if sieve.node]
    looked_into += [operand.expr for operand in tree.find_all(nodes.Operand) if operand.op in ("in", "notin")]
    looked_into += [access.node for access in tree.find_all((nodes.Getattr, nodes.Getitem))]  # type: ignore[attr-defined]
    return any(name_of(node) == name for node in looked_into)


def phrases_in(tree: nodes.Template) -> list[str]:
    """Text that the template looks for inside a message."""
    sought = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
    for call in tree.find_all(nodes.Call):
        if name_of(call.node) in ("startswith", "endswith", "split", "replace"):
            sought += call.args[:1]
    return unique(value for node in sought for value in constants_in(node) if isinstance(value, str) and value.strip())


def fields_in(tree: nodes.Template) -> list[str]:
    """Keys that the template reads, other than those which the fixed chats have."""
    names = [
        name_of(node) for node in tree.find_all((nodes.Getattr, nodes.Getitem, nodes.Call)) if not _is_plain_call(node)
    ]
    own = {target.attr for target in tree.find_all(nodes.NSRef)} | {"role", "content", "type", "function", "tool_calls"}
    own |= {*dir(str), *dir(dict), *dir(list), "first", "last", "index0", "length", "previtem", "nextitem"}
    return unique(name for name in [*names, *phrases_in(tree)] if name and name.isidentifier() and name not in own)


def _is_plain_call(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Call) and name_of(node.node) != "get"
