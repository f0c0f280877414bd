"""Works out which quantities a script prints, from its source. Nothing is run."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from coral_mcp.guest.kit import selection
from coral_mcp.guest.kit.readings import Reading, Stream

_VALUE = "7.25"
"""A placeholder for the values that a print statement fills in."""
_PLACEHOLDER = re.compile(r"\$?\{[^{}]*\}|\$\(\(.*?\)\)|\$\(.*?\)|\$\w+|%(?:\(\w+\))?[-+ #0-9.,]*l*[dfgeisuv]")
_STATEMENT = re.compile(r"\b(?:print\w*|f?printf|echo|log|cout)\b((?:\"(?:\\.|[^\"\\\n])*\"|[^;\"\n])*)", re.IGNORECASE)
_LITERAL = re.compile(r"\"((?:\\.|[^\"\\])*)\"|'([^']*)'|`([^`]*)`")
_HELD_OUT = re.compile(r"\b(val|valid|validation|test|eval|dev|final)\b")
_RESOURCES = re.compile(r"\b(steps|size|bytes|memory|length)\b")


@dataclass(frozen=True)
class Printed:
    reading: Reading
    pattern: str | None
    """Selects it in the script's output. None if the source does not show enough of the line."""


def quantities(name: str, source: str) -> list[Printed]:
    """The quantities that a script prints, in the order of its source."""
    found = {}
    for line in _python_lines(source) if name.endswith(".py") else _other_lines(source):
        stream = Stream("stdout", line)
        for reading in (each for readings in stream.lines() for each in readings):
            if reading.text.startswith(_VALUE) and not reading.incidental:
                # A line that opens with another value may be printed for each of several benchmarks.
                varies = re.match(rf"\W*{_VALUE}.*{_VALUE}", line[: reading.end])
                pattern = None if varies or not reading.label else selection.pattern_for(stream, reading)
                found[reading.name, reading.unit] = Printed(reading, pattern)
    return list(found.values())


def likeliest(found: list[Printed], readme: str, *, benchmark: bool) -> list[Printed]:
    """The quantities that look most like the score. Several mean that the source does not tell."""

    def rank(each: Printed) -> tuple[bool, ...]:
        reading = each.reading
        quality = not reading.timed and not _RESOURCES.search(reading.words)
        named = len(reading.label) > 2 and re.search(rf"[*`]{re.escape(reading.label)}[*`]", readme)
        held_out = _HELD_OUT.search(reading.words)
        return (reading.timed if benchmark else quality, bool(named), quality, bool(held_out))

    measures = [each for each in found if each.reading.direction or re.search(r"\bscore\b", each.reading.words)]
    best = max(map(rank, measures), default=())
    # A time or a size beside a quantity that is not recognised may be only a detail.
    if len(measures) < len(found) and not any(best[:2]):
        return []
    return [each for each in measures if rank(each) == best]


def _python_lines(source: str) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        yield from _other_lines(source)
        return
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda each: each.lineno):
        function = getattr(call.func, "id", getattr(call.func, "attr", ""))
        if function in ("print", "print0"):
            yield " ".join(map(_text, call.args))
        elif function == "info" and call.args:
            yield _filled(_text(call.args[0]))


def _text(node: ast.AST) -> str:
    match node:
        case ast.Constant(value=str(value)):
            return value
        case ast.JoinedStr(values=parts):
            return "".join(map(_text, parts))
        case ast.BinOp(left=left, op=ast.Add(), right=right) if _text(left) + _text(right) != 2 * _VALUE:
            return _text(left) + _text(right)
        case ast.BinOp(left=template, op=ast.Mod()) | ast.Call(func=ast.Attribute(value=template, attr="format")):
            return _filled(_text(template))
    return _VALUE


def _other_lines(source: str) -> Iterator[str]:
    for statement in _STATEMENT.finditer(source):
        literals = list(_LITERAL.finditer(statement[1]))
        if len(literals) > 1:
            continue
        text = "".join(literals[0].groups("")) if literals else statement[1].strip()
        line = _filled(text.replace("\\n", "\n").replace("\\t", "\t"))
        appended = literals and _VALUE not in line and re.match(r"\s*(,|\+|<<)", statement[1][literals[0].end() :])
        yield f"{line} {_VALUE}" if appended else line


def _filled(template: str) -> str:
    return _PLACEHOLDER.sub(_VALUE, template).replace("%%", "%")
