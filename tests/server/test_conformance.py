"""The MCP project's own checkers, from npm, against a live server."""

import os
import shutil
from contextlib import asynccontextmanager, suppress

import anyio
import httpx2
import pytest
from anyio.abc import SocketAttribute

from tests.support.live import live_run

pytestmark = pytest.mark.anyio

SCENARIOS = (
    "server-initialize",
    "ping",
    "tools-list",
    "resources-list",
    "prompts-list",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
)


@pytest.fixture
def checker(tmp_path):
    folder = os.environ.get("CORAL_MCP_TEST_CHECKERS", "")
    if not shutil.which("conformance", path=folder):
        pytest.skip("Set CORAL_MCP_TEST_CHECKERS to a folder with mcp-inspector, conformance and Node 22 or later.")

    async def run(*command):
        env = {"PATH": f"{folder}{os.pathsep}{os.defpath}", "HOME": str(tmp_path), "NO_COLOR": "1"}
        done = await anyio.run_process(command, cwd=tmp_path, env=env, check=False)
        return done.returncode, (done.stdout + done.stderr).decode()

    return run


@asynccontextmanager
async def adding_token(url, token):
    """The conformance runner cannot send a header, so this adds one to each request, and changes nothing else."""

    async def pump(source, target):
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for data in source:
                line = b" /mcp HTTP/1.1\r\n"
                await target.send(data.replace(line, line + f"Authorization: Bearer {token}\r\n".encode()))
            await target.send_eof()

    async def relay(client):
        server = await anyio.connect_tcp("127.0.0.1", httpx2.URL(url).port)
        async with client, server, anyio.create_task_group() as tasks:
            tasks.start_soon(pump, client, server)
            tasks.start_soon(pump, server, client)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, relay)
        yield f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/mcp"
        tasks.cancel_scope.cancel()


async def test_the_inspectors_strict_check_passes(tmp_path, checker):
    async with live_run(tmp_path) as live:
        header = f"Authorization: Bearer {(await live.join('ann')).token}"
        code, said = await checker(
            "mcp-inspector", "--cli", live.url, "--method", "tools/list", "--strict", "--header", header
        )
    assert (code, "set_heartbeat" in said, "warning" in said.lower()) == (0, True, False), said[-3000:]


async def test_the_conformance_scenarios_pass(tmp_path, checker):
    async with live_run(tmp_path) as live, adding_token(live.url, (await live.join("ann")).token) as url:
        for scenario in SCENARIOS:
            code, said = await checker("conformance", "server", "--url", url, "--scenario", scenario)
            assert (code, " 0 failed" in said) == (0, True), said[-3000:]
        assert (await checker("conformance", "server", "--url", live.url, "--scenario", "ping"))[0] != 0
