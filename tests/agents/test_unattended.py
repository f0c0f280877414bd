"""A bad night for the four real CLIs, in containers and in one run. Only the model is scripted."""

import os
import threading
from contextlib import closing

import docker
import pytest

from coral_mcp.sandbox.docker.backend import OWNER_LABEL
from coral_mcp.sandbox.mounts import CONTAINER_UID
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support import runs
from tests.support.clis import coral, require_cli
from tests.support.scripted_model import INPUT_TOKENS, Call, Fail, ScriptedModel, Shell

pytestmark = pytest.mark.timeout(1800)  # It may have to build the images.

QUICK = ("claude-code", "codex")


@pytest.mark.parametrize(
    "brands", [QUICK, pytest.param((*QUICK, "gemini", "opencode"), marks=pytest.mark.full)], ids=len
)
@pytest.mark.full
def test_a_bad_key_parks_one_agent_and_the_others_survive_a_rate_limit_and_kill_9(tmp_path, brands):
    for brand in brands:
        require_cli(brand, "docker")
    refused, answers = set(), dict.fromkeys(brands, 0)
    killable, carried_on = ({brand: threading.Event() for brand in brands} for _ in range(2))

    def locked_out(name):
        refused.add(name)
        while True:
            yield Fail(401)

    def worker(brand, score):
        def answer(step):
            answers[brand] += 1
            return step

        yield answer(Shell(f"sed -i 's/return 1/return {score}/' solution.py"))
        yield Fail(429, retry_after=1)
        yield answer(Call("submit_attempt", {"title": f"By {brand}"}))
        killable[brand].set()
        resumed = yield answer(Shell("touch busy; exec python -c 'import time; time.sleep(600)'"))
        assert "restarted" in resumed.text
        assert f"By {brand}" in resumed.text
        assert "Begin now" not in resumed.latest
        yield answer(Shell("rm busy"))
        again = yield answer(Call("submit_attempt", {"title": "The same again"}))
        assert "same files" in again.result
        carried_on[brand].set()

    scripts = {f"{brand}-1": lambda given=(brand, 10 + n): worker(*given) for n, brand in enumerate(brands)}
    scripts |= {f"{brand}-2": lambda name=f"{brand}-2": locked_out(name) for brand in brands}
    agents = ",".join(f"{item}:2" for item in brands)
    folder = RunFolder(tmp_path / "run")
    runs.write_task(tmp_path / "task", grader={"workers": 1})
    with ScriptedModel(scripts) as model:
        # With a price given, only a request that was cut off is an estimate.
        flags = ("--run-dir=run", "--sandbox=docker", "--price=sonnet=3,15", "--agents", agents)
        with coral(tmp_path, model, "run", "task", *flags) as server:
            for event in killable.values():
                model.wait_for(event)
            with Store(folder) as store:
                runs.eventually(lambda: sum(each.state == "parked" for each in store.agents.all()) == len(brands))
                runs.eventually(lambda: len(list(folder.path.glob("workspaces/*/busy"))) == len(brands))
                parked = {each.agent: each for each in store.events.after(0) if each.text.startswith("parked")}
                restarted = {each.agent for each in store.events.after(0) if each.text.startswith("waiting")}
                conversations = {each.name: each.conversation for each in store.agents.all() if each.name not in parked}
            server.kill()
            server.wait()
        assert set(parked) == refused == {f"{brand}-2" for brand in brands}
        assert all("credential" in each.text for each in parked.values())
        assert not restarted & refused
        runs.coral("agents", "run", "pause", *parked, cwd=tmp_path)
        with coral(tmp_path, model, "resume", "run") as server:
            for event in carried_on.values():
                model.wait_for(event)
            runs.coral("stop", "run", cwd=tmp_path)
            assert server.wait(30) == 0

    with Store(folder) as store, closing(docker.from_env()) as client:
        assert not client.api.containers(all=True, filters={"label": f"{OWNER_LABEL}={store.settings.id}"})
        assert {name: store.agents.get(name).conversation for name in conversations} == conversations
        rows = store.db.rows("SELECT agent, score FROM attempts WHERE number > 0 ORDER BY score")
        assert rows == [{"agent": f"{brand}-1", "score": 10 + n} for n, brand in enumerate(brands)]
        # Each agent's last request was left unanswered, and stands as an estimate.
        spent = store.db.rows("SELECT agent, sum(input) AS input FROM spend WHERE NOT estimated GROUP BY agent")
        expected = {f"{brand}-1": count * INPUT_TOKENS for brand, count in answers.items()}
        assert {row["agent"]: row["input"] for row in spent} == expected
    # An ordinary user can delete what is theirs. Root's containers run as a stand-in, so they leave nothing of root's.
    written = [*folder.path.glob("homes/**/*"), *folder.path.glob("workspaces/**/*")]
    assert {path.lstat().st_uid for path in written if path.parent.parent != folder.path} == {
        os.getuid() or CONTAINER_UID
    }
