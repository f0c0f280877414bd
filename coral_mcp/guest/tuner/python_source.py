"""Finds the numbers in Python source."""

import ast
import re
import warnings
from collections.abc import Iterator
from itertools import accumulate

from coral_mcp.guest.tuner.constants import Literal, parse

BOM = "\ufeff"
# Numbers in these describe or check a program, and do not steer it.
INERT = (ast.JoinedStr, ast.Assert, ast.Raise, ast.pattern)


def find(text: str) -> list[Literal]:
    """Source that does not parse has no numbers."""
    source = text.removeprefix(BOM)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            numbers = list(_numbers(ast.parse(source), ""))
    except (SyntaxError, ValueError, RecursionError):
        return []
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", source)
    starts = list(accumulate(map(len, lines), initial=len(text) - len(source)))

    def offset(line: int, column: int) -> int:  # `ast` counts columns in bytes
        return starts[line - 1] + len(lines[line - 1].encode()[:column].decode())

    literals = []
    for node, name, signed in numbers:
        start = offset(node.lineno, node.col_offset)
        end = offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        if number := parse(text[start:end]):
            literals.append(Literal(start, end, *number, signed=signed, name=name))
    return sorted(literals, key=lambda literal: literal.start)


def _numbers(node: ast.AST, name: str, signed: bool = True) -> Iterator[tuple[ast.expr, str, bool]]:
    if isinstance(node, ast.expr) and _is_number(node):
        yield node, name, signed
    elif not isinstance(node, INERT):
        # A minus sign before the base of a power would apply to the whole power.
        base = node.left if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) else None
        for child, child_name in _children(node, name):
            yield from _numbers(child, child_name, child is not base)


def _is_number(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        inner = node.operand
        if (inner.lineno, inner.col_offset) == (node.lineno, node.col_offset + 1):
            node = inner
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _children(node: ast.AST, name: str) -> list[tuple[ast.AST, str]]:
    """The parts of a node that are worth searching, each with the name that it is given."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if len(targets) == len(values):
            return [(value, _name(target)) for target, value in zip(targets, values, strict=True)]
        case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
            return [(value, _name(target))]
        case ast.keyword(arg=argument, value=value):
            return [(value, argument or "")]
        case ast.arguments():
            positional = reversed([*node.posonlyargs, *node.args])
            pairs = [
                *zip(reversed(node.defaults), positional, strict=False),
                *zip(node.kw_defaults, node.kwonlyargs, strict=True),
            ]
            return [(default, parameter.arg) for default, parameter in pairs if default]
        case ast.Dict(keys=keys, values=values):
            return [(value, _name(key)) for key, value in zip(keys, values, strict=True)]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [(item, name and f"{name}[{index}]") for index, item in enumerate(items)]
        case ast.Subscript(value=value, slice=index) if _is_number(index):
            return [(value, "")]
        case ast.Call():
            return _arguments(node, name)
    return [(child, "") for child in ast.iter_child_nodes(node)]


def _arguments(call: ast.Call, name: str) -> list[tuple[ast.AST, str]]:
    function = _name(call.func)
    if function in ("seed", "manual_seed", "default_rng", "Random", "RandomState", "PRNGKey", "print", "exit"):
        return []
    inherited = name if function in ("array", "asarray", "tensor") else ""
    return [(child, inherited) for child in ast.iter_child_nodes(call)]


def _name(node: ast.expr | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
    return ""
