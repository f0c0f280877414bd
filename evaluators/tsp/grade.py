"""Builds a C program, and measures the round trips that it prints for hidden maps."""

import math
import random
import re
import statistics

from coral_mcp.grader import Invalid, Score, Submission

BUILD = ["cc", "-std=c11", "-O2", "-o", "tsp", "tsp.c", "-lm"]
SECONDS = 2.0
SIDE = 1_000_000
MAPS = {"even_200": (200, 0), "clustered_500": (500, 8), "even_1000": (1000, 0), "clustered_2000": (2000, 25)}
"""The number of cities, and of clusters."""

City = tuple[int, int]


def grade(submission: Submission) -> Score:
    with submission.public():
        built = submission.run(BUILD)
    if built.exit_code:  # No map has been given out yet, so the compiler's output cannot reveal one.
        raise Invalid(f"tsp.c does not compile:\n{built.stderr[:2000]}")
    ratios = {}
    for name in MAPS:
        cities = draw(name, held_out=submission.phase == "final")
        trip = [cities[index] for index in solve(submission, cities)]
        length = math.fsum(map(math.dist, trip, trip[1:] + trip[:1]))
        ratios[name] = length / spanning_tree(cities)
    feedback = "Trip length over spanning tree: " + ", ".join(f"{name} {each:.4f}" for name, each in ratios.items())
    return Score(statistics.fmean(ratios.values()), feedback=feedback, metrics=ratios)


def draw(name: str, held_out: bool) -> list[City]:
    """Uses only `random()`, whose sequence is the same in every version of Python."""
    count, clusters = MAPS[name]
    uniform = random.Random(f"coral tsp {name} {held_out}").random
    centres = [(0.1 + 0.8 * uniform(), 0.1 + 0.8 * uniform()) for _ in range(clusters)]

    def city() -> City:
        if not centres:
            return int(uniform() * SIDE), int(uniform() * SIDE)
        x, y = (each + 0.1 * (uniform() - uniform()) for each in centres[int(uniform() * clusters)])
        return int(x * SIDE), int(y * SIDE)

    return [city() for _ in range(count)]


def solve(submission: Submission, cities: list[City]) -> list[int]:
    """No refusal names the map or the exit code: the program chooses them, and could encode a map in them."""
    lines = [str(len(cities)), *(f"{x} {y}" for x, y in cities)]
    done = submission.run(["./tsp"], stdin="\n".join(lines) + "\n", timeout=SECONDS)
    # The candidate reports `timed_out`. The host measures `seconds`, which includes the round trip.
    if done.timed_out or done.seconds > SECONDS + 0.5:
        raise Invalid(f"The program took more than {SECONDS:g} seconds on a map.")
    if done.exit_code:
        print(f"Exit code {done.exit_code} on {len(cities)} cities.")  # For the operator's log.
        raise Invalid("The program crashed on a map, or exited with a code other than 0.")
    words = done.stdout.split(maxsplit=len(cities))
    if not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
        raise Invalid("On a map, the program printed something other than the cities' numbers.")
    order = [int(word) for word in words]
    if sorted(order) != list(range(len(cities))):
        raise Invalid("On a map, the trip does not visit each city exactly once.")
    return order


def spanning_tree(cities: list[City]) -> float:
    """The least length that joins all the cities, by Prim's method."""
    *left, latest = cities
    reach, total = [math.inf] * len(left), 0.0
    while left:
        reach = [min(known, math.dist(city, latest)) for known, city in zip(reach, left, strict=True)]
        nearest = reach.index(min(reach))
        total += reach.pop(nearest)
        latest = left.pop(nearest)
    return total
