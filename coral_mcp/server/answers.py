"""Answers an agent's MCP requests from a live run."""

import logging
import re
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import anyio
import pygit2
from mcp import MCPError, types

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.run import clients
from coral_mcp.run.lifecycle import Run
from coral_mcp.server import resources
from coral_mcp.server.connections import Connections
from coral_mcp.server.protocol import Context, refusal
from coral_mcp.server.tools.tool import Caller, Reply, Tool
from coral_mcp.store import notices

THREADS_PER_AGENT = 4
_WAITING_SHARE = 0.85
"""Of a client's time-out. The rest is for the request and the reply to travel."""
_log = logging.getLogger(__name__)


class RunAnswers:
    def __init__(self, run: Run, offered: Sequence[Tool[Any]], connections: Connections) -> None:
        self._run = run
        self._connections = connections
        self._tools = {tool.name: tool for tool in offered}
        self._threads: defaultdict[str, anyio.CapacityLimiter] = defaultdict(
            lambda: anyio.CapacityLimiter(THREADS_PER_AGENT)
        )

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        caller = self._caller(context)
        if (tool := self._tools.get(params.name)) is None:
            return refusal(
                f"There is no tool '{text.one_line(params.name, 60)}'. {text.did_you_mean(params.name, self._tools)}"
            )
        with self._run.presence.calling(caller.agent.name, reports_a_grade=tool.reports_a_grade):
            try:
                reply = await tool.answer(caller, tool.parse(params.arguments or {}))
                return _result(reply, await self._take_notices(context, caller, reply.attempt))
            except Refused as error:
                return refusal(text.storable(str(error)), error.code)
            except (OSError, sqlite3.OperationalError, pygit2.GitError):
                _log.exception("%s failed for %s", tool.name, caller.agent.name)
                return refusal(
                    "The server could not use its storage. That is not your doing: try again in a while.",
                    "storage_error",
                )

    async def list_resources(
        self, context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListResourcesResult:
        caller = self._caller(context)
        try:
            return await caller.blocking(
                resources.listing, caller.store, caller.agent, (params and params.cursor) or ""
            )
        except Refused as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None

    async def read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        caller = self._caller(context)
        try:
            return await caller.blocking(resources.read, caller.store, caller.agent, str(params.uri))
        except Refused as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None

    def _caller(self, context: Context) -> Caller:
        assert context.request is not None
        agent = context.request.scope["agent"]
        timeout = _tool_timeout(context.request.headers.get(clients.TIMEOUT_HEADER, ""), spawned=agent.spawned)
        return Caller(self._run, agent, self._threads[agent.name], anyio.current_time() + _WAITING_SHARE * timeout)

    async def _take_notices(self, context: Context, caller: Caller, reported: int | None) -> list[notices.Notice]:
        def wanted(notice: notices.Notice) -> bool:
            others = self._run.presence.reporting(caller.agent.name) - (reported is not None)
            return notice.attempt in (None, reported) or not others

        assert context.request is not None
        return await self._connections.take_notices(context.request.scope, "result", wanted, context.request_id)


def _tool_timeout(declared: str, *, spawned: bool) -> float:
    """Where none is declared, an outside client was set up by `invite` or is a program. A brand could be anything."""
    if re.fullmatch(r"[0-9]{1,9}", declared):
        return min(int(declared), clients.LONGEST_TIMEOUT)
    return clients.USUAL_TIMEOUT if spawned else clients.LONGEST_TIMEOUT


def _result(reply: Reply, taken: list[notices.Notice]) -> types.CallToolResult:
    listed = [{"kind": each.kind, "name": each.name, "text": each.text} for each in taken]
    content = f"{reply.text}\n\nNotices:\n\n{notices.as_text(taken)}" if taken else reply.text
    result = types.CallToolResult(content=[types.TextContent(text=content)])
    if reply.structured is not None:
        result.structured_content = reply.structured | {"notices": listed}
    else:  # Structured content here would make some clients hide the text.
        result.meta = (reply.meta or {}) | ({"notices": listed} if listed else {}) or None
    return result
