"""Reads the hidden table of a prediction task: its labels, and the inputs that go with them."""

from __future__ import annotations

import hashlib
import random
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from coral_mcp.guest.kit.files import Unreadable, read_table
from coral_mcp.guest.kit.metrics import METRICS
from coral_mcp.guest.kit.numerals import AmbiguousNumber, BadNumber, cell_number, without_units
from coral_mcp.guest.kit.tables import GAPS, ParsedTable, without_units_row

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(u?u?id|key|index|idx|row|no|nr|number|code|name|file(name)?|image|path))|.*[a-z](Id|ID|Key|No)"
)
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d")
_MIN_SORTED_ROWS = 10
"""Fewer are often in order by chance."""


@dataclass(frozen=True)
class Labels:
    table: ParsedTable
    target: int
    key: int | None
    """The column that the option `id` names, or else the one named `id`."""
    values: list[Any]
    """The labels, converted to the type that the metric takes."""
    classes: set[str]
    options: Mapping[str, Any]

    @property
    def ids(self) -> list[str]:
        return [] if self.key is None else self.table.cells(self.key)


def class_name(cell: str) -> str:
    """`1`, `1.0`, `1e+00` and `TRUE` are one class, since tools rewrite each as the others."""
    name = unicodedata.normalize("NFC", cell.strip())
    name = repr(float(name)) if _EXPONENT.fullmatch(name) else name
    return {"true": "1", "false": "0"}.get(name.lower()) or re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


def is_id_name(column: str) -> bool:
    return _ID_NAME.fullmatch(column) is not None


def read_labels(folder: Path, options: Mapping[str, Any]) -> Labels:
    table = read_table(folder / options["labels"], options["target"])
    target = table.index(options["target"])
    key = table.index(options["id"]) if options["id"] else table.find("id")
    if not _from_first_release(options):
        table = _without_repeated_rows(without_units_row(table), target, key)
    for column in (target, key):
        if column is not None and (empty := [line for line, cells in table.rows if not cells[column].strip()]):
            raise Unreadable(f"{table.name} line {empty[0]} has no {table.columns[column]}. Fill it in, or remove it.")
    if len(table.columns) == 1 and not options["file"]:
        raise Unreadable(f"{table.name} holds only labels. Add the columns to predict them from.")
    if key is not None:
        _check_unique(table, key)
    names = [class_name(cell) for cell in table.cells(target)]
    return Labels(table, target, key, _values(table, target, names, options), set(names), options)


def _from_first_release(options: Mapping[str, Any]) -> bool:
    """A run that 0.1.0 started keeps its rows and numbers as they were read then, so that its scores compare."""
    return "decimal" not in options


def _without_repeated_rows(table: ParsedTable, target: int, key: int | None) -> ParsedTable:
    """A repeated row with the same id counts once. With no ids, equal rows are separate observations."""
    named = [column for column, name in enumerate(table.columns) if column != target and is_id_name(name)]
    for column in named if key is None else [key]:
        rows = {tuple(map(str.strip, cells)): (line, cells) for line, cells in reversed(table.rows)}
        is_key = len({cells[column] for cells in rows}) == len(rows)
        if is_key and (key is not None or 2 * len(rows) > len(table.rows)):
            return replace(table, rows=sorted(rows.values()))
    return table


def _check_unique(table: ParsedTable, key: int) -> None:
    lines: dict[str, int] = {}
    for line, cells in table.rows:
        if (first := lines.setdefault(cells[key].strip(), line)) != line:
            advice = "Correct one, or set 'id' to a column that is unique."
            raise Unreadable(f"{table.name} has the same id on lines {first} and {line}, which differ. {advice}")


