"""Run a chat template as transformers does, but with a stopped clock, limits, and a record of the branches taken."""

import json
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from random import Random
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pytest_tokcheck.core.errors import Broken, Refused, Runaway, first_line
from pytest_tokcheck.core.lazy import lazy
from pytest_tokcheck.template.limits import LimitedEnvironment, OverLimit

FROZEN_TIME = datetime(2025, 1, 15, 12, 0, 0)
# What stands around a generation block's text when a rendering asks to see them.
BLOCK_START, BLOCK_END = "\U000f0001", "\U000f0002"


@dataclass(frozen=True)
class Branch:
    line: int
    literals: str  # the text that it holds, without that of the branches inside it


def parse(source: str) -> nodes.Template:
    """Raises TemplateSyntaxError."""
    return jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]).parse(
        source
    )


class Program:
    """A compiled template. Raises Broken for a syntax error."""

    def __init__(self, source: str) -> None:
        self.taken: set[int] = set()  # indexes into `branches`, of the last rendering
        self._source = source
        self._now = FROZEN_TIME
        self._mark_blocks = False
        self.environment = environment = self._make_environment()
        try:
            self.tree = environment.parse(source)
            instrumenter = _Instrumenter()
            instrumented = instrumenter.visit(environment.parse(source)).set_environment(environment)
            self._template = environment.from_string(instrumented)
            self.variables = frozenset(meta.find_undeclared_variables(self.tree))
        except jinja2.TemplateSyntaxError as error:
            raise Broken(error.message or "syntax error", error.lineno) from None
        except (RecursionError, SyntaxError, MemoryError, ValueError) as error:
            raise Broken(f"Jinja cannot compile it ({first_line(error)})") from None
        self.branches = instrumenter.branches
        self._line_of = cache(self._template.get_corresponding_lineno)
        self.has_generation_blocks = any(name.name == "generation_block" for name in self.tree.find_all(nodes.Name))
        self.variables -= {"generation_block"}

    def render(self, context: Mapping[str, Any], *, now: datetime = FROZEN_TIME, mark_blocks: bool = False) -> str:
        self.taken, self._now, self._mark_blocks = set(), now, mark_blocks
        try:
            return self.environment.run(self._template, context)
        except Refused as refusal:
            raise Refused(refusal.message, self._line(refusal)) from None
        except OverLimit as error:
            raise Runaway(str(error), self._line(error)) from None
        except RecursionError as error:
            raise Broken("it recurses without end", self._line(error)) from None
        except MemoryError as error:
            raise Runaway("it ran out of memory", self._line(error)) from None
        except Exception as error:
            raise Broken(first_line(error), self._line(error)) from None

    def line_that_writes(self, context: Mapping[str, Any], position: int) -> int | None:
        """For a position in the output. What a macro writes counts for the line that calls it."""
        chunks: Any = self._traceable.root_render_func(self._traceable.new_context(dict(context)))
        for chunk in chunks:
            position -= len(chunk)
            if position < 0:
                return self._traceable.get_corresponding_lineno(chunks.gi_frame.f_lineno)
        return None

    @lazy
    def _traceable(self) -> jinja2.Template:
        """Jinja keeps no line for output that is constant, so here none is."""
        tree = _Instrumenter().visit(self.environment.parse(self._source))
        for output in list(tree.find_all(nodes.Output)):
            output.nodes = [_sized(node) for node in output.nodes]
        return self.environment.from_string(tree.set_environment(self.environment))

    def written_until_refusal(self, context: Mapping[str, Any]) -> str:
        """For a context that `render` refuses."""
        chunks: list[str] = []
        with suppress(Refused):
            chunks.extend(self._template.root_render_func(self._template.new_context(dict(context))))
        return "".join(chunks)

    def _line(self, error: BaseException) -> int | None:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == "<template>"]
        return self._line_of(lines[-1]) if lines else None

    def _make_environment(self) -> LimitedEnvironment:
        # A filter that takes the context is never evaluated at compile time.
        @jinja2.pass_context
        def branch(_: Context, index: int) -> bool:
            self.taken.add(index)
            environment.step()
            return True

        @jinja2.pass_context
        def sized(_: Context, value: object) -> object:
            return environment.nested(value)

        def generation_block(caller: Callable[[], str]) -> str:
            return BLOCK_START + caller() + BLOCK_END if self._mark_blocks else caller()

        environment = LimitedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        environment.filters.update(tojson=tojson, random=_pick, tokcheck_branch=branch, tokcheck_sized=sized)
        environment.globals.update(
            raise_exception=_refuse,
            namespace=_Namespace,
            strftime_now=lambda form: self._now.strftime(form),
            generation_block=generation_block,
        )
        environment.limit_filters()
        return environment


