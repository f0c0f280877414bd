import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import anyio
import pytest

from coral_mcp.concurrency import in_thread
from tests.support.live import heartbeats, live_run
from tests.support.runs import eventually, solution, write_files

pytestmark = pytest.mark.anyio


def slow(value, seconds=1):
    return f"import time\ndef run():\n    time.sleep({seconds})\n    return {value}\n"


async def test_eight_submitters_get_40_attempts_graded_each_with_its_own_files_and_heartbeats(tmp_path):
    results = {}

    async def work(index, agent):
        for value in range(index * 100 + 2, index * 100 + 7):
            results[value] = await agent.score(value)

    async with live_run(tmp_path, grader={"workers": 2}) as live:
        agents = [await live.join(f"agent-{index}") for index in range(8)]
        async with anyio.create_task_group() as tasks:
            for index, agent in enumerate(agents):
                tasks.start_soon(work, index, agent)
    assert all(result["score"] == value for value, result in results.items())
    assert len({result["id"] for result in results.values()}) == 40
    assert all(heartbeats(result).count("reflect") == 1 for result in results.values())
    assert Counter(name for each in results.values() for name in heartbeats(each)) == {
        "reflect": 40,
        "consolidate": 4,
    }
    fsck = ["git", "-C", tmp_path / "run" / "snapshots.git", "fsck", "--strict", "--no-dangling"]
    assert (await anyio.run_process(fsck)).stdout == b""


async def test_a_limit_of_ten_attempts_with_eight_submitters_gives_exactly_ten(tmp_path):
    async def work(index, agent):
        for value in range(index * 10 + 2, index * 10 + 5):
            files = [{"path": "solution.py", "content": slow(value, 0.3)}]
            result = await agent.client.call_tool("submit_attempt", {"title": "t", "files": files, "wait_seconds": 0})
            outcomes.append("budget is spent" in result.content[0].text if result.is_error else "taken")

    outcomes = []
    async with live_run(tmp_path, budget={"max_attempts": 10}) as live:
        agents = [await live.join(f"agent-{index}") for index in range(8)]
        async with anyio.create_task_group() as tasks:
            for index, agent in enumerate(agents):
                tasks.start_soon(work, index, agent)
        await in_thread(live.run.wait)
        assert Counter(outcomes) == {"taken": 10, True: 14}
        assert [each.status != "pending" for each in live.run.attempts()] == [True] * 10


async def test_a_retry_after_a_client_time_out_is_one_attempt_and_the_snapshot_is_what_is_graded(tmp_path):
    async with live_run(tmp_path) as live:
        ann = await live.join("ann")
        with anyio.move_on_after(0.5):
            await ann.submit(slow(5, 2))
        retry = await ann.submit(wait_seconds=0)
        assert (retry["id"], retry["status"], retry["duplicate"]) == ("a1", "pending", True)
        write_files(ann.workspace, {"solution.py": solution(99)})
        result = await ann.data("read_attempt", attempt="a1")
        assert (result["score"], heartbeats(result), live.run.views.status()["attempts"]) == (5, ["reflect"], 1)


async def test_pending_attempts_are_capped_and_agents_take_turns(tmp_path):
    async with live_run(tmp_path, limits={"pending": 3}) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        for value in (2, 3, 4):
            await ann.submit(slow(value, 3 if value == 2 else 0), wait_seconds=0)
        write_files(ann.workspace, {"solution.py": solution(5)})
        assert "limits.pending" in await ann.refused("submit_attempt", title="One too many")
        await bob.score(6)
        await ann.data("read_attempt", attempt="a3")
        in_order = sorted(live.run.attempts(), key=lambda attempt: attempt.graded)
        assert [attempt.id for attempt in in_order] == ["a1", "a4", "a2", "a3"]


async def test_an_attempt_whose_grader_is_killed_is_graded_again(tmp_path):
    grade = """
        import subprocess
        def grade(submission):
            value = submission.call("solution:run")
            if value > 1:
                subprocess.run(["sleep", "2.0625"])
            return value
    """

    def our_grader():
        table = [line.split(None, 2) for line in subprocess.getoutput("ps -eo pid=,ppid=,args=").splitlines()]
        parents = [int(parent) for _, parent, command in table if command == "sleep 2.0625"]
        return next((pid for pid in parents if Path(f"/proc/{pid}/cwd").resolve().is_relative_to(tmp_path)), None)

    async with live_run(tmp_path, grade=grade) as live:
        ann = await live.join("ann")
        await ann.score(2, wait_seconds=0)
        os.kill(await anyio.to_thread.run_sync(eventually, our_grader), signal.SIGKILL)
        assert (await ann.data("read_attempt", attempt="a1"))["score"] == 2


async def test_grader_errors_move_no_budget_or_plateau_and_five_in_a_row_pause_the_run(tmp_path):
    grade = """
        from coral_mcp.grader import GraderError
        def grade(submission):
            if (value := submission.call("solution:run")) < 0:
                raise GraderError("The data server is down.")
            return value
    """
    async with live_run(tmp_path, grade=grade, budget={"max_attempts": 3}, heartbeats={"pivot": {"every": 2}}) as live:
        ann = await live.join("ann")
        for _ in range(5):
            result = await ann.score(-1)
            assert (result["status"], result["duplicate"], heartbeats(result)) == ("grader_error", False, [])
        assert (live.run.views.status()["attempts"], live.run.status().state) == (0, "paused")
        assert "paused" in await ann.refused("submit_attempt", title="Again")
        assert await in_thread(live.run.unpause)
        assert heartbeats(await ann.score(0)) == ["reflect"]


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
async def test_status_is_against_the_better_of_the_parent_and_my_own_best(tmp_path, direction, sign):
    async with live_run(tmp_path, direction=direction, seed={"solution.py": solution(sign)}) as live:
        ann, bob = await live.join("ann"), await live.join("bob")

        async def step(agent, value, **arguments):
            result = await agent.score(value, **arguments)
            return result["status"], result["record"]

        assert await step(ann, 5 * sign) == ("improved", True)
        assert await step(bob, "1 / 0") == ("crashed", False)
        assert await step(bob, 0) == ("regressed", False)
        assert await step(bob, 3 * sign) == ("improved", False)
        assert await step(bob, 4 * sign, parent="a1") == ("regressed", False)
        assert await step(ann, 2 * sign, parent="a0") == ("regressed", False)
        assert await step(bob, f"{5 * sign}.0", parent="a1") == ("tied", False)
        ranks = {
            view: (await ann.data("read_leaderboard", view=view))["attempts"] for view in ("best", "agents", "pareto")
        }
        assert [row["id"] for row in ranks["best"]] == ["a1", "a7", "a5", "a4", "a6", "a0", "a3"]
        assert [row["id"] for row in ranks["agents"]] == ["a1", "a7", "a0"]
        assert [row["id"] for row in ranks["pareto"]] == ["a1"]


async def test_a_grade_that_cannot_be_written_yet_is_kept_until_it_can(tmp_path):
    async with live_run(tmp_path) as live:
        ann = await live.join("ann")
        live.store.db.execute("ALTER TABLE attempt_details RENAME TO out_of_reach")
        await ann.score(2, wait_seconds=0)
        log = live.run.path / "server.log"
        await in_thread(eventually, lambda: log.exists() and "Cannot record the grade of a1" in log.read_text())
        live.store.db.execute("ALTER TABLE out_of_reach RENAME TO attempt_details")
        assert (await ann.data("read_attempt", attempt="a1"))["score"] == 2
