"""Supervision, with a real store, sandbox and relay around a stand-in CLI."""

import json
import secrets
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

from coral_mcp.agents import minder
from coral_mcp.agents.brands import Brand
from coral_mcp.agents.preparation import Kit, Prepared
from coral_mcp.agents.supervisor import Site, supervise
from coral_mcp.heartbeat.presence import Presence
from coral_mcp.sandbox.protocol import Recipe, Resources
from coral_mcp.sandbox.select import open_backend
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from tests.support.runs import eventually

pytestmark = pytest.mark.anyio

STAND_IN = Path(__file__).parents[1] / "support" / "stand_in_cli.py"
BRIEF = "Keep {{ braces }}, {% tags %} and ${HOME} as they are."
BRAND = Brand(
    description="A stand-in",
    command="python",
    arguments=("cli.py",),
    start=("new", "{{ prompt }}"),
    resume=("{{ conversation }}", "{{ prompt }}"),
    lost_conversation="No such conversation",
    finished_codes=(3,),
    instructions="notes/BRIEF.md",
    files={"notes/config": "{{ mcp_url }}"},
    events="claude",
)
BUSY = "echo busy; exec sleep 600"
FINISH = "echo All done; exit 3"


class Bench:
    def __init__(self, store, backend, environment):
        self.store = store
        self.presence = Presence(store.changes)
        self.site = Site(store, backend, self.presence, ("127.0.0.1", 0), lambda agent: BRIEF)
        self.kit = Kit(BRAND, environment, None)
        self.task = store.tasks.add(load_task("circle_packing"), 0)
        store.settings.set_state("running")

    def add(self, *turns, then=FINISH, name="one"):
        self.store.agents.add(name, self.task, brand="stand-in", spawned=True)
        workspace = self.store.agents.own_folder(name, self.task)
        workspace.mkdir(parents=True)
        self.store.agents.set_workspace(name, self.task, workspace)
        shutil.copy(STAND_IN, workspace / "cli.py")
        (workspace / "turn.sh").write_text(then)
        for number, script in enumerate(turns, 1):
            (workspace / f"turn-{number}.sh").write_text(script)
        return workspace

    async def supervise(self, grace=600.0):
        prepared = Prepared({"stand-in": self.kit}, Resources(1 << 30, 1 << 26, 512), grace, [])
        with anyio.fail_after(60):
            await supervise(self.site, prepared)

    @asynccontextmanager
    async def supervising(self, grace=600.0):
        async with anyio.create_task_group() as group:
            group.start_soon(self.supervise, grace)
            yield
            group.cancel_scope.cancel()

    async def until(self, **wanted):
        await self.store.changes.until(lambda: wanted.items() <= vars(self.agent).items(), "agents")

    @property
    def agent(self):
        return self.store.agents.get("one")

    @property
    def launches(self):
        return _lines(self.store.agents.workspace(self.agent).path / "launches.jsonl")

    @property
    def transcript(self):
        return _lines(self.store.folder.transcript("one"))


def _lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
async def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(minder, "BACK_OFF", (0.01, 0.02))
    folder = RunFolder.new("test", tmp_path / "run")
    backend = await open_backend("process", secrets.token_hex(8), [folder.path])
    with Store(folder) as store:
        yield Bench(store, backend, await backend.prepare(Recipe(), lambda line: None))
    await backend.close()


async def test_a_clean_exit_and_a_crash_both_resume_the_conversation(bench):
    bench.add("exit 0", "kill -9 $$")
    await bench.supervise()
    assert [each["conversation"] for each in bench.launches] == ["new", "talk-1", "talk-1"]
    assert "You ended your turn" in bench.launches[1]["prompt"]
    assert "restarted" in bench.launches[2]["prompt"]
    assert (bench.agent.state, bench.agent.reason) == ("finished", "All done")


async def test_exits_without_progress_back_off_and_park_only_that_agent(bench):
    bench.add(then="echo Out of credit >&2; exit 1")
    bench.add("exit 0", name="two")
    await bench.supervise()
    assert len(bench.launches) == 3
    assert bench.agent.state == "parked"
    assert bench.agent.reason.endswith("exited with code 1: Out of credit")
    assert [each.kind for each in bench.store.events.after(0) if "parked" in each.text] == ["warning"]
    assert bench.store.agents.get("two").state == "finished"


async def test_a_submission_is_progress_and_clears_the_setbacks(bench, monkeypatch):
    bench.add(*["exit 0"] * 5)
    workspace = bench.store.agents.workspace(bench.agent).path

    def counts():  # One attempt, made in the third turn.
        return {"one": int((workspace / "launches.jsonl").exists() and len(bench.launches) >= 3)}

    monkeypatch.setattr(bench.store.attempts, "count_by_agent", counts)
    await bench.supervise()
    assert (len(bench.launches), bench.agent.state) == (6, "finished")


