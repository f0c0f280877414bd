import math
import random

import pytest

from coral_mcp.store import pareto


def by_definition(points):
    """No other is better on one objective and at least as good on all, and no earlier one is equal."""

    def beaten(number, point):
        return any(
            all(theirs >= own for theirs, own in zip(other, point, strict=True)) and (other != point or rival < number)
            for rival, other in points.items()
        )

    kept = [number for number, point in points.items() if not beaten(number, point)]
    return sorted(kept, key=points.__getitem__, reverse=True)


@pytest.mark.parametrize("block", [1, 7, 4096])
def test_the_front_equals_its_definition_for_any_number_of_objectives(block):
    chance = random.Random(block)
    for _ in range(150):
        values = chance.choice([(0, 1), (-math.inf, -0.0, 0.0, 1, 2.5), range(1000)])
        width, trades_off, points = chance.randint(1, 6), chance.random() < 0.5, {}
        for number in chance.sample(range(500), chance.randint(0, 60)):
            point = [chance.choice(values) for _ in range(width)]
            points[number] = (-sum(point[1:]) if trades_off else point[0], *point[1:])
        assert list(pareto.front(points, block)) == by_definition(points)
