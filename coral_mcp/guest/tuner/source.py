"""Finds the constants in a workspace. Start at `TunableCode`.

Python is parsed with `ast`. Other languages and configuration files are scanned with the patterns of their `Dialect`.
"""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path, PurePosixPath

from coral_mcp.guest.tuner.constants import Constant, NumberLiteral, identify, parse_number, rewrite

DOUBLE = r'"(?:\\[\s\S]|[^"\\])*"'
SINGLE = r"'(?:\\[\s\S]|[^'\\\n])*'"
CHARACTER = r"'(?:\\[^\n][^'\n]{0,8}|[^'\\\n])'"  # so that a lifetime or a transpose opens no string
TRIPLE = r'"""[\s\S]*?"""' + r"|'''[\s\S]*?'''"
BACKTICK = r"`(?:\\[\s\S]|[^`\\])*`"
HASH = r"#.*"
SPACED_HASH = r"(?<!\S)#.*"
SLASHES = r"//.*"
BLOCK = r"/\*[\s\S]*?(?:\*/|\Z)"
NESTED_BLOCK = r"/\*(?:/\*[\s\S]*?\*/|[\s\S])*?(?:\*/|\Z)"
DIRECTIVE = r"^[ \t]*#[ \t]*(?:include|pragma|if|elif|line|version|error)\b.*"
CPP_RAW = r'(?:u8|[uUL])?R"(?P<tag>[^\s(]{0,16})\([\s\S]*?\)(?P=tag)"'
RUST_RAW = r'b?r(?P<tag>#*)"[\s\S]*?"(?P=tag)'
PATTERN = r"(?:[=(,:!&|?]|\breturn)[ \t]*/(?![/*])(?:\\.|\[(?:\\.|[^\]\\\n])*\]|[^/\\\n\[])+/"
HEREDOC = r"<<[-~]?[ \t]*['\"]?(?P<tag>[A-Za-z_]\w*)[\s\S]*?^[ \t]*(?P=tag)$"
YAML_BLOCK = r"^(?P<indent>[ ]*+(?:- )?+)(?:[^\n#]*:[ ]+)?[|>][-+\d]*[ \r]*(?:#.*)?(?:\n(?:[ ]*\r?$|{deeper}.*))*"
YAML_DEEPER = r"(?:(?P=indent)[ ]|[ ]{2,}(?![ ]|- |[\w-]+:))"
YAML_QUOTED = r"""(?<![^\s\[{,:])(?:'[^']*'|"(?:\\[\s\S]|[^"\\])*")"""

# A whole word that starts like a number, so that no part of a version, a date or `0x1F` is taken for one.
WORD = r"(?P<word>(?:(?<![\w.)\]])\.)?\d(?:[eE][-+]\d|\w|\.(?![.A-Za-z_])|\.(?=[eEfF]\b|[eE][-+\d])|'(?=\d))*)"
IDENTIFIER = r"[$@]\w+|[^\W\d]\w*"
NUMBER = re.compile(r"([\d.](?:[\d_.]*[\d.])?(?:[eE][-+]?\d+)?)(?:_?[iuf](?:8|16|32|64|128|size)|[fFdDlLuU]{1,3})?")
SIGN_MAY_FOLLOW = re.compile(r"(?:[=(\[{,:*/<>?]|\breturn|<-|#define\s+\w+\s|^\s*-\s|^)\s*$")
NAMES = [
    re.compile(r"#\s*define\s+(\w+)\s+\(?$"),
    re.compile(r"(\w+)\s*:\s*[\w<>]+\s*=\s*$"),
    re.compile(r"\b(?:const|var)\s+(\w+)\s+u?(?:int|float)\d*\s*=\s*$"),
    re.compile(r"""([A-Za-z_][\w-]*)["']?\s*(?::=|<-|=|:)\s*$"""),
    re.compile(r"--([A-Za-z][\w-]*)\s+$"),
]
LISTED = re.compile(r"""([A-Za-z_][\w-]*)["']?\s*[=:]\s*\[([^\[\]]*)$""")
VALUE_START = re.compile(r"""(?:^\s*(?:-\s+)*(?:[\w."'-]+\s*(?:=|:\s)\s*)?|(?:[\[{,]|[{,]\s*[\w"'-]+\s*[=:]|":)\s*)$""")
VALUE_END = re.compile(r"[ \t]*(?:[,\]}#;\r\n]|\Z)")
SHELL_VALUE = re.compile(r"(?:\w=|\s--[\w-]+\s+)$")
SHELL_END = re.compile(r"[\s;]|\Z")
CONTEXT = 120


