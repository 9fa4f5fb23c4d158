"""A template's syntax tree as text that is the same for any layout, comments and names of its own variables.

A variable keeps its name wherever it may hold what the caller passed. Snapshots store a digest of this text, so it
must stay the same in every release.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError, nodes

from pytest_tokcheck.template.sandbox import parse

_SPECIAL_NAMES = ("loop", "caller", "varargs", "kwargs", "self")
_SCOPES = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.With, nodes.Scope, nodes.Block)


def canonical(source: str) -> str:
    try:
        return _Writer().text_of(parse(source))
    except (TemplateSyntaxError, RecursionError):
        return f"unparsed {source}"


@dataclass(eq=False)
class _Variable:
    name: str
    keeps_name: bool = False
    outer: "_Variable | None" = None  # which shows through wherever this one is not set yet
    uses: set[str] = field(default_factory=set)  # namespace, attribute, macro, call or other
    macros: list[list["_Variable"]] = field(default_factory=list)  # the parameters of each of its definitions

    @property
    def root(self) -> "_Variable":
        return self.outer.root if self.outer else self

    @property
    def is_plain_namespace(self) -> bool:
        return not self.keeps_name and self.uses <= {"namespace", "attribute"}

    @property
    def is_plain_macro(self) -> bool:
        return not self.keeps_name and self.uses <= {"macro", "call"} and len(self.macros) == 1


class _Member(NamedTuple):
    """An attribute of what may be a namespace, or a keyword in the call of what may be a macro."""

    owner: _Variable
    name: str


class _Scope:
    def __init__(self, parent: "_Scope | None", bound: Sequence[nodes.Node], body: Sequence[nodes.Node]) -> None:
        self.parent = parent
        self.is_macro = False
        self.assigned = {name for node in bound for name in _stored(node)}  # on every way to the present statement
        self.variables = {name: _Variable(name) for node in (*bound, *body) for name in _stored(node)}
        firsts = {name: node for node in reversed(body) for name in _stored(node)}
        # A macro is called later than it is defined, and never sees the caller's value of these.
        self.unconditional = {name for name, node in firsts.items() if not isinstance(node, nodes.If)}

    def find(self, name: str, *, from_macro: bool = False) -> _Variable:
        own = self.variables.get(name)
        if own and (name in self.assigned or (from_macro and name in self.unconditional)):
            return own
        if self.parent is None:
            own = self.variables.setdefault(name, _Variable(name))
            own.keeps_name = True
            return own
        outer = self.parent.find(name, from_macro=from_macro or self.is_macro)
        if own and own.root is not outer.root:
            own.root.outer = outer
        return outer


def _stored(node: nodes.Node) -> Iterator[str]:
    """The names that a statement sets in the scope around it."""
    if isinstance(node, nodes.Macro) or (isinstance(node, nodes.Name) and node.ctx != "load"):
        yield node.name
    elif isinstance(node, nodes.AssignBlock):
        yield from _stored(node.target)
    elif not isinstance(node, _SCOPES):
        for child in node.iter_child_nodes():
            yield from _stored(child)


def _leaves(body: Sequence[nodes.Node]) -> bool:
    """Whether what follows these statements is never reached."""
    for statement in body:
        calls = [node for node in statement.iter_child_nodes() if isinstance(node, nodes.Call)]
        raises = any(_is_call_of(call, "raise_exception") for call in calls) and isinstance(statement, nodes.Output)
        if raises or isinstance(statement, nodes.Break | nodes.Continue):
            return True
    return False


def _is_call_of(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Call) and isinstance(node.node, nodes.Name) and node.node.name == name


def _joined_output(body: Sequence[nodes.Node]) -> list[nodes.Node]:
    """A comment cuts text in two, and text can be written as a string."""
    joined: list[nodes.Node] = []
    for statement in body:
        for node in statement.nodes if isinstance(statement, nodes.Output) else [statement]:
            text = node.data if isinstance(node, nodes.TemplateData) else getattr(node, "value", None)
            if not isinstance(text, str):
                joined.append(node)
            elif joined and isinstance(joined[-1], nodes.Const) and isinstance(joined[-1].value, str):
                joined[-1] = nodes.Const(joined[-1].value + text)
            elif text:
                joined.append(nodes.Const(text))
    return joined


class _Writer:
    def __init__(self) -> None:
        self._words: list[str | _Variable | _Member] = []
        self._uses: list[tuple[_Variable, str]] = []
        self._macros: list[tuple[_Variable, list[_Variable]]] = []

    def text_of(self, tree: nodes.Template) -> str:
        self._body(tree.body, _Scope(None, [], tree.body))
        for variable, use in self._uses:
            variable.root.uses.add(use)
            variable.root.keeps_name |= variable.name in _SPECIAL_NAMES
        for macro, parameters in self._macros:
            macro.root.macros.append(parameters)
        for macro, parameters in self._macros:
            for parameter in () if macro.root.is_plain_macro else parameters:
                parameter.root.keeps_name = True  # A keyword that cannot be followed may name it.
        numbers: dict[object, int] = {}
        return " ".join(self._spelled(word, numbers) for word in self._words)

    def _spelled(self, word: str | _Variable | _Member, numbers: dict[object, int]) -> str:
        if isinstance(word, str):
            return word
        if isinstance(word, _Variable):
            return ascii(word.name) if word.root.keeps_name else f"#{numbers.setdefault(word.root, len(numbers))}"
        owner = word.owner.root
        if owner.is_plain_namespace and not word.name.startswith("_"):
            return f"#{numbers.setdefault((owner, word.name), len(numbers))}"
        parameters = [each.name for each in owner.macros[0]] if owner.is_plain_macro else []
        return f"@{parameters.index(word.name)}" if word.name in parameters else ascii(word.name)

    def _body(self, body: Sequence[nodes.Node], scope: _Scope) -> None:
        self._any(_joined_output(body), scope)

    def _any(self, value: Any, scope: _Scope) -> None:
        if isinstance(value, list):
            self._words.append("[")
            for item in value:
                self._any(item, scope)
            self._words.append("]")
        elif isinstance(value, nodes.Node):
            self._words.append(f"({type(value).__name__}")
            getattr(self, f"_{type(value).__name__.lower()}_node", self._fields)(value, scope)
            self._words.append(")")
        else:
            self._words.append(ascii(value))

    def _fields(self, node: nodes.Node, scope: _Scope) -> None:
        for _, value in node.iter_fields():
            self._any(value, scope)

    def _use(self, variable: _Variable, use: str) -> _Variable:
        self._words.append(variable)
        self._uses.append((variable, use))
        return variable

    def _store(self, name: str, scope: _Scope, use: str) -> _Variable:
        scope.assigned.add(name)
        return self._use(scope.variables[name], use)

    def _name_node(self, node: nodes.Name, scope: _Scope) -> None:
        if node.ctx == "load":
            self._use(scope.find(node.name), "other")
        else:
            self._store(node.name, scope, "other")

    def _nsref_node(self, node: nodes.NSRef, scope: _Scope) -> None:
        self._words.append(_Member(self._use(scope.find(node.name), "attribute"), node.attr))

    def _getattr_node(self, node: nodes.Getattr, scope: _Scope) -> None:
        if isinstance(node.node, nodes.Name):
            self._nsref_node(nodes.NSRef(node.node.name, node.attr), scope)
        else:
            self._fields(node, scope)

    def _call_node(self, node: nodes.Call, scope: _Scope) -> None:
        if not isinstance(node.node, nodes.Name) or node.dyn_kwargs:
            self._fields(node, scope)
            return
        self._keywords(self._use(scope.find(node.node.name), "call"), node, scope)
        self._any([node.args, node.dyn_args], scope)

    def _keywords(self, owner: _Variable, call: nodes.Call, scope: _Scope) -> None:
        for keyword in call.kwargs:
            self._words.append(_Member(owner, keyword.key))
            self._any(keyword.value, scope)

    def _assign_node(self, node: nodes.Assign, scope: _Scope) -> None:
        call, target = node.node, node.target
        if isinstance(call, nodes.Call) and isinstance(target, nodes.Name) and _is_call_of(call, "namespace"):
            has_only_keywords = not (call.args or call.dyn_args or call.dyn_kwargs)
            self._any([call.node, call.args, call.dyn_args, call.dyn_kwargs], scope)
            self._keywords(scope.variables[target.name], call, scope)
            self._store(target.name, scope, "namespace" if has_only_keywords else "other")
        else:
            self._any([call, target], scope)

    def _assignblock_node(self, node: nodes.AssignBlock, scope: _Scope) -> None:
        self._inner(scope, [], node.body, node.filter)
        self._any(node.target, scope)

    def _if_node(self, node: nodes.If, scope: _Scope) -> None:
        before, ways = set(scope.assigned), []
        for test, body in [*((branch.test, branch.body) for branch in (node, *node.elif_)), (None, node.else_)]:
            scope.assigned = set(before)
            self._any(test, scope)
            self._body(body, scope)
            if not _leaves(body):
                ways.append(scope.assigned)
        scope.assigned = set.intersection(*ways) if ways else before

    def _for_node(self, node: nodes.For, scope: _Scope) -> None:
        self._any([node.iter, node.recursive], scope)
        self._inner(scope, [node.target], node.body, node.test)
        self._inner(scope, [], node.else_)

    def _macro_node(self, node: nodes.Macro, scope: _Scope) -> None:
        macro = self._store(node.name, scope, "macro")
        inner = self._inner(scope, node.args, node.body, node.defaults, is_macro=True)
        self._macros.append((macro, [inner.variables[parameter.name] for parameter in node.args]))

    def _callblock_node(self, node: nodes.CallBlock, scope: _Scope) -> None:
        self._any(node.call, scope)
        inner = self._inner(scope, node.args, node.body, node.defaults)
        for parameter in node.args:
            inner.variables[parameter.name].keeps_name = True

    def _with_node(self, node: nodes.With, scope: _Scope) -> None:
        self._any(node.values, scope)
        self._inner(scope, node.targets, node.body)

    def _filterblock_node(self, node: nodes.FilterBlock, scope: _Scope) -> None:
        self._inner(scope, [], node.body, node.filter)

    def _scope_node(self, node: nodes.Scope | nodes.Block, scope: _Scope) -> None:
        self._inner(scope, [], node.body, [value for name, value in node.iter_fields() if name != "body"])

    _block_node = _scope_node

    def _inner(
        self,
        outer: _Scope,
        bound: Sequence[nodes.Node],
        body: Sequence[nodes.Node],
        heading: Any = None,
        *,
        is_macro: bool = False,
    ) -> _Scope:
        scope = _Scope(outer, bound, body)
        scope.is_macro = is_macro
        self._any([list(bound), heading], scope)
        self._body(body, scope)
        return scope
