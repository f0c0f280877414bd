"""Void files stay void, whoever sends them and however."""

import json

import pytest

from coral_mcp.concurrency import in_thread
from tests.support.live import live_run
from tests.support.runs import solution, write_files
from tests.support.stored_runs import cli

pytestmark = pytest.mark.anyio

ISOLATED = dict.fromkeys(("attempts", "workspaces", "notes", "skills"), False)
SEED = {"solution.py": solution(1), "check.txt": "as given"}
GRADER = {"protected": ["check.txt"], "trial": {"limit": 10}}


async def test_void_files_stay_void_for_isolated_agents_who_learn_nothing_of_the_original(tmp_path):
    async with live_run(tmp_path, seed=SEED, sharing=ISOLATED, grader=GRADER) as live:
        ann, bob, cat = [await live.join(name) for name in ("ann", "bob", "cat")]
        run = live.run
        await ann.score(99, title="Secret trick")
        write_files(bob.workspace, {"check.txt": "edited"})
        assert (await bob.score(99))["score"] == 99
        await ann.score(77, trial=True)

        voided = await in_thread(lambda: run.void("a1", "a3", reason="a1 cheats"))
        assert [each.id for each in voided] == ["a1", "a3", "a2"]
        used = run.status().attempts
        write_files(cat.workspace, {"check.txt": "edited otherwise"})
        results = [
            await bob.data("read_attempt", attempt="a2"),
            await cat.score(99, trial=True),
            await cat.score(99),
            await cat.score(77),
        ]
        for result in results:
            assert (result["status"], result["score"], result["best"]) == ("void", None, "a0")
            assert not [word for word in ("a1", "ann", "Secret", "cheats") if word in str(result).replace("cannot", "")]
        assert results[1]["id"] == results[2]["id"]
        assert (await ann.score(77))["status"] == "void"
        assert run.status().attempts == used

        await in_thread(run.regrade, "a1")
        assert (await bob.data("read_attempt", attempt="a2"))["score"] == 99
        assert (await cat.score(77))["status"] == "void"


async def test_a_void_strikes_a_pending_copy_and_spares_the_seed(tmp_path):
    async with live_run(tmp_path, seed=SEED, sharing=ISOLATED, grader=GRADER) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        write_files(ann.workspace, {"check.txt": "edited"})
        await ann.submit()
        endless = "import time\ndef run(): time.sleep(600)\n"
        for agent in (ann, bob):
            await agent.submit(endless, wait_seconds=0)
        voided = await in_thread(cli, "void", live.run.path, "a1", "a2", "--json")
        assert json.loads(voided.stdout)["void"] == ["a1", "a2", "a3"]
        assert (await bob.data("read_attempt", attempt="a3"))["status"] == "void"
        assert live.run.attempt("a0").score == 1
