import tempfile
from dataclasses import replace
from pathlib import Path

import anyio
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from coral_mcp import Run, RunConfig
from coral_mcp.coevolution.formulas import PoolMember
from coral_mcp.coevolution.lifecycle import UNNAMED, PoolBounds, pool_bounds, review
from coral_mcp.coevolution.member_tables import Average
from coral_mcp.coevolution.pool import Pool
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.run.strategy import configure, strategy_of
from coral_mcp.server.tools import tools_of
from coral_mcp.store.attempts import AttemptDetails
from tests.support.pool import Tables, write_stream
from tests.support.runs import solution, write_task

DEFAULTS = CoevolutionSettings()


def member(name, reward, x=0.5, y=0.5, tasks=2, **more):
    return PoolMember(name, {"x": Average(x, tasks), "y": Average(y, tasks)}, [reward] * 4, **more)


def decided(pool, operator, least=1, most=99):
    return [each for each in review(pool, PoolBounds(least, most), DEFAULTS) if each.operator == operator]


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
    assert not decided([PoolMember(name, {"x": Average(0.5, 50)}, [0.5] * 9) for name in "abcd"], "merge")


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
flags = dict.fromkeys(("spawned", "active", "holds_record"), st.booleans())
anyone = st.builds(member, st.just(""), share, share, share, st.integers(0, 9), low_streak=st.integers(8, 12), **flags)


@settings(max_examples=200)
@given(st.lists(anyone, min_size=1, max_size=8), st.integers(1, 5), st.integers(0, 5))
def test_no_review_breaks_the_bounds_or_stops_an_outside_client(pool, least, room):
    pool = {str(number): replace(each, name=str(number)) for number, each in enumerate(pool)}
    decisions = review(list(pool.values()), PoolBounds(least, least + room), DEFAULTS)
    gone = [each.member for each in decisions if each.operator in ("merge", "prune")]
    new = [each for each in decisions if each.member == UNNAMED]
    assert len(set(gone)) == len(gone)
    assert all(pool[name].spawned and not pool[name].holds_record for name in gone)
    assert not {each.other for each in new} & set(gone)
    assert not gone or sum(each.active for name, each in pool.items() if name not in gone) >= least
    assert not new or len(pool) - len(gone) + len(new) <= least + room


EAGER = {"review_every": 2, "prune_after": 1, "merge_after": 2, "proven_after": 1, "round_every": 0, "dreams": False}


class HandGraded(Tables):
    """A real run folder and strategy, but no server: members only look spawned, and the test gives the grades."""

    def __init__(self, folder, size, **settings):
        self.run = Run.create(write_task(folder / "task"), RunConfig(), folder / "run")
        self.run_dir, self.store = self.run.path, self.run._store
        configure(self.store, EAGER | settings)
        self.run.add_agents(f"tuner:{size}")
        self.store.settings.set_state("running")
        self._grade(self.run.attempt("a0"), 0)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.run.__exit__(*exception)

    @property
    def members(self):
        return [each.name for each in self.run.agents() if each.state != "removed"]

    def call(self, agent, tool, **arguments):
        (tool,) = (each for each in tools_of(self.run) if each.tool_name == tool)
        return anyio.run(tool.parse(arguments).call, self.run.agent(agent)).structured

    def earn(self, agent, score, niche="x"):
        files = [{"path": "solution.py", "content": f"{solution(score)}# {len(self.run.attempts())}"}]
        added = self.call(agent, "submit_attempt", title="A try", files=files, approach=niche, wait_seconds=0)
        self._grade(self.run.attempt(added["id"]), score)
        strategy_of(self.store).finish(self.run._workspaces, self.run._presence)
        return self.run.attempt(added["id"])

    def _grade(self, attempt, score):
        status = "crashed" if score is None else "tied"
        graded = replace(attempt, status=status, score=score, merit=score, graded=1)
        self.store.attempts.save_grade(graded, AttemptDetails())