@dataclass(frozen=True)
class Dialect:
    """`skipped` matches comments and strings. In a `config` or `shell` file only whole values are numbers."""

    skipped: tuple[str, ...]
    kind: str = "code"


_DIALECTS = {
    "c h cc cpp cxx hpp hh cu cuh cl glsl metal": Dialect((SLASHES, BLOCK, DIRECTIVE, CPP_RAW, DOUBLE, CHARACTER)),
    "java cs kt scala swift zig": Dialect((SLASHES, BLOCK, TRIPLE, DOUBLE, CHARACTER)),
    "go": Dialect((SLASHES, BLOCK, r"`[^`]*`", DOUBLE, CHARACTER)),
    "rs": Dialect((SLASHES, NESTED_BLOCK, r"#!?\[.*\]", RUST_RAW, DOUBLE, CHARACTER)),
    "js mjs cjs ts mts": Dialect((SLASHES, BLOCK, PATTERN, BACKTICK, DOUBLE, SINGLE)),
    "jl": Dialect((r"#=[\s\S]*?=#", HASH, TRIPLE, DOUBLE, CHARACTER)),
    "r pyx": Dialect((HASH, TRIPLE, DOUBLE, SINGLE)),
    "rb": Dialect((r"^=begin[\s\S]*?^=end", HASH, HEREDOC, PATTERN, DOUBLE, SINGLE)),
    "lua": Dialect((r"(?:--)?\[(?P<tag>=*)\[[\s\S]*?\](?P=tag)\]", r"--.*", DOUBLE, SINGLE)),
    "sh bash": Dialect((SPACED_HASH, HEREDOC, DOUBLE, r"'[^']*'"), "shell"),
    "json": Dialect((SLASHES, BLOCK, DOUBLE), "config"),
    "toml": Dialect((HASH, TRIPLE, DOUBLE, r"'[^'\n]*'"), "config"),
    "ini cfg conf properties": Dialect((r"[#;].*", r'"[^"\n]*"', r"^\[.*"), "config"),
    "yaml yml": Dialect((SPACED_HASH, YAML_BLOCK.replace("{deeper}", YAML_DEEPER), YAML_QUOTED), "config"),
}
DIALECTS = {f".{suffix}": dialect for suffixes, dialect in _DIALECTS.items() for suffix in suffixes.split()}


def literals_in_text(text: str, dialect: Dialect) -> Iterator[NumberLiteral]:
    """The numbers outside comments and strings."""
    tokens = re.compile("|".join([*dialect.skipped, IDENTIFIER, WORD]), re.MULTILINE)
    depth, position = 0, 0
    for token in tokens.finditer(text):
        between = text[position : token.start()]
        depth = max(0, depth + sum(map(between.count, "[{")) - sum(map(between.count, "]}")))
        position = token.end()
        if token["word"] and (literal := _literal(text, token, dialect, bracketed=depth > 0)):
            yield literal


def _literal(text: str, token: re.Match[str], dialect: Dialect, bracketed: bool) -> NumberLiteral | None:
    digits = NUMBER.fullmatch(token["word"])
    if not digits:
        return None
    start, end = token.start(), token.start() + digits.end(1)
    before = text[max(0, start - CONTEXT) : start].rpartition("\n")[2]
    if before.endswith(".") and not before.endswith(".."):  # a tuple's field
        return None
    if before.endswith("-") and not before.endswith("<-") and SIGN_MAY_FOLLOW.search(before[:-1]):
        start, before = start - 1, before[:-1]
    if not _stands_alone(before, text[end : end + CONTEXT], dialect, bracketed):
        return None
    number = parse_number(text[start:end])
    signed = bool(SIGN_MAY_FOLLOW.search(before)) and not before.endswith("<")
    return NumberLiteral(start, end, *number, signed=signed, name=_name_before(before)) if number else None


def _stands_alone(before: str, after: str, dialect: Dialect, bracketed: bool) -> bool:
    if dialect.kind == "shell":
        return bool(SHELL_VALUE.search(before) and SHELL_END.match(after))
    if dialect.kind == "config":
        in_prose = not bracketed and (before.rstrip().endswith(",") or after.lstrip(" ").startswith(","))
        return bool(VALUE_START.search(before) and VALUE_END.match(after)) and not in_prose
    return not (re.search(r"[\w\])]\[$", before) and after.startswith("]"))  # an index, or an array's size


