"""Finds the column names and the rows in a table, as editors and spreadsheets save it."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from coral_mcp.guest.decoding import Unreadable
from coral_mcp.guest.kit import numerals

GAPS = ("", "na", "n/a", "#n/a", "nan", "null")
_ONE_COLUMN = "\x1f"
"""With one column there is no delimiter, and a comma in a value is part of it."""
_DELIMITERS = _ONE_COLUMN + ",;\t|"
_MAX_TITLE_LINES = 50
_SUMMARY = re.compile(
    r"(grand_)?total[se]?|sum(me|ma|a)?|average|mean|gesamt(summe)?|totaal|razem|toplam|итого|всего|[合总總]计|[合總]計|합계"
)
_FENCED = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)

Row = tuple[int, list[str]]
"""The line that it ends on, and its cells."""


@dataclass(frozen=True)
class ParsedTable:
    name: str
    columns: list[str]
    rows: list[Row]
    delimiter: str

    def find(self, column: str) -> int | None:
        for spelling in (heading, _without_separators):
            names = [spelling(each) for each in self.columns]
            if names.count(spelling(column)) > 1:
                raise Unreadable(f"{self.name} has two columns named '{column}'. Keep one.")
            if spelling(column) in names:
                return names.index(spelling(column))
        return None

    def index(self, column: str) -> int:
        if (found := self.find(column)) is None:
            raise Unreadable(f"{self.name} has no column '{column}'. Its first line names: {', '.join(self.columns)}.")
        return found

    def cells(self, column: int) -> list[str]:
        return [cells[column].strip() for _, cells in self.rows]

    def numbers(self, cells: Sequence[str], decimal: str | None = None) -> list[str]:
        """Cells of one column, as plain numbers. Raises `BadNumber`."""
        return numerals.plain_column(cells, self.delimiter, decimal, lambda: self._decimal_mark)

    def ambiguous(self, row: Row, column: int) -> Unreadable:
        """The error for a number in a hidden table that can be read two ways."""
        cell = row[1][column].strip()
        mark, other = (",", ".") if "," in cell else (".", ",")
        return Unreadable(
            f"{self.name} line {row[0]}: '{cell}' in the column '{self.columns[column]}' can be read two ways. "
            f"Under 'options:', add decimal: \"{mark}\" if it is {cell.replace(mark, '.').rstrip('0').rstrip('.')}, "
            f'or decimal: "{other}" if it is {cell.replace(mark, "")}.'
        )

    @cached_property
    def _decimal_mark(self) -> str | None:
        return numerals.decimal_mark(map(self.cells, range(len(self.columns))))


def heading(name: str) -> str:
    """A column name or key in lower case, with underscores between its words."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def _without_separators(name: str) -> str:
    """Equal for `PassengerId` and `Passenger ID`."""
    return heading(unicodedata.normalize("NFKC", name)).replace("_", "")


def unfenced(text: str) -> str:
    """Without the code fence that copying from a chat adds. Lines keep their numbers."""
    return fenced[1] + fenced[2] if (fenced := _FENCED.fullmatch(text)) else text


def parse_table(text: str, name: str, column: str | None = None) -> ParsedTable:
    """The header is the line that names `column`, or else the first. Titles above it and blank rows are skipped."""
    text = unfenced(text)
    hint = re.match(r"sep=(.)\n", text, re.IGNORECASE)
    *top, rest = ("\n" + text[hint.end() :] if hint else text).split("\n", _MAX_TITLE_LINES)
    lines = [*top, rest.partition("\n")[0]]
    csv.field_size_limit(2**31 - 1)
    start, delimiter = _find_header(lines, hint[1] if hint else _DELIMITERS, column)
    body = "\n".join([*[""] * start, *top[start:], rest])
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        rows = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise Unreadable(f"{name} line {reader.line_num}: {error}. Check its quotes.") from None
    if len(rows) < 2:
        raise Unreadable(f"{name} needs a line that names its columns, and at least one row under it.")
    columns = _names(rows[0][1])
    width = len(columns)
    for line, cells in rows[1:]:
        if any(map(str.strip, cells[width:])):
            if column and _without_separators(column) not in map(_without_separators, columns):
                ParsedTable(name, columns, [], delimiter).index(column)
            advice = "Name every column, and put quotes around a value that holds the delimiter."
            raise Unreadable(f"{name} line {line} has more cells than line {rows[0][0]} names. {advice}")
    # Files that were joined repeat their header.
    body_rows = [row for row in rows[1:] if width == 1 or row[1] != rows[0][1]] or rows[1:]
    return ParsedTable(name, columns, [(line, (cells + [""] * width)[:width]) for line, cells in body_rows], delimiter)


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return [name.removeprefix("# ") for name in names[:1]] + names[1:]  # numpy writes its header as a comment.


