"""Numbers in source text: where they are, what they are called, and how to write new ones."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class NumberLiteral:
    """A number at `text[start:end]`. `signed` says that a minus sign may be written there."""

    start: int
    end: int
    value: float
    integer: bool
    signed: bool
    name: str = ""


@dataclass(frozen=True)
class Constant:
    """A literal in a file. `key` survives new values and edits to other lines; `label` is for readers."""

    key: str
    label: str
    path: str
    line: int
    literal: NumberLiteral

    @property
    def value(self) -> float:
        return self.literal.value


def parse_number(token: str) -> tuple[float, bool] | None:
    """The value of a decimal number, and whether it is an integer. None for what cannot be tuned."""
    digits = token.replace("_", "").removeprefix("-")
    if digits.isdecimal():
        # A leading zero means octal, and a very long integer is a mask or a hash.
        plain = len(digits) < 13 and (digits == "0" or not digits.startswith("0"))
        return (int(token.replace("_", "")), True) if plain else None
    try:
        value = float(token.replace("_", ""))
    except ValueError:
        return None
    return (value, False) if math.isfinite(value) and abs(value) < 1e100 else None


def format_number(value: float, integer: bool) -> str:
    """A float always gets a point, since YAML 1.1 reads `1e-05` as a string."""
    if integer:
        return str(int(value))
    text = repr(float(value))
    return text if "." in text else text.replace("e", ".0e")


def identify(path: str, text: str, literals: Sequence[NumberLiteral]) -> list[Constant]:
    """Key each literal by the text of its line with the numbers taken out."""
    starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    masked = _splice(text, [(literal, "\0") for literal in literals]).split("\n")
    by_key: Counter[str] = Counter()
    by_line: Counter[int] = Counter()
    constants = []
    for literal in sorted(literals, key=lambda literal: literal.start):
        line = bisect_right(starts, literal.start)
        context = f"{path}\0{literal.name}\0{''.join(masked[line - 1].split())}"
        digest = hashlib.sha256(context.encode()).hexdigest()[:12]
        by_key[digest] += 1
        by_line[line] += 1
        place = f"{path}:{line}" + (f"#{by_line[line]}" if by_line[line] > 1 else "")
        constants.append(Constant(f"{digest}.{by_key[digest]}", place, path, line, literal))
    return constants


def rewrite(text: str, values: Mapping[Constant, float]) -> str:
    """The text with new values for some of its constants, and every other character as it was."""
    return _splice(text, [(c.literal, format_number(value, c.literal.integer)) for c, value in values.items()])


def _splice(text: str, edits: list[tuple[NumberLiteral, str]]) -> str:
    pieces, position = [], 0
    for literal, replacement in sorted(edits, key=lambda edit: edit[0].start):
        pieces += [text[position : literal.start], replacement]
        position = literal.end
    return "".join([*pieces, text[position:]])
