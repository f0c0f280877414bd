"""Reads cases from a folder of `.in` and `.out` files, from JSON or JSON Lines, or from a table."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coral_mcp.guest.kit.files import Unreadable, heading, parse_json, read_table, read_text
from coral_mcp.guest.kit.numerals import AmbiguousNumber, BadNumber
from coral_mcp.guest.kit.tables import ParsedTable, unfenced, without_units_row

AS_TYPED = "none"
_KEYS = ("name", "input", "args", "expected", "public")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "1", "x"), True),
    **dict.fromkeys(("false", "no", "n", "0", "", "none"), False),
}
RawCase = tuple[str, dict[str, Any]]
"""Where a case is written, and its keys."""


@dataclass(frozen=True)
class Case:
    name: str
    args: list[Any]
    """A function's arguments, or else a command's standard input alone."""
    expected: Any
    public: bool


def read_cases(path: Path, *, for_function: bool, decimal: str | None = AS_TYPED) -> list[Case]:
    """`decimal` is the option of that name, for a table's columns of numbers."""
    is_json = path.is_file() and path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if path.is_dir():
        records = _in_folder(path)
    elif is_json:
        records = _in_json(path)
    else:
        records = _in_table(path, for_function, decimal)
    cases = [case_of(where, keys, for_function, is_json) for where, keys in records]
    if not cases:
        hint = "Add pairs of files such as 1.in and 1.out." if path.is_dir() else "Add some."
        raise Unreadable(f"{path.name} holds no cases. {hint}")
    return cases


def _in_folder(folder: Path) -> Iterator[RawCase]:
    pairs: dict[Path, dict[str, Path]] = {}
    for file in sorted(folder.rglob("*")):
        key = {".in": "input", ".out": "expected", ".ans": "expected"}.get(file.suffix.lower())
        if key and not any(part.startswith(".") for part in file.relative_to(folder).parts):
            pairs.setdefault(file.relative_to(folder).with_suffix(""), {})[key] = file
    for name, files in pairs.items():
        if len(files) < 2:
            raise Unreadable(f"{folder.name}/{name}{'.out' if 'input' in files else '.in'} is missing. Add it.")
        public = len(name.parts) > 1 and name.parts[0].lower() == "public"
        texts = {key: read_text(file) for key, file in files.items()}
        yield f"{folder.name}/{name}", {"name": name.name, "public": public, **texts}


def _in_json(file: Path) -> Iterator[RawCase]:
    text = unfenced(read_text(file))
    if file.suffix.lower() == ".json" or text.lstrip().startswith("["):
        if not isinstance(listed := parse_json(text, file.name), list):
            raise Unreadable(f"{file.name} must hold a list of cases. Put [ and ] around them.")
        items = [(f"{file.name} case {number}", item) for number, item in enumerate(listed, 1)]
    else:
        lines = [(f"{file.name} line {number}", line) for number, line in enumerate(text.split("\n"), 1)]
        items = [(where, parse_json(line, where)) for where, line in lines if line.strip()]
    for where, item in items:
        if not isinstance(item, dict):
            raise Unreadable(f'{where} is not a case. Write {{"input": ..., "expected": ...}}.')
        keys = {heading(key): value for key, value in item.items()}
        if unknown := sorted(keys.keys() - set(_KEYS)):
            raise Unreadable(f"{where} has the unknown key '{unknown[0]}'. Known: {', '.join(_KEYS)}.")
        yield where, keys


def _in_table(file: Path, for_function: bool, decimal: str | None) -> Iterator[RawCase]:
    table = read_table(file, "expected")
    # Any word over a column of numbers could be a real case, so only dashes and brackets mark a row of units.
    if decimal != AS_TYPED and all(re.fullmatch(r"\s*(-|\([^\W\d]\S*\))?\s*", cell) for cell in table.rows[0][1]):
        table = without_units_row(table)
    indexes = {key: index for key in _KEYS if (index := table.find(key)) is not None}
    columns = {key: [cells[index] for _, cells in table.rows] for key, index in indexes.items()}
    for key in ("input", "expected"):
        if key in columns and decimal != AS_TYPED:
            columns[key] = _plain_numbers(table, indexes[key], for_function, decimal) or columns[key]
        if key in columns and for_function:  # Spreadsheets rewrite true as TRUE.
            columns[key] = [cell.lower() if heading(cell) in ("true", "false") else cell for cell in columns[key]]
    for row, (line, _) in enumerate(table.rows):
        yield f"{file.name} line {line}", {key: cells[row] for key, cells in columns.items()}


def _plain_numbers(table: ParsedTable, column: int, for_function: bool, decimal: str | None) -> list[str] | None:
    """A column of numbers as programs write them, or None to take the column as typed."""
    cells = table.cells(column)
    # Spaces separate a command's tokens. So do commas, unless semicolons between cells suggest a decimal comma.
    is_text = not (for_function or decimal)
    if any(" " in cell for cell in cells) or (is_text and table.delimiter != ";"):
        return None
    try:
        numbers = table.numbers(cells, decimal)
    except AmbiguousNumber as error:
        raise table.ambiguous(table.rows[error.position], column) from None
    except BadNumber:
        return None
    if is_text and numbers != cells:
        row = next(row for row, cell in enumerate(cells) if cell != numbers[row])
        raise Unreadable(
            f"{table.name} line {table.rows[row][0]}: '{cells[row]}' could be the number {numbers[row]}, or text. "
            f"Under 'options:', add decimal: \",\" to pass numbers as programs write them, or decimal: {AS_TYPED}."
        )
    return numbers


def case_of(where: str, keys: dict[str, Any], for_function: bool, is_json: bool) -> Case:
    if "expected" not in keys or ("input" in keys) == ("args" in keys):
        raise Unreadable(f"{where} needs 'expected', and one of 'input' and 'args'.")
    if (public := _BOOLEANS.get(str(keys.get("public")).strip().lower())) is None:
        raise Unreadable(f"{where}: 'public' must be true or false.")
    data = {key: keys[key] for key in ("input", "args", "expected") if key in keys}
    if not for_function:
        if "args" in data or not all(type(value) in (str, int, float) for value in data.values()):
            raise Unreadable(f"{where}: for a command, give 'input' and 'expected' as text.")
        data = {key: str(value) for key, value in data.items()}
    elif not is_json:
        data = {key: parse_json(value, f"{where}: '{key}', which is for a function,") for key, value in data.items()}
    if not isinstance(args := data["args"] if "args" in data else [data["input"]], list):
        raise Unreadable(f"{where}: 'args' must be a list. For a single argument, use 'input'.")
    return Case(str(keys.get("name") or where), args, data["expected"], public)
