"""Grades a step function for Erdős's minimum overlap problem, in exact integer arithmetic.

Floats seldom integrate to exactly 1. Raising or lowering steps by a total area d adds at most d to any
overlap, so the score is the largest overlap plus the error of the integral. A function with an integral of
exactly 1 does at least that well: every score is a true upper bound, and slack can only cost.
"""

import decimal
import math
from fractions import Fraction
from typing import Any

from coral_mcp.grader import Invalid, Score, Submission

MAX_STEPS = 100_000
COLUMNS = 480  # The most that the picture tells apart.
MAX_INTEGRAL_ERROR = 1e-6
ONE = 2**80  # Heights are whole multiples of 1/ONE, which bounds the work that a height of 1e-300 can cause.
SHAPE = f"run() must return h, a flat sequence of 1 to {MAX_STEPS:,} numbers, or a tuple that starts with h."


def grade(submission: Submission) -> Score:
    heights = [_height(value, index) for index, value in enumerate(_steps(submission.call("solution:run")))]
    count = len(heights)
    integral = Fraction(2 * sum(heights), count * ONE)
    error = abs(integral - 1)
    if error > MAX_INTEGRAL_ERROR:
        raise Invalid(
            f"The integral of h is {float(integral)!r}, and must be 1 to within {MAX_INTEGRAL_ERROR:g}. "
            f"Adjust the {count} values to sum to {count / 2}, keeping each between 0 and 1."
        )
    overlaps = _overlaps(heights)
    largest = max(overlaps)
    shift = overlaps.index(largest) - (count - 1)
    threshold = largest - largest // 10**6
    near = sum(overlap >= threshold for overlap in overlaps)
    score = _round_up(Fraction(2 * largest, count * ONE**2) + error)
    return Score(
        score,
        feedback=(
            f"{count} steps give the bound {score!r}, of which {float(error):.3g} is the error of the integral. "
            f"The overlap is largest at shift {shift}, and within a millionth of that at {near} of "
            f"{len(overlaps)} shifts."
        ),
        metrics={"steps": count, "worst_shift": shift, "tight_shifts": near, "integral_error": float(error)},
        picture=_picture(heights, overlaps),
    )


def _picture(heights: list[int], overlaps: list[int]) -> str:
    """The function, and below it the overlap at each shift, whose peak is the score."""
    largest = max(overlaps) or 1
    steps = [sum(group) / (len(group) * ONE) for group in _columns(heights)]
    peaks = [max(group) / largest for group in _columns(overlaps)]
    averaged = ", averaged to fit" if len(heights) > COLUMNS else ""
    labels = [
        (30, 16, "start", f"h(x), in {len(heights):,} step{'s' * (len(heights) > 1)}{averaged}"),
        (30, 234, "start", "Overlap at each shift"),
        (510, 234, "end", f"peak {2 * max(overlaps) / (len(heights) * ONE**2):.6f}"),
        *((22, y, "end", label) for y, label in ((32, "1"), (192, "0"), (340, "0"))),
        *((30 + 240 * index, 205, "middle", str(index)) for index in range(3)),
        *((30 + 240 * index, 353, "middle", str(2 * index - 2)) for index in range(3)),
    ]
    texts = "".join(f'<text x="{x}" y="{y}" text-anchor="{side}">{label}</text>' for x, y, side, label in labels)
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 520 360" width="520" height="360">'
        "<title>The step function and its overlaps</title>"
        '<path d="M30 28h480M30 108h480M30 246h480" stroke="#808a94" stroke-opacity=".6" stroke-dasharray="3 4"/>'
        f"{_staircase(steps, 188, 160, '#1f9bb0')}{_staircase(peaks, 336, 90, '#ee6c4d')}"
        f'<g fill="#78828c" font-family="sans-serif" font-size="13">{texts}</g></svg>'
    )


def _columns(values: list[int]) -> list[list[int]]:
    count = min(len(values), COLUMNS)
    return [values[index * len(values) // count : (index + 1) * len(values) // count] for index in range(count)]


def _staircase(levels: list[float], floor: int, height: int, colour: str) -> str:
    stairs = "".join(
        f"V{floor - height * level:.1f}H{30 + 480 * (index + 1) / len(levels):.1f}"
        for index, level in enumerate(levels)
    )
    paint = f'fill="{colour}" fill-opacity=".3" stroke="{colour}" stroke-width="1.2" stroke-linejoin="round"'
    return f'<path d="M30 {floor}{stairs}V{floor}Z" {paint}/>'


def _steps(answer: Any) -> list[Any]:
    if isinstance(answer, list | tuple) and answer and _is_sequence(answer[0]):
        answer = answer[0]
    if not _is_sequence(answer):
        raise Invalid(f"{SHAPE} It returned a value of type {type(answer).__name__}.")
    if getattr(answer, "ndim", 1) != 1:
        raise Invalid(f"{SHAPE} h is an array of shape {answer.shape}.")
    if not 1 <= len(answer) <= MAX_STEPS:
        raise Invalid(f"{SHAPE} h has {len(answer):,} values.")
    return list(answer.tolist() if hasattr(answer, "tolist") else answer)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _height(value: Any, index: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Invalid(f"h[{index}] must be an int or a float, but is of type {type(value).__name__}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise Invalid(f"h[{index}] is {value}. Every value must be finite.")
    if not 0 <= value <= 1:
        shown = repr(value) if abs(value) < 1e100 else "huge"
        raise Invalid(f"h[{index}] is {shown}. Every value must be between 0 and 1, with no tolerance: clip h.")
    return int(value * ONE)


def _overlaps(heights: list[int]) -> list[int]:
    """The sum of h[i] * (ONE - h[i + k]) for each shift k from 1 - n to n - 1.

    With each list written as the wide digits of one number, the digits of the product are these sums.
    `decimal` multiplies long numbers exactly in n log n time, which `int` does not.
    """
    width = len(str(len(heights) * ONE**2))
    left = decimal.Decimal("".join(f"{height:0{width}}" for height in reversed(heights)))
    right = decimal.Decimal("".join(f"{ONE - height:0{width}}" for height in heights))
    exact = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX)
    digits = f"{exact.multiply(left, right):f}".zfill(width * (2 * len(heights) - 1))
    return [int(digits[start : start + width]) for start in range(0, len(digits), width)]


def _round_up(exact: Fraction) -> float:
    nearest = float(exact)
    return math.nextafter(nearest, math.inf) if nearest < exact else nearest
