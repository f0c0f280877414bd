"""Text, tables and numbers as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_DELIMITERS = ",;\t|"
_TOTALS = ("total", "totals", "grand_total", "sum")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+,\d+")


class Unreadable(ValueError):
    """The text names the file, the fault and the fix."""


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[tuple[int, list[str]]]
    """Each with the line that it ends on."""
    delimiter: str

    def find(self, column: str) -> int | None:
        names = [heading(each) for each in self.columns]
        if names.count(heading(column)) > 1:
            raise Unreadable(f"{self.name} has two columns named '{column}'. Keep one.")
        return names.index(heading(column)) if heading(column) in names else None

    def index(self, column: str) -> int:
        if (found := self.find(column)) is None:
            raise Unreadable(f"{self.name} has no column '{column}'. Its first line names: {', '.join(self.columns)}.")
        return found


def heading(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def decode(raw: bytes, name: str) -> str:
    """With every line ending made a line feed."""
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:2]:
        encodings = ["utf-16-le" if raw[0] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise Unreadable(f"{name} is not text. Save it as UTF-8; from a spreadsheet, as CSV.")


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), path.name)
    except OSError as error:
        raise Unreadable(f"{path.name} cannot be read: {error.strerror}.") from None


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{where} is not JSON: {error}. Correct it.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def parse_table(text: str, name: str) -> Table:
    """The first line names the columns, and shows the delimiter. Blank rows are skipped."""
    hint = re.match(r"sep=(.)\n", text, re.IGNORECASE)
    text = "\n" + text[hint.end() :] if hint else text
    first = re.sub(r'"[^"]*"', "", text.lstrip().partition("\n")[0])
    # With one column there is no delimiter, and a comma in a value is a decimal comma.
    delimiter = hint[1] if hint else max("\x1f" + _DELIMITERS, key=first.count)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        rows = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise Unreadable(f"{name} line {reader.line_num}: {error}. Check its quotes.") from None
    if len(rows) < 2:
        raise Unreadable(f"{name} needs a line that names its columns, and at least one row under it.")
    columns = [cell.strip() for cell in rows[0][1]]
    while not columns[-1]:
        columns.pop()
    width = len(columns)
    for line, cells in rows[1:]:
        if any(map(str.strip, cells[width:])):
            advice = "Remove any title above the column names, and put quotes round a value that holds the delimiter."
            raise Unreadable(f"{name} line {line} has more cells than the first line names. {advice}")
    return Table(name, columns, [(line, (cells + [""] * width)[:width]) for line, cells in rows[1:]], delimiter)


def read_table(path: Path) -> Table:
    """A spreadsheet's row of totals would be graded like any other, so it is refused."""
    table = parse_table(read_text(path), path.name)
    line, last = table.rows[-1]
    if any(heading(cell).rstrip(":") in _TOTALS for cell in last):
        for index in range(len(last)):
            *parts, total = (cell_number(cells[index], table.delimiter) for _, cells in table.rows)
            if total and len(parts) > 1 and math.isclose(sum(filter(None, parts)), total, rel_tol=1e-3):
                raise Unreadable(f"{table.name} line {line} is a row of totals. Remove it.")
    return table


def plain_number(text: str) -> float | None:
    """None unless it is a finite number as programs write them."""
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def cell_number(cell: str, delimiter: str) -> float | None:
    """Semicolons between cells mean a decimal comma. Elsewhere `1,234` could be either, and is None."""
    text = cell.strip().replace("\u2212", "-")
    if _GROUPED_BY_POINTS.fullmatch(text):
        text = text.replace(".", "")
    elif _GROUPED.fullmatch(text) and ("." in text or text.count(",") > 1):
        text = text.replace(",", "")
    elif _GROUPED.fullmatch(text) and delimiter != ";":
        return None
    return plain_number(text.replace(",", "."))
