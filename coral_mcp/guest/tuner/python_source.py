"""Finds the numbers in Python source."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from itertools import accumulate

from coral_mcp.guest.tuner.constants import Literal, parse_number

BOM = "\ufeff"
# Numbers in these describe or check a program, and do not steer it.
INERT = (ast.JoinedStr, ast.Assert, ast.Raise, getattr(ast, "pattern", ast.Raise))  # Python 3.9 has no patterns.


def literals_in_python(text: str) -> list[Literal]:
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
        if number := parse_number(text[start:end]):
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
    if isinstance(node, ast.Assign):
        target, value = node.targets[0], node.value
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            return [(item, _node_name(target.elts[index])) for index, item in enumerate(value.elts)]
        return [(value, _node_name(target))]
    if isinstance(node, ast.AnnAssign) and node.value:
        return [(node.value, _node_name(node.target))]
    if isinstance(node, ast.keyword):
        return [(node.value, node.arg or "")]
    if isinstance(node, ast.arguments):
        positional = reversed([*node.posonlyargs, *node.args])
        pairs = [*zip(reversed(node.defaults), positional), *zip(node.kw_defaults, node.kwonlyargs)]  # noqa: B905
        return [(default, parameter.arg) for default, parameter in pairs if default]
    if isinstance(node, ast.Dict):
        return [(value, _node_name(key)) for key, value in zip(node.keys, node.values)]  # noqa: B905
    if isinstance(node, (ast.List, ast.Tuple)):
        return [(item, name and f"{name}[{index}]") for index, item in enumerate(node.elts)]
    if isinstance(node, ast.Subscript) and _is_number(node.slice):
        return [(node.value, "")]
    if isinstance(node, ast.Call):
        return _arguments(node, name)
    return [(child, "") for child in ast.iter_child_nodes(node)]


def _arguments(call: ast.Call, name: str) -> list[tuple[ast.AST, str]]:
    function = _node_name(call.func)
    if function in ("seed", "manual_seed", "default_rng", "Random", "RandomState", "PRNGKey", "print", "exit"):
        return []
    inherited = name if function in ("array", "asarray", "tensor") else ""
    return [(child, inherited) for child in ast.iter_child_nodes(call)]


def _node_name(node: ast.expr | None) -> str:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
