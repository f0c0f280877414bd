"""Repeats, trials, objectives and the held-out grading."""

import itertools
import math
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral_mcp.concurrency import in_thread
from coral_mcp.store.pareto import front
from coral_mcp.task.direction import Direction
from tests.support.judge import scripted_judge
from tests.support.live import heartbeats, live_run
from tests.support.runs import GRADER, coral, coral_json, solution, write_files

pytestmark = pytest.mark.anyio

# A grader keeps no state, so the noise comes from its judge, which counts the gradings of each attempt.
NOISY = """
from coral_mcp.grader import Score

def grade(submission):
    name, values = submission.call("solution:run")
    value = values[int(submission.judge(name))]
    return Score(value, metrics={"double": 2 * value})
"""


@pytest.fixture
def counting_judge(monkeypatch):
    counts = defaultdict(itertools.count)
    with scripted_judge(monkeypatch, lambda prompt, key: str(next(counts[prompt]))) as judge:
        yield judge


async def test_repeats_give_mean_and_spread_and_a_lucky_batch_is_no_record(tmp_path, counting_judge):
    seed = {"solution.py": solution(("seed", [4, 6]))}
    async with live_run(tmp_path, grade=NOISY, seed=seed, grader={"repeats": 2, "judge": counting_judge}) as live:
        ann = await live.join("ann")
        poor = await ann.score(("poor", [1, 3]))
        assert (poor["score"], poor["spread"], poor["metrics"]) == (2, pytest.approx(math.sqrt(2)), {"double": 4})
        lucky = await ann.score(("lucky", [9, 9, 3, 5]))
        assert (lucky["score"], lucky["record"], heartbeats(lucky)) == (4, False, ["reflect"])
        real = await ann.score(("real", [9, 9, 6, 8]))
        assert (real["score"], real["record"], real["repeats"]) == (7, True, 2)
        assert (await ann.score(("flaky", [9, None])))["status"] == "invalid"
        assert [len(live.shown(f"a{number}")["samples"]) for number in range(4)] == [2, 2, 4, 4]
        assert "7 (mean of 2, spread 1.41, interval " in await ann.text("read_leaderboard")
        assert live.run.views.status()["attempts"] == 4


async def test_a_record_with_no_best_before_it_is_confirmed(tmp_path):
    async with live_run(tmp_path, seed={"solution.py": solution(None)}, grader={"repeats": 2}) as live:
        ann, run = await live.join("ann"), live.run.path

        def gradings(number):
            return len(live.shown(f"a{number}")["samples"])

        assert (await ann.score(5))["record"]
        await ann.score(4)
        assert (gradings(1), gradings(2)) == (4, 2)
        await in_thread(coral, "void", run, "a1", "a2", cwd=tmp_path)
        assert (await ann.score(3))["record"]
        assert gradings(3) == 4


async def test_a_refunded_attempt_counts_once_a_regrade_scores_it(tmp_path):
    broken = """
        from coral_mcp.grader import GraderError
        def grade(submission):
            if submission.call('solution:run') != 1:
                raise GraderError('A bug')
            return 1
    """
    async with live_run(tmp_path, grade=broken) as live:
        ann, run = await live.join("ann"), live.run.path
        assert ((await ann.score(5))["status"], live.run.views.status()["attempts"]) == ("grader_error", 0)
        write_files(live.task, {"grader/grade.py": GRADER})
        await in_thread(coral_json, "regrade", run, cwd=tmp_path)
        assert (live.run.attempt("a1").score, live.run.views.status()["attempts"]) == (5, 1)


PHASED = """
from coral_mcp.grader import Score

def grade(submission):
    scores = submission.call("solution:run")
    return Score(scores[submission.options["split"]], feedback=f"On {submission.phase} data.")
"""


def splits(search, trial=0, final=0):
    return {"a": search, "b": trial, "c": final}


def phased(tmp_path, grader, **settings):
    seed = {"solution.py": solution(splits(1, 1, 1))}
    return live_run(tmp_path, grade=PHASED, seed=seed, grader={"options": {"split": "a"}, **grader}, **settings)


