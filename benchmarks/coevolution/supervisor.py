"""Stands in for the supervisor: it plays each spawned member that has a step, as an MCP client with its token."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from benchmarks.coevolution.member import Member
from benchmarks.coevolution.world import World
from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.server.stdio import REVISION
from coral_mcp.store.store import Store

_MORE = re.compile(r'\n\[There is more: call again with cursor="(\d+)"\.\]$')


async def play(world: World, context: RunContext, images: Mapping[str, AgentImage]) -> None:
    """Runs until cancelled. It reads from the store only whose turn it is."""
    store, members = context.store, dict[str, tuple[Member, Client]]()
    url = await in_thread(lambda: store.settings.url)
    async with AsyncExitStack() as clients:
        while True:
            asked = await store.changes.until(lambda: _asked(store), "meetings")
            for name in asked - members.keys():
                token = (await in_thread(store.agents.get, name)).token
                members[name] = Member(name, world), await clients.enter_async_context(_connect(url, token))
            async with task_group() as turns:
                for name in asked:
                    turns.start_soon(_take_turn, *members[name])


def _asked(store: Store) -> set[str]:
    return {name for (name,) in store.db.tuples("SELECT agent FROM steps WHERE state = 'open'")}


@asynccontextmanager
async def _connect(url: str, token: str) -> AsyncIterator[Client]:
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=None) as http:
        transport = streamable_http_client(url, http_client=http)
        async with Client(transport, mode=REVISION, validate_tool_results=False, cache=None) as client:
            yield client


async def _take_turn(member: Member, client: Client) -> None:
    prompt = await _call(client, "read_step", {"wait_seconds": 0})
    while more := _MORE.search(prompt):
        prompt = prompt[: more.start()] + await _call(client, "read_step", {"wait_seconds": 0, "cursor": more[1]})
    await _call(client, "answer_step", member.reply(prompt))


async def _call(client: Client, tool: str, arguments: dict[str, Any]) -> str:
    result = await client.call_tool(tool, arguments)
    first = result.content[0]
    if result.is_error or not isinstance(first, types.TextContent):
        raise RuntimeError(f"{tool} failed with {arguments}: {first}")
    return first.text