def _find_header(lines: list[str], delimiters: str, column: str | None) -> tuple[int, str]:
    """The header's position among `lines`, and its delimiter."""
    split = [_split(line, delimiters) for line in lines]
    filled = [position for position, (_, cells) in enumerate(split) if any(cells)]
    named = [at for at in filled if column and _without_separators(column) in map(_without_separators, split[at][1])]
    headers = [at for at in named if at == filled[0] or _is_below_title(lines, [cells for _, cells in split], at)]
    # A title or a comment may name the column too. A header is as wide as the row under it.
    fitting = [at for at in headers if _fits_next_line(lines, at, *split[at])]
    start = next(iter([at for at in fitting if not lines[at].startswith("#")] or fitting or headers or filled), 0)
    return start, split[start][0]


def _split(line: str, delimiters: str) -> tuple[str, list[str]]:
    delimiter = max(delimiters, key=re.sub(r'"[^"]*"', "", line).count)
    return delimiter, _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))


def _fits_next_line(lines: list[str], at: int, delimiter: str, names: list[str]) -> bool:
    below = next((line for line in lines[at + 1 :] if line.strip(_DELIMITERS + " ")), "")
    return len(names) > 1 and delimiter in below and len(_split(below, delimiter)[1]) <= len(names)


def _is_below_title(lines: list[str], rows: list[list[str]], at: int) -> bool:
    """Tells a header from a row that only has a column's name as a value, such as `7,spam`."""
    if _is_number(rows[at][0]):
        return False
    width = sum(map(bool, rows[at]))
    titles = all(lines[above].startswith("#") or sum(map(bool, rows[above])) < max(width, 2) for above in range(at))
    below = next(filter(any, rows[at + 1 :]), [])
    numbers_start = any(map(_is_number, below)) and not any(map(_is_number, rows[at]))
    return titles or numbers_start or not any(rows[at - 1])


def _is_number(cell: str) -> bool:
    return numerals.cell_number(cell, ";") is not None


def without_units_row(table: ParsedTable) -> ParsedTable:
    """A row of units under the header has text over each column of numbers, and nothing over the others."""
    first, rest = table.rows[0][1], table.rows[1:]
    if len(first) < 2 or len(rest) < 2:
        return table
    for column, cell in enumerate(map(str.strip, first)):
        is_unit = len(cell) <= 12 and cell.lower() not in GAPS and not re.match(r"[-+(]?[.,]?\d|#", cell)
        if cell and not (is_unit and all(_is_number(each) for _, row in rest if (each := row[column].strip()))):
            return table
    return replace(table, rows=rest)


def without_totals(table: ParsedTable, target: int) -> ParsedTable:
    """Drops last rows that are labelled as totals or averages, if their numbers confirm it."""
    while len(table.rows) > 2:
        last = table.rows[-1][1]
        labelled = [column for column, cell in enumerate(last) if _is_summary(cell)]
        others = [column for column, cell in enumerate(last) if cell.strip() and column not in labelled]
        if not labelled or not all(_is_number(last[column]) for column in others):
            break
        above = [cells for _, cells in table.rows[:-1] if not _is_summary(cells[labelled[0]])]
        if not any(_sums_up(last[column], [cells[column] for cells in above]) for column in others):
            break
        if target in labelled and len(above) < len(table.rows) - 1:
            break  # It is a class, since other rows have it too.
        table = replace(table, rows=table.rows[:-1])
    return table


def _is_summary(cell: str) -> bool:
    return _SUMMARY.fullmatch(heading(cell).rstrip(":_")) is not None


def _sums_up(total: str, parts: list[str]) -> bool:
    for mark in ".,":
        try:
            cells = [total, *(part for part in parts if part.strip().lower() not in GAPS)]
            value, *numbers = map(float, numerals.plain_column(cells, ",", mark))
        except numerals.BadNumber:
            return False
        if len(numbers) > 1 and any(math.isclose(sum(numbers) / by, value, rel_tol=1e-3) for by in (1, len(numbers))):
            return True
    return False
