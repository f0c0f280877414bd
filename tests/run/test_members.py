import os

import httpx2
import pytest

from coral_mcp import CoralError, Run, RunConfig
from coral_mcp.run.inbox import Inbox
from tests.support.live import heartbeats, live_run
from tests.support.runs import eventually, invoke, invoke_json, started, write_files, write_task

pytestmark = pytest.mark.anyio


def states(run):
    return {agent.name: agent.state for agent in run.agents()}


def test_a_changed_population_keeps_names_personas_and_pauses(tmp_path):
    brand = "{description: Waits, command: sh, start: [-c, sleep 600, '{{ prompt }}']}"
    population = "agents: [{brand: idle.yaml}, {brand: idle.yaml, name: idle-1, persona: A sceptic.}]"
    write_files(tmp_path, {"idle.yaml": brand, "first.yaml": population})
    config = RunConfig(agents=tmp_path / "first.yaml", sandbox="process")
    with Run.start(write_task(tmp_path / "task"), config, tmp_path / "run") as run:
        assert {each.name: each.persona for each in run.agents()} == {"idle-1": "A sceptic.", "idle-2": ""}
        run.pause_agents("idle-2")
    with Run.resume(run.path, RunConfig(agents="idle:2")) as run:
        found = states(run)
    assert (found.pop("idle-3") in ("starting", "working"), found) == (True, {"idle-1": "removed", "idle-2": "paused"})


def test_a_change_with_one_bad_name_changes_nothing(tmp_path):
    write_files(tmp_path, {"more.yaml": "agents: [{brand: tuner, name: fresh}, {brand: tuner, name: TUNER-1}]"})
    with Run.create(write_task(tmp_path / "task"), run_dir=tmp_path / "run") as run:
        run.add_agents("tuner")
        with pytest.raises(CoralError, match="Did you mean 'tuner-1'"):
            run.remove_agents("tuner-1", "tuner-7")
        with pytest.raises(CoralError, match="already has an agent tuner-1"):
            run.add_agents(str(tmp_path / "more.yaml"))
        assert states(run) == {"tuner-1": "starting"}


async def test_a_paused_client_cannot_submit_and_a_removed_ones_token_is_dead_for_good(tmp_path):
    async with live_run(tmp_path) as live:
        ada = await live.join("ada")
        live.run.pause_agents("ada")
        (ada.workspace / "new.txt").write_text("A change.")
        assert "paused you" in await ada.refused("submit_attempt", title="A try")
        live.run.resume_agents("ada")
        assert (await ada.score(2))["score"] == 2
        old = live.run.invite("bob").token
        live.run.remove_agents("bob")
        async with httpx2.AsyncClient(trust_env=False) as http:

            async def refused(token):
                return (await http.post(live.url, headers={"Authorization": f"Bearer {token}"})).status_code == 401

            assert await refused(old)
            new = live.run.invite("bob").token
            assert (await refused(old), await refused(new)) == (True, False)


async def test_a_warm_up_refuses_submissions_and_consolidate_brings_a_hand_over(tmp_path):
    settings = {"warm_up": "1h", "hand_over": {"after_consolidate": True}, "heartbeats": {"consolidate": {"every": 1}}}
    async with live_run(tmp_path, **settings) as live:
        outside, prompted = await live.join("outside"), await live.join("prompted")
        assert heartbeats(await outside.score(2)) == ["reflect", "consolidate"]
        inbox = Inbox(live.store, "prompted")
        inbox.take_for_prompt(warm_up=True)
        (prompted.workspace / "new.txt").write_text("A change.")
        assert "You are warming up, and can submit in" in await prompted.refused("submit_attempt", title="Early")
        await prompted.call("write_note", body="What I found.")
        assert inbox.end_turn(exited=True) == "warmed_up"
        assert heartbeats(await prompted.score(3)) == ["warm_up", "reflect", "consolidate", "hand_over"]


@pytest.mark.full
def test_the_agents_command_steers_a_served_run_and_its_orders_outlast_a_resume(tmp_path):
    def listed():
        return {each["name"]: each for each in invoke_json("agents", folder)["agents"]}

    folder, env = tmp_path / "run", {"HOME": str(tmp_path), "PATH": os.defpath}
    write_task(tmp_path / "task", seed={"solution.py": "RATE = 0.5\n\n\ndef run():\n    return RATE\n"})
    with started("serve", "task", "--run-dir=run", "--sandbox=process", "--port=0", cwd=tmp_path, env=env) as server:
        with Run.open(server.folder) as run:
            assert "tuner-1, claude-code-1" in invoke("agents", folder, "add", "tuner,claude-code").stdout
            eventually(lambda: run.attempts() and states(run)["claude-code-1"] == "parked")
        assert "ANTHROPIC_API_KEY" in listed()["claude-code-1"]["reason"]
        invoke("agents", "pause", "tuner-1", folder)
    assert "The run is stopped" in invoke("agents", folder, "remove", "claude-code-1").stdout
    assert listed()["tuner-1"]["state"] == "paused"
    with started("resume", "run", cwd=tmp_path, env=env) as server, Run.open(server.folder) as run:
        assert states(run) == {"tuner-1": "paused", "claude-code-1": "removed"}
        before = len(run.attempts())
        invoke("agents", folder, "resume", "tuner-1")
        eventually(lambda: len(run.attempts()) > before)
