"""Turns a moment into the running time, and into the cost, up to then."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from coral_mcp.store.history import Charged


class Clock:
    """Time when no server held the run does not count."""

    def __init__(self, periods: Sequence[tuple[float, float | None]]) -> None:
        self._starts = [started for started, _ in periods]
        self._lengths = [math.inf if ended is None else ended - started for started, ended in periods]
        self._before = [0.0, *accumulate(self._lengths)]

    def __call__(self, moment: float) -> float:
        index = bisect_right(self._starts, moment) - 1
        return 0.0 if index < 0 else self._before[index] + min(moment - self._starts[index], self._lengths[index])


class Meter:
    def __init__(self, charges: Iterable[Charged]) -> None:
        listed = list(charges)
        self._moments = [each.created for each in listed]
        self._totals = [0.0, *(round(total, 9) for total in accumulate(each.cost for each in listed))]

    def __call__(self, moment: float) -> float:
        return self._totals[bisect_right(self._moments, moment)]
