"""Selects the score among the numbers in a command's output: by a pattern, a JSON key or a label."""

from __future__ import annotations

import json
import math
import re
from collections import deque
from collections.abc import Sequence
from itertools import product
from typing import Any

from coral_mcp.guest.kit import units
from coral_mcp.guest.kit.readings import WRAPPER, OutputStream, Reading

MAX_CANDIDATES = 30
_MAX_FINAL_NUMBERS = 10_000
"""How many numbers count as the end of the output."""
_CONTEXT = 2000
"""Characters on each side of a number in which a pattern is tried again."""


def by_pattern(stream: OutputStream, pattern: str, seed: Reading | None = None) -> Reading | None:
    """The whole number, with its unit, at the last match of the pattern, even if the pattern captures only part of it.

    A later line wins if only the form of its number keeps it from matching, as with `nan` or another unit.
    """
    compiled = re.compile(pattern, re.MULTILINE)
    match = next(iter(deque((each for each in compiled.finditer(stream.text) if each[0]), maxlen=1)), None)
    found = _captured(stream, match) if match else None
    example = found if found and math.isfinite(found.value) else seed
    if example is None:
        return found
    after = match.end() if match else 0
    for line in stream.lines(after, matching=_line_filter(example)):
        for each in reversed(line):
            if each.start >= after and _would_match(stream, compiled, each, example):
                return each
    return found


def _line_filter(reading: Reading) -> str:
    """A pattern that every line with this quantity, or with a value that is not a number, matches."""
    word = "" if reading.pattern else re.match(r"\w*", reading.name)[0]  # type: ignore[index]
    return f"{word}|nan|inf|none|null"


def _span(match: re.Match[str]) -> tuple[int, int]:
    """The span of the first group that matched, so that each alternative of a pattern can have its own group."""
    spans = (match.span(group) for group in range(1, match.re.groups + 1))
    return next((span for span in spans if span[0] >= 0), (match.end(),) * 2 if match.re.groups else match.span())


def _captured(stream: OutputStream, match: re.Match[str]) -> Reading:
    start, end = _span(match)
    spaced = re.fullmatch(r" *\d{1,3}( \d{3})+([.,]\d+)? *", stream.text[start:end])  # As in `1 234 567`.
    inside = [each for line in stream.lines(start, end) for each in line if each.start < end and each.end > start]
    if inside and not spaced:
        found = max(inside, key=lambda each: (not each.incidental, each.start))
        # A pattern that matches a comma outside its group treats that comma as a separator, as in CSV.
        around = stream.text[max(found.start, match.start()) : start] + stream.text[end : min(found.end, match.end())]
        if "," not in match.re.pattern or not (around.startswith(",") or around.endswith(",")):
            return found
    text = stream.text[start:end].replace(" ", "") if spaced else stream.text[start:end]
    alone = next(OutputStream(stream.name, text, stream.decimal).lines(), None)
    if alone is None:
        return Reading(math.nan, stream=stream.name, start=start, end=end, text=stream.text[start:end][:100])
    return alone[-1]._replace(unit=alone[-1].unit or units.unit_after(stream.text, end)[0], start=start, end=end)


def _text_after(stream: OutputStream, reading: Reading) -> str:
    end = reading.start + len(reading.text)
    return stream.text[end : end + _CONTEXT]


def _would_match(stream: OutputStream, pattern: re.Pattern[str], reading: Reading, example: Reading) -> bool:
    same, finite = reading.name == example.name, math.isfinite(reading.value)
    if finite and not (same and units.factor_between(reading.unit, example.unit)):
        return False
    before = stream.text[max(reading.start - _CONTEXT, 0) : reading.start]
    after = _text_after(stream, reading)
    before = before if finite else WRAPPER.sub("", before).rstrip("[")
    endings = [after] if finite else [after, _text_after(stream, example)]
    # A field of fixed width pads a shorter value with spaces.
    unpadded = before.rstrip(" ")
    for opening, ending in product({before, before[: len(unpadded) + 1], unpadded}, endings):
        for match in pattern.finditer(opening + example.text + ending):
            start, end = _span(match)
            labelled = re.search(r"[^\W\d]", match.string[match.start() : start])
            if start < len(opening) + len(example.text) and end > len(opening) and (same or labelled):
                return True
    return False


def by_key(stream: OutputStream, key: str) -> Reading | None:
    """From the last JSON value that starts a line and has the key. Anything but a number there is NaN."""
    # Many programs write these values in their own language's way, which is not JSON.
    text = re.sub(r'(?<=":)\s*[-+]?(?:nan|inf|infinity|none|nil|undefined)\b', "NaN", stream.text, flags=re.IGNORECASE)
    decoder, found, done = json.JSONDecoder(parse_int=float), None, 0
    for opening in re.finditer(r'^[ \t\ufeff]*(?=(\{.*\})[ \t]*$|\{\s*"|\[\s*\{)', text, re.MULTILINE):
        if opening.end() < done:
            continue
        try:
            # An error costs time in proportion to its position, so a whole line is decoded alone.
            document, done = (decoder.decode(opening[1]), 0) if opening[1] else decoder.raw_decode(text, opening.end())
            found = _value_at_key(document, key, stream)
        except (ValueError, LookupError, TypeError, RecursionError):
            continue
    return found


