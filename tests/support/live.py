"""A real run inside the test's own process, and real MCP clients of it."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from coral_mcp.concurrency import task_group
from coral_mcp.run import lifecycle, members
from coral_mcp.run.create import create_run
from coral_mcp.run.options import Options
from coral_mcp.server.http import serve_http
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from coral_mcp.task.streams.load import load_stream
from tests.support.runs import solution, write_files, write_task


@dataclass
class Member:
    """An agent, as its client."""

    client: Client
    name: str
    token: str
    workspace: Path

    async def call(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content[0].text
        return result

    async def text(self, tool, **arguments):
        return (await self.call(tool, **arguments)).content[0].text

    async def data(self, tool, **arguments):
        return (await self.call(tool, **arguments)).structured_content

    async def refused(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content[0].text
        return result.content[0].text

    async def submit(self, source=None, title="A try", **arguments):
        """Write `solution.py`, if given, and submit the workspace."""
        if source is not None:
            write_files(self.workspace, {"solution.py": source})
        return await self.data("submit_attempt", title=title, **arguments)

    async def score(self, value, **arguments):
        return await self.submit(solution(value), **arguments)


@asynccontextmanager
async def connect(*, name, url, token, workspace, mode="auto"):
    """Takes the JSON of `invite`."""
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=120) as http:
        transport = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
        async with Client(transport, mode=mode) as client:
            yield Member(client, name, token, Path(workspace))


@dataclass
class Live:
    store: Store
    task: Path
    clients: AsyncExitStack

    @property
    def url(self):
        return self.store.settings.url

    async def join(self, name, workspace=None, mode="auto"):
        agent = members.admit(self.store, name, None, workspace)
        path = self.store.agents.workspace(agent).path
        client = connect(name=name, url=self.url, token=agent.token, workspace=path, mode=mode)
        return await self.clients.enter_async_context(client)


@asynccontextmanager
async def live_run(folder, *, sandbox="process", budget=None, task=None, options=None, knowledge_from=None, **settings):
    """Serves `task`, which may be a stream, or one that `write_task` makes from the settings."""
    settings["grader"] = {"workers": 1} | settings.get("grader", {})
    task = task or write_task(folder / "task", **settings)
    ready = anyio.Event()

    @asynccontextmanager
    async def front(run):
        async with serve_http(run):
            ready.set()
            yield

    with Store(
        create_run(load_stream(str(task)) or load_task(str(task)), folder / "run", knowledge_from=knowledge_from)
    ) as store:
        options = Options(sandbox=sandbox, budget=budget or {}, **options or {})
        async with task_group() as tasks:
            tasks.start_soon(lifecycle.hold, store, options, front, lambda line: None, lambda: None)
            await ready.wait()
            async with AsyncExitStack() as clients:
                yield Live(store, task, clients)
            tasks.cancel_scope.cancel()


def heartbeats(result):
    return [notice["name"] for notice in result["notices"] if notice["kind"] == "heartbeat"]