@settings(max_examples=12, phases=[Phase.generate])  # Shrinking would take minutes.
@given(
    st.integers(1, 4),
    st.lists(
        st.tuples(st.integers(0, 9), st.none() | st.integers(0, 5), st.sampled_from("xy")), min_size=12, max_size=24
    ),
)
@pytest.mark.full
def test_no_run_of_rewards_empties_the_pool_passes_its_cap_or_loses_work(size, turns):
    with (
        tempfile.TemporaryDirectory() as scratch,
        HandGraded(Path(scratch), size, min_size=1, max_size=size + 1) as pool,
    ):
        run, made = pool.run, []
        for who, score, niche in turns:
            agent = pool.members[who % len(pool.members)]
            pool.call(agent, "write_note", title="A finding", body=f"Number {len(made)}")
            made.append(pool.earn(agent, score, niche))
            assert 1 <= len(pool.members) <= size + 1
            assert run.leaderboard(1)[0].agent in {"seed", *pool.members}
        assert run.attempts() == made
        assert all(run.views.attempt_files(each) for each in made)
        assert sorted(each.agent for each in run.notes()) == sorted(each.agent for each in made)
        assert len(pool.outcomes()) == len(turns)


def test_a_fork_has_its_parents_brand_memory_and_best_files(tmp_path):
    with HandGraded(tmp_path, 1, prune_after=99) as pool:
        (parent,) = pool.members
        pool.call(parent, "write_lesson", text="Measure before tuning.", niche="x")
        best = pool.earn(parent, 9)
        pool.earn(parent, 2)
        status = pool.run.views.status()
        agent, child = status["agents"][1], status["competence"]["members"][1]
        assert (child["brand"], child["parent"], child["speciality"]) == ("tuner", parent, "x")
        assert pool.run.agents()[1].state == "starting"
        assert Path(agent["workspace"], "solution.py").read_text().startswith(solution(9))
        assert [each.text for each in pool.lessons(child["name"])] == ["Measure before tuning."]
        assert pool.competence("x")[child["name"]] == (pytest.approx(0.455), 0)  # Rewards of 1 and 0, from 0.5.
        assert pool.earn(child["name"], 3).parent == best.number


def test_a_merge_keeps_both_memories_and_weighs_competence_by_tasks(tmp_path):
    with HandGraded(tmp_path, 2, review_every=4, prune_after=99, min_size=1, max_size=1, merge_above=0.5) as pool:
        weak, strong = pool.members
        for agent in pool.members:
            pool.call(agent, "write_lesson", text="Read the feedback twice.")
        pool.call(weak, "write_lesson", text="Avoid recursion.", niche="y")
        for agent, score, niche in ((weak, None, "x"), (weak, None, "y"), (strong, 1, "x"), (strong, 2, "y")):
            pool.earn(agent, score, niche)
        assert pool.members == [strong]
        lessons = [(each.text, each.times) for each in pool.lessons(strong)]
        assert lessons == [("Read the feedback twice.", 2), ("Avoid recursion.", 1)]
        assert pool.competence("x")[strong] == (pytest.approx((0.35 + 0.65) / 2), 2)


def test_the_default_pool_bounds_follow_the_founders_that_the_operator_kept(tmp_path):
    with HandGraded(tmp_path, 4) as pool:
        assert pool_bounds(Pool(pool.store)) == PoolBounds(3, 8)
        pool.run.remove_agents(*pool.members[:2])
        assert pool_bounds(Pool(pool.store)) == PoolBounds(2, 4)


def test_without_a_lifecycle_nothing_is_decided(tmp_path):
    with HandGraded(tmp_path, 1, lifecycle=False) as pool:
        for score in range(4):
            pool.earn(pool.members[0], score)
        assert (len(pool.outcomes()), pool.decisions()) == (4, [])


def test_lowering_max_misses_strands_no_member_of_a_stream(tmp_path):
    with Run.create(write_stream(tmp_path), RunConfig(coevolve=True), tmp_path / "run") as run:
        store = run._store
        store.agents.add("a", store.tasks.first(), brand="codex", spawned=True)
        Pool(store).members.update("a", misses=2)
        configure(store, {"max_misses": 1})
        store.settings.set_state("running")
        strategy_of(store).finish(run._workspaces, run._presence)
        assert Tables(run.path).open_meeting().team == ["a"]
