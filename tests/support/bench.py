"""Supervision with a real store, sandbox, relay and gateway around a stand-in CLI, whose turns are shell scripts."""

import json
import shutil
import threading
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import httpx2

from coral_mcp.agents.brands import Brand
from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage
from coral_mcp.agents.presence import Presence
from coral_mcp.agents.status import Timing
from coral_mcp.agents.supervisor import supervise
from coral_mcp.concurrency import task_group
from coral_mcp.run.brief import recap
from coral_mcp.run.inbox import Inbox
from coral_mcp.run.source_files import size_limits
from coral_mcp.task.load import load_task
from coral_mcp.workspace.local import LocalWorkspace
from tests.support.gateways import credential_at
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
    files={"notes/gateway": "{{ model_url }} {{ model_key }}"},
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
        self.context = RunContext(
            store,
            backend,
            self.presence,
            partial(Inbox, store),
            self._workspace_of,
            ("127.0.0.1", 0),
            lambda agent: BRIEF,
            partial(recap, store),
            timing=Timing(back_off=(0.01, 0.02), outage_pauses=(0.01, 0.02), confirm_fault=0.05),
        )
        self.image = AgentImage(BRAND, environment, None)
        self.more_images = {}
        self.task = None
        store.settings.begin_period()
        store.settings.set_state("running")

    def _workspace_of(self, agent):
        store, limits = self.store, size_limits(self.task.spec)
        return LocalWorkspace(
            store.agents.workspace(agent).path, store.folder.home(agent.name), store.snapshots, limits, ()
        )

    def set_context(self, **changes):
        self.context = replace(self.context, **changes)

    def set_timing(self, **seconds):
        self.set_context(timing=replace(self.context.timing, **seconds))

    def set_brand(self, **keys):
        self.image = replace(self.image, brand=BRAND.model_copy(update=keys))

    def use_endpoint(self, endpoint):
        """Give the agents a gateway to this `http_server`, which `request` scripts."""
        self.image = replace(self.image, credential=credential_at(endpoint.url))
        self._answers = {}
        endpoint.answer = lambda request: self._answers[json.loads(request.body)["system"]](request)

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
            self.store.supervision.override_state(name, "starting")
        return workspace

    @asynccontextmanager
    async def supervising(self):
        with anyio.fail_after(60):
            async with task_group() as group:
                group.start_soon(supervise, self.context, {"stand-in": self.image} | self.more_images)
                yield
                group.cancel_scope.cancel()

    async def supervise(self):
        async with self.supervising():
            await self.until_all_done()

    async def until_all_done(self):
        def done():
            return {each.state for each in self.store.agents.all()} <= {"parked", "finished"}

        await self.store.changes.until(done, "agents")

    async def until(self, name="one", **wanted):
        await self.store.changes.until(lambda: wanted.items() <= vars(self.store.agents.get(name)).items(), "agents")

    async def until_busy(self, times=1, name="one"):
        """Until that many turns have printed `busy`."""
        await self.eventually(
            lambda: [each["text"] for each in _lines(self.store.folder.transcript(name))].count("busy") >= times
        )

    async def eventually(self, look):
        await anyio.to_thread.run_sync(eventually, look, 30)

    async def request(self, status, model="main", tokens=1, name="one", hold=lambda: None, **headers):
        """Send a model request through the agent's gateway, as its CLI would. The endpoint answers with this status."""

        def answer(request):
            hold()
            body = {"type": "message", "usage": {"input_tokens": tokens}} if status == 200 else b""
            request.reply(body, status, **headers)

        url, key = (self.store.folder.home(name) / "notes/gateway").read_text().split()
        label = str(len(self._answers))
        self._answers[label] = answer
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
            with suppress(httpx2.TransportError):  # The reply may end the turn, and with it the connection.
                await http.post(
                    f"{url}/v1/messages", json={"model": model, "system": label}, headers={"x-api-key": key}
                )

    @asynccontextmanager
    async def in_flight(self, *arguments, **options):
        """A `request` that the endpoint answers only when the block ends."""
        arrived, released = threading.Event(), threading.Event()

        def hold():
            arrived.set()
            released.wait(60)

        async with task_group() as group:
            group.start_soon(partial(self.request, *arguments, hold=hold, **options))
            try:
                await self.eventually(arrived.is_set)
                yield
            finally:
                released.set()

    def launches_of(self, name):
        return _lines(self.store.agents.own_folder(name) / "launches.jsonl")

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
        return self.launches_of("one")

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


class FlakyBackend:
    """A real back end whose named methods first raise the given errors, one for each call."""

    def __init__(self, backend, **errors):
        self._backend, self.errors = backend, errors

    def __getattr__(self, name):
        def fail(*arguments):
            raise self.errors[name].pop()

        return fail if self.errors.get(name) else getattr(self._backend, name)