async def test_a_trial_is_off_the_leaderboard_the_budget_and_the_plateau_count_and_is_never_reused(tmp_path):
    trials = {"trial": {"options": {"split": "b"}, "limit": 3}}
    async with phased(tmp_path, trials, heartbeats={"pivot": {"every": 2}}) as live:
        ann = await live.join("ann")
        assert "Trials:" in await ann.text("read_task")
        for number in (1, 2, 3):
            result = await ann.score(splits(0, trial=99), trial=True)
            assert (result["id"], result["status"], result["score"], result["record"]) == (
                f"a{number}",
                "trial",
                99,
                False,
            )
            assert (result["feedback"], result["notices"]) == ("On trial data.", [])
        assert "grader.trial.limit" in await ann.refused("submit_attempt", title="Again", trial=True)
        real = await ann.submit()
        assert (real["score"], real["parent"], real["duplicate"], heartbeats(real)) == (0, "a0", False, ["reflect"])
        for view in ("best", "recent"):
            assert {row["id"] for row in (await ann.data("read_leaderboard", view=view))["attempts"]} == {"a0", "a4"}
        assert (live.run.views.status()["attempts"], live.run.views.status()["agents"][0]["attempts"]) == (1, 1)


async def test_a_task_without_trials_refuses_them(tmp_path):
    async with live_run(tmp_path) as live:
        files = [{"path": "solution.py", "content": solution(2)}]
        assert "no trials" in await (await live.join("ann")).refused(
            "submit_attempt", title="t", files=files, trial=True
        )


async def test_the_leaders_are_graded_on_held_out_data_at_the_end(tmp_path):
    async with phased(tmp_path, {"final": {"top": 2, "options": {"split": "c"}}}, budget={"max_attempts": 3}) as live:
        ann = await live.join("ann")
        for search, final in ((2, 2), (5, 4.5), (9, 0.25)):
            await ann.score(splits(search, final=final))
        await in_thread(live.run.wait)
        found = [
            (row["id"], row["score"], row["final_score"], row["change"]) for row in live.run.views.status()["final"]
        ]
        assert found == [("a3", 9, 0.25, -8.75), ("a2", 5, 4.5, -0.5), ("a0", 1, 1, 0)]


async def test_no_tool_shows_a_held_out_grade(tmp_path):
    async with phased(tmp_path, {"final": {"options": {"split": "c"}}}) as live:
        ann = await live.join("ann")
        await ann.score("dict(a=2, c=431 * 1009)")
        await in_thread(coral, "final", live.run.path, cwd=tmp_path)
        assert live.shown("a1")["final"]["score"] == 434879
        calls = {
            "read_attempt": {"attempt": "a1"},
            "read_leaderboard": {},
            "read_task": {},
            "search_knowledge": {"query": "final data"},
        }
        for tool, arguments in calls.items():
            shown = (await ann.call(tool, **arguments)).model_dump_json()
            assert ("434879" in shown, "On final" in shown) == (False, False)


async def test_the_pareto_view_keeps_each_trade_off(tmp_path):
    grade = """
        from coral_mcp.grader import Score
        def grade(submission):
            value, size = submission.call("solution:run")
            return Score(value, metrics={"size": size})
    """
    seed = {"solution.py": solution((1, 10))}
    async with live_run(tmp_path, grade=grade, seed=seed, objectives={"size": "Minimise"}) as live:
        ann = await live.join("ann")
        for point in ((5, 50), (3, 20), (3, 30), (2, 20), (5.0, 50), (4, None)):
            await ann.score(point)
        assert [row["id"] for row in (await ann.data("read_leaderboard", view="pareto"))["attempts"]] == [
            "a1",
            "a2",
            "a0",
        ]
        assert "size (lower is better)" in await ann.text("read_task")


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=12))
def test_the_front_is_exactly_the_first_of_each_unbeaten_point(points):
    def beats(one, other):
        return one != other and one[0] >= other[0] and one[1] <= other[1] and one[2] >= other[2]

    found = front(
        {number: (merit, Direction.MINIMIZE.merit(low), high) for number, (merit, low, high) in enumerate(points)}
    )
    assert sorted(found) == sorted(
        {points.index(each) for each in points if not any(beats(other, each) for other in points)}
    )


async def test_timed_gradings_run_one_at_a_time(tmp_path):
    grade = """
        import time
        from coral_mcp.grader import Score
        def grade(submission):
            start = time.time()
            time.sleep(0.3)
            return Score(submission.call("solution:run"), metrics={"span": [start, time.time()]})
    """
    async with live_run(tmp_path, grade=grade, grader={"timed": True, "workers": 4}) as live:
        ann = await live.join("ann")
        for value in (2, 3, 4):
            await ann.score(value, wait_seconds=0)
        spans = [(await ann.data("read_attempt", attempt=number))["metrics"]["span"] for number in (1, 2, 3)]
    assert spans[0][1] < spans[1][0] < spans[1][1] < spans[2][0]
