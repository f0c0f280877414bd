import math
from random import Random

import pytest

from coral_mcp.coevolution import formulas
from coral_mcp.coevolution.formulas import PoolMember
from coral_mcp.coevolution.member_tables import Average
from coral_mcp.coevolution.settings import CoevolutionSettings, with_changes
from coral_mcp.errors import CoralError

DEFAULTS = CoevolutionSettings()


def member(name, x, y, tasks=0):
    return PoolMember(name, {"x": Average(x, tasks), "y": Average(y, 0)})


def team(members, synergy=None, settings=DEFAULTS, seed=0):
    return formulas.choose_team(members, "x", synergy or {}, settings, Random(seed))


def test_competence_moves_three_tenths_of_the_way_to_each_reward():
    average = Average(DEFAULTS.start, 0)
    for reward, expected in ((1, 0.65), (1, 0.755), (0, 0.5285), (0.5, 0.51995)):
        average = formulas.updated_average(average, reward, DEFAULTS.rate)
        assert average.value == pytest.approx(expected)
    assert average.tasks == 4


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [((0.6, 0.8), (0.8, 0.6), 0.96), ((1, 0), (0, 1), 0), ((0.3, 0.4), (0.6, 0.8), 1), ((0, 0), (1, 1), 0)],
)
def test_overlap_is_the_cosine(one, other, expected):
    assert formulas.overlap(member("a", *one), member("b", *other)) == pytest.approx(expected)


# Against the anchor (1, 0) the overlaps are: twin 1, b 0.8, c 0.6, d 0.6.
POOL = [
    member("anchor", 1, 0, 9),
    member("twin", 0.85, 0, 9),
    member("b", 0.8, 0.6, 4),
    member("c", 0.6, 0.8, 2),
    member("d", 0.3, 0.4, 0),
]


def test_each_role_goes_to_the_highest_value_of_its_formula():
    # Complement: twin 0.85, b 0.8 + 0.5 * 0.2 = 0.9, c 0.6 + 0.5 * 0.4 = 0.8, d 0.5.
    # Scout: c and d overlap b by 0.96, so d has 0.3 / 1 + 0.5 * (1 - 0.78) = 0.41, and c has 0.21.
    chosen = team(POOL)
    assert chosen.names == ("anchor", "b", "d")
    assert chosen.figures == pytest.approx({"anchor": 1, "complement": 0.9, "scout": 0.41})


@pytest.mark.parametrize(("shared", "complement", "value"), [(4, "b", 0.9), (5, "c", 0.8 + 0.3 * 0.5)])
def test_synergy_counts_from_five_shared_tasks(shared, complement, value):
    chosen = team(POOL, {frozenset(("anchor", "c")): Average(0.5, shared)})
    assert (chosen.names[1], chosen.figures["complement"]) == (complement, pytest.approx(value))


def test_ties_fall_at_random_and_the_same_way_for_one_seed():
    alike = [member(name, 0.5, 0.5) for name in "abcde"]
    assert {team(alike, seed=seed).names[0] for seed in range(40)} == set("abcde")
    assert team(alike, seed=3) == team(alike, seed=3)


def test_random_teams_ignore_competence():
    anchors = {team(POOL, settings=CoevolutionSettings(teams="random"), seed=seed).names[0] for seed in range(40)}
    assert anchors == {each.name for each in POOL}


def test_a_small_pool_gives_a_small_team():
    assert team(POOL[2:4]).names == ("b", "c")


@pytest.mark.parametrize(
    ("value", "tasks", "median", "weak"),
    [(0.35, 1, 0.5, True), (0.5, 0, 0.5, False), (0.5, 0, 0.65, True), (0.35, 1, 0.35, True), (0.9, 5, 0.9, False)],
)
def test_weak_is_below_the_median_or_at_it_after_failures(value, tasks, median, weak):
    assert formulas.is_weak(Average(value, tasks), median, DEFAULTS) is weak


def test_the_median_is_of_the_whole_pool():
    assert formulas.median_competence(POOL[1:], "x") == pytest.approx(0.7)


@pytest.mark.parametrize(("merit", "reward"), [(None, 0), (0, 0.25), (2, 0.625), (9, 1)])
def test_an_attempts_reward_is_its_rank(merit, reward):
    assert formulas.rank_reward(merit, [None, 1, 2, 3]) == reward


@pytest.mark.parametrize(
    ("anchors", "pool", "index"),
    [
        ("aaaa", 4, 1),
        ("abcd", 4, 0),
        ("aabb", 4, 0.5),
        ("aabc", 20, 1 - 1.5 / math.log2(20)),
        ("abcd", 2, 0),
        ("a", 1, 0),
    ],
)
def test_the_specialization_index_is_one_less_the_relative_entropy(anchors, pool, index):
    assert formulas.specialization(anchors, pool) == pytest.approx(index)


def test_settings_are_read_from_text_and_keep_what_was_set():
    changed = with_changes({"rate": 0.1}, {"step_timeout": "2m", "dreams": "off", "structure": "None"})
    assert (changed.rate, changed.step_timeout, changed.dreams, changed.structure) == (0.1, 120, False, None)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"max_sise": "4"}, "Did you mean 'max_size'"),
        ({"rate": "1.5"}, "--set rate: .* less than or equal to 1"),
        ({"rate": "nan"}, "--set rate"),
        ({"min_size": "5", "max_size": "4"}, "min_size is above max_size"),
    ],
)
def test_a_bad_setting_is_refused_by_name(changes, advice):
    with pytest.raises(CoralError, match=advice):
        with_changes({}, changes)
