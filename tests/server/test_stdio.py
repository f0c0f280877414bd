from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters, types

from coral_mcp.store.folder import RunFolder
from tests.support.live import Member
from tests.support.runs import COMMAND, coral, coral_json, environment, eventually, write_task

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def client(cwd, task, *flags, **options):
    args = [*COMMAND[1:], "serve", "--stdio", str(task), "--sandbox", "process", *flags]
    async with Client(
        StdioServerParameters(command=COMMAND[0], args=args, cwd=cwd, env=environment()), **options
    ) as each:
        member = Member(each, "", "", Path())
        member.workspace = Path((await member.text("read_task")).splitlines()[0])
        yield member


async def test_stdio_clients_share_one_run_which_lasts_until_the_last_leaves_and_then_carries_on(tmp_path):
    task = write_task(tmp_path / "task")
    results, first_left = {}, anyio.Event()

    async def first():
        info = types.Implementation(name="claude-code", version="1")
        async with client(tmp_path, task, client_info=info, mode="legacy") as agent:
            results["first"] = await agent.score(2)
        first_left.set()

    async def second():
        async with client(tmp_path, task, "--name", "bob") as agent:
            await first_left.wait()
            await anyio.sleep(6)
            await agent.call("checkout_attempt", attempt="a1")
            results["second"] = await agent.score(3)
            assert "no note" in await agent.refused("read_note", note="n1")
            assert len((await agent.client.list_tools()).tools) == 13
            assert "Task: toy" in (await agent.client.read_resource("coral://task")).contents[0].text

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(first)
            tasks.start_soon(second)
        assert [(each["agent"], each["parent"]) for each in results.values()] == [
            ("claude-code-1", "a0"),
            ("bob", "a1"),
        ]
        (run,) = (tmp_path / "coral-runs").iterdir()
        eventually(lambda: not RunFolder(run).is_held())
        assert coral_json("status", cwd=tmp_path)["reason"] == "the last client left"
        async with client(task, task, "--name", "bob") as agent:
            assert (await agent.score(4))["parent"] == "a2"
            coral("stop", cwd=tmp_path)
            assert "stopped by the operator" in await agent.refused("read_task")
    finally:
        coral("stop", cwd=tmp_path, check=False)
