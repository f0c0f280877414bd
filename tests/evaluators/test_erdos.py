import math
from fractions import Fraction
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coral_mcp.grader import Invalid

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
balanced = st.lists(st.floats(0, 1), min_size=1, max_size=8).flatmap(
    lambda half: st.permutations([*half, *(1 - value for value in half)])
)


@pytest.fixture(scope="module")
def grade(grader_of):
    return grader_of("erdos")


def by_definition(h):
    h, n = list(map(Fraction, h)), len(h)
    return max(sum(h[i] * (1 - h[i + k]) for i in range(n) if 0 <= i + k < n) for k in range(-n, n)) * 2 / n


@pytest.mark.parametrize(("h", "score"), [([0.5], 0.5), ([1, 0], 1), ([0, 1], 1), ([0, 1, 1, 0], 0.5)])
def test_small_cases_are_exact(grade, h, score):
    assert grade(h).value == score


def test_the_picture_shows_the_steps_and_stays_small(grade):
    assert "V188.0H150.0V28.0H270.0V28.0H390.0V188.0H510.0" in grade([0, 1, 1, 0]).picture
    picture = grade([0.5] * 3000).picture
    assert len(picture) < 15_000
    assert "peak 0.500000" in ElementTree.fromstring(picture).itertext()


@seeded
@given(balanced)
def test_the_score_is_the_definition_and_never_below_it(grade, h):
    assert -1e-23 <= Fraction(grade(h).value) - by_definition(h) < 1e-15


@seeded
@given(balanced, st.floats(0, 9e-7))
def test_slack_in_the_integral_never_lowers_the_score(grade, h, slack):
    honest = grade(h).value
    assert grade([value * (1 - slack) for value in h]).value >= honest - 1e-15
    assert grade([1 - (1 - value) * (1 - slack) for value in h]).value >= honest - 1e-15


def test_a_large_float_normalised_answer_scores_what_numpy_computes(grade):
    h = np.random.default_rng(0).uniform(0.2, 0.8, 3001)
    h *= len(h) / 2 / h.sum()
    overlaps = np.correlate(1 - h, h, "full") * 2 / len(h)
    score = grade(h)
    assert score.value == pytest.approx(overlaps.max(), abs=1e-14)
    assert score.metrics["worst_shift"] == overlaps.argmax() - 3000


def test_a_claimed_score_is_ignored(grade):
    assert grade([[0.5] * 4, 0.38, 4]).value == grade([np.full(4, 0.5), 0.38]).value == 0.5


def test_a_wrong_integral_says_what_the_sum_should_be(grade):
    with pytest.raises(Invalid, match=r"integral of h is 0.9999.*sum to 5.0"):
        grade([0.49999] * 10)


@pytest.mark.parametrize("bad", [math.nan, math.inf, True, "0.5", None, [0.5], 0.5j, -1e-300, 1 + 1e-15, 10**400])
def test_a_bad_value_is_named(grade, bad):
    with pytest.raises(Invalid, match=r"h\[2\]"):
        grade([0.5, 0.5, bad, 0.5])


@pytest.mark.parametrize(
    "answer",
    [None, 0.38, "h", b"\0\1", {}, [], [[]], [[[0.5]]], np.array(0.5), np.full((2, 2), 0.5), np.full(100_001, 0.5)],
)
def test_a_wrong_shape_or_size_is_invalid(grade, answer):
    with pytest.raises(Invalid, match="must"):
        grade(answer)


def test_an_array_of_bools_is_invalid(grade):
    with pytest.raises(Invalid, match="bool"):
        grade(np.array([True, False]))


def test_the_seed_scores_what_the_docs_say(grade, seed_of):
    assert grade(seed_of("erdos")()).value == pytest.approx(0.451550, abs=1e-6)


@seeded
@given(steps=st.integers(-5, 60), values=st.tuples(*[st.floats(-1000, 1000)] * 4))
def test_the_seed_is_feasible_whatever_its_constants(grade, seed_of, steps, values):
    names = ("BUMP_HEIGHT", "BUMP_WIDTH", "RIPPLE_HEIGHT", "RIPPLE_WAVES")
    assert grade(seed_of("erdos")(STEPS=steps, **dict(zip(names, values, strict=True)))).value > 0.379005
