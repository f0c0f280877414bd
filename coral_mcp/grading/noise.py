"""The statistics of noisy scores: a sequential test of paired gradings, and confidence intervals."""

import math
import statistics
from collections.abc import Sequence

FALSE_RECORD_RATE = 0.01
_STAKE = 0.9
"""How much of the evidence rides on each pair. At 0.9, eight wins in a row are enough, and a loss is not final."""
_FEWEST_PAIRS = 12
"""With a lower limit, the evidence could not recover from a loss."""


def is_better(gains: Sequence[float], limit: int) -> bool | None:
    """Whether an attempt beats its rival, given its gain in each pair so far. None asks for another pair.

    This is a betting e-process. The order within a pair is random, so between equals a gain of any size is as likely
    to be negative as positive, whatever the noise. Each factor then has mean 1, and by Ville's inequality the chance
    that the product ever reaches 1/rate is at most that rate, however often it is looked at.
    """
    results = [_clipped(gain, gains[: place + 1]) for place, gain in enumerate(gains)]
    evidence, left = math.prod(1 + _STAKE * result for result in results), limit - len(gains)
    if evidence >= 1 / FALSE_RECORD_RATE:
        return True
    if limit < _FEWEST_PAIRS:  # The attempt must win every pair.
        return False if min(gains) <= 0 else None if left > 0 else True
    # Giving up early cannot cause a false record. Simulation chose this line: it ends a tie after about six pairs.
    unpromising = sum(results) < 0.35 * len(gains) - 1.6
    return False if unpromising or evidence * (1 + _STAKE) ** left < 1 / FALSE_RECORD_RATE else None


def _clipped(gain: float, so_far: Sequence[float]) -> float:
    """From -1 to 1, in units of the median size. That unit ignores signs, so it keeps the test exact."""
    unit = statistics.median_low(map(abs, so_far))
    return gain / unit if abs(gain) < unit else (gain > 0) - (gain < 0)


def detectable_gain(deviation: float, limit: int) -> float:
    """The gain that is nominated and confirmed nine times in ten, if gains in pairs have this standard deviation."""
    return deviation * (2.5 if limit < _FEWEST_PAIRS else max(1.5, 7 / math.sqrt(limit)))


def pooled_deviation(groups: Sequence[Sequence[float]]) -> float | None:
    """The standard deviation within groups that have different means. None unless some group has two values."""
    spreads = [(spread, len(group) - 1) for group in groups if (spread := spread_of(group)) is not None]
    total = sum(freedom for _, freedom in spreads)
    return math.hypot(*(spread * math.sqrt(freedom / total) for spread, freedom in spreads)) if spreads else None


def spread_of(scores: Sequence[float]) -> float | None:
    """The standard deviation, if there is one that a float can hold."""
    try:
        return statistics.stdev(scores) if len(scores) > 1 else None
    except OverflowError:
        return None


def interval_of(mean: float, spread: float, count: int) -> tuple[float, float] | None:
    """Student's 95% confidence interval."""
    freedom = count - 1
    quantile = 1.96 + 2.37 / freedom + 3.2 / freedom**2 + 5.2 / freedom**4  # Within 1% of the true one.
    radius = quantile * spread / math.sqrt(count)
    return (mean - radius, mean + radius) if math.isfinite(abs(mean) + radius) else None