def _refuse(message: object) -> NoReturn:
    raise Refused(str(message))


def tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """transformers replaces Jinja's filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@jinja2.pass_context  # so that it is not evaluated at compile time
def _pick(_: Context, items: Sequence[Any]) -> Any:
    """Jinja's own filter draws from the generator that the user's process shares."""
    return Random().choice(items) if items else jinja2.Undefined()


class _Namespace(Namespace):
    """transformers 5 lets no name in one start with an underscore."""

    def __init__(self, /, *arguments: Any, **named: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*arguments, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name} in a namespace starts with an underscore")
        Namespace.__setitem__(self, name, value)


class _Generation(Extension):
    """`{% generation %}` marks the text that a trainer learns from."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        role_token = nodes.Call(nodes.Name("generation_block", "load"), [], [], None, None)
        return nodes.CallBlock(role_token, [], [], body).set_lineno(line)


class _Instrumenter(NodeTransformer):
    """Make each branch, loop body and macro report that it runs."""

    def __init__(self) -> None:
        self.branches: list[Branch] = []

    def visit_If(self, node: nodes.If) -> nodes.Node:
        return self._statements(node, "body", "else_")

    def visit_For(self, node: nodes.For) -> nodes.Node:
        return self._statements(node, "body", "else_")

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        return self._statements(node, "body")

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.Node:
        marks = {name: self._mark([arm], arm.lineno) for name in ("expr1", "expr2") if (arm := getattr(node, name))}
        self.generic_visit(node)
        for name, mark in marks.items():
            setattr(node, name, nodes.And(mark, getattr(node, name), lineno=node.lineno))
        return node

    def visit_Concat(self, node: nodes.Expr) -> nodes.Node:
        return _sized(self.generic_visit(node))

    visit_List = visit_Dict = visit_Concat

    def visit_Tuple(self, node: nodes.Tuple) -> nodes.Node:
        return self.visit_Concat(node) if node.ctx == "load" else node

    def _statements(self, node: nodes.Node, *fields: str) -> nodes.Node:
        marks = {
            name: self._mark(body, node.lineno if name == "body" else body[0].lineno)
            for name in fields
            if (body := getattr(node, name))
        }
        self.generic_visit(node)
        for name, mark in marks.items():
            getattr(node, name).insert(0, nodes.ExprStmt(mark, lineno=node.lineno))
        return node

    def _mark(self, body: list[nodes.Node], line: int) -> nodes.Filter:
        self.branches.append(Branch(line, "".join(text for node in body for text in _literals(node))))
        return nodes.Filter(nodes.Const(len(self.branches) - 1), "tokcheck_branch", [], [], None, None, lineno=line)


def _sized(node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, "tokcheck_sized", [], [], None, None, lineno=node.lineno)


def _literals(node: nodes.Node) -> Iterator[str]:
    if isinstance(node, nodes.TemplateData):
        yield node.data
    elif isinstance(node, nodes.Const) and isinstance(node.value, str):
        yield node.value
    else:
        # Inner branches hold their own text, and `a["b"]` is only another way to write `a.b`.
        inner = ("body", "else_", "expr1", "expr2") if isinstance(node, _BRANCHING) else ()
        for child in node.iter_child_nodes(exclude=(*inner, "arg")):
            yield from _literals(child)


_BRANCHING = (nodes.If, nodes.For, nodes.Macro, nodes.CondExpr)