def _values(table: ParsedTable, target: int, names: list[str], options: Mapping[str, Any]) -> list[Any]:
    metric, positive = METRICS[options["metric"]], class_name(options["positive"])
    if metric.binary:
        if len(classes := sorted(set(names))) != 2 or positive not in classes:
            advice = "Set 'positive' to one of them." if len(classes) == 2 else "Correct them, or change 'metric'."
            needs = f"{options['metric']} needs two classes, one of them '{positive}'"
            raise Unreadable(f"{needs}, but {table.name} has: {', '.join(classes[:8])}. {advice}")
        return [name == positive for name in names]
    if metric.takes == "class":
        return names
    try:
        numbers = [float(each) for each in _numbers(table, without_units(table.cells(target)), options)]
    except AmbiguousNumber as error:
        raise table.ambiguous(table.rows[error.position], target) from None
    except BadNumber as error:
        line, cells = table.rows[error.position]
        advice = "Write it like 1234.5."
        raise Unreadable(f"{table.name} line {line}: '{cells[target]}' is not a plain number. {advice}") from None
    if options["metric"] == "r2" and len(set(numbers)) == 1:
        raise Unreadable(f"r2 needs labels that differ, and all in {table.name} are equal. Change 'metric'.")
    return numbers


def _numbers(table: ParsedTable, cells: list[str], options: Mapping[str, Any]) -> list[str]:
    if not _from_first_release(options):
        return table.numbers(cells, options["decimal"])
    numbers = [cell_number(cell, table.delimiter) for cell in cells]
    if None in numbers:
        raise BadNumber(numbers.index(None))
    return [cell if re.fullmatch(r"[-+]?\d+", cell) else repr(numbers[at]) for at, cell in enumerate(cells)]


def inputs_of(labels: Labels) -> list[dict[str, Any]]:
    """Each row without its label. A column of numbers arrives as numbers, with None for a gap."""
    table, columns = labels.table, {}
    for index, name in enumerate(table.columns):
        if name and name in columns and not _from_first_release(labels.options):
            raise Unreadable(f"{table.name} has two columns named '{name}'. Rename one.")
        if index != labels.target:
            columns[name] = _typed_column(labels, index)
    return [{name: column[row] for name, column in columns.items()} for row in range(len(table.rows))]


def _typed_column(labels: Labels, column: int) -> list[Any]:
    table = labels.table
    cells = table.cells(column)
    filled = [row for row, cell in enumerate(cells) if cell.lower() not in GAPS]
    if column == labels.key:  # A tool that held the ids as floats wrote them as 1.0, 2.0 and so on.
        return [cell[:-2] for cell in cells] if all(re.fullmatch(r"\d+\.0", cell) for cell in cells) else cells
    # Leading zeros, or spaces between whole numbers, mark codes and lists.
    if not filled or any(re.match(r"0\d", cell) for cell in cells):
        return cells
    if any(" " in cell for cell in cells) and not any("," in cell or "." in cell for cell in cells):
        return cells
    try:
        numbers = _numbers(table, [cells[row] for row in filled], labels.options)
    except AmbiguousNumber as error:
        raise table.ambiguous(table.rows[filled[error.position]], column) from None
    except BadNumber:
        return cells
    kind = int if all(re.fullmatch(r"[-+]?\d+", each) for each in numbers) else float
    typed = {row: kind(numbers[at]) for at, row in enumerate(filled)}
    return [typed.get(row) for row in range(len(cells))]


def unsorted(labels: Labels) -> Labels:
    """Shuffles a table that is sorted by label, where a row's position would give its label away.

    Any other keeps its order, which may be that of time. The shuffle depends on the hidden rows alone, so every
    attempt gets the same one and no agent can work it out.
    """
    values = labels.values
    runs = sum(1 for _ in groupby(values))
    grouped = runs == len(set(values)) and 2 * runs <= len(values)
    if len(values) < _MIN_SORTED_ROWS or runs == 1 or not (grouped or sorted(values) in (values, values[::-1])):
        return labels
    draw = random.Random(hashlib.sha256(ascii(labels.table.rows).encode()).digest())
    # Only `random()` gives the same numbers in every version of Python.
    order = sorted(range(len(values)), key=lambda _: draw.random())
    table = replace(labels.table, rows=[labels.table.rows[row] for row in order])
    return replace(labels, table=table, values=[values[row] for row in order])
