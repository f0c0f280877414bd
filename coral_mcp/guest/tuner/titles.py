"""Titles say what changed. Tuners read each other's back, and so share every result."""

from __future__ import annotations

import re
from collections.abc import Mapping

from coral_mcp.guest.tuner.constants import Constant, format_number, parse_number
from coral_mcp.guest.tuner.search import Change, Move

MAX_TITLE = 200
TITLE_PREFIX = "Tune "
_CHANGE = re.compile(r"(\S+) (\S+) -> (\S+)")


def title_for(move: Move, constants: Mapping[str, Constant]) -> str:
    parts = []
    for change in move:
        constant = constants[change.key]
        old, new = (format_number(value, constant.literal.integer) for value in (change.old, change.new))
        parts.append(f"{constant.label} {old} -> {new}")
    parts.sort()
    titles = (
        TITLE_PREFIX + ", ".join(parts[:shown]) + (f", and {len(parts) - shown} more" if shown < len(parts) else "")
        for shown in range(len(parts), 0, -1)
    )
    return next(title for title in titles if len(title) <= MAX_TITLE)


def move_in_title(title: str, constants: Mapping[str, Constant]) -> Move | None:
    """The move that a title describes in full, if it is about these constants."""
    if not title.startswith(TITLE_PREFIX):
        return None
    keys = {constant.label: key for key, constant in constants.items()}
    changes = []
    for part in title.removeprefix(TITLE_PREFIX).split(", "):
        found = _CHANGE.fullmatch(part)
        if not (found and found[1] in keys and (old := parse_number(found[2])) and (new := parse_number(found[3]))):
            return None
        if not old[1] == new[1] == constants[keys[found[1]]].literal.integer:
            return None
        changes.append(Change(keys[found[1]], old[0], new[0]))
    return frozenset(changes)
