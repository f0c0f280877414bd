"""Shortens scores for display, but never so far that two records or leaders look the same."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from coral_mcp import text

DIGITS = 6
ALL_DIGITS = 17
_LONG_NUMBER = re.compile(r"(?<![\w.])-?\d{1,16}\.\d{7,}(?:e[-+]\d\d?)?(?!\w|\.\d)")


class ScoreFormat:
    def __init__(self, rivals: Iterable[float]) -> None:
        self._rivals = sorted(rivals)

    def __call__(self, score: float | None, least: int = DIGITS) -> str:
        """With the fewest significant digits that tell it from its nearest rivals. Whole digits are all kept."""
        if score is None:
            return text.score(score)
        below, above = bisect_left(self._rivals, score), bisect_right(self._rivals, score)
        nearest = [*self._rivals[max(below - 1, 0) : below], *self._rivals[above : above + 1]]
        whole = len(f"{abs(score):.0f}")
        for digits in range(max(least, whole) if whole < ALL_DIGITS else least, ALL_DIGITS):
            rounded = f"{score:.{digits}g}"
            if all(f"{rival:.{digits}g}" != rounded for rival in nearest):
                return text.score(float(rounded))
        return text.score(score)

    def within(self, sentence: str) -> str:
        """For an event or caveat, which was written with every digit."""
        return _LONG_NUMBER.sub(lambda number: self(float(number[0])), sentence)


def metric(value: object) -> str:
    return ScoreFormat(())(value) if isinstance(value, float) else str(value)
