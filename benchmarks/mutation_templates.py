"""Small edits of a template's syntax tree, and edits that only reformat it."""

import json
import re
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from jinja2 import nodes
from transformers.utils.chat_template_utils import _compile_jinja_template

_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in"}
_SWAPS = {"eq": "ne", "ne": "eq", "gt": "gteq", "gteq": "gt", "lt": "lteq", "lteq": "lt", "in": "notin", "notin": "in"}
_NAMES = {"first": "last", "last": "first", "index": "index0", "index0": "index", "strip": "lstrip", "lstrip": "strip"}
_NAMES |= {"rstrip": "strip", "startswith": "endswith", "endswith": "startswith"}


def parse(source: str) -> nodes.Template:
    tree: nodes.Template = _compile_jinja_template("").environment.parse(source)
    return tree


def _join(items: Any) -> str:
    return ", ".join(map(_expression, items))


def _arguments(node: Any) -> str:
    stars = [f"{star}{_expression(v)}" for star, v in (("*", node.dyn_args), ("**", node.dyn_kwargs)) if v]
    return ", ".join([*map(_expression, node.args + node.kwargs), *stars])


def _expression(node: Any) -> str:
    x = _expression
    match node:
        case None:
            return ""
        case nodes.Const(value=str() as text) | nodes.TemplateData(data=text):
            return json.dumps(text, ensure_ascii=False)
        case nodes.Const():
            return f"({node.value})"
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr():
            return f"{x(node.node)}.{node.attr}"
        case nodes.Getitem():
            return f"{x(node.node)}[{x(node.arg)}]"
        case nodes.Slice():
            return f"{x(node.start)}:{x(node.stop)}:{x(node.step)}"
        case nodes.List():
            return f"[{_join(node.items)}]"
        case nodes.Tuple():
            return f"({_join(node.items)}{',' if node.items else ''})"
        case nodes.Dict():
            return f"{{ {_join(node.items)} }}"
        case nodes.Pair():
            return f"{x(node.key)}: {x(node.value)}"
        case nodes.Keyword():
            return f"{node.key}={x(node.value)}"
        case nodes.Call():
            return f"{x(node.node)}({_arguments(node)})"
        case nodes.Filter(node=None):
            return f"{node.name}({_arguments(node)})"
        case nodes.Filter() | nodes.Test():
            return f"({x(node.node)} {'is' if isinstance(node, nodes.Test) else '|'} {node.name}({_arguments(node)}))"
        case nodes.BinExpr():
            return f"({x(node.left)} {node.operator} {x(node.right)})"
        case nodes.UnaryExpr():
            return f"({node.operator} {x(node.node)})"
        case nodes.Concat():
            return f"({' ~ '.join(map(x, node.nodes))})"
        case nodes.Compare():
            return f"({x(node.expr)}{''.join(f' {_COMPARISONS[o.op]} {x(o.expr)}' for o in node.ops)})"
        case nodes.CondExpr():
            return f"({x(node.expr1)} if {x(node.test)}{f' else {x(node.expr2)}' if node.expr2 else ''})"
    raise NotImplementedError(type(node).__name__)


def unparse(node: Any) -> str:
    """Jinja has no printer. This one puts a tag on each line, and all text in quotes."""
    x = _expression

    def tag(text: str, body: Any = ()) -> str:
        return f"{{%- {text} -%}}\n{unparse(list(body))}"

    match node:
        case list():
            return "".join(map(unparse, node))
        case nodes.Template():
            return unparse(node.body)
        case nodes.Output():
            return "".join(f"{{{{- {x(part)} -}}}}\n" for part in node.nodes)
        case nodes.If():
            arms = tag(f"if {x(node.test)}", node.body) + "".join(tag(f"elif {x(e.test)}", e.body) for e in node.elif_)
            return arms + (tag("else", node.else_) if node.else_ else "") + tag("endif")
        case nodes.For():
            head = f"for {x(node.target)} in {x(node.iter)}" + (f" if {x(node.test)}" if node.test else "")
            loop = tag(head + " recursive" * node.recursive, node.body)
            return loop + (tag("else", node.else_) if node.else_ else "") + tag("endfor")
        case nodes.Assign():
            return tag(f"set {x(node.target)} = {x(node.node)}")
        case nodes.AssignBlock():
            return tag(f"set {x(node.target)}{f' | {x(node.filter)}' if node.filter else ''}", node.body) + tag(
                "endset"
            )
        case nodes.FilterBlock():
            return tag(f"filter {x(node.filter)}", node.body) + tag("endfilter")
        case nodes.Macro():
            defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={x(value)}" for value in node.defaults]
            names = ", ".join(name.name + default for name, default in zip(node.args, defaults, strict=True))
            return tag(f"macro {node.name}({names})", node.body) + tag("endmacro")
        case nodes.CallBlock(call=nodes.Call(node=nodes.ExtensionAttribute())):
            return tag("generation", node.body) + tag("endgeneration")
        case nodes.Break() | nodes.Continue():
            return tag(type(node).__name__.lower())
    raise NotImplementedError(type(node).__name__)


