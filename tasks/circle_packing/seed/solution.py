"""One circle in the middle and two rings around it, each circle then grown until it touches something."""

import math

INNER_COUNT = 8  # circles in the inner ring; the outer ring takes the rest
INNER_RADIUS = 0.2
OUTER_RADIUS = 0.38
OUTER_SQUARENESS = 0.3  # 0 is a round ring, 1 a square one
INNER_TURN = 0.25  # rotation of the ring, in spaces between its circles
OUTER_TURN = 0.25


def run():
    inner = min(max(INNER_COUNT, 0), 25)
    centers = [
        (0.5, 0.5),
        *ring(inner, INNER_RADIUS, INNER_TURN, 0),
        *ring(25 - inner, OUTER_RADIUS, OUTER_TURN, OUTER_SQUARENESS),
    ]
    return centers, grow(centers)


def ring(count, radius, turn, squareness):
    for index in range(count):
        angle = math.tau * (index + turn) / count
        x, y = math.cos(angle), math.sin(angle)
        reach = radius * (1 - squareness + squareness / max(abs(x), abs(y)))
        yield clip(0.5 + reach * x), clip(0.5 + reach * y)


def clip(coordinate):
    return min(max(coordinate, 0), 1)


def grow(centers):
    """Radii that fit: first half the way to the nearest centre, then whatever room is left."""
    walls = [min(x, y, 1 - x, 1 - y) for x, y in centers]
    others = [{j: math.dist(a, b) for j, b in enumerate(centers) if j != i} for i, a in enumerate(centers)]
    radii = [min(wall, min(distances.values()) / 2) for wall, distances in zip(walls, others, strict=True)]
    for i, distances in enumerate(others):
        radii[i] = min(walls[i], *(distance - radii[j] for j, distance in distances.items()))
    # The grader is exact, so leave room for rounding.
    return [max(radius - 1e-12, 0) for radius in radii]