async def test_a_parked_agent_starts_again_with_its_conversation_when_the_run_resumes(bench):
    bench.add(*["exit 1"] * 3)
    await bench.supervise()
    assert bench.agent.state == "parked"
    await bench.supervise()
    assert (bench.launches[3]["conversation"], bench.agent.state) == ("talk-1", "finished")


async def test_a_lost_conversation_starts_afresh_and_loses_no_notice(bench):
    bench.add()
    bench.store.agents.update("one", conversation="gone")
    bench.store.notices.add("one", "message", "operator", "Try annealing.")
    await bench.supervise()
    assert [each["conversation"] for each in bench.launches] == ["gone", "new"]
    assert bench.launches[1]["prompt"].count("Try annealing.") == 1
    assert not bench.store.notices.waiting("one")


async def test_an_overdue_heartbeat_interrupts_once_and_background_jobs_live_on(bench):
    background = "setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' > /dev/null 2>&1 &"
    workspace = bench.add(f"{background} {BUSY}", "kill -0 $(cat pid) && touch alive; exit 0")
    async with bench.supervising(grace=0.05):
        await bench.until(conversation="talk-1")
        await anyio.to_thread.run_sync(eventually, (workspace / "pid").exists)
        bench.store.notices.add("one", "heartbeat", "check_in", BRIEF)
        await bench.until(state="finished")
    assert [each["prompt"].count(BRIEF) for each in bench.launches] == [0, 1, 0]
    assert bench.store.db.rows("SELECT via FROM notices") == [{"via": "prompt"}]
    assert (workspace / "alive").exists()


async def test_an_agent_is_not_interrupted_while_it_waits_in_a_call_or_for_a_mere_message(bench):
    bench.add(BUSY)
    async with bench.supervising(grace=0.01):
        await bench.until(conversation="talk-1")
        bench.store.notices.add("one", "message", "two", "Hello.")
        await anyio.sleep(0.2)
        with bench.presence.calling("one"):
            bench.store.notices.add("one", "heartbeat", "reflect", "Think.")
            await anyio.sleep(0.2)
            assert (len(bench.launches), bench.agent.state) == (1, "working")
        await bench.until(state="finished")
    assert "Think." in bench.launches[1]["prompt"]


async def test_a_paused_run_has_no_agent_running_and_resumes_them_afterwards(bench):
    workspace = bench.add("mkfifo alive; exec sleep 600 >alive")
    async with bench.supervising():
        await bench.until(conversation="talk-1")
        await anyio.to_thread.run_sync(eventually, (workspace / "alive").exists)
        async with await anyio.open_file(workspace / "alive") as alive:
            bench.store.settings.set_state("paused")
            assert await alive.read() == ""
        await bench.until(state="paused")
        assert len(bench.launches) == 1
        bench.store.settings.set_state("running")
        await bench.until(state="finished")
    assert bench.launches[1]["conversation"] == "talk-1"


async def test_cancelling_marks_the_agent_stopped(bench):
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until(conversation="talk-1")
    assert bench.agent.state == "stopped"


async def test_an_agent_that_kills_its_relay_gets_a_new_sandbox(bench):
    bench.add("kill -9 $PPID; sleep 600")
    await bench.supervise()
    assert bench.agent.state == "finished"
    assert any("its sandbox ended with code 137" in each.text for each in bench.store.events.after(0))


async def test_a_missing_command_parks_the_agent_and_is_named(bench):
    bench.add()
    bench.kit = replace(bench.kit, brand=BRAND.model_copy(update={"command": "no-such-cli"}))
    await bench.supervise()
    assert bench.agent.state == "parked"
    assert "no-such-cli" in bench.agent.reason


async def test_the_brief_goes_to_the_home_as_text_and_not_to_the_workspace(bench):
    workspace = bench.add()
    before = {each.name for each in workspace.iterdir()}
    await bench.supervise()
    assert (bench.store.folder.home("one") / "notes/BRIEF.md").read_text() == BRIEF
    assert {each.name for each in workspace.iterdir()} - before == {"launches.jsonl"}


async def test_a_link_planted_in_the_home_leads_no_write_out_of_the_sandbox(bench):
    outside = bench.store.folder.path / "outside"
    outside.mkdir()
    bench.add(f"rm -r ~/notes; ln -s {outside} ~/notes")
    await bench.supervise()
    assert (bench.store.folder.home("one") / "notes").is_symlink()
    assert not list(outside.iterdir())


async def test_the_transcript_caps_each_line_and_leaves_out_the_token(bench):
    bench.add(then=f"echo $CORAL_TOKEN; head -c 9000000 /dev/zero | tr '\\0' x; echo; printf '\\377\\n'; {FINISH}")
    await bench.supervise()
    token, long, undecodable, last = (each["text"] for each in bench.transcript if each["kind"] == "text")
    assert (token, undecodable, last) == ("[token]", "\ufffd", "All done")
    assert len(long) < 21_000
    assert "characters cut" in long
