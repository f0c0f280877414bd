"""Reads the hidden table of a prediction task: its labels, and the inputs that go with them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coral_mcp.guest.kit.files import Table, Unreadable, cell_number, read_table
from coral_mcp.guest.kit.metrics import METRICS

_GAPS = ("", "na", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class Labels:
    table: Table
    target: int
    key: int | None
    """The column of ids, if there is one."""
    values: list[Any]
    """As the metric takes them."""
    classes: set[str]

    @property
    def ids(self) -> list[str]:
        return [] if self.key is None else [cells[self.key].strip() for _, cells in self.table.rows]


def class_name(cell: str) -> str:
    """`1`, `1.0` and `TRUE` are one class, since tools rewrite each as the others."""
    name = unicodedata.normalize("NFC", cell.strip())
    return {"true": "1", "false": "0"}.get(name.lower()) or re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


def read_labels(folder: Path, options: Mapping[str, Any]) -> Labels:
    table = read_table(folder / options["labels"])
    target = table.index(options["target"])
    key = table.index(options["id"]) if options["id"] else table.find("id")
    for column in (target, key):
        if column is not None and (empty := [line for line, cells in table.rows if not cells[column].strip()]):
            raise Unreadable(f"{table.name} line {empty[0]} has no {table.columns[column]}. Fill it in, or remove it.")
    if len(table.columns) == 1 and not options["file"]:
        raise Unreadable(f"{table.name} holds labels alone. Add the columns to predict them from.")
    names = [class_name(cells[target]) for _, cells in table.rows]
    labels = Labels(table, target, key, _values(table, target, names, options), set(names))
    if len(set(labels.ids)) < len(labels.ids):
        raise Unreadable(f"{table.name} has the same id on two rows. Make each one unique.")
    return labels


def _values(table: Table, target: int, names: list[str], options: Mapping[str, Any]) -> list[Any]:
    metric, positive = METRICS[options["metric"]], class_name(options["positive"])
    if metric.binary:
        if len(classes := sorted(set(names))) != 2 or positive not in classes:
            advice = "Set 'positive' to one of them." if len(classes) == 2 else "Correct them, or change 'metric'."
            needs = f"{options['metric']} needs two classes, one of them '{positive}'"
            raise Unreadable(f"{needs}, but {table.name} has: {', '.join(classes[:8])}. {advice}")
        return [name == positive for name in names]
    if metric.takes == "class":
        return names
    numbers = [cell_number(cells[target], table.delimiter) for _, cells in table.rows]
    if None in numbers:
        line, cells = table.rows[numbers.index(None)]
        raise Unreadable(f"{table.name} line {line}: '{cells[target]}' is no plain number. Write it like 1234.5.")
    if options["metric"] == "r2" and len(set(numbers)) == 1:
        raise Unreadable(f"r2 needs labels that differ, and all in {table.name} are equal. Change 'metric'.")
    return numbers


def inputs_of(labels: Labels) -> list[dict[str, Any]]:
    """Each row without its label. A column of numbers arrives as numbers, with None for a gap."""
    table = labels.table
    columns = {
        name: _typed([cells[index].strip() for _, cells in table.rows], table.delimiter, index == labels.key)
        for index, name in enumerate(table.columns)
        if index != labels.target
    }
    return [{name: column[row] for name, column in columns.items()} for row in range(len(table.rows))]


def _typed(cells: list[str], delimiter: str, is_id: bool) -> list[Any]:
    filled = [cell for cell in cells if cell.lower() not in _GAPS]
    if is_id or not filled or any(re.match(r"0\d", cell) or cell_number(cell, delimiter) is None for cell in filled):
        return cells
    whole = all(re.fullmatch(r"[-+]?\d+", cell) for cell in filled)
    return [None if cell.lower() in _GAPS else int(cell) if whole else cell_number(cell, delimiter) for cell in cells]
