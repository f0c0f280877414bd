"""Reads text, JSON and tables from files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from coral_mcp.guest import submission
from coral_mcp.guest.decoding import Unreadable, likeliest_text, to_text
from coral_mcp.guest.kit.numerals import cell_number, plain_number
from coral_mcp.guest.kit.tables import ParsedTable, heading, parse_table, without_totals

# Run folders hold copies of graders that import these names from here.
__all__ = ["Unreadable", "cell_number", "decode", "heading", "parse_table", "plain_number"]


def decode(raw: bytes, name: str) -> str:
    """Decode a text file and normalise its line endings. Raises `Unreadable` if the encoding is unclear."""
    if "\0" in (text := to_text(raw, name)):
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Unreadable(f"{name} is not text: line {line} has a NUL. Save it as UTF-8; from a spreadsheet, as CSV.")
    return _with_line_feeds(text)


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """Read a hidden file. An unclear encoding is an error when the task loads, but not during a run."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise Unreadable(f"{path.name} cannot be read: {error.strerror}.") from None
    return _with_line_feeds(likeliest_text(raw)) if submission.current else decode(raw, path.name)


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{where} is not JSON: {error}. Correct it.") from None


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def read_table(path: Path, column: str) -> ParsedTable:
    """Read a hidden table, which must have `column`."""
    table = parse_table(read_text(path), path.name, column)
    return without_totals(table, table.index(column))
