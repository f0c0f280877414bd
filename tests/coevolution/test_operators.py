import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from coral_mcp.coevolution.operators import NEW, Bounds, review
from coral_mcp.coevolution.tables import Average
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from coral_mcp.agents.population import AgentSpec as Spawned
from coral_mcp.coevolution import engine, lessons, membership, open_ended, strategy
from coral_mcp.coevolution.formulas import Member
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.run import members, notes
from coral_mcp.run.create import create_run
from coral_mcp.run.submit import Edit, submit
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.store.attempts import AttemptDetails
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from tests.support.runs import solution, write_task

RULES = CoevolutionSettings()


def member(name, reward, x=0.5, y=0.5, tasks=2, **more):
    return Member(name, {"x": Average(x, tasks), "y": Average(y, tasks)}, [reward] * 4, **more)


def decided(pool, operator, least=1, most=99):
    return [each for each in review(pool, Bounds(least, most), RULES) if each.operator == operator]


def test_the_top_tenth_is_forked_towards_its_best_niche():
    pool = [member(f"m{number}", number / 20, y=0.6) for number in range(20)]
    forks = decided(pool, "fork")
    assert [(each.other, each.niche) for each in forks] == [("m19", "y"), ("m18", "y")]
    assert forks[0].figures == pytest.approx({"rolling_reward": 0.95, "pool_mean": 0.475, "rank": 1, "pool": 20})
    assert len(decided(pool, "fork", most=21)) == 1


def test_one_lucky_reward_earns_no_fork():
    assert not decided([replace(member("new", 1), rewards=[1]), member("old", 0)], "fork")


def test_the_weaker_of_a_like_pair_is_merged_into_the_stronger():
    pair = [member("weak", 0.4, 0.6, 0.8, 5), member("strong", 0.9, 0.8, 0.6, 5)]
    (merge,) = decided(pair, "merge")
    assert (merge.member, merge.other, merge.figures["overlap"]) == ("weak", "strong", pytest.approx(0.96))
    assert not decided(pair, "merge", least=2)
    assert not decided([pair[0], member("young", 0.9, 0.8, 0.6, 4)], "merge")
    assert not decided([pair[0], member("unlike", 0.9, 0.9, 0.6, 5)], "merge")  # 1.02 / 1.0817 is 0.943.


def test_one_niche_merges_nobody():
    assert not decided([Member(name, {"x": Average(0.5, 50)}, [0.5] * 9) for name in "abcd"], "merge")


@pytest.mark.parametrize(
    ("more", "pruned"),
    [({}, True), ({"low_streak": 9}, False), ({"holds_record": True}, False), ({"spawned": False}, False)],
)
def test_ten_tasks_of_lagging_prune_any_but_the_record_holder_and_outside_clients(more, pruned):
    pool = [member("good", 0.9), member("poor", 0.1, **{"low_streak": 10} | more)]
    assert [each.member for each in decided(pool, "prune")] == ["poor"] * pruned


def test_a_niche_that_nobody_manages_and_a_small_pool_are_seeded():
    pool = [member("a", 0.5, x=0.39), member("b", 0.5, x=0.2)]
    assert [(each.niche, each.figures["best_competence"]) for each in decided(pool, "seed")] == [("x", 0.39)]
    assert not decided([*pool, member("c", 0.5, x=0.4)], "seed")
    assert len(decided([member("a", 0.5)], "seed", least=4)) == 3


def test_a_high_performer_is_tilted_once():
    pool = [member("a", 0.9, y=0.8), member("b", 0.1, y=0.8), member("c", 0.9, y=0.8, speciality="y")]
    assert [(each.member, each.niche) for each in decided(pool, "specialize")] == [("a", "y")]


share = st.sampled_from([0, 0.2, 0.39, 0.5, 0.9, 1])
flags = dict.fromkeys(("spawned", "able", "holds_record"), st.booleans())
anyone = st.builds(member, st.just(""), share, share, share, st.integers(0, 9), low_streak=st.integers(8, 12), **flags)


@settings(max_examples=200)
@given(st.lists(anyone, min_size=1, max_size=8), st.integers(1, 5), st.integers(0, 5))
def test_no_review_breaks_the_bounds_or_stops_an_outside_client(pool, least, room):
    pool = {str(number): replace(each, name=str(number)) for number, each in enumerate(pool)}
    decisions = review(list(pool.values()), Bounds(least, least + room), RULES)
    gone = [each.member for each in decisions if each.operator in ("merge", "prune")]
    new = [each for each in decisions if each.member == NEW]
    assert len(set(gone)) == len(gone)
    assert all(pool[name].spawned and not pool[name].holds_record for name in gone)
    assert not {each.other for each in new} & set(gone)
    assert not gone or sum(each.able for name, each in pool.items() if name not in gone) >= least
    assert not new or len(pool) - len(gone) + len(new) <= least + room


EAGER = {"review_every": 2, "prune_after": 1, "merge_after": 2, "proven_after": 1, "round_every": 0, "dreams": False}


