import math
from fractions import Fraction
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coral_mcp.grader import Invalid


@pytest.fixture(scope="module")
def grade(grader_of):
    return grader_of("circle_packing")


def grid():
    """Circles that touch each other and the sides exactly, since sixteenths are exact in binary."""
    return [[[(2 * (i % 8) + 1) / 16, (2 * (i // 8) + 1) / 16] for i in range(26)], [1 / 16] * 26]


def test_circles_may_touch(grade):
    score = grade(grid())
    assert score.value == 26 / 16
    assert score.metrics["smallest_gap"] == 0


def test_arrays_and_lists_of_arrays_score_as_lists_do(grade):
    centers, radii = map(np.array, grid())
    assert grade([centers, radii]).value == grade([list(centers), radii]).value == 26 / 16


def test_the_picture_has_each_circle_in_its_place_with_y_upwards(grade):
    circles = ElementTree.fromstring(grade(grid()).picture).findall(".//{*}circle")
    drawn = [[float(each.get("cx")) / 400, 1 - float(each.get("cy")) / 400] for each in circles]
    assert [drawn, [float(each.get("r")) / 400 for each in circles]] == grid()


def test_a_claimed_sum_is_ignored(grade):
    assert grade([*grid(), 2.7]).value == 26 / 16


def test_an_overlap_of_one_rounding_step_is_invalid(grade):
    centers, radii = grid()
    radii[25] = math.nextafter(radii[25], 1)
    with pytest.raises(Invalid, match=r"and 25 overlap by 1.39e-17"):
        grade([centers, radii])


def test_a_crossing_that_float_addition_would_hide_is_invalid(grade):
    centers, radii = grid()
    centers[25], radii[25] = [0.9, 0.8], 0.1
    assert 0.9 + 0.1 == 1
    with pytest.raises(Invalid, match="Circle 25 crosses the right side"):
        grade([centers, radii])


def test_feedback_names_the_worst_violation(grade):
    centers, radii = grid()
    radii[9] += 0.001
    centers[25] = [0.5, 0.99]
    with pytest.raises(Invalid, match=r"Circle 25 crosses the top side by 0.0525, the worst of 5"):
        grade([centers, radii])


def test_circles_on_one_centre_overlap(grade):
    with pytest.raises(Invalid, match="overlap by 1,"):
        grade([[[0.5, 0.5]] * 26, [0.5] * 26])


def test_the_sum_is_never_rounded_up(grade):
    centers, radii = grid()
    radii[0] = math.nextafter(radii[0], 0)
    assert Fraction(grade([centers, radii]).value) <= sum(map(Fraction, radii))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, True, "0.01", None, [0.01], 1j, -0.01, 10**400, 1e308])
def test_a_bad_number_is_named(grade, bad):
    centers, radii = grid()
    with pytest.raises(Invalid, match=r"radii\[3\]"):
        grade([centers, [*radii[:3], bad, *radii[4:]]])
    centers[7][1] = bad
    with pytest.raises(Invalid, match=r"centers\[7\]\[1\]"):
        grade([centers, radii])


@pytest.mark.parametrize(
    "answer",
    [
        None,
        2.7,
        "ab",
        {"centers": [], "radii": []},
        grid()[:1],
        grid()[::-1],
        [grid()[0][:25], grid()[1][:25]],
        [grid()[0] * 2, grid()[1] * 2],
        [np.zeros((2, 26)), np.zeros(26)],
        [np.zeros((26, 3)), np.zeros(26)],
        [np.zeros((26, 2)), np.zeros((26, 1))],
        [np.zeros((26, 2)), np.zeros(26, dtype=bool)],
        [np.zeros((26, 2)), np.array(1.0)],
        [np.zeros((10**6, 2)), np.zeros(10**6)],
        [np.zeros((26, 2)), bytes(26)],
    ],
)
def test_a_wrong_shape_or_type_is_invalid(grade, answer):
    with pytest.raises(Invalid, match="must"):
        grade(answer)


def test_the_seed_scores_what_the_docs_say(grade, seed_of):
    assert grade(seed_of("circle_packing")()).value == pytest.approx(1.970914, abs=1e-6)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(count=st.integers(-5, 40), values=st.tuples(*[st.floats(-3, 3)] * 5))
def test_the_seed_is_feasible_whatever_its_constants(grade, seed_of, count, values):
    names = ("INNER_RADIUS", "OUTER_RADIUS", "OUTER_SQUARENESS", "INNER_TURN", "OUTER_TURN")
    answer = seed_of("circle_packing")(INNER_COUNT=count, **dict(zip(names, values, strict=True)))
    assert grade(answer).value == pytest.approx(sum(answer[1]))
