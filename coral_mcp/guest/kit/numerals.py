"""Reads a column of numbers as people and spreadsheets write them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SPACES = " \xa0\u202f\u2009'\u2019"
_CHARACTERS = {**{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}, 0x2212: ord("-"), 0x2013: ord("-")}
_WITH_MARK = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}(?P<gap>[{other}{_SPACES}])(?:\d{{3}}(?P=gap))*\d{{3}}"
        rf"|[1-9]\d?(?:,\d\d)+,\d{{3}}(?=\.))(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
"""By decimal mark. Digits are grouped in threes, or in twos as in India."""
_CURRENCY = r"[$\u20ac\xa3\xa5\u20b9\u20bd\u20a9]"
_UNIT = re.compile(rf"({_CURRENCY})|(?<=\d)\s+([^\W\d_]\S{{0,9}})$")
_NEGATIVE = re.compile(r"\((.*)\)|(\d.*)-")
"""`(12)` or `12-`, as accountants write negative numbers."""


class BadNumber(ValueError):
    """A cell that is not a number. `position` counts from 0."""

    def __init__(self, position: int) -> None:
        self.position = position


class AmbiguousNumber(BadNumber):
    """A cell such as `12.500`, where nothing shows whether the mark is for decimals or for thousands."""


def plain_number(text: str) -> float | None:
    """None unless it is a finite number as programs write them."""
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def cell_number(cell: str, delimiter: str) -> float | None:
    """Read one cell, without the rest of its column as context. None if it is not a number."""
    try:
        return float(plain_column([cell], delimiter, None if "," in cell else ".")[0])
    except BadNumber:
        return None


def plain_column(
    cells: Sequence[str],
    delimiter: str,
    decimal: str | None = None,
    table_mark: Callable[[], str | None] = lambda: None,
) -> list[str]:
    """Each number as programs write it. Raises `BadNumber`.

    Where a cell can be read two ways, the decimal mark is the one that the rest of the column shows, or else
    `decimal`, or else the one that the table shows, or else the usual one for the delimiter.
    """
    parsed = [_interpretations(cell) for cell in cells]
    if {} in parsed:
        raise BadNumber(parsed.index({}))
    ambiguous = [position for position, each in enumerate(parsed) if len(set(each.values())) > 1]
    mark = None
    if ambiguous:
        shown = _marks(parsed)
        mark = (
            _single(shown) or decimal or (None if shown else table_mark() or _usual_mark(cells, ambiguous, delimiter))
        )
        if not mark:
            raise AmbiguousNumber(ambiguous[0])
    return [each.get(mark or "") or next(iter(each.values())) for each in parsed]


def decimal_mark(columns: Iterable[Iterable[str]]) -> str | None:
    """The one decimal mark that the columns of numbers show, if they agree."""
    marks: set[str] = set()
    for cells in columns:
        parsed = [_interpretations(cell) for cell in cells if any(map(str.isdigit, cell))]
        if all(parsed):
            marks |= _marks(parsed)
    return _single(marks)


def without_units(cells: Sequence[str]) -> list[str]:
    """Remove a currency or unit that the whole column shares."""
    texts = [cell.strip() for cell in cells]
    if len({"".join(unit.groups("")) for text in texts if (unit := _UNIT.search(text))}) == 1:
        texts = [_UNIT.sub("", text).strip() for text in texts]
    return texts


def _interpretations(cell: str) -> dict[str, str]:
    """The cell as a plain number, under each decimal mark that it fits."""
    text = cell.strip() if cell.isascii() else cell.strip().translate(_CHARACTERS)
    if text.isascii() and text.isdigit() and len(text) < 300:
        return {".": text, ",": text}
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + "".join(negative.groups(""))
    found = {}
    for mark, other in (".,", ",."):
        if match := _WITH_MARK[mark].fullmatch(text):
            plain = text.replace(match["gap"] or other, "").replace(",", ".")
            if math.isfinite(float(plain)):
                found[mark] = plain
    return found


def _marks(parsed: Iterable[dict[str, str]]) -> set[str]:
    return {mark for each in parsed if len(each) == 1 for mark in each}


def _single(marks: set[str]) -> str | None:
    return next(iter(marks)) if len(marks) == 1 else None


def _usual_mark(cells: Sequence[str], ambiguous: list[int], delimiter: str) -> str | None:
    mark, written = "," if delimiter == ";" else ".", [cells[position].strip() for position in ambiguous]
    # Whatever pads 12.5 to 12.500 also pads 950 to 950.000. So a bare 950 beside it suggests thousands.
    padded = any(cell.endswith("0") for cell in written)
    bare = any(re.fullmatch(r"\s*[-+]?[1-9]\d{0,2}\s*", cell) for cell in cells)
    return mark if all(mark in cell for cell in written) and not (padded and bare) else None