def _value_at_key(value: Any, key: str, stream: OutputStream) -> Reading:
    parent, name = None, key
    for name in [key] if key in value else key.split("."):
        if value is None:
            break
        parent, value = value, value[int(name) if isinstance(value, list) else name]
    named = parent.get(f"{name}_unit", parent.get("unit")) if isinstance(parent, dict) else None
    unit = named if isinstance(named, str) and units.unit(named) else ""
    number = value if isinstance(value, float) else math.nan
    if isinstance(value, str) and (match := units.NUMBER.match(value.strip())):
        suffix, end = units.unit_after(value.strip(), match.end())
        if end == len(value.strip()):
            number, unit = (
                units.number(match, stream.decimal),
                "s" if match["parts"] or match["clock"] else suffix or unit,
            )
    text = value if isinstance(value, str) else json.dumps(value)
    return Reading(number, unit, key, stream=stream.name, text=text[:100])


def by_label(stream: OutputStream, seed: Reading) -> Reading | None:
    """The last reading of the seed's quantity. Failing that, the last with its label, in whatever unit."""
    other = None
    for line in stream.lines(matching=_line_filter(seed)):
        for each in reversed(line):
            finite = math.isfinite(each.value)
            if each.name != seed.name or (each.incidental and not seed.incidental and (finite or not each.label)):
                continue
            if not finite or units.factor_between(each.unit, seed.unit):
                return each
            other = other or each
    return other


def reworded(label: str, seed: str) -> bool:
    """Whether two labels end in the same word, as `loss` and `final loss` do, and name the same split of the data."""
    new, old = (re.findall(r"(?<!\S)[^\W\d]\S*", each.lower()) for each in (label, seed))
    differing = " ".join(set(new) ^ set(old))
    return new[-1:] == old[-1:] and not re.search(r"\b(?:train|val|test|dev)", differing)


def candidates(streams: Sequence[OutputStream]) -> list[Reading]:
    """The last reading of each different quantity that the output ends in."""
    found = [each for stream in streams for each in _final_readings(stream)]
    if found:
        return found
    lines = (line for stream in streams for line in stream.lines())
    return next((numbers for line in lines if (numbers := [each for each in line if math.isfinite(each.value)])), [])


def _final_readings(stream: OutputStream) -> list[Reading]:
    found: dict[tuple[str, str], Reading] = {}
    count = 0
    for line in stream.lines():
        count += len(line)
        readings = {(each.name, units.dimension(each.unit)): each for each in line if not each.incidental}
        # A later `nan` has no unit, and still stands for the quantity.
        missing = {each.name: each for each in line if not math.isfinite(each.value) and each.label}
        if not readings and count <= _MAX_FINAL_NUMBERS:
            found |= {(name, "?"): each for name, each in missing.items() if all(name != key[0] for key in found)}
            continue
        # What comes before a series of progress lines is the program's introduction.
        if readings.keys() <= found.keys() and any(each.progress for each in readings.values()):
            break
        for key, each in readings.items():
            later = found.pop((each.name, "?"), None)
            found.setdefault(key, later or each)
        if len(found) > MAX_CANDIDATES or count > _MAX_FINAL_NUMBERS:
            break
    return sorted((each for key, each in found.items() if key[1] != "?"), key=lambda each: each.start)[-MAX_CANDIDATES:]


def pattern_for(stream: OutputStream, reading: Reading) -> str | None:
    """The simplest pattern that selects this reading. Each is tried on the output, so one that is returned works."""
    begin = stream.text.rfind("\n", 0, reading.start) + 1
    before = stream.text[begin : reading.start]
    after = _text_after(stream, reading).partition("\n")[0]
    value = r"([-+.,\d]+)" if reading.unit else r"([-+.\d]+)"
    starts = [f"^{_generalise(before, reading.label)}"] if len(before) < _CONTEXT else []
    if reading.label and (at := before.rfind(reading.label.split()[0])) >= 0 and before[:at].strip():
        starts.insert(0, rf"\b{_generalise(before[at:], reading.label)}")
    ends = ["", _generalise(stream.text[reading.end : reading.start + len(reading.text)] + after) + "$"]
    ends = ends if reading.label and reading.label.split()[0] in before else ends[::-1]
    tries = [reading.pattern] if reading.pattern else []
    tries += [rf"{start}([^\s,]+)" for start in starts if before.rstrip().endswith((":", "="))]
    tries += [f"{start}{value}{'.*?' if end and reading.unit else ''}{end}" for end in ends for start in starts]
    tries += [rf"{start}(\S+){end}" for end in ends for start in starts]
    for pattern in tries:
        if (found := by_pattern(stream, pattern)) and (found.start, found.text) == (reading.start, reading.text):
            return pattern
    return None


def _generalise(text: str, label: str = "") -> str:
    """A pattern for this text, with any spacing, and any numbers but those in the label."""
    pieces = re.split(r"(\s+|(?<![\w@^])[-+]?\d(?:[\d.,:]*\d)?(?:e[-+]?\d+)?)", text)

    def in_label(piece: str) -> bool:
        return not piece.isspace() and piece in label

    literal = [re.sub(r"[][\\.^$*+?{}|()]", r"\\\g<0>", piece) for piece in pieces]
    return "".join(
        (r"\s+" if piece.isspace() else r"[-+.,:\de]+") if index % 2 and not in_label(piece) else literal[index]
        for index, piece in enumerate(pieces)
    )