def _name_before(before: str) -> str:
    if listed := LISTED.search(before):
        return f"{listed[1]}[{listed[2].count(',')}]"
    return next((found[1] for pattern in NAMES if (found := pattern.search(before))), "")


BOM = "\ufeff"
# Numbers in these describe or check a program, and do not steer it.
INERT = (ast.JoinedStr, ast.Assert, ast.Raise, getattr(ast, "pattern", ast.Raise))  # Python 3.9 has no patterns.


def literals_in_python(text: str) -> list[NumberLiteral]:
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
            literals.append(NumberLiteral(start, end, *number, signed=signed, name=name))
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


MAX_FILE_BYTES = 200_000
MAX_SOURCE_NUMBERS = 2_000
MAX_CONFIG_NUMBERS = 200  # a file with more is data
MAX_LABEL = 60
SKIPPED_FOLDER = re.compile(
    r"\..*|(__)?tests?(__)?|testdata|spec|fixtures|vendor(ed)?|_vendor|third[_-]?party|external|node_modules"
    r"|site-packages|venv|build|dist|target|data(sets?)?|docs?|__pycache__",
    re.IGNORECASE,
)
SKIPPED_FILE = re.compile(
    r"\..*|tests?[_.].*|.*[_.](tests?|spec|min)\.\w+|.*Tests?\.\w+|conftest\.py|setup\.(py|cfg)|.*[-.]lock\..*"
    r"|(package|tsconfig)\.json|(pyproject|Cargo|ruff)\.toml|(tox|pytest|mypy)\.ini|data\.\w+"
)
# A better random seed is only luck, and versions and ports are not quantities.
SKIPPED_NAME = re.compile(r"(?:^|[_-])(?:seeds?|random_state|version|port)(?:$|[_\[-])", re.IGNORECASE)


@dataclass(frozen=True)
class TunableCode:
    """The files that have constants, by path, and those constants, by key."""

    files: Mapping[str, str]
    constants: Mapping[str, Constant]

    @classmethod
    def read(cls, root: Path) -> TunableCode:
        return cls.of(dict(_sources(root)))

    @classmethod
    def of(cls, files: Mapping[str, str]) -> TunableCode:
        found = [c for path, text in sorted(files.items()) for c in identify(path, text, _literals(path, text))]
        uses = Counter(constant.literal.name for constant in found)
        constants = {c.key: replace(c, label=_label(c, uses[c.literal.name] == 1)) for c in found}
        return cls({c.path: files[c.path] for c in found}, constants)

    def edits(self, values: Mapping[str, float]) -> dict[str, str]:
        """The new text of each file that these values change."""
        by_path: dict[str, dict[Constant, float]] = {}
        for key, value in values.items():
            constant = self.constants[key]
            by_path.setdefault(constant.path, {})[constant] = value
        return {path: rewrite(self.files[path], changes) for path, changes in by_path.items()}


def _label(constant: Constant, unique: bool) -> str:
    """One short word, since it goes into titles and notes."""
    name = constant.literal.name
    label = name if name and unique else f"{name}@{constant.label}".lstrip("@")
    return re.sub(r"[^\w.:/#@\[\]-]", "_", label)[-MAX_LABEL:]


def _literals(path: str, text: str) -> list[NumberLiteral]:
    suffix = PurePosixPath(path).suffix.lower()
    if suffix == ".py":
        literals, limit = literals_in_python(text), MAX_SOURCE_NUMBERS
    else:
        dialect = DIALECTS[suffix]
        literals = list(literals_in_text(text, dialect))
        limit = MAX_CONFIG_NUMBERS if dialect.kind == "config" else MAX_SOURCE_NUMBERS
    return [literal for literal in literals if not SKIPPED_NAME.search(literal.name)] if len(literals) <= limit else []


def _sources(root: Path) -> Iterator[tuple[str, str]]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not SKIPPED_FOLDER.fullmatch(name)]
        for name in names:
            path = Path(folder, name)
            relative = path.relative_to(root).as_posix()
            known = path.suffix.lower() in (".py", *DIALECTS)
            if known and relative.isprintable() and not SKIPPED_FILE.fullmatch(name) and (text := _read_source(path)):
                yield relative, text


def _read_source(path: Path) -> str:
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            return ""
        return path.read_bytes().decode()  # not `read_text`, which would change line endings
    except (OSError, UnicodeDecodeError):
        return ""
