"""Finds the numbers in other languages and in configuration files, outside comments and strings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from coral_mcp.guest.tuner.constants import Literal, parse_number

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


def literals_in_text(text: str, dialect: Dialect) -> Iterator[Literal]:
    tokens = re.compile("|".join([*dialect.skipped, IDENTIFIER, WORD]), re.MULTILINE)
    depth, position = 0, 0
    for token in tokens.finditer(text):
        between = text[position : token.start()]
        depth = max(0, depth + sum(map(between.count, "[{")) - sum(map(between.count, "]}")))
        position = token.end()
        if token["word"] and (literal := _literal(text, token, dialect, bracketed=depth > 0)):
            yield literal


def _literal(text: str, token: re.Match[str], dialect: Dialect, bracketed: bool) -> Literal | None:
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
    return Literal(start, end, *number, signed=signed, name=_name(before)) if number else None


def _stands_alone(before: str, after: str, dialect: Dialect, bracketed: bool) -> bool:
    if dialect.kind == "shell":
        return bool(SHELL_VALUE.search(before) and SHELL_END.match(after))
    if dialect.kind == "config":
        in_prose = not bracketed and (before.rstrip().endswith(",") or after.lstrip(" ").startswith(","))
        return bool(VALUE_START.search(before) and VALUE_END.match(after)) and not in_prose
    return not (re.search(r"[\w\])]\[$", before) and after.startswith("]"))  # an index, or an array's size


def _name(before: str) -> str:
    if listed := LISTED.search(before):
        return f"{listed[1]}[{listed[2].count(',')}]"
    return next((found[1] for pattern in NAMES if (found := pattern.search(before))), "")
