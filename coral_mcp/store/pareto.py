"""The attempts that no other beats on every objective."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from coral_mcp.task.direction import Direction


def front(ranked: Iterable[tuple[int, float, Mapping[str, Any]]], objectives: Mapping[str, Direction]) -> list[int]:
    """Takes each attempt's number, merit and metrics. Of equals the earliest stays; a missing metric is the worst."""
    points = [
        ((merit, *(_merit(way, metrics.get(name)) for name, way in objectives.items())), -number)
        for number, merit, metrics in ranked
    ]
    kept: list[tuple[tuple[float, ...], int]] = []
    # In this order nothing can be beaten by a later point.
    for point, number in sorted(points, reverse=True):
        if not any(all(theirs >= mine for theirs, mine in zip(other, point, strict=True)) for other, _ in kept):
            kept.append((point, -number))
    return [number for _, number in kept]


def _merit(direction: Direction, value: object) -> float:
    return direction.merit(value) if isinstance(value, int | float) else -math.inf
