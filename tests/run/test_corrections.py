"""`void` and `regrade`, on a live run and on a stopped one."""

import pytest

from tests.support.live import heartbeats, live_run
from tests.support.runs import invoke, invoke_json, solution, write_files

pytestmark = pytest.mark.anyio

FIXED = """
from coral_mcp.grader import Invalid

def grade(submission):
    if abs(value := submission.call("solution:run")) > 100:
        raise Invalid("Too good to be true.")
    return value * 10
"""


def standing(run):
    return [(each.status, each.score, each.record) for each in (run.attempt("a0"), *run.attempts())]


def messages(result):
    return " ".join(each["text"] for each in result["notices"] if each["kind"] == "message")


def command(tmp_path, name, *args):
    return invoke_json(name, tmp_path / "run", *args)


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
async def test_void_recomputes_records_keeps_history_and_tells_the_agents(tmp_path, direction, sign):
    async with live_run(tmp_path, direction=direction, seed={"solution.py": solution(sign)}) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        for value in (999, 5, 3):
            await ann.score(value * sign)
        done = command(tmp_path, "void", "a1", "--reason", "It hard-codes the answer")
        assert (done["void"], done["descendants"], done["best"]["id"]) == (["a1"], ["a2", "a3"], "a2")
        expected = [("void", None, False), ("improved", 5 * sign, True), ("regressed", 3 * sign, False)]
        assert standing(live.run)[1:] == expected
        told = await bob.data("read_leaderboard")
        assert [each["kind"] for each in told["notices"]] == ["message"]
        assert all(words in messages(told) for words in ("a1: It hard-codes the answer", "best is now a2"))
        again = await bob.score(999 * sign)
        assert (again["id"], again["status"], again["duplicate"]) == ("a1", "void", True)
        assert [(was["action"], was["score"], was["record"]) for was in command(tmp_path, "show", "a1")["history"]] == [
            ("void", 999 * sign, True)
        ]
        assert live.run.status().attempts == 3


async def test_regrade_on_a_live_run_switches_the_grader_for_old_and_new_attempts(tmp_path):
    async with live_run(tmp_path) as live:
        ann = await live.join("ann")
        for value in (999, 5, 7):
            await ann.score(value)
        write_files(live.task, {"grader/grade.py": FIXED})
        assert command(tmp_path, "regrade", "--reason", "It has a bound now.")["regraded"] == 4
        assert standing(live.run) == [
            ("improved", 10, True),
            ("invalid", None, False),
            ("improved", 50, True),
            ("improved", 70, True),
        ]
        result = await ann.score(6)
        assert (result["score"], heartbeats(result), live.run.status().attempts) == (60, ["reflect"], 4)
        assert all(words in messages(result) for words in ("It has a bound now.", "best is now a3, at 70"))


async def test_a_stopped_run_is_corrected_in_place_and_a_broken_grader_changes_nothing(tmp_path):
    async with live_run(tmp_path, grader={"final": True}) as live:
        ann = await live.join("ann")
        for value in (4, 8, 9):
            await ann.score(value)
    run, best = tmp_path / "run", tmp_path / "run" / "best" / "solution.py"
    assert command(tmp_path, "void", "a2", "--descendants")["void"] == ["a2", "a3"]
    assert best.read_text() == solution(4)
    write_files(live.task, {"grader/grade.py": "import no_such_module"})
    assert "nothing was changed" in invoke("regrade", run, check=False).stderr
    write_files(live.task, {"grader/grade.py": FIXED})
    assert command(tmp_path, "regrade", "a0", "a1", "a2")["best"]["score"] == 80
    assert best.read_text() == solution(8)
    assert [(row["id"], row["final_score"]) for row in command(tmp_path, "final", "--top", 1)["final"]] == [
        ("a2", 80),
        ("a0", 10),
    ]
    shown = invoke("show", run, "a2").stdout
    assert all(words in shown for words in ("Before void", "improved, score 8", "Before regrade", "Held out"))