# An operator returns the node that takes the place of the given one, or None if it does not apply.
Operator = Callable[[Any, Random], Any]


def _change_text(pattern: str, new: str) -> Operator:
    def change(node: Any, rng: Random) -> Any:
        text = node.data if isinstance(node, nodes.TemplateData) else isinstance(node, nodes.Const) and node.value
        if not isinstance(text, str) or not (found := list(re.finditer(pattern, text))):
            return None
        match = rng.choice(found)
        return nodes.Const(text[: match.start()] + new + text[match.end() :])

    return change


def _negate(node: Any, _: Random) -> Any:
    if isinstance(node, nodes.If):
        return nodes.If(nodes.Not(node.test), node.body, node.elif_, node.else_)
    return nodes.CondExpr(nodes.Not(node.test), node.expr1, node.expr2) if isinstance(node, nodes.CondExpr) else None


def _swap_connective(node: Any, _: Random) -> Any:
    other = {nodes.And: nodes.Or, nodes.Or: nodes.And}.get(type(node))
    return other and other(node.left, node.right)


def _change_constant(node: Any, rng: Random) -> Any:
    if not isinstance(node, nodes.Const) or not isinstance(node.value, int):
        return None
    return nodes.Const(not node.value if isinstance(node.value, bool) else node.value + rng.choice((-1, 1)))


OPERATORS: dict[str, Operator] = {
    "change a word": _change_text(r"[A-Za-z]{2,}", "other"),
    "drop a space or line break": _change_text(r"\s", ""),
    "negate a condition": _negate,
    "swap a comparison": lambda n, _: nodes.Operand(_SWAPS[n.op], n.expr) if isinstance(n, nodes.Operand) else None,
    "swap and with or": _swap_connective,
    "drop an operand": lambda n, r: r.choice((n.left, n.right)) if isinstance(n, nodes.And | nodes.Or) else None,
    "drop a filter": lambda n, _: n.node if isinstance(n, nodes.Filter) else None,
    "drop a statement": lambda n, _: (
        nodes.Output([]) if isinstance(n, nodes.Output | nodes.Assign | nodes.Break | nodes.Continue) else None
    ),
    "change an index or a flag": _change_constant,
    "swap an attribute": lambda n, _: (
        nodes.Getattr(n.node, _NAMES[n.attr], "load") if isinstance(n, nodes.Getattr) and n.attr in _NAMES else None
    ),
}


def _places(node: nodes.Node) -> Iterator[tuple[Any, Any, nodes.Node]]:
    """Each node, with the list or the attributes that hold it and its key there."""
    for name, value in node.iter_fields():
        held = (
            [(value, n, item) for n, item in enumerate(value)] if type(value) is list else [(vars(node), name, value)]
        )
        for holder, key, child in held:
            if isinstance(child, nodes.Node):
                yield holder, key, child
                yield from _places(child)


def edits(source: str, rng: Random, number: int) -> Iterator[tuple[str, str]]:
    """Distinct edited sources: an operator at random, then a place at random."""
    tree = parse(source)
    places, seen = list(_places(tree)), {unparse(tree)}
    for _ in range(number * 10):
        label = rng.choice(list(OPERATORS))
        options = [(*place, new) for place in places if (new := OPERATORS[label](place[2], rng)) is not None]
        if not options or len(seen) > number:
            continue
        holder, key, old, new = rng.choice(options)
        holder[key] = new
        edited = unparse(tree)
        holder[key] = old
        if edited not in seen:
            seen.add(edited)
            shown = old.test if isinstance(old, nodes.If) else old.expr if isinstance(old, nodes.Operand) else old
            text = _expression(shown) if isinstance(shown, nodes.Expr) else unparse(shown).strip()
            yield f"{label}, line {old.lineno or shown.lineno}: {text[:110]!a}", edited


def _rename_loop_variable(source: str, rng: Random) -> str:
    tree = parse(source)
    loops = [loop for loop in tree.find_all(nodes.For) if isinstance(loop.target, nodes.Name)]
    if loops:
        loop = rng.choice(loops)
        old, outside = loop.target.name, {id(name) for name in (loop.iter, *loop.iter.find_all(nodes.Name))}
        for name in loop.find_all(nodes.Name):
            if name.name == old and id(name) not in outside:
                name.name = "renamed_item"
    return unparse(tree)


def _comment(source: str, rng: Random) -> str:
    lines = unparse(parse(source)).split("\n")
    lines.insert(rng.randrange(len(lines)), "{#- Checked against the model card. -#}")
    return "\n".join(lines)


FORMATTING: dict[str, Callable[[str, Random], str]] = {
    "a leading comment": lambda source, _: "{# Version 2 #}\n" + source,
    "a comment inside": _comment,
    "a tag on each line": lambda source, _: unparse(parse(source)),
    "a renamed loop variable": _rename_loop_variable,
    "CRLF": lambda source, _: source.replace("\n", "\r\n"),
}