class Driven:
    """A real run folder and engine. Only the grades are given."""

    def __init__(self, store, size, **rules):
        self.store, self.workspaces = store, Workspaces(store)
        strategy.configure(store, EAGER | rules)
        members.add(store, [Spawned("tuner")] * size)
        store.settings.set_state("running")
        self.context = strategy.context_of(store, self.workspaces)
        self._grade(store.attempts.get(0), 0)

    @property
    def pool(self):
        return [each for each in self.store.agents.all() if each.state != "removed"]

    def earn(self, agent, score, niche="x"):
        store, edits = self.store, [Edit("solution.py", f"{solution(score)}# {self.store.attempts.next_number()}")]
        done = submit(
            store, self.workspaces, agent, "A try", edits, "", False, lambda a: open_ended.tag(store, a, niche, "")
        )
        self._grade(done.attempt, score)
        engine.advance(self.context)
        return store.attempts.get(done.attempt.number)

    def _grade(self, attempt, score):
        status = "crashed" if score is None else "tied"
        self.store.attempts.save_grade(
            replace(attempt, status=status, score=score, merit=score, graded=1), AttemptDetails()
        )


def new_store(folder):
    return Store(create_run(load_task(str(write_task(folder / "task"))), folder / "run"))


@settings(max_examples=12, phases=[Phase.generate])  # Shrinking would take minutes.
@given(
    st.integers(1, 4),
    st.lists(
        st.tuples(st.integers(0, 9), st.none() | st.integers(0, 5), st.sampled_from("xy")), min_size=12, max_size=24
    ),
)
def test_no_run_of_rewards_empties_the_pool_passes_its_cap_or_loses_work(size, turns):
    with tempfile.TemporaryDirectory() as scratch, new_store(Path(scratch)) as store:
        run, made = Driven(store, size, min_size=1, max_size=size + 1), []
        for who, score, niche in turns:
            agent = run.pool[who % len(run.pool)]
            notes.write_note(store, agent, "A finding", f"Number {len(made)}", "", [])
            made.append(run.earn(agent, score, niche))
            assert 1 <= len(run.pool) <= size + 1
            assert store.attempts.best("toy").agent in {"seed", *(each.name for each in run.pool)}
        assert list(store.attempts.each())[1:] == made
        assert all(store.snapshots.files(each.tree) for each in made)
        assert sorted(each.agent for each in store.notes.listed(99, 0)) == sorted(each.agent for each in made)
        assert store.notes.count() == store.pool.outcome_count() == len(turns)


def test_a_fork_has_its_parents_brand_memory_and_best_files(tmp_path):
    with new_store(tmp_path) as store:
        run = Driven(store, 1, prune_after=99)
        (parent,) = run.pool
        lessons.write(store, run.context.rules, parent, "x", "Measure before tuning.")
        best = run.earn(parent, 9)
        run.earn(parent, 2)
        _, child = run.pool
        workspace = store.agents.workspace(child)
        assert (child.brand, child.state, workspace.parent) == ("tuner", "starting", best.number)
        assert (workspace.path / "solution.py").read_text().startswith(solution(9))
        assert [each.text for each in store.memory.lessons(child.name)] == ["Measure before tuning."]
        # Rewards of 1 and 0, from 0.5.
        assert store.pool.competence()[child.name] == {"x": (pytest.approx(0.455), 0)}
        assert (store.pool.membership(child.name).parent, store.pool.membership(child.name).speciality) == (
            parent.name,
            "x",
        )


def test_a_merge_keeps_both_memories_and_weighs_competence_by_tasks(tmp_path):
    with new_store(tmp_path) as store:
        run = Driven(store, 2, review_every=4, prune_after=99, min_size=1, max_size=1, merge_above=0.5)
        weak, strong = run.pool
        for agent in run.pool:
            lessons.write(store, run.context.rules, agent, None, "Read the feedback twice.")
        lessons.write(store, run.context.rules, weak, "y", "Avoid recursion.")
        for agent, score, niche in ((weak, None, "x"), (weak, None, "y"), (strong, 1, "x"), (strong, 2, "y")):
            run.earn(agent, score, niche)
        assert [each.name for each in run.pool] == [strong.name]
        assert [(each.text, each.times) for each in store.memory.lessons(strong.name)] == [
            ("Read the feedback twice.", 2),
            ("Avoid recursion.", 1),
        ]
        assert store.pool.competence()[strong.name]["x"] == (pytest.approx((0.35 + 0.65) / 2), 2)


def test_the_default_bounds_follow_the_founders_that_the_operator_kept(tmp_path):
    with new_store(tmp_path) as store:
        run = Driven(store, 4)
        assert membership.bounds(run.context) == Bounds(3, 8)
        for agent in run.pool[:2]:
            store.supervision.order(agent.name, "removed")
        assert membership.bounds(run.context) == Bounds(2, 4)


def test_without_a_lifecycle_nothing_is_decided(tmp_path):
    with new_store(tmp_path) as store:
        run = Driven(store, 1, lifecycle=False)
        for score in range(4):
            run.earn(run.pool[0], score)
        assert (store.pool.outcome_count(), store.pool.decisions()) == (4, [])
