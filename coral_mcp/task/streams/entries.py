"""Splits a stream's file into entries, and reads their keys.

A bad key raises a `ValueError` that names the cause and the fix. The caller adds the file and line with `error_at`.
"""

import difflib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.guest.kit.files import Unreadable, decode
from coral_mcp.guest.kit.tables import heading, unfenced
from coral_mcp.task.quantities import as_text
from coral_mcp.task.yaml_file import Location, YamlFile, read_text

MAX_FILE = 128 * 1024**2
MAX_LINE = 8_000_000
_ITEM_KEYS = ("task", "id", "name", "niche", "worst", "best")
_FORMAT_ADVICE = "Write each problem as one {...} on a line of its own"
ALIASES = {
    "id": ("name",),
    "niche": ("subject", "category", "topic"),
    "problem": ("question", "prompt", "statement", "description"),
    "answer": ("answers", "final_answer"),
    "cases": ("test_cases",),
    "function": ("entry_point",),
    "starter": ("starter_code",),
}
Keys = Mapping[str, Any]


@dataclass(frozen=True)
class StreamEntry:
    line: int
    keys: dict[str, Any]
    """In lower case, and without those that are null."""


def error_at(file: Path, line: int, message: str) -> CoralError:
    return CoralError(f"{file}:{line}: {text.one_line(message, 1000)}")


def read_json_lines(file: Path) -> Iterator[StreamEntry]:
    for number, line in enumerate(_read(file).split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # Concatenated files keep their byte order marks.
            try:
                yield StreamEntry(number, _normalized_keys(_parse_line(line)))
            except ValueError as error:
                raise error_at(file, number, str(error)) from None


def read_folder_list(file: Path) -> Iterator[StreamEntry]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.lstrip().startswith("{"):
            raise error_at(file, number, "this is JSON, not a folder. Give the file a name that ends in .jsonl.")
        if (folder := line.strip()) and not folder.startswith("#"):
            yield StreamEntry(number, {"task": folder.strip("\"'")})


def lists_tasks(file: YamlFile) -> bool:
    return isinstance(file.data, list) or (
        isinstance(file.data, dict) and "tasks" in map(heading, file.data) and "direction" not in file.data
    )


def read_yaml(file: YamlFile) -> Iterator[StreamEntry]:
    where: Location = ()
    items = file.data
    if isinstance(items, dict):
        where = (key := next(key for key in items if heading(key) == "tasks"),)
        items = items[key]
    if not isinstance(items, list):
        raise file.error(where, "'tasks' must be a list. Write each folder on a line that starts with '- '.")
    for index, item in enumerate(items):
        line = file.line((*where, index))
        try:
            keys = _normalized_keys(item if isinstance(item, dict) else {"task": item})
        except ValueError as error:
            raise error_at(file.path, line, str(error)) from None
        if unknown := next((key for key in keys if key not in _ITEM_KEYS), None):
            raise error_at(file.path, line, f"unknown key '{unknown}'. {text.did_you_mean(unknown, _ITEM_KEYS)}")
        if "task" not in keys:
            raise error_at(file.path, line, "this item names no folder. Add 'task: FOLDER'.")
        yield StreamEntry(line, keys)


def _normalized_keys(written: dict[str, Any]) -> dict[str, Any]:
    pairs = [(heading(key), value) for key, value in written.items() if value is not None]
    return _unique_keys(pairs)


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            if file.stat().st_size > MAX_FILE:
                raise CoralError(f"{file} is larger than the limit of {text.size(MAX_FILE)}. Split it.")
            return unfenced(decode(stream.read(MAX_FILE), str(file)))
    except OSError as error:
        raise CoralError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except Unreadable as error:
        raise CoralError(f"{error} If it is compressed, unpack it.") from None


def _parse_line(line: str) -> dict[str, Any]:
    if line.startswith("["):
        raise ValueError(f"this is a JSON list. {_FORMAT_ADVICE}, as `jq -c '.[]' FILE` does.")
    if len(line) > MAX_LINE:
        raise ValueError(f"the line is longer than the limit of {MAX_LINE:,} characters. Give it fewer cases.")
    try:
        found = json.loads(line, object_pairs_hook=_unique_keys, parse_int=_parse_int)
    except json.JSONDecodeError as error:
        advice = "Write each backslash twice" if "escape" in error.msg else _FORMAT_ADVICE
        raise ValueError(f"this is not JSON ({error.msg}, column {error.colno}). {advice}.") from None
    except RecursionError:
        raise ValueError("this is nested too deeply. Flatten it.") from None
    if not isinstance(found, dict):
        raise ValueError(f"this is not a JSON object. {_FORMAT_ADVICE}.")
    return found


def _parse_int(digits: str) -> int:
    if len(digits) > 4000:
        raise ValueError("a number has more than 4,000 digits. Write it as text.")
    return int(digits)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key '{key[:100]}' comes twice. Keep one.")
        found[key] = value
    return found


def value_of(keys: Keys, key: str) -> Any:
    """The value under the key or one of its aliases, or None."""
    return next((keys[each] for each in (key, *ALIASES.get(key, ())) if each in keys), None)


def text_of(keys: Keys, key: str, limit: int) -> str:
    """An empty string if the key is absent or blank."""
    value = as_text(value_of(keys, key))
    if not isinstance(value, str | None):
        raise ValueError(f"'{key}' must be text. Put it in double quotes.")
    if len(value or "") > limit:
        raise ValueError(f"'{key}' is longer than the limit of {limit:,} characters. Shorten it.")
    return text.storable(value) if value and value.strip() else ""


def number_of(keys: Keys, key: str) -> float | None:
    if (value := value_of(keys, key)) is None:
        return None
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"'{key}' must be a finite number, such as 2.5. Correct it, or leave it out.")
    return number


def missing_key_error(keys: Keys, *wanted: str) -> ValueError:
    """The error for an entry that has none of `wanted`. It suggests a similar key, if there is one."""
    message = f"{' or '.join(map(repr, wanted))} is missing or empty."
    known = {*ALIASES, *(alias for aliases in ALIASES.values() for alias in aliases)}
    others = [key[:100] for key in keys if key not in known][:100]
    for key in wanted:
        for spelling in (key, *ALIASES.get(key, ())):
            if near := difflib.get_close_matches(spelling, others, n=1, cutoff=0.7):
                return ValueError(f"{message} If '{near[0]}' holds it, rename that to '{key}'.")
    return ValueError(f"{message} Add it. The line has: {', '.join(key[:40] for key in list(keys)[:20]) or 'no keys'}.")
