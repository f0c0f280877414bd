"""Grades 26 circles in the unit square by the sum of their radii, in exact rational arithmetic."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple

from coral_mcp.grader import Invalid, Score, Submission

COUNT = 26
TIGHT = 1e-7
SHAPE = f"run() must return (centers, radii): {COUNT} pairs (x, y) and {COUNT} numbers."


class Circle(NamedTuple):
    x: Fraction
    y: Fraction
    radius: Fraction


class Gap(NamedTuple):
    """The room that one rule leaves: `size` has the exact sign, and is negative where the rule is broken."""

    size: Fraction
    fault: str


def grade(submission: Submission) -> Score:
    circles = _circles(submission.call("solution:run"))
    gaps = sorted([*_wall_gaps(circles), *_pair_gaps(circles)])
    if broken := [gap for gap in gaps if gap.size < 0]:
        raise Invalid(
            f"{broken[0].fault} by {float(-broken[0].size):.3g}, the worst of {len(broken)} violation(s). "
            "Circles are numbered from 0. The check is exact, with no tolerance: move or shrink them, and if the "
            "violation is only rounding, subtract 1e-12 from every radius."
        )
    radii = [circle.radius for circle in circles]
    total = _round_down(sum(radii, Fraction()))
    contacts = sum(gap.size < TIGHT for gap in gaps)
    return Score(
        total,
        feedback=f"A valid packing whose radii sum to {total!r}. {contacts} contacts are tight to within 1e-7.",
        metrics={
            "smallest_radius": float(min(radii)),
            "largest_radius": float(max(radii)),
            "smallest_gap": float(gaps[0].size),
            "contacts": contacts,
        },
        picture=_picture(circles),
    )


def _picture(circles: list[Circle]) -> str:
    """Larger circles are deeper in colour, and a line joins each two that touch."""
    drawn = [(400 * float(x), 400 * float(1 - y), 400 * float(radius)) for x, y, radius in circles]
    largest = max(radius for _, _, radius in drawn) or 1
    discs = "".join(
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{r:.1f}" fill-opacity="{0.1 + 0.5 * (r / largest) ** 2:.2f}"/>'
        for x, y, r in drawn
    )
    contacts = "".join(
        f"M{a[0]:.0f} {a[1]:.0f}L{b[0]:.0f} {b[1]:.0f}"
        for a, b in combinations(drawn, 2)
        if math.dist(a[:2], b[:2]) - a[2] - b[2] < 400 * TIGHT
    )
    centers = "".join(f"M{x:.0f} {y:.0f}h0" for x, y, _ in drawn)
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="-4 -4 408 408" width="408" height="408">'
        f"<title>{COUNT} circles in the unit square</title>"
        '<rect width="400" height="400" fill="none" stroke="#808a94" stroke-width="1.5"/>'
        f'<g fill="#1f9bb0" stroke="#1f9bb0" stroke-width="1.2">{discs}</g>'
        f'<g stroke="#ee6c4d" stroke-linecap="round"><path d="{contacts}" stroke-width="1.2"/>'
        f'<path d="{centers}" stroke-width="5"/></g></svg>'
    )


def _circles(answer: Any) -> list[Circle]:
    if not isinstance(answer, list | tuple) or len(answer) < 2:
        raise Invalid(f"{SHAPE} It returned {_describe(answer)}.")
    centers, radii = _items(answer[0], COUNT, "centers"), _items(answer[1], COUNT, "radii")
    circles = []
    for index, (center, radius) in enumerate(zip(centers, radii, strict=True)):
        x, y = _items(center, 2, f"centers[{index}]")
        circles.append(
            Circle(
                _number(x, f"centers[{index}][0]"),
                _number(y, f"centers[{index}][1]"),
                _number(radius, f"radii[{index}]"),
            )
        )
    return circles


def _items(value: Any, count: int, name: str) -> list[Any]:
    shape = getattr(value, "shape", ())
    if shape in ((count,), (count, 2)):
        return list(value.tolist())
    if isinstance(value, list | tuple) and len(value) == count:
        return list(value)
    raise Invalid(f"{SHAPE} {name} is {_describe(value)}.")


def _number(value: Any, name: str) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Invalid(f"{name} must be an int or a float, but is {_describe(value)}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise Invalid(f"{name} is {value}. Every number must be finite.")
    if not 0 <= value <= 1:
        shown = repr(value) if abs(value) < 1e100 else "huge"
        raise Invalid(f"{name} is {shown}. Coordinates and radii must be between 0 and 1.")
    return Fraction(value)


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}"
    if isinstance(value, list | tuple):
        return f"a sequence of length {len(value)}"
    return f"of type {type(value).__name__}"


def _wall_gaps(circles: list[Circle]) -> Iterator[Gap]:
    for index, (x, y, radius) in enumerate(circles):
        for side, room in (("left", x), ("right", 1 - x), ("bottom", y), ("top", 1 - y)):
            yield Gap(room - radius, f"Circle {index} crosses the {side} side")


def _pair_gaps(circles: list[Circle]) -> Iterator[Gap]:
    for (i, a), (j, b) in combinations(enumerate(circles), 2):
        squared = (a.x - b.x) ** 2 + (a.y - b.y) ** 2
        reach = a.radius + b.radius
        # distance - reach = (distance² - reach²) / (distance + reach), which keeps the root away from the sign.
        divisor = Fraction(math.sqrt(squared)) + reach
        yield Gap((squared - reach**2) / (divisor or 1), f"Circles {i} and {j} overlap")


def _round_down(exact: Fraction) -> float:
    nearest = float(exact)
    return math.nextafter(nearest, -math.inf) if nearest > exact else nearest
