"""A notice whose reply is lost comes with the next one, and a notice that arrived does not."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters

from coral_mcp import Run
from coral_mcp.guest import hook
from tests.support.gateways import listening
from tests.support.live import Member, connect, live_run
from tests.support.pool import Tables, write_stream
from tests.support.runs import COMMAND, environment, started, write_task

pytestmark = pytest.mark.anyio

NEWS = "The cache is stale."


@asynccontextmanager
async def lossy(url, on_loss=None):
    """A proxy that swallows the first reply with the news, and hangs up. Yields its own address."""
    port, lost = httpx2.URL(url).port, []

    async def serve(client):
        async def carry(source, target):
            try:
                async for data in source:
                    if source is server and NEWS.encode() in data and not lost:
                        lost.append(on_loss and on_loss())
                        break
                    await target.send(data)
            except (anyio.BrokenResourceError, anyio.ClosedResourceError):
                pass
            both.cancel_scope.cancel()

        async with await anyio.connect_tcp("127.0.0.1", port) as server, anyio.create_task_group() as both:
            both.start_soon(carry, client, server)
            both.start_soon(carry, server, client)

    async with listening(serve) as own:
        yield f"http://127.0.0.1:{own}/mcp"
    assert lost


async def until_waiting(store):
    with anyio.fail_after(20):
        await store.changes.until(lambda: store.notices.waiting("ada"), "notices:ada")


async def heard(member):
    return [NEWS in await member.text("read_task") for _ in range(2)]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_notice_in_a_lost_http_reply_comes_again(tmp_path, mode):
    async with live_run(tmp_path) as live, lossy(live.url) as url:
        token = live.run.invite("ada").token
        async with connect(name="ada", url=url, token=token, workspace="", mode=mode) as ada:
            await ada.call("read_task")
            live.run.say(NEWS, to="ada")
            with pytest.raises(MCPError):
                await ada.call("read_task")
            await until_waiting(live.store)
            assert await heard(ada) == [True, False]


def rpc(method, number=None, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": number} if number else {})


def http_client(token):
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    return httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=60)


async def test_a_client_that_closes_every_connection_gets_a_notice_once(tmp_path):
    async with live_run(tmp_path) as live:
        token = live.run.invite("ada").token

        async def call():
            async with http_client(token) as http:
                return NEWS in (await http.post(live.url, json=rpc("tools/call", 1, name="read_task"))).text

        await call()
        live.run.say(NEWS, to="ada")
        assert [await call() for _ in range(3)] == [True, False, False]


async def test_a_call_that_is_cancelled_while_its_connection_stays_open_takes_no_notice(tmp_path):
    rules = {"quorum": 2, "structure": "voting"}
    async with live_run(tmp_path, task=write_stream(tmp_path), options={"coevolution": rules}) as live:
        token, replies = live.run.invite("ada").token, []
        bob = await live.join("bob", mode="2026-07-28")  # With no handshake, it is not there until it calls.
        async with http_client(token) as http:

            async def wait_for_a_step():
                replies.append((await http.post(live.url, json=rpc("tools/call", 7, name="read_step"))).text)

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(wait_for_a_step)
                await live.store.changes.until(lambda: live.store.agents.get("ada").connected, "agents")
                await http.post(live.url, json=rpc("tools/call", 6, name="read_task"))
                await http.post(live.url, json=rpc("notifications/cancelled", requestId=7))
                live.run.say(NEWS, to="ada")
                await bob.call("read_task")
                await live.store.changes.until(Tables(live.run.path).open_meeting, "meetings")
            replies.append((await http.post(live.url, json=rpc("tools/call", 8, name="read_task"))).text)
        assert [NEWS in each for each in replies] == [False, True]


async def test_the_hook_fetches_a_notice_again_until_it_has_printed_it(tmp_path):
    async with live_run(tmp_path) as live, lossy(live.url) as url:
        env = {"CORAL_URL": url, "CORAL_TOKEN": live.run.invite("ada").token}

        async def after_a_tool(stdout=subprocess.PIPE):
            command = [sys.executable, "-IS", hook.__file__, "AfterTool"]
            return (await anyio.run_process(command, env=env, input=b"{}", stdout=stdout)).stdout

        live.run.say(NEWS, to="ada")
        assert json.loads(await after_a_tool()) == {}
        await until_waiting(live.store)
        unread, pipe = os.pipe()
        os.close(unread)
        await after_a_tool(pipe)
        os.close(pipe)
        await until_waiting(live.store)
        assert [NEWS.encode() in await after_a_tool() for _ in range(2)] == [True, False]


async def test_a_notice_in_a_lost_reply_to_the_stdio_bridge_comes_again(tmp_path):
    async with live_run(tmp_path) as live, lossy(live.url) as url:
        live.store.settings.url = url
        flags = ["serve", "--stdio", str(live.task), "--run-dir", str(live.store.folder.path), "--name", "ada"]
        bridge = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *flags], env=environment())
        async with Client(bridge) as client:
            ada = Member(client, "ada", "", tmp_path)
            await ada.call("read_task")
            live.run.say(NEWS, to="ada")
            await ada.refused("read_task")
            await until_waiting(live.store)
            assert await heard(ada) == [True, False]
        assert not live.store.notices.waiting("ada")


async def test_a_notice_on_its_way_when_the_server_is_killed_comes_after_the_resume(tmp_path):
    write_task(tmp_path / "task")
    with started("serve", "task", "--run-dir=run", "--sandbox=process", "--port=0", cwd=tmp_path) as server:
        with Run.open(server.folder) as run:
            token = run.invite("ada").token
            run.say(NEWS, to="ada")
        async with lossy(server.url, server.kill) as url, http_client(token) as http:
            with pytest.raises(httpx2.TransportError):
                await http.post(url, json=rpc("tools/call", 1, name="read_task"))
    with started("resume", "run", cwd=tmp_path) as server:
        async with connect(name="ada", url=server.url, token=token, workspace="") as ada:
            assert await heard(ada) == [True, False]
