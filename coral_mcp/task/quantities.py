"""Durations, sizes and words as people write them, in files and flags."""

import math
import re
import unicodedata
from typing import Annotated

from pydantic import BeforeValidator, Field, TypeAdapter

_NUMBER = r"(\d+(?:\.\d*)?(?:e[-+]?\d+)?|\.\d+)"
SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def seconds(value: object) -> float:
    """Read `90`, `90s`, `2h` or `1h30m`."""
    text = str(value).strip().lower()[:60]
    total = math.nan
    if re.fullmatch(_NUMBER, text):
        total = float(text)
    elif re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text):
        parts = re.findall(rf"{_NUMBER}\s*([a-z]+)", text)
        total = sum(float(count) * SECONDS.get(unit, math.nan) for count, unit in parts)
    if not math.isfinite(total):
        raise ValueError(f"'{text}' is not a duration; write seconds, or a form such as 90s, 20m or 2h")
    return total


def size_in_bytes(value: object) -> int:
    """Read `4096`, `500MB` or `2 GiB`. A kilobyte is 1,024 bytes."""
    text = str(value).strip().lower()[:60]
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?)?(?:b|bytes)?", text)
    if not match or not float(match[1]) < 1e18:
        raise ValueError(f"'{text}' is not a size; write bytes, or a form such as 500MB or 2GB")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


class SpelledFloat(float):
    """A number from a file that remembers its spelling, so that version 1.10 does not become 1.1."""

    text: str


def as_text(value: object) -> object:
    if isinstance(value, SpelledFloat):
        return value.text
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _word(value: object) -> object:
    return unicodedata.normalize("NFKC", value).strip().lower() if isinstance(value, str) else value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) and not isinstance(value, bool) else value


def as_section(value: object) -> object:
    """`true` takes a section's defaults, and `false` leaves it out."""
    if isinstance(value, int | str):
        return {} if TypeAdapter(bool).validate_python(value) else None
    return value


def _command(value: object) -> object:
    words = value if isinstance(value, list) else [value]
    if not words or words[0] == "" or any(isinstance(each, bool | list | dict | None) for each in words):
        raise ValueError("write a command line, in quotes if need be, or a list of its words")
    return value if isinstance(value, list | str) else str(value)


def as_path(value: object) -> object:
    """A lone path stands for `{path: ...}`."""
    return {"path": value} if isinstance(value, str | int | float) else value


def as_files(value: object) -> object:
    """A path or a list stands for `{files: ...}`."""
    return ({"files": value} if value else None) if isinstance(value, str | list) else value


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a number here, not true or false")
    return value


Duration = Annotated[float, BeforeValidator(seconds), Field(gt=0, le=1e9)]
Size = Annotated[int, BeforeValidator(size_in_bytes), Field(gt=0, lt=2**62)]
Count = Annotated[int, BeforeValidator(_not_a_boolean), Field(gt=0, lt=2**31)]
Number = Annotated[float, BeforeValidator(_not_a_boolean), Field(allow_inf_nan=False)]
Text = Annotated[str, BeforeValidator(as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
"""A list of texts. A lone text is a list of one."""
Command = Annotated[str | list[Text], BeforeValidator(_command)]
AnyCase = BeforeValidator(_word)
Capitals = BeforeValidator(lambda value: value.strip().upper() if isinstance(value, str) else value)
