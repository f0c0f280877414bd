import json
import os

import httpx2
import pytest

from coral_mcp.agents.population import AgentSpec
from coral_mcp.errors import CoralError
from coral_mcp.run import members
from coral_mcp.run.create import create_run
from coral_mcp.run.inbox import Inbox
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from tests.support.live import heartbeats, live_run
from tests.support.runs import coral, coral_json, eventually, started, write_task

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(tmp_path):
    with Store(create_run(load_task(str(write_task(tmp_path / "task"))), tmp_path / "run")) as store:
        yield store


def states(store):
    return {agent.name: agent.state for agent in store.agents.all()}


def test_a_changed_population_keeps_names_personas_and_pauses(store):
    sceptic = AgentSpec("codex", "m", "A sceptic.", json.dumps({"effort": "high"}), "codex-1")
    members.set_population(store, [AgentSpec("codex", "m"), sceptic, AgentSpec("tuner")])
    stored = store.agents.get("codex-1")
    assert (stored.persona, stored.options) == (sceptic.persona, sceptic.options)
    members.pause(store, ["codex-2"])
    members.set_population(store, [AgentSpec("codex", "m"), AgentSpec("tuner"), AgentSpec("tuner")])
    assert states(store) == {"codex-1": "removed", "codex-2": "paused", "tuner-1": "starting", "tuner-2": "starting"}


def test_a_change_with_one_bad_name_changes_nothing(store):
    members.add(store, [AgentSpec("tuner")])
    with pytest.raises(CoralError, match="Did you mean 'tuner-1'"):
        members.remove(store, ["tuner-1", "tuner-7"])
    with pytest.raises(CoralError, match="already has an agent tuner-1"):
        members.add(store, [AgentSpec("tuner", name="fresh"), AgentSpec("tuner", name="TUNER-1")])
    assert states(store) == {"tuner-1": "starting"}


async def test_a_paused_client_cannot_submit_and_a_removed_ones_token_is_dead_for_good(tmp_path):
    async with live_run(tmp_path) as run:
        ada = await run.join("ada")
        members.pause(run.store, ["ada"])
        (ada.workspace / "new.txt").write_text("A change.")
        assert "paused you" in await ada.refused("submit_attempt", title="A try")
        members.resume(run.store, ["ada"])
        assert (await ada.score(2))["score"] == 2
        old = members.admit(run.store, "bob").token
        members.remove(run.store, ["bob"])
        async with httpx2.AsyncClient(trust_env=False) as http:

            async def refused(token):
                return (await http.post(run.url, headers={"Authorization": f"Bearer {token}"})).status_code == 401

            assert await refused(old)
            new = members.invite(run.store, "bob", None, None).token
            assert (await refused(old), await refused(new)) == (True, False)


async def test_a_warm_up_refuses_submissions_and_consolidate_brings_a_hand_over(tmp_path):
    settings = {"warm_up": "1h", "hand_over": {"after_consolidate": True}, "heartbeats": {"consolidate": {"every": 1}}}
    async with live_run(tmp_path, **settings) as run:
        outside, prompted = await run.join("outside"), await run.join("prompted")
        assert heartbeats(await outside.score(2)) == ["reflect", "consolidate"]
        inbox = Inbox(run.store, "prompted")
        inbox.take_for_prompt(warm_up=True)
        (prompted.workspace / "new.txt").write_text("A change.")
        assert "You are warming up, and can submit in" in await prompted.refused("submit_attempt", title="Early")
        await prompted.call("write_note", body="What I found.")
        assert inbox.end_turn(exited=True) == "warmed_up"
        assert heartbeats(await prompted.score(3)) == ["warm_up", "reflect", "consolidate", "hand_over"]


def test_the_agents_command_steers_a_served_run_and_its_orders_outlast_a_resume(tmp_path):
    def listed():
        return {each["name"]: each for each in coral_json("agents", "run", cwd=tmp_path)["agents"]}

    env = {"HOME": str(tmp_path), "PATH": os.defpath}
    write_task(tmp_path / "task", seed={"solution.py": "RATE = 0.5\n\n\ndef run():\n    return RATE\n"})
    with started("serve", "task", "--run-dir=run", "--sandbox=process", "--port=0", cwd=tmp_path, env=env) as server:
        with server.store() as store:
            assert "tuner-1, claude-code-1" in coral("agents", "run", "add", "tuner,claude-code", cwd=tmp_path).stdout
            eventually(lambda: store.attempts.used() and states(store)["claude-code-1"] == "parked")
        assert "ANTHROPIC_API_KEY" in listed()["claude-code-1"]["reason"]
        coral("agents", "pause", "tuner-1", "run", cwd=tmp_path)
    assert "The run is stopped" in coral("agents", "run", "remove", "claude-code-1", cwd=tmp_path).stdout
    assert listed()["tuner-1"]["state"] == "paused"
    with started("resume", "run", cwd=tmp_path, env=env) as server, server.store() as store:
        assert states(store) == {"tuner-1": "paused", "claude-code-1": "removed"}
        before = store.attempts.used()
        coral("agents", "run", "resume", "tuner-1", cwd=tmp_path)
        eventually(lambda: store.attempts.used() > before)
