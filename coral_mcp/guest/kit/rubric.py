"""Reads a rubric. Each unindented list item is a criterion, and the rest is guidance for the judge."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from coral_mcp.guest.kit.files import Unreadable, read_text

_ITEM = re.compile(r"(?:[-*+\u2022]|\d+[.)])\s+(?:\[\s*(\d{1,6}(?:[.,]\d+)?)\s*\]\s*)?(?=\S)")


@dataclass(frozen=True)
class Rubric:
    text: str
    """With its criteria numbered."""
    weights: list[float]


def read_rubric(path: Path) -> Rubric:
    lines, weights = [], []
    for line in read_text(path).strip().split("\n"):
        if item := _ITEM.match(line):
            weights.append(float((item[1] or "1").replace(",", ".")))
        lines.append(f"Criterion {len(weights)}: {line[item.end() :]}" if item else line)
    if not any(weights):
        raise Unreadable(
            f"{path.name} has no criteria. Put each on a line that starts with '- ', or '- [3] ' to weigh it."
        )
    return Rubric("\n".join(lines), weights)
