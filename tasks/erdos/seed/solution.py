"""A bump in the middle of [0, 2] with a ripple on it, raised or lowered until its integral is 1."""

import math

STEPS = 100
BUMP_HEIGHT = 0.4
BUMP_WIDTH = 0.5
RIPPLE_HEIGHT = 0.1
RIPPLE_WAVES = 3.0  # across the whole interval


def run():
    count = min(max(STEPS, 1), 100_000)
    return normalise([shape((2 * index + 1) / count - 1) for index in range(count)])


def shape(x):
    """The height at a distance x from the middle, before normalising."""
    distance = x / BUMP_WIDTH if BUMP_WIDTH else math.inf
    bump = math.exp(-distance * distance)
    return BUMP_HEIGHT * bump + RIPPLE_HEIGHT * math.cos(math.pi * RIPPLE_WAVES * x)


def normalise(values):
    """Bisect for the offset at which the values, clipped to [0, 1], average one half."""
    low, high = -max(values), 1 - min(values)
    for _ in range(100):
        offset = (low + high) / 2
        heights = [min(max(value + offset, 0), 1) for value in values]
        if 2 * math.fsum(heights) < len(heights):
            low = offset
        else:
            high = offset
    return heights
