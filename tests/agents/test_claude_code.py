"""The real Claude Code under the real `coral-mcp run`. Only the model is scripted."""

import json
import re
import threading
import uuid

import pytest

from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support import runs
from tests.support.clis import HOST_SECRET, KEY, coral, ran_offline, require_cli
from tests.support.scripted_model import Call, Say, ScriptedModel, Shell

pytestmark = pytest.mark.timeout(900)  # The first one may have to build the image.

ONE, TWO = "claude-code-1", "claude-code-2"
DESCRIPTION = "Raise the number. Keep {{ braces }} and ${HOME} as they are."
REFLECT = "Say what {this} taught you, in ${ONE} line."
BUSY = "echo $$ > ~/busy; exec python -c 'import time; time.sleep(100)'"


def write_task(folder, **settings):
    heartbeats = {"reflect": {"prompt": REFLECT}}
    runs.write_task(folder / "task", name="count", description=DESCRIPTION, heartbeats=heartbeats, **settings)


def run(folder, model, backend_name, agents, *flags):
    return coral(folder, model, "run", "task", "--run-dir=run", f"--sandbox={backend_name}", "--agents", agents, *flags)


def test_two_clis_share_their_work_and_one_that_loses_its_conversation_keeps_the_brief_and_its_skills(tmp_path):
    require_cli("claude-code", "bubblewrap")
    shared, submitting = threading.Event(), threading.Event()

    def first():
        yield Shell("sed -i 's/return 1/return 21/' solution.py")
        graded = yield Call("submit_attempt", {"title": "Twenty-one"})
        assert REFLECT in graded.result
        yield Shell("echo 'An unsubmitted idea' > draft.txt")
        yield Call("write_note", {"title": "Bigger is better", "body": "Doubling should work too."})
        script = {"path": "double.sh", "content": "sed -i 's/return /return 2 * /' solution.py\n"}
        skill = {"name": "double", "description": "Doubles it.", "instructions": "Run double.sh.", "files": [script]}
        yield Call("publish_skill", skill)
        yield Call("use_skill", {"name": "double"})
        with Store(RunFolder(tmp_path / "run")) as store:
            store.agents.update(ONE, conversation=str(uuid.uuid4()))
        fresh = yield Say("That is all from me.")
        assert "Begin now" in fresh.latest
        assert DESCRIPTION in fresh.text
        assert "double: Doubles it." in fresh.text
        shared.set()

    def second():
        assert shared.wait(120)
        assert "An unsubmitted idea" in (yield Call("read_peer_workspace", {"agent": ONE, "path": "draft.txt"})).result
        assert "Doubling should work too." in (yield Call("read_note", {"note": "n1"})).result
        assert "Run double.sh." in (yield Call("use_skill", {"name": "double"})).result
        yield Call("checkout_attempt", {"attempt": "a1"})
        yield Shell("sh ~/.claude/skills/double/double.sh")
        submitting.set()
        yield Call("submit_attempt", {"title": "Doubled", "wait_seconds": 60})

    write_task(tmp_path)
    with (
        ScriptedModel({ONE: first, TWO: second}) as model,
        run(tmp_path, model, "bubblewrap", "claude-code/opus:2", "--target=42") as server,
    ):
        model.wait_for(submitting)
        assert server.wait(60) == 0

    with Store(RunFolder(tmp_path / "run")) as store:
        attempts = [store.attempts.get(number) for number in (1, 2)]
        assert [(each.agent, each.parent, each.score) for each in attempts] == [(ONE, 0, 21), (TWO, 1, 42)]
        assert {agent.state for agent in store.agents.all()} == {"stopped"}
        entries = [json.loads(line) for line in store.folder.transcript(ONE).read_text().splitlines()]
    assert [each["tool"] for each in entries if each["kind"] == "tool_call"][:2] == ["Bash", "submit_attempt"]
    assert DESCRIPTION in model.requests[ONE][0].text
    assert "opus" in model.requests[ONE][0].model
    assert {each.headers["x-api-key"] for each in model.requests[TWO]} == {KEY}
    assert "ANTHROPIC_API_KEY" in (tmp_path / "output.txt").read_text()
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert not [file for file in files if re.search(f"{KEY}|{HOST_SECRET}".encode(), file.read_bytes())]


@pytest.mark.parametrize("backend_name", ["process"])
@pytest.mark.full
def test_one_conversation_outlives_a_heartbeat_interrupt_a_clean_exit_and_kill_9(request, tmp_path, backend_name):
    require_cli("claude-code", backend_name)
    if ran_offline(request, backend_name):
        return
    killable = threading.Event()

    def script():
        yield Shell("(echo 'import time; time.sleep(1)'; cat solution.py) > new.py; mv new.py solution.py")
        yield Shell("nohup sleep 300 > /dev/null 2>&1 & echo $! > ~/job")
        assert REFLECT not in (yield Call("submit_attempt", {"title": "Slow start", "wait_seconds": 0})).text
        resumed = yield Shell(BUSY)
        assert REFLECT in resumed.latest
        assert "Slow start" in resumed.text
        assert "STOP what you are doing" not in resumed.text
        look = "kill -0 $(cat ~/job) && echo job-lives; kill -0 $(cat ~/busy) 2> /dev/null || echo command-ended"
        assert (yield Shell(look)).result.split() == ["job-lives", "command-ended"]
        yield Shell("kill $(cat ~/job)")
        with Store(RunFolder(tmp_path / "run")) as store:
            runs.eventually(lambda: store.db.rows("SELECT 1 FROM notices WHERE name = 'background job'"))
        assert "signal 15 ended it" in (yield Call("read_leaderboard")).text
        assert "You ended your turn" in (yield Say("That is all from me.")).latest
        killable.set()
        restarted = yield Shell(BUSY)
        assert "restarted" in restarted.latest
        assert "That is all from me." in restarted.text
        assert restarted.text.count(REFLECT) == 1
        assert "Slow start" in (yield Call("read_leaderboard")).result

    write_task(tmp_path, interrupt_after=3)
    with ScriptedModel({ONE: script}) as model:
        with run(tmp_path, model, backend_name, "claude-code") as server:
            model.wait_for(killable)
            server.kill()
        with coral(tmp_path, model, "resume", "run") as server:
            model.wait()
    assert server.returncode == 0
