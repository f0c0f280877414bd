"""Supervision with a real store, sandbox and relay around a stand-in CLI, whose turns are shell scripts."""

import json
import shutil
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio

from coral_mcp.agents.brands import Brand
from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage
from coral_mcp.agents.presence import Presence
from coral_mcp.agents.supervisor import supervise
from coral_mcp.concurrency import task_group
from coral_mcp.gateway.faults import ModelReply
from coral_mcp.run.brief import recap
from coral_mcp.run.inbox import Inbox
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.task.load import load_task
from tests.support.runs import eventually, write_task

STAND_IN = Path(__file__).with_name("stand_in_cli.py")
BRIEF = "Keep {{ braces }}, {% tags %} and ${HOME} as they are."
BRAND = Brand(
    description="A stand-in",
    command="python",
    arguments=("cli.py",),
    start=("new", "{{ prompt }}"),
    resume=("{{ conversation }}", "{{ prompt }}"),
    lost_conversation="No such conversation",
    phrases={"context_full": ["Too much to hold"], "usage_limit": ["Come back later"], "bad_key": ["Who are you"]},
    finished_codes=(3,),
    instructions="notes/BRIEF.md",
    files={"notes/config": "{{ mcp_url }}"},
    events="claude",
)
BUSY = "echo busy; exec sleep 600"
SILENT = "exec sleep 600"
FINISH = "echo All done; exit 3"
UNTIL_RELEASED = "echo busy; until [ -e released ]; do sleep 0.02; done; rm released"


class Bench:
    def __init__(self, store, backend, environment):
        self.store = store
        self.presence = Presence(store.changes)
        self.site = RunContext(
            store,
            backend,
            self.presence,
            partial(Inbox, store),
            Workspaces(store).get,
            ("127.0.0.1", 0),
            lambda agent: BRIEF,
            partial(recap, store),
        )
        self.kit = AgentImage(BRAND, environment, None)
        self.stations = {}
        """The latest of each agent."""
        self.task = None
        store.settings.begin_period()
        store.settings.set_state("running")

    def set_task(self, **settings):
        folder = write_task(self.store.folder.path.parent / "task", **settings)
        self.task = self.store.tasks.add(load_task(str(folder)), 0)

    def add(self, *turns, then=FINISH, name="one", model=None, brand="stand-in"):
        if self.task is None:
            self.set_task()
        workspace = self.store.agents.own_folder(name)
        workspace.mkdir(parents=True)
        shutil.copy(STAND_IN, workspace / "cli.py")
        (workspace / "turn.sh").write_text(then)
        for number, script in enumerate(turns, 1):
            (workspace / f"turn-{number}.sh").write_text(script)
        with self.store.transaction():
            self.store.agents.add(name, self.task, brand=brand, model=model, spawned=True)
            self.store.agents.set_workspace(name, self.task, workspace)
            self.store.supervision.order(name, "starting")
        return workspace

    @asynccontextmanager
    async def supervising(self):
        with anyio.fail_after(60):
            async with task_group() as group:
                group.start_soon(supervise, self.site, {"stand-in": self.kit})
                yield
                group.cancel_scope.cancel()

    async def supervise(self):
        async with self.supervising():
            await self.until_all_done()

    async def until_all_done(self):
        def done():
            return {each.state for each in self.store.agents.all()} <= {"parked", "finished"}

        await self.store.changes.until(done, "agents")

    async def until(self, **wanted):
        await self.store.changes.until(lambda: wanted.items() <= vars(self.agent).items(), "agents")

    async def until_busy(self, times=1):
        """Until that many turns have printed `busy`."""
        await self.eventually(lambda: [each["text"] for each in self.transcript].count("busy") >= times)

    async def eventually(self, look):
        await anyio.to_thread.run_sync(eventually, look, 30)

    def reply(self, status, model="main", **more):
        """Stand in for the gateway."""
        self.stations["one"].traffic.report(ModelReply(status, model, **more))

    def release(self):
        (self.store.agents.workspace(self.agent).path / "released").touch()

    def submit(self, title="A try", name="one"):
        number = self.store.attempts.next_number()
        row = {"task": self.task.name, "agent": name, "title": title, "parent": None, "tree": "", "commit": ""}
        return self.store.attempts.add(number, **row)

    @property
    def agent(self):
        return self.store.agents.get("one")

    @property
    def launches(self):
        return _lines(self.store.agents.workspace(self.agent).path / "launches.jsonl")

    @property
    def conversations(self):
        return [each["conversation"] for each in self.launches]

    @property
    def transcript(self):
        return _lines(self.store.folder.transcript("one"))

    @property
    def news(self):
        return "\n".join(each.text for each in self.store.events.after(0))


def _lines(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []
